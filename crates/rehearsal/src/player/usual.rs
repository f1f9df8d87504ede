//! What COMMAND did in each step of both references. Once it has done that again, a run need not wait for more.

use std::collections::HashSet;

use compact_str::CompactString;

use crate::{
    layers::intercept::{Transcript, WriteId},
    plan::SteadyNames,
};

pub(crate) struct UsualWork(Vec<Step>);

struct Step {
    /// One of each kind of write. How often a write is repeated depends on timing.
    writes: HashSet<WriteId>,
    /// The resources that it watched by the end of the step.
    watched: Vec<CompactString>,
}

impl UsualWork {
    pub(super) fn of(transcripts: [&Transcript; 2]) -> Self {
        let names = SteadyNames::of(transcripts);
        let [first, second] = transcripts;
        let steps = (0..first.step()).map(|step| {
            let mut writes =
                HashSet::from_iter(first.in_step(step).iter().filter_map(|entry| names.id_of(entry)));
            writes.retain(|write| second.fitting(step, write).next().is_some());
            let watched = first.watched.iter().filter(|(_, since)| **since <= step);
            Step { writes, watched: watched.map(|(resource, _)| resource.clone()).collect() }
        });
        Self(steps.collect())
    }

    /// Whether `run` has done all that is usual in its present step.
    pub(super) fn is_done_by(&self, run: &Transcript) -> bool {
        self.0.get(run.step()).is_some_and(|usual| {
            usual.writes.iter().all(|write| run.fitting(run.step(), write).next().is_some())
                && usual.watched.iter().all(|resource| run.watched.contains_key(resource))
        })
    }
}
