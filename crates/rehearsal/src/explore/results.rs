//! The results of an exploration.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::ensure;

use super::{Options, Replay, Story, Symptoms};
use crate::{
    Outcome, Plan, PlanKind, Verdict,
    judge::Finding,
    player::{Learnt, Trial},
};

const MAX_WARNINGS: usize = 50;

/// The input of every report of `shardgate explore`.
#[derive(Default)]
pub struct Exploration {
    pub(crate) plans: Vec<Tried>,
    pub(crate) causes: Vec<Cause>,
    /// For each workload that has plans.
    pub(crate) references: Vec<Arc<Learnt>>,
    /// How many workloads have been made from samples.
    pub(crate) made_workloads: usize,
    /// False if the exploration ended before it had tried every change to a sample, and derived every plan.
    pub(crate) has_all_plans: bool,
    /// Whether a sample, a change or a workload was left out, with a warning.
    pub(crate) has_left_out: bool,
    /// A run without faults that had findings itself. Its workload has no plans.
    pub(crate) failed_reference: Option<Outcome>,
    /// As in `Options`.
    pub(crate) words: Vec<String>,
    pub(crate) workload_file: Option<PathBuf>,
    /// Why the exploration is incomplete, or tested nothing.
    pub(crate) error: Option<String>,
    pub(crate) warnings: Vec<String>,
    pub(crate) duration: Duration,
}

/// A plan and its result.
#[derive(Clone)]
pub(crate) struct Tried {
    pub(crate) plan: Plan,
    pub(crate) learnt: Arc<Learnt>,
    pub(crate) result: PlanResult,
    pub(crate) duration: Duration,
}

impl Tried {
    pub(crate) fn description(&self) -> String {
        self.plan.describe(&self.learnt.workload)
    }

    pub(crate) fn has_run(&self) -> bool {
        matches!(self.result, PlanResult::Passed | PlanResult::Found(_))
    }
}

#[derive(Clone, PartialEq)]
pub(crate) enum PlanResult {
    /// The exploration ended before this plan's turn.
    NotStarted,
    NotRun(String),
    Passed,
    /// Holds an index into `Exploration::causes`.
    Found(usize),
}

/// One bug in the controller, which one or more plans exposed.
pub(crate) struct Cause {
    /// The first plan that confirmed the cause or, if none did, that showed it.
    pub(crate) plan: Plan,
    pub(crate) learnt: Arc<Learnt>,
    pub(crate) replay: Replay,
    /// The finding nearest to the root cause, with the differences of the run's other decisive findings too.
    pub(crate) finding: Finding,
    pub(crate) story: Story,
    /// Whether a second run showed the same symptoms, and a run without the disturbance did not.
    /// Otherwise the cause is "unsteady" and does not fail the command.
    pub(crate) is_confirmed: bool,
    pub(crate) trial: Trial,
    pub(super) symptoms: Symptoms,
}

impl Exploration {
    pub fn unstarted(error: &anyhow::Error) -> Self {
        Self { error: Some(format!("{error:#}")), ..Self::default() }
    }

    /// Notes a workload's references, with warnings about the plans that they cannot give.
    pub(super) fn add_references(&mut self, learnt: Arc<Learnt>, options: &Options) -> anyhow::Result<()> {
        let first = &learnt.transcripts[0];
        let is_replay = !options.replay.is_empty();
        ensure!(
            is_replay
                || learnt.workload.name.is_some()
                || first.entries.iter().any(|entry| entry.verb().is_some()),
            "COMMAND changed nothing in the runs without faults, so there is nothing to explore. Does it read KUBECONFIG, and \
             does the workload give it something to do?"
        );
        let warnings = [
            (
                options.kinds.contains(&PlanKind::Stale) && first.listed_at_any_version.is_empty(),
                "there are no stale plans, because COMMAND uses neither lists at resourceVersion 0 nor streaming lists",
            ),
            (
                first.is_incomplete(),
                "COMMAND had more events or writes than are kept, so the last of them have no plans",
            ),
        ];
        let warnings = warnings.into_iter().filter(|(holds, _)| *holds && !is_replay);
        self.warn(&Vec::from_iter(warnings.map(|(_, text)| text.into())));
        self.warn(&learnt.outcome.warnings);
        self.references.push(learnt);
        Ok(())
    }

    /// Notes the permissions that a run for one workload has lacked. The other workloads go on.
    pub(super) fn add_forbidden(&mut self, mut outcome: Outcome) {
        let findings = std::mem::take(&mut outcome.findings);
        let known =
            &mut self.failed_reference.get_or_insert(Outcome { warnings: Vec::new(), ..outcome }).findings;
        for finding in findings {
            if known.iter().all(|other| other.resource != finding.resource) {
                known.push(finding);
            }
        }
    }

    pub(super) fn warn(&mut self, warnings: &[String]) {
        for warning in warnings {
            if !self.warnings.contains(warning) && self.warnings.len() < MAX_WARNINGS {
                self.warnings.push(warning.clone());
            }
        }
    }

    pub(crate) fn confirmed(&self) -> impl Iterator<Item = (usize, &Cause)> {
        self.causes.iter().enumerate().filter(|(_, cause)| cause.is_confirmed)
    }

    pub(crate) fn unsteady(&self) -> impl Iterator<Item = (usize, &Cause)> {
        self.causes.iter().enumerate().filter(|(_, cause)| !cause.is_confirmed)
    }

    /// The other plans that showed the cause with this index.
    pub(crate) fn also_found_by(&self, cause: usize) -> impl Iterator<Item = &Tried> {
        let is_other = move |tried: &&Tried| {
            tried.result == PlanResult::Found(cause) && tried.plan != self.causes[cause].plan
        };
        self.plans.iter().filter(is_other)
    }

    pub fn verdict(&self) -> Verdict {
        match (&self.error, self.confirmed().next()) {
            (Some(_), _) => Verdict::CouldNotRun,
            (None, Some(_)) => Verdict::Failed,
            (None, None) => self.failed_reference.as_ref().map_or(Verdict::Passed, Outcome::verdict),
        }
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.plans.iter().all(Tried::has_run)
            && self.has_all_plans
            && !self.has_left_out
            && !self.references.is_empty()
    }

    /// The verdict in a word. It is not "passed" if plans were left out.
    pub(crate) fn headline(&self) -> &'static str {
        match self.verdict() {
            Verdict::Passed if !self.is_complete() => "incomplete",
            verdict => verdict.as_str(),
        }
    }
}
