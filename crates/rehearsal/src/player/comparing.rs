//! Waits for the reference's state after a step of `shardgate explore`, and judges what differs from it.

use std::time::Duration;

use anyhow::ensure;
use tokio::time::{Instant, sleep};
use wire::duration;

use super::{
    Ending, Task,
    plan_player::{LONGEST_PAUSE, Player},
    settling::POLL,
};
use crate::{
    PlanKind,
    judge::Kind,
    oracle::{ClusterState, Difference, Trace},
};

/// At the end of a run, a COMMAND that has crashed must have been up again for this long.
const MIN_UPTIME: Duration = Duration::from_secs(5);

impl Player<'_> {
    /// Waits for the reference's state. A COMMAND that has backed off for lack of its application would not retry in
    /// time, which is no fault of its own, so it is restarted if the state settles wrong.
    async fn converge(
        &self,
        expected: [&ClusterState; 2],
        patience: Duration,
        is_done: &dyn Fn() -> bool,
    ) -> anyhow::Result<Vec<Difference>> {
        if self.has_begun() && self.worker.is_backing_off() {
            if self.worker.converge(expected, None, patience.min(LONGEST_PAUSE), is_done).await?.is_empty() {
                return Ok(Vec::new());
            }
            self.restart.notify_one();
            sleep(POLL).await;
        }
        self.worker.converge(expected, None, patience, is_done).await
    }

    /// How a run ends that has shown something after `step`. If the reference has begun work that only the application
    /// could finish, a run that skipped that work rightly differs.
    pub(super) async fn ending_after(
        &self,
        Task { plan, learnt, .. }: Task<'_>,
        step: usize,
    ) -> anyhow::Result<Ending> {
        let needs_application = |trace: &Trace| {
            trace.has_backed_off || trace.steps_with_exec.iter().any(|each| (plan.step..=step).contains(each))
        };
        if self.has_begun()
            && plan.holds_events_in(plan.step)
            && learnt.reference.iter().any(needs_application)
        {
            let all =
                self.worker.compare(learnt.reference.each_ref().map(|trace| &trace.states[step])).await?;
            if let Some(condition) = all.differences.iter().find(|each| each.is_other_condition()) {
                return Ok(Ending::NotRun(format!(
                    "the reference waits for its application, which does not run: {condition}"
                )));
            }
        }
        Ok(self.ending_with_findings())
    }

    /// Waits for the reference's state after `step`. Reports any differences or needless changes, and then returns false.
    pub(super) async fn compare(&self, task: Task<'_>, step: usize) -> anyhow::Result<bool> {
        let worker = self.worker;
        let began = Instant::now();
        let expected: [&ClusterState; 2] = task.learnt.reference.each_ref().map(|trace| &trace.states[step]);
        let had_begun = self.has_begun();
        let is_undisturbed = !had_begun && (step < task.plan.step || task.plan.kind == PlanKind::Stale);
        let patience = if is_undisturbed {
            task.patience.max(self.run.stage.context.start_within)
        } else {
            task.patience
        };
        let mut differences = self.converge(expected, patience, &|| self.is_done(task, step)).await?;
        if !self.has_begun() && !differences.is_empty() && !is_undisturbed {
            // The planned write may come late in a long step.
            let limit = self.run.stage.context.start_within;
            let rest = self
                .interceptor
                .reached
                .run_until_cancelled(worker.converge(expected, None, limit, &|| false))
                .await;
            differences = rest.transpose()?.unwrap_or_default();
        }
        // If the moment came during this wait, give COMMAND the full quiet time to react, and compare again.
        if (differences.is_empty() || self.worker.is_backing_off()) && self.has_begun() && !had_begun {
            let wait =
                worker.settling.quiet_time.saturating_sub(self.run.journal.log.now() - self.moment.get().0);
            sleep(wait).await;
            differences = self.converge(expected, task.patience, &|| false).await?;
        }
        if self.has_begun() {
            self.longest_wait.update(|longest| longest.max(began.elapsed()));
        }
        ensure!(self.has_begun() || !self.run.command.has_ended(), "COMMAND ended before the plan's moment");
        Ok(self.report(task, step, &differences).await)
    }

    /// Whether COMMAND has done its usual work in a step that needs no watching beyond that. A disturbance's harm may
    /// come late, so the steps that it acts in do, and so does the last.
    pub(super) fn is_done(&self, Task { plan, learnt, .. }: Task<'_>, step: usize) -> bool {
        let is_disturbed = match plan.kind {
            PlanKind::Stale => step == plan.until() && self.has_begun(),
            _ => (plan.step..=plan.until()).contains(&step),
        };
        !is_disturbed
            && step < self.workload.steps.len()
            && learnt.usual.is_done_by(&self.interceptor.state().transcript)
    }

    /// Reports the differences and any needless changes. Returns whether there were none.
    pub(super) async fn report(&self, task: Task<'_>, step: usize, differences: &[Difference]) -> bool {
        self.worker.report_differences(&format!("after step {step}"), differences).await;
        !self.worker.report_needless_changes(task.learnt.reference.each_ref()) && differences.is_empty()
    }

    /// Reports a crash loop that begins in the last step, which the state comparison cannot see.
    pub(super) async fn check_that_it_stays_up(&self, patience: Duration) {
        let journal = self.run.journal;
        let deadline = Instant::now() + patience + MIN_UPTIME;
        let crashes = || journal.lives().crashes.len();
        while crashes() > 0 && !journal.lives().has_been_up(MIN_UPTIME, journal.log.now()) {
            if Instant::now() >= deadline {
                let message = format!(
                    "COMMAND did not stay up within {}; failures: {}",
                    duration::format(patience),
                    crashes()
                );
                return journal.report([journal.finding(Kind::NeverRecovered, "", message)]);
            }
            sleep(POLL).await;
        }
    }
}
