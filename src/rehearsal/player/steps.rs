//! Carries out a scenario's steps.

use std::{
    ffi::OsString,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use anyhow::{Context, anyhow, ensure};
use tokio::time::{Instant, sleep, timeout};

use super::{Journal, RunContext};
use crate::{
    gate::Gate,
    kubernetes::{ClusterName, FaultName},
    layers::{
        fault::{Fault, Faults, Spec},
        record::printable,
    },
    migration::state::{Action, Command, Plan, Precondition},
    rehearsal::{
        judge::Kind,
        process::ProcessGroup,
        scenario::{Check, Expect, Fired, Migrate, Scenario, StatusChange, Step},
        timeline::BandKind,
    },
    util::duration,
};

const POLL: Duration = Duration::from_millis(20);
const RECOVERY_POLL: Duration = Duration::from_millis(200);
const CHECK_PAUSE: Duration = Duration::from_millis(500);
/// The time for a new fault to reach the open watches, before the next step can clear it or check on them.
const FAULT_PROPAGATION_DELAY: Duration = Duration::from_millis(100);
/// How long to wait after the last step, to record what the client does straight after its last fault, such as a retry.
const FINAL_RETRY_WAIT: Duration = Duration::from_secs(1);
const RUN_TIMEOUT: Duration = Duration::from_secs(10 * 60);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);

/// Why a scenario ends early.
pub(super) enum Halt {
    /// COMMAND has exited with 0.
    Done,
    /// A finding after which the remaining steps would mean nothing.
    Incident,
    Error(anyhow::Error),
}

impl From<anyhow::Error> for Halt {
    fn from(error: anyhow::Error) -> Self {
        Self::Error(error)
    }
}

/// Runs a scenario's steps in order, and tracks which of them took effect.
pub(super) struct StepRunner<'a> {
    context: &'a RunContext,
    scenario: &'a Scenario,
    gate: &'a Gate,
    faults: &'a Arc<Faults>,
    journal: &'a Journal,
    direct_kubeconfig: OsString,
    /// The index of the step in progress. If the run is cut short, it stays at the unfinished step.
    current: usize,
    /// When each step began.
    began: Vec<Duration>,
    armed: Vec<Armed>,
    /// How many `migrate` and `setStatus` steps have taken effect.
    changes: usize,
}

/// A fault that a step has added, with its band on the timeline.
struct Armed {
    step: usize,
    fault: Arc<Fault>,
    band: usize,
}

impl<'a> StepRunner<'a> {
    pub(super) fn new(
        context: &'a RunContext,
        scenario: &'a Scenario,
        gate: &'a Gate,
        journal: &'a Journal,
        direct_kubeconfig: OsString,
    ) -> anyhow::Result<Self> {
        let faults = gate.faults.as_ref().context("the gate has no faults")?;
        let (current, began, armed, changes) = Default::default();
        Ok(Self {
            context,
            scenario,
            gate,
            faults,
            journal,
            direct_kubeconfig,
            current,
            began,
            armed,
            changes,
        })
    }

    pub(super) async fn arm_leading_faults(&mut self) -> anyhow::Result<()> {
        while let Some(Step::Fault { name, spec, .. }) = self.scenario.steps.get(self.current) {
            self.announce();
            self.arm(name, spec)?;
            self.current += 1;
        }
        Ok(())
    }

    pub(super) async fn play(&mut self) -> Result<(), Halt> {
        while let Some(step) = self.scenario.steps.get(self.current) {
            let description = self.announce();
            let label = description.split([' ', ':']).next().unwrap_or_default().into();
            let band = self.journal.begin(BandKind::Step, label, description.clone());
            self.perform(step).await.map_err(|halt| match halt {
                Halt::Error(error) => {
                    Halt::Error(error.context(format!("step {} ({description})", self.current + 1)))
                }
                other => other,
            })?;
            self.journal.end(band, "");
            self.current += 1;
        }
        self.clear(&[]);
        self.journal.say("the faults have ended; waiting for the client to recover");
        self.journal.begin(BandKind::Step, "recover".into(), "the client has to recover".into());
        sleep(FINAL_RETRY_WAIT).await;
        self.recover(self.scenario.recover_within).await
    }

    fn announce(&mut self) -> String {
        let (steps, description) = (&self.scenario.steps, self.scenario.steps[self.current].describe());
        let line = format!("{}/{} {description}", self.current + 1, steps.len());
        self.journal.say(&line);
        self.journal.doing(line);
        self.began.push(self.journal.log.now());
        description
    }

    async fn perform(&mut self, step: &Step) -> Result<(), Halt> {
        match step {
            Step::Expect(expect) => {
                if !poll(expect.within, POLL, || self.is_met()).await {
                    return self.unmet(expect, &format!("within {}", duration::format(expect.within)));
                }
            }
            Step::Require(expect) => self.require(expect).await?,
            Step::Fault { name, spec, .. } => {
                self.arm(name, spec)?;
                sleep(FAULT_PROPAGATION_DELAY).await;
            }
            Step::Fired(fired) => self.until_fired(fired).await?,
            Step::Clear(names) => self.clear(names),
            Step::Sleep(time) => sleep(*time).await,
            Step::Migrate(migrate) => self.migrate(migrate).await?,
            Step::Recover(limit) => self.recover(*limit).await?,
            Step::SetStatus(change) => self.set_status(change).await?,
            Step::Run(command) => self.run_once(command).await?,
            Step::Check(check) => self.check(check).await?,
        }
        Ok(())
    }

    async fn require(&self, Expect { matcher, within }: &Expect) -> anyhow::Result<()> {
        ensure!(
            poll(*within, POLL, || self.is_met()).await,
            "the client made no request with {matcher} within {}, so the scenario does not apply to it",
            duration::format(*within)
        );
        Ok(())
    }

    async fn until_fired(&self, Fired { fault, within }: &Fired) -> anyhow::Result<()> {
        let awaited = match fault {
            Some(name) => {
                let latest = self.armed.iter().rfind(|armed| armed.fault.name == *name);
                latest.map(|armed| armed.fault.clone()).into_iter().collect()
            }
            None => self.faults.all().to_vec(),
        };
        let has_fired = poll(*within, POLL, || awaited.iter().any(|fault| fault.counts().1 > 0)).await;
        ensure!(has_fired, never_fired(awaited.iter().map(|fault| (&fault.name, &fault.spec))));
        Ok(())
    }

    /// Whether the client has made the request that the current `expect` or `require` step waits for.
    fn is_met(&self) -> bool {
        let earlier = &self.scenario.steps[..self.current];
        let awaited =
            earlier.iter().filter(|step| matches!(step, Step::Expect(_) | Step::Require(_))).count();
        let since = self.current.checked_sub(1).map_or(Duration::ZERO, |previous| self.began[previous]);
        self.journal.log.has_seen(awaited, since)
    }

    fn unmet(&self, expect: &Expect, when: &str) -> Result<(), Halt> {
        let resource = expect.matcher.resources.iter().flatten().find(|resource| *resource != "*");
        let message = format!("step {}: no request with {} came {when}", self.current + 1, expect.matcher);
        self.record_incident(Kind::ExpectationFailed, resource.cloned().unwrap_or_default(), message)
    }

    fn record_incident(&self, kind: Kind, resource: String, message: String) -> Result<(), Halt> {
        self.journal.record_incident(kind, resource, message);
        self.go_on_after(kind)
    }

    fn go_on_after(&self, kind: Kind) -> Result<(), Halt> {
        if self.scenario.allow.contains(&kind) { Ok(()) } else { Err(Halt::Incident) }
    }

    fn arm(&mut self, name: &FaultName, spec: &Spec) -> anyhow::Result<()> {
        self.clear(std::slice::from_ref(name));
        let added = self.faults.add(name.clone(), spec.clone(), &self.gate.coordinator.snapshot());
        let fault = added.with_context(|| format!("fault {name}"))?;
        let (action, matcher) = fault.spec.describe();
        let band =
            self.journal.begin(BandKind::Fault, name.to_string(), format!("{name}: {action} on {matcher}"));
        self.armed.push(Armed { step: self.current, fault, band });
        Ok(())
    }

    /// Ends the named faults, or every fault if `names` is empty.
    fn clear(&self, names: &[FaultName]) {
        let is_named = |fault: &Fault| names.is_empty() || names.contains(&fault.name);
        self.faults.remove(is_named);
        for Armed { fault, band, .. } in self.armed.iter().filter(|armed| is_named(&armed.fault)) {
            self.journal.end_within(
                *band,
                fault.spec.lifetime(),
                &format!("; injected {} times", fault.counts().1),
            );
        }
    }

    async fn migrate(&mut self, Migrate { window, hold, fence }: &Migrate) -> anyhow::Result<()> {
        let coordinator = &self.gate.coordinator;
        let change = |action| {
            let (cluster, owner) = (ClusterName::DEFAULT.into(), Default::default());
            coordinator.execute(
                Command { cluster, owner, precondition: Precondition::None, action },
                "the scenario".into(),
            )
        };
        let band =
            self.journal.begin(BandKind::Migration, "migration".into(), "the cluster is closed".into());
        self.journal.log.is_migrating.store(true, Ordering::Relaxed);
        let started = change(Action::Start(Plan { hold: *hold, fence: *fence, ..Plan::default() })).await?;
        self.changes += 1;
        coordinator.drained(&started, DRAIN_TIMEOUT).await?;
        sleep(*window).await;
        change(Action::Finish { force: false, floor: None }).await?;
        self.journal.log.is_migrating.store(false, Ordering::Relaxed);
        self.journal.end(band, "");
        Ok(())
    }

    async fn recover(&self, limit: Duration) -> Result<(), Halt> {
        let has_recovered = || {
            let pending = self.journal.pending();
            self.journal.doing(format!("waiting for {}", pending.join(", ")));
            pending.is_empty()
        };
        if poll(limit, RECOVERY_POLL, has_recovered).await {
            return Ok(());
        }
        self.journal.no_recovery(limit);
        self.go_on_after(Kind::NeverRecovered)
    }

    async fn set_status(&mut self, change: &StatusChange) -> anyhow::Result<()> {
        // If the resource is given without its group, take the group from the client's requests.
        let (given, prefix) = (&change.object.resource, format!("{}.", change.object.resource));
        let asked = self.journal.log.with_exchanges(|exchanges| {
            let mut resources = exchanges.iter().map(|exchange| &exchange.target.resource);
            resources
                .find(|known| *known == given || (!given.contains('.') && known.starts_with(&prefix)))
                .cloned()
        });
        let unasked =
            || format!("the client has not asked for {given}, so the scenario does not apply to it");
        self.context.cluster.set_status(&asked.with_context(unasked)?, change).await?;
        self.changes += 1;
        Ok(())
    }

    async fn run(&self, command: &[String]) -> anyhow::Result<std::process::ExitStatus> {
        let environment = [("KUBECONFIG", self.direct_kubeconfig.clone())];
        let mut group = ProcessGroup::start(command, &environment, &self.context.observer)?;
        let status = group.exit().await;
        group.stop().await;
        status
    }

    async fn run_once(&self, command: &[String]) -> anyhow::Result<()> {
        let endless = |_| anyhow!("it has not ended after {}", duration::format(RUN_TIMEOUT));
        let status = timeout(RUN_TIMEOUT, self.run(command)).await.map_err(endless)??;
        ensure!(status.success(), "it ended with {status}");
        Ok(())
    }

    async fn check(&self, Check { run, within }: &Check) -> Result<(), Halt> {
        let mut last = "it did not end".to_owned();
        let passes = async {
            loop {
                match self.run(run).await? {
                    status if status.success() => return anyhow::Ok(()),
                    status => last = format!("it last ended with {status}"),
                }
                sleep(CHECK_PAUSE).await;
            }
        };
        let Ok(result) = timeout(*within, passes).await else {
            let (step, program, within) = (self.current + 1, printable(&run[0]), duration::format(*within));
            let message = format!("step {step}: {program} did not pass within {within}; {last}");
            return self.record_incident(Kind::CheckFailed, String::new(), message);
        };
        Ok(result?)
    }

    /// Settles the remaining steps without waiting, after COMMAND has exited with 0. An unmet `expect` fails, because
    /// no more requests can come.
    pub(super) fn settle_remaining_steps(&mut self) {
        while let Some(step) = self.scenario.steps.get(self.current) {
            // A step that never began takes the start time of the step before it.
            self.began.resize(self.current + 1, self.began.last().copied().unwrap_or_default());
            match step {
                Step::Expect(expect) if !self.is_met() => drop(self.unmet(expect, "before COMMAND ended")),
                Step::Expect(_) | Step::Sleep(_) | Step::Fired(_) | Step::Clear(_) | Step::Recover(_) => {}
                _ => return,
            }
            self.current += 1;
        }
    }

    /// Ends the faults, and says which steps were left undone.
    pub(super) fn finish(&self) -> Option<String> {
        self.clear(&[]);
        let total = self.scenario.steps.len();
        (self.current < total).then(|| format!("the scenario ended at step {} of {total}", self.current + 1))
    }

    /// Why the run has tested nothing, or less than its scenario says.
    pub(super) fn untested(&self) -> Option<String> {
        let has_fired =
            |step| self.armed.iter().any(|armed| armed.step == step && armed.fault.counts().1 > 0);
        let steps = self.scenario.steps.iter().enumerate();
        let idle: Vec<_> = steps
            .clone()
            .filter_map(|(index, step)| match step {
                Step::Fault { name, spec, is_optional } if !has_fired(index) => {
                    Some((name, &**spec, *is_optional))
                }
                _ => None,
            })
            .collect();
        let did_nothing = self.changes == 0 && !steps.clone().any(|(index, _)| has_fired(index));
        let missed: Vec<_> =
            idle.into_iter().filter(|(.., is_optional)| did_nothing || !is_optional).collect();
        if !missed.is_empty() {
            return Some(never_fired(missed.into_iter().map(|(name, spec, _)| (name, spec))));
        }
        let planned = steps.filter(|(_, step)| matches!(step, Step::Migrate(_) | Step::SetStatus(_))).count();
        (did_nothing && planned > 0)
            .then(|| "COMMAND ended before anything was done to it, so nothing was tested".into())
    }
}

fn never_fired<'a>(faults: impl Iterator<Item = (&'a FaultName, &'a Spec)>) -> String {
    let each: Vec<_> =
        faults.map(|(name, spec)| format!("fault {name} never fired (on {})", spec.describe().1)).collect();
    let fix = "so that was not tested. The client must make such a request while the fault lasts, and faults end with the last step";
    if each.is_empty() { "no fault is in force".into() } else { format!("{}, {fix}", each.join(" and ")) }
}

/// Whether `holds` came true within `limit`.
async fn poll(limit: Duration, interval: Duration, holds: impl Fn() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    while !holds() {
        if Instant::now() >= deadline {
            return false;
        }
        sleep(interval).await;
    }
    true
}
