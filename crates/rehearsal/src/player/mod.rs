//! Plays a scenario. Each gets a stage, new gates and a new COMMAND process, and then runs its steps, the wait for
//! recovery and the rest of the workload. `trial` plays a plan of `shardgate explore` with the same parts.

mod afresh;
mod command;
mod comparing;
mod conflicts;
mod excerpt;
mod faults;
mod health;
mod journal;
mod lives;
mod locks;
mod logged_errors;
mod plan_player;
mod probe;
mod recovery;
mod reference;
mod series;
mod settling;
mod steps;
mod trial;
mod usual;
mod work;

use std::{convert::Infallible, net::Ipv4Addr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, anyhow};
use command::Supervisor;
use gate::{Gate, kubeconfig};
use journal::Journal;
pub(super) use plan_player::{Control, Task};
pub(super) use probe::{Effect, Probe};
pub(super) use reference::Unfit;
pub use series::play_all;
use steps::{Inapplicable, StepRunner};
use tokio::time::sleep;
use transport::files;
pub(super) use trial::{Ending, Learnt, Trial, learn_for_plans, probe, try_plan};
use work::Worker;

use crate::{
    Outcome, RunContext, Verdict,
    judge::Kind,
    layers::{self, intercept::Interceptor, record::Log},
    oracle::{Reference, Trace},
    scenario::Scenario,
    stage::Stage,
};

const TICK: Duration = Duration::from_millis(200);

/// The parts of one run, which its futures share.
struct Run<'a> {
    stage: &'a Stage<'a>,
    /// One for each of the stage's clusters.
    gates: &'a [Gate],
    journal: &'a Journal,
    command: Supervisor<'a>,
}

/// Why a scenario ends early.
enum Halt {
    /// A finding after which the remaining steps would mean nothing.
    Incident,
    Error(anyhow::Error),
}

impl From<anyhow::Error> for Halt {
    fn from(error: anyhow::Error) -> Self {
        Self::Error(error)
    }
}

impl Halt {
    fn at(self, step: String) -> Self {
        match self {
            Self::Error(error) => Self::Error(error.context(step)),
            Self::Incident => Self::Incident,
        }
    }
}

#[derive(Clone, Copy)]
enum Purpose<'a> {
    /// A run without faults, numbered from 1, that records the states which the workload leads to.
    Reference(usize),
    /// A run with faults. It has a reference to compare with if there is a workload.
    Test(Option<&'a Reference>),
}

async fn play(
    context: &RunContext,
    scenario: &Scenario,
    purpose: Purpose<'_>,
) -> anyhow::Result<(Outcome, Option<Trace>)> {
    let interrupted = &context.interrupted;
    context.observer.status("preparing the cluster".into());
    let (name, number, reference) = match purpose {
        Purpose::Reference(number) => (format!("reference {number}"), Some(number), None),
        Purpose::Test(reference) => (scenario.name.clone(), None, reference),
    };
    let stage =
        interrupted.run_until_cancelled(Stage::set_up(context, number)).await.context("interrupted")??;
    let journal = Journal::new(name, Log::new(scenario.awaited()), context.observer.clone());
    let (gates, kubeconfigs) = start_gates(&stage, &journal.log, None).await?;
    let run = Run {
        stage: &stage,
        gates: &gates,
        journal: &journal,
        command: Supervisor::new(&stage, &journal, kubeconfigs),
    };
    let worker = match &context.workload {
        Some(workload) => Some(
            interrupted
                .run_until_cancelled(Worker::new(&run, workload, reference))
                .await
                .context("interrupted")??,
        ),
        None => None,
    };
    let worker = worker.as_ref();
    let mut group = None;
    let mut runner = StepRunner::new(&run, scenario, worker);
    if matches!(purpose, Purpose::Test(_)) {
        runner.arm_leading_faults()?;
    }
    let steps = async {
        match (worker, reference) {
            (None, _) => runner.play().await.map(|()| None),
            (Some(worker), None) => {
                runner.play_without_faults(worker).await?;
                worker.trace().await.map(Some)
            }
            (Some(worker), Some(reference)) => {
                tokio::select! {
                    played = runner.play() => played?,
                    Err(halt) = worker.play_when_begun() => return Err(halt),
                }
                worker.judge(reference, scenario.recover_within).await.map(|()| None)
            }
        }
    };
    let ending = tokio::select! {
        biased;
        () = interrupted.cancelled() => Err(Halt::Error(anyhow!("interrupted"))),
        halt = run.command.run(scenario.restart, &mut group) => Err(halt),
        ending = steps => ending,
        never = run.send_events_for_conflicts() => match never {},
        never = tick(&journal, worker) => match never {},
    };
    // Close the recording before COMMAND is stopped, so that its shutdown cannot cause a finding.
    runner.finish();
    let failure = run.judge_health(worker.filter(|_| number.is_some()), ending.as_ref().err());
    let mut outcome = Outcome {
        scenario: scenario.name.clone(),
        description: scenario.description.clone(),
        allow: scenario.allow.clone(),
        ..journal.close()
    };
    command::stop(&mut group).await;
    let (trace, error) = match ending {
        Ok(trace) => (trace, None),
        Err(Halt::Incident) => (None, None),
        Err(Halt::Error(error)) => {
            outcome.is_inapplicable = error.is::<Inapplicable>();
            (None, Some(format!("{error:#}")))
        }
    };
    let breakdown = stage.check_sandbox().await.err().map(|breakdown| format!("{breakdown:#}"));
    outcome.is_inapplicable &= breakdown.is_none();
    outcome.error = breakdown.or(failure).or(error);
    if matches!(purpose, Purpose::Test(_)) {
        conclude(&mut outcome, &stage, runner.untested()).await;
    }
    Ok((outcome, trace))
}

/// Drops the findings that the cluster's state disproves, and sets `error` if the verdict would mislead.
async fn conclude(outcome: &mut Outcome, stage: &Stage<'_>, untested: Option<String>) {
    if stage.context.workload.is_some() {
        // A controller may create identical objects on purpose, so only an extra object proves a `duplicate-create`.
        let differences =
            Vec::from_iter(outcome.findings.iter().flat_map(|finding| finding.differences.clone()));
        let has_surplus = |resource: &str| {
            differences.iter().any(|each| each.is_extra_object() && each.object.resource == resource)
        };
        outcome
            .findings
            .retain(|finding| finding.kind != Kind::DuplicateCreate || has_surplus(&finding.resource));
    }
    let is_absent = outcome.requests == 0;
    let absence =
        "COMMAND made no request through the gate; does it read KUBECONFIG? If not, pass it {kubeconfig}";
    let has_exited = outcome.findings.iter().any(|finding| finding.kind == Kind::ClientExited);
    outcome.error = match outcome.verdict() {
        Verdict::CouldNotRun => outcome.error.take(),
        Verdict::Failed if is_absent && has_exited => untested,
        // If the cluster has become unreachable, report that instead of blaming the client.
        Verdict::Failed => stage.check().await.err().map(|error| format!("{error:#}")),
        Verdict::Passed => untested.inspect(|_| outcome.is_inapplicable = true),
    };
    if outcome.error.is_some() {
        outcome.warnings.clear();
    }
    outcome.warnings.extend(is_absent.then(|| absence.into()));
}

/// Starts a gate for each cluster. Also returns the kubeconfigs that point to the gates.
async fn start_gates(
    stage: &Stage<'_>,
    log: &Arc<Log>,
    interceptor: Option<&Arc<Interceptor>>,
) -> anyhow::Result<(Vec<Gate>, Vec<PathBuf>)> {
    let any_port = (Ipv4Addr::LOCALHOST, 0).into();
    let starts = stage.clusters.iter().enumerate().map(async |(index, cluster)| {
        let state_dir = stage.dir.path().join(format!("gate-{}", cluster.name).trim_end_matches('-'));
        let pod = stage.pod.as_ref().filter(|_| index == 0);
        if let Some(pod) = pod {
            // The gate then asks COMMAND for the service account's own token, which some operators read.
            files::create_private_dir(&state_dir)?;
            files::replace(&state_dir.join(kubeconfig::TOKEN_FILE), pod.token.as_bytes())?;
        }
        let cluster = pod.map_or(&**cluster, |pod| &pod.identity);
        let options = kubeconfig::Options {
            source: cluster.source.clone(),
            credential: Some(cluster.credential.clone()),
            workspace: cluster.workspace.clone(),
            listen: any_port,
            admin: any_port,
            state_dir,
            workers: Default::default(),
        };
        kubeconfig::start(options, move |gate_url| layers::for_gate(gate_url, cluster, log, interceptor))
            .await
    });
    Ok(futures_util::future::try_join_all(starts).await?.into_iter().unzip())
}

async fn tick(journal: &Journal, worker: Option<&Worker<'_>>) -> Infallible {
    loop {
        sleep(TICK).await;
        // Observe first, because `journal.tick` drops old requests.
        worker.inspect(|worker| worker.settling.observe());
        journal.tick();
    }
}
