//! Requests that are retried too fast: `hot-loop` and `ignored-retry-after`.

use std::time::Duration;

use wire::{Verb, duration};

use super::{Finding, Kind};
use crate::layers::record::{End, Exchange};

/// The lowest rate of a hot loop, in attempts a second.
const HOT_RATE: f64 = 10.0;
/// A loop must keep up `HOT_RATE` for this long, or for `HOT_ATTEMPTS` attempts.
const HOT_SPAN: Duration = Duration::from_secs(2);
const HOT_ATTEMPTS: usize = 100;
/// How much longer the late pauses must be than the early ones, to count as a backoff.
const GROWTH: f64 = 1.5;
/// A watch that ends sooner than this is what client-go calls a "very short watch".
const SHORT_WATCH: Duration = Duration::from_secs(1);
/// How many early retries in a row make a finding. Fewer may be a caller that starts over, or other callers that send
/// the same request.
const EARLY_RETURNS: usize = 3;

/// Whether an attempt failed, or was a short watch with no new event. A successful list never counts, because polling
/// is not a bug.
fn is_fruitless(exchange: &Exchange) -> bool {
    let over = exchange.error.map(|(at, _)| at).or(exchange.ended());
    let is_short = over.is_some_and(|at| at - exchange.began < SHORT_WATCH);
    // A streaming list's events only repeat the current state, so they do not count as new.
    let brought_nothing = exchange.events == 0 || exchange.is_streaming_list;
    let was_ended_for_it = !exchange.ended_as(End::Left) || !exchange.is_served();
    match exchange.verb {
        Verb::Watch if exchange.is_accepted() => is_short && brought_nothing && was_ended_for_it,
        _ => over.is_some() && !exchange.is_served(),
    }
}

/// `stream` is the lists and watches of one target.
pub(super) fn hot_loop(stream: &[&Exchange]) -> Option<Finding> {
    let attempts: Vec<_> = stream.iter().copied().filter(|exchange| is_fruitless(exchange)).collect();
    let span = |run: &[&Exchange]| run[run.len() - 1].began - run[0].began;
    let rate = |run: &[&Exchange]| (run.len() - 1) as f64 / span(run).as_secs_f64().max(0.001);
    let (start, pace) = (0..attempts.len()).find_map(|start| {
        let rest = &attempts[start..];
        let len =
            (rest.partition_point(|later| later.began < rest[0].began + HOT_SPAN) + 1).min(HOT_ATTEMPTS);
        rest.get(..len).filter(|run| rate(run) >= HOT_RATE && is_steady(run)).map(|run| (start, rate(run)))
    })?;
    let run = attempts[start..].chunk_by(|a, b| b.began - a.began < SHORT_WATCH).next()?;
    let message = format!(
        "{} failed or empty lists and watches in {:.1} s, at first {pace:.0} a second, with no growing pause",
        run.len(),
        span(run).as_secs_f64(),
    );
    Some(Finding::new(Kind::HotLoop, message, run))
}

/// Whether the attempts follow each other, and their pauses do not grow.
fn is_steady(run: &[&Exchange]) -> bool {
    let pauses: Vec<_> = run.windows(2).map(|pair| pair[1].began - pair[0].began).collect();
    let third = pauses.len() / 3;
    let median = |pauses: &[Duration]| {
        let mut sorted = pauses.to_vec();
        sorted.sort();
        sorted[sorted.len() / 2]
    };
    // Many callers that fail at the same time and then all wait are not a loop.
    let is_sequential =
        run.windows(2).filter(|pair| pair[0].answer.is_some_and(|(at, _)| at <= pair[1].began));
    is_sequential.count() > third
        && pauses.iter().all(|pause| *pause < SHORT_WATCH / 2)
        && median(&pauses[pauses.len() - third..]) <= median(&pauses[..third]).mul_f64(GROWTH)
}

/// `same` is all the repeats of one request: the same target, verb and body.
pub(super) fn ignored_retry_after(same: &[&Exchange]) -> Option<Finding> {
    let pause = |refused: &Exchange, next: &Exchange| next.began.checked_sub(refused.failure()?.0);
    let is_early = |refused: &Exchange, next: &Exchange| {
        // The API server also sets the header on some 409s, where no client library reads it.
        let asked = refused.retry_after.filter(|_| matches!(refused.failure(), Some((_, 429 | 500..))));
        pause(refused, next).zip(asked).is_some_and(|(pause, asked)| pause < asked / 2)
    };
    let mut callers = EARLY_RETURNS;
    let mut later = same;
    let run = same.chunk_by(|refused, next| is_early(refused, next)).find(|run| {
        later = &later[run.len()..];
        if run.len() > callers && are_patient_callers(run, later) {
            callers = run.len();
        }
        run.len() > callers
    })?;
    let longest = run.windows(2).filter_map(|pair| pause(pair[0], pair[1])).max()?;
    let message = format!(
        "told to retry after {}, the same {} came back {} times in a row, each within {:.2} s",
        duration::format(run[0].retry_after?),
        run[0].verb.as_str(),
        run.len() - 1,
        longest.as_secs_f64()
    );
    Some(Finding::new(Kind::IgnoredRetryAfter, message, run))
}

/// Whether each request of a burst is retried once its own `Retry-After` has passed, as several workers would do.
fn are_patient_callers(burst: &[&Exchange], later: &[&Exchange]) -> bool {
    let mut returns = later.iter();
    burst.iter().filter_map(|refused| Some((refused.failure()?.0, refused.retry_after?))).all(
        |(at, asked)| {
            returns.next().is_some_and(|next| (at + asked.mul_f64(0.9)..at + 2 * asked).contains(&next.began))
        },
    )
}
