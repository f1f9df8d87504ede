//! The settings and shards that a reload replaces.

use std::{ops::Deref, sync::Arc};

use config::{MigrationSettings, ShardId};
use jiff::Timestamp;

use super::{KcpSetup, Lookup, bypass::Bypass, fence::Fence, pace::Pacer, state::Snapshot};
use crate::upstream::Shards;

/// The parts of admission that are built from the config.
pub(crate) struct Setup {
    pub(crate) settings: MigrationSettings,
    /// In the order of the topology, so a `ShardId` is an index.
    pub(crate) shards: Shards,
    pub(crate) lookup: Option<Arc<Lookup>>,
    pub(crate) fence: Fence,
    /// `None` unless the gate follows kcp.
    pub(crate) kcp: Option<KcpSetup>,
    pub(crate) bypass: Arc<Bypass>,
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
    pub(super) fn after(mut self, earlier: &Self) -> Self {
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

/// Everything that admits and routes a request. A change or a reload replaces it as a whole.
pub struct ActiveState {
    pub(crate) snapshot: Snapshot,
    pub(crate) setup: Arc<Setup>,
    /// When wildcard watches were last forced to relist. See `wildcards`.
    pub(crate) wildcards_relisted: Option<Timestamp>,
}

impl ActiveState {
    /// Whether `theirs`, a shard of the `other` state, has neither the name nor an API server of this state's `ours`.
    pub(super) fn is_other_shard(&self, ours: ShardId, other: &Self, theirs: ShardId) -> bool {
        self.topology.shard_name(ours) != other.topology.shard_name(theirs)
            && !self.setup.shards[ours.0].has_data_of(&other.setup.shards[theirs.0])
    }
}

impl Deref for ActiveState {
    type Target = Snapshot;

    fn deref(&self) -> &Snapshot {
        &self.snapshot
    }
}
