//! Runs COMMAND, and restarts it after a failure if the scenario says so, or for each phase with `--once`.

use std::{
    cell::Cell,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::OptionFuture;
use tokio::{sync::watch, time::sleep};
use transport::sync::lock;

use super::{Halt, Journal, excerpt::Excerpt, logged_errors::LoggedErrors};
use crate::{
    judge::Kind,
    layers::record::Exchange,
    operator::{Launch, OperatorPod},
    process::{Output, ProcessGroup},
    scenario::Restart,
    stage::Stage,
    timeline::BandKind,
};

/// The first delay before COMMAND is restarted. It is far shorter than a kubelet's, to keep runs short.
pub(super) const FIRST_RESTART_DELAY: Duration = Duration::from_secs(1);
const MAX_RESTART_DELAY: Duration = Duration::from_secs(10);

pub(super) struct Supervisor<'a> {
    stage: &'a Stage<'a>,
    journal: &'a Journal,
    /// For each cluster, the kubeconfig that points to its gate.
    kubeconfigs: Vec<PathBuf>,
    phase: watch::Sender<u64>,
    /// The phase in which COMMAND last started, if it has exited and is not due for a restart.
    ended: Cell<Option<u64>>,
    /// The timeline band of the current COMMAND process.
    band: Cell<usize>,
    /// The ID of the process that was started last.
    pub(super) pid: Cell<Option<u32>>,
    pub(super) excerpt: Arc<Mutex<Excerpt>>,
    pub(super) errors: Arc<Mutex<LoggedErrors>>,
}

impl<'a> Supervisor<'a> {
    pub(super) fn new(stage: &'a Stage<'a>, journal: &'a Journal, kubeconfigs: Vec<PathBuf>) -> Self {
        Self {
            stage,
            journal,
            kubeconfigs,
            phase: watch::Sender::new(0),
            ended: None.into(),
            band: usize::MAX.into(),
            pid: None.into(),
            excerpt: Arc::default(),
            errors: Arc::default(),
        }
    }

    /// With `--once`, makes COMMAND start again as soon as it is not running.
    pub(super) fn begin_phase(&self) {
        if self.stage.context.is_once {
            self.phase.send_modify(|phase| *phase += 1);
        }
    }

    /// Whether COMMAND has ended, and will not start again in this phase.
    pub(super) fn has_ended(&self) -> bool {
        self.ended.get() == Some(*self.phase.borrow())
    }

    /// Runs and restarts COMMAND. Returns only if the scenario must end, and the caller must then stop `group`.
    pub(super) async fn run(&self, restart: Restart, group: &mut Option<ProcessGroup>) -> Halt {
        let mut delay = FIRST_RESTART_DELAY;
        loop {
            let phase = *self.phase.borrow();
            let status = match self.live(group).await {
                Ok(status) => status,
                Err(error) => return Halt::Error(error),
            };
            let journal = self.journal;
            let now = self.journal.log.now();
            if restart == Restart::Always || (restart == Restart::OnFailure && !status.success()) {
                let since = journal.lives().running_since.unwrap_or(now);
                let was_provoked =
                    journal.requests_since(since, |life| life.iter().any(Exchange::is_disturbed));
                journal.lives().crashed(now, was_provoked);
                stop(group).await;
                sleep(delay).await;
                delay = MAX_RESTART_DELAY.min(delay * 2);
                continue;
            }
            if !status.success() {
                journal.report([journal.finding(
                    Kind::ClientExited,
                    "",
                    format!("COMMAND ended with {status}"),
                )]);
                if !self.stage.context.is_once {
                    return Halt::Incident;
                }
            }
            journal.lives().ended(now);
            self.ended.set(Some(phase));
            let _ = self.phase.subscribe().wait_for(|current| *current > phase).await;
            stop(group).await;
        }
    }

    /// Sends SIGKILL to COMMAND. Drop the future of `run` first, and call `run` again to restart it.
    pub(super) fn kill(&self, group: &mut Option<ProcessGroup>) {
        *group = None;
        self.journal.end(self.band.get(), ", and is killed");
        self.journal.say("COMMAND is killed");
        self.journal.lives().ended(self.journal.log.now());
        self.ended.set(None);
    }

    async fn live(&self, group: &mut Option<ProcessGroup>) -> anyhow::Result<std::process::ExitStatus> {
        let context = self.stage.context;
        let journal = self.journal;
        let command = self.stage.with_kubeconfigs(&context.command, &self.kubeconfigs);
        let pod = self.stage.pod.as_ref();
        let Launch { command, variables } = match pod {
            Some(pod) => pod.launch(&command, &self.kubeconfigs[0], &self.stage.dir).await?,
            None => Launch { command, variables: Default::default() },
        };
        journal.lives().running_since = Some(journal.log.now());
        let mut environment = Vec::from_iter(variables.into_iter().map(|(name, value)| (name, value.into())));
        environment.push(("KUBECONFIG".into(), self.kubeconfigs[0].clone().into()));
        let started = group.insert(ProcessGroup::start(&command, &environment, &self.output())?);
        self.pid.set(started.pid());
        self.band.set(journal.begin(BandKind::Process, "COMMAND".into(), "COMMAND runs".into()));
        let status = tokio::select! {
            status = started.exit() => status?,
            Some(never) = OptionFuture::from(pod.map(OperatorPod::tend)) => match never {},
        };
        journal.end_with_exit(self.band.get(), status);
        journal.say(&format!("COMMAND ended with {status}"));
        Ok(status)
    }

    fn output(&self) -> Output {
        let context = self.stage.context;
        let pass_on = context.output();
        let excerpt = context.keeps_output.then(|| self.excerpt.clone());
        let errors = self.errors.clone();
        let log = self.journal.log.clone();
        Arc::new(move |line| {
            excerpt.iter().for_each(|excerpt| lock(excerpt).push(log.now(), line));
            lock(&errors).push(log.now(), line);
            pass_on(line);
        })
    }
}

pub(super) async fn stop(group: &mut Option<ProcessGroup>) {
    if let Some(group) = group.take() {
        group.stop().await;
    }
}
