//! Carries out commands, one at a time: decide, store, publish, end the cluster's streams.
//!
//! Requests see a state only once it is on disk, and never wait for the disk.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use arc_swap::ArcSwap;
use jiff::Timestamp;
use quick_cache::sync::Cache;
use tokio::sync::Mutex;
use tracing::{error, info};

use crate::{
    api::{ClusterName, WorkspacePath},
    state::{Action, Command, Migration, Refusal, Snapshot, Topology},
    store::Store,
    traffic::{Ending, Entry, Kind, Traffic},
};

/// How long a watch has to reach the end of its event before it is cut.
const END_GRACE: Duration = Duration::from_secs(1);
/// How many undeclared workspace paths are remembered, and for how long, to warn of them.
const MAX_UNKNOWN_PATHS: usize = 256;
const UNKNOWN_PATH_MEMORY: Duration = Duration::from_secs(3600);

#[derive(Debug, thiserror::Error)]
pub(crate) enum ChangeError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("the change could not be stored, and is not in force: {0:#}")]
    Failed(#[from] anyhow::Error),
}

/// What is open on one cluster.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LiveCounts {
    pub(crate) watches: usize,
    pub(crate) streams: usize,
}

pub(crate) struct Coordinator {
    snapshot: ArcSwap<Snapshot>,
    /// Holding it is the right to change the state.
    store: Arc<Mutex<Store>>,
    pub(super) traffic: Traffic,
    unknown_paths: Cache<WorkspacePath, Instant>,
}

impl Coordinator {
    pub(crate) fn new(topology: Topology, store: Store) -> anyhow::Result<Self> {
        let snapshot = Snapshot::new(Arc::new(topology), store.load()?)?;
        for migration in snapshot.state.migrations.values().filter(|migration| migration.phase.is_closed()) {
            info!(cluster = %migration.cluster, owner = migration.owner.as_str(), "cluster is still closed");
        }
        Ok(Self {
            snapshot: ArcSwap::from_pointee(snapshot),
            store: Arc::new(Mutex::new(store)),
            traffic: Traffic::default(),
            unknown_paths: Cache::new(MAX_UNKNOWN_PATHS),
        })
    }

    pub(crate) fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshot.load_full()
    }

    pub(super) fn revision(&self) -> u64 {
        self.snapshot.load().state.revision
    }

    /// `from` says where the command came from, for the log.
    pub(crate) async fn execute(
        self: &Arc<Self>,
        command: Command,
        from: String,
    ) -> Result<Arc<Migration>, ChangeError> {
        let store = self.store.clone().lock_owned().await;
        let (this, runtime) = (self.clone(), tokio::runtime::Handle::current());
        // On its own thread, so that a caller who hangs up cannot leave a change stored but not in force.
        let change = tokio::task::spawn_blocking(move || {
            let _runtime = runtime.enter();
            this.change(&store, &command, &from)
        });
        change.await.map_err(anyhow::Error::from)?
    }

    fn change(&self, store: &Store, command: &Command, from: &str) -> Result<Arc<Migration>, ChangeError> {
        let before = self.snapshot();
        let migration = Arc::new(before.apply(command, Timestamp::now())?);
        if migration.revision <= before.state.revision {
            return Ok(migration);
        }
        let after = Snapshot::new(before.topology.clone(), before.state.with(migration.clone()));
        let after = Arc::new(after.map_err(anyhow::Error::from)?);
        store
            .save(&after.state)
            .inspect_err(|error| error!(error = format!("{error:#}"), "cannot store a change"))?;
        self.snapshot.store(after.clone());
        let ended = self.end_streams(Ending::Expired, |entry| {
            entry.admitted_at < migration.revision
                && after.cluster_of(&entry.scope).as_ref() == Some(&migration.cluster)
        });
        info!(
            cluster = %migration.cluster,
            phase = %migration.phase,
            owner = migration.owner.as_str(),
            by = command.owner.as_str(),
            from,
            forced = matches!(command.action, Action::Finish { force: true } | Action::Abort { force: true }),
            origin = %migration.origin,
            destination = migration.destination.as_ref().map(|shard| shard.as_str()),
            revision = migration.revision,
            streams_ended = ended,
            "migration changed"
        );
        Ok(migration)
    }

    /// Returns how many there were.
    pub(crate) fn end_streams(&self, ending: Ending, wanted: impl Fn(&Entry) -> bool) -> usize {
        let streams = self.traffic.find(|entry| !entry.is_ending() && wanted(entry));
        streams.iter().for_each(|stream| stream.end(ending));
        let count = streams.len();
        tokio::spawn(async move {
            tokio::time::sleep(END_GRACE).await;
            streams.iter().for_each(|stream| stream.cut());
        });
        count
    }

    /// What is open now. Streams whose cluster the gate does not know count under `None`.
    pub(crate) fn live_counts(&self) -> HashMap<Option<ClusterName>, LiveCounts> {
        let snapshot = self.snapshot();
        let mut counts = HashMap::<_, LiveCounts>::new();
        for entry in self.traffic.find(|entry| !entry.is_ending()) {
            let counts = counts.entry(snapshot.cluster_of(&entry.scope)).or_default();
            match entry.kind {
                Kind::Watch => counts.watches += 1,
                Kind::Stream => counts.streams += 1,
            }
        }
        counts
    }

    pub(super) fn note_unknown_path(&self, path: &WorkspacePath) {
        if self.unknown_paths.get(path).is_none_or(|seen| seen.elapsed() > UNKNOWN_PATH_MEMORY / 60) {
            self.unknown_paths.insert(path.clone(), Instant::now());
        }
    }

    /// Workspace paths in recent use that the gate cannot resolve. Any of them may name a closed cluster.
    pub(crate) fn unknown_paths(&self) -> Vec<WorkspacePath> {
        let snapshot = self.snapshot();
        let recent = self.unknown_paths.iter().filter(|(_, seen)| seen.elapsed() < UNKNOWN_PATH_MEMORY);
        let mut paths: Vec<_> =
            recent.map(|(path, _)| path).filter(|path| snapshot.resolve(path).is_none()).collect();
        paths.sort();
        paths
    }
}
