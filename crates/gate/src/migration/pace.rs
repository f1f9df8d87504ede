//! Lets held requests, and the relists after a reopening, reach a shard a few at a time.
//!
//! An API server queues only a few hundred requests of one user, and refuses the rest with 429. Relists have a queue of
//! their own here, so that no write waits behind them.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    sync::oneshot,
    time::{Instant, sleep, timeout},
};
use transport::sync::lock;
use wire::{RequestInfo, Verb};

/// For this long after a reopening, every list counts as a relist.
pub(super) const RELIST_PERIOD: Duration = Duration::from_secs(60);
/// A turn ends after this long even if its request has not, so that slow requests and slow readers hold up nobody.
const MAX_TURN: Duration = Duration::from_secs(2);
/// A request that has waited this long is forwarded without a turn.
const MAX_WAIT: Duration = Duration::from_secs(30);
/// Held requests wake in random order. If they cannot all go at once, the first turn waits until the queue has stopped
/// growing for this long, so that they go in order of arrival.
const GATHER_INTERVAL: Duration = Duration::from_millis(10);
const MAX_GATHER_INTERVALS: usize = 20;

/// The queues of one shard.
pub(crate) struct Pacer {
    held: Arc<Queue>,
    relists: Arc<Queue>,
}

pub(crate) struct Arrival<'a> {
    pub(crate) info: &'a RequestInfo,
    pub(crate) at: Instant,
    /// The number of requests being held, or 0 if this request was not held.
    pub(crate) held_count: usize,
}

impl Pacer {
    /// `None` if `concurrency` is 0.
    pub(super) fn new(concurrency: u16) -> Option<Self> {
        let concurrency = usize::from(concurrency);
        (concurrency > 0)
            .then(|| Self { held: Queue::new(concurrency), relists: Queue::new(concurrency.div_ceil(4)) })
    }

    /// Waits for the request's turn. `None` after `MAX_WAIT`.
    pub(crate) async fn turn(&self, Arrival { info, at, held_count }: Arrival<'_>) -> Option<Turn> {
        let queue = if is_relist(info) { &self.relists } else { &self.held };
        // A late Lease renewal deposes a leader, and a paged list has already cost the shard its earlier pages.
        let is_lease = info.group == "coordination.k8s.io" && info.resource == "leases";
        let is_urgent = is_lease || info.continue_token.is_some();
        queue.turn(u8::from(!is_urgent), at, held_count > queue.most).await
    }

    pub(crate) fn waiting(&self) -> usize {
        [&self.held, &self.relists].iter().map(|queue| lock(&queue.state).waiting.len()).sum()
    }
}

/// Whether the request reads every object of a resource.
pub(super) fn is_relist(info: &RequestInfo) -> bool {
    info.verb == Verb::List || (info.verb == Verb::Watch && info.begins_with_state)
}

/// A request's permit to be at the shard. Dropping it lets the next request go.
pub(crate) struct Turn(oneshot::Sender<Overloaded>);

struct Overloaded;

impl Turn {
    /// Ends the turn after a 429, which halves the queue's concurrency until the queue is empty.
    pub(crate) fn end_overloaded(self) {
        let _ = self.0.send(Overloaded);
    }
}

/// A request's position in the queue: by rank, lowest first, and then by time of arrival.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    rank: u8,
    at: Instant,
    number: u64,
}

pub(crate) struct Queue {
    /// The configured concurrency.
    most: usize,
    state: Mutex<QueueState>,
}

#[derive(Default)]
struct QueueState {
    waiting: BTreeMap<Place, oneshot::Sender<Turn>>,
    joined: u64,
    workers: usize,
    concurrency: usize,
}

impl Queue {
    pub(super) fn new(most: usize) -> Arc<Self> {
        Arc::new(Self { most, state: Mutex::new(QueueState { concurrency: most, ..QueueState::default() }) })
    }

    /// Waits for a turn. `None` after `MAX_WAIT`. See `GATHER_INTERVAL` for `must_gather`.
    pub(super) async fn turn(self: &Arc<Self>, rank: u8, at: Instant, must_gather: bool) -> Option<Turn> {
        let (sender, receiver) = oneshot::channel();
        {
            let mut state = lock(&self.state);
            state.joined += 1;
            let place = Place { rank, at, number: state.joined };
            state.waiting.insert(place, sender);
            if state.workers < state.concurrency {
                state.workers += 1;
                tokio::spawn(self.clone().work(must_gather));
            }
        }
        timeout(MAX_WAIT, receiver).await.ok()?.ok()
    }

    /// Hands out one turn at a time, until no request waits.
    async fn work(self: Arc<Self>, must_gather: bool) {
        for _ in (0..MAX_GATHER_INTERVALS).take_while(|_| must_gather) {
            let before = lock(&self.state).joined;
            sleep(GATHER_INTERVAL).await;
            if lock(&self.state).joined == before {
                break;
            }
        }
        while let Some(waiter) = self.next() {
            let (sender, ended) = oneshot::channel();
            // If the request has been cancelled, the send drops the turn, which ends it at once.
            let _ = waiter.send(Turn(sender));
            if let Ok(Ok(Overloaded)) = timeout(MAX_TURN, ended).await {
                let mut state = lock(&self.state);
                state.concurrency = state.concurrency.div_ceil(2).max(self.most / 8);
            }
        }
    }

    /// The next waiting request. `None` tells the calling worker to exit: the queue is empty, or has too many workers.
    fn next(&self) -> Option<oneshot::Sender<Turn>> {
        let mut state = lock(&self.state);
        let next = if state.workers > state.concurrency { None } else { state.waiting.pop_first() };
        if next.is_none() {
            state.workers -= 1;
            if state.workers == 0 {
                state.concurrency = self.most;
            }
        }
        next.map(|(_, waiter)| waiter)
    }
}
