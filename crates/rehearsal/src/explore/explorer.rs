//! Runs the plans, and repeats a plan that finds something, to confirm the finding.

use std::{cell::RefCell, path::PathBuf, time::Duration};

use tokio::time::Instant;
use wire::duration;

use super::{Cause, Exploration, MAX_CAUSES, Options, PlanResult, State, Story, Symptoms};
use crate::{
    Plan, RunContext, RunObserver, Workload,
    player::{Ending, Learnt, Trial, try_plan, try_without_plan},
    report::exploration::story,
};

/// How long a plan's first run waits for the reference's state. A confirming run waits the full `--recover-within`.
const FIRST_PATIENCE: Duration = Duration::from_secs(10);
/// An exploration ends after this many errors in a row that are not findings, such as a full disk.
const MAX_FAILURES: usize = 3;
/// How often a run that goes astray is tried in all.
const MAX_ATTEMPTS: usize = 3;

pub(super) struct Explorer<'a> {
    /// Unless plans are replayed, this context's observer is `Hushed`. `observer` is the user's.
    pub(super) context: &'a RunContext,
    pub(super) observer: &'a dyn RunObserver,
    pub(super) options: &'a Options,
    pub(super) workload: &'a Workload,
    pub(super) learnt: &'a Learnt,
    pub(super) state: &'a RefCell<State>,
    /// The end of `--budget`, after which no plan starts.
    pub(super) deadline: Option<Instant>,
    pub(super) began: Instant,
    pub(super) on_finding: &'a dyn Fn(&Exploration),
}

impl Explorer<'_> {
    /// One of the `--jobs`: runs plans until none is left to start.
    pub(super) async fn work(&self) -> anyhow::Result<()> {
        while let Some((index, plan)) = self.next_plan() {
            self.observer.status(format!("{}; running {}", self.progress(), plan.name()));
            let began = Instant::now();
            let result = self.examine(&plan).await;
            self.record(index, result, began.elapsed())?;
        }
        Ok(())
    }

    fn next_plan(&self) -> Option<(usize, Plan)> {
        let State { found, next, .. } = &mut *self.state.borrow_mut();
        let is_over = self.deadline.is_some_and(|deadline| deadline <= Instant::now())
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
            0 => self.learnt.outcome.duration,
            _ => times.iter().sum::<Duration>().div_f64(done as f64),
        };
        let needed = each.mul_f64((all - done).div_ceil(self.options.jobs.get()) as f64);
        let left = self.deadline.map_or(needed, |deadline| needed.min(deadline - Instant::now())).as_secs();
        let left = Duration::from_secs(if left > 90 { left.next_multiple_of(60) } else { left });
        format!("{done}/{all}, {} found, {} left", found.confirmed().count(), duration::format(left))
    }

    /// Runs a plan. If the run goes astray before the plan's moment, it is repeated.
    async fn run(&self, plan: &Plan, patience: Duration) -> anyhow::Result<(Trial, Option<Symptoms>)> {
        let mut attempts = 0;
        loop {
            self.context.observer.output(format!("--- shardgate: {}\n", plan.name()).as_bytes());
            let trial = try_plan(self.context, plan, self.learnt, patience).await?;
            self.state.borrow_mut().found.warn(&trial.outcome.warnings);
            let symptoms = Symptoms::of(plan, &trial, self.learnt);
            if let (Ending::Diverged, Some(symptoms)) = (&trial.ending, &symptoms) {
                self.state.borrow_mut().noise.extend(symptoms.all());
            }
            attempts += 1;
            if attempts == MAX_ATTEMPTS || !matches!(trial.ending, Ending::Diverged | Ending::NeverCame) {
                return Ok((trial, symptoms));
            }
        }
    }

    /// Whether the same steps end well without the plan's disturbance. If not, the plan is not shown to be the cause.
    async fn needs_plan(&self, plan: &Plan, trial: &Trial, symptoms: &Symptoms) -> anyhow::Result<bool> {
        for _ in 0..MAX_ATTEMPTS {
            self.context.observer.output(format!("--- shardgate: without {}\n", plan.name()).as_bytes());
            let control =
                try_without_plan(self.context, plan, self.learnt, self.options.recover_within, trial).await?;
            let Some(shown) = Symptoms::of(plan, &control, self.learnt) else { return Ok(true) };
            self.state.borrow_mut().noise.extend(shown.all());
            if shown.include_main_of(symptoms) {
                break;
            }
        }
        Ok(false)
    }

    /// Runs a plan, and repeats it if its symptoms match no confirmed cause.
    async fn examine(&self, plan: &Plan) -> anyhow::Result<PlanResult> {
        let patience = self.options.recover_within;
        let first_patience = patience.min(FIRST_PATIENCE);
        let (mut trial, symptoms) = self.run(plan, first_patience).await?;
        let mut symptoms = match (&trial.ending, symptoms) {
            (Ending::Played, Some(symptoms)) => symptoms,
            (Ending::Played, None) => return Ok(PlanResult::Passed),
            (Ending::NotRun(reason), _) => return Ok(PlanResult::NotRun(reason.clone())),
            (Ending::NeverCame, _) => return Ok(PlanResult::NotRun("its moment never came".into())),
            (Ending::Diverged, _) => {
                let how = trial
                    .outcome
                    .findings
                    .first()
                    .map(|finding| finding.message.as_str())
                    .unwrap_or_default();
                return Ok(PlanResult::NotRun(format!(
                    "before its moment, the run was unlike the reference: {how}"
                )));
            }
        };
        // The second run waits longer, so it may get past the first symptoms and show others, which need a third.
        for _ in 0..2 {
            if let Some(known) = self
                .known_cause(&symptoms)
                .filter(|known| self.state.borrow().found.causes[*known].is_confirmed)
            {
                return Ok(PlanResult::Found(known));
            }
            let (again, shown) = self.run(plan, patience).await?;
            match (&again.ending, shown) {
                (Ending::Played, Some(shown)) if shown.are_like(&symptoms) => {
                    let is_confirmed = self.needs_plan(plan, &again, &shown).await?;
                    return self.add_cause(plan, again, shown, is_confirmed);
                }
                (Ending::Played, Some(shown)) => (trial, symptoms) = (again, shown),
                // The first run failed only because it did not wait long enough.
                (Ending::Played, None) if again.longest_wait > first_patience => {
                    return Ok(PlanResult::Passed);
                }
                _ => break,
            }
        }
        self.add_cause(plan, trial, symptoms, false)
    }

    fn known_cause(&self, symptoms: &Symptoms) -> Option<usize> {
        self.state.borrow().found.causes.iter().position(|cause| cause.symptoms.are_like(symptoms))
    }

    /// Records a cause unless it is known. A confirmed cause replaces an unsteady one with the same symptoms.
    fn add_cause(
        &self,
        plan: &Plan,
        trial: Trial,
        symptoms: Symptoms,
        is_confirmed: bool,
    ) -> anyhow::Result<PlanResult> {
        let known = self.known_cause(&symptoms);
        let causes = &mut self.state.borrow_mut().found.causes;
        if let Some(known) = known.filter(|known| causes[*known].is_confirmed || !is_confirmed) {
            return Ok(PlanResult::Found(known));
        }
        let cause = Cause {
            plan: plan.clone(),
            file: self.file_of(plan)?,
            finding: symptoms.finding(&trial),
            story: Story::of(plan, &trial, &symptoms, self.learnt, self.workload),
            is_confirmed,
            trial,
            symptoms,
        };
        match known {
            Some(known) => causes[known] = cause,
            None => causes.push(cause),
        }
        Ok(PlanResult::Found(known.unwrap_or(causes.len() - 1)))
    }

    /// Writes the plan to a file and returns the path. A replayed plan keeps the file that it came from.
    fn file_of(&self, plan: &Plan) -> anyhow::Result<PathBuf> {
        if let Some((_, file)) = self.options.replay.iter().find(|(replayed, _)| replayed == plan) {
            return Ok(file.clone());
        }
        let dir = &self.options.plans_dir;
        let text = plan.to_yaml(self.workload)?;
        let file = dir.join(format!("{}.yaml", plan.name()));
        let written = std::fs::create_dir_all(dir).and_then(|()| std::fs::write(&file, &text));
        // If the file cannot be written, print the plan, so that the finding can still be replayed.
        if let Err(error) = written {
            self.observer
                .say(&format!("warning: cannot write {}: {error}. The plan is:\n{text}", file.display()));
        }
        Ok(file)
    }
}
