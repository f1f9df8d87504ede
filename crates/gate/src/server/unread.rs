//! Measures the memory of responses that wait for their readers, and cuts the longest-stalled to keep within the budget.
//!
//! A response waits in two places: in what has arrived from the shard, and in what hyper has taken and not yet sent. A
//! response is listed for the sweep when it hands hyper a chunk, so an idle watch costs nothing.

use std::{
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use bytes::Bytes;
use tokio::time::{Instant, timeout};
use transport::{
    budget::{LongResponse, ReadAhead},
    sync::lock,
};

use super::{ConnectionLimiter, Limit, limiter::TrackedConnection};

const SWEEP_INTERVAL: Duration = Duration::from_millis(50);
/// A reader is stalled once it has taken nothing for this long.
const STALL: Duration = Duration::from_millis(100);
/// By how much the responses of readers that are not stalled may exceed their room.
const SLACK_BYTES: usize = 32 << 20;

/// Counts the bytes of one response that hyper holds.
pub(super) struct Meter {
    source: Weak<dyn ReadAhead>,
    connection: Arc<TrackedConnection>,
    is_http1: bool,
    handed: AtomicUsize,
    /// The part of `handed` that hyper has dropped.
    sent: AtomicUsize,
    is_listed: AtomicBool,
}

impl Meter {
    pub(super) fn new(
        response: LongResponse,
        connection: Arc<TrackedConnection>,
        is_http1: bool,
    ) -> Arc<Self> {
        Arc::new(Self {
            source: response.0,
            connection,
            is_http1,
            handed: 0.into(),
            sent: 0.into(),
            is_listed: false.into(),
        })
    }

    /// The same bytes, which count until they are dropped.
    pub(super) fn count(self: &Arc<Self>, bytes: Bytes) -> Bytes {
        self.handed.fetch_add(bytes.len(), SeqCst);
        if !self.is_listed.load(SeqCst) && !self.is_listed.swap(true, SeqCst) {
            let limiter = &self.connection.limiter;
            let mut list = lock(&limiter.unread.0);
            if list.is_none() {
                limiter.budget.intake.allow(Some(limiter.budget.room_for_unread() / 2));
                tokio::spawn(sweep_while_any(limiter.clone()));
            }
            list.get_or_insert_default().push(Listed {
                meter: Arc::downgrade(self),
                sent: 0,
                since: Instant::now(),
            });
        }
        Bytes::from_owner(Counted { bytes, meter: self.clone() })
    }
}

struct Counted {
    bytes: Bytes,
    meter: Arc<Meter>,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.meter.sent.fetch_add(self.bytes.len(), SeqCst);
    }
}

/// The responses that have been listed since the last sweep. `None` while no task sweeps.
#[derive(Default)]
pub(super) struct UnreadResponses(Mutex<Option<Vec<Listed>>>);

struct Listed {
    meter: Weak<Meter>,
    /// `Meter::sent` at the last sweep, and since when it has been the same.
    sent: usize,
    since: Instant,
}

/// What a sweep has found of one response.
struct Backlog {
    meter: Arc<Meter>,
    since: Instant,
    read_ahead: Option<usize>,
    unsent: usize,
}

impl Listed {
    /// `None` if nothing waits for the reader, which takes the response off the list.
    fn measure(&mut self, now: Instant) -> Option<Backlog> {
        let meter = self.meter.upgrade()?;
        // Cleared first, so that a chunk which is handed over meanwhile is either seen here or lists the response anew.
        meter.is_listed.store(false, SeqCst);
        let read_ahead = meter.source.upgrade().and_then(|source| source.measure());
        let sent = meter.sent.load(SeqCst);
        let unsent = meter.handed.load(SeqCst) - sent;
        if (unsent == 0 && read_ahead.is_none()) || meter.is_listed.swap(true, SeqCst) {
            return None;
        }
        if std::mem::replace(&mut self.sent, sent) != sent {
            self.since = now;
        }
        Some(Backlog { meter, since: self.since, read_ahead, unsent })
    }
}

async fn sweep_while_any(limiter: Arc<ConnectionLimiter>) {
    let budget = &limiter.budget;
    let mut listed = Vec::new();
    loop {
        let _ = timeout(SWEEP_INTERVAL, budget.intake.used_up.notified()).await;
        {
            let mut new = lock(&limiter.unread.0);
            new.iter_mut().for_each(|new| listed.append(new));
            if listed.is_empty() {
                *new = None;
                budget.intake.allow(None);
                return;
            }
        }
        let mut backlogs = Vec::new();
        let now = Instant::now();
        listed.retain_mut(|listed| listed.measure(now).map(|backlog| backlogs.push(backlog)).is_some());
        let total = fit(backlogs, now, &limiter);
        budget.unread.store(total, SeqCst);
        budget.intake.allow(Some(budget.room_for_unread().saturating_sub(total) / 2));
    }
}

/// Cuts stalled readers until the rest fit the budget. Returns the bytes of that rest.
fn fit(mut backlogs: Vec<Backlog>, now: Instant, limiter: &ConnectionLimiter) -> usize {
    let room = limiter.budget.room_for_unread();
    let mut total: usize =
        backlogs.iter().map(|backlog| backlog.unsent + backlog.read_ahead.unwrap_or(0)).sum();
    if total <= room {
        return total;
    }
    backlogs.sort_by_key(|backlog| backlog.since);
    // What hyper holds is freed only with the connection, whose other streams may be well. So that comes second.
    let mut unsent: usize = backlogs.iter().map(|backlog| backlog.unsent).sum();
    for Backlog { meter, read_ahead, unsent: own, since } in backlogs {
        // A reader that may only be slow is spared, unless responses arrive so fast that there is no time to find out.
        if total <= if now - since >= STALL { room } else { room + SLACK_BYTES } {
            break;
        }
        if let Some(bytes) = read_ahead {
            meter.source.upgrade().inspect(|source| source.discard());
            limiter.limits_reached.note(Limit::StalledReader);
            total -= bytes;
        }
        if meter.is_http1 || unsent > room / 2 {
            if read_ahead.is_none() && !meter.connection.close.is_cancelled() {
                limiter.limits_reached.note(Limit::StalledReader);
            }
            meter.connection.close.cancel();
            total -= own;
            unsent -= own;
        }
    }
    total
}
