//! A running gate: the stack, its two listeners, and their end.

use std::{sync::Arc, time::Duration};

use tokio_util::sync::DropGuard;
use tower::{ServiceBuilder, layer::layer_fn};
use tracing::info;

use crate::{
    admin::{self, Admin},
    classify::Classify,
    config::{ADMIN_TOKEN_FILE, Config},
    fault::{Faults, Inject},
    identity::{Authentication, Identity},
    kcp,
    message::Handler,
    migration::{Admission, Coordinator, Lookup, MigrationGate},
    observe::{Metrics, Observe},
    record::{Log, Record},
    secret::Token,
    server::{Listener, Shutdown},
    store::Store,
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

/// A gate that is serving. Dropping it stops the listeners without waiting for requests.
pub struct Gate {
    url: String,
    admin_url: String,
    pub(crate) coordinator: Arc<Coordinator>,
    /// `None` unless faults are enabled.
    pub(crate) faults: Option<Arc<Faults>>,
    shutdown: Shutdown,
    /// The admin API stays until the gate is dropped, so that probes see it stopping.
    _admin: DropGuard,
}

impl Gate {
    /// Opens the state folder and starts serving on the current Tokio runtime.
    ///
    /// # Errors
    ///
    /// If the state folder is in use or damaged, or an address cannot be bound.
    pub async fn start(config: Config) -> anyhow::Result<Self> {
        let store = Store::open(&config.state_dir)?;
        Self::start_in(config, store)
    }

    pub(crate) fn start_in(config: Config, store: Store) -> anyhow::Result<Self> {
        let token = match config.admin_token {
            Some(token) => token,
            None => Token::read_or_generate(&store.dir().join(ADMIN_TOKEN_FILE))?,
        };
        let coordinator = Coordinator::start(config.topology, store)?;
        let (listener, admin_listener) = (Listener::bind(config.listen)?, Listener::bind(config.admin)?);
        let (shards, metrics, shutdown) =
            (Shards::from(config.shards), Arc::<Metrics>::default(), Shutdown::default());
        let admin_shutdown = Shutdown::default();
        let _admin = admin_shutdown.requested.clone().drop_guard();
        let (url, admin_url, faults) =
            (listener.url(), admin_listener.url(), config.faults.then(Faults::new));
        let gate = Self { url, admin_url, coordinator, faults, shutdown, _admin };

        let (stopping, fence) = (gate.shutdown.requested.clone(), config.migration.fence);
        let follower =
            config.kcp.map(|kcp| kcp::spawn(kcp, gate.coordinator.clone(), fence, stopping.clone()));
        let lookup = Lookup::new(config.lookups);
        let admission =
            Arc::new(Admission::new(gate.coordinator.clone(), config.migration, shards.clone(), lookup));
        let admin = Admin {
            admission: admission.clone(),
            token,
            coordinator: gate.coordinator.clone(),
            faults: gate.faults.clone(),
            shards: shards.clone(),
            metrics: metrics.clone(),
            follower,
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
        Ok(gate)
    }

    /// Where clients connect, such as `https://127.0.0.1:8443`.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Where the admin API is served.
    pub fn admin_url(&self) -> &str {
        &self.admin_url
    }

    /// Stops accepting, ends watches so that their clients can resume, and gives other requests ten
    /// seconds to finish.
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
    }
}
