//! Plays a `path` plan: creates in one go what the reference reached by changes, and compares the two.

use std::collections::HashSet;

use tokio::time::Instant;

use super::{Ending, Halt, Task, plan_player::Player};
use crate::{
    oracle::{Difference, Excuse},
    stage::STEP_TIMEOUT,
    workload::{Action, Declared, WorkStep},
};

impl Player<'_> {
    pub(super) async fn play_afresh(&self, task: Task<'_>) -> Result<Ending, Halt> {
        let Task { plan, learnt, patience } = task;
        let Some(declared) = learnt.declared.get(plan.step) else {
            return Ok(Ending::NotRun("its steps do more than declare objects".into()));
        };
        if !self.compare(task, 0).await? {
            return Ok(Ending::Diverged);
        }
        (0..plan.step).for_each(|_| self.interceptor.state().transcript.end_step());
        self.begin().await;
        let objects = declared.iter().map(|(_, object)| object.clone()).collect();
        let step = WorkStep::made(Action::Apply(objects), None);
        if let Some(obstacle) = self.worker.try_out(&step, plan.step - 1, STEP_TIMEOUT).await {
            return Ok(Ending::NotRun(format!("the objects cannot be created afresh: {obstacle}")));
        }

        let writes = learnt.transcripts[0].entries.iter().filter(|entry| entry.verb().is_some());
        let written = HashSet::from_iter(writes.map(|write| write.object.resource.clone()));
        let keys = declared.iter().map(|(key, _)| key.clone()).collect();
        self.worker.excuse.replace(Excuse::CreatedAfresh { declared: keys, written });
        let expected = learnt.reference.each_ref().map(|trace| &trace.states[plan.step]);
        let began = Instant::now();
        let differences = self.worker.converge(expected, None, patience, &|| false).await?;
        self.longest_wait.set(began.elapsed());
        if !differences.is_empty() {
            let all = self.worker.compare(expected).await?.differences;
            if let Some(reason) = all.into_iter().find_map(|each| why_unlike(each.reversed(), declared)) {
                return Ok(Ending::NotRun(reason));
            }
        }
        // What was created afresh is taken to be right.
        let differences = Vec::from_iter(differences.into_iter().map(Difference::reversed));
        let when = format!("after step {}, unlike when it is created afresh", plan.step);
        self.worker.report_differences(&when, &differences).await;
        Ok(Ending::Played)
    }
}

/// Says so if this difference in one of the workload's own objects explains any other.
fn why_unlike(difference: Difference, declared: &Declared) -> Option<String> {
    let Difference { object, path, .. } = &difference;
    let is_under = |part: &&str| path.starts_with(part);
    let is_declared =
        is_under(&"/metadata/labels") || !(path.is_empty() || ["/status", "/metadata"].iter().any(is_under));
    let reason = match path {
        _ if !declared.iter().any(|(key, _)| key == object) => return None,
        _ if is_declared => "the objects themselves differ, as when a default has been stored",
        _ if difference.is_other_condition() => {
            "COMMAND says in a condition that the change has not had its whole effect"
        }
        _ => return None,
    };
    Some(format!("{reason}: {difference}"))
}
