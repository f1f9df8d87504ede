//! Carries out commands, one at a time: decide, store, publish, end the cluster's streams.
//!
//! Requests see a state only once it is on disk, and never wait for the disk.

use std::{collections::HashMap, sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use jiff::Timestamp;
use tokio::sync::{Mutex, Notify, watch};
use tracing::{error, info};

use crate::{
    api::ClusterName,
    state::{Action, Command, Migration, Phase, Refusal, Snapshot, Topology},
    store::Store,
    traffic::{Ending, Entry, Kind, Traffic},
};

/// How long a watch has to reach the end of its event before it is cut.
const END_GRACE: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub(crate) enum ChangeError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("the change could not be stored, and is not in force: {0:#}")]
    Failed(#[from] anyhow::Error),
    #[error(
        "after {}, cluster \"{cluster}\" is still Draining, with {writes} writes outstanding. It stays closed; \
         do not copy it yet. Repeat the start to go on waiting, or abort",
        crate::duration::format(*limit)
    )]
    StillDraining { cluster: ClusterName, writes: usize, limit: Duration },
}

/// What is under way.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LiveCounts {
    pub(crate) watches: usize,
    pub(crate) streams: usize,
    pub(crate) writes: usize,
    pub(crate) held: usize,
}

impl LiveCounts {
    fn count(&mut self, kind: Kind) {
        *match kind {
            Kind::Watch => &mut self.watches,
            Kind::Stream => &mut self.streams,
            Kind::Write => &mut self.writes,
            Kind::Held => &mut self.held,
        } += 1;
    }
}

pub(crate) struct Coordinator {
    snapshot: ArcSwap<Snapshot>,
    /// Holding it is the right to change the state.
    store: Arc<Mutex<Store>>,
    /// Told of each new snapshot.
    pub(super) changed: Notify,
    /// Told of each reopening by force.
    pub(crate) forced: watch::Sender<()>,
    pub(super) traffic: Traffic,
}

impl Coordinator {
    pub(crate) fn start(topology: Topology, store: Store) -> anyhow::Result<Arc<Self>> {
        let this = Arc::new(Self {
            snapshot: ArcSwap::from_pointee(Snapshot::new(Arc::new(topology), store.load()?)?),
            store: Arc::new(Mutex::new(store)),
            changed: Notify::new(),
            forced: watch::Sender::default(),
            traffic: Traffic::default(),
        });
        let snapshot = this.snapshot();
        for (name, declared) in &snapshot.topology.clusters {
            if let Some(stored) = snapshot.route(name).filter(|stored| *stored != declared.shard) {
                let [shard, configured] =
                    [stored, declared.shard].map(|id| snapshot.topology.shard_name(id).as_str());
                info!(cluster = %name, shard, configured, "a migration's stored route overrides the config");
            }
        }
        for migration in snapshot.state.migrations.values().filter(|migration| migration.phase.is_closed()) {
            info!(cluster = %migration.cluster, owner = migration.owner.as_str(), "cluster is still closed");
            // The writes that an earlier process was waiting for can no longer be acknowledged.
            this.begin_drain(migration);
        }
        Ok(this)
    }

    fn begin_drain(self: &Arc<Self>, migration: &Arc<Migration>) {
        if migration.phase == Phase::Draining {
            tokio::spawn(self.clone().drain(migration.clone()));
        }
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

    fn change(
        self: &Arc<Self>,
        store: &Store,
        command: &Command,
        from: &str,
    ) -> Result<Arc<Migration>, ChangeError> {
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
        self.snapshot.store(after);
        // A change that leaves the cluster closed is nothing to the streams that bypassed it.
        let was_closed = before.state.migrations.get(&migration.cluster).is_some_and(|m| m.phase.is_closed());
        let stays_closed = was_closed && migration.phase.is_closed();
        let earlier = |entry: &Entry| {
            let was_judged =
                stays_closed && before.cluster_of(&entry.scope).as_ref() == Some(&migration.cluster);
            entry.admitted_at < migration.revision && !was_judged
        };
        let ended = end(self.entries_of(&migration.cluster, earlier), Ending::Changed);
        let forced = matches!(command.action, Action::Finish { force: true } | Action::Abort { force: true });
        self.forced.send_if_modified(|()| forced);
        info!(
            cluster = %migration.cluster,
            phase = %migration.phase,
            owner = migration.owner.as_str(),
            by = command.owner.as_str(),
            from,
            forced,
            origin = %migration.origin,
            destination = migration.destination.as_ref().map(|shard| shard.as_str()),
            revision = migration.revision,
            streams_ended = ended,
            "migration changed"
        );
        self.changed.notify_waiters();
        self.begin_drain(&migration);
        Ok(migration)
    }

    pub(super) fn entries_of(
        &self,
        cluster: &ClusterName,
        wanted: impl Fn(&Entry) -> bool,
    ) -> Vec<Arc<Entry>> {
        let snapshot = self.snapshot();
        self.traffic.find(|entry| wanted(entry) && snapshot.may_reach(&entry.scope, cluster))
    }

    /// Ends every stream, and refuses every held request.
    pub(crate) fn shut_down(&self) {
        end(self.traffic.find(|_| true), Ending::Shutdown);
    }

    /// What is under way now, on each cluster that the gate can name.
    pub(crate) fn live_counts(&self) -> HashMap<ClusterName, LiveCounts> {
        let snapshot = self.snapshot();
        let mut counts = HashMap::<_, LiveCounts>::new();
        for entry in self.traffic.find(Entry::is_live) {
            if let Some(cluster) = snapshot.cluster_of(&entry.scope) {
                counts.entry(cluster).or_default().count(entry.kind);
            }
        }
        counts
    }

    pub(crate) fn live_totals(&self) -> LiveCounts {
        let mut totals = LiveCounts::default();
        self.traffic.find(Entry::is_live).iter().for_each(|entry| totals.count(entry.kind));
        totals
    }
}

/// Ends streams and wakes held requests. Writes are left to finish. Returns how many streams there were.
fn end(mut entries: Vec<Arc<Entry>>, ending: Ending) -> usize {
    entries.retain(|entry| entry.kind != Kind::Write && entry.is_live());
    entries.iter().for_each(|entry| entry.end(ending));
    entries.retain(|entry| entry.kind != Kind::Held);
    let count = entries.len();
    if count > 0 {
        tokio::spawn(async move {
            tokio::time::sleep(END_GRACE).await;
            entries.iter().for_each(|stream| stream.cut());
        });
    }
    count
}
