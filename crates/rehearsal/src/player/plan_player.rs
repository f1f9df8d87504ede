//! Plays a workload's steps for `shardgate explore`, and disturbs COMMAND as a plan says.

use std::{
    cell::{Cell, RefCell},
    sync::Arc,
    time::Duration,
};

use anyhow::anyhow;
use serde_json::{Value, json};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until, timeout},
};
use transport::sync::lock;
use wire::{Verb, duration};

use super::{
    Ending, Halt, Learnt, Run, Worker, command::FIRST_RESTART_DELAY, faults::ArmedFaults, locks,
    settling::POLL,
};
use crate::{
    Workload,
    layers::{
        intercept::{Change, Interceptor, OldState},
        record::Exchange,
    },
    oracle::{Excuse, Key, Trace},
    plan::{Plan, PlanKind},
    process::ProcessGroup,
    scenario::Restart,
    stage::STEP_TIMEOUT,
    workload::Action,
};

/// In one step, events are held for at most this many times `settle`, since the cluster may not settle without them.
const MAX_HOLD: u32 = 5;
/// A reference run waits this long for further changes, whatever `settle` is, in case the controller only paused.
pub(super) const LONGEST_PAUSE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub(crate) struct Task<'a> {
    pub(crate) plan: &'a Plan,
    pub(crate) learnt: &'a Learnt,
    /// How long the cluster may take to reach the reference's state.
    pub(crate) patience: Duration,
}

/// The extent of a run without a plan's disturbance.
#[derive(Clone, Copy)]
pub(crate) struct Control {
    pub(crate) last_step: usize,
    /// How long it stays in that step: as long as the disturbed run, so that what a controller does by the clock shows too.
    pub(crate) stay: Duration,
}

pub(super) struct Player<'a> {
    pub(super) run: &'a Run<'a>,
    pub(super) workload: &'a Workload,
    pub(super) worker: &'a Worker<'a>,
    /// `interceptor.reached` signals the plan's moment, even if that is not a write.
    pub(super) interceptor: &'a Arc<Interceptor>,
    pub(super) faults: RefCell<ArmedFaults<'a>>,
    /// When COMMAND was first disturbed, and in which step.
    pub(super) moment: Cell<(Duration, usize)>,
    pub(super) longest_wait: Cell<Duration>,
    /// Makes `supervise` restart COMMAND.
    pub(super) restart: Notify,
}

impl<'a> Player<'a> {
    pub(super) fn new(
        run: &'a Run<'a>,
        workload: &'a Workload,
        worker: &'a Worker<'a>,
        interceptor: &'a Arc<Interceptor>,
    ) -> Self {
        let faults = ArmedFaults::new(run).into();
        Self {
            run,
            workload,
            worker,
            interceptor,
            faults,
            moment: Cell::default(),
            longest_wait: Cell::default(),
            restart: Notify::new(),
        }
    }

    /// Plays a reference run.
    pub(super) async fn trace(&self) -> Result<Trace, Halt> {
        let settling = &self.worker.settling;
        let mut states = Vec::new();
        let mut changes_after = Vec::new();
        let mut steps_with_exec = Vec::new();
        for step in 0..=self.workload.steps.len() {
            let began = self.run.journal.log.now();
            if step > 0
                && let Some(obstacle) = self.worker.play_next(STEP_TIMEOUT).await?
            {
                return Err(anyhow!(obstacle).into());
            }
            self.worker.settle().await?;
            // Wait beyond `settle`: a state recorded too early would spoil every plan, and reference runs are few.
            let has_paused = || settling.last_change().is_none_or(|(_, at)| at.elapsed() >= LONGEST_PAUSE);
            let deadline = Instant::now() + 4 * LONGEST_PAUSE;
            while !has_paused() && Instant::now() < deadline {
                sleep(POLL).await;
            }
            self.worker.settle().await?;
            states.push(settling.state().await?);
            changes_after.push(settling.mirror.changes());
            steps_with_exec.extend(self.run.has_run_commands_in_sandbox(began).then_some(step));
            self.interceptor.state().transcript.end_step();
        }
        self.worker.warn_of_idle_ignores();
        Ok(Trace { changes_after, steps_with_exec, ..self.worker.trace_of(states, Duration::ZERO) })
    }

    /// Runs COMMAND and, at the plan's moment, holds its events or kills it. Returns only if the run must end.
    pub(super) async fn supervise(&self, task: Option<Task<'_>>, group: &mut Option<ProcessGroup>) -> Halt {
        let Run { command, journal, stage, .. } = self.run;
        let Some(task @ Task { plan, .. }) = task else { return command.run(Restart::Never, group).await };
        let until_killed = async {
            self.interceptor.reached.cancelled().await;
            let step = self.interceptor.state().transcript.step();
            self.moment.set((journal.log.now(), step));
            self.forgive_changes(task, step);
            lock(&command.excerpt).mark_moment();
            journal.say(&plan.describe(self.workload));
            if matches!(plan.kind, PlanKind::Stale | PlanKind::Lag | PlanKind::Missed) {
                let resources = plan.resource.as_ref().map(|resource| [resource]);
                let only = resources.map_or(json!({}), |resources| json!({"resources": resources}));
                self.worker.settling.mirror.with_changes(|changes| changes.excuses_new_objects = true);
                self.arm("hold", json!({"match": only, "stallWatch": {}}))?;
            }
            if !matches!(plan.kind, PlanKind::Crash | PlanKind::Stale) {
                self.interceptor.resumed.cancel();
                self.restart.notified().await;
            }
            anyhow::Ok(())
        };
        tokio::select! {
            halt = command.run(Restart::Always, group) => return halt,
            due = until_killed => if let Err(error) = due { return error.into() },
        }
        loop {
            command.kill(group);
            self.interceptor.resumed.cancel();
            sleep(FIRST_RESTART_DELAY).await;
            let held = self.interceptor.state().transcript.locks.clone();
            for held in &held {
                locks::release(&stage.clusters[0], held).await;
            }
            tokio::select! {
                halt = command.run(Restart::Always, group) => return halt,
                () = self.restart.notified() => {}
            }
        }
    }

    fn arm(&self, name: &str, mut fault: Value) -> anyhow::Result<()> {
        fault["for"] = duration::format(duration::MAX).into();
        self.faults.borrow_mut().arm(0, &name.parse()?, &serde_json::from_value(fault)?)
    }

    /// Nothing that has happened until now, in `step`, is the plan's doing.
    fn forgive_changes(&self, task: Task<'_>, step: usize) {
        let usual = task
            .learnt
            .reference
            .each_ref()
            .map(|trace| trace.changes_after.get(step).unwrap_or(&trace.changes));
        self.worker.settling.mirror.with_changes(|changes| changes.forgive(usual));
    }

    pub(super) fn has_begun(&self) -> bool {
        self.interceptor.reached.is_cancelled()
    }

    pub(super) fn ending_with_findings(&self) -> Ending {
        if self.has_begun() { Ending::Played } else { Ending::Diverged }
    }

    /// Signals the moment of a plan that has no breakpoint, and waits until `supervise` has acted on it.
    pub(super) async fn begin(&self) {
        self.interceptor.reached.cancel();
        self.interceptor.resumed.cancelled().await;
    }

    /// Plays the steps as under the task's plan, but disturbs nothing.
    pub(super) async fn play_undisturbed(&self, task: Task<'_>, control: Control) -> Result<Ending, Halt> {
        let last = control.last_step.min(self.workload.steps.len());
        for step in 0..=last {
            if step > 0 {
                self.worker.play_or_report(task.patience).await?;
            }
            let began = Instant::now();
            let expected = task.learnt.reference.each_ref().map(|trace| &trace.states[step]);
            let patience = task.patience.max(self.run.stage.context.start_within);
            let mut differences =
                self.worker.converge(expected, None, patience, &|| self.is_done(task, step)).await?;
            if step == last && differences.is_empty() {
                sleep_until(began + control.stay).await;
                differences = self.worker.converge(expected, None, Duration::ZERO, &|| false).await?;
            }
            if !self.report(task, step, &differences).await {
                return Ok(Ending::Diverged);
            }
            self.interceptor.state().transcript.end_step();
        }
        Ok(Ending::Played)
    }

    pub(super) async fn play(&self, task: Task<'_>) -> Result<Ending, Halt> {
        let plan = task.plan;
        for step in 0..=self.workload.steps.len() {
            if step == plan.step && plan.holds_events_in(step) && plan.write.is_none() {
                self.begin().await;
            }
            let is_held = || self.has_begun() && plan.holds_events_in(step);
            if step > 0 && is_held() {
                if let Some(obstacle) = self.play_while_held(task, step).await? {
                    return Ok(Ending::NotRun(format!("while events are held, {obstacle}")));
                }
            } else if step > 0 {
                self.worker.play_or_report(task.patience).await?;
            }
            if plan.holds_events_in(step) {
                self.let_it_act().await;
            }
            if is_held() && step == plan.until() {
                if !self.faults.borrow().has_fired(0) {
                    return Ok(Ending::NotRun("COMMAND has no such watch".into()));
                }
                self.end_hold(plan).await?;
            }
            let is_still_held = is_held() && step < plan.until();
            if !is_still_held && !self.compare(task, step).await? {
                return Ok(self.ending_after(task, step).await?);
            }
            if plan.kind == PlanKind::Stale && step == plan.until() {
                let Some(version) = self.old_version(plan) else { return Ok(Ending::NeverCame) };
                if !self.restart_onto_old_state(plan, version).await {
                    return Ok(Ending::NotRun("the server cannot list the earlier state".into()));
                }
                self.end_hold(plan).await?;
                if !self.compare(task, step).await? {
                    return Ok(Ending::Played);
                }
            }
            if plan.kind != PlanKind::Stale && step == plan.step && !self.has_begun() {
                return Ok(Ending::NeverCame);
            }
            if !self.has_begun() {
                self.forgive_changes(task, step);
            }
            if step >= plan.until() {
                self.worker.settling.mirror.with_changes(|changes| changes.excuses_new_objects = false);
            }
            self.interceptor.state().transcript.end_step();
        }
        self.check_that_it_stays_up(task.patience).await;
        Ok(Ending::Played)
    }

    /// Plays a step while events are held, and returns the obstacle if it cannot. A `run` step may depend on COMMAND
    /// unannounced: its program may wait for COMMAND, or write to an object that only awaits COMMAND's finalizer.
    async fn play_while_held(&self, task: Task<'_>, step: usize) -> Result<Option<String>, Halt> {
        let settling = &self.worker.settling;
        let title = self.workload.step_title(step);
        if matches!(self.workload.steps[step - 1].action, Action::Run(_)) {
            let state = settling.mirror.snapshot()?;
            let usual = &task.learnt.reference[0].states[step - 1];
            let is_lingering = |(object, text): &(&Key, &Arc<str>)| {
                text.contains(r#""deletionTimestamp":"#) && !usual.contains_key(object)
            };
            if let Some((object, _)) = state.iter().find(is_lingering) {
                return Ok(Some(format!("{title} cannot be played: {object} is still being deleted")));
            }
        }
        let played = timeout(STEP_TIMEOUT, self.worker.play_next(Duration::ZERO)).await;
        played.unwrap_or_else(|_| {
            Ok(Some(format!("{title} does not end within {}", duration::format(STEP_TIMEOUT))))
        })
    }

    /// Restarts COMMAND with stale lists, and lets it act. Returns false if the server cannot serve them.
    async fn restart_onto_old_state(&self, plan: &Plan, version: u64) -> bool {
        self.interceptor.state().old_state = Some(OldState { version, resource: plan.resource.clone() });
        self.begin().await;
        self.let_it_act().await;
        let has_served = self.interceptor.state().has_served_old_state;
        if has_served.is_none() {
            self.run
                .journal
                .warn(format!("{} only restarted COMMAND, which then read consistently", plan.name()));
        }
        has_served != Some(false)
    }

    /// The version that a `stale` plan goes back to.
    fn old_version(&self, plan: &Plan) -> Option<u64> {
        let transcript = &self.interceptor.state().transcript;
        match plan.write.as_ref().map(|write| transcript.find(plan.step, write).map(|entry| entry.change)) {
            Some(Some(Change::Write { seen, .. })) => Some(seen),
            Some(_) => None,
            None => Some(transcript.version_after(plan.step)),
        }
        .filter(|version| *version > 0)
    }

    async fn let_it_act(&self) {
        let settling = &self.worker.settling;
        let _ = settling.until_at_work(false).await;
        let _ = timeout(MAX_HOLD * settling.quiet_time, settling.until_quiet()).await;
    }

    /// Releases the held events or, for `missed`, expires the watches so that the events are lost.
    async fn end_hold(&self, plan: &Plan) -> anyhow::Result<()> {
        let log = &self.run.journal.log;
        let is_open = |e: &&Exchange| e.verb == Verb::Watch && e.end.is_none();
        let watches =
            log.with_exchanges(|all| Vec::from_iter(all.iter().filter(is_open).map(|e| e.target.clone())));
        if plan.kind == PlanKind::Missed && !watches.is_empty() {
            let count = watches.len();
            self.interceptor.state().expire(watches);
            self.arm("expire", json!({"endWatch": {"how": "expire"}, "count": count}))?;
            sleep(POLL).await;
        }
        self.faults.borrow_mut().clear(&[]);
        self.interceptor.state().old_state = None;
        if plan.kind != PlanKind::Stale {
            self.worker.excuse.replace(Excuse::SkippedState);
        }
        self.worker.note_step();
        Ok(())
    }
}
