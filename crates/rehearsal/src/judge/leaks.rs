//! Watches that are replaced and never closed.

use std::time::Duration;

use wire::Verb;

use super::{Finding, Kind};
use crate::layers::record::Exchange;

/// How long two watches may overlap, because a client may open the new watch just before it closes the old.
const HANDOVER: Duration = Duration::from_millis(250);
/// Identical watches that start within this time of the first count as separate informers, not as leaks.
const START_UP: Duration = Duration::from_secs(1);
/// The most identical informers that a client is assumed to run.
const MAX_INFORMERS: usize = 8;
/// This many open watches beyond the number of informers, or still open after an `ERROR` event, are a leak.
const SURPLUS: usize = 3;

/// `stream` is the lists and watches of one target. `is_whole` says that no exchange was dropped to save memory.
pub(super) fn leaked_watch(stream: &[&Exchange], is_whole: bool, now: Duration) -> Option<Finding> {
    let watches: Vec<_> =
        stream.iter().copied().filter(|e| e.verb == Verb::Watch && e.is_accepted()).collect();
    let held_until = |watch: &Exchange| watch.ended().unwrap_or(now).saturating_sub(HANDOVER);
    let first = watches.first()?;
    let start_up_ends = first.error.map_or(Duration::MAX, |(at, _)| at).min(first.began + START_UP);
    // Informers can be counted only if no attempt failed before the first watch, because a backoff spreads out their
    // starts.
    let is_start_seen = is_whole && !stream.iter().any(|e| e.id < first.id && !e.is_served());
    let mut informers = if is_start_seen { 1 } else { MAX_INFORMERS };
    let mut open = Vec::<&Exchange>::new();
    let mut peak = Vec::new();
    for &watch in watches.iter().filter(|watch| held_until(watch) > watch.began) {
        open.retain(|earlier| held_until(earlier) > watch.began);
        open.push(watch);
        if watch.began < start_up_ends {
            informers = open.len().clamp(informers, MAX_INFORMERS);
        }
        // A watch that stays open after an `ERROR` event is leaked, however many informers there are.
        let is_dead = |old: &&&Exchange| old.error.is_some_and(|(at, _)| at <= watch.began);
        let is_pile = open.len() >= informers + SURPLUS || open.iter().filter(is_dead).count() >= SURPLUS;
        if is_pile && open.len() > peak.len() {
            peak.clone_from(&open);
        }
    }
    let message = format!("{} identical watches were open at once", peak.len());
    Some(Finding { at: peak.last()?.began, ..Finding::new(Kind::LeakedWatch, message, &peak) })
}
