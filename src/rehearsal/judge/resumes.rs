//! Versions and continue tokens that come back after they were refused.

use super::{Finding, Kind};
use crate::{api::Verb, record::Exchange};

/// client-go lists once with an expired version, and the Python client watches once more.
const RETURNS_AFTER_EXPIRY: usize = 3;
/// client-go repeats each of its streaming list, its list and its watch ten times.
const RETURNS_AFTER_TOO_LARGE: usize = 12;

#[derive(PartialEq)]
enum Position<'a> {
    Version(&'a str),
    Page(u64),
}

fn starts_at(exchange: &Exchange) -> Option<Position<'_>> {
    exchange.page.map(Position::Page).or(exchange.version.as_deref().map(Position::Version))
}

/// Where the client stood when it was told that it cannot resume from there.
fn refused_at(exchange: &Exchange) -> Option<Position<'_>> {
    let is_refused = exchange.is_too_large || exchange.failure().is_some_and(|(_, code)| code == 410);
    exchange.last_version.as_deref().map(Position::Version).or(starts_at(exchange)).filter(|_| is_refused)
}

/// Asking without a version shows that the old one is dropped, whatever the answer.
fn is_fresh_list(exchange: &Exchange) -> bool {
    let is_list = exchange.page.is_none() && (exchange.verb == Verb::List || exchange.is_streaming_list);
    is_list && (exchange.version.is_none() || exchange.is_served())
}

/// `stream` is the lists and watches of one target.
pub(super) fn stale_resume(stream: &[&Exchange]) -> Option<Finding> {
    // A client that has listed afresh since has mended its ways, however late. The list itself may expire.
    let since_list = &stream[stream.iter().rposition(|exchange| is_fresh_list(exchange)).unwrap_or(0)..];
    let mut episode: Vec<&Exchange> = Vec::new();
    for &exchange in since_list {
        let is_return = episode.first().is_some_and(|first| starts_at(exchange) == refused_at(first));
        match (is_return, refused_at(exchange)) {
            // A 503 in between says nothing of the version.
            (true, None) if !exchange.is_served() => {}
            (true, _) => episode.push(exchange),
            (false, _) if is_stale(&episode) => break,
            (false, refusal) => episode = refusal.map(|_| vec![exchange]).unwrap_or_default(),
        }
        // A fault that has ended accepts the version again, and then it is as good as any.
        if is_return && exchange.is_served() {
            if is_stale(&episode) {
                break;
            }
            episode.clear();
        }
    }
    let first = episode.first().filter(|_| is_stale(&episode))?;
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
