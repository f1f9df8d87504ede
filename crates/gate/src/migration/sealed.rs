//! Keeps clients from a sealed shard, whatever route the state has for their cluster.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::future::join_all;
use http::{HeaderMap, StatusCode};
use jiff::Timestamp;
use tokio::time::sleep;
use transport::http::Response;
use wire::{ShardKind, Status, status_response};

use super::{
    ActiveState, Coordinator,
    ending::end,
    state::{Location, Migration},
    traffic::{EndReason, RequestKind},
};
use crate::upstream::Unservable;

/// How often the gate looks at a shard that has open streams, and perhaps no requests.
const STREAM_CHECK_INTERVAL: Duration = Duration::from_secs(3);
/// How much longer than its migration's hold a seal may last after an abort. etcd extends leases when its leader changes.
const LEASE_MARGIN: Duration = Duration::from_secs(60);

/// The gate's answer to a request for `location`, if its shard is sealed or has never said that it is not.
pub(super) async fn refusal(
    active: &ActiveState,
    location: &Location<'_>,
    request: &HeaderMap,
) -> Option<Response> {
    let unservable = check(active, location, request).await?;
    let name = active.topology.shard_name(location.shard);
    let message = match unservable {
        Unservable::Sealed(seal) => format!("shard \"{name}\" {seal}; see `shardgate status` at this gate"),
        Unservable::Unknown(problem) => format!("shard \"{name}\" {problem}"),
    };
    Some(status_response(&Status::new(StatusCode::SERVICE_UNAVAILABLE, message)))
}

async fn check(active: &ActiveState, location: &Location<'_>, request: &HeaderMap) -> Option<Unservable> {
    // A program that embeds the layer has no shards.
    let shard = active.setup.shards.get(location.shard.0)?;
    shard.check_seal(location.migration.map_or(0, |record| record.revision), request).await.err()
}

/// How long to hold a write that a temporary seal refuses. That seal outlasts an abort until its mover has lifted it, or
/// its lease has run out.
pub(super) fn hold_after_abort(aborted: &Migration, now: Timestamp) -> Option<Duration> {
    let hold = aborted.hold.filter(|hold| aborted.phase == api::Phase::Aborted && !hold.is_zero())?;
    let is_recent = now.duration_since(aborted.ended_at?).unsigned_abs() < hold + LEASE_MARGIN;
    is_recent.then_some(hold)
}

/// Ends the streams on a shard that turns out to be sealed, since they would be silent for ever. Never returns.
pub(crate) async fn end_streams_on_sealed_shards(coordinator: Arc<Coordinator>) {
    loop {
        sleep(STREAM_CHECK_INTERVAL).await;
        let active = coordinator.snapshot();
        if active.topology.shards.iter().all(|(_, kind)| *kind == ShardKind::Kcp) {
            continue;
        }
        let mut by_scope = HashMap::<_, Vec<_>>::new();
        for stream in
            coordinator.traffic.find(|entry| matches!(entry.kind, RequestKind::Watch | RequestKind::Stream))
        {
            by_scope.entry(stream.scope.clone()).or_default().push(stream);
        }
        let checks = by_scope.into_iter().map(async |(scope, streams)| {
            let Ok(location) = active.locate(&scope) else { return };
            if let Some(Unservable::Sealed(_)) = check(&active, &location, &HeaderMap::new()).await {
                end(streams, EndReason::Changed);
            }
        });
        join_all(checks).await;
    }
}
