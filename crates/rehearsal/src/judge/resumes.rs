//! resourceVersions and continue tokens that a client reuses after they were refused: `stale-resume`.

use wire::Verb;

use super::{Finding, Kind};
use crate::layers::record::Exchange;

/// The number of reuses after a 410 that make a finding. Correct clients stay below it: client-go lists once with an
/// expired version, and the Python client watches once more.
const RETURNS_AFTER_EXPIRY: usize = 3;
/// The number of reuses after a too-large 504 that make a finding, counted separately for streaming lists, lists and
/// watches. client-go repeats each of those ten times.
const RETURNS_AFTER_TOO_LARGE: usize = 12;

/// Where a list or watch resumes: a resourceVersion, or the hash of a continue token.
#[derive(PartialEq)]
enum Position<'a> {
    Version(&'a str),
    Page(u64),
}

fn starts_at(exchange: &Exchange) -> Option<Position<'_>> {
    exchange.page.map(Position::Page).or(exchange.version.as_deref().map(Position::Version))
}

/// The position that the client had reached, if the exchange ended with a 410 or a too-large 504.
fn refused_at(exchange: &Exchange) -> Option<Position<'_>> {
    let is_refused = exchange.is_too_large || exchange.failure().is_some_and(|(_, code)| code == 410);
    exchange.last_version.as_deref().map(Position::Version).or(starts_at(exchange)).filter(|_| is_refused)
}

/// A list without a position shows that the client has dropped the old position, whatever the response.
fn is_fresh_list(exchange: &Exchange) -> bool {
    starts_at(exchange).is_none() && (exchange.verb == Verb::List || exchange.is_streaming_list)
}

/// A refusal and the requests that reuse its position, if there are too many and no fresh list ends them.
fn stale_episode<'a>(stream: &[&'a Exchange]) -> Option<Vec<&'a Exchange>> {
    let mut episode: Vec<&Exchange> = Vec::new();
    for &exchange in stream {
        let refusal = refused_at(exchange);
        if episode.first().is_none_or(|first| starts_at(exchange) != refused_at(first)) {
            if is_stale(&episode) && !is_fresh_list(exchange) {
                return Some(episode);
            }
            episode = refusal.map(|_| vec![exchange]).unwrap_or_default();
            continue;
        }
        // Another failure in between, such as a 503, says nothing about the version.
        if refusal.is_none() && !exchange.is_accepted() {
            continue;
        }
        // Once a fault has ended, the refused version is accepted again. A real server would keep refusing it.
        let is_let_in = refusal.is_none() || (exchange.is_accepted() && !episode.last()?.is_accepted());
        // A streaming list that has delivered the state counts as a successful list, however it ends later.
        let is_let_in = is_let_in || (exchange.is_streaming_list && exchange.last_version.is_some());
        episode.push(exchange);
        if is_let_in && is_stale(&episode) {
            return Some(episode);
        }
        if is_let_in {
            episode = refusal.map(|_| vec![exchange]).unwrap_or_default();
        }
    }
    is_stale(&episode).then_some(episode)
}

/// `stream` is the lists and watches of one target.
pub(super) fn stale_resume(stream: &[&Exchange]) -> Option<Finding> {
    let episode = stale_episode(stream)?;
    let first = episode.first()?;
    let what = match refused_at(first)? {
        Position::Version(version) => format!("resourceVersion {version}"),
        Position::Page(_) => "a continue token".into(),
    };
    let refusal = if first.is_too_large { "was refused as too large" } else { "had expired" };
    let message =
        format!("{what} came back {} times after it {refusal}, and no fresh list", episode.len() - 1);
    Some(Finding::new(Kind::StaleResume, message, &episode))
}

fn is_stale(episode: &[&Exchange]) -> bool {
    let Some((first, returns)) = episode.split_first() else { return false };
    if !first.is_too_large {
        return returns.len() >= RETURNS_AFTER_EXPIRY;
    }
    let kind = |exchange: &Exchange| (exchange.verb, exchange.is_streaming_list);
    [(Verb::List, false), (Verb::Watch, false), (Verb::Watch, true)].into_iter().any(|wanted| {
        returns.iter().filter(|exchange| kind(exchange) == wanted).count() >= RETURNS_AFTER_TOO_LARGE
    })
}
