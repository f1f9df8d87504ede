//! Lets open watches go on across a move, with every change exactly once and in order.
//!
//! The gate follows the `progress` of each watch of a plain API server, and keeps its `request`. At the finish, a watch that
//! has had every copied change is opened again on the destination, from the revision after the copy. `proof` asks the
//! origin whether a silent watch has had them. `layers::migration::carried` joins the two streams in one response.
//!
//! A watch gets no event of the destination before that proof. So a watch that is expired instead has seen only versions
//! below the floor, and its client cannot resume.

mod idle;
mod progress;
mod proof;
mod request;
mod watch;

use std::{sync::Arc, time::Duration};

use api::{Handover, Phase};
pub(crate) use idle::keep_idle_watches_provable;
pub(crate) use progress::Step;
pub(crate) use proof::confirm_watches;
pub(crate) use request::{Credential, WatchRequest};
use tokio::time::sleep;
pub(crate) use watch::OpenWatch;

use super::{
    ActiveState, Coordinator,
    ending::{end, wake_in_steps},
    pace::Queue,
    state::{Carry, Migration},
    traffic::{EndReason, RequestKind, TrackedRequest},
};
use crate::upstream::Shard;

/// A watch that is not proven this long after the finish is expired.
const PROOF_TIMEOUT: Duration = Duration::from_secs(15);
/// How many watches are being opened at a shard at once, for one move.
const OPENING_AT_ONCE: usize = 16;

/// A finish that carries watches.
pub(crate) struct Switch {
    coordinator: Arc<Coordinator>,
    record: Arc<Migration>,
    handover: Arc<Handover>,
    destination: Arc<Shard>,
    origin_turns: Arc<Queue>,
    destination_turns: Arc<Queue>,
}

/// Takes the streams that go on out of `ending`, the streams of a cluster whose record has changed to `record`.
pub(super) fn spare(
    coordinator: &Arc<Coordinator>,
    [before, after]: [&ActiveState; 2],
    record: &Arc<Migration>,
    ending: &mut Vec<Arc<TrackedRequest>>,
) {
    let old = before.state.migrations.get(&record.cluster);
    let is_same_migration = !record.is_other_than(old.map(Arc::as_ref));
    if let Some(rewriting) = old.filter(|old| old.relists_at().is_some()) {
        // A report of the mover changes nothing for clients. After any other change, they may hold outdated versions.
        if is_same_migration && record.carry.is_some() && record.floor == rewriting.floor {
            ending.clear();
        }
        return;
    }
    // A replica may have missed an earlier move.
    if before.route(&record.cluster) != before.topology.shard_id(&record.origin) {
        return;
    }
    match &record.carry {
        // A move there and back leaves the same route, but another floor.
        Some(Carry::Kept) if record.floor.as_ref() == old.and_then(|old| old.floor.as_ref()) => {
            for kept in ending.extract_if(.., |entry| entry.kind == RequestKind::Watch && entry.is_live()) {
                kept.carriable.get().inspect(|watch| watch.set_closed(record.phase.is_closed()));
                if record.phase == Phase::Aborted {
                    coordinator.observer.iter().for_each(|observer| observer.note_carried(record, &kept));
                }
            }
        }
        Some(Carry::Rewriting { handover, .. }) if is_same_migration => {
            let destination = after.route(&record.cluster).and_then(|shard| after.setup.shards.get(shard.0));
            let Some(destination) = destination.filter(|shard| shard.kind == wire::ShardKind::Kubernetes)
            else {
                return;
            };
            let switch = Arc::new(Switch {
                coordinator: coordinator.clone(),
                record: record.clone(),
                handover: handover.clone(),
                destination: destination.clone(),
                origin_turns: Queue::new(OPENING_AT_ONCE),
                destination_turns: Queue::new(OPENING_AT_ONCE),
            });
            let begins = |entry: &mut Arc<TrackedRequest>| {
                entry.carriable.get().is_some_and(|watch| watch.begin(&switch))
            };
            let switching = ending.extract_if(.., begins).collect();
            tokio::spawn(supervise(switch, switching));
        }
        _ => {}
    }
}

/// Wakes the watches, and expires those that are not proven in time.
async fn supervise(switch: Arc<Switch>, mut entries: Vec<Arc<TrackedRequest>>) {
    let deadline = sleep(PROOF_TIMEOUT);
    entries.sort_by_cached_key(|entry| entry.carriable.get().map(|watch| watch.request.rank));
    wake_in_steps(&entries).await;
    deadline.await;
    entries.retain(|entry| entry.carriable.get().is_some_and(|watch| watch.give_up(&switch)));
    end(entries, EndReason::Changed);
}
