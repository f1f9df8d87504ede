//! Runs one plan. If it shows something, two more runs on new sandboxes decide: one with its disturbance, and one without.

use std::{cell::RefCell, pin::pin, time::Duration};

use futures_util::future::{MaybeDone, maybe_done};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep},
};

use super::{Cause, Options, PlanResult, Replay, State, Story, Symptoms, Tried};
use crate::{
    RunContext, RunObserver,
    player::{Control, Ending, Task, Trial, try_plan},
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

/// The result of repeating a plan that has shown something.
enum Again {
    /// The same symptoms. `needs_plan` if a run without the disturbance did not have them.
    Alike {
        trial: Trial,
        symptoms: Symptoms,
        needs_plan: bool,
    },
    Other(Trial, Symptoms),
    /// The state became right. The earlier run failed only because it did not wait long enough.
    Late,
    Nothing,
}

impl Examiner<'_, '_> {
    pub(super) async fn run_first(&self, tried: &Tried) -> anyhow::Result<First> {
        let (trial, symptoms) = self.run(tried, self.first_patience(), false).await?;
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
        tried: &Tried,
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
        self.state.borrow_mut().unconfirmed.push((tried.plan.clone(), symptoms.clone()));
        let result = self.repeat(tried, trial, symptoms).await;
        self.state.borrow_mut().unconfirmed.retain(|(other, _)| *other != tried.plan);
        result
    }

    async fn repeat(
        &self,
        tried: &Tried,
        mut trial: Trial,
        mut symptoms: Symptoms,
    ) -> anyhow::Result<PlanResult> {
        // The second run waits longer, so it may get past the first symptoms and show others, which need a third.
        for _ in 0..2 {
            let known = self.known_cause(&symptoms);
            if let Some(known) = known.filter(|known| self.state.borrow().found.causes[*known].is_confirmed) {
                return Ok(PlanResult::Found(known));
            }
            let _turn = self.confirmations.acquire().await?;
            match self.run_again(tried, &trial, &symptoms).await? {
                Again::Alike { trial, symptoms, needs_plan } => {
                    return self.add_cause(tried, trial, symptoms, needs_plan);
                }
                Again::Other(again, shown) => (trial, symptoms) = (again, shown),
                Again::Late => return Ok(PlanResult::Passed),
                Again::Nothing => break,
            }
        }
        self.add_cause(tried, trial, symptoms, false)
    }

    /// Repeats the run `first` with full patience and, beside that if it may, plays the same steps undisturbed.
    async fn run_again(&self, tried: &Tried, first: &Trial, symptoms: &Symptoms) -> anyhow::Result<Again> {
        let patience = self.options.recover_within;
        let control = self.control_for(first, self.first_patience());
        let mut undisturbed = pin!(maybe_done(self.needs_plan(tried, control, symptoms.clone())));
        let mut run = pin!(self.run(tried, patience, true));
        let (trial, shown) = tokio::select! {
            again = &mut run => again?,
            () = &mut undisturbed, if self.is_parallel => run.await?,
        };
        let symptoms = match (&trial.ending, shown) {
            (Ending::Played, Some(shown)) if shown.are_like(symptoms) => shown,
            (Ending::Played, Some(shown)) => return Ok(Again::Other(trial, shown)),
            (Ending::Played, None) if trial.longest_wait > self.first_patience() => return Ok(Again::Late),
            _ => return Ok(Again::Nothing),
        };
        let due = self.control_for(&trial, patience);
        let needs_plan = if due.last_step == control.last_step && due.stay <= control.stay + FIRST_PATIENCE {
            undisturbed.as_mut().await;
            undisturbed.take_output().transpose()? == Some(true)
        } else {
            undisturbed.set(MaybeDone::Gone);
            Box::pin(self.needs_plan(tried, due, symptoms.clone())).await?
        };
        Ok(Again::Alike { trial, symptoms, needs_plan })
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
        tried: &Tried,
        patience: Duration,
        mut needs_new_sandbox: bool,
    ) -> anyhow::Result<(Trial, Option<Symptoms>)> {
        let Tried { plan, learnt, .. } = tried;
        let mut attempts = 0;
        loop {
            let stage = match needs_new_sandbox {
                true => Box::pin(Stage::set_up(self.context, None)).await?,
                false => self.spares.take(self.context).await?,
            };
            self.context.observer.output(format!("--- shardgate: {}\n", plan.name()).as_bytes());
            let trial = try_plan(&stage, Task { plan, learnt, patience }, None).await?;
            let has_diverged = matches!(trial.ending, Ending::Diverged);
            if !needs_new_sandbox && !has_diverged {
                self.spares.keep(stage);
            }
            self.state.borrow_mut().found.warn(&trial.outcome.warnings);
            let symptoms = Symptoms::of(plan, &trial, learnt);
            // A used sandbox may itself be the reason why a run diverges, so only a new one tells about COMMAND.
            if has_diverged && std::mem::replace(&mut needs_new_sandbox, true) {
                symptoms
                    .iter()
                    .for_each(|symptoms| self.state.borrow_mut().add_noise(&learnt.workload, symptoms));
            }
            attempts += 1;
            if attempts == MAX_ATTEMPTS || !matches!(trial.ending, Ending::Diverged | Ending::NeverCame) {
                return Ok((trial, symptoms));
            }
        }
    }

    /// Whether the same steps end well without the plan's disturbance. If not, the plan is not shown to be the cause.
    async fn needs_plan(&self, tried: &Tried, control: Control, symptoms: Symptoms) -> anyhow::Result<bool> {
        let Tried { plan, learnt, .. } = tried;
        for _ in 0..MAX_ATTEMPTS {
            let stage = Box::pin(Stage::set_up(self.context, None)).await?;
            self.context.observer.output(format!("--- shardgate: without {}\n", plan.name()).as_bytes());
            let task = Task { plan, learnt, patience: self.options.recover_within };
            let trial = try_plan(&stage, task, Some(control)).await?;
            let Some(shown) = Symptoms::of(plan, &trial, learnt) else { return Ok(true) };
            self.state.borrow_mut().add_noise(&learnt.workload, &shown);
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
        tried: &Tried,
        trial: Trial,
        symptoms: Symptoms,
        is_confirmed: bool,
    ) -> anyhow::Result<PlanResult> {
        let Tried { plan, learnt, .. } = tried;
        let known = self.known_cause(&symptoms);
        let causes = &mut self.state.borrow_mut().found.causes;
        if let Some(known) = known.filter(|known| causes[*known].is_confirmed || !is_confirmed) {
            return Ok(PlanResult::Found(known));
        }
        let cause = Cause {
            plan: plan.clone(),
            learnt: learnt.clone(),
            replay: self.save(tried)?,
            finding: symptoms.finding(&trial),
            story: Story::of(plan, &trial, &symptoms, learnt),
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

    /// Writes the files that replay a plan. A replayed plan keeps the file that it came from.
    fn save(&self, Tried { plan, learnt, .. }: &Tried) -> anyhow::Result<Replay> {
        if let Some((_, file)) = self.options.replay.iter().find(|(replayed, _)| replayed == plan) {
            return Ok(Replay { plan: file.clone(), workload: None });
        }
        let replay = Replay::in_folder(&self.options.plans_dir, plan, &learnt.workload);
        // If the file cannot be written, print the plan, so that the finding can still be replayed.
        if let Err(error) = replay.save(plan, &learnt.workload) {
            let text = plan.to_yaml(&learnt.workload)?;
            self.observer.say(&format!(
                "warning: cannot write {}: {error:#}. The plan is:\n{text}",
                replay.plan.display()
            ));
        }
        Ok(replay)
    }
}
