//! Makes wildcard lists and watches start afresh after kcp has moved a cluster from or to this shard.
//!
//! kcp removes a cluster with range deletes, whose events share one resourceVersion. A wildcard watcher then misses
//! most of them, and keeps those objects for ever. So the gate ends such watches, and fences their versions.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use jiff::Timestamp;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tracing::info;

use super::view::View;
use crate::{
    config::Wildcards,
    kubernetes::{RequestInfo, Scope, ShardName, Verb},
    migration::{
        ActiveState, Coordinator, Setup,
        publish::end,
        state::{KcpProgress, State},
        traffic::EndReason,
    },
    util::{clock, sync::lock},
};

/// A relist happens at a multiple of this many seconds of the clock. So all the moves that end in between share it, and
/// replicas agree on it without storing anything.
const INTERVAL_SECONDS: i64 = 10;
/// Keeps the fence's key for a relist apart from its keys for clusters, which are revisions of the state.
const FENCE_KEY: u64 = 1 << 62;

/// Whether a relist applies to this request. It spares the two resources by which the front-proxy routes, because the
/// front-proxy would back off for up to a minute, and meanwhile send requests to the shard that a cluster has left.
pub(crate) fn is_relisted(scope: &Scope, info: &RequestInfo) -> bool {
    *scope == Scope::Wildcard
        && matches!(info.verb, Verb::List | Verb::Watch)
        && !matches!(
            (&*info.group, &*info.resource),
            ("core.kcp.io", "logicalclusters") | ("tenancy.kcp.io", "workspaces")
        )
}

/// The time of the relist for a move that ended `at`, if that move was from or to this shard. An unknown origin may be.
fn relist_for(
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

/// The times of the relists that the ended migrations call for. Some may lie ahead.
fn relists<'a>(state: &'a State, setup: &'a Setup) -> impl Iterator<Item = Timestamp> + 'a {
    state.migrations.values().filter_map(|record| {
        let kcp = record.kcp.as_ref()?;
        relist_for(setup, kcp.origin.as_ref(), kcp.destination.as_ref(), record.ended_at?)
    })
}

/// The relists for moves whose record a later move has replaced, perhaps before this process saw them end.
fn superseded_relists<'a>(view: &'a View, active: &'a ActiveState) -> impl Iterator<Item = Timestamp> + 'a {
    active.state.migrations.values().flat_map(move |record| {
        let latest = record
            .kcp
            .as_ref()
            .filter(|_| !record.phase.is_closed())
            .map(|kcp| (&kcp.origin, &kcp.destination));
        let earlier = view
            .of(&record.cluster)
            .filter(move |object| latest != Some((&object.origin, &object.destination)));
        earlier.filter_map(|object| match object.progress {
            KcpProgress::Completed(at) | KcpProgress::Aborted(at) => {
                relist_for(&active.setup, object.origin.as_ref(), object.destination.as_ref(), at?)
            }
            _ => None,
        })
    })
}

/// The latest relist that was due before the gate started. A watcher may have slept through it.
pub(crate) fn last_relist(state: &State, setup: &Setup) -> Option<Timestamp> {
    relists(state, setup).filter(|at| *at <= Timestamp::now()).max()
}

impl ActiveState {
    /// The key under which the fence remembers the versions of wildcard requests, while it lasts.
    pub(crate) fn wildcard_fence(&self, now: Timestamp) -> Option<u64> {
        self.setup.kcp.as_ref().filter(|kcp| kcp.wildcards == Wildcards::Relist)?;
        let (at, length) = (self.wildcards_relisted?, self.setup.settings.fence);
        (now < clock::end_of(at, length)).then(|| FENCE_KEY | at.as_second().unsigned_abs())
    }
}

/// Carries out each relist when it is due.
pub(super) async fn relist_when_due(
    coordinator: Arc<Coordinator>,
    view: Arc<Mutex<View>>,
    mut current: watch::Receiver<Option<Instant>>,
) {
    // A record can be replaced before its relist is due, so those times are kept here.
    let (mut published, mut due) = (coordinator.progress.subscribe(), BTreeSet::new());
    loop {
        let (active, now) = (coordinator.snapshot(), Timestamp::now());
        due.extend(relists(&active.state, &active.setup));
        due.extend(superseded_relists(&lock(&view), &active));
        due.retain(|at| Some(*at) > active.wildcards_relisted);
        if let Some(at) = due.range(..=now).next_back() {
            coordinator.relist_wildcards(*at).await;
        }
        due.retain(|at| *at > now);
        let wait =
            due.first().map(|at| Duration::try_from(at.duration_since(Timestamp::now())).unwrap_or_default());
        tokio::select! {
            _ = published.changed() => {}
            Ok(()) = current.changed() => {}
            () = sleep(wait.unwrap_or_default()), if wait.is_some() => {}
        }
    }
}

impl Coordinator {
    /// Like any change, it publishes a snapshot before it searches, so that no watch slips past it.
    async fn relist_wildcards(&self, at: Timestamp) {
        let _writer = self.writer.lock().await;
        let before = self.snapshot();
        let (snapshot, setup) = (before.snapshot.clone(), before.setup.clone());
        self.active.store(Arc::new(ActiveState { snapshot, setup, wildcards_relisted: Some(at) }));
        let streams_ended = end(self.traffic.find(|entry| entry.is_relisted), EndReason::Changed);
        info!(streams_ended, "wildcard watches must list again");
    }
}
