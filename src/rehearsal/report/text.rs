//! The short verdict, for a terminal.

use std::fmt::Write;

use super::{count, line};
use crate::rehearsal::{Outcome, judge::Finding};

const MAX_FINDINGS: usize = 10;
const MAX_EVIDENCE: usize = 4;

pub(crate) fn render(outcomes: &[Outcome]) -> String {
    let mut text = String::new();
    for outcome in outcomes {
        let _ = write!(text, "{}: {}", outcome.scenario, outcome.verdict().as_str());
        if !outcome.duration.is_zero() {
            let _ = write!(
                text,
                " ({:.0} s, {})",
                outcome.duration.as_secs_f64(),
                count(outcome.requests, "request")
            );
        }
        text.push('\n');
        for note in outcome.error.iter().chain(&outcome.warnings) {
            let _ = writeln!(text, "  {note}");
        }
        for (index, finding) in outcome.findings.iter().enumerate().take(MAX_FINDINGS) {
            let _ = writeln!(text, "  {}", headline(outcome, finding));
            for exchange in finding.evidence.iter().rev().take(MAX_EVIDENCE).rev() {
                let _ = writeln!(text, "    {}", line(exchange));
            }
            if outcome.findings[..index].iter().all(|earlier| earlier.kind != finding.kind) {
                let _ = writeln!(text, "    {}", finding.kind.advice());
            }
        }
        if let more @ 1.. = outcome.findings.len().saturating_sub(MAX_FINDINGS) {
            let _ = writeln!(text, "  and {more} more, which --json and --report list");
        }
    }
    text.trim_end().into()
}

pub(super) fn headline(outcome: &Outcome, finding: &Finding) -> String {
    let on = if finding.resource.is_empty() { String::new() } else { format!(" on {}", finding.resource) };
    let allowed = if outcome.allows(finding) { " (allowed)" } else { "" };
    format!("{}{on}{allowed}: {}", finding.kind, finding.message)
}
