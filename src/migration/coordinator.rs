//! Owns the active state and the requests in flight. `commit` stores changes, `publish` makes them active, and
//! `barrier` waits for drains and for the other replicas' acknowledgements.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::{Arc, Mutex},
    time::Duration,
};

use arc_swap::ArcSwap;
use tokio::{
    sync::{Semaphore, watch},
    time::Instant,
};
use tokio_util::sync::CancellationToken;
use tracing::info;

use super::{
    ActiveState, Setup,
    commit::{Job, Writer},
    history::History,
    state::{Location, Refusal, Snapshot, State},
    store::{Folder, Store, shared::Roster},
    traffic::{RequestKind, TrackedRequest, Traffic},
    write::UnknownWriteLog,
};
use crate::{
    api::Phase,
    config::Topology,
    http::Decision,
    kubernetes::{ClusterName, Scope},
    util::{clock, duration},
};

const MAX_QUEUED_COMMANDS: usize = 4096;

/// Why a command failed, or why waiting for its effect timed out.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum ChangeError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("the change could not be stored, and is not in force: {0}")]
    Failed(String),
    #[error("the stored state could not be read, so nothing was changed: {0}")]
    Unavailable(String),
    #[error("the change may or may not have been stored, so repeat the call: {0}")]
    Unconfirmed(String),
    #[error(
        "after {}, cluster \"{cluster}\" is still Draining, with {writes} writes outstanding. It stays closed; \
         do not copy it yet. Repeat the start to go on waiting, or abort",
        duration::format(*limit)
    )]
    StillDraining { cluster: ClusterName, writes: usize, limit: Duration },
    #[error(
        "after {}, cluster \"{cluster}\" is still Draining, because {}. Do not copy it yet. Repeat the start to go \
         on waiting, or abort; `shardgate replica list` shows each replica",
        duration::format(*limit), blame(replicas)
    )]
    DrainUnacknowledged { cluster: ClusterName, replicas: Vec<String>, limit: Duration },
    #[error(
        "the migration of cluster \"{cluster}\" is {phase}, but after {} {}. Repeat the call to go on waiting; \
         `shardgate replica list` shows each replica",
        duration::format(*limit), blame(replicas)
    )]
    EndUnacknowledged { cluster: ClusterName, phase: Phase, replicas: Vec<String>, limit: Duration },
    #[error(
        "cluster \"{cluster}\" is still closed, because after {} {}, and a replica that takes it for Draining passes reads \
         to the origin. Repeat the call to go on waiting, or abort; `shardgate replica list` shows each replica",
        duration::format(*limit), blame(replicas)
    )]
    StillReading { cluster: ClusterName, replicas: Vec<String>, limit: Duration },
    #[error(
        "cluster \"{cluster}\" has drained, but that could not be stored: {cause}. It stays closed; mend that, and repeat \
         the start"
    )]
    DrainNotStored { cluster: ClusterName, cause: String },
}

fn blame(replicas: &[String]) -> String {
    match replicas {
        [] => "the store has not confirmed that every replica has acknowledged it, or one has just vanished"
            .into(),
        some => format!("these replicas have not acknowledged it: {}", some.join(", ")),
    }
}

/// How many tracked requests of each kind are in flight.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LiveCounts {
    pub(crate) watches: usize,
    pub(crate) streams: usize,
    pub(crate) writes: usize,
    pub(crate) held: usize,
}

impl LiveCounts {
    fn count(&mut self, kind: RequestKind) {
        *match kind {
            RequestKind::Watch => &mut self.watches,
            RequestKind::Stream => &mut self.streams,
            RequestKind::Write => &mut self.writes,
            RequestKind::Held => &mut self.held,
        } += 1;
    }
}

/// How far this process has applied the state, and so what it can acknowledge to the other replicas.
#[derive(Default)]
pub(crate) struct AppliedState {
    /// The active revision. The streams that it affects have been told to end.
    pub(crate) revision: u64,
    /// The fingerprint of the active config's topology.
    pub(crate) topology: String,
    /// Whether the active config has a `migration.hold`.
    pub(crate) holds_by_default: bool,
    /// Clusters with earlier writes outstanding, and the revision that waits for them.
    pub(crate) draining: BTreeMap<ClusterName, u64>,
}

/// The one place where the migration state changes, and from which requests read it.
pub(crate) struct Coordinator {
    pub(super) active: ArcSwap<ActiveState>,
    pub(super) writer: tokio::sync::Mutex<Writer>,
    pub(super) queue: Mutex<VecDeque<Job>>,
    pub(super) queue_slots: Arc<Semaphore>,
    roster: Option<Arc<Roster>>,
    /// Changes with each new snapshot.
    pub(crate) progress: watch::Sender<AppliedState>,
    /// Signalled when a finish or abort with `force` reopens a cluster, so that the follower checks kcp again.
    pub(crate) forced: watch::Sender<()>,
    pub(super) traffic: Traffic,
    pub(crate) history: History,
    pub(super) unanswered: Mutex<UnknownWriteLog>,
    /// The cause, each time that the store has refused a change.
    pub(super) store_refused: watch::Sender<String>,
    /// Cancelled when the gate has stopped, or this replica has left. No drain goes on after that.
    pub(crate) stopped: CancellationToken,
}

impl Coordinator {
    /// Starts the coordinator of a gate without replicas, whose state is in `folder`.
    pub(crate) fn alone(topology: Topology, setup: Arc<Setup>, folder: Folder) -> anyhow::Result<Arc<Self>> {
        Self::start(topology, setup, folder.load()?, Store::Folder(Arc::new(folder)), None)
    }

    pub(crate) fn start(
        topology: Topology,
        setup: Arc<Setup>,
        state: State,
        store: Store,
        roster: Option<Arc<Roster>>,
    ) -> anyhow::Result<Arc<Self>> {
        let progress = AppliedState {
            revision: state.revision,
            topology: topology.fingerprint(),
            holds_by_default: !setup.settings.hold.is_zero(),
            ..AppliedState::default()
        };
        clock::check();
        let snapshot = Snapshot::new(Arc::new(topology), state)?;
        snapshot.ensure_stored_reach(store.reach_file()?.as_ref())?;
        let this = Arc::new(Self {
            history: History::new(store.archive(), &snapshot.state),
            active: ArcSwap::from_pointee(ActiveState {
                wildcards_relisted: super::kcp::wildcards::last_relist(&snapshot.state, &setup),
                snapshot,
                setup,
            }),
            writer: Writer { store, refreshed: Instant::now() }.into(),
            queue: Mutex::default(),
            queue_slots: Arc::new(Semaphore::new(MAX_QUEUED_COMMANDS)),
            stopped: roster.as_ref().map(|roster| roster.left.child_token()).unwrap_or_default(),
            roster,
            progress: watch::Sender::new(progress),
            forced: watch::Sender::default(),
            traffic: Traffic::default(),
            unanswered: Mutex::default(),
            store_refused: watch::Sender::default(),
        });
        let snapshot = this.snapshot();
        for (name, declared) in &snapshot.topology.clusters {
            if let Some(stored) = snapshot.route(name).filter(|stored| *stored != declared.shard) {
                let [shard, configured] =
                    [stored, declared.shard].map(|id| snapshot.topology.shard_name(id).as_str());
                info!(cluster = %name, shard, configured, "a migration's stored route overrides the config");
            }
        }
        for migration in snapshot.state.closed() {
            info!(cluster = %migration.cluster, owner = migration.owner.as_str(), "cluster is still closed");
            this.watch_deadline(migration);
            if migration.phase == Phase::Draining {
                // The writes that an earlier process was waiting for can no longer be acknowledged.
                tokio::spawn(this.clone().drain(migration.clone(), Vec::new()));
            }
        }
        Ok(this)
    }

    /// Gives up the state folder, once the change under way has been stored. Later commands fail. Background tasks
    /// may hold on to the coordinator for a while, so dropping it would not free the folder in time.
    pub(crate) async fn close_folder(&self) {
        if self.roster.is_none() {
            self.stopped.cancel();
            self.writer.lock().await.store = Store::Closed;
        }
    }

    pub(crate) fn snapshot(&self) -> Arc<ActiveState> {
        self.active.load_full()
    }

    pub(super) fn is_active(&self, snapshot: &Arc<ActiveState>) -> bool {
        Arc::ptr_eq(&self.active.load(), snapshot)
    }

    pub(crate) fn routes_by_token(&self) -> bool {
        self.active.load().topology.routes_by_token()
    }

    pub(crate) fn revision(&self) -> u64 {
        self.active.load().state.revision
    }

    pub(crate) fn topology(&self) -> String {
        self.progress.borrow().topology.clone()
    }

    /// `None` unless the state is shared.
    pub(crate) fn roster(&self) -> Option<&Roster> {
        self.roster.as_deref()
    }

    /// Puts a request that was held, refused or expired down to its cluster's migration.
    pub(crate) fn count(&self, scope: &Scope, decision: Decision) {
        if let Ok(Location { migration: Some(record), .. }) = self.snapshot().locate(scope) {
            self.history.count(record, decision);
        }
    }

    /// Counts the requests in flight by cluster, leaving out those whose cluster the gate cannot name.
    pub(crate) fn live_counts(&self) -> HashMap<ClusterName, LiveCounts> {
        let snapshot = self.snapshot();
        let mut counts = HashMap::<_, LiveCounts>::new();
        for entry in self.traffic.find(TrackedRequest::is_live) {
            if let Some(cluster) = snapshot.cluster_of(&entry.scope) {
                counts.entry(cluster).or_default().count(entry.kind);
            }
        }
        counts
    }

    pub(crate) fn live_totals(&self) -> LiveCounts {
        let mut totals = LiveCounts::default();
        self.traffic.find(TrackedRequest::is_live).iter().for_each(|entry| totals.count(entry.kind));
        totals
    }
}
