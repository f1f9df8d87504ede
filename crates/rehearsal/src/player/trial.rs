//! One run of `shardgate explore`: the workload in a sandbox, without faults or under one plan. The state is compared
//! after every step, and the run ends at the first step that shows a finding.

use std::{cell::RefCell, sync::Arc, time::Duration};

use anyhow::{Context, anyhow};
use transport::sync::lock;

use super::{
    Halt, Journal, Probe, Run, Supervisor, Unfit, Worker,
    plan_player::{Control, Player, Task},
    reference, start_gates, tick,
    usual::UsualWork,
};
use crate::{
    Outcome, PlanKind, RunContext, Workload,
    layers::{
        intercept::{Interceptor, Transcript},
        record::Log,
    },
    oracle::Reference,
    stage::{Spares, Stage},
    workload::Declared,
};

/// The results of the two runs without faults. Their traces have the state after each step, from step 0 on.
pub(crate) struct Learnt {
    pub(crate) workload: Arc<Workload>,
    /// `Workload::declared`.
    pub(crate) declared: Vec<Declared>,
    pub(crate) reference: Reference,
    pub(crate) transcripts: [Transcript; 2],
    pub(super) usual: UsualWork,
    /// The first run's outcome, for the report.
    pub(crate) outcome: Outcome,
}

/// One run under a plan.
pub(crate) struct Trial {
    pub(crate) ending: Ending,
    pub(crate) outcome: Outcome,
    pub(crate) transcript: Transcript,
    /// When COMMAND was first disturbed, and in which step.
    pub(crate) moment: Duration,
    pub(crate) moment_step: usize,
    /// The longest wait for the reference's state.
    pub(crate) longest_wait: Duration,
    /// With `--report-log`, COMMAND's lines around the moment.
    pub(crate) output: Vec<(Duration, String)>,
}

pub(crate) enum Ending {
    /// The plan was carried out. The outcome has the findings, if there are any.
    Played,
    /// The state differed from the reference's before the plan acted. The findings say how.
    Diverged,
    /// COMMAND did not make the write that marks the plan's moment.
    NeverCame,
    /// The plan could not be carried out, for this reason.
    NotRun(String),
}

/// Plays the references, and leaves their stages in `spares`.
pub(crate) async fn learn_for_plans<'a>(
    context: &'a RunContext,
    workload: &Arc<Workload>,
    spares: &Spares<'a>,
    is_parallel: bool,
) -> Result<Learnt, Unfit> {
    // Each run has another sandbox, so that what is random in a sandbox differs between them.
    let used = RefCell::new(Vec::new());
    let run = async |number| {
        let stage = spares.take(context).await?;
        let purpose =
            Purpose { name: format!("reference {number}"), workload, task: None, is_disturbed: false };
        let (trial, trace) = Box::pin(play(&stage, purpose, async |player| player.trace().await)).await?;
        used.borrow_mut().push(stage);
        Ok((trial.outcome, trace, trial.transcript))
    };
    let learnt = async {
        let [first, second] = reference::learn(context, is_parallel, run).await?;
        let cluster = used.borrow()[0].clusters[0].clone();
        Ok(Learnt {
            workload: workload.clone(),
            declared: workload.declared(&cluster).await?,
            usual: UsualWork::of([&first.2, &second.2]),
            reference: [first.1, second.1],
            transcripts: [first.2, second.2],
            outcome: first.0,
        })
    };
    let learnt = learnt.await;
    used.into_inner().into_iter().for_each(|stage| spares.keep(stage));
    learnt
}

/// Runs a task's plan, or with a `control` the same steps without its disturbance.
pub(crate) async fn try_plan(
    stage: &Stage<'_>,
    task: Task<'_>,
    control: Option<Control>,
) -> anyhow::Result<Trial> {
    let name = format!("{}{}", control.map_or("", |_| "without "), task.plan.name());
    let purpose =
        Purpose { name, workload: &task.learnt.workload, task: Some(task), is_disturbed: control.is_none() };
    let steps = async |player: &Player<'_>| match control {
        Some(control) => player.play_undisturbed(task, control).await,
        None if task.plan.kind == PlanKind::Path => player.play_afresh(task).await,
        None => player.play(task).await,
    };
    let (mut trial, ending) = Box::pin(play(stage, purpose, steps)).await?;
    trial.ending = ending.unwrap_or(trial.ending);
    trial.outcome.error.clone().map_or(Ok(trial), |error| Err(anyhow!(error)))
}

/// Starts COMMAND without faults, and hands the run to `work` once the cluster has settled.
pub(crate) async fn probe(
    stage: &Stage<'_>,
    name: String,
    work: impl AsyncFnOnce(Probe<'_, '_>) -> anyhow::Result<()>,
) -> Result<(), Unfit> {
    let workload = stage.context.workload.as_deref().context("there is no workload")?;
    let steps = async |player: &Player<'_>| {
        player.worker.settle().await?;
        Ok(work(Probe(player)).await?)
    };
    let purpose = Purpose { name, workload, task: None, is_disturbed: false };
    let (trial, done) = Box::pin(play(stage, purpose, steps)).await?;
    reference::check(stage.context, trial.outcome, done, false).map(drop)
}

struct Purpose<'a> {
    name: String,
    workload: &'a Workload,
    /// `None` in a run that is compared with nothing.
    task: Option<Task<'a>>,
    /// Whether the task's plan acts.
    is_disturbed: bool,
}

/// Runs COMMAND beside `steps`. Their result is `None` if the run has ended before them.
async fn play<T>(
    stage: &Stage<'_>,
    Purpose { name, workload, task, is_disturbed }: Purpose<'_>,
    steps: impl AsyncFnOnce(&Player<'_>) -> Result<T, Halt>,
) -> anyhow::Result<(Trial, Option<T>)> {
    let context = stage.context;
    let journal = Journal::new(name.clone(), Log::new(Vec::new()), context.observer.clone());
    let interceptor = Interceptor::new(task.filter(|_| is_disturbed).and_then(|task| task.plan.breakpoint()));
    let _resume = interceptor.resumed.clone().drop_guard();
    let (gates, kubeconfigs) = start_gates(stage, &journal.log, Some(&interceptor)).await?;
    let command = Supervisor::new(stage, &journal, kubeconfigs);
    let run = Run { stage, gates: &gates, journal: &journal, command };
    let worker = Worker::new(&run, workload, task.map(|task| &task.learnt.reference)).await?;
    let player = Player::new(&run, workload, &worker, &interceptor);
    let mut group = None;
    let ending = tokio::select! {
        biased;
        halt = player.supervise(task, &mut group) => Err(halt),
        ending = steps(&player) => ending,
        never = tick(&journal, Some(&worker)) => match never {},
    };
    player.faults.borrow_mut().clear(&[]);
    let failure = run.judge_health(task.is_none().then_some(&worker), ending.as_ref().err());
    let mut outcome = Outcome { scenario: name, ..journal.close() };
    drop(group);
    let (ending, result) = match ending {
        Ok(result) => (Ending::Played, Some(result)),
        Err(Halt::Incident) => (player.ending_with_findings(), None),
        Err(Halt::Error(error)) => {
            outcome.error = Some(format!("{error:#}"));
            (Ending::Played, None)
        }
    };
    outcome.error = failure.or(outcome.error);
    stage.check().await?;
    let mirror = &worker.settling.mirror;
    let mut transcript = std::mem::take(&mut interceptor.state().transcript);
    transcript.changed_fields = mirror.take_changed_fields();
    let output =
        lock(&run.command.excerpt).shown(&mirror.secrets(), stage.pod.as_ref().map(|pod| &*pod.token));
    let (moment, moment_step) = player.moment.get();
    outcome.timeline.moment = player.has_begun().then_some(moment);
    let longest_wait = player.longest_wait.get();
    Ok((Trial { ending, outcome, transcript, moment, moment_step, longest_wait, output }, result))
}
