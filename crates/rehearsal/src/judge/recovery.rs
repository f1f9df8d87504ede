//! Whether the client lists and watches every resource again after an interruption: `never-recovered`.

use std::time::Duration;

use wire::{Verb, duration};

use super::{Finding, Kind, Recording, group};
use crate::layers::record::{End, Exchange};

/// A watch counts as served once it has been open this long.
const SETTLED: Duration = Duration::from_millis(500);
/// A watch that ends within this time of a crash of COMMAND is taken to have been ended by the crash.
const CRASH_MARGIN: Duration = Duration::from_secs(1);
/// After this many successful lists in place of a watch, the client counts as having recovered by polling.
const POLLS: usize = 3;

/// The last attempts for each list or watch that the client has not recovered yet.
pub(crate) fn unrecovered(recording: Recording<'_>) -> Vec<Vec<&Exchange>> {
    let streams = group(recording.exchanges, |e| e.is_list_or_watch().then_some(&e.target));
    let resources = group(recording.exchanges, |e| e.is_list_or_watch().then_some(e.target.collection()));
    let unwatched = streams.into_iter().filter(|stream| lacks_its_watch(stream, recording));
    let unlisted = resources.into_iter().filter(|resource| lacks_its_list(resource));
    unwatched
        .chain(unlisted)
        .map(|mut attempts| attempts.split_off(attempts.len().saturating_sub(5)))
        .collect()
}

fn lacks_its_watch(stream: &[&Exchange], recording: Recording<'_>) -> bool {
    let watches = || stream.iter().filter(|exchange| exchange.verb == Verb::Watch);
    let Some(last) = watches().next_back() else { return false };
    let is_working = |watch: &Exchange| {
        watch.is_served()
            && watch.end.is_none()
            && watch.answer.is_some_and(|(at, _)| at + SETTLED <= recording.now)
    };
    let was_interrupted = |watch: &Exchange| {
        let crashed = |at: Duration| recording.crashes.iter().any(|crash| crash.abs_diff(at) < CRASH_MARGIN);
        !watch.is_served()
            || watch.marks.iter().any(|mark| matches!(mark.action, "endWatch" | "stallWatch"))
            || watch.ended().is_none_or(|at| watch.ended_as(End::Left) && crashed(at))
    };
    // A watch that the server has always refused, for lack of a permission or a CRD, does not have to recover.
    let must_recover = watches().any(|watch| watch.is_accepted() || watch.is_disturbed());
    let polls = stream.iter().filter(|later| later.id > last.id && later.is_served()).count();
    must_recover && was_interrupted(last) && !watches().any(|watch| is_working(watch)) && polls < POLLS
}

fn lacks_its_list(resource: &[&Exchange]) -> bool {
    let is_failed = |e: &&Exchange| e.verb == Verb::List && e.is_disturbed() && !e.is_served();
    // A 403 or 404 from the server itself also counts as an answer.
    let is_answered =
        |e: &&Exchange| e.is_served() || (!e.is_disturbed() && matches!(e.code(), Some(403 | 404)));
    resource.iter().rposition(is_failed).is_some_and(|failed| !resource[failed..].iter().any(is_answered))
}

pub(crate) fn never_recovered(recording: Recording<'_>, limit: Duration) -> impl Iterator<Item = Finding> {
    unrecovered(recording).into_iter().filter_map(move |attempts| {
        let last = attempts.last()?;
        let message = format!(
            "not served again within {}; the last attempt, a {}, was {:.1} s before the end",
            duration::format(limit),
            last.verb.as_str(),
            recording.now.saturating_sub(last.began).as_secs_f64()
        );
        Some(Finding { at: last.began, ..Finding::new(Kind::NeverRecovered, message, &attempts) })
    })
}
