//! Detects when COMMAND is leading and watching, and when the clusters have stopped changing.

use std::{
    cell::{Cell, RefCell},
    collections::HashSet,
    time::Duration,
};

use anyhow::{bail, ensure};
use tokio::time::{Instant, sleep};
use wire::{Verb, duration};

use super::Run;
use crate::{
    layers::record::{Exchange, clipped},
    oracle::{ClusterState, Difference, Key, Mirror},
    starvation::time_starved,
};

pub(super) const POLL: Duration = Duration::from_millis(100);
/// A client that has opened no watch after this long is assumed to poll.
const TIME_TO_WATCH: Duration = Duration::from_secs(5);
/// A client that has read a lock this recently, and has not written one, is waiting to become the leader.
const CANDIDACY: Duration = Duration::from_secs(15);
/// The most that a starved COMMAND adds to the quiet time.
const MAX_STARVED: Duration = Duration::from_secs(10);
/// The most resources that `Seen` tracks.
const MAX_RESOURCES: usize = 2000;

pub(super) struct Settling<'a> {
    run: &'a Run<'a>,
    pub(super) mirror: Mirror,
    /// The workload's `settle`.
    pub(super) quiet_time: Duration,
    /// The time of the last step, or of the last sign that COMMAND is still starting.
    stirred_at: Cell<Instant>,
    /// When the present quiet began, and for how long COMMAND had been starved by then.
    starved: Cell<(Instant, Duration)>,
    seen: RefCell<Seen>,
}

/// What COMMAND's requests have shown so far.
#[derive(Default)]
struct Seen {
    last_id: u64,
    last_write: Option<Duration>,
    /// When the current COMMAND process started, and the resources that it has requested.
    life: (Option<Duration>, HashSet<Key>),
}

impl<'a> Settling<'a> {
    pub(super) fn new(run: &'a Run<'a>, mirror: Mirror, quiet_time: Duration) -> Self {
        let now = Instant::now();
        Self {
            run,
            mirror,
            quiet_time,
            stirred_at: now.into(),
            starved: (now, Duration::ZERO).into(),
            seen: RefCell::default(),
        }
    }

    /// Restarts the wait for `quiet_time`.
    pub(super) fn stir(&self) {
        self.stirred_at.set(Instant::now());
    }

    /// Updates `seen` and the stage's scope from the requests since the last call.
    pub(super) fn observe(&self) {
        let seen = &mut *self.seen.borrow_mut();
        let life = self.run.journal.lives().running_since;
        if seen.life.0 != life {
            seen.life = (life, HashSet::new());
        }
        self.run.journal.log.with_exchanges(|all| {
            for exchange in &all[all.partition_point(|exchange| exchange.id <= seen.last_id)..] {
                let object = Key::of_target(&exchange.target);
                let asked = &mut seen.life.1;
                if asked.len() < MAX_RESOURCES && asked.insert(object.collection()) {
                    self.stir();
                }
                if exchange.is_work() {
                    seen.last_write = Some(exchange.began);
                    if exchange.verb.is_deletion() || exchange.target.subresource == "eviction" {
                        self.mirror.with_changes(|changes| changes.note_request_to_delete(object.clone()));
                    }
                    self.run.stage.note_write(object);
                }
                seen.last_id = exchange.id;
            }
        });
    }

    pub(super) fn has_written_since(&self, since: Duration) -> bool {
        self.observe();
        self.seen.borrow().last_write.is_some_and(|at| at >= since)
    }

    /// The clusters' state. Fails if a resource that is written to cannot be read, since any difference could hide there.
    pub(super) async fn state(&self) -> anyhow::Result<ClusterState> {
        let deadline = Instant::now() + self.run.stage.context.start_within;
        self.observe();
        let blind_spot =
            || self.run.stage.written.borrow().iter().find_map(|each| self.mirror.blind_spot(each));
        while let Some(blind) = blind_spot() {
            ensure!(blind.may_pass && Instant::now() < deadline, blind.message);
            sleep(POLL).await;
        }
        self.mirror.snapshot()
    }

    /// What COMMAND has yet to do before it is ready, such as "to lead". `None` if it is ready or has exited.
    fn lacks(&self) -> Option<&'static str> {
        let journal = self.run.journal;
        if self.run.command.has_ended() {
            return None;
        }
        let Some(since) = journal.lives().running_since else { return Some("to run") };
        let is_lock = |e: &Exchange| e.is_lock || self.mirror.is_lock(&Key::of_target(&e.target));
        let is_silent = self.run.stage.pod.as_ref().is_some_and(|pod| !pod.is_serving());
        let lacks = journal.requests_since(since, |life| lacks(life, journal.log.now(), is_lock));
        lacks
            .or_else(|| (!journal.unrecovered().is_empty()).then_some("to watch again"))
            .or(is_silent.then_some("to serve its webhooks"))
    }

    /// Whether a fault has lately kept COMMAND from reading or from leading, so that waiting for either is pointless.
    fn is_hindered(&self) -> bool {
        let since = self.run.journal.log.now().saturating_sub(CANDIDACY);
        let is_hindrance =
            |e: &Exchange| e.is_disturbed() && !e.is_work() && e.ended().is_none_or(|at| at >= since);
        self.run.journal.log.with_exchanges(|all| all.iter().rev().any(is_hindrance))
    }

    /// Waits until COMMAND leads and watches. With `is_under_faults`, returns as soon as a fault prevents that.
    pub(super) async fn until_at_work(&self, is_under_faults: bool) -> anyhow::Result<()> {
        let limit = self.run.stage.context.start_within;
        let deadline = Instant::now() + limit;
        while let Some(missing) = self.lacks().filter(|_| !(is_under_faults && self.is_hindered())) {
            if Instant::now() >= deadline {
                bail!(
                    "waited {} for COMMAND {missing}; if it needs longer, give --require-within",
                    duration::format(limit)
                );
            }
            self.run.journal.doing(format!("waiting for COMMAND {missing}"));
            sleep(POLL).await;
            self.stir();
        }
        Ok(())
    }

    pub(super) fn last_change(&self) -> Option<(Key, Instant)> {
        self.observe();
        self.mirror.last_change(&self.run.stage.scope.borrow())
    }

    /// The object that has changed within `time`, if one has.
    pub(super) fn restlessness(&self, time: Duration) -> Option<Difference> {
        let (object, _) = self.last_change().filter(|(_, at)| at.elapsed() < time)?;
        let path = self.mirror.changed_field(&object);
        Some(Difference::restless(object, path))
    }

    /// A warning, if the workload's `ignore` names a resource that does not exist.
    pub(super) fn ignored_in_vain(&self) -> Option<String> {
        let names = self.mirror.ignored_in_vain();
        (!names.is_empty()).then(|| {
            format!(
                "`ignore` names {}, which the cluster does not serve; give the plural",
                clipped(&names.join(", "))
            )
        })
    }

    pub(super) fn is_quiet(&self) -> bool {
        self.is_quiet_for(self.quiet_time)
    }

    /// Whether nothing has changed for `time`, not counting the time for which COMMAND has waited for a CPU.
    pub(super) fn is_quiet_for(&self, time: Duration) -> bool {
        let changed_at = self.last_change().map(|(_, at)| at);
        let since = changed_at.map_or(self.stirred_at.get(), |at| at.max(self.stirred_at.get()));
        let starved = || self.run.command.pid.get().map_or(Duration::ZERO, time_starved);
        if self.starved.get().0 != since {
            self.starved.set((since, starved()));
        }
        let elapsed = since.elapsed();
        // The bound is for a COMMAND that is always busy.
        elapsed >= time
            && (elapsed >= MAX_STARVED + time
                || elapsed >= time + starved().saturating_sub(self.starved.get().1))
    }

    /// Waits until nothing has changed for the workload's `settle`.
    pub(super) async fn until_quiet(&self) -> anyhow::Result<()> {
        let limit = self.run.stage.context.start_within.max(10 * self.quiet_time);
        let deadline = Instant::now() + limit;
        self.run.journal.doing("waiting for the cluster to settle".into());
        while !self.is_quiet() {
            if Instant::now() >= deadline {
                let last = self.last_change().map_or("nothing".into(), |(object, _)| {
                    let field = self.mirror.changed_field(&object).map(|path| format!(", at {path}"));
                    format!("{object}{}", field.unwrap_or_default())
                });
                bail!(
                    "the cluster never settles: in {}, it was never without a change for {}. The last to change was {last}; \
                     if that is meant, name what changes under the workload's `ignore`{}",
                    duration::format(limit),
                    duration::format(self.quiet_time),
                    self.ignored_in_vain().map(|warning| format!(". {warning}")).unwrap_or_default()
                );
            }
            sleep(POLL).await;
        }
        Ok(())
    }

    /// Makes the mirror watch newly served resources, such as CRDs that the controller installs itself, and a sandbox's
    /// controllers know them.
    pub(super) async fn catch_up(&self) -> anyhow::Result<()> {
        self.observe();
        if self.run.stage.is_only_sandbox() && !self.mirror.may_lack_resources() {
            return Ok(());
        }
        let scope = self.run.stage.scope.borrow().clone();
        self.mirror.update(&scope).await?;
        self.run.stage.update_controllers().await
    }
}

/// `life` holds the requests since COMMAND last started.
fn lacks(life: &[Exchange], now: Duration, is_lock: impl Fn(&Exchange) -> bool) -> Option<&'static str> {
    let Some(first) = life.first() else { return Some("to make a request") };
    let won = life.iter().find(|e| e.verb.has_object() && e.is_lock && e.is_accepted());
    let mut lately = life.iter().rev().take_while(|e| e.began + CANDIDACY > now);
    if won.is_none() && lately.any(|e| e.verb == Verb::Get && e.is_accepted() && is_lock(e)) {
        return Some("to lead");
    }
    let is_watching = life.iter().any(|e| e.verb == Verb::Watch && e.is_served() && e.end.is_none());
    (!is_watching && now < won.unwrap_or(first).began + TIME_TO_WATCH).then_some("to watch")
}
