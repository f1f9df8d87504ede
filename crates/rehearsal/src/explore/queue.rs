//! The work of an exploration, in the order in which it starts.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    Workload,
    plan::{Place, Priority},
    sample::Survey,
};

pub(super) enum Work {
    Survey(Survey),
    /// Play a workload's references, and derive its plans. `is_repeat` if an alike workload has come before it.
    Learn {
        workload: Arc<Workload>,
        is_repeat: bool,
    },
    /// Holds an index into `Exploration::plans`.
    Plan(usize),
}

/// The most promising work comes first, so that a budget which ends early has been well spent.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Tier {
    /// It starts whatever the budget.
    Required,
    PromisingSurveys,
    Workloads,
    HighPlans,
    OtherSurveys,
    MiddlePlans,
    AlikeWorkloads,
    LowPlans,
    AlikePlans(Priority),
}

impl Tier {
    pub(super) fn of(Place { is_repeat, priority, .. }: Place) -> Self {
        match priority {
            _ if is_repeat => Self::AlikePlans(priority),
            Priority::High => Self::HighPlans,
            Priority::Middle => Self::MiddlePlans,
            Priority::Low => Self::LowPlans,
        }
    }
}

/// Within a tier, work is ordered by its turn and then by its arrival. So the workloads take turns.
#[derive(Default)]
pub(super) struct Queue {
    waiting: BTreeMap<(Tier, usize, usize), Work>,
    arrivals: usize,
}

impl Queue {
    pub(super) fn push(&mut self, tier: Tier, turn: usize, work: Work) {
        self.arrivals += 1;
        self.waiting.insert((tier, turn, self.arrivals), work);
    }

    pub(super) fn pop_if(&mut self, may_start: impl FnOnce(Tier, &Work) -> bool) -> Option<Work> {
        let first = self.waiting.first_entry()?;
        may_start(first.key().0, first.get()).then(|| first.remove())
    }

    /// Whether all that is left is plans.
    pub(super) fn has_only_plans(&self) -> bool {
        self.waiting.values().all(|work| matches!(work, Work::Plan(_)))
    }
}
