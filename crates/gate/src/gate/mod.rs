//! A running gate: the stack and its two listeners.

mod cluster_listeners;
#[cfg(feature = "kubeconfig")]
pub mod kubeconfig;
mod reload;
mod stack;
mod stop;

use std::sync::Arc;

use anyhow::Context;
use cluster_listeners::{Bound, ClusterListeners};
use config::{ADMIN_TOKEN_FILE, Config, ShutdownSettings};
use futures_util::future::BoxFuture;
use reload::{Reloadable, Reloader};
use stack::{StackParts, stack};
use tokio_util::sync::CancellationToken;
use transport::{secret::Token, sync::Swap};

use crate::{
    activity::{
        Activity,
        clients::Clients,
        history::{Archive, History},
    },
    admin::{self, Admin, Credentials},
    kcp::Follower,
    layers::{
        extra::ExtraLayers, fault::Faults, forward::Forward, migration::MigrationGateLayer, observe::Metrics,
    },
    migration::{
        Admission, Coordinator, KcpSetup, Lookup, Setup,
        carry::keep_idle_watches_provable,
        sealed::end_streams_on_sealed_shards,
        state::Migration,
        store::{Folder, OpenedStore},
    },
    replicas::{self, Joined, Replica, store::Objects},
    server::{ConnectionLimiter, LimitCounters, Listener, ListenerKind, Shutdown, Workers},
    upstream::{Shard, Shards},
};

/// A running gate. Dropping it stops the listeners without waiting for requests, or deregistering a replica.
pub struct Gate {
    pub url: String,
    pub admin_url: String,
    pub coordinator: Arc<Coordinator>,
    history: Arc<History>,
    /// `None` unless faults are enabled.
    pub faults: Option<Arc<Faults>>,
    replica: Option<Arc<Replica>>,
    /// `None` unless the config is from a file.
    reloader: Option<Arc<Reloader>>,
    stopping: ShutdownSettings,
    shutdown: Shutdown,
    /// The admin API stops last, so that probes see the gate stopping.
    admin_shutdown: Shutdown,
}

impl Gate {
    /// Opens the state folder, or joins the other replicas unless `stop` is cancelled first, and starts serving.
    pub fn start(
        mut config: Config,
        workers: Workers,
        stop: &CancellationToken,
    ) -> BoxFuture<'_, anyhow::Result<Self>> {
        Box::pin(async move {
            let shards = std::mem::take(&mut config.shards).into_iter();
            let shards = shards.map(|shard| Arc::new(Shard::new(shard, config.limits))).collect();
            let Some(settings) = config.replica.take() else {
                let folder = Folder::open(&config.state_dir)?;
                return Self::start_in(config, folder, shards, workers, |_| ExtraLayers::default());
            };
            let token = Swap::from(config.admin_token.clone().context("replicas need admin.tokenFile")?);
            let setup = setup(&config, shards);
            let admin = Listener::bind(config.admin.clone())?;
            let history = |states: Objects| Arc::new(History::new(Archive::Shared(states.into())));
            let (joined, history) = replicas::join(
                settings,
                config.topology.clone(),
                setup,
                &admin,
                token.clone(),
                history,
                stop,
            )
            .await?;
            // Bind the client port only after joining, because a load balancer treats an open port as ready to serve.
            match bind_for_clients(&config, workers) {
                Ok(clients) => Ok(Self::serve(
                    config,
                    (clients, admin),
                    token,
                    joined.coordinator.clone(),
                    history,
                    Some(joined),
                    ExtraLayers::default(),
                )),
                Err(error) => {
                    joined.leave().await;
                    Err(error)
                }
            }
        })
    }

    /// Starts a gate without replicas, which keeps its state in `folder`.
    fn start_in(
        mut config: Config,
        folder: Folder,
        shards: Shards,
        workers: Workers,
        extra_layers: impl FnOnce(&str) -> ExtraLayers,
    ) -> anyhow::Result<Self> {
        let token = match config.admin_token.clone() {
            Some(token) => token,
            None => {
                let token = Token::read_or_generate(&folder.dir().join(ADMIN_TOKEN_FILE))?;
                config.config_file.iter_mut().for_each(|(config_file, _)| config_file.note_generated_token());
                token
            }
        };
        let history = Arc::new(History::new(Archive::File(folder.dir().join("history.json"))));
        let store = OpenedStore::folder(folder)?;
        let coordinator = Coordinator::start(
            config.topology.clone(),
            setup(&config, shards),
            store,
            Some(history.clone()),
        )?;
        let clients = bind_for_clients(&config, workers)?;
        let extra = extra_layers(&clients.0.url());
        let listeners = (clients, Listener::bind(config.admin.clone())?);
        Ok(Self::serve(config, listeners, token.into(), coordinator, history, None, extra))
    }

    fn serve(
        config: Config,
        ((listener, of_clusters), admin_listener): ((Listener, Bound), Listener),
        token: Swap<Token>,
        coordinator: Arc<Coordinator>,
        history: Arc<History>,
        joined: Option<Joined>,
        extra: ExtraLayers,
    ) -> Self {
        let shutdown = Shutdown::default();
        let admin_shutdown = Shutdown::default();
        let peers = joined.as_ref().map(|joined| joined.peers.clone());
        let follower = config.kcp.map(|kcp| {
            Follower::spawn(kcp, coordinator.clone(), peers.clone(), admin_shutdown.requested.clone())
        });
        let is_needed = {
            let follower = follower.clone();
            let coordinator = coordinator.clone();
            move |record: &Migration| {
                let fence = coordinator.snapshot().setup.settings.fence;
                follower.as_ref().is_some_and(|follower| follower.needs(record, fence))
            }
        };
        let replica = joined.map(|joined| joined.run(is_needed, shutdown.clone()));
        let admission = Arc::new(Admission::new(coordinator.clone()));
        let clients = Clients::new(token.clone());
        let activity =
            Arc::new(Activity { coordinator: coordinator.clone(), clients, history: history.clone() });
        let migration =
            MigrationGateLayer::assemble(admission.clone(), follower.clone(), Some(activity.clone()));
        tokio::spawn(
            admin_shutdown.requested.clone().run_until_cancelled_owned(history.clone().keep_saved()),
        );
        let sealed = end_streams_on_sealed_shards(coordinator.clone());
        tokio::spawn(admin_shutdown.requested.clone().run_until_cancelled_owned(sealed));
        let idle = keep_idle_watches_provable(coordinator.clone());
        tokio::spawn(admin_shutdown.requested.clone().run_until_cancelled_owned(idle));
        let credentials = Credentials {
            token,
            read_token: config.read_token.into(),
            certificates: config.admin_certificates.into(),
        };
        let authentication = Swap::from(config.authentication);
        let metrics = Arc::<Metrics>::default();
        let limits_reached = Arc::<LimitCounters>::default();
        let [clients, operators] = [ListenerKind::Clients, ListenerKind::Operators]
            .map(|kind| ConnectionLimiter::new(kind, config.limits, limits_reached.clone()));
        let faults = config.faults.then(Faults::new);
        let parts = StackParts {
            metrics: metrics.clone(),
            authentication: authentication.clone(),
            extra,
            coordinator: coordinator.clone(),
            migration,
            faults: faults.clone(),
        };
        let handler = stack(parts, Forward);
        let cluster_listeners =
            ClusterListeners::beside(&listener, handler.clone(), clients.clone(), shutdown.clone());
        cluster_listeners.serve(of_clusters);
        let reloadable = Reloadable {
            listen: listener.tls.clone(),
            admin: admin_listener.tls.clone(),
            cluster_listeners,
            credentials: credentials.clone(),
            authentication: authentication.clone(),
            peers,
            coordinator: coordinator.clone(),
        };
        let reloader = config
            .config_file
            .map(|(config_file, listeners)| Reloader::new(reloadable, config_file, listeners));
        if let Some(reloader) = &reloader {
            tokio::spawn(shutdown.requested.clone().run_until_cancelled_owned(reloader.clone().watch()));
        }
        let gate = Self {
            url: listener.url(),
            admin_url: admin_listener.url(),
            coordinator,
            history,
            faults,
            replica,
            reloader,
            stopping: config.stopping,
            shutdown,
            admin_shutdown,
        };

        let admin = Admin {
            admission,
            activity,
            credentials,
            coordinator: gate.coordinator.clone(),
            faults: gate.faults.clone(),
            metrics,
            follower,
            replica: gate.replica.clone(),
            reload_problems: gate
                .reloader
                .as_ref()
                .map(|reloader| reloader.problems.clone())
                .unwrap_or_default(),
            limiter: clients.clone(),
            limits_reached,
            listen: listener.address,
            workers: listener.workers.clone(),
            stopping: gate.shutdown.unready.clone(),
        };
        admin_listener.spawn(admin::service(admin), operators, &gate.admin_shutdown);
        listener.spawn(handler, clients, &gate.shutdown);
        gate
    }

    /// Completes if the gate has stopped by itself, because another process has registered under its replica name.
    pub async fn displaced(&self) {
        self.shutdown.cut.cancelled().await;
    }

    /// Reads the config again, as on SIGHUP. Certificates, CAs and tokens reload without this call when they change.
    pub async fn reload(&self) -> anyhow::Result<()> {
        match &self.reloader {
            Some(reloader) => reloader.reload().await,
            None => Ok(()),
        }
    }
}

fn bind_for_clients(config: &Config, workers: Workers) -> anyhow::Result<(Listener, Bound)> {
    Ok((
        Listener::bind(config.listen.clone())?.on(workers),
        Bound::new(&config.topology.listeners, |_| false)?,
    ))
}

fn setup(config: &Config, shards: Shards) -> Arc<Setup> {
    let kcp = config.kcp.as_ref().map(|kcp| KcpSetup::new(kcp, config.limits));
    Arc::new(Setup::new(config.migration.clone(), shards, Lookup::new(config.lookups.clone())).beside(kcp))
}
