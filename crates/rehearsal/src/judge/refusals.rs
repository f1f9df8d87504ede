//! Requests that the server itself keeps refusing: the finding `forbidden`, and the signs of an unhealthy reference.

use std::time::Duration;

use super::{Finding, Kind, group};
use crate::layers::record::Exchange;

/// A client may try a read once or twice, to see whether it has an optional permission.
const MIN_DENIALS: usize = 3;
/// Other failures count once there are this many over this long, since a server that starts fails some requests.
const MIN_FAILURES: usize = 5;
const MIN_TIME: Duration = Duration::from_secs(2);

/// The authorizer's message, without what comes before it, if the request lacked a permission.
fn denial(exchange: &Exchange) -> Option<&str> {
    let cause = exchange.cause.as_deref().filter(|_| exchange.code() == Some(403))?;
    let reason = cause.split_once("forbidden: ")?.1;
    let is_denial = reason.starts_with("User \"") && reason.contains("\" cannot ")
        || reason.starts_with("user \"") && reason.contains("is attempting to grant RBAC permissions");
    is_denial.then_some(reason)
}

/// For each kind of request and each object, those that `is_meant` selects since the server last accepted one.
fn unrelieved(exchanges: &[Exchange], is_meant: impl Fn(&Exchange) -> bool) -> Vec<Vec<&Exchange>> {
    let mut kinds = group(exchanges, |e| (!e.is_disturbed()).then_some((kind_of(e), &e.target.name)));
    for same in &mut kinds {
        same.drain(..same.iter().rposition(|e| e.is_accepted()).map_or(0, |last| last + 1));
        same.retain(|e| is_meant(e));
    }
    kinds.retain(|same| !same.is_empty());
    kinds
}

fn kind_of(exchange: &Exchange) -> ([&str; 4], &str, &str) {
    (exchange.target.collection(), &exchange.target.subresource, exchange.verb.as_str())
}

/// The permissions that the client lacks. `starts` holds the times at which it was started, since it may try again in
/// each life. If it `has_exited` with a failure, a denial of its last request counts too.
pub(crate) fn forbidden(exchanges: &[Exchange], starts: &[Duration], has_exited: bool) -> Vec<Finding> {
    let mut denied = unrelieved(exchanges, |e| denial(e).is_some()).concat();
    denied.sort_by_key(|e| (kind_of(e), e.id));
    let life = |e: &Exchange| starts.partition_point(|start| *start <= e.began);
    let fatal = exchanges.iter().rfind(|e| has_exited && !e.target.resource.is_empty()).map(|last| last.id);
    let findings = denied.chunk_by(|a, b| kind_of(a) == kind_of(b)).filter_map(|same| {
        let counts = same.iter().any(|e| e.is_work() || Some(e.id) == fatal)
            || same.chunk_by(|a, b| life(a) == life(b)).any(|in_one_life| in_one_life.len() >= MIN_DENIALS);
        let times = if same.len() == 1 { "once".into() } else { format!("{} times", same.len()) };
        let message = format!("denied {times}: {}", denial(same[0]).filter(|_| counts)?);
        Some(Finding::new(Kind::Forbidden, message, same))
    });
    findings.collect()
}

/// For each kind of request that keeps failing with a 5xx, or a 403 that is no denial: the last, and their number.
pub(crate) fn lasting_failures(exchanges: &[Exchange]) -> Vec<(Exchange, usize)> {
    let has_failed = |e: &Exchange| {
        let is_passing = e.cause.as_ref().is_some_and(|cause| cause.contains("being terminated"));
        matches!(e.code(), Some(403 | 500..))
            && denial(e).is_none()
            && !is_passing
            && !e.target.resource.is_empty()
    };
    let lasting = unrelieved(exchanges, has_failed).into_iter().filter_map(|failed| {
        let last = *failed.last()?;
        (failed.len() >= MIN_FAILURES && last.began - failed[0].began >= MIN_TIME)
            .then(|| (last.clone(), failed.len()))
    });
    lasting.collect()
}

#[cfg(test)]
mod tests {
    use wire::Verb;

    use super::*;
    use crate::layers::record::Target;

    /// One request a second: `d` is denied, `q` is over a quota, `t` meets a terminating namespace, `e` gets 500, and `o`
    /// is accepted for another object.
    fn requests(verb: Verb, script: &str) -> Vec<Exchange> {
        let request = |(letter, second)| {
            let (code, cause) = match letter {
                'd' => (403, r#"pods is forbidden: User "u" cannot list resource "pods""#),
                'q' => (403, r#"pods "p" is forbidden: exceeded quota"#),
                't' => (
                    403,
                    r#"pods "p" is forbidden: unable to create new content because it is being terminated"#,
                ),
                'e' => (500, "failed calling webhook"),
                _ => (200, ""),
            };
            let began = Duration::from_secs(second);
            let target = Target {
                resource: "pods".into(),
                name: if letter == 'o' { "other" } else { "" }.into(),
                ..Target::default()
            };
            Exchange {
                verb,
                target,
                began,
                answer: Some((began, code)),
                cause: Some(cause.into()),
                ..Exchange::default()
            }
        };
        script.chars().zip(0..).map(request).collect()
    }

    #[test]
    fn a_refusal_counts_if_it_lasts_or_costs_a_write() {
        for (verb, script, is_forbidden, is_unhealthy) in [
            (Verb::List, "dd", false, false),
            (Verb::List, "ddd", true, false),
            // The client is restarted at 10 s.
            (Verb::List, "++++++++dddd", false, false),
            (Verb::Patch, "do", true, false),
            (Verb::List, "ddddd+", false, false),
            (Verb::Delete, "d", true, false),
            (Verb::Delete, "d+", false, false),
            (Verb::Create, "qqqqq", false, true),
            (Verb::Create, "ttttt", false, false),
            (Verb::Create, "+eeeee", false, true),
            (Verb::Create, "eeeee+eeee", false, false),
        ] {
            let requests = requests(verb, script);
            let found = (
                forbidden(&requests, &[Duration::from_secs(10)], false).len() == 1,
                lasting_failures(&requests).len() == 1,
            );
            assert_eq!(found, (is_forbidden, is_unhealthy), "{verb:?} {script}");
        }
    }
}
