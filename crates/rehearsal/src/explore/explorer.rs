//! Hands the plans to the jobs, and tells of their results.

use std::{cell::RefCell, time::Duration};

use futures_util::{TryStreamExt, stream::FuturesUnordered};
use tokio::{sync::Semaphore, time::Instant};
use wire::duration;

use super::{
    Exploration, MAX_CAUSES, PlanResult, State,
    examiner::{Examiner, First},
};
use crate::{Plan, RunObserver, report::exploration::story};

/// An exploration ends after this many errors in a row that are not findings, such as a full disk.
const MAX_FAILURES: usize = 3;
/// The most plans whose findings wait to be confirmed, while the jobs go on with others.
const MAX_UNCONFIRMED: usize = 64;

pub(super) struct Explorer<'a, 'c> {
    pub(super) examiner: Examiner<'a, 'c>,
    /// The user's observer. Unless plans are replayed, the examiner's is `Hushed`.
    pub(super) observer: &'a dyn RunObserver,
    pub(super) state: &'a RefCell<State>,
    pub(super) jobs: usize,
    pub(super) began: Instant,
    pub(super) on_finding: &'a dyn Fn(&Exploration),
}

impl Explorer<'_, '_> {
    /// Runs plans until none is left to start.
    pub(super) async fn run(&self) -> anyhow::Result<()> {
        let jobs = Semaphore::new(self.jobs);
        // With one job, only one copy of COMMAND may run, so no plan starts while a finding is confirmed.
        let workers = if self.jobs == 1 { 1 } else { self.jobs + MAX_UNCONFIRMED };
        FuturesUnordered::from_iter((0..workers).map(|_| self.work(&jobs))).try_collect().await
    }

    async fn work(&self, jobs: &Semaphore) -> anyhow::Result<()> {
        loop {
            let job = jobs.acquire().await?;
            let Some((index, plan)) = self.next_plan() else { return Ok(()) };
            self.observer.status(format!("{}; running {}", self.progress(), plan.name()));
            let began = Instant::now();
            let first = Box::pin(self.examiner.run_first(&plan)).await;
            drop(job);
            let result = match first {
                Ok(First::Suspect(suspect)) => Box::pin(self.examiner.confirm(&plan, *suspect)).await,
                Ok(First::Settled(result)) => Ok(result),
                Err(error) => Err(error),
            };
            self.record(index, result, began.elapsed())?;
        }
    }

    fn next_plan(&self) -> Option<(usize, Plan)> {
        let State { found, next, .. } = &mut *self.state.borrow_mut();
        let is_over = self.examiner.deadline.is_some_and(|deadline| deadline <= Instant::now())
            || found.causes.len() >= MAX_CAUSES;
        let plan = found.plans.get(*next).filter(|_| !is_over)?.plan.clone();
        *next += 1;
        Some((*next - 1, plan))
    }

    fn record(
        &self,
        index: usize,
        result: anyhow::Result<PlanResult>,
        duration: Duration,
    ) -> anyhow::Result<()> {
        let line = {
            let State { found, failures_in_a_row, .. } = &mut *self.state.borrow_mut();
            *failures_in_a_row = if result.is_err() { *failures_in_a_row + 1 } else { 0 };
            let result = match result {
                Err(error) if *failures_in_a_row >= MAX_FAILURES => return Err(error),
                result => result.unwrap_or_else(|error| PlanResult::NotRun(format!("{error:#}"))),
            };
            let verdict = match &result {
                PlanResult::Found(cause) if found.causes[*cause].is_confirmed => {
                    found.causes[*cause].finding.kind.to_string()
                }
                PlanResult::Found(_) => "unsteady".into(),
                PlanResult::NotRun(reason) => format!("not run: {reason}"),
                _ => "passed".into(),
            };
            let tried = &mut found.plans[index];
            tried.result = result;
            tried.duration = duration;
            format!("{}: {verdict}\n    {}", tried.plan.name(), tried.description)
        };
        self.observer.say(&format!("[{}] {line}", self.progress()));
        self.announce(index);
        Ok(())
    }

    /// Tells of a finding at once, if this plan has confirmed one.
    fn announce(&self, index: usize) {
        let found = &mut self.state.borrow_mut().found;
        found.duration = self.began.elapsed();
        if let Some((position, _)) =
            found.confirmed().find(|(_, cause)| cause.plan == found.plans[index].plan)
        {
            (self.on_finding)(found);
            story(found, position).lines().for_each(|line| self.observer.say(line));
        }
    }

    /// Such as `12/80, 1 found, 7m left`.
    fn progress(&self) -> String {
        let found = &self.state.borrow().found;
        let times = Vec::from_iter(
            found
                .plans
                .iter()
                .filter(|tried| tried.result != PlanResult::NotStarted)
                .map(|tried| tried.duration),
        );
        let done = times.len();
        let all = found.plans.len();
        let each = match done {
            0 => self.examiner.learnt.outcome.duration,
            _ => times.iter().sum::<Duration>().div_f64(done as f64),
        };
        let needed = each.mul_f64((all - done).div_ceil(self.jobs) as f64);
        let left =
            self.examiner.deadline.map_or(needed, |deadline| needed.min(deadline - Instant::now())).as_secs();
        let left = Duration::from_secs(if left > 90 { left.next_multiple_of(60) } else { left });
        format!("{done}/{all}, {} found, {} left", found.confirmed().count(), duration::format(left))
    }
}
