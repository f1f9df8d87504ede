//! One run of `shardgate explore`: the workload in a sandbox, without faults or under one plan. The state is compared
//! after every step, and the run ends at the first step that shows a finding.

use std::time::Duration;

use anyhow::{Context, anyhow};
use transport::sync::lock;

use super::{
    Halt, Journal, Run, Supervisor, Unfit, Worker,
    plan_player::{Control, Player, Task},
    reference, start_gates, tick,
    usual::UsualWork,
};
use crate::{
    Outcome, RunContext,
    layers::{
        intercept::{Interceptor, Transcript},
        record::Log,
    },
    oracle::{Reference, Trace},
    stage::{Spares, Stage},
};

/// The results of the two runs without faults. Their traces have the state after each step, from step 0 on.
pub(crate) struct Learnt {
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
    spares: &Spares<'a>,
    is_parallel: bool,
) -> Result<Learnt, Unfit> {
    let run = async |number| {
        let stage = spares.set_up(context, Some(number)).await?;
        let (trial, trace) = Box::pin(play(&stage, Purpose::Reference(number))).await?;
        spares.keep(stage);
        Ok((trial.outcome, trace, trial.transcript))
    };
    let [first, second] = reference::learn(context, is_parallel, run).await?;
    let usual = UsualWork::of([&first.2, &second.2]);
    Ok(Learnt { reference: [first.1, second.1], transcripts: [first.2, second.2], usual, outcome: first.0 })
}

/// Runs a task's plan, or with a `control` the same steps without its disturbance.
pub(crate) async fn try_plan(
    stage: &Stage<'_>,
    task: Task<'_>,
    control: Option<Control>,
) -> anyhow::Result<Trial> {
    let purpose = control.map_or(Purpose::Plan(task), |control| Purpose::Control(task, control));
    let (trial, _) = Box::pin(play(stage, purpose)).await?;
    trial.outcome.error.clone().map_or(Ok(trial), |error| Err(anyhow!(error)))
}

#[derive(Clone, Copy)]
enum Purpose<'a> {
    /// The run without faults that has this number.
    Reference(usize),
    Plan(Task<'a>),
    Control(Task<'a>, Control),
}

async fn play(stage: &Stage<'_>, purpose: Purpose<'_>) -> anyhow::Result<(Trial, Option<Trace>)> {
    let context = stage.context;
    let (name, number, task) = match purpose {
        Purpose::Reference(number) => (format!("reference {number}"), Some(number), None),
        Purpose::Plan(task) => (task.plan.name(), None, Some(task)),
        Purpose::Control(task, _) => (format!("without {}", task.plan.name()), None, Some(task)),
    };
    let workload = context.workload.as_deref().context("there is no workload")?;
    let journal = Journal::new(name.clone(), Log::new(Vec::new()), context.observer.clone());
    let interceptor =
        Interceptor::new(if let Purpose::Plan(task) = purpose { task.plan.breakpoint() } else { None });
    let _resume = interceptor.resumed.clone().drop_guard();
    let (gates, kubeconfigs) = start_gates(stage, &journal.log, Some(&interceptor)).await?;
    let command = Supervisor::new(stage, &journal, kubeconfigs);
    let run = Run { stage, gates: &gates, journal: &journal, command };
    let worker = Worker::new(&run, workload, task.map(|task| &task.learnt.reference)).await?;
    let player = Player::new(&run, workload, &worker, &interceptor);
    let mut group = None;
    let steps = async {
        match purpose {
            Purpose::Plan(task) => player.play(task).await.map(|ending| (ending, None)),
            Purpose::Control(task, control) => {
                player.play_undisturbed(task, control).await.map(|ending| (ending, None))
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
