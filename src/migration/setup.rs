//! The settings and shards that a reload replaces, and how they become active in one step with the snapshot.

use std::{ops::Deref, sync::Arc};

use jiff::Timestamp;

use super::{
    Coordinator, Lookup,
    bypass::Bypass,
    fence::Fence,
    kcp::KcpSetup,
    pace::Pacer,
    publish::end,
    state::{Reach, Snapshot},
    traffic::{EndReason, RequestKind},
};
use crate::{
    config::{MigrationSettings, Topology},
    kubernetes::Scope,
    upstream::Shards,
};

/// What admission needs that is built from the config.
pub(crate) struct Setup {
    pub(crate) settings: MigrationSettings,
    /// In the order of the topology, so a `ShardId` is an index.
    pub(crate) shards: Shards,
    pub(crate) lookup: Option<Arc<Lookup>>,
    pub(crate) fence: Fence,
    /// `None` unless the gate follows kcp.
    pub(crate) kcp: Option<KcpSetup>,
    pub(super) bypass: Arc<Bypass>,
    /// One for each shard, or none if pacing is off.
    pub(crate) pacers: Vec<Pacer>,
}

impl Setup {
    pub(crate) fn new(settings: MigrationSettings, shards: Shards, lookup: Option<Arc<Lookup>>) -> Self {
        let fence = Fence::new(usize::from(settings.fence_memory_mib.get()) << 20);
        let bypass = Arc::new(Bypass::new(settings.bypass_groups.clone(), shards.clone()));
        // A program that embeds the layer has no `shards`, and is one shard itself.
        let pacers =
            (0..shards.len().max(1)).filter_map(|_| Pacer::new(settings.release_concurrency)).collect();
        Self { settings, shards, lookup, fence, kcp: None, bypass, pacers }
    }

    pub(crate) fn beside(self, kcp: Option<KcpSetup>) -> Self {
        Self { kcp, ..self }
    }

    /// Carries over the fence's memory and the bypass's cache from `earlier`, unless their settings have changed.
    fn after(mut self, earlier: &Self) -> Self {
        if self.settings.fence_memory_mib == earlier.settings.fence_memory_mib {
            self.fence = earlier.fence.clone();
        }
        let are_the_same = self.shards.iter().map(Arc::as_ptr).eq(earlier.shards.iter().map(Arc::as_ptr));
        if are_the_same && self.settings.bypass_groups == earlier.settings.bypass_groups {
            self.bypass = earlier.bypass.clone();
        }
        self
    }
}

/// All that a request is judged and routed by, as of one moment.
pub(crate) struct ActiveState {
    pub(crate) snapshot: Snapshot,
    pub(crate) setup: Arc<Setup>,
    /// When wildcard watches last had to list again.
    pub(super) wildcards_relisted: Option<Timestamp>,
}

impl Deref for ActiveState {
    type Target = Snapshot;

    fn deref(&self) -> &Snapshot {
        &self.snapshot
    }
}

impl Coordinator {
    /// Applies a reloaded config. Changes nothing if the state does not fit `topology`, or a closed cluster would
    /// become reachable.
    pub(crate) async fn reconfigure(&self, topology: Topology, setup: Setup) -> anyhow::Result<()> {
        let _writer = self.writer.lock().await;
        let (before, fingerprint) = (self.snapshot(), topology.fingerprint());
        let snapshot = Snapshot::new(Arc::new(topology), before.state.clone())?;
        for record in before.state.closed() {
            if let Some(reach) = Reach::of(&record.cluster, &before.topology) {
                reach.ensure_kept(&record.cluster, &snapshot)?;
            }
        }
        let after =
            Arc::new(ActiveState { snapshot, setup: Arc::new(setup.after(&before.setup)), ..*before });
        self.active.store(after.clone());
        // A stream that now maps to another shard or migration cannot continue from its version, so it is ended.
        let stays = |scope: &Scope| match [&before, &after]
            .map(|active| Some((active, active.locate(scope).ok()?)))
        {
            [Some((before, from)), Some((after, to))] => {
                let [old, new] = [from.migration, to.migration].map(|record| Some(record?.revision));
                old == new && before.setup.shards[from.shard.0].has_data_of(&after.setup.shards[to.shard.0])
            }
            [from, to] => from.is_none() && to.is_none(),
        };
        let moved = self.traffic.find(|entry| entry.kind != RequestKind::Write).into_iter();
        let moved = moved.filter(|entry| !stays(&entry.scope));
        end(moved.collect(), EndReason::Changed);
        for cluster in after.topology.clusters.keys() {
            let [from, to] =
                [&before, &after].map(|at| at.route(cluster).map(|id| at.topology.shard_name(id).as_str()));
            if from.is_some() && from != to {
                tracing::warn!(%cluster, from, to, "the config has moved a cluster, with no drain and no fence");
            }
        }
        self.progress.send_modify(|progress| {
            (progress.topology, progress.holds_by_default) =
                (fingerprint, !after.setup.settings.hold.is_zero())
        });
        Ok(())
    }
}
