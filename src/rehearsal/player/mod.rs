//! Plays one scenario: a fresh gate, a fresh COMMAND, the steps, the wait for recovery, and the verdict.

mod journal;
mod steps;

use std::{convert::Infallible, ffi::OsString, net::Ipv4Addr, path::Path, sync::Arc, time::Duration};

use anyhow::anyhow;
use journal::Journal;
use steps::{Halt, StepRunner};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{
    Cluster, Outcome, RunObserver, Verdict,
    judge::Kind,
    process::ProcessGroup,
    scenario::{Restart, Scenario},
    timeline::BandKind,
};
use crate::{gate::kubeconfig, layers::record::Log};

const TICK: Duration = Duration::from_millis(200);
/// The first delay before COMMAND is restarted. It is far shorter than a kubelet's, to keep runs short.
const FIRST_RESTART_DELAY: Duration = Duration::from_secs(1);
const MAX_RESTART_DELAY: Duration = Duration::from_secs(10);

/// What all the scenarios of one run share.
pub(crate) struct RunContext {
    pub(crate) cluster: Cluster,
    pub(crate) command: Vec<OsString>,
    pub(crate) observer: Arc<dyn RunObserver>,
    pub(crate) interrupted: CancellationToken,
}

pub(crate) async fn play(context: &RunContext, scenario: &Scenario) -> Outcome {
    try_play(context, scenario).await.unwrap_or_else(|error| Outcome::unplayed(scenario.name.clone(), &error))
}

async fn try_play(context: &RunContext, scenario: &Scenario) -> anyhow::Result<Outcome> {
    let dir = tempfile::Builder::new().prefix("shardgate-test-").tempdir()?;
    let (log, any_port) = (Log::new(scenario.awaited()), (Ipv4Addr::LOCALHOST, 0).into());
    let (gate, through_gate) = kubeconfig::start(kubeconfig::Options {
        source: context.cluster.source.clone(),
        credential: Some(context.cluster.credential.clone()),
        listen: any_port,
        admin: any_port,
        state_dir: dir.path().join("gate"),
        log: Some(log.clone()),
    })
    .await?;
    let journal = Journal::new(log, context.observer.clone());
    let mut runner =
        StepRunner::new(context, scenario, &gate, &journal, context.cluster.direct_kubeconfig(dir.path())?)?;
    runner.arm_leading_faults().await?;

    let mut group = None;
    let ending = tokio::select! {
        biased;
        () = context.interrupted.cancelled() => Err(Halt::Error(anyhow!("interrupted"))),
        halt = supervise(context, scenario.restart, &through_gate, &journal, &mut group) => Err(halt),
        ending = runner.play() => ending,
        never = tick_journal(&journal) => match never {},
    };
    if matches!(ending, Err(Halt::Done)) {
        runner.settle_remaining_steps();
    }
    // Close the recording before COMMAND is stopped, so that its shutdown cannot cause a finding.
    let undone = runner.finish();
    let mut outcome = Outcome {
        scenario: scenario.name.clone(),
        description: scenario.description.clone(),
        allow: scenario.allow.clone(),
        ..journal.close()
    };
    if let Some(group) = group {
        group.stop().await;
    }
    let is_absent = outcome.requests == 0;
    let has_exited = outcome.findings.iter().any(|finding| finding.kind == Kind::ClientExited);
    outcome.error = match (ending, outcome.verdict()) {
        (Err(Halt::Error(error)), _) => Some(format!("{error:#}")),
        (_, Verdict::Failed) if is_absent && has_exited => runner.untested(),
        // If the cluster has become unreachable, report that instead of blaming the client.
        (_, Verdict::Failed) => context.cluster.check().await.err().map(|error| format!("{error:#}")),
        _ => runner.untested().or(undone.clone().filter(|_| is_absent)),
    };
    let absence =
        is_absent.then(|| "COMMAND made no request through the gate; does it read KUBECONFIG?".into());
    outcome.warnings = undone.filter(|_| outcome.error.is_none()).into_iter().chain(absence).collect();
    Ok(outcome)
}

/// Runs COMMAND, and restarts it after a failure if the scenario says so. The caller must stop `group`.
async fn supervise(
    context: &RunContext,
    restart: Restart,
    kubeconfig: &Path,
    journal: &Journal,
    group: &mut Option<ProcessGroup>,
) -> Halt {
    let environment = environment(kubeconfig);
    let mut delay = FIRST_RESTART_DELAY;
    loop {
        let started = match ProcessGroup::start(&context.command, &environment, &context.observer) {
            Ok(started) => group.insert(started),
            Err(error) => return Halt::Error(error),
        };
        let life = journal.begin(BandKind::Process, "COMMAND".into(), "COMMAND runs".into());
        let status = match started.exit().await {
            Ok(status) => status,
            Err(error) => return Halt::Error(error),
        };
        journal.end(life, &format!(", and ends with {status}"));
        journal.say(&format!("COMMAND ended with {status}"));
        if status.success() {
            return Halt::Done;
        }
        journal.crashed();
        if restart == Restart::Never {
            journal.record_incident(
                Kind::ClientExited,
                String::new(),
                format!("COMMAND ended with {status}"),
            );
            return Halt::Incident;
        }
        if let Some(group) = group.take() {
            group.stop().await;
        }
        sleep(delay).await;
        delay = MAX_RESTART_DELAY.min(delay * 2);
    }
}

fn environment(kubeconfig: &Path) -> Vec<(&'static str, OsString)> {
    // Exempt the gate's address from any HTTP proxy: unlike Go, Python uses the proxy for loopback too.
    let unproxied = ["NO_PROXY", "no_proxy"].map(|name| {
        let others = [name, "NO_PROXY", "no_proxy"].into_iter().find_map(|name| std::env::var(name).ok());
        let list = match others.as_deref() {
            None | Some("") => "127.0.0.1".into(),
            Some("*") => "*".into(),
            Some(others) => format!("{others},127.0.0.1"),
        };
        (name, list.into())
    });
    [("KUBECONFIG", kubeconfig.into())].into_iter().chain(unproxied).collect()
}

async fn tick_journal(journal: &Journal) -> Infallible {
    loop {
        sleep(TICK).await;
        journal.tick();
    }
}
