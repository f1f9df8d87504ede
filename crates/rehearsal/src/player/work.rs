//! Plays a workload's steps. A reference run records the resulting states, and other runs are compared with those.

use std::{
    cell::{Cell, RefCell},
    convert::Infallible,
    time::Duration,
};

use anyhow::{anyhow, ensure};
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};
use wire::duration;

use super::{
    Halt, Run,
    settling::{POLL, Settling},
};
use crate::{
    Workload,
    judge::{Finding, Kind},
    manifest::Progress,
    oracle::{
        ClusterState, Comparison, Difference, Excuse, Ignored, Mirror, Reference, Trace, compare, needless,
        unreplaced_pods,
    },
    stage::{STEP_PAUSE, STEP_TIMEOUT},
    timeline::BandKind,
    workload::{Action, WorkStep},
};

/// The pause before a failed `run` step is retried. Only a run with faults retries it.
const PROGRAM_PAUSE: Duration = Duration::from_secs(1);
const BRIEF_QUIET: Duration = Duration::from_millis(200);
/// The most differences that one finding keeps.
const MAX_DIFFERENCES: usize = 20;

pub(super) struct Worker<'a> {
    run: &'a Run<'a>,
    workload: &'a Workload,
    /// `None` in a reference run.
    reference: Option<&'a Reference>,
    pub(super) settling: Settling<'a>,
    /// The index of the next step.
    next: Cell<usize>,
    /// Whether `play_when_begun` is playing steps concurrently with the scenario. `begun` wakes it.
    is_busy: Cell<bool>,
    begun: Notify,
    pub(super) excuse: RefCell<Excuse>,
    /// The states of both references and of this run, when they last agreed.
    last_agreed: RefCell<[ClusterState; 3]>,
    steps_since_agreed: Cell<usize>,
}

impl<'a> Worker<'a> {
    /// Returns once the mirror has the clusters' state.
    pub(super) async fn new(
        run: &'a Run<'a>,
        workload: &'a Workload,
        reference: Option<&'a Reference>,
    ) -> anyhow::Result<Self> {
        let mirror = Mirror::new(&run.stage.clusters, &workload.ignore);
        for trace in reference.into_iter().flatten() {
            run.stage.scope.borrow_mut().include(&trace.scope);
            mirror.include_secrets(&trace.secrets);
        }
        let settling = Settling::new(run, mirror, workload.settle);
        settling.catch_up().await?;
        Ok(Self {
            run,
            workload,
            reference,
            settling,
            next: 0.into(),
            is_busy: false.into(),
            begun: Notify::new(),
            excuse: RefCell::default(),
            last_agreed: RefCell::default(),
            steps_since_agreed: 0.into(),
        })
    }

    pub(super) fn begin(&self) {
        self.is_busy.set(true);
        self.begun.notify_one();
    }

    pub(super) fn is_busy(&self) -> bool {
        self.is_busy.get()
    }

    /// Plays all steps but the last, once `begin` has been called. Returns only on failure.
    pub(super) async fn play_when_begun(&self) -> Result<Infallible, Halt> {
        self.begun.notified().await;
        self.play_steps(usize::MAX).await?;
        self.is_busy.set(false);
        std::future::pending().await
    }

    /// Plays up to `count` steps, but never the last, and lets the cluster settle. If faults block a step, that step
    /// and the later ones are put off until the client has recovered.
    pub(super) async fn play_steps(&self, count: usize) -> Result<(), Halt> {
        let end = self.next.get().saturating_add(count).min(self.workload.steps.len() - 1);
        while self.next.get() < end {
            self.settle().await?;
            let patience = if self.reference.is_some() { Duration::ZERO } else { STEP_TIMEOUT };
            match self.play_next(patience).await? {
                Some(obstacle) if self.reference.is_none() => return Err(anyhow!(obstacle).into()),
                Some(obstacle) => {
                    self.run.journal.warn(format!("{obstacle}; so it was left until after the faults"));
                    return Ok(());
                }
                None => {}
            }
        }
        Ok(self.settle().await?)
    }

    /// Waits until COMMAND is ready and the cluster is quiet. A timeout is an error only in a reference run.
    pub(super) async fn settle(&self) -> anyhow::Result<()> {
        let is_reference = self.reference.is_none();
        let at_work = self.settling.until_at_work(!is_reference).await;
        if is_reference {
            at_work?;
            self.settling.until_quiet().await?;
            let is_gone = self.run.command.has_ended() && !self.run.stage.context.is_once;
            ensure!(
                !is_gone,
                "COMMAND has ended, so it cannot do the workload; if it is meant to end, use `shardgate test --once`"
            );
        } else {
            let _ = self.settling.until_quiet().await;
        }
        self.settling.catch_up().await
    }

    /// Call after a deliberate change to the cluster: restarts the quiet time and, with `--once`, COMMAND.
    pub(super) fn note_step(&self) {
        self.settling.stir();
        self.run.command.begin_phase();
    }

    /// Plays the next step, retrying for `patience`. Returns the obstacle if the step could not be played.
    pub(super) async fn play_next(&self, patience: Duration) -> Result<Option<String>, Halt> {
        let index = self.next.get();
        let step = &self.workload.steps[index];
        self.run.journal.say(&format!(
            "work {}/{} {}",
            index + 1,
            self.workload.steps.len(),
            step.describe()
        ));
        let obstacle = self.play(step, index, patience).await?;
        self.next.set(index + usize::from(obstacle.is_none()));
        Ok(obstacle)
    }

    /// Plays a step that the workload lacks, as the one with this index. Any failure is its obstacle.
    pub(super) async fn try_out(&self, step: &WorkStep, index: usize, patience: Duration) -> Option<String> {
        self.play(step, index, patience).await.unwrap_or_else(|error| Some(format!("{error:#}")))
    }

    /// Plays `step` as the one with this index.
    async fn play(
        &self,
        step: &WorkStep,
        index: usize,
        patience: Duration,
    ) -> anyhow::Result<Option<String>> {
        let journal = self.run.journal;
        let deadline = Instant::now() + patience;
        let title = format!("step {} of the workload ({})", index + 1, step.describe());
        let band = journal.begin(BandKind::Work, format!("{} {}", index + 1, step.describe()), title.clone());
        let is_program = matches!(step.action, Action::Run(_));
        let obstacle = loop {
            match step.perform(self.run.stage).await.map_err(|error| error.context(title.clone()))? {
                Progress::Done => break None,
                Progress::Absent(obstacle) | Progress::Blocked(obstacle)
                    if Instant::now() >= deadline || (is_program && self.reference.is_none()) =>
                {
                    break Some(format!("{title} cannot be played: {obstacle}"));
                }
                _ => sleep(if is_program { PROGRAM_PAUSE } else { STEP_PAUSE }).await,
            }
        };
        // The band is drawn as long as the quiet time, so that its label has room.
        journal.end_after(band, self.workload.settle);
        self.steps_since_agreed.update(|steps| steps + usize::from(obstacle.is_none()));
        self.note_step();
        Ok(obstacle)
    }

    /// Plays the rest of a reference run, and records the states before and after the last step.
    pub(super) async fn trace(&self) -> Result<Trace, Halt> {
        self.play_steps(usize::MAX).await?;
        let began = self.run.journal.log.now();
        let before_last_step = self.settling.state().await?;
        if let Some(obstacle) = self.play_next(STEP_TIMEOUT).await? {
            return Err(anyhow!(obstacle).into());
        }
        self.settle().await?;
        Ok(self.trace_of(vec![before_last_step, self.settling.state().await?], began))
    }

    pub(super) fn trace_of(&self, states: Vec<ClusterState>, last_step_began: Duration) -> Trace {
        Trace {
            states,
            changes: self.settling.mirror.changes(),
            changes_after: Vec::new(),
            steps_with_exec: Vec::new(),
            has_reacted_to_last_step: self.settling.has_written_since(last_step_began),
            has_written: self.settling.has_written_since(Duration::ZERO),
            has_backed_off: self.run.has_backed_off(),
            scope: self.run.stage.scope.borrow().clone(),
            secrets: self.settling.mirror.secrets(),
        }
    }

    /// Once the client has recovered, plays the remaining steps, and compares the states with the reference's.
    pub(super) async fn judge(&self, [first, second]: &Reference, limit: Duration) -> Result<(), Halt> {
        let journal = self.run.journal;
        let last = self.workload.steps.len() - 1;
        if !first.has_written && !second.has_written {
            journal.warn(
                "COMMAND wrote nothing in the reference runs, so the workload says little about it".into(),
            );
        }
        self.note_step();
        while self.next.get() < last {
            let _ = self.settling.until_at_work(false).await;
            let _ = self.settling.until_quiet().await;
            self.play_or_report(limit).await?;
        }
        let before = self.converge([&first.states[0], &second.states[0]], None, limit, &|| false).await?;
        self.report_differences("before the last step", &before).await;

        let began = journal.log.now();
        self.play_or_report(if before.is_empty() { limit } else { Duration::ZERO }).await?;
        let reaction = (first.has_reacted_to_last_step && second.has_reacted_to_last_step).then_some(began);
        let end = self.converge([&first.states[1], &second.states[1]], reaction, limit, &|| false).await?;
        if reaction.is_some_and(|since| !self.settling.has_written_since(since)) {
            let step = self.workload.steps[last].describe();
            let limit = duration::format(limit);
            let message = format!(
                "the last step ({step}) drew writes without faults, and none within {limit} after them"
            );
            journal.report([journal.finding(Kind::StoppedReacting, "", message)]);
        }
        if end != before {
            self.report_differences("at the end", &end).await;
        }
        self.report_needless_changes([first, second]);
        self.warn_of_idle_ignores();
        Ok(())
    }

    pub(super) fn warn_of_idle_ignores(&self) {
        self.settling.ignored_in_vain().into_iter().for_each(|warning| self.run.journal.warn(warning));
    }

    /// Returns whether there was any needless change.
    pub(super) fn report_needless_changes(&self, reference: [&Trace; 2]) -> bool {
        self.settling.observe();
        let changes = self.settling.mirror.changes();
        let journal = self.run.journal;
        let found = needless(reference.map(|trace| &trace.changes), &changes, &self.run.stage.scope.borrow());
        for (object, message) in &found {
            journal.report([journal.finding(Kind::NeedlessChange, &object.resource, message.clone())]);
        }
        !found.is_empty()
    }

    /// Plays the next step. A blocked step is an `end-state-differs`, because the reference runs could play it.
    pub(super) async fn play_or_report(&self, patience: Duration) -> Result<(), Halt> {
        let Some(obstacle) = self.play_next(patience).await? else { return Ok(()) };
        let journal = self.run.journal;
        journal.report([journal.finding(Kind::EndStateDiffers, "", obstacle)]);
        journal.report(self.run.abandoned_writes().await);
        Err(Halt::Incident)
    }

    /// Waits until the cluster has settled in the reference's state and, if `reaction` is given, COMMAND has written
    /// since that time. Returns the differences that remain after `limit`. Once `is_done`, a brief quiet is enough.
    pub(super) async fn converge(
        &self,
        expected: [&ClusterState; 2],
        reaction: Option<Duration>,
        limit: Duration,
        is_done: &dyn Fn() -> bool,
    ) -> anyhow::Result<Vec<Difference>> {
        let settling = &self.settling;
        let journal = self.run.journal;
        let _ = settling.until_at_work(false).await;
        let band =
            journal.begin(BandKind::Step, "compare".into(), "the state has to become the reference's".into());
        let deadline = Instant::now() + limit + settling.quiet_time;
        let mut compared_at = None;
        loop {
            // Comparing is expensive, so do it only once each time that the cluster settles.
            let state = Some(settling.last_change());
            let is_late = Instant::now() >= deadline;
            let has_reacted = reaction.is_none_or(|since| settling.has_written_since(since));
            let quiet_time =
                if is_done() { BRIEF_QUIET.min(settling.quiet_time) } else { settling.quiet_time };
            if is_late || (has_reacted && settling.is_quiet_for(quiet_time) && state != compared_at) {
                let Comparison { mut differences, unsteady } = self.compare(expected).await?;
                differences.retain(|each| !self.excuse.borrow().covers(each, expected[0]));
                // A controller that fails midway leaves its status as it happened to be.
                differences.retain(|each| !(self.is_backing_off() && each.path.starts_with("/status")));
                let is_right = differences.is_empty();
                if is_right {
                    differences.extend(settling.restlessness(quiet_time));
                }
                // If the state became right just before the deadline, allow extra time for it to settle.
                let may_yet_rest = is_right && Instant::now() < deadline + 2 * settling.quiet_time;
                if differences.is_empty() || (is_late && !may_yet_rest) {
                    for group in unsteady {
                        journal.warn(format!(
                            "{group} was not compared in full, because the reference runs differ in it"
                        ));
                    }
                    if differences.is_empty() {
                        let [first, second] = expected.map(Clone::clone);
                        self.last_agreed.replace([first, second, settling.mirror.snapshot()?]);
                        self.steps_since_agreed.set(0);
                    }
                    journal.end(band, "");
                    return Ok(differences);
                }
                journal.doing(format!("waiting, because {}", differences[0]));
                compared_at = state;
            }
            sleep(POLL).await;
        }
    }

    pub(super) fn is_backing_off(&self) -> bool {
        self.reference.into_iter().flatten().any(|trace| trace.has_backed_off)
    }

    pub(super) async fn compare(&self, expected: [&ClusterState; 2]) -> anyhow::Result<Comparison> {
        self.settling.catch_up().await?;
        let found = self.settling.state().await?;
        let scope = self.run.stage.scope.borrow();
        let mut comparison = compare(expected, &found, &scope, &self.settling.mirror.secrets());
        // Over several steps, the references may have replaced a Pod for a state that this run has rightly skipped.
        let is_ignored = self.workload.ignore.iter().any(Ignored::is_age_of_pods);
        if self.steps_since_agreed.get() > 1 || is_ignored {
            return Ok(comparison);
        }
        let [first, second, own] = &*self.last_agreed.borrow();
        let references = [[first, expected[0]], [second, expected[1]]];
        comparison.differences.extend(unreplaced_pods(references, [own, &found], &scope));
        Ok(comparison)
    }

    /// Reports one finding for each resource that differs, and the refused writes that may be the cause.
    pub(super) async fn report_differences(&self, when: &str, differences: &[Difference]) {
        let journal = self.run.journal;
        for same in differences.chunk_by(|a, b| a.object.collection() == b.object.collection()) {
            let more = if same.len() > 1 { format!(" (and {} more)", same.len() - 1) } else { String::new() };
            let finding = journal.finding(
                Kind::EndStateDiffers,
                &same[0].object.resource,
                format!("{when}, {}{more}", same[0]),
            );
            journal.report([Finding {
                differences: same.iter().take(MAX_DIFFERENCES).cloned().collect(),
                ..finding
            }]);
        }
        if !differences.is_empty() {
            let differs =
                |write: &Finding| differences.iter().any(|each| each.object.resource == write.resource);
            journal.report(self.run.abandoned_writes().await.into_iter().filter(differs));
        }
    }
}
