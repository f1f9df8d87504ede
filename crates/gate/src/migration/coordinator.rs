//! Holds the active state and the requests in flight, and takes commands.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
};

use api::{Phase, UnknownWrites};
use arc_swap::ArcSwap;
use config::Topology;
use futures_util::future::join_all;
use tokio::{sync::watch, time::Instant};
use tokio_util::sync::CancellationToken;
use tracing::info;
use transport::sync::lock;
use wire::ClusterName;

use super::{
    ActiveState, Actor, Replicas, Setup, barrier, clock,
    commit::{self, CommandOutcome, CommandQueue, Committer},
    deadline,
    state::{Command, Migration, Snapshot, State},
    store::{OpenedStore, Store},
    traffic::{LiveCounts, TrackedRequest, Traffic},
    wildcards,
    write::UnknownWriteLog,
};

/// Is told of each change of the state, and cannot affect it. `activity::history` is the only observer.
pub(crate) trait Observer: Send + Sync {
    fn note_start(&self, state: &State);

    /// Notes a published record. If the record has just closed its cluster, `open` are the streams that were open.
    fn note_change(&self, record: &Migration, open: &[&TrackedRequest]);

    /// Notes that a watch which was open at the close goes on, now that `record` has reopened its cluster.
    fn note_carried(&self, record: &Migration, watch: &TrackedRequest);

    /// Notes who gave the command that began the migration, ended it, or both.
    fn note_order(&self, record: &Migration, started_by: Option<&str>, ended_by: Option<&str>, forced: bool);
}

/// How far this process has applied the state, and so what it can acknowledge to the other replicas.
#[derive(Default)]
pub(crate) struct AppliedState {
    /// The active revision. The streams that this revision affects have been told to end.
    pub(crate) revision: u64,
    /// The fingerprint of the active config's topology.
    pub(crate) topology: String,
    /// Whether the active config has a `migration.hold`.
    pub(crate) holds_by_default: bool,
    /// The clusters that still have earlier writes outstanding, each with the revision of its `Draining` record.
    pub(crate) draining: BTreeMap<ClusterName, u64>,
}

/// The one place where the migration state changes, and from which requests read it.
pub struct Coordinator {
    pub(super) active: ArcSwap<ActiveState>,
    /// Whoever replaces `active` must hold this lock.
    pub(crate) committer: tokio::sync::Mutex<Committer>,
    pub(super) queue: CommandQueue,
    /// `None` unless the state is shared.
    pub(crate) replicas: Option<Arc<dyn Replicas>>,
    pub(super) observer: Option<Arc<dyn Observer>>,
    /// Notifies its subscribers of each new state and each reload.
    pub(crate) progress: watch::Sender<AppliedState>,
    /// Signalled when a finish or abort with `force` reopens a cluster, so that the follower checks kcp again.
    pub(crate) forced: watch::Sender<()>,
    pub(crate) traffic: Traffic,
    pub(super) unanswered: Mutex<UnknownWriteLog>,
    /// Tells `barrier::drained` the cause whenever a save has definitely failed.
    pub(super) store_refused: watch::Sender<String>,
    /// Cancelled when the gate has stopped, or this replica has left. No drain goes on after that.
    pub(crate) stopped: CancellationToken,
}

impl Coordinator {
    /// Checks the stored state against the config, and resumes the drains and deadlines that the state holds.
    pub(crate) fn start(
        topology: Topology,
        setup: Arc<Setup>,
        OpenedStore { store, state, reach_file }: OpenedStore,
        observer: Option<Arc<dyn Observer>>,
    ) -> anyhow::Result<Arc<Self>> {
        let progress = AppliedState {
            revision: state.revision,
            topology: topology.fingerprint(),
            holds_by_default: !setup.settings.hold.is_zero(),
            ..AppliedState::default()
        };
        clock::check();
        let snapshot = Snapshot::new(Arc::new(topology), state)?;
        snapshot.ensure_stored_reach(reach_file.as_ref())?;
        observer.iter().for_each(|observer| observer.note_start(&snapshot.state));
        let replicas = if let Store::Shared(replicas) = &store { Some(replicas.clone()) } else { None };
        let wildcards_relisted = wildcards::last_relist(&snapshot.state, &setup);
        let this = Arc::new(Self {
            active: ArcSwap::from_pointee(ActiveState { snapshot, setup, wildcards_relisted }),
            committer: Committer { store, refreshed: Instant::now() }.into(),
            queue: CommandQueue::default(),
            stopped: replicas.as_ref().map(|replicas| replicas.left().child_token()).unwrap_or_default(),
            replicas,
            observer,
            progress: watch::Sender::new(progress),
            forced: watch::Sender::default(),
            traffic: Traffic::default(),
            unanswered: Mutex::default(),
            store_refused: watch::Sender::default(),
        });
        let snapshot = this.snapshot();
        for (name, declared) in &snapshot.topology.clusters {
            if let Some(stored) = snapshot.route(name).filter(|stored| *stored != declared.shard) {
                let shard = snapshot.topology.shard_name(stored).as_str();
                let configured = snapshot.topology.shard_name(declared.shard).as_str();
                info!(cluster = %name, shard, configured, "a migration's stored route overrides the config");
            }
        }
        snapshot.state.migrations.values().for_each(|migration| deadline::watch(&this, migration));
        for migration in snapshot.state.closed() {
            info!(cluster = %migration.cluster, owner = migration.owner.as_str(), "cluster is still closed");
            if migration.phase == Phase::Draining {
                // A previous process admitted the outstanding writes, and their answers can no longer reach any client.
                tokio::spawn(barrier::drain(this.clone(), migration.clone(), Vec::new()));
            }
        }
        Ok(this)
    }

    pub async fn execute(self: &Arc<Self>, command: Command, actor: Actor) -> CommandOutcome {
        commit::enqueue(self, command, actor).await.outcome().await
    }

    /// Queues the commands in order, and returns their results in the same order.
    pub(crate) async fn execute_all(
        self: &Arc<Self>,
        commands: Vec<Command>,
        from: &str,
    ) -> Vec<CommandOutcome> {
        let mut outcomes = Vec::new();
        for command in commands {
            outcomes.push(commit::enqueue(self, command, from.into()).await.outcome());
        }
        join_all(outcomes).await
    }

    /// Loads and publishes every change that other replicas had stored before this call.
    pub(crate) async fn refresh(self: &Arc<Self>) -> anyhow::Result<()> {
        if self.replicas.is_none() {
            return Ok(());
        }
        let asked = Instant::now();
        let mut committer = self.committer.lock().await;
        if committer.refreshed > asked { Ok(()) } else { committer.refresh(self).await }
    }

    /// Unlocks the state folder, once the change under way has been stored. Later commands fail. Background tasks may
    /// hold the coordinator for a while, so dropping it would not unlock the folder in time.
    pub(crate) async fn close_folder(&self) {
        if self.replicas.is_none() {
            self.stopped.cancel();
            self.committer.lock().await.store = Store::Closed;
        }
    }

    pub fn snapshot(&self) -> Arc<ActiveState> {
        self.active.load_full()
    }

    pub(super) fn is_active(&self, snapshot: &ActiveState) -> bool {
        std::ptr::eq(&**self.active.load(), snapshot)
    }

    /// Reads the active state at less cost than `snapshot`.
    pub(crate) fn peek<T>(&self, read: impl FnOnce(&ActiveState) -> T) -> T {
        read(&self.active.load())
    }

    pub(crate) fn revision(&self) -> u64 {
        self.active.load().state.revision
    }

    /// The fingerprint of the active config's topology.
    pub(crate) fn topology(&self) -> String {
        self.progress.borrow().topology.clone()
    }

    /// See [`Replicas::contact_period`]. A gate without replicas is always in touch.
    pub(crate) fn contact_period(&self) -> Option<u64> {
        self.replicas.as_ref().map_or(Some(0), |replicas| replicas.contact_period())
    }

    /// The cluster's writes that ended without an answer in this process, and may still commit.
    pub(crate) fn unknown_writes(&self, cluster: &ClusterName) -> UnknownWrites {
        let vanished_stop = self.replicas.as_ref().map(|replicas| replicas.until_vanished_stop());
        lock(&self.unanswered).of_cluster(&self.snapshot(), cluster, vanished_stop)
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
}
