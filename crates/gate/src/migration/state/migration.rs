//! The record of a migration. Its serde form is the stored format, so a change here is a change of format.

use std::time::Duration;

use api::{Owner, Phase};
use config::{MigrationSettings, WatchExpiry};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use transport::secret::{hex, sha256};
use wire::{ClusterName, ShardName, WorkspacePath};

use super::{Carry, Following, Reach};
use crate::migration::clock;

/// A resourceVersion that separates a cluster's old versions, at or below it, from those that are valid now.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Floor {
    pub(crate) revision: u64,
    /// The groups of aggregated APIs, which have versions of their own.
    pub(crate) exempt_groups: Vec<String>,
    /// Resources in an etcd of their own, each as `plural` or `plural.group`. The fence covers them instead.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) exempt_resources: Vec<String>,
}

/// The fence of a finish that had no floor or could not vouch for it, or of a rewrite that failed. Later floors do not
/// replace it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct KeptFence {
    pub(crate) since: Timestamp,
    /// `None` means the config's value.
    #[serde(with = "wire::duration::optional")]
    pub(crate) length: Option<Duration>,
    /// The revision of the state that raised the fence. `Snapshot::apply` fills it in if it is 0.
    pub(crate) revision: u64,
    /// Set after a rewrite that failed. Such a fence stands even if a later migration asks for a shorter one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) forced: bool,
}

/// A cluster's latest migration. It stays after it ends, because it holds the route and the fence.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Migration {
    pub(crate) cluster: ClusterName,
    pub(crate) phase: Phase,
    pub(crate) owner: Owner,
    pub(crate) origin: ShardName,
    /// `None` reopens the cluster on its origin.
    pub(crate) destination: Option<ShardName>,
    /// Workspace paths of the cluster, in addition to those in the config.
    pub(crate) paths: Vec<WorkspacePath>,
    /// `None`, here and in `fence`, means the config's value.
    #[serde(with = "wire::duration::optional")]
    pub(crate) hold: Option<Duration>,
    #[serde(with = "wire::duration::optional")]
    pub(crate) fence: Option<Duration>,
    /// The revision of the state that last changed this record.
    pub(crate) revision: u64,
    pub(crate) started_at: Timestamp,
    pub(crate) ended_at: Option<Timestamp>,
    /// Whether an earlier migration changed the cluster's shard. Set only in a shared store, which deletes records.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_moved: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) kcp: Option<Following>,
    /// How long after `started_at` the migration aborts itself. Only a closed cluster's record has it.
    #[serde(default, skip_serializing_if = "Option::is_none", with = "wire::duration::optional")]
    pub(crate) deadline: Option<Duration>,
    /// Replaces the fence. A floor carries over to the next migration, until a finish replaces or drops it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) floor: Option<Floor>,
    /// Set if clients may hold versions above the floor that the cluster never had on its present shard.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) kept_fence: Option<KeptFence>,
    /// How the config let requests name the cluster when it closed. Only a closed cluster's record has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) reach: Option<Reach>,
    /// `None` if the migration ends every watch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) carry: Option<Carry>,
}

/// A migration is known by its cluster and its start, so its id needs no storing, and every release must derive the same.
pub(crate) fn migration_id(cluster: &ClusterName, started_at: Timestamp) -> String {
    hex(&sha256(format!("{cluster} {}", started_at.as_nanosecond()).as_bytes())[..6])
}

impl Migration {
    pub(crate) fn id(&self) -> String {
        migration_id(&self.cluster, self.started_at)
    }

    /// A migration in place that starts `now`, with the config's settings. It keeps the `earlier` floor and fence.
    pub(super) fn draining(
        cluster: ClusterName,
        owner: Owner,
        origin: ShardName,
        earlier: Option<&Self>,
        now: Timestamp,
    ) -> Self {
        Self {
            cluster,
            phase: Phase::Draining,
            owner,
            origin,
            destination: None,
            paths: Vec::new(),
            hold: None,
            fence: None,
            revision: 0,
            started_at: now,
            ended_at: None,
            has_moved: false,
            kcp: None,
            deadline: None,
            floor: earlier.and_then(|earlier| earlier.floor.clone()),
            kept_fence: earlier
                .and_then(|earlier| earlier.fence_for_unfinished_rewrite(now).or(earlier.fence_to_keep())),
            reach: None,
            carry: None,
        }
    }

    fn fence_to_keep(&self) -> Option<KeptFence> {
        match self.ended_at {
            Some(since) if self.phase == Phase::Completed && self.floor.is_none() => {
                Some(KeptFence { since, length: self.fence, revision: self.revision, forced: false })
            }
            _ => self.kept_fence,
        }
    }

    /// The shard that serves the cluster now.
    pub(crate) fn route(&self) -> &ShardName {
        self.destination.as_ref().filter(|_| self.phase == Phase::Completed).unwrap_or(&self.origin)
    }

    /// The origin and destination to show to an operator. For a move by kcp, these are kcp's names for the shards.
    pub(crate) fn shards(&self) -> (ShardName, Option<ShardName>) {
        let kcp = self.kcp.as_ref().filter(|_| self.owner == Owner::kcp());
        (
            kcp.and_then(|kcp| kcp.origin.clone()).unwrap_or_else(|| self.origin.clone()),
            kcp.and_then(|kcp| kcp.destination.clone()).or_else(|| self.destination.clone()),
        )
    }

    /// Whether this record belongs to a different migration than `earlier` does.
    pub(crate) fn is_other_than(&self, earlier: Option<&Self>) -> bool {
        earlier.is_none_or(|earlier| earlier.started_at != self.started_at)
    }

    /// Whether this migration or an earlier one moved the cluster to another shard.
    pub(crate) fn has_changed_shard(&self) -> bool {
        self.has_moved || *self.route() != self.origin
    }

    /// How long requests wait while the cluster is closed.
    pub(crate) fn hold_under(&self, settings: &MigrationSettings) -> Duration {
        self.hold.unwrap_or(settings.hold)
    }

    /// How a watch that is opened while the cluster is closed gets its 410.
    pub(crate) fn watch_expiry_under(&self, settings: &MigrationSettings) -> WatchExpiry {
        if self.keeps_watches() { WatchExpiry::Event } else { settings.watch_expiry }
    }

    /// How long the fence stands after the cluster reopens.
    pub(crate) fn fence_under(&self, settings: &MigrationSettings) -> Duration {
        self.fence.unwrap_or(settings.fence)
    }

    /// When the cluster's fence expires, or `None` if the cluster is not fenced now.
    pub(crate) fn fenced_until(&self, settings: &MigrationSettings, now: Timestamp) -> Option<Timestamp> {
        let length = Some(self.fence_under(settings)).filter(|length| !length.is_zero())?;
        Some(clock::end_of(self.ended_at?, length)).filter(|until| now < *until)
    }

    /// Set if a client may resume only from a version that it has received since this revision of the state.
    pub(crate) fn fenced_since(&self, settings: &MigrationSettings, now: Timestamp) -> Option<u64> {
        let is_fenced = self.fenced_until(settings, now).is_some();
        // An abort that has kept the watches has also left every version valid.
        if self.floor.is_none() && !self.keeps_watches() && is_fenced {
            return Some(self.revision);
        }
        let stands =
            |kept: &KeptFence| now < clock::end_of(kept.since, kept.length.unwrap_or(settings.fence));
        self.kept_fence.filter(|kept| (is_fenced || kept.forced) && stands(kept)).map(|kept| kept.revision)
    }

    /// Like `fenced_since`, for a resource that the floor spares. The record's revision changes after the finish too, so the
    /// time of the reopening stands for it. That is above any revision.
    pub(crate) fn exempt_fenced_since(&self, settings: &MigrationSettings, now: Timestamp) -> Option<u64> {
        self.fenced_until(settings, now).and(self.ended_at).map(|at| at.as_microsecond().unsigned_abs())
    }

    pub(crate) fn aborts_at(&self) -> Option<Timestamp> {
        self.started_at.checked_add(self.deadline?).ok()
    }

    /// The record after a finish. Without a `floor`, the cluster gets the fence.
    pub(super) fn completed(self, floor: Option<Floor>, now: Timestamp) -> Self {
        let kept_fence = self.kept_fence.filter(|_| floor.is_some());
        Self {
            phase: Phase::Completed,
            ended_at: Some(now),
            deadline: None,
            reach: None,
            floor,
            kept_fence,
            carry: None,
            ..self
        }
    }

    pub(super) fn aborted(self, now: Timestamp) -> Self {
        Self { phase: Phase::Aborted, ended_at: Some(now), deadline: None, reach: None, ..self }
    }

    pub(crate) fn etag(&self) -> String {
        format!("\"{}\"", self.revision)
    }
}
