//! Watches that are replaced and never closed.

use std::time::Duration;

use super::{Finding, Kind};
use crate::{api::Verb, record::Exchange};

/// A client may open the new watch just before it closes the old.
const HANDOVER: Duration = Duration::from_millis(250);
/// Identical watches that start together are several informers, up to a number that no program needs.
const START_UP: Duration = Duration::from_secs(1);
const MAX_INFORMERS: usize = 8;
const SURPLUS: usize = 3;

/// `stream` is the lists and watches of one target.
pub(super) fn leaked_watch(stream: &[&Exchange], now: Duration) -> Option<Finding> {
    let watches: Vec<_> =
        stream.iter().copied().filter(|e| e.verb == Verb::Watch && e.is_accepted()).collect();
    let held_until = |watch: &Exchange| watch.ended().unwrap_or(now).saturating_sub(HANDOVER);
    let first = watches.first()?;
    let start_up_ends = first.error.map_or(Duration::MAX, |(at, _)| at).min(first.began + START_UP);
    let (mut open, mut peak, mut informers) = (Vec::<&Exchange>::new(), Vec::new(), 1);
    for &watch in watches.iter().filter(|watch| held_until(watch) > watch.began) {
        open.retain(|earlier| held_until(earlier) > watch.began);
        open.push(watch);
        if watch.began < start_up_ends {
            informers = open.len().clamp(informers, MAX_INFORMERS);
        }
        if open.len() > peak.len() {
            peak.clone_from(&open);
        }
    }
    let message = format!("{} identical watches were open at once", peak.len());
    (peak.len() >= informers + SURPLUS).then(|| Finding::new(Kind::LeakedWatch, message, &peak))
}
