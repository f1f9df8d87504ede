//! A plan: one disturbance at one moment of a workload. `docs/reference/exploring.md` explains its file.

mod derive;
#[cfg(test)]
mod tests;

use std::{
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
    path::Path,
};

use config::{Document, Version1};
pub(super) use derive::{Place, Priority, SteadyNames, derive_all};
use gate::layers::fault::{Invalid, Match};
use http::StatusCode;
use serde::{Deserialize, Serialize};

use crate::{
    Workload,
    layers::{
        intercept::{BreakAction, Breakpoint, WriteId},
        record::clipped,
    },
};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "kebab-case")]
pub enum PlanKind {
    /// Kill COMMAND after one write has committed, before the answer
    Crash,
    /// Let one write commit, and answer it with a timeout
    LostAnswer,
    /// Answer one write with 500 or 503
    FailedWrite,
    /// Restart COMMAND onto the state of an earlier moment
    Stale,
    /// Deliver one resource's events late
    Lag,
    /// Lose the events of some steps, and make COMMAND list again
    Missed,
    /// Create afresh what the steps reach by changes, without any fault
    Path,
}

impl fmt::Display for PlanKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl PlanKind {
    pub const ALL: [Self; 7] =
        [Self::Crash, Self::LostAnswer, Self::FailedWrite, Self::Stale, Self::Lag, Self::Missed, Self::Path];

    /// How this kind of disturbance happens in a real cluster.
    pub(super) fn in_production(self) -> &'static str {
        match self {
            Self::Crash => {
                "The controller's Pod is killed between two writes: it runs out of memory, is evicted, or loses its node."
            }
            Self::LostAnswer => {
                "etcd commits a write late, or the connection breaks after the write was sent, so the caller sees an error."
            }
            Self::FailedWrite => {
                "An admission webhook is down, etcd elects a leader, or an API server is shutting down."
            }
            Self::Stale => {
                "The controller restarts and reaches an API server whose watch cache is behind. A list at resourceVersion 0, \
                 with which informers begin, is answered from that cache, and each resource has a cache of its own."
            }
            Self::Lag => {
                "Each watch is a stream of its own, and nothing orders the events of one against another's, or against answers."
            }
            Self::Missed => {
                "The controller's watches are cut off until the server has dropped their versions. It gets 410 Gone, and a \
                 list shows only the present."
            }
            Self::Path => "It needs no fault. Whoever makes these changes is left with that state.",
        }
    }
}

/// Steps count from 1. Step 0 is the time from COMMAND's start until the first step.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    version: Version1,
    pub(crate) kind: PlanKind,
    /// The workload step in which the plan's moment falls: the point at which it acts.
    pub(crate) step: usize,
    /// The write that marks the moment. Without one, `lag` and `missed` begin with `step`, and `stale` shows its end.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) write: Option<WriteId>,
    /// The step after which `lag` and `missed` end, or `stale` restarts COMMAND.
    #[serde(skip_serializing_if = "Option::is_none")]
    until: Option<usize>,
    /// The one resource that lags or is stale.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) resource: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    code: Option<u16>,
    /// A hash of the workload's steps until the plan has acted, to tell the plans of several workloads apart.
    #[serde(skip)]
    history: u64,
}

impl Plan {
    fn new(kind: PlanKind, step: usize) -> Self {
        Self {
            version: Version1::default(),
            kind,
            step,
            write: None,
            until: None,
            resource: None,
            code: None,
            history: 0,
        }
    }

    fn in_workload(self, workload: &Workload) -> Self {
        Self { history: workload.digest(self.until()), ..self }
    }

    pub fn load(path: &Path, workload: &Workload) -> anyhow::Result<Self> {
        let document = Document::read(path)?;
        let plan: Self = document.parse_version_1()?;
        plan.check(workload.steps.len()).map_err(|invalid| document.error(&invalid.key, invalid.cause))?;
        Ok(plan.in_workload(workload))
    }

    fn check(&self, steps: usize) -> Result<(), Invalid> {
        use PlanKind::{Crash, FailedWrite, Lag, LostAnswer, Missed, Stale};
        // For each key: whether it is given, the kinds that need it, and the others that may have it.
        let keys: [(&str, bool, &[PlanKind], &[PlanKind]); 4] = [
            ("write", self.write.is_some(), &[Crash, LostAnswer, FailedWrite], &[Stale, Lag]),
            ("until", self.until.is_some(), &[], &[Stale, Lag, Missed]),
            ("resource", self.resource.is_some(), &[Lag], &[Stale]),
            ("code", self.code.is_some(), &[], &[FailedWrite]),
        ];
        let kind = self.kind;
        for (key, is_given, needing, allowing) in keys {
            Invalid::unless(
                is_given || !needing.contains(&kind),
                key,
                format!("missing; a {kind} plan needs it"),
            )?;
            let is_allowed = needing.contains(&kind) || allowing.contains(&kind);
            Invalid::unless(is_allowed || !is_given, key, format!("a {kind} plan has no such key"))?;
        }
        for (key, step) in [("step", self.step), ("until", self.until())] {
            Invalid::unless(
                step <= steps,
                key,
                format!("the workload's last step is {steps}; is the plan for another?"),
            )?;
        }
        Invalid::unless(
            kind != PlanKind::Path || self.step > 0,
            "step",
            "there is nothing to create before step 1",
        )?;
        Invalid::unless(self.step <= self.until(), "until", "it cannot be before `step`")?;
        Invalid::unless(matches!(self.code, None | Some(500 | 503)), "code", "give 500 or 503")?;
        Invalid::unless(
            self.write.as_ref().is_none_or(|write| write.nth > 0),
            "write.nth",
            "writes count from 1",
        )?;
        let cause = "give create, update, patch, delete or deletecollection";
        Invalid::unless(self.write.as_ref().is_none_or(|write| write.verb.is_write()), "write.verb", cause)?;
        let matcher = Match { resources: self.resource.clone().map(|only| vec![only]), ..Match::default() };
        matcher.check().map_err(|invalid| Invalid::new("resource", invalid.cause))
    }

    pub(super) fn until(&self) -> usize {
        self.until.unwrap_or(self.step)
    }

    /// Whether events are held back during this step, if the moment has come.
    pub(super) fn holds_events_in(&self, step: usize) -> bool {
        matches!(self.kind, PlanKind::Lag | PlanKind::Missed) && (self.step..=self.until()).contains(&step)
    }

    pub(super) fn breakpoint(&self) -> Option<Breakpoint> {
        let action = match self.kind {
            PlanKind::Crash => BreakAction::Withhold,
            PlanKind::LostAnswer => BreakAction::LoseAnswer,
            PlanKind::FailedWrite => BreakAction::Refuse(StatusCode::from_u16(self.code()).ok()?),
            PlanKind::Lag => BreakAction::Pause,
            PlanKind::Stale | PlanKind::Missed | PlanKind::Path => return None,
        };
        Some(Breakpoint { step: self.step, write: self.write.clone()?, action })
    }

    fn code(&self) -> u16 {
        self.code.unwrap_or(500)
    }

    /// A hash that is the same on every machine with the same build, as `--part` needs.
    pub(super) fn digest(&self, seed: u64) -> u64 {
        let mut hasher = DefaultHasher::new();
        (seed, self).hash(&mut hasher);
        hasher.finish()
    }

    /// Such as `crash-1f3a90c2`.
    pub(crate) fn name(&self) -> String {
        format!("{}-{:08x}", self.kind, self.digest(0) >> 32)
    }

    pub(super) fn to_yaml(&self, workload: &Workload) -> anyhow::Result<String> {
        Ok(format!("# {}\n{}", self.describe(workload), serde_saphyr::to_string(self)?))
    }

    /// One sentence that says what is done, and when.
    pub(super) fn describe(&self, workload: &Workload) -> String {
        let step = workload.step_title(self.step);
        let until = workload.step_title(self.until());
        let write = self.write.as_ref().map(ToString::to_string).unwrap_or_default();
        let resource = clipped(self.resource.as_deref().unwrap_or("every resource"));
        let span = if self.until() > self.step {
            format!("until after {until}")
        } else {
            "until the cluster has settled".into()
        };
        match (self.kind, self.write.is_some()) {
            (PlanKind::Crash, _) => format!("In {step}, COMMAND is killed after its {write} has committed."),
            (PlanKind::LostAnswer, _) => {
                format!("In {step}, the {write} commits, and its answer is a timeout.")
            }
            (PlanKind::FailedWrite, _) => format!("In {step}, the {write} gets {}.", self.code()),
            (PlanKind::Stale, true) => format!(
                "After {until}, COMMAND restarts and sees {resource} as of step {}, just before its {write}.",
                self.step
            ),
            (PlanKind::Stale, false) => {
                format!("After {until}, COMMAND restarts and sees {resource} as of the end of {step}.")
            }
            (PlanKind::Lag, true) => {
                format!("In {step}, from the {write} on, the events of {resource} wait {span}.")
            }
            (PlanKind::Lag, false) => format!("From {step} on, the events of {resource} wait {span}."),
            (PlanKind::Missed, _) => {
                format!("From {step} on, no event comes {span}, and then the watches expire.")
            }
            (PlanKind::Path, _) => {
                format!("What is declared after {step} is created afresh, in a new cluster.")
            }
        }
    }
}
