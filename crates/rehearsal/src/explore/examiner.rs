//! Runs one plan. If it shows something, two more runs on new sandboxes decide: one with its disturbance, and one without.

use std::{cell::RefCell, path::PathBuf, pin::pin, time::Duration};

use futures_util::future::{MaybeDone, maybe_done};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep},
};

use super::{Cause, Options, PlanResult, State, Story, Symptoms};
use crate::{
    Plan, RunContext, RunObserver, Workload,
    player::{Control, Ending, Learnt, Task, Trial, try_plan},
    stage::{Spares, Stage},
};

/// How long a plan's first run waits for the reference's state. A confirming run waits the full `--recover-within`.
const FIRST_PATIENCE: Duration = Duration::from_secs(10);
/// How often a run that goes astray is tried in all.
const MAX_ATTEMPTS: usize = 3;
const POLL: Duration = Duration::from_millis(200);

pub(super) struct Examiner<'a, 'c> {
    pub(super) context: &'c RunContext,
    pub(super) spares: &'a Spares<'c>,
    pub(super) observer: &'a dyn RunObserver,
    pub(super) options: &'a Options,
    pub(super) workload: &'a Workload,
    pub(super) learnt: &'a Learnt,
    pub(super) state: &'a RefCell<State>,
    /// Whether several copies of COMMAND may run at once.
    pub(super) is_parallel: bool,
    /// The end of `--budget`, after which no plan starts.
    pub(super) deadline: Option<Instant>,
    /// Bounds the findings that are being confirmed at once.
    pub(super) confirmations: Semaphore,
}

/// The result of a plan's first run.
pub(super) enum First {
    Settled(PlanResult),
    Suspect(Box<(Trial, Symptoms)>),
}

impl Examiner<'_, '_> {
    pub(super) async fn run_first(&self, plan: &Plan) -> anyhow::Result<First> {
        let (trial, symptoms) = self.run(plan, self.first_patience(), false).await?;
        let reason = match (&trial.ending, symptoms) {
            (Ending::Played, Some(symptoms)) => return Ok(First::Suspect((trial, symptoms).into())),
            (Ending::Played, None) => return Ok(First::Settled(PlanResult::Passed)),
            (Ending::NotRun(reason), _) => reason.clone(),
            (Ending::NeverCame, _) => "its moment never came".into(),
            (Ending::Diverged, _) => {
                let how = trial.outcome.findings.first().map_or("", |finding| &finding.message);
                format!("before its moment, the run was unlike the reference: {how}")
            }
        };
        Ok(First::Settled(PlanResult::NotRun(reason)))
    }

    /// Repeats a plan, unless its symptoms match a confirmed cause.
    pub(super) async fn confirm(
        &self,
        plan: &Plan,
        (trial, symptoms): (Trial, Symptoms),
    ) -> anyhow::Result<PlanResult> {
        let mut has_waited = false;
        // Many plans show one bug, and the first of them to be confirmed answers for the others.
        while self.state.borrow().unconfirmed.iter().any(|(_, other)| other.are_like(&symptoms)) {
            sleep(POLL).await;
            has_waited = true;
        }
        if has_waited && self.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            let unrepeated = PlanResult::NotRun("the budget ended before it could be repeated".into());
            return Ok(self.known_cause(&symptoms).map_or(unrepeated, PlanResult::Found));
        }
        self.state.borrow_mut().unconfirmed.push((plan.clone(), symptoms.clone()));
        let result = self.repeat(plan, trial, symptoms).await;
        self.state.borrow_mut().unconfirmed.retain(|(other, _)| other != plan);
        result
    }

    async fn repeat(
        &self,
        plan: &Plan,
        mut trial: Trial,
        mut symptoms: Symptoms,
    ) -> anyhow::Result<PlanResult> {
        let patience = self.options.recover_within;
        // The second run waits longer, so it may get past the first symptoms and show others, which need a third.
        for _ in 0..2 {
            let known = self.known_cause(&symptoms);
            if let Some(known) = known.filter(|known| self.state.borrow().found.causes[*known].is_confirmed) {
                return Ok(PlanResult::Found(known));
            }
            let _turn = self.confirmations.acquire().await?;
            let control = self.control_for(&trial, self.first_patience());
            let mut needs_plan = pin!(maybe_done(self.needs_plan(plan, control, symptoms.clone())));
            let mut run = pin!(self.run(plan, patience, true));
            let (again, shown) = tokio::select! {
                again = &mut run => again?,
                () = &mut needs_plan, if self.is_parallel => run.await?,
            };
            match (&again.ending, shown) {
                (Ending::Played, Some(shown)) if shown.are_like(&symptoms) => {
                    let due = self.control_for(&again, patience);
                    let is_confirmed =
                        if due.last_step == control.last_step && due.stay <= control.stay + FIRST_PATIENCE {
                            needs_plan.as_mut().await;
                            needs_plan.take_output().transpose()? == Some(true)
                        } else {
                            needs_plan.set(MaybeDone::Gone);
                            Box::pin(self.needs_plan(plan, due, shown.clone())).await?
                        };
                    return self.add_cause(plan, again, shown, is_confirmed);
                }
                (Ending::Played, Some(shown)) => (trial, symptoms) = (again, shown),
                // The first run failed only because it did not wait long enough.
                (Ending::Played, None) if again.longest_wait > self.first_patience() => {
                    return Ok(PlanResult::Passed);
                }
                _ => break,
            }
        }
        self.add_cause(plan, trial, symptoms, false)
    }

    /// The undisturbed run that matches `trial`. If that gave up after `patience`, a confirming run waits its longest.
    fn control_for(&self, trial: &Trial, patience: Duration) -> Control {
        let stay =
            if trial.longest_wait >= patience { self.options.recover_within } else { trial.longest_wait };
        Control { last_step: trial.transcript.step(), stay }
    }

    fn first_patience(&self) -> Duration {
        self.options.recover_within.min(FIRST_PATIENCE)
    }

    /// Runs a plan. If the run goes astray before the plan's moment, it is repeated.
    async fn run(
        &self,
        plan: &Plan,
        patience: Duration,
        mut needs_new_sandbox: bool,
    ) -> anyhow::Result<(Trial, Option<Symptoms>)> {
        let mut attempts = 0;
        loop {
            let stage = match needs_new_sandbox {
                true => Box::pin(Stage::set_up(self.context, None)).await?,
                false => self.spares.take(self.context).await?,
            };
            self.context.observer.output(format!("--- shardgate: {}\n", plan.name()).as_bytes());
            let trial = try_plan(&stage, Task { plan, learnt: self.learnt, patience }, None).await?;
            let has_diverged = matches!(trial.ending, Ending::Diverged);
            if !needs_new_sandbox && !has_diverged {
                self.spares.keep(stage);
            }
            self.state.borrow_mut().found.warn(&trial.outcome.warnings);
            let symptoms = Symptoms::of(plan, &trial, self.learnt);
            // A used sandbox may itself be the reason why a run diverges, so only a new one tells about COMMAND.
            if has_diverged && std::mem::replace(&mut needs_new_sandbox, true) {
                self.state.borrow_mut().noise.extend(symptoms.iter().flat_map(Symptoms::all));
            }
            attempts += 1;
            if attempts == MAX_ATTEMPTS || !matches!(trial.ending, Ending::Diverged | Ending::NeverCame) {
                return Ok((trial, symptoms));
            }
        }
    }

    /// Whether the same steps end well without the plan's disturbance. If not, the plan is not shown to be the cause.
    async fn needs_plan(&self, plan: &Plan, control: Control, symptoms: Symptoms) -> anyhow::Result<bool> {
        for _ in 0..MAX_ATTEMPTS {
            let stage = Box::pin(Stage::set_up(self.context, None)).await?;
            self.context.observer.output(format!("--- shardgate: without {}\n", plan.name()).as_bytes());
            let task = Task { plan, learnt: self.learnt, patience: self.options.recover_within };
            let trial = try_plan(&stage, task, Some(control)).await?;
            let Some(shown) = Symptoms::of(plan, &trial, self.learnt) else { return Ok(true) };
            self.state.borrow_mut().noise.extend(shown.all());
            if shown.include_main_of(&symptoms) {
                break;
            }
        }
        Ok(false)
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
