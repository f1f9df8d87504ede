//! The short verdict, for a terminal.

use std::fmt::Write;

use super::{SHOWN_OF_A_KIND, by_kind, count, line, the_rest};
use crate::{Outcome, judge::Finding};

const MAX_DIFFERENCES: usize = 5;
const MAX_EVIDENCE: usize = 4;

pub fn render(outcomes: &[Outcome]) -> String {
    let mut text = String::new();
    for outcome in outcomes {
        let _ = write!(text, "{}: {}", outcome.scenario, outcome.headline());
        if !outcome.duration.is_zero() {
            let _ = write!(
                text,
                " ({:.0} s, {})",
                outcome.duration.as_secs_f64(),
                count(outcome.requests, "request")
            );
        }
        text.push('\n');
        for note in outcome.error.iter().chain(&outcome.skipped).chain(&outcome.warnings) {
            let _ = writeln!(text, "  {note}");
        }
        for same in by_kind(&outcome.findings) {
            let (shown, rest) = same.split_at(same.len().min(SHOWN_OF_A_KIND));
            for (_, finding) in shown {
                let _ = writeln!(text, "  {}", headline(outcome, finding));
                // The headline already has the first difference.
                for difference in finding.differences.iter().take(MAX_DIFFERENCES).skip(1) {
                    let _ = writeln!(text, "    {difference}");
                }
                for exchange in finding.evidence.iter().rev().take(MAX_EVIDENCE).rev() {
                    let _ = writeln!(text, "    {}", line(exchange));
                }
            }
            if !rest.is_empty() {
                let _ = writeln!(text, "  {}: {}", rest[0].1.kind, the_rest(rest));
            }
            let _ = writeln!(text, "    {}", shown[0].1.advice);
        }
    }
    text.trim_end().into()
}

pub(super) fn headline(outcome: &Outcome, finding: &Finding) -> String {
    let on = if finding.resource.is_empty() { String::new() } else { format!(" on {}", finding.resource) };
    let allowed = if outcome.allows(finding) { " (allowed)" } else { "" };
    format!("{}{on}{allowed}: {}", finding.kind, finding.message)
}
