//! The watch and event actions. While faults are enabled, every watch is split into events here, so that a fault that
//! is added later can act on it between two events.

use std::{collections::VecDeque, future::pending, sync::Arc};

use bytes::Bytes;
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio::{
    sync::watch::Receiver,
    time::{Instant, sleep_until},
};
use transport::http::Body;
use wire::{
    ResourceVersion, Status,
    event::{Event, EventType},
    splitter::{Piece, Splitter, Wire},
};

use super::{
    Fault, Subject,
    action::{EndWatch, EventAction, FaultAction, How, WatchAction},
    generations::Generations,
    history::VersionTimeline,
    registry::{BudgetClaim, List},
    shape::broken,
};

/// Once this much is queued, the gate stops reading from the shard until delayed events have been sent.
const MAX_QUEUED_BYTES: usize = 4 << 20;
/// The bytes counted for each queue entry in addition to its content.
const OVERHEAD: usize = 256;

type Chunks = BoxStream<'static, Result<Bytes, axum::Error>>;

/// The context of a watch request, from which `filter` starts once the response arrives.
pub(super) struct WatchContext {
    pub(super) subject: Subject,
    pub(super) faults: Receiver<List>,
    /// The serial number of the newest fault that the watch has been matched against.
    pub(super) last_matched_serial: u64,
    /// The claim of the watch action that matched the request, if any.
    pub(super) claim: Option<BudgetClaim>,
    pub(super) generations: Generations,
    pub(super) timeline: VersionTimeline,
}

impl WatchContext {
    pub(super) fn filter(mut self, wire: Wire, body: Body) -> Body {
        let claim = self.claim.take();
        let mut watch = Watch {
            position: self.subject.info.resource_version.clone(),
            context: self,
            wire,
            source: Some(body.into_data_stream().boxed()),
            failure: None,
            splitter: Splitter::new(wire),
            queue: VecDeque::new(),
            queued_bytes: 0,
            endings: Vec::new(),
            stalls: Vec::new(),
        };
        claim.into_iter().for_each(|claim| watch.adopt(claim));
        let steps = stream::unfold(Some(watch), |watch| async {
            let mut watch = watch?;
            Some(match watch.step().await {
                Step::Send(bytes) => (stream::iter([Ok(bytes)]).left_stream(), Some(watch)),
                Step::Finish(rest) => (rest.right_stream(), None),
            })
        });
        Body::from_stream(steps.flatten())
    }
}

/// What a watch sends next: one piece, or its last chunks.
enum Step {
    Send(Bytes),
    Finish(Chunks),
}

/// An open watch, and the faults that are acting on it.
struct Watch {
    context: WatchContext,
    wire: Wire,
    /// `None` once the shard's side has ended.
    source: Option<Chunks>,
    failure: Option<axum::Error>,
    splitter: Splitter,
    /// All events share one queue, so that none overtakes a delayed event.
    queue: VecDeque<Queued>,
    queued_bytes: usize,
    endings: Vec<WatchEnd>,
    stalls: Vec<Arc<Fault>>,
    /// The last resourceVersion that the client has.
    position: Option<ResourceVersion>,
}

/// An event, or other bytes of the stream, waiting to be sent to the client.
#[derive(Clone)]
struct Queued {
    bytes: Bytes,
    is_change: bool,
    version: Option<ResourceVersion>,
    delay: Option<(Instant, Arc<Fault>)>,
}

impl Queued {
    fn is_due(&self) -> bool {
        self.delay.as_ref().is_none_or(|(due, fault)| *due <= Instant::now() || fault.ended.is_cancelled())
    }
}

/// An `endWatch` action that is waiting for its deadline or its number of events.
struct WatchEnd {
    claim: BudgetClaim,
    action: EndWatch,
    deadline: Option<Instant>,
}

impl WatchEnd {
    fn is_due(&self) -> bool {
        self.action.after_events == Some(0) || self.deadline.is_some_and(|due| due <= Instant::now())
    }
}

impl Watch {
    async fn step(&mut self) -> Step {
        loop {
            self.update_faults();
            if let Some(index) = self.endings.iter().position(WatchEnd::is_due) {
                let mut ending = self.endings.remove(index);
                if ending.claim.try_reserve() {
                    return Step::Finish(self.end(ending));
                }
                continue;
            }
            if !self.stalls.is_empty() {
                self.wait(false).await;
                continue;
            }
            if let Some(queued) = self.queue.pop_front_if(|queued| queued.is_due()) {
                return Step::Send(self.deliver(queued));
            }
            let has_room = self.queued_bytes < MAX_QUEUED_BYTES;
            match if has_room { self.splitter.next_piece() } else { Ok(None) } {
                Ok(Some(piece)) => self.enqueue(piece).await,
                Ok(None) if self.source.is_none() && self.queue.is_empty() => {
                    let rest =
                        stream::iter(Some(self.splitter.rest()).filter(|rest| !rest.is_empty()).map(Ok));
                    let failure = stream::iter(self.failure.take()).then(|_| broken());
                    return Step::Finish(rest.chain(failure).boxed());
                }
                Ok(None) => self.wait(has_room).await,
                Err(error) => {
                    tracing::warn!(%error, audit_id = self.context.subject.audit_id, "a watch was cut");
                    return Step::Finish(stream::once(broken()).boxed());
                }
            }
        }
    }

    /// Waits until anything that `step` looks at may have changed. It reads from the shard only if `reads` is set.
    async fn wait(&mut self, reads: bool) {
        let delay = self.queue.front().and_then(|queued| queued.delay.as_ref());
        // Wake when the fault that blocks the queue ends or, unless the watch is stalled, when a delayed event is due.
        let (obstacle, due) = match self.stalls.first() {
            Some(stall) => (Some(stall), None),
            None => (delay.map(|(_, fault)| fault), delay.map(|(due, _)| *due)),
        };
        let deadline = self.endings.iter().filter_map(|ending| ending.deadline).chain(due).min();
        let source = self.source.as_mut().filter(|_| reads);
        let chunk = tokio::select! {
            Ok(()) = self.context.faults.changed() => return,
            () = if_any(obstacle.map(|fault| fault.ended.cancelled())) => return,
            () = if_any(deadline.map(sleep_until)) => return,
            chunk = if_any(source.map(StreamExt::next)) => chunk,
        };
        match chunk {
            Some(Ok(chunk)) => self.splitter.push(&chunk),
            end => (self.source, self.failure) = (None, end.and_then(Result::err)),
        }
    }

    /// Drops the faults that have ended, and matches this watch once against each new watch action.
    fn update_faults(&mut self) {
        self.endings.retain(|ending| !ending.claim.fault.ended.is_cancelled());
        self.stalls.retain(|fault| !fault.ended.is_cancelled());
        let faults = self.context.faults.borrow_and_update().clone();
        for fault in
            &faults[faults.partition_point(|fault| fault.serial <= self.context.last_matched_serial)..]
        {
            self.context.last_matched_serial = fault.serial;
            if matches!(fault.action, FaultAction::Watch(_))
                && fault.matcher.fits(&self.context.subject)
                && let Some(claim) = fault.claim_or_defer()
            {
                self.adopt(claim);
            }
        }
    }

    fn adopt(&mut self, mut claim: BudgetClaim) {
        match claim.fault.action.clone() {
            FaultAction::Watch(WatchAction::End(action)) => {
                let after = action.after.or(action.after_events.is_none().then(Default::default));
                self.endings.push(WatchEnd {
                    claim,
                    deadline: after.map(|after| Instant::now() + after),
                    action,
                });
            }
            _ => self.stalls.extend(claim.try_reserve().then(|| claim.fire(&self.context.subject))),
        }
    }

    fn end(&mut self, WatchEnd { claim, action, .. }: WatchEnd) -> Chunks {
        let fault = claim.fire(&self.context.subject);
        let close_frame = stream::iter(self.wire.close_frame().map(Ok));
        match action.how {
            How::Close => close_frame.boxed(),
            How::Reset => stream::once(broken()).boxed(),
            How::Expire => {
                let event = self.wire.error_event(&Status::too_old(self.position.as_ref()));
                // A WebSocket client closes by a message to the shard, so keep reading the shard's side to see it end.
                let source =
                    self.source.take().filter(|_| action.linger && matches!(self.wire, Wire::WebSocket(_)));
                let linger = async move {
                    if action.linger {
                        fault.ended.run_until_cancelled(if_any(source.map(StreamExt::count))).await;
                    }
                };
                stream::iter([Ok(event)])
                    .chain(stream::once(linger).filter_map(|()| async { None }))
                    .chain(close_frame)
                    .boxed()
            }
        }
    }

    async fn enqueue(&mut self, Piece { bytes, event }: Piece) {
        let is_change = event.as_ref().is_some_and(|event| event.kind.is_change());
        let version = event.as_ref().and_then(|event| event.object.version());
        // Keep initial ADDED events out of the timeline: they carry each object's version, not the shard's latest.
        let is_news = event.as_ref().is_some_and(|event| {
            event.kind != EventType::Added || !self.context.subject.info.begins_with_state
        });
        version.iter().filter(|_| is_news).for_each(|version| self.context.timeline.note(version));
        let mut queued = Queued { bytes, is_change, version, delay: None };
        let mut copies = 1;
        if let Some(event) = event {
            match choose(&self.context, &event).await {
                Some((EventAction::Drop, _)) => copies = 0,
                Some((EventAction::Duplicate, _)) => copies = 2,
                Some((EventAction::Delay(by), fault)) => queued.delay = Some((Instant::now() + by, fault)),
                None => {}
            }
            self.context.generations.note(&event);
        }
        if copies > 0 && (queued.delay.is_some() || !self.queue.is_empty()) {
            // Copy, because a slice would keep the splitter's whole buffer alive, uncounted by `queued_bytes`.
            queued.bytes = Bytes::copy_from_slice(&queued.bytes);
        }
        self.queued_bytes += copies * (queued.bytes.len() + OVERHEAD);
        self.queue.extend(std::iter::repeat_n(queued, copies));
    }

    fn deliver(&mut self, queued: Queued) -> Bytes {
        self.queued_bytes -= queued.bytes.len() + OVERHEAD;
        self.position = queued.version.or(self.position.take());
        for left in self.endings.iter_mut().filter_map(|ending| ending.action.after_events.as_mut()) {
            *left -= u64::from(queued.is_change);
        }
        queued.bytes
    }
}

/// Fires the oldest event action that matches this event and has budget, and returns it.
async fn choose(watch: &WatchContext, event: &Event) -> Option<(EventAction, Arc<Fault>)> {
    let faults = watch.faults.borrow().clone();
    let mut is_status_only = None;
    for fault in faults.iter().filter(|fault| !fault.ended.is_cancelled()) {
        let FaultAction::Event(action, filter) = &fault.action else { continue };
        if !filter.picks(event.kind) || !fault.matcher.fits_event(&watch.subject, &event.object) {
            continue;
        }
        if filter.status_only && is_status_only.is_none() {
            is_status_only = Some(Box::pin(watch.generations.is_unchanged(&event.object)).await);
        }
        if (!filter.status_only || is_status_only == Some(true))
            && let Some(claim) = fault.try_claim()
        {
            return Some((*action, claim.fire_on(&watch.subject, Some(event))));
        }
    }
    None
}

/// Awaits the future, or never completes if it is `None`.
async fn if_any<F: Future>(future: Option<F>) -> F::Output {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}

#[cfg(test)]
mod tests;
