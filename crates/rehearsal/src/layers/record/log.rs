//! The exchanges of one run, as they happen.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use gate::layers::fault::{Match, Subject};
use transport::sync::lock;
use wire::Verb;

use super::{End, Exchange};

/// The most requests open at once, to bound the gate's memory when a client leaks requests.
pub(super) const MAX_OPEN: usize = 2000;

/// The recording of one run. The record layer writes it, and the player reads it.
pub(crate) struct Log {
    began: Instant,
    /// The matches of the scenario's `expect` and `require` steps. `has_seen` takes an index into this list.
    awaited: Vec<Match>,
    /// Set during a migration, when a dropped exchange counts as `Broken`, not `Left`. The recorder cannot otherwise
    /// tell a tunnel that the gate cut from one that the client closed.
    pub(crate) is_migrating: AtomicBool,
    entries: Mutex<Entries>,
}

#[derive(Default)]
struct Entries {
    exchanges: Vec<Exchange>,
    total: u64,
    open: usize,
    matches: Vec<MatchedRequests>,
}

/// For one awaited match: when a request last fitted it, and the ids of the open watches that fit it.
#[derive(Clone, Default)]
struct MatchedRequests {
    last_request: Option<Duration>,
    watches: Vec<u64>,
}

impl Entries {
    fn position(&self, id: u64) -> Option<usize> {
        self.exchanges.binary_search_by_key(&id, |exchange| exchange.id).ok()
    }
}

impl Log {
    pub(crate) fn new(awaited: Vec<Match>) -> Arc<Self> {
        let entries =
            Entries { matches: vec![MatchedRequests::default(); awaited.len()], ..Entries::default() };
        Arc::new(Self { began: Instant::now(), awaited, is_migrating: false.into(), entries: entries.into() })
    }

    pub(crate) fn now(&self) -> Duration {
        self.began.elapsed()
    }

    /// How many requests there have been, and how many are open.
    pub(crate) fn counts(&self) -> (u64, usize) {
        let entries = lock(&self.entries);
        (entries.total, entries.open)
    }

    /// Runs `use_them` under the log's lock, which blocks requests. The closure may remove exchanges that have ended.
    pub(crate) fn with_exchanges<T>(&self, use_them: impl FnOnce(&mut Vec<Exchange>) -> T) -> T {
        use_them(&mut lock(&self.entries).exchanges)
    }

    /// Whether a request that fits an awaited match was made at `since` or later, or such a watch is open.
    pub(crate) fn has_seen(&self, awaited: usize, since: Duration) -> bool {
        let entries = lock(&self.entries);
        let matched = &entries.matches[awaited];
        let is_served = |id: &u64| entries.position(*id).is_some_and(|at| entries.exchanges[at].is_served());
        matched.last_request.is_some_and(|at| at >= since) || matched.watches.iter().any(is_served)
    }

    pub(super) fn begin(self: &Arc<Self>, exchange: Exchange, subject: &Subject) -> Arc<OpenExchange> {
        let mut entries = lock(&self.entries);
        entries.total += 1;
        entries.open += 1;
        let id = entries.total;
        let began = self.now();
        for (matched, _) in entries.matches.iter_mut().zip(&self.awaited).filter(|(_, m)| m.fits(subject)) {
            matched.last_request = Some(began);
            matched.watches.extend((exchange.verb == Verb::Watch).then_some(id));
        }
        entries.exchanges.push(Exchange { id, began, ..exchange });
        Arc::new(OpenExchange { log: self.clone(), id })
    }
}

/// An exchange that is under way. Dropping it before `end` records that the client left, except during a migration.
pub(super) struct OpenExchange {
    log: Arc<Log>,
    pub(super) id: u64,
}

impl OpenExchange {
    /// Calls `change` with the exchange and the current time.
    pub(super) fn update(&self, change: impl FnOnce(&mut Exchange, Duration)) {
        let mut entries = lock(&self.log.entries);
        if let Some(at) = entries.position(self.id) {
            change(&mut entries.exchanges[at], self.log.now());
        }
    }

    /// Records how the exchange ended. Later calls do nothing.
    pub(super) fn end(&self, how: End) {
        let mut entries = lock(&self.log.entries);
        let Some(at) = entries.position(self.id).filter(|at| entries.exchanges[*at].end.is_none()) else {
            return;
        };
        entries.exchanges[at].end = Some((self.log.now(), how));
        entries.open -= 1;
        entries.matches.iter_mut().for_each(|matched| matched.watches.retain(|id| *id != self.id));
    }
}

impl Drop for OpenExchange {
    fn drop(&mut self) {
        self.end(if self.log.is_migrating.load(Ordering::Relaxed) { End::Broken } else { End::Left });
    }
}
