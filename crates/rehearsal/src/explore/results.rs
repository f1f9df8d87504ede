//! The results of an exploration.

use std::{path::PathBuf, sync::Arc, time::Duration};

use super::{Story, Symptoms};
use crate::{
    Outcome, Plan, Verdict, Workload,
    judge::Finding,
    player::{Learnt, Trial},
};

const MAX_WARNINGS: usize = 50;

/// The input of every report of `shardgate explore`.
#[derive(Default)]
pub struct Exploration {
    pub(crate) plans: Vec<Tried>,
    pub(crate) causes: Vec<Cause>,
    pub(crate) learnt: Option<Arc<Learnt>>,
    /// A run without faults that had findings itself. There are no plans then.
    pub(crate) failed_reference: Option<Outcome>,
    pub(crate) workload: Option<Arc<Workload>>,
    /// `Options::words`.
    pub(crate) words: Vec<String>,
    /// Why the exploration is incomplete, or tested nothing.
    pub(crate) error: Option<String>,
    pub(crate) warnings: Vec<String>,
    pub(crate) duration: Duration,
}

/// A plan and its result.
pub(crate) struct Tried {
    pub(crate) plan: Plan,
    pub(crate) description: String,
    pub(crate) result: PlanResult,
    pub(crate) duration: Duration,
}

impl Tried {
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
    /// The first plan that confirmed the cause or, if none did, that showed it. `file` holds this plan.
    pub(crate) plan: Plan,
    pub(crate) file: PathBuf,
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
        self.plans.iter().all(Tried::has_run) && self.learnt.is_some()
    }

    /// The verdict in a word. It is not "passed" if plans were left out.
    pub(crate) fn headline(&self) -> &'static str {
        match self.verdict() {
            Verdict::Passed if !self.is_complete() => "incomplete",
            verdict => verdict.as_str(),
        }
    }
}
