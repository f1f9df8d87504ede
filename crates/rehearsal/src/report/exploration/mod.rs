//! The reports of `shardgate explore`.

mod html;
mod replay;

use std::fmt::Write;

pub use html::html;
use serde_json::{Value, json};

use super::{count, json::finding_fields, junit, seconds, text::headline};
use crate::{
    Outcome, PlanKind, Verdict,
    explore::{Cause, Exploration, PlanResult, Tried},
};

const MAX_DIFFERENCES: usize = 5;

/// The counts of results for one kind of plan.
struct Tally {
    kind: PlanKind,
    planned: usize,
    run: usize,
    /// Plans whose moment never came, or that could not be carried out.
    not_run: usize,
    /// Plans with a confirmed finding.
    failed: usize,
}

impl Tally {
    const HEADINGS: [&str; 6] = ["kind", "plans", "run", "failed", "not run", "not started"];

    fn of_each_kind(found: &Exploration) -> [Self; 7] {
        PlanKind::ALL.map(|kind| {
            let plans = || found.plans.iter().filter(|tried| tried.plan.kind == kind);
            let with =
                |results: &[&str]| plans().filter(|tried| results.contains(&result(found, tried))).count();
            let run = with(&["passed", "failed", "unsteady"]);
            Self {
                kind,
                planned: plans().count(),
                run,
                not_run: with(&["not-run"]),
                failed: with(&["failed"]),
            }
        })
    }

    fn numbers(&self) -> [usize; 5] {
        [self.planned, self.run, self.failed, self.not_run, self.planned - self.run - self.not_run]
    }
}

fn result(found: &Exploration, tried: &Tried) -> &'static str {
    match tried.result {
        PlanResult::NotStarted => "not-started",
        PlanResult::NotRun(_) => "not-run",
        PlanResult::Passed => "passed",
        PlanResult::Found(cause) if found.causes[cause].is_confirmed => "failed",
        PlanResult::Found(_) => "unsteady",
    }
}

fn reason(tried: &Tried) -> Option<&str> {
    if let PlanResult::NotRun(reason) = &tried.result { Some(reason) } else { None }
}

fn title(cause: &Cause) -> String {
    headline(&cause.trial.outcome, &cause.finding)
}

/// Such as `3 more plans: crash-1f3a90c2, ...`.
fn other_plans(found: &Exploration, cause: usize) -> Option<String> {
    let names = Vec::from_iter(found.also_found_by(cause).map(|tried| tried.plan.name()));
    let more = if names.len() > 3 { ", ..." } else { "" };
    let shown = names[..names.len().min(3)].join(", ");
    (!names.is_empty()).then(|| format!("{}: {shown}{more}", count(names.len() as u64, "more plan")))
}

fn summary(found: &Exploration) -> String {
    let run: usize = Tally::of_each_kind(found).iter().map(|tally| tally.run).sum();
    let [confirmed, unsteady] = [found.confirmed().count(), found.unsteady().count()];
    let confirmed =
        confirmed + found.failed_reference.as_ref().map_or(0, |reference| reference.findings.len());
    let all = count(found.plans.len() as u64, "plan");
    let time = found.duration.as_secs();
    format!("{}, {unsteady} unsteady; {run} of {all} run in {time} s", count(confirmed as u64, "finding"))
}

fn story_lines(found: &Exploration, position: usize, cause: &Cause) -> Vec<String> {
    let parts = cause.story.parts().map(|(heading, text)| format!("{heading}: {text}"));
    let same = other_plans(found, position).map(|others| format!("The same from {others}"));
    parts.into_iter().chain([format!("Replay: {}", cause.replay.flags())]).chain(same).collect()
}

/// A confirmed finding and its story, for a terminal.
pub(crate) fn story(found: &Exploration, position: usize) -> String {
    let cause = &found.causes[position];
    let differences =
        cause.finding.differences.iter().take(MAX_DIFFERENCES).skip(1).map(|each| format!("  {each}"));
    let lines = differences.chain(story_lines(found, position, cause)).map(|line| format!("  {line}\n"));
    format!("{}\n{}", title(cause), String::from_iter(lines))
}

pub fn text(found: &Exploration) -> String {
    let mut text = String::new();
    if let Some(reference) = &found.failed_reference {
        text = super::text::render(std::slice::from_ref(reference));
        if found.made_workloads == 0 {
            return text;
        }
        text += "\n\n";
    }
    text.extend(found.confirmed().map(|(position, _)| story(found, position) + "\n"));
    for (_, cause) in found.unsteady() {
        let _ = writeln!(
            text,
            "unsteady, so it fails nothing: {}\n  Replay: {}\n",
            title(cause),
            cause.replay.flags()
        );
    }
    if !found.plans.is_empty() {
        let [kind, others @ ..] = Tally::HEADINGS;
        let _ = writeln!(text, "{kind:<12}{}", others.map(|heading| format!("{heading:>12}")).concat());
        for tally in Tally::of_each_kind(found) {
            let _ = writeln!(
                text,
                "{:<12}{}",
                tally.kind.to_string(),
                tally.numbers().map(|number| format!("{number:>12}")).concat()
            );
        }
    }
    let _ = write!(text, "{}: {}", found.headline(), summary(found));
    for note in found.error.iter().chain(&found.warnings) {
        let _ = write!(text, "\n  {note}");
    }
    text
}

/// Fields may be added, but existing fields must not change.
pub fn json(found: &Exploration) -> String {
    let finding = |(position, cause): (usize, &Cause)| {
        let mut fields = finding_fields(&cause.trial.outcome, &cause.finding);
        fields["plan"] = cause.replay.plan.to_string_lossy().into();
        fields["workload"] = json!(cause.replay.workload.as_ref().map(|file| file.to_string_lossy()));
        fields["planKind"] = json!(cause.plan.kind);
        fields["story"] = json!(cause.story);
        fields["alsoFoundBy"] = found.also_found_by(position).map(|tried| tried.plan.name()).collect();
        fields
    };
    let kinds = Tally::of_each_kind(found).map(|tally| {
        let [plans, run, failed, not_run, not_started] = tally.numbers();
        let numbers = json!({"plans": plans, "run": run, "failed": failed, "notRun": not_run, "notStarted": not_started});
        (tally.kind.to_string(), numbers)
    });
    let plans = found.plans.iter().map(|tried| {
        json!({
            "name": tried.plan.name(),
            "kind": tried.plan.kind,
            "workload": tried.learnt.workload.name,
            "description": tried.description(),
            "result": result(found, tried),
            "reason": reason(tried),
            "seconds": seconds(tried.duration),
        })
    });
    let of_reference = found
        .failed_reference
        .iter()
        .flat_map(|reference| reference.findings.iter().map(|finding| finding_fields(reference, finding)));
    let report = json!({
        "passed": found.verdict() == Verdict::Passed,
        "complete": found.is_complete(),
        "findings": of_reference.chain(found.confirmed().map(finding)).collect::<Value>(),
        "unsteady": found.unsteady().map(finding).collect::<Value>(),
        "kinds": Value::from_iter(kinds),
        "plans": plans.collect::<Value>(),
        "error": found.error,
        "warnings": found.warnings,
        "seconds": seconds(found.duration),
    });
    format!("{report:#}\n")
}

/// A test case for each plan that passed or was left out, and one for each cause.
pub fn junit(found: &Exploration) -> String {
    let case = |tried: &Tried| {
        let outcome = Outcome { scenario: tried.plan.name(), duration: tried.duration, ..Outcome::default() };
        match tried.result {
            PlanResult::Passed => Some(Outcome { warnings: vec![tried.description()], ..outcome }),
            PlanResult::Found(position) if found.causes[position].plan == tried.plan => {
                let cause = &found.causes[position];
                let allow = Vec::from_iter((!cause.is_confirmed).then_some(cause.finding.kind));
                let warnings = story_lines(found, position, cause);
                Some(Outcome { findings: vec![cause.finding.clone()], allow, warnings, ..outcome })
            }
            PlanResult::Found(_) => None,
            PlanResult::NotStarted | PlanResult::NotRun(_) => {
                let why = reason(tried).unwrap_or("the exploration ended before its turn");
                Some(Outcome { skipped: Some(why.into()), warnings: vec![tried.description()], ..outcome })
            }
        }
    };
    let error = found.error.clone().map(|error| Outcome {
        scenario: "explore".into(),
        error: Some(error),
        ..Outcome::default()
    });
    junit::render(&Vec::from_iter(
        found.plans.iter().filter_map(case).chain(found.failed_reference.clone()).chain(error),
    ))
}
