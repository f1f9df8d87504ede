//! Plays steps that are chosen as a run goes on, and tells what each has led to. `sample` tries its changes so.

use std::{
    cmp::Ordering,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use compact_str::CompactString;

use super::plan_player::Player;
use crate::{
    Cluster,
    layers::intercept::TranscriptEntry,
    oracle::{ClusterState, Key, is_revision},
    workload::WorkStep,
};

/// How long a step is retried. It is short, since many are meant to be refused.
const PATIENCE: Duration = Duration::from_secs(3);

pub(crate) struct Probe<'p, 'a>(pub(super) &'p Player<'a>);

/// What COMMAND did in answer to a step.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Effect {
    /// The objects that its writes changed.
    pub(crate) written: BTreeSet<Key>,
    /// The resources that have more objects than before, or fewer.
    pub(crate) counts: BTreeMap<CompactString, Ordering>,
    pub(crate) has_deletion: bool,
}

impl Probe<'_, '_> {
    pub(crate) fn cluster(&self) -> &Cluster {
        &self.0.run.stage.clusters[0]
    }

    /// Plays a step, and waits until the cluster has settled. The inner error says why the step was refused.
    pub(crate) async fn play(&self, step: &WorkStep) -> anyhow::Result<Result<Effect, String>> {
        let Player { worker, interceptor, .. } = self.0;
        let before = worker.settling.state().await?;
        let index = {
            let transcript = &mut interceptor.state().transcript;
            transcript.end_step();
            transcript.step() - 1
        };
        if let Some(obstacle) = worker.try_out(step, index, PATIENCE).await {
            return Ok(Err(obstacle));
        }
        worker.settle().await?;
        let after = worker.settling.state().await?;
        let transcript = &interceptor.state().transcript;
        let writes = transcript.in_step(index + 1).iter().filter(|entry| entry.verb().is_some());
        let has_deletion = writes.clone().any(TranscriptEntry::is_deletion);
        let written = writes.map(|write| Key::of_target(&write.object)).collect();
        Ok(Ok(Effect { written, has_deletion, counts: counts(&before, &after) }))
    }
}

fn counts(before: &ClusterState, after: &ClusterState) -> BTreeMap<CompactString, Ordering> {
    let mut growth: BTreeMap<&CompactString, i64> = BTreeMap::new();
    for (state, sign) in [(before, -1), (after, 1)] {
        for key in state.keys().filter(|key| !is_revision(&key.resource)) {
            *growth.entry(&key.resource).or_default() += sign;
        }
    }
    growth.retain(|_, growth| *growth != 0);
    growth.into_iter().map(|(resource, growth)| (resource.clone(), growth.cmp(&0))).collect()
}
