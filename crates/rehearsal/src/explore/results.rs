//! What an exploration has found.

use std::{path::PathBuf, sync::Arc, time::Duration};

use super::{Story, Symptoms};
use crate::{
    Plan, Verdict, Workload,
    judge::Finding,
    player::{Learnt, Trial},
};

const MAX_WARNINGS: usize = 50;

/// Everything that the reports show.
#[derive(Default)]
pub struct Exploration {
    pub(crate) plans: Vec<Tried>,
    pub(crate) causes: Vec<Cause>,
    pub(crate) learnt: Option<Arc<Learnt>>,
    pub(crate) workload: Option<Arc<Workload>>,
    /// Why the exploration is incomplete, or tested nothing.
    pub(crate) error: Option<String>,
    pub(crate) warnings: Vec<String>,
    pub(crate) duration: Duration,
}

/// A plan, and what came of it.
pub(crate) struct Tried {
    pub(crate) plan: Plan,
    pub(crate) description: String,
    pub(crate) result: PlanResult,
    pub(crate) duration: Duration,
}

#[derive(Clone, PartialEq)]
pub(crate) enum PlanResult {
    /// The budget ended first.
    NotStarted,
    NotRun(String),
    Passed,
    /// With the position of its cause.
    Found(usize),
}

/// What one or more plans found.
pub(crate) struct Cause {
    /// The plan that showed it best, and its file.
    pub(crate) plan: Plan,
    pub(crate) file: PathBuf,
    /// The finding that is nearest to the cause, with the differences of all.
    pub(crate) finding: Finding,
    pub(crate) story: Story,
    /// Otherwise it is unsteady, and fails nothing.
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

    /// The other plans that showed the cause at this position.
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
            (None, None) => Verdict::Passed,
        }
    }
}
