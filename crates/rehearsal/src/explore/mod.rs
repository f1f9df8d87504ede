//! `shardgate explore`: derives plans, runs as many as the budget allows, and confirms what they find.

mod examiner;
mod explorer;
mod queue;
mod results;
mod saving;
mod story;
mod symptoms;

use std::{
    cell::RefCell,
    collections::{BTreeSet, HashMap},
    num::NonZeroUsize,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail};
use examiner::Examiner;
use explorer::Explorer;
use futures_util::future::LocalBoxFuture;
pub use results::Exploration;
pub(crate) use results::{Cause, PlanResult, Tried};
pub(crate) use saving::Replay;
pub(crate) use story::{Story, Unusual};
use symptoms::{Symptom, Symptoms};
use tokio::{sync::Semaphore, time::Instant};

use crate::{
    Plan, PlanKind, RunContext, RunObserver, Samples, Workload, jobs, layers::record::Exchange,
    player::Unfit, stage::Spares,
};

/// An exploration ends once it has this many causes, confirmed or not.
const MAX_CAUSES: usize = 50;

pub struct Options {
    pub samples: Option<Samples>,
    /// `--write-workloads`.
    pub workloads_dir: Option<PathBuf>,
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
    /// The value of `--workload`, which `words` lacks.
    pub workload_file: Option<PathBuf>,
}

impl Options {
    /// `--write-workloads` with `--budget 0s`.
    fn only_saves(&self) -> bool {
        self.workloads_dir.is_some() && self.budget.is_zero()
    }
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
        for cause in &mut found.causes {
            let noise = noise.get(&cause.learnt.workload.name);
            cause.is_confirmed &= noise.is_none_or(|noise| !cause.symptoms.are_all_in(noise));
        }
        if found.causes.len() >= MAX_CAUSES {
            found.warn(&[format!("no plan was started after the first {MAX_CAUSES} causes")]);
        }
        if !found.has_all_plans && found.made_workloads > 0 && !options.only_saves() {
            let explored = found.references.iter().filter(|learnt| learnt.workload.name.is_some()).count();
            found.warn(&[format!(
                "the exploration ended before all changes to the samples had plans; {explored} of the {} workloads so far \
                 have some",
                found.made_workloads
            )]);
        }
        if let Some(folder) = options.workloads_dir.as_ref().filter(|_| found.made_workloads > 0) {
            context.observer.say(&format!("{} workloads are in {}", found.made_workloads, folder.display()));
        }
        if found.has_all_plans && found.plans.is_empty() && !found.references.is_empty() {
            found.warn(&["no plan of these kinds, in this part, could make a difference to COMMAND".into()]);
        }
        let error = ending.context("interrupted").and_then(|ending| ending).err();
        let error = error.map(|error| format!("{error:#}")).or_else(|| untested(&found, options));
        Exploration { error, duration: began.elapsed(), ..found }
    })
}

/// The error for an exploration that found nothing, but ran no plan or skipped one from `--replay`.
fn untested(found: &Exploration, options: &Options) -> Option<String> {
    let short_budget = "the budget ended before the first plan; give a longer --budget";
    if found.failed_reference.is_some() || (options.only_saves() && found.made_workloads > 0) {
        return None;
    }
    if found.references.is_empty() {
        return Some(if found.has_all_plans { "no sample gave a workload" } else { short_budget }.into());
    }
    if found.plans.is_empty() && !found.has_all_plans {
        return Some(short_budget.into());
    }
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
        _ => short_budget.into(),
    })
}

#[derive(Default)]
struct State {
    found: Exploration,
    /// By the workload's name, the symptoms that runs showed before their plan acted. A cause that has only such symptoms
    /// is unsteady.
    noise: HashMap<Option<String>, BTreeSet<Symptom>>,
    /// The plans that are being repeated, with what their first runs showed.
    unconfirmed: Vec<(Plan, Symptoms)>,
}

impl State {
    fn add_noise(&mut self, workload: &Workload, symptoms: &Symptoms) {
        self.noise.entry(workload.name.clone()).or_default().extend(symptoms.all());
    }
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
    let is_replay = !options.replay.is_empty();
    let attempt = async |jobs: usize| {
        let found = Exploration {
            words: options.words.clone(),
            workload_file: options.workload_file.clone(),
            ..Exploration::default()
        };
        state.replace(State { found, ..State::default() });
        let examiner = Examiner {
            context: if is_replay { context } else { &hushed },
            spares: &spares,
            observer: &*context.observer,
            options,
            state,
            is_parallel: jobs > 1,
            deadline: (!is_replay).then(|| began + options.budget),
            // Each confirmation has two sandboxes.
            confirmations: Semaphore::new(jobs.div_ceil(2)),
        };
        Explorer::new(&examiner, context, jobs, began, on_finding).run().await
    };
    let jobs = jobs::count(context, options.jobs, false);
    let mut ending = attempt(jobs).await;
    if matches!(ending, Err(Unfit::Exited(_)))
        && jobs > 1
        && options.jobs.is_none()
        && context.operator.is_none()
    {
        context.observer.say(
            "COMMAND ended beside a copy of itself, as if it needed a fixed port; going on with one job",
        );
        ending = attempt(1).await;
    }
    match ending {
        Ok(()) => {}
        Err(Unfit::Exited(error) | Unfit::Error(error)) => bail!(error),
        Err(Unfit::Forbidden(outcome)) => state.borrow_mut().found.failed_reference = Some(*outcome),
    }
    Ok(())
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
