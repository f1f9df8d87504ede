//! A running gate: the stack, its two listeners, and their end.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use tokio_util::sync::{CancellationToken, DropGuard};
use tower::{ServiceBuilder, layer::layer_fn};
use tracing::info;

use crate::{
    admin::{self, Admin},
    classify::Classify,
    config::{ADMIN_TOKEN_FILE, Config},
    fault::{Faults, Inject},
    identity::{Authentication, Identity},
    kcp::Follower,
    message::Handler,
    migration::{Admission, Coordinator, Lookup, MigrationGate},
    observe::{Metrics, Observe},
    record::{Log, Record},
    replica::{self, Joined, Replica},
    secret::Token,
    server::{Listener, Shutdown},
    store::Folder,
    upstream::{Shards, Upstream},
};

/// How long requests have to finish once the gate stops.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

/// Every request passes these layers, top to bottom. `bottom` is `Upstream`, under the fault layer if
/// faults are enabled.
fn stack(
    metrics: Arc<Metrics>,
    authentication: Authentication,
    log: Option<Arc<Log>>,
    admission: Arc<Admission>,
    bottom: impl Handler,
) -> impl Handler {
    let read_claim = admission.coordinator.snapshot().topology.routes_by_token();
    let authentication = Arc::new(authentication);
    ServiceBuilder::new()
        .layer_fn(|inner| Observe { inner, metrics: metrics.clone() })
        .layer_fn(|inner| Classify { inner, read_claim })
        .layer_fn(|inner| Identity { inner, authentication: authentication.clone() })
        .option_layer(log.map(|log| layer_fn(move |inner| Record { inner, log: log.clone() })))
        .layer_fn(|inner| MigrationGate { inner, admission: admission.clone() })
        .service(bottom)
}

/// A gate that is serving. Dropping it stops the listeners without waiting for requests, and leaves a replica
/// registered.
pub struct Gate {
    url: String,
    admin_url: String,
    pub(crate) coordinator: Arc<Coordinator>,
    /// `None` unless faults are enabled.
    pub(crate) faults: Option<Arc<Faults>>,
    replica: Option<Arc<Replica>>,
    shutdown: Shutdown,
    /// The admin API stays until the gate is dropped, so that probes see it stopping.
    _admin: DropGuard,
}

impl Gate {
    /// Opens the state folder, or joins the other replicas, and starts serving on the current Tokio runtime.
    ///
    /// # Errors
    ///
    /// If the state is in use, damaged or out of reach, or an address cannot be bound.
    pub async fn start(config: Config) -> anyhow::Result<Self> {
        Self::start_unless(config, &CancellationToken::new()).await
    }

    pub(crate) async fn start_unless(mut config: Config, stop: &CancellationToken) -> anyhow::Result<Self> {
        let Some(settings) = config.replica.take() else {
            let folder = Folder::open(&config.state_dir)?;
            return Self::start_in(config, folder);
        };
        let token = config.admin_token.clone().context("replicas need admin.tokenFile")?;
        let admin = Listener::bind(config.admin.clone())?;
        let joined =
            Box::pin(replica::join(settings, config.topology.clone(), &admin, token.clone(), stop)).await?;
        // Only now, because a load balancer takes an open port for a replica that serves.
        match Listener::bind(config.listen.clone()) {
            Ok(clients) => {
                Ok(Self::serve(config, [clients, admin], token, joined.coordinator.clone(), Some(joined)))
            }
            Err(error) => {
                joined.leave().await;
                Err(error)
            }
        }
    }

    pub(crate) fn start_in(config: Config, folder: Folder) -> anyhow::Result<Self> {
        let token = match config.admin_token.clone() {
            Some(token) => token,
            None => Token::read_or_generate(&folder.dir().join(ADMIN_TOKEN_FILE))?,
        };
        let coordinator = Coordinator::alone(config.topology.clone(), folder)?;
        let listeners = [Listener::bind(config.listen.clone())?, Listener::bind(config.admin.clone())?];
        Ok(Self::serve(config, listeners, token, coordinator, None))
    }

    fn serve(
        config: Config,
        [listener, admin_listener]: [Listener; 2],
        token: Token,
        coordinator: Arc<Coordinator>,
        joined: Option<Joined>,
    ) -> Self {
        let (shards, metrics) = (Shards::from(config.shards), Arc::<Metrics>::default());
        let (shutdown, admin_shutdown) = (Shutdown::default(), Shutdown::default());
        let (stopping, settings) = (shutdown.requested.clone(), config.migration);
        let follower =
            config.kcp.map(|kcp| Follower::spawn(kcp, coordinator.clone(), settings.fence, stopping.clone()));
        let replica = joined.map(|joined| joined.run(settings.clone(), follower.clone(), shutdown.clone()));
        let (lookup, peers) =
            (Lookup::new(config.lookups), replica.as_ref().map(|replica| replica.peers.clone()));
        let admission =
            Arc::new(Admission::new(coordinator.clone(), settings, shards.clone(), lookup, peers));
        let _admin = admin_shutdown.requested.clone().drop_guard();
        let (url, admin_url, faults) =
            (listener.url(), admin_listener.url(), config.faults.then(Faults::new));
        let gate = Self { url, admin_url, coordinator, faults, replica, shutdown, _admin };

        let admin = Admin {
            admission: admission.clone(),
            token,
            coordinator: gate.coordinator.clone(),
            faults: gate.faults.clone(),
            shards: shards.clone(),
            metrics: metrics.clone(),
            follower,
            replica: gate.replica.clone(),
            stopping,
        };
        admin_listener.spawn(admin::service(admin), &admin_shutdown);
        let (authentication, log, upstream) = (config.authentication, config.log, Upstream { shards });
        match gate.faults.clone() {
            None => listener.spawn(stack(metrics, authentication, log, admission, upstream), &gate.shutdown),
            Some(faults) => {
                let inject = Inject::new(upstream, faults);
                listener.spawn(stack(metrics, authentication, log, admission, inject), &gate.shutdown);
            }
        }
        gate
    }

    /// Where clients connect, such as `https://127.0.0.1:8443`.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Where the admin API is served.
    pub fn admin_url(&self) -> &str {
        &self.admin_url
    }

    /// Completes if the gate has stopped by itself, because another process has taken its name as a replica.
    pub(crate) async fn displaced(&self) {
        self.shutdown.cut.cancelled().await;
    }

    /// Stops accepting, ends watches so that their clients can resume, and gives other requests ten
    /// seconds to finish. A replica then leaves the others.
    pub async fn shutdown(self) {
        self.stop();
        self.shutdown.connections.close();
        let finished = async {
            // More than once, because a connection may admit a few more requests while it closes.
            loop {
                self.coordinator.shut_down();
                if tokio::time::timeout(Duration::from_millis(200), self.shutdown.connections.wait())
                    .await
                    .is_ok()
                {
                    break;
                }
            }
        };
        let is_clean = tokio::time::timeout(SHUTDOWN_TIMEOUT, finished).await.is_ok();
        // No barrier waits for a replica that has left, so from then on it must not acknowledge a write.
        self.shutdown.cut.cancel();
        self.shutdown.connections.wait().await;
        if let Some(replica) = &self.replica {
            replica.leave().await;
        }
        info!(all_requests_finished = is_clean, "stopped");
    }

    fn stop(&self) {
        self.shutdown.requested.cancel();
        // Releases whatever they hold up.
        if let Some(faults) = &self.faults {
            faults.remove(|_| true);
        }
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.stop();
        self.replica.iter().for_each(|replica| replica.roster().left.cancel());
    }
}
