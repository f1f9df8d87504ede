//! Makes a stored state active: swaps the snapshot, ends the streams of the clusters that changed, and finds the writes
//! that a drain must wait for. A replica may have missed any number of states between the old and new snapshot.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::time::{interval, sleep};
use tracing::info;

use super::{
    ActiveState, Actor, Coordinator,
    state::{Migration, Snapshot},
    traffic::{EndReason, RequestKind, TrackedRequest},
};
use crate::{
    api::{Owner, Phase},
    kubernetes::ClusterName,
};

/// How long a watch has to reach the end of its event before it is cut.
const END_GRACE: Duration = Duration::from_secs(1);
/// Ending thousands of idle watches at once would hold up every other cluster's requests, so they are woken in steps,
/// within 0.6 s. A watch that waits for its step forwards no further event.
const WAKE_STEP: Duration = Duration::from_millis(4);
const MAX_WAKE_STEPS: usize = 150;
/// The fewest streams that one step wakes.
const MIN_WOKEN: usize = 64;
/// The pause between the groups of watches that a shutdown ends.
const SPREAD_STEP: Duration = Duration::from_millis(20);

impl Coordinator {
    /// Returns how many streams it ended, for each cluster that changed.
    pub(super) fn publish(self: &Arc<Self>, after: Snapshot) -> HashMap<ClusterName, usize> {
        let before = self.snapshot();
        let after = Arc::new(ActiveState { snapshot: after, setup: before.setup.clone(), ..*before });
        self.active.store(after.clone());
        let (old, new) = (&before.state.migrations, &after.state.migrations);
        let changed = new.values().filter(|record| record.revision > before.state.revision);
        // A closed cluster's record vanishes only on a replica whose acknowledgement the others did not wait for.
        let vanished = old.values().filter(|r| r.phase.is_closed() && !new.contains_key(&r.cluster));
        let mut found: HashMap<_, _> =
            changed.chain(vanished).map(|r| (r.cluster.clone(), Vec::new())).collect();
        for entry in self.traffic.find(|entry| entry.admitted_at < after.state.revision) {
            match after.cluster_of(&entry.scope) {
                Some(cluster) => found.get_mut(&cluster).into_iter().for_each(|all| all.push(entry.clone())),
                None if after.may_be_any_cluster(&entry.scope) => {
                    found.values_mut().for_each(|all| all.push(entry.clone()))
                }
                None => {}
            }
        }

        let (mut ended, mut drains) = (HashMap::new(), Vec::new());
        for (cluster, entries) in found {
            let (writes, mut others): (Vec<_>, Vec<_>) =
                entries.into_iter().partition(|e| e.kind == RequestKind::Write);
            if let Some(record) = new.get(&cluster) {
                let is_new = record.is_other_than(old.get(&cluster).map(Arc::as_ref));
                let was_open = |entry: &&Arc<TrackedRequest>| {
                    is_new && entry.is_live() && after.cluster_of(&entry.scope).is_some()
                };
                self.history.note_change(record, others.iter().filter(was_open));
            }
            // A change that leaves the cluster closed does not end the streams that bypassed the gate.
            if old.get(&cluster).zip(new.get(&cluster)).is_some_and(|(old, new)| stays_closed(old, new)) {
                others.retain(|entry| before.cluster_of(&entry.scope).as_ref() != Some(&cluster));
            }
            if let Some(draining) = new.get(&cluster).filter(|record| record.phase == Phase::Draining) {
                drains.push((draining.clone(), writes));
            }
            ended.insert(cluster, end(others, EndReason::Changed));
        }
        self.progress.send_modify(|progress| {
            progress.revision = after.state.revision;
            progress.draining.retain(|cluster, _| !ended.contains_key(cluster));
            let busy = drains.iter().filter(|(_, writes)| !writes.is_empty());
            progress.draining.extend(busy.map(|(record, _)| (record.cluster.clone(), record.revision)));
        });
        ended.keys().filter_map(|cluster| new.get(cluster)).for_each(|record| self.watch_deadline(record));
        for (draining, writes) in drains {
            tokio::spawn(self.clone().drain(draining, writes));
        }
        ended
    }

    /// For a shutdown: ends the open watches gradually over `spread`, so that their clients do not all reconnect at
    /// once. It then goes on ending any new watches, and never returns.
    pub(crate) async fn end_watches_over(&self, spread: Duration) {
        let (steps, mut tick) =
            ((spread.div_duration_f64(SPREAD_STEP) as usize).max(1), interval(SPREAD_STEP));
        let mut is_first = true;
        loop {
            let mut watches = self.traffic.find(|entry| entry.kind == RequestKind::Watch && entry.is_live());
            fastrand::shuffle(&mut watches);
            let steps = if std::mem::take(&mut is_first) { steps } else { 1 };
            for some in watches.chunks(watches.len().div_ceil(steps).max(1)) {
                end(some.into(), EndReason::Shutdown);
                tick.tick().await;
            }
            tick.tick().await;
        }
    }

    /// Ends every stream, and refuses every held request.
    pub(crate) fn shut_down(&self) {
        end(self.traffic.find(|entry| entry.kind != RequestKind::Write), EndReason::Shutdown);
    }
}

fn stays_closed(old: &Migration, new: &Migration) -> bool {
    old.phase.is_closed() && new.phase.is_closed() && old.started_at == new.started_at
}

/// Ends streams and wakes held requests. Returns how many streams there were.
pub(super) fn end(mut entries: Vec<Arc<TrackedRequest>>, ending: EndReason) -> usize {
    entries.retain(|entry| entry.is_live());
    for entry in &entries {
        match (entry.kind, ending) {
            (RequestKind::Watch, EndReason::Changed) => entry.end_quietly(ending),
            _ => entry.end(ending),
        }
    }
    entries.retain(|entry| entry.kind != RequestKind::Held);
    let count = entries.len();
    if count > 0 {
        tokio::spawn(async move {
            let (grace, mut tick) = (sleep(END_GRACE), interval(WAKE_STEP));
            for some in entries.chunks(count.div_ceil(MAX_WAKE_STEPS).max(MIN_WOKEN)) {
                some.iter().for_each(|stream| stream.wake());
                tick.tick().await;
            }
            grace.await;
            entries.iter().for_each(|stream| stream.cut());
        });
    }
    count
}

/// `order` is the command's owner and who gave it, or `None` for a change by another replica.
pub(super) fn log_change(
    migration: &Migration,
    order: Option<(&Owner, &Actor)>,
    forced: bool,
    streams: usize,
) {
    info!(
        cluster = %migration.cluster,
        phase = %migration.phase,
        owner = migration.owner.as_str(),
        identity = order.map(|(_, actor)| actor.identity.as_str()),
        by = order.map(|(owner, _)| owner.as_str()),
        from = order.map_or("another replica", |(_, actor)| &actor.from),
        forced,
        origin = %migration.origin,
        destination = migration.destination.as_ref().map(|shard| shard.as_str()),
        revision = migration.revision,
        floor = migration.floor.as_ref().map(|floor| floor.revision),
        streams_ended = streams,
        "migration changed"
    );
}
