//! `shardgate explore`: derives plans, runs as many as the budget allows, and confirms what they find.

mod story;
mod symptoms;

use std::{
    cell::RefCell, collections::BTreeSet, num::NonZeroUsize, path::PathBuf, sync::Arc, time::Duration,
};

use anyhow::{Context, ensure};
use futures_util::future::try_join_all;
pub(crate) use story::{Story, Unusual};
use symptoms::{Symptom, Symptoms};
use tokio::time::Instant;

use super::{
    Plan, PlanKind, RunContext, RunObserver, Verdict, Workload,
    judge::Finding,
    plan::derive,
    player::{Ending, Learnt, Trial, learn_for_plans, try_plan},
};
use crate::{layers::record::Exchange, util::duration};

/// A plan's first run waits only this long for the reference's state. The run that confirms a finding waits the full time.
const FIRST_PATIENCE: Duration = Duration::from_secs(10);
/// An exploration ends once it has this many causes, confirmed or not.
const MAX_CAUSES: usize = 50;
const MAX_WARNINGS: usize = 50;
/// An exploration ends once this many runs in a row have failed for reasons of their own, such as a full disk.
const MAX_FAILURES: usize = 3;

pub(crate) struct Options {
    pub(crate) kinds: Vec<PlanKind>,
    pub(crate) budget: Duration,
    pub(crate) jobs: NonZeroUsize,
    /// Which share of the plans, from 1, and of how many.
    pub(crate) part: (u64, u64),
    pub(crate) seed: u64,
    pub(crate) recover_within: Duration,
    /// Where the plans of findings are written.
    pub(crate) plans_dir: PathBuf,
    /// Plans to run in place of derived ones, each with its file.
    pub(crate) replay: Vec<(Plan, PathBuf)>,
}

/// Everything that the reports show.
#[derive(Default)]
pub(crate) struct Exploration {
    pub(crate) plans: Vec<Tried>,
    pub(crate) causes: Vec<Cause>,
    pub(super) learnt: Option<Arc<Learnt>>,
    pub(super) workload: Option<Arc<Workload>>,
    /// Why the exploration is incomplete, or tested nothing.
    pub(crate) error: Option<String>,
    pub(crate) warnings: Vec<String>,
    pub(crate) duration: Duration,
}

/// A plan, and what came of it.
pub(crate) struct Tried {
    pub(crate) plan: Plan,
    pub(crate) description: String,
    pub(crate) result: PlanResult,
    pub(crate) duration: Duration,
}

#[derive(Clone, PartialEq)]
pub(crate) enum PlanResult {
    /// The budget ended first.
    NotStarted,
    NotRun(String),
    Passed,
    /// With the position of its cause.
    Found(usize),
}

/// What one or more plans found.
pub(crate) struct Cause {
    /// The plan that showed it best, and its file.
    pub(crate) plan: Plan,
    pub(crate) file: PathBuf,
    /// The finding that is nearest to the cause, with the differences of all.
    pub(crate) finding: Finding,
    pub(crate) story: Story,
    /// Otherwise it is unsteady, and fails nothing.
    pub(crate) is_confirmed: bool,
    pub(super) trial: Trial,
    symptoms: Symptoms,
}

impl Exploration {
    pub(crate) fn unstarted(error: &anyhow::Error) -> Self {
        Self { error: Some(format!("{error:#}")), ..Self::default() }
    }

    fn warn(&mut self, warnings: &[String]) {
        for warning in warnings {
            if !self.warnings.contains(warning) && self.warnings.len() < MAX_WARNINGS {
                self.warnings.push(warning.clone());
            }
        }
    }

    pub(crate) fn confirmed(&self) -> impl Iterator<Item = (usize, &Cause)> {
        self.causes.iter().enumerate().filter(|(_, cause)| cause.is_confirmed)
    }

    pub(crate) fn unsteady(&self) -> impl Iterator<Item = (usize, &Cause)> {
        self.causes.iter().enumerate().filter(|(_, cause)| !cause.is_confirmed)
    }

    /// The other plans that showed the cause at this position.
    pub(crate) fn also_found_by(&self, cause: usize) -> impl Iterator<Item = &Tried> {
        let is_other = move |tried: &&Tried| {
            tried.result == PlanResult::Found(cause) && tried.plan != self.causes[cause].plan
        };
        self.plans.iter().filter(is_other)
    }

    pub(crate) fn verdict(&self) -> Verdict {
        match (&self.error, self.confirmed().next()) {
            (Some(_), _) => Verdict::CouldNotRun,
            (None, Some(_)) => Verdict::Failed,
            (None, None) => Verdict::Passed,
        }
    }
}

/// An interruption ends it early, with what has been found by then.
pub(crate) async fn explore(context: &RunContext, options: &Options) -> Exploration {
    let (began, state) = (Instant::now(), RefCell::new(State::default()));
    let ending = context.interrupted.run_until_cancelled(run(context, options, &state, began)).await;
    let State { mut found, noise, .. } = state.into_inner();
    for cause in
        found.causes.iter_mut().filter(|cause| cause.is_confirmed && cause.symptoms.are_all_in(&noise))
    {
        cause.is_confirmed = false;
    }
    if found.causes.len() >= MAX_CAUSES {
        found.warn(&[format!("no plan was started after the first {MAX_CAUSES} causes")]);
    }
    let error = ending.context("interrupted").and_then(|ending| ending).err();
    let error = error.map(|error| format!("{error:#}")).or_else(|| untested(&found, options));
    Exploration { error, duration: began.elapsed(), workload: context.workload.clone(), ..found }
}

/// Why a pass would mislead.
fn untested(found: &Exploration, options: &Options) -> Option<String> {
    let is_run = |tried: &&Tried| matches!(tried.result, PlanResult::Passed | PlanResult::Found(_));
    let missed = found.plans.iter().find(|tried| !is_run(tried))?;
    if found.confirmed().next().is_some()
        || (options.replay.is_empty() && found.plans.iter().any(|tried| is_run(&tried)))
    {
        return None;
    }
    Some(match &missed.result {
        PlanResult::NotRun(reason) => {
            format!("{} was not run: {reason}", missed.plan.name())
        }
        _ => "the budget ended before the first plan; give a longer --budget".into(),
    })
}

#[derive(Default)]
struct State {
    found: Exploration,
    /// The position of the next plan to start.
    next: usize,
    /// The differences that runs have shown before anything was done to them.
    noise: BTreeSet<Symptom>,
    failures_in_a_row: usize,
}

async fn run(
    context: &RunContext,
    options: &Options,
    state: &RefCell<State>,
    began: Instant,
) -> anyhow::Result<()> {
    let workload = context.workload.as_deref().context("there is no workload")?;
    let learnt = Arc::new(learn_for_plans(context, options.jobs.get() > 1).await?);
    let is_replay = !options.replay.is_empty();
    let (plans, warnings) = match is_replay {
        true => (options.replay.iter().map(|(plan, _)| plan.clone()).collect(), Vec::new()),
        false => choose_plans(&learnt, options)?,
    };
    let counts =
        PlanKind::ALL.map(|kind| format!("{} {kind}", plans.iter().filter(|plan| plan.kind == kind).count()));
    context.observer.say(&format!("plans: {}", counts.join(", ")));
    let tried = |plan: Plan| Tried {
        description: plan.describe(workload),
        plan,
        result: PlanResult::NotStarted,
        duration: Duration::ZERO,
    };
    state.borrow_mut().found = Exploration {
        plans: plans.into_iter().map(tried).collect(),
        learnt: Some(learnt.clone()),
        warnings,
        ..Exploration::default()
    };
    state.borrow_mut().found.warn(&learnt.outcome.warnings);
    let hushed = RunContext { observer: Arc::new(Hushed(context.observer.clone())), ..context.clone() };
    let explorer = Explorer {
        context: if is_replay { context } else { &hushed },
        observer: &*context.observer,
        options,
        workload,
        learnt: &learnt,
        state,
        deadline: (!is_replay).then(|| began + options.budget),
    };
    try_join_all((0..options.jobs.get()).map(|_| explorer.work())).await.map(drop)
}

/// Also returns warnings about what was left out.
fn choose_plans(learnt: &Learnt, options: &Options) -> anyhow::Result<(Vec<Plan>, Vec<String>)> {
    let [first, second] = &learnt.histories;
    ensure!(
        first.entries.iter().any(|entry| entry.verb().is_some()),
        "COMMAND changed nothing in the runs without faults, so there is nothing to explore. Does it read KUBECONFIG, and \
         does the workload give it something to do?"
    );
    let mut plans = derive([first, second], &learnt.reference[0].states, options.seed);
    let (part, parts) = options.part;
    plans.retain(|plan| options.kinds.contains(&plan.kind) && plan.digest(1) % parts == part - 1);
    let warnings = [
        (plans.is_empty(), "no plan of these kinds, in this part, could make a difference to COMMAND"),
        (
            options.kinds.contains(&PlanKind::Stale) && first.listed_at_any_version.is_empty(),
            "there are no stale plans, because COMMAND never lists at resourceVersion 0. client-go does so where a server \
             lacks streaming lists; to test that, set KUBE_FEATURE_WatchListClient=false",
        ),
        (
            first.is_incomplete(),
            "COMMAND had more events or writes than are kept, so the last of them have no plans",
        ),
    ];
    Ok((plans, warnings.into_iter().filter(|(holds, _)| *holds).map(|(_, text)| text.into()).collect()))
}

struct Explorer<'a> {
    /// For the runs.
    context: &'a RunContext,
    observer: &'a dyn RunObserver,
    options: &'a Options,
    workload: &'a Workload,
    learnt: &'a Learnt,
    state: &'a RefCell<State>,
    /// No plan starts after it.
    deadline: Option<Instant>,
}

impl Explorer<'_> {
    /// One job: takes plan after plan.
    async fn work(&self) -> anyhow::Result<()> {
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
            (tried.result, tried.duration) = (result, duration);
            format!("{}: {verdict}\n    {}", tried.plan.name(), tried.description)
        };
        self.observer.say(&format!("[{}] {line}", self.progress()));
        Ok(())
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
        let (done, all) = (times.len(), found.plans.len());
        let each = match done {
            0 => self.learnt.outcome.duration,
            _ => times.iter().sum::<Duration>().div_f64(done as f64),
        };
        let needed = each.mul_f64((all - done).div_ceil(self.options.jobs.get()) as f64);
        let left = self.deadline.map_or(needed, |deadline| needed.min(deadline - Instant::now())).as_secs();
        let left = Duration::from_secs(if left > 90 { left.next_multiple_of(60) } else { left });
        format!("{done}/{all}, {} found, {} left", found.confirmed().count(), duration::format(left))
    }

    async fn run(&self, plan: &Plan, patience: Duration) -> anyhow::Result<(Trial, Option<Symptoms>)> {
        self.context.observer.output(format!("--- shardgate: {}\n", plan.name()).as_bytes());
        let trial = try_plan(self.context, plan, self.learnt, patience).await?;
        self.state.borrow_mut().found.warn(&trial.outcome.warnings);
        let symptoms = Symptoms::of(plan, &trial, self.learnt);
        if let (Ending::Diverged, Some(symptoms)) = (&trial.ending, &symptoms) {
            self.state.borrow_mut().noise.extend(symptoms.all());
        }
        Ok((trial, symptoms))
    }

    /// Runs a plan, and runs it again if it shows something new.
    async fn examine(&self, plan: &Plan) -> anyhow::Result<PlanResult> {
        let patience = self.options.recover_within;
        let first_patience = patience.min(FIRST_PATIENCE);
        let (mut trial, symptoms) = self.run(plan, first_patience).await?;
        let mut symptoms = match (&trial.ending, symptoms) {
            (Ending::Played, Some(symptoms)) => symptoms,
            (Ending::Played, None) => return Ok(PlanResult::Passed),
            (Ending::NotRun(reason), _) => return Ok(PlanResult::NotRun(reason.clone())),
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
        // The second run may outlast what the first showed, and then show something else. That needs a third.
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
                    return self.add_cause(plan, again, shown, true);
                }
                (Ending::Played, Some(shown)) => (trial, symptoms) = (again, shown),
                // It was only slow.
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

    /// A confirmed cause takes the place of the same one that was unsteady.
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

    /// Writes the plan's file, unless the plan is from one.
    fn file_of(&self, plan: &Plan) -> anyhow::Result<PathBuf> {
        if let Some((_, file)) = self.options.replay.iter().find(|(replayed, _)| replayed == plan) {
            return Ok(file.clone());
        }
        let (dir, text) = (&self.options.plans_dir, plan.to_yaml(self.workload)?);
        let file = dir.join(format!("{}.yaml", plan.name()));
        let written = std::fs::create_dir_all(dir).and_then(|()| std::fs::write(&file, &text));
        // The finding must not be lost with its file.
        if let Err(error) = written {
            self.observer
                .say(&format!("warning: cannot write {}: {error}. The plan is:\n{text}", file.display()));
        }
        Ok(file)
    }
}

/// Keeps the details of hundreds of runs off the terminal.
struct Hushed(Arc<dyn RunObserver>);

impl RunObserver for Hushed {
    fn say(&self, _line: &str) {}

    fn status(&self, _line: String) {}

    fn output(&self, bytes: &[u8]) {
        if self.has_log() {
            self.0.output(bytes);
        }
    }

    fn has_log(&self) -> bool {
        self.0.has_log()
    }

    fn requests(&self, run: &str, exchanges: &[Exchange]) {
        self.0.requests(run, exchanges);
    }
}
