//! Outcomes as text, JSON, JUnit and HTML. No report can hold a credential or a request's body, because the recording
//! has none. With a workload, reports show the fields in which a state differs, but no Secret's values.

mod chart;
mod credentials;
pub mod exploration;
pub mod html;
pub mod json;
pub mod junit;
pub mod text;

use std::{fmt::Write, time::Duration};

pub(crate) use credentials::without_credentials;
use gate::respond::Decision;
use wire::Verb;

use crate::{
    judge::Finding,
    layers::record::{End, Exchange, slashed},
};

/// Findings of one kind beyond this many are summarized in one line.
const SHOWN_OF_A_KIND: usize = 3;

/// Seconds, truncated to the millisecond.
fn seconds(time: Duration) -> f64 {
    time.as_millis() as f64 / 1000.0
}

/// Numbers the findings from 1, and groups them by kind, in order of first occurrence.
fn by_kind(findings: &[Finding]) -> Vec<Vec<(usize, &Finding)>> {
    let mut kinds: Vec<Vec<(usize, &Finding)>> = Vec::new();
    for (number, finding) in (1..).zip(findings) {
        match kinds.iter_mut().find(|same| same[0].1.kind == finding.kind) {
            Some(same) => same.push((number, finding)),
            None => kinds.push(vec![(number, finding)]),
        }
    }
    kinds
}

/// Such as `3 more, on pods, nodes, services`.
fn the_rest(findings: &[(usize, &Finding)]) -> String {
    let resources = Vec::from_iter(
        findings.iter().map(|(_, finding)| finding.resource.as_str()).filter(|name| !name.is_empty()),
    );
    let on = if resources.is_empty() { String::new() } else { format!(", on {}", resources.join(", ")) };
    format!("{} more{on}", findings.len())
}

fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Describes a request, such as `watch pods in default from 42`.
pub(crate) fn request(exchange: &Exchange) -> String {
    let target = &exchange.target;
    let parts = [&target.resource, &target.name, &target.subresource].map(|part| part.as_str());
    let path = slashed(parts);
    let mut words = vec![exchange.verb.as_str().to_owned(), path];
    words.extend((!target.namespace.is_empty()).then(|| format!("in {}", target.namespace)));
    words.extend((!target.workspace.is_empty()).then(|| format!("in workspace {}", target.workspace)));
    words.extend((!target.cluster.is_empty()).then(|| format!("in cluster {}", target.cluster)));
    words.extend((!target.selectors.is_empty()).then(|| format!("where {}", target.selectors)));
    words.extend(exchange.version.as_ref().map(|version| format!("from {version}")));
    words.extend(exchange.page.map(|page| format!("page {:06x}", page >> 40)));
    words.extend(exchange.is_streaming_list.then(|| "with the whole state".into()));
    if let Some(write) = &exchange.write {
        let is_guarded = write.has_precondition.filter(|_| exchange.verb != Verb::Create);
        words.extend(is_guarded.map(|is| format!("{} a precondition", if is { "with" } else { "without" })));
        words.extend(write.generates_name.then(|| "with a generated name".into()));
        words.extend(write.is_forced.then(|| "and forced".into()));
    }
    words.join(" ")
}

/// Describes a response, such as `200, 3 events, ERROR 410, closed after 2.0 s (fault expire)`.
fn answer(exchange: &Exchange) -> String {
    let mut words =
        vec![exchange.code().filter(|code| *code != 0).map_or("no answer".into(), |code| code.to_string())];
    words.extend(exchange.retry_after.map(|wait| format!("Retry-After {}", wait.as_secs())));
    words.extend(exchange.lost.map(|code| format!("in place of the server's {code}")));
    let is_stream = exchange.verb == Verb::Watch && exchange.is_accepted();
    words.extend(is_stream.then(|| count(exchange.events, "event")));
    words.extend(exchange.error.map(|(_, code)| format!("ERROR {code}")));
    let lasted =
        |how: &str, at: Duration| format!("{how} after {:.2} s", (at - exchange.began).as_secs_f64());
    words.extend(match exchange.end {
        None => Some("still open".into()),
        Some((at, End::Complete)) => is_stream.then(|| lasted("closed", at)),
        Some((at, End::Broken)) => Some(lasted("broken", at)),
        Some((at, End::Left)) if is_stream => Some(lasted("left by the client", at)),
        Some((at, End::Left)) => exchange.code().is_none_or(|code| code == 0).then(|| lasted("over", at)),
    });
    let mut text = words.join(", ");
    for mark in &exchange.marks {
        let _ = write!(text, " (fault {})", mark.fault);
    }
    match exchange.decision {
        Decision::Expired | Decision::Refused | Decision::Held => text + " (migration)",
        Decision::Fenced => text + " (fence)",
        Decision::Failed => text + " (the cluster did not answer)",
        _ => text,
    }
}

fn line(exchange: &Exchange) -> String {
    format!("{:>8.3}s  {}: {}", seconds(exchange.began), request(exchange), answer(exchange))
}
