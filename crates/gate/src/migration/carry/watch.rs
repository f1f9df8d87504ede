//! An open watch that a move may carry: its state, which its response and the changes of its cluster share.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::{Instant, sleep};
use transport::{http::Body, sync::lock};
use wire::{RequestInfo, event::EventType, scan::WatchScanner, watch::Encoding};

use super::{
    PROOF_TIMEOUT, Step, Switch, WatchRequest,
    progress::{Progress, Stage},
    request::Setback,
};
use crate::{migration::traffic::TrackedRequest, upstream::Shard};

/// The pause before a request is sent again to a shard that is busy or down.
pub(super) const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// A request that takes longer has reached a frozen server. The next may reach another.
pub(super) const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// A watch that its shard ends this long before its timeout has not timed out.
const EARLY: Duration = Duration::from_secs(2);

pub(crate) struct OpenWatch {
    pub(super) request: WatchRequest,
    pub(super) state: Mutex<State>,
}

pub(super) struct State {
    /// The shard whose events the watch gets, and whose revisions `progress` counts.
    pub(super) shard: Arc<Shard>,
    pub(super) progress: Progress,
    /// Set from the finish until the watch is proven, with the revision up to which it needs the origin's events.
    leaving: Option<(Arc<Switch>, u64)>,
    /// Set from the finish until the watch is open on the destination.
    is_between_shards: bool,
    is_closed: bool,
    /// Whether the response has forwarded all that the gate has received, and waits for its shard.
    pub(super) is_waiting: bool,
    /// How many of `idle`'s rounds have passed since the last event.
    pub(super) idle_rounds: u8,
}

impl OpenWatch {
    pub(crate) fn new(request: WatchRequest, info: &RequestInfo, shard: Arc<Shard>) -> Self {
        let progress = Progress::of(info, request.query());
        let state = State {
            shard,
            progress,
            leaving: None,
            is_between_shards: false,
            is_closed: false,
            is_waiting: false,
            idle_rounds: 0,
        };
        Self { request, state: state.into() }
    }

    pub(crate) fn is_lost(&self) -> bool {
        lock(&self.state).progress.stage == Stage::Lost
    }

    /// For a response that the gate cannot read.
    pub(crate) fn lose(&self) {
        lock(&self.state).progress.stage = Stage::Lost;
    }

    pub(super) fn set_closed(&self, is_closed: bool) {
        lock(&self.state).is_closed = is_closed;
    }

    /// Tells the watch of a finish. Returns `false` if it cannot be carried.
    pub(super) fn begin(&self, switch: &Arc<Switch>) -> bool {
        let Switch { record, handover, .. } = &**switch;
        // A watch that the floor spares has other versions than the shard's.
        let info =
            self.request.info().filter(|info| record.floor.as_ref().is_some_and(|floor| floor.covers(info)));
        let Some(info) = info else { return false };
        let mut state = lock(&self.state);
        if state.is_between_shards || state.shard.name != record.origin || state.progress.stage == Stage::Lost
        {
            return false;
        }
        state.leaving = Some((switch.clone(), handover.last_change(&info.resource, &info.namespace)));
        state.is_between_shards = true;
        state.is_closed = false;
        true
    }

    /// Returns whether the watch was still unproven for this `switch`.
    pub(super) fn give_up(&self, switch: &Arc<Switch>) -> bool {
        let mut state = lock(&self.state);
        let is_unproven = state.leaving.as_ref().is_some_and(|(own, _)| Arc::ptr_eq(own, switch));
        if is_unproven {
            state.progress.stage = Stage::Lost;
        }
        is_unproven
    }

    /// Reads the start of `chunk`, and returns how many bytes that was and whether the client gets them. During a move
    /// it reads one event at a time, and holds back the origin's bookmarks, which may lie beyond the copy.
    pub(crate) fn read(&self, scanner: &mut WatchScanner, chunk: &[u8]) -> (usize, bool) {
        let state = &mut *lock(&self.state);
        state.is_waiting = false;
        let is_moving = state.is_closed || state.is_between_shards;
        let mut is_wanted = !is_moving || !scanner.is_between_events();
        let mut used = 0;
        while used < chunk.len() && (used == 0 || !is_moving) {
            used += scanner.advance(&chunk[used..], &mut |event| {
                // The client of a streaming list waits for the first bookmark.
                is_wanted |= event.kind != Some(EventType::Bookmark) || state.progress.position().is_none();
                state.progress.note(&event);
                state.idle_rounds = 0;
            });
        }
        (used, is_wanted || !scanner.is_between_events())
    }

    pub(crate) fn note_waiting(&self) {
        lock(&self.state).is_waiting = true;
    }

    /// What the watch must do next, between two events. `None` unless it is leaving its shard.
    pub(crate) fn step(&self) -> Option<(Step, Arc<Switch>, u64)> {
        let mut state = lock(&self.state);
        let (switch, goal) = state.leaving.clone()?;
        let step = state.progress.step(goal, switch.handover.origin_revision);
        if step == Step::Switch {
            state.leaving = None;
        }
        Some((step, switch, goal))
    }

    /// Opens the watch on the destination, after `Step::Switch`. `entry` is the watch's own.
    pub(crate) async fn switch(
        &self,
        switch: &Switch,
        entry: &TrackedRequest,
        encoding: Encoding,
    ) -> Option<Body> {
        let Switch { coordinator, record, handover, destination, destination_turns, .. } = switch;
        let position = handover.destination_revision;
        let began = Instant::now();
        let body = loop {
            let turn = destination_turns.turn(self.request.rank, began, false).await;
            match self.open(destination, position, encoding).await {
                Ok(body) => break body,
                Err(Setback::Passing) if began.elapsed() < PROOF_TIMEOUT => drop(turn),
                Err(_) => return None,
            }
            sleep(RETRY_INTERVAL).await;
        };
        {
            let mut state = lock(&self.state);
            state.shard = destination.clone();
            state.progress = Progress::at(position);
            state.is_between_shards = false;
        }
        coordinator.observer.iter().for_each(|observer| observer.note_carried(record, entry));
        Some(body)
    }

    /// Opens the watch again where it is, unless it has failed or timed out.
    pub(crate) async fn resume(&self, encoding: Encoding) -> Option<Body> {
        let (shard, progress) = self.place();
        let position =
            progress.position().filter(|_| self.request.time_left().is_none_or(|left| left > EARLY))?;
        self.open(&shard, position, encoding).await.ok()
    }

    pub(super) fn place(&self) -> (Arc<Shard>, Progress) {
        let state = lock(&self.state);
        (state.shard.clone(), state.progress)
    }

    async fn open(&self, shard: &Shard, position: u64, encoding: Encoding) -> Result<Body, Setback> {
        let timeout = self
            .request
            .time_left()
            .map(|left| format!("&timeoutSeconds={}", left.as_secs().saturating_add(1)));
        let bounds = format!("resourceVersion={position}{}", timeout.unwrap_or_default());
        let sent = tokio::time::timeout(ANSWER_TIMEOUT, self.request.send(shard, (&[], &bounds), None));
        let response = sent.await.unwrap_or(Err(Setback::Passing))?;
        let is_alike = Encoding::of_response(response.headers()) == Some(encoding);
        is_alike.then(|| response.into_body()).ok_or(Setback::Final)
    }
}
