//! Decides whether two runs went wrong in the same way. One bug often shows in several objects and under many plans.

use std::collections::BTreeSet;

use super::Unusual;
use crate::{
    Plan, PlanKind,
    judge::{Finding, Kind},
    oracle::Difference,
    player::{Learnt, Trial},
};

/// The most differences that the finding of a cause keeps.
const MAX_DIFFERENCES: usize = 20;

/// One way in which a run went wrong, without object names and values, so that runs can be compared.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Symptom {
    is_needless_change: bool,
    resource: String,
    /// A field's path without list indexes, `missing` or `extra` for a whole object, or else the finding's kind.
    part: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Disturbed {
    Writes,
    Reads,
    Nothing,
}

#[derive(Clone)]
pub(super) struct Symptoms {
    /// What the plan disturbed, and whether its workload deletes an object. These tell bugs with equal symptoms apart.
    occasion: (Disturbed, bool),
    all: BTreeSet<Symptom>,
    /// The symptom nearest to the root cause.
    main: Symptom,
    /// The indexes of the run's decisive findings, nearest to the root cause first.
    order: Vec<usize>,
}

/// Whether a finding fails a plan. Findings about request patterns, such as hot loops, are left to `shardgate test`.
fn is_decisive(finding: &Finding) -> bool {
    matches!(
        finding.kind,
        Kind::EndStateDiffers | Kind::NeedlessChange | Kind::NeverRecovered | Kind::Forbidden
    )
}

impl Symptom {
    fn of(finding: &Finding, difference: Option<&Difference>) -> Self {
        let part = match difference {
            None => finding.kind.to_string(),
            Some(whole) if whole.path.is_empty() => {
                if whole.is_extra_object() { "extra" } else { "missing" }.into()
            }
            Some(field) => {
                let is_name = |part: &&str| !part.chars().all(|c| c.is_ascii_digit() || c == '-');
                field.path.split('/').filter(is_name).flat_map(|part| ["/", part]).collect()
            }
        };
        Self {
            is_needless_change: finding.kind == Kind::NeedlessChange,
            resource: finding.resource.clone(),
            part,
        }
    }
}

impl Symptoms {
    /// `None` if the run has no decisive finding.
    pub(super) fn of(plan: &Plan, trial: &Trial, learnt: &Learnt) -> Option<Self> {
        let findings = trial.outcome.findings.iter().enumerate().filter(|(_, finding)| is_decisive(finding));
        let mut all = Vec::from_iter(findings.flat_map(|(index, finding)| {
            let differences =
                finding.differences.iter().map(Some).chain(finding.differences.is_empty().then_some(None));
            differences.map(move |difference| (Symptom::of(finding, difference), index))
        }));
        // Rank a missing permission first. Rank last the symptoms in a status, which mostly reflects another field, and those in resources where
        // COMMAND's writes were as usual, since other controllers spread a mistake.
        let unusual = Unusual::of(trial, learnt);
        let distance = |symptom: &Symptom| {
            let mut writes = unusual.extra.iter().chain(&unusual.omitted);
            let is_direct = writes.any(|write| {
                write.object.resource == symptom.resource
                    && (write.is_deletion() || !symptom.is_needless_change)
            });
            (
                symptom.part != Kind::Forbidden.to_string(),
                symptom.part.starts_with("/status"),
                !is_direct,
                !symptom.is_needless_change,
                symptom.part.starts_with('/'),
            )
        };
        all.sort_by_cached_key(|(symptom, _)| (distance(symptom), symptom.clone()));
        let main = all.first()?.0.clone();
        let mut seen = BTreeSet::new();
        let order = all.iter().map(|(_, index)| *index).filter(|index| seen.insert(*index)).collect();
        let disturbed = match plan.kind {
            PlanKind::Crash | PlanKind::LostAnswer | PlanKind::FailedWrite => Disturbed::Writes,
            PlanKind::Stale | PlanKind::Lag | PlanKind::Missed => Disturbed::Reads,
            PlanKind::Path => Disturbed::Nothing,
        };
        let occasion = (disturbed, learnt.workload.deletes());
        Some(Self { occasion, all: all.into_iter().map(|(symptom, _)| symptom).collect(), main, order })
    }

    pub(super) fn are_like(&self, other: &Self) -> bool {
        self.occasion == other.occasion && self.include_main_of(other) && other.include_main_of(self)
    }

    pub(super) fn include_main_of(&self, other: &Self) -> bool {
        self.all.contains(&other.main)
    }

    pub(super) fn are_all_in(&self, others: &BTreeSet<Symptom>) -> bool {
        self.all.is_subset(others)
    }

    pub(super) fn all(&self) -> impl Iterator<Item = Symptom> {
        self.all.iter().cloned()
    }

    /// The run's decisive findings, of which there is at least one. The first is nearest to the cause.
    pub(super) fn findings<'a>(&self, trial: &'a Trial) -> Vec<&'a Finding> {
        self.order.iter().map(|index| &trial.outcome.findings[*index]).collect()
    }

    /// The first decisive finding, with the differences of the others added.
    pub(super) fn finding(&self, trial: &Trial) -> Finding {
        let findings = self.findings(trial);
        let differences = findings.iter().flat_map(|finding| &finding.differences);
        Finding { differences: differences.take(MAX_DIFFERENCES).cloned().collect(), ..findings[0].clone() }
    }
}
