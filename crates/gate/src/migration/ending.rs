//! Ends streams and wakes held requests, for a change of the state or for a shutdown.

use std::{sync::Arc, time::Duration};

use tokio::time::{interval, sleep};

use super::traffic::{EndReason, RequestKind, TrackedRequest, Traffic};

/// How long a stream has to finish its current event before it is cut off.
const END_GRACE: Duration = Duration::from_secs(1);
/// Ending thousands of idle watches at once would hold up every other cluster's requests, so they are woken in steps,
/// within 0.6 s. A watch that waits for its step forwards no further event.
const WAKE_STEP: Duration = Duration::from_millis(4);
const MAX_WAKE_STEPS: usize = 150;
const MIN_WOKEN: usize = 64;
/// The pause between the groups of watches that a shutdown ends.
const SPREAD_STEP: Duration = Duration::from_millis(20);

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
            let grace = sleep(END_GRACE);
            wake_in_steps(&entries).await;
            grace.await;
            entries.iter().for_each(|stream| stream.cut());
        });
    }
    count
}

pub(super) async fn wake_in_steps(streams: &[Arc<TrackedRequest>]) {
    let mut tick = interval(WAKE_STEP);
    for some in streams.chunks(streams.len().div_ceil(MAX_WAKE_STEPS).max(MIN_WOKEN)) {
        some.iter().for_each(|stream| stream.wake());
        tick.tick().await;
    }
}

/// For a shutdown: ends the open watches gradually over `spread`, so that their clients do not all reconnect at
/// once. It then goes on ending any new watches, and never returns.
pub(crate) async fn end_watches_over(traffic: &Traffic, spread: Duration) {
    let steps = (spread.div_duration_f64(SPREAD_STEP) as usize).max(1);
    let mut tick = interval(SPREAD_STEP);
    let mut is_first = true;
    loop {
        let mut watches = traffic.find(|entry| entry.kind == RequestKind::Watch && entry.is_live());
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
pub(crate) fn end_all(traffic: &Traffic) {
    end(traffic.find(|entry| entry.kind != RequestKind::Write), EndReason::Shutdown);
}
