//! The result of one scenario.

use std::time::Duration;

use serde::Serialize;

use crate::{
    judge::{Finding, Kind},
    timeline::Timeline,
};

/// Whether a scenario passed. A variant's discriminant is the exit status of `shardgate test`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Passed,
    Failed,
    CouldNotRun,
}

impl Verdict {
    /// The worst verdict among `outcomes`.
    pub fn of_all(outcomes: &[Outcome]) -> Self {
        outcomes
            .iter()
            .filter(|outcome| outcome.skipped.is_none())
            .map(Outcome::verdict)
            .max()
            .unwrap_or(Self::CouldNotRun)
    }

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Passed => "passed",
            Self::Failed => "failed",
            Self::CouldNotRun => "could not run",
        }
    }
}

/// Everything that the reports show about one scenario.
#[derive(Clone, Default)]
pub struct Outcome {
    pub(crate) scenario: String,
    pub(crate) description: String,
    pub(crate) duration: Duration,
    pub(crate) requests: u64,
    /// Why the run could not judge the client.
    pub(crate) error: Option<String>,
    /// Whether the error is only that the client lacks the requests that the scenario is for.
    pub(crate) is_inapplicable: bool,
    /// Why a plan, or a scenario of `--scenario all`, was left out.
    pub(crate) skipped: Option<String>,
    /// Reasons to trust the verdict less, such as steps that never ran.
    pub(crate) warnings: Vec<String>,
    pub(crate) findings: Vec<Finding>,
    pub(crate) allow: Vec<Kind>,
    pub(super) timeline: Timeline,
}

impl Outcome {
    /// For a run that did not get as far as its first step.
    pub fn unplayed(scenario: String, error: &anyhow::Error) -> Self {
        Self { scenario, error: Some(format!("{error:#}")), ..Self::default() }
    }

    pub(crate) fn allows(&self, finding: &Finding) -> bool {
        self.allow.contains(&finding.kind)
    }

    pub(crate) fn failures(&self) -> impl Iterator<Item = &Finding> {
        self.findings.iter().filter(|finding| !self.allows(finding))
    }

    /// The verdict in words.
    pub(crate) fn headline(&self) -> &'static str {
        if self.skipped.is_some() { "skipped" } else { self.verdict().as_str() }
    }

    pub(crate) fn verdict(&self) -> Verdict {
        match (&self.error, self.failures().next()) {
            (Some(_), _) => Verdict::CouldNotRun,
            (None, Some(_)) => Verdict::Failed,
            (None, None) => Verdict::Passed,
        }
    }
}
