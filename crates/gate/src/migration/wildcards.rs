//! Decides when wildcard watchers must relist, after kcp has moved a cluster from or to this shard.
//!
//! kcp removes a cluster with range deletes, whose events share one resourceVersion. A wildcard watcher then misses
//! most of them, and keeps those objects for ever. So the gate ends such watches, and fences their versions.

use config::Wildcards;
use jiff::Timestamp;
use wire::{RequestInfo, Scope, ShardName, Verb};

use super::{ActiveState, Setup, clock, state::State};

/// Relists happen at multiples of this many seconds of Unix time. So moves that end close together share one relist,
/// and replicas agree on its time without storing anything.
const INTERVAL_SECONDS: i64 = 10;
/// A bit that keeps the fence's key for a relist apart from its keys for clusters, which are revisions of the state.
const FENCE_KEY: u64 = 1 << 62;

/// Whether a relist applies to this request. The two resources by which kcp's front-proxy routes are exempt, because it
/// would back off for up to a minute, and meanwhile send requests to the shard that a cluster has left.
pub(crate) fn is_relisted(scope: &Scope, info: &RequestInfo) -> bool {
    *scope == Scope::Wildcard
        && matches!(info.verb, Verb::List | Verb::Watch)
        && !matches!(
            (&*info.group, &*info.resource),
            ("core.kcp.io", "logicalclusters") | ("tenancy.kcp.io", "workspaces")
        )
}

/// The relist time for a move that ended `at`, if it was to or from this shard. An unknown origin may be this shard.
pub(crate) fn relist_for(
    setup: &Setup,
    origin: Option<&ShardName>,
    destination: Option<&ShardName>,
    at: Timestamp,
) -> Option<Timestamp> {
    let own = &setup.kcp.as_ref().filter(|kcp| kcp.wildcards == Wildcards::Relist)?.shard;
    let is_ours = destination? == own || origin.is_none_or(|origin| origin == own);
    Timestamp::from_second((at.as_second() / INTERVAL_SECONDS + 1) * INTERVAL_SECONDS)
        .ok()
        .filter(|_| is_ours)
}

/// The relist times of the ended migrations that have changed `after` a revision. Some may be in the future.
pub(crate) fn relists<'a>(
    state: &'a State,
    after: u64,
    setup: &'a Setup,
) -> impl Iterator<Item = Timestamp> + 'a {
    state.migrations.changed_after(after).filter_map(|record| {
        let kcp = record.kcp.as_ref()?;
        relist_for(setup, kcp.origin.as_ref(), kcp.destination.as_ref(), record.ended_at?)
    })
}

/// The latest relist that is already due. A starting gate fences it, because a watcher may have slept through it.
pub(crate) fn last_relist(state: &State, setup: &Setup) -> Option<Timestamp> {
    relists(state, 0, setup).filter(|at| *at <= Timestamp::now()).max()
}

impl ActiveState {
    /// The fence's key for the versions of wildcard requests. `None` unless a relist was recent enough to be fenced.
    pub(crate) fn wildcard_fence(&self, now: Timestamp) -> Option<u64> {
        self.setup.kcp.as_ref().filter(|kcp| kcp.wildcards == Wildcards::Relist)?;
        let at = self.wildcards_relisted?;
        let length = self.setup.settings.fence;
        (now < clock::end_of(at, length)).then(|| FENCE_KEY | at.as_second().unsigned_abs())
    }
}
