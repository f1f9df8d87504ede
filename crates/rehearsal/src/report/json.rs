//! The JSON report. Fields may be added, but existing fields must not change.

use serde_json::{Value, json};

use super::{answer, request, seconds};
use crate::{FIRST_CLUSTER, Outcome, Verdict, judge::Finding, layers::record::Exchange};

pub fn render(outcomes: &[Outcome]) -> String {
    let findings = outcomes
        .iter()
        .flat_map(|outcome| outcome.findings.iter().map(|finding| finding_fields(outcome, finding)));
    let scenarios = outcomes.iter().map(|outcome| {
        json!({
            "name": outcome.scenario,
            "verdict": outcome.headline().replace(' ', "-"),
            "error": outcome.error.as_ref().or(outcome.skipped.as_ref()),
            "warnings": outcome.warnings,
            "seconds": seconds(outcome.duration),
            "requests": outcome.requests,
        })
    });
    let report = json!({
        "passed": Verdict::of_all(outcomes) == Verdict::Passed,
        "findings": findings.collect::<Vec<_>>(),
        "scenarios": scenarios.collect::<Vec<_>>(),
    });
    format!("{report:#}\n")
}

pub(super) fn finding_fields(outcome: &Outcome, finding: &Finding) -> Value {
    json!({
        "scenario": outcome.scenario,
        "kind": finding.kind,
        "resource": finding.resource,
        "message": finding.message,
        "advice": finding.advice,
        "allowed": outcome.allows(finding),
        "at": seconds(finding.at),
        "differences": finding.differences,
        "evidence": finding.evidence.iter().map(evidence).collect::<Vec<_>>(),
    })
}

/// One line of the file from `--requests`.
pub fn request_line(run: &str, exchange: &Exchange) -> String {
    let mut line = evidence(exchange);
    line["scenario"] = run.into();
    line["id"] = exchange.id.into();
    format!("{line}\n")
}

fn evidence(exchange: &Exchange) -> Value {
    let target = &exchange.target;
    json!({
        "at": seconds(exchange.began),
        "endedAt": exchange.ended().map(seconds),
        "request": request(exchange),
        "answer": answer(exchange),
        "verb": exchange.verb,
        "cluster": if target.cluster.is_empty() { FIRST_CLUSTER } else { &target.cluster },
        "resource": target.resource,
        "subresource": if target.resource.is_empty() { "" } else { &target.subresource },
        "namespace": target.namespace,
        "name": target.name,
        "resourceVersion": exchange.version,
        "userAgent": target.user_agent,
        "code": exchange.code().filter(|code| *code != 0),
        "faults": exchange.marks.iter().map(|mark| &mark.fault).collect::<Vec<_>>(),
    })
}
