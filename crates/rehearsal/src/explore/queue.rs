//! The work of an exploration, in the order in which it starts.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    PlanKind, Workload,
    plan::{Place, Priority},
    sample::Survey,
};

pub(super) enum Work {
    Survey(Survey),
    /// Play a workload's references, and derive its plans.
    Learn {
        workload: Arc<Workload>,
        standing: Standing,
    },
    /// Holds an index into `Exploration::plans`.
    Plan(usize),
}

#[derive(Clone, Copy)]
pub(super) enum Standing {
    /// The user's workload, or one in which objects come or go.
    Promising,
    Other,
    /// It has the same effect as an earlier one.
    Alike,
}

/// The most promising work comes first, so that a budget which ends early has been well spent.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Tier {
    /// It starts whatever the budget.
    Required,
    PromisingSurveys,
    PromisingWorkloads,
    HighPlans,
    OtherSurveys,
    OtherWorkloads,
    MiddlePlans,
    AlikeWorkloads,
    LowPlans,
    AlikePlans(Priority),
}

impl Tier {
    pub(super) fn of_workload(standing: Standing) -> Self {
        match standing {
            Standing::Promising => Self::PromisingWorkloads,
            Standing::Other => Self::OtherWorkloads,
            Standing::Alike => Self::AlikeWorkloads,
        }
    }

    pub(super) fn of_plan(
        kind: PlanKind,
        Place { is_repeat, priority, .. }: Place,
        standing: Standing,
    ) -> Self {
        match (priority, standing) {
            _ if is_repeat => Self::AlikePlans(priority),
            // What a change leads to is particular to it, however alike its writes are.
            _ if kind == PlanKind::Path => Self::HighPlans,
            (_, Standing::Alike) => Self::AlikePlans(priority),
            (Priority::High, Standing::Promising) => Self::HighPlans,
            (Priority::High, _) | (Priority::Middle, Standing::Promising) => Self::MiddlePlans,
            _ => Self::LowPlans,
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

    /// Once it `is_late`, the best plans pass the surveys and references, which could otherwise use up the budget.
    pub(super) fn pop_if(
        &mut self,
        is_late: bool,
        may_start: impl FnOnce(Tier, &Work) -> bool,
    ) -> Option<Work> {
        let first = self.waiting.first_key_value()?;
        let mut best_plans = self.waiting.range((Tier::HighPlans, 0, 0)..(Tier::OtherSurveys, 0, 0));
        let (&key, work) =
            best_plans.next().filter(|_| is_late && first.0.0 != Tier::Required).unwrap_or(first);
        may_start(key.0, work).then(|| self.waiting.remove(&key))?
    }

    /// Whether all that is left is plans.
    pub(super) fn has_only_plans(&self) -> bool {
        self.waiting.values().all(|work| matches!(work, Work::Plan(_)))
    }
}
