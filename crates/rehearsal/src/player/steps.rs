//! Runs a scenario's steps.

use std::{sync::atomic::Ordering, time::Duration};

use anyhow::{Context, ensure};
use gate::{
    kubeconfig,
    migration::{
        barrier,
        state::{Action, Command, FinishOptions, StartOptions},
    },
};
use tokio::time::{Instant, sleep, timeout};
use wire::duration;

use super::{
    Halt, Run,
    faults::{ArmedFaults, never_fired},
    work::Worker,
};
use crate::{
    judge::{Finding, Kind, advice_for_check},
    layers::record::clipped,
    scenario::{Check, Expect, Fired, Migrate, Scenario, StatusChange, Step},
    timeline::BandKind,
};

const POLL: Duration = Duration::from_millis(20);
const CHECK_PAUSE: Duration = Duration::from_millis(500);
/// The time for a new fault to reach the open watches, before the next step can clear it or check on them.
const FAULT_PROPAGATION_DELAY: Duration = Duration::from_millis(100);
/// How long to wait after the last step, to record what the client does straight after its last fault, such as a retry.
const FINAL_RETRY_WAIT: Duration = Duration::from_secs(1);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);

/// The client does not make the requests that a scenario is for.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Inapplicable(String);

/// Runs a scenario's steps in order, and tracks which of them took effect.
pub(super) struct StepRunner<'a> {
    run: &'a Run<'a>,
    scenario: &'a Scenario,
    worker: Option<&'a Worker<'a>>,
    faults: ArmedFaults<'a>,
    /// The index of the step in progress. If the run is cut short, it stays at the unfinished step.
    current: usize,
    /// When each step began.
    began: Vec<Duration>,
    /// How many `migrate` and `setStatus` steps have taken effect.
    changes: usize,
}

impl<'a> StepRunner<'a> {
    pub(super) fn new(run: &'a Run<'a>, scenario: &'a Scenario, worker: Option<&'a Worker<'a>>) -> Self {
        Self {
            run,
            scenario,
            worker,
            faults: ArmedFaults::new(run),
            current: 0,
            began: Vec::new(),
            changes: 0,
        }
    }

    pub(super) fn arm_leading_faults(&mut self) -> anyhow::Result<()> {
        while let Some(Step::Fault { name, spec, .. }) = self.scenario.steps.get(self.current) {
            self.announce();
            self.faults.arm(self.current, name, spec)?;
            self.current += 1;
        }
        Ok(())
    }

    /// Plays the steps, ends the faults, and waits for the client to recover.
    pub(super) async fn play(&mut self) -> Result<(), Halt> {
        let run = self.run;
        let journal = self.run.journal;
        while let Some(step) = self.scenario.steps.get(self.current) {
            if !matches!(step, Step::Migrate(_)) {
                self.begin_work_if_due();
            }
            // Before such a step, let the workload finish: it must run under the faults, in the reference runs' order.
            if step.changes_objects() || matches!(step, Step::Clear(_) | Step::Check(_)) {
                self.until_work_has_paused().await;
            }
            let description = self.announce();
            let label = description.split([' ', ':']).next().unwrap_or_default().into();
            let band = journal.begin(BandKind::Step, label, description.clone());
            self.perform(step)
                .await
                .map_err(|halt| halt.at(format!("step {} ({description})", self.current + 1)))?;
            journal.end(band, "");
            self.current += 1;
            if step.changes_faults()
                && self.scenario.steps.get(self.current).is_some_and(|next| !next.changes_faults())
            {
                run.command.begin_phase();
            }
        }
        self.begin_work_if_due();
        self.until_work_has_paused().await;
        self.faults.clear(&[]);
        journal.say("the faults have ended; waiting for the client to recover");
        let band = journal.begin(BandKind::Step, "recover".into(), "the client has to recover".into());
        self.wait(FINAL_RETRY_WAIT, || false).await;
        let deadline = Instant::now() + self.scenario.recover_within;
        self.recover(self.scenario.recover_within).await?;
        // A workload's later steps can make a refused write needless, so with one, the state comparison decides.
        if self.worker.is_none() {
            run.until_work_is_done(deadline).await;
        }
        journal.end(band, "");
        Ok(())
    }

    /// For a reference run: plays only the steps that change objects, each in a settled cluster.
    pub(super) async fn play_without_faults(&mut self, worker: &Worker<'_>) -> Result<(), Halt> {
        for (index, step) in self.scenario.steps.iter().enumerate() {
            if self.scenario.work_begins_at() == Some(index) {
                worker.play_steps(usize::MAX).await?;
            }
            if step.changes_objects() {
                worker.settle().await?;
            }
            if step.changes_objects() || matches!(step, Step::Work(_)) {
                self.perform(step)
                    .await
                    .map_err(|halt| halt.at(format!("step {} ({})", index + 1, step.describe())))?;
                worker.note_step();
            }
        }
        Ok(())
    }

    fn begin_work_if_due(&self) {
        self.worker
            .filter(|_| self.scenario.work_begins_at() == Some(self.current))
            .inspect(|worker| worker.begin());
    }

    async fn until_work_has_paused(&self) {
        while self.worker.is_some_and(Worker::is_busy) {
            sleep(POLL).await;
        }
    }

    fn announce(&mut self) -> String {
        let steps = &self.scenario.steps;
        let description = self.scenario.steps[self.current].describe();
        let line = format!("{}/{} {description}", self.current + 1, steps.len());
        self.run.journal.say(&line);
        self.run.journal.doing(line);
        self.began.push(self.run.journal.log.now());
        description
    }

    async fn perform(&mut self, step: &Step) -> Result<(), Halt> {
        match step {
            Step::Expect(expect) => self.expect(expect).await?,
            Step::Require(expect) => self.require(expect).await?,
            Step::Fault { name, spec, .. } => {
                self.faults.arm(self.current, name, spec)?;
                sleep(FAULT_PROPAGATION_DELAY).await;
            }
            Step::Fired(fired) => self.until_fired(fired).await?,
            Step::Clear(names) => self.faults.clear(names),
            Step::Sleep(time) => _ = self.wait(*time, || false).await,
            Step::Migrate(_) | Step::SetStatus(_) if self.is_over() && !self.run.stage.context.is_once => {
                self.begin_work_if_due();
                self.run
                    .journal
                    .warn(format!("step {} was left out, because COMMAND had ended", self.current + 1));
            }
            Step::Migrate(migrate) => self.migrate(migrate).await?,
            Step::Recover(limit) => self.recover(*limit).await?,
            Step::SetStatus(change) => self.set_status(change).await?,
            Step::Run(command) => self.run_once(command).await?,
            Step::Check(check) => self.check(check).await?,
            Step::Work(work) => {
                let worker = self.worker.context("there is no workload")?;
                worker.play_steps(work.steps.map_or(usize::MAX, usize::from)).await?;
            }
        }
        Ok(())
    }

    /// Whether COMMAND can send no more requests in this phase. With `--once`, each workload step restarts it.
    fn is_over(&self) -> bool {
        self.run.command.has_ended()
            && !(self.run.stage.context.is_once && self.worker.is_some_and(Worker::is_busy))
    }

    /// Whether `holds` came true within `limit`, and before COMMAND ended.
    async fn wait(&self, limit: Duration, holds: impl Fn() -> bool) -> bool {
        let deadline = Instant::now() + limit;
        while !holds() {
            if Instant::now() >= deadline || self.is_over() {
                return false;
            }
            sleep(POLL.min(deadline - Instant::now())).await;
        }
        true
    }

    async fn expect(&self, Expect { matcher, within }: &Expect) -> Result<(), Halt> {
        if self.wait(*within, || self.is_met()).await {
            return Ok(());
        }
        let when = if self.is_over() {
            "before COMMAND ended".into()
        } else {
            format!("within {}", duration::format(*within))
        };
        let resource = matcher.resources.iter().flatten().find(|resource| *resource != "*");
        let message = format!("step {}: no request with {matcher} came {when}", self.current + 1);
        self.report(self.run.journal.finding(
            Kind::ExpectationFailed,
            resource.map_or("", String::as_str),
            message,
        ))
    }

    async fn require(&self, Expect { matcher, within }: &Expect) -> anyhow::Result<()> {
        ensure!(
            self.wait(*within, || self.is_met()).await || self.is_over(),
            Inapplicable(format!(
                "the client made no request with {matcher} within {}, so the scenario does not apply to it; if it needs \
             longer, give --require-within",
                duration::format(*within)
            ))
        );
        Ok(())
    }

    async fn until_fired(&self, Fired { fault, within, quiet, is_optional }: &Fired) -> anyhow::Result<()> {
        let awaited = self.faults.select(fault.as_ref());
        let injected = || awaited.iter().map(|armed| armed.injected()).sum::<u64>();
        if !self.wait(*within, || injected() > 0).await {
            self.until_work_has_paused().await;
        }
        let is_excused = *is_optional || self.is_over();
        ensure!(
            injected() > 0 || is_excused,
            Inapplicable(never_fired(awaited.iter().map(|armed| (&armed.name, &armed.spec))))
        );
        let deadline = Instant::now() + *within;
        while let Some(quiet) = quiet.filter(|_| Instant::now() < deadline) {
            let before = injected();
            if !self.wait(quiet, || injected() > before).await {
                break;
            }
        }
        Ok(())
    }

    /// Whether the client has made the request that the current `expect` or `require` step waits for.
    fn is_met(&self) -> bool {
        let earlier = &self.scenario.steps[..self.current];
        let awaited =
            earlier.iter().filter(|step| matches!(step, Step::Expect(_) | Step::Require(_))).count();
        let since = self.current.checked_sub(1).map_or(Duration::ZERO, |previous| self.began[previous]);
        self.run.journal.log.has_seen(awaited, since)
    }

    fn report(&self, finding: Finding) -> Result<(), Halt> {
        let kind = finding.kind;
        self.run.journal.report([finding]);
        self.go_on_after(kind)
    }

    fn go_on_after(&self, kind: Kind) -> Result<(), Halt> {
        if self.scenario.allow.contains(&kind) { Ok(()) } else { Err(Halt::Incident) }
    }

    async fn migrate(&mut self, Migrate { window, hold, fence }: &Migrate) -> anyhow::Result<()> {
        let Run { stage, gates, journal, command } = self.run;
        let coordinator = &gates[0].coordinator;
        let cluster = kubeconfig::cluster_name(stage.clusters[0].workspace.as_ref());
        let change =
            |action| coordinator.execute(Command::by_admin(cluster.clone(), action), "the scenario".into());
        let band = journal.begin(BandKind::Migration, "migration".into(), "the cluster is closed".into());
        journal.log.is_migrating.store(true, Ordering::Relaxed);
        let started =
            change(Action::Start(StartOptions { hold: *hold, fence: *fence, ..StartOptions::default() }))
                .await?;
        self.changes += 1;
        barrier::drained(coordinator, &started, DRAIN_TIMEOUT).await?;
        command.begin_phase();
        self.begin_work_if_due();
        self.wait(*window, || false).await;
        change(Action::Finish(FinishOptions::default())).await?;
        journal.log.is_migrating.store(false, Ordering::Relaxed);
        journal.end(band, "");
        Ok(())
    }

    async fn recover(&self, limit: Duration) -> Result<(), Halt> {
        if self.run.recover(limit).await { Ok(()) } else { self.go_on_after(Kind::NeverRecovered) }
    }

    async fn set_status(&mut self, StatusChange { object, status }: &StatusChange) -> anyhow::Result<()> {
        // If the resource is given without its group, take the group from the client's requests.
        let given = &object.resource;
        let prefix = format!("{}.", object.resource);
        let asked = self.run.journal.log.with_exchanges(|exchanges| {
            let mut resources = exchanges.iter().map(|exchange| &exchange.target.resource);
            resources
                .find(|known| *known == given || (!given.contains('.') && known.starts_with(&prefix)))
                .cloned()
        });
        let unasked = || {
            Inapplicable(format!(
                "the client has not asked for {given}, so the scenario does not apply to it"
            ))
        };
        self.run.stage.clusters[0].set_status(&asked.ok_or_else(unasked)?, object, status).await?;
        self.changes += 1;
        self.run.command.begin_phase();
        Ok(())
    }

    async fn run_once(&self, command: &[String]) -> anyhow::Result<()> {
        let status = self.run.stage.run_to_end(command, 0).await?;
        ensure!(status.success(), "it ended with {status}");
        Ok(())
    }

    async fn check(&self, Check { run, within }: &Check) -> Result<(), Halt> {
        let mut last = "it did not end".to_owned();
        let passes = async {
            loop {
                match self.run.stage.run(run, 0).await? {
                    status if status.success() => return anyhow::Ok(()),
                    status => last = format!("it last ended with {status}"),
                }
                sleep(CHECK_PAUSE).await;
            }
        };
        let Ok(result) = timeout(*within, passes).await else {
            let step = self.current + 1;
            let program = clipped(&run[0]);
            let within = duration::format(*within);
            let message = format!("step {step}: {program} did not pass within {within}; {last}");
            let journal = self.run.journal;
            let has_ended = self.run.command.has_ended();
            let advice = journal.log.with_exchanges(|exchanges| advice_for_check(exchanges, has_ended));
            return self.report(Finding { advice, ..journal.finding(Kind::CheckFailed, "", message) });
        };
        Ok(result?)
    }

    /// Ends the faults, and warns of steps that were left undone and of optional faults that never fired.
    pub(super) fn finish(&mut self) {
        self.faults.clear(&[]);
        let journal = self.run.journal;
        let total = self.scenario.steps.len();
        if self.current < total {
            journal.warn(format!("the scenario ended at step {} of {total}", self.current + 1));
        }
        for (index, step) in self.scenario.steps.iter().enumerate().take(self.current) {
            if let Step::Fault { name, spec, is_optional: true } = step
                && !self.faults.has_fired(index)
            {
                journal.warn(format!(
                    "the optional fault {name} never fired (on {}), so that was not tested",
                    spec.describe().1
                ));
            }
        }
    }

    /// Why the run has tested nothing, or less than its scenario says.
    pub(super) fn untested(&self) -> Option<String> {
        let steps = self.scenario.steps.iter().enumerate();
        let did_nothing = self.changes == 0 && !steps.clone().any(|(index, _)| self.faults.has_fired(index));
        let missed = Vec::from_iter(steps.clone().filter_map(|(index, step)| match step {
            Step::Fault { name, spec, is_optional }
                if !self.faults.has_fired(index) && (did_nothing || !is_optional) =>
            {
                Some((name, &**spec))
            }
            _ => None,
        }));
        if !missed.is_empty() {
            return Some(never_fired(missed.into_iter()));
        }
        let planned = steps.filter(|(_, step)| matches!(step, Step::Migrate(_) | Step::SetStatus(_))).count();
        (did_nothing && planned > 0)
            .then(|| "COMMAND ended before anything was done to it, so nothing was tested".into())
    }
}
