//! `shardgate explore`: derives plans, runs as many as the budget allows, and confirms what they find.

mod examiner;
mod explorer;
mod results;
mod story;
mod symptoms;
mod warm_up;

use std::{
    cell::RefCell, collections::BTreeSet, num::NonZeroUsize, path::PathBuf, sync::Arc, time::Duration,
};

use anyhow::{Context, bail, ensure};
use examiner::Examiner;
use explorer::Explorer;
use futures_util::future::LocalBoxFuture;
pub use results::Exploration;
pub(crate) use results::{Cause, PlanResult, Tried};
pub(crate) use story::{Story, Unusual};
use symptoms::{Symptom, Symptoms};
use tokio::{sync::Semaphore, time::Instant};

use crate::{
    Plan, PlanKind, RunContext, RunObserver,
    layers::record::Exchange,
    plan::derive,
    player::{Learnt, Unfit},
    stage::Spares,
};

/// An exploration ends once it has this many causes, confirmed or not.
const MAX_CAUSES: usize = 50;

pub struct Options {
    pub kinds: Vec<PlanKind>,
    pub budget: Duration,
    /// `None` for as many as the machine bears.
    pub jobs: Option<NonZeroUsize>,
    /// `--part I/N`: run only share I, counted from 1, of N shares of the plans.
    pub part: (u64, u64),
    pub seed: u64,
    pub recover_within: Duration,
    /// Where the plans of findings are written.
    pub plans_dir: PathBuf,
    /// Plans to run in place of derived ones, each with its file.
    pub replay: Vec<(Plan, PathBuf)>,
    /// What follows `shardgate explore --replay PLAN` in a command that replays a finding.
    pub words: Vec<String>,
}

/// Runs an exploration. If interrupted, it returns the findings so far. `on_finding` gets those after each new one.
pub fn explore<'a>(
    context: &'a RunContext,
    options: &'a Options,
    on_finding: &'a dyn Fn(&Exploration),
) -> LocalBoxFuture<'a, Exploration> {
    Box::pin(async move {
        let began = Instant::now();
        let state = RefCell::new(State::default());
        let ending =
            context.interrupted.run_until_cancelled(run(context, options, &state, began, on_finding)).await;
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
        Exploration { error, duration: began.elapsed(), ..found }
    })
}

/// The error for an exploration that found nothing, but ran no plan or skipped one from `--replay`.
fn untested(found: &Exploration, options: &Options) -> Option<String> {
    let missed = found.plans.iter().find(|tried| !tried.has_run())?;
    if found.confirmed().next().is_some()
        || (options.replay.is_empty() && found.plans.iter().any(Tried::has_run))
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
    /// Symptoms that runs showed before their plan acted. A cause that has only such symptoms is unsteady.
    noise: BTreeSet<Symptom>,
    /// The plans that are being repeated, with what their first runs showed.
    unconfirmed: Vec<(Plan, Symptoms)>,
    failures_in_a_row: usize,
}

async fn run(
    context: &RunContext,
    options: &Options,
    state: &RefCell<State>,
    began: Instant,
    on_finding: &dyn Fn(&Exploration),
) -> anyhow::Result<()> {
    let workload = context.workload.as_deref().context("there is no workload")?;
    let hushed = RunContext { observer: Arc::new(Hushed(context.observer.clone())), ..context.clone() };
    let spares = Spares::new(!workload.prepares_by_program());
    let (learnt, jobs) = match warm_up::learn(context, &spares, options).await {
        Ok((learnt, jobs)) => (Arc::new(learnt), jobs),
        Err(Unfit::Exited(error) | Unfit::Error(error)) => bail!(error),
        Err(Unfit::Forbidden(outcome)) => {
            state.borrow_mut().found.failed_reference = Some(*outcome);
            return Ok(());
        }
    };
    let is_replay = !options.replay.is_empty();
    let (plans, warnings) = match is_replay {
        true => (options.replay.iter().map(|(plan, _)| plan.clone()).collect(), Vec::new()),
        false => choose_plans(&learnt, options)?,
    };
    let counts =
        PlanKind::ALL.map(|kind| format!("{} {kind}", plans.iter().filter(|plan| plan.kind == kind).count()));
    context.observer.say(&format!("plans: {}; jobs: {jobs}", counts.join(", ")));
    let tried = |plan: Plan| Tried {
        description: plan.describe(workload),
        plan,
        result: PlanResult::NotStarted,
        duration: Duration::ZERO,
    };
    state.borrow_mut().found = Exploration {
        plans: plans.into_iter().map(tried).collect(),
        learnt: Some(learnt.clone()),
        workload: context.workload.clone(),
        words: options.words.clone(),
        warnings,
        ..Exploration::default()
    };
    state.borrow_mut().found.warn(&learnt.outcome.warnings);
    let observer = &*context.observer;
    let examiner = Examiner {
        context: if is_replay { context } else { &hushed },
        spares: &spares,
        observer,
        options,
        workload,
        learnt: &learnt,
        state,
        is_parallel: jobs > 1,
        deadline: (!is_replay).then(|| began + options.budget),
        // Each confirmation has two sandboxes.
        confirmations: Semaphore::new(jobs.div_ceil(2)),
    };
    Explorer { examiner, observer, state, jobs, began, on_finding }.run().await
}

/// Derives the plans, and filters them by `--kinds` and `--part`. Also returns warnings about missing plans.
fn choose_plans(learnt: &Learnt, options: &Options) -> anyhow::Result<(Vec<Plan>, Vec<String>)> {
    let [first, second] = &learnt.transcripts;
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
            "there are no stale plans, because COMMAND uses neither lists at resourceVersion 0 nor streaming lists",
        ),
        (
            first.is_incomplete(),
            "COMMAND had more events or writes than are kept, so the last of them have no plans",
        ),
    ];
    Ok((plans, warnings.into_iter().filter(|(holds, _)| *holds).map(|(_, text)| text.into()).collect()))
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
