//! One run of `shardgate explore`: the workload in a new sandbox, without faults or under one plan. The state is compared
//! after every step, and the run ends at the first step that shows a finding.

use std::time::Duration;

use anyhow::{Context, anyhow};
use transport::sync::lock;

use super::{
    Halt, Journal, Run, Supervisor, Unfit, Worker,
    plan_player::{Player, Task},
    reference, start_gates, tick,
};
use crate::{
    Outcome, RunContext,
    layers::{
        intercept::{Interceptor, Transcript},
        record::Log,
    },
    oracle::{Reference, Trace},
    plan::Plan,
    stage::Stage,
};

/// The results of the two runs without faults. Their traces have the state after each step, from step 0 on.
pub(crate) struct Learnt {
    pub(crate) reference: Reference,
    pub(crate) transcripts: [Transcript; 2],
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

pub(crate) async fn learn_for_plans(context: &RunContext, is_parallel: bool) -> Result<Learnt, Unfit> {
    let run = async |number| {
        let (trial, trace) = Box::pin(play(context, Purpose::Reference(number))).await?;
        Ok((trial.outcome, trace, trial.transcript))
    };
    let [first, second] = reference::learn(context, is_parallel, run).await?;
    Ok(Learnt { reference: [first.1, second.1], transcripts: [first.2, second.2], outcome: first.0 })
}

/// Runs one plan. `patience` is how long the cluster may take to reach the reference's state.
pub(crate) async fn try_plan(
    context: &RunContext,
    plan: &Plan,
    learnt: &Learnt,
    patience: Duration,
) -> anyhow::Result<Trial> {
    let task = Task { plan, reference: &learnt.reference, patience };
    try_for(context, Purpose::Plan(task)).await
}

/// Repeats a plan's run, `disturbed`, without its disturbance.
pub(crate) async fn try_without_plan(
    context: &RunContext,
    plan: &Plan,
    learnt: &Learnt,
    patience: Duration,
    disturbed: &Trial,
) -> anyhow::Result<Trial> {
    try_for(context, Purpose::Control(Task { plan, reference: &learnt.reference, patience }, disturbed)).await
}

async fn try_for(context: &RunContext, purpose: Purpose<'_>) -> anyhow::Result<Trial> {
    let (trial, _) = Box::pin(play(context, purpose)).await?;
    trial.outcome.error.clone().map_or(Ok(trial), |error| Err(anyhow!(error)))
}

#[derive(Clone, Copy)]
enum Purpose<'a> {
    /// The run without faults that has this number.
    Reference(usize),
    Plan(Task<'a>),
    /// This run of the task again, undisturbed.
    Control(Task<'a>, &'a Trial),
}

async fn play(context: &RunContext, purpose: Purpose<'_>) -> anyhow::Result<(Trial, Option<Trace>)> {
    let (name, number, task) = match purpose {
        Purpose::Reference(number) => (format!("reference {number}"), Some(number), None),
        Purpose::Plan(task) => (task.plan.name(), None, Some(task)),
        Purpose::Control(task, _) => (format!("without {}", task.plan.name()), None, Some(task)),
    };
    let workload = context.workload.as_deref().context("there is no workload")?;
    let stage = Stage::set_up(context, number).await?;
    let journal = Journal::new(name.clone(), Log::new(Vec::new()), context.observer.clone());
    let interceptor =
        Interceptor::new(if let Purpose::Plan(task) = purpose { task.plan.breakpoint() } else { None });
    let _resume = interceptor.resumed.clone().drop_guard();
    let (gates, kubeconfigs) = start_gates(&stage, &journal.log, Some(&interceptor)).await?;
    let command = Supervisor::new(&stage, &journal, kubeconfigs);
    let run = Run { stage: &stage, gates: &gates, journal: &journal, command };
    let worker = Worker::new(&run, workload, task.map(|task| task.reference)).await?;
    let player = Player::new(&run, workload, &worker, &interceptor);
    let mut group = None;
    let steps = async {
        match purpose {
            Purpose::Plan(task) => player.play(task).await.map(|ending| (ending, None)),
            Purpose::Control(task, disturbed) => {
                player.play_undisturbed(task, disturbed).await.map(|ending| (ending, None))
            }
            Purpose::Reference(_) => player.trace().await.map(|trace| (Ending::Played, Some(trace))),
        }
    };
    let ending = tokio::select! {
        biased;
        halt = player.supervise(task, &mut group) => Err(halt),
        ending = steps => ending,
        never = tick(&journal, Some(&worker)) => match never {},
    };
    player.faults.borrow_mut().clear(&[]);
    let failure = run.judge_health(number.map(|_| &worker), ending.as_ref().err());
    let mut outcome = Outcome { scenario: name, ..journal.close() };
    drop(group);
    let (ending, trace) = match ending {
        Ok(both) => both,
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
    Ok((Trial { ending, outcome, transcript, moment, moment_step, longest_wait, output }, trace))
}
