//! Joins the replicas: registers, then reads the state, then serves. In that order a replica cannot slip past a barrier.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, ensure};
use config::{ReplicaSettings, Topology};
use jiff::Timestamp;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};
use transport::{
    kube_client::{self, ApiError, Remote},
    secret::Token,
    sync::Swap,
    throttle::LogThrottle,
};

use super::{
    Joined, Membership, Others,
    environment::{advertised, own_address, pod, replica_name},
    peers::{Peers, shows_life},
    roster::{Registration, Roster},
    store::{Objects, SharedStore, install_definitions},
};
use crate::{
    migration::{
        Coordinator, Observer, Setup,
        store::{OpenedStore, Store},
    },
    server::Listener,
};

/// How long joining is retried while the store is down. The gate then exits, for its supervisor to restart it.
const JOIN_TIMEOUT: Duration = Duration::from_secs(15);
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// `observe` builds the coordinator's observer. It gets the GateState client, so that the history can be stored there.
pub(crate) async fn join<O: Observer + 'static>(
    settings: ReplicaSettings,
    topology: Topology,
    setup: Arc<Setup>,
    admin: &Listener,
    token: Swap<Token>,
    observe: impl FnOnce(Objects) -> Arc<O>,
    stop: &CancellationToken,
) -> anyhow::Result<(Joined, Arc<O>)> {
    let name = replica_name(&settings, admin.address)?;
    let registration = Registration {
        format: Registration::FORMAT,
        instance: format!("{:016x}", fastrand::u64(..)),
        advertise: advertised(&settings, admin.address, admin.is_tls())?,
        version: env!("CARGO_PKG_VERSION").into(),
        topology: topology.fingerprint(),
        started_at: Timestamp::now(),
        holds_by_default: !setup.settings.hold.is_zero(),
        out_of_touch_timeout: settings.out_of_touch_timeout,
        ..Registration::default()
    };
    let ReplicaSettings { kubeconfig, gate, namespace, trust, keep_ended, .. } = settings;
    let remote = Remote::new(kubeconfig);
    let namespace = match namespace {
        Some(namespace) => namespace,
        None => remote.namespace().await?,
    };
    let client = kube_client::client(remote);
    let [states, replicas] =
        ["GateState", "GateReplica"].map(|kind| Objects::new(client.clone(), &namespace, &gate, kind));
    let roster = Arc::new(Roster::new(replicas, states.clone(), registration.out_of_touch_timeout));
    let peers = Arc::new(Peers::new(roster.clone(), name.clone(), token, trust));
    let observer = observe(states.clone());
    let membership = Arc::new(Membership::new(name, registration, pod(), roster, states));

    let deadline = Instant::now() + JOIN_TIMEOUT;
    let log_throttle = LogThrottle::default();
    let mut may_have_registered = false;
    let error = loop {
        let attempt = async {
            prepare(&client, &membership).await?;
            may_have_registered = true;
            register(&membership, &peers, admin.address).await?;
            membership.roster.replace_seen(membership.roster.list().await?).await?;
            let (shared, state) = SharedStore::open(membership.states.clone()).await?;
            membership.state_uid.get_or_init(|| shared.uid().unwrap_or_default());
            let reach_file = shared.reach_file()?;
            let others = Arc::new(Others {
                store: shared.into(),
                page_sizes: Default::default(),
                roster: membership.roster.clone(),
                peers: peers.clone(),
            });
            let opened = OpenedStore { store: Store::Shared(others.clone()), state, reach_file };
            let coordinator =
                Coordinator::start(topology.clone(), setup.clone(), opened, Some(observer.clone()))?;
            if let Some(timeout) = membership.roster.contact.timeout {
                // If this fails, the replica refuses requests until the `contact` task succeeds.
                let _ = membership.get_in_touch(&coordinator, timeout).await;
            }
            anyhow::Ok((coordinator, others))
        };
        let Some(attempted) = stop.run_until_cancelled(attempt).await else {
            break anyhow!("the gate was told to stop");
        };
        match attempted {
            Ok((coordinator, others)) => {
                info!(
                    replica = membership.name,
                    gate,
                    namespace,
                    revision = coordinator.revision(),
                    "joined the replicas"
                );
                let replicas = membership.roster.with_other_topology(&membership.registration.topology);
                if !replicas.is_empty() {
                    warn!(?replicas, "other replicas have other shards or clusters in their config");
                }
                return Ok((Joined { coordinator, peers, membership, others, keep_ended }, observer));
            }
            Err(error) if is_transient(&error) && Instant::now() < deadline => {
                if log_throttle.is_due() {
                    warn!(problem = format!("{error:#}"), "cannot join the replicas yet");
                }
                sleep(RETRY_INTERVAL).await;
            }
            Err(error) => break error,
        }
    };
    if may_have_registered {
        super::leave(&membership).await;
    }
    Err(error).context(format!("cannot join the replicas of \"{gate}\" in namespace \"{namespace}\""))
}

/// Whether the error may be temporary. That includes 404, because a new CRD takes a moment to be served.
fn is_transient(error: &anyhow::Error) -> bool {
    error.downcast_ref::<ApiError>().is_some_and(|error| !error.is_refusal() || error.is_conflict())
}

async fn prepare(client: &kube::Client, membership: &Membership) -> anyhow::Result<()> {
    let prepared = async { SharedStore::prepare(&membership.states, &membership.roster.list().await?).await };
    let result = prepared.await;
    let code = result.as_ref().err().and_then(|error| error.downcast_ref::<ApiError>()?.code);
    if code == Some(404) {
        install_definitions(client.clone()).await?;
    }
    result
}

/// Registers this replica. An earlier process with the same name is assumed to have ended, unless it still answers.
async fn register(membership: &Membership, peers: &Peers, admin: SocketAddr) -> anyhow::Result<()> {
    let mut earlier = membership.roster.get(&membership.name).await?;
    if let Some(earlier) = &mut earlier {
        let address = &earlier.registration.advertise;
        ensure!(
            *address == membership.registration.advertise || !shows_life(&peers.presence(earlier).await),
            "a replica named \"{}\" is running at {address}; give each its own state.kubernetes.replica",
            membership.name
        );
        // This process listens on the earlier one's IP address and port, so that one has ended.
        if own_address(admin).is_ok_and(|own| address.ends_with(&format!("//{own}"))) {
            *earlier = membership.mark_as_left(earlier.clone()).await?;
        }
    }
    Ok(membership.register(earlier).await.map(drop)?)
}
