//! Measures the memory of responses that clients have not read, and cuts the longest-stalled to stay within budget.
//!
//! A response is buffered in two places: the read-ahead from the shard, and the chunks that hyper has not yet sent. The
//! periodic sweep measures a response only after it has handed hyper a chunk, so an idle watch costs nothing.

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
/// A client counts as stalled once it has read nothing for this long.
const STALL: Duration = Duration::from_millis(100);
/// How far unread responses may exceed the budget before even clients that are not stalled are cut.
const SLACK_BYTES: usize = 32 << 20;

/// Counts the bytes of one response that hyper holds.
pub(super) struct Meter {
    source: Weak<dyn ReadAhead>,
    connection: Arc<TrackedConnection>,
    is_http1: bool,
    handed: AtomicUsize,
    /// The bytes of `handed` that hyper has sent or discarded.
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

    /// Wraps a chunk so that it counts as unsent until hyper drops it.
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

/// The responses that the next sweep adds to its list. `None` while no sweep task runs.
#[derive(Default)]
pub(super) struct UnreadResponses(Mutex<Option<Vec<Listed>>>);

struct Listed {
    meter: Weak<Meter>,
    /// `Meter::sent` at the last sweep. `since` is when that count last changed.
    sent: usize,
    since: Instant,
}

/// The unread bytes of one response, as a sweep has measured them.
struct Backlog {
    meter: Arc<Meter>,
    since: Instant,
    read_ahead: Option<usize>,
    unsent: usize,
}

impl Listed {
    /// `None` takes the response off the list: it has no unread bytes, or `Meter::count` has listed it again.
    fn measure(&mut self, now: Instant) -> Option<Backlog> {
        let meter = self.meter.upgrade()?;
        // Clear the flag first, so that a concurrent chunk is either seen here or lists the response again.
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

/// Cuts stalled responses until the others fit the budget. Returns the unread bytes that remain.
fn fit(mut backlogs: Vec<Backlog>, now: Instant, limiter: &ConnectionLimiter) -> usize {
    let room = limiter.budget.room_for_unread();
    let mut total: usize =
        backlogs.iter().map(|backlog| backlog.unsent + backlog.read_ahead.unwrap_or(0)).sum();
    if total <= room {
        return total;
    }
    backlogs.sort_by_key(|backlog| backlog.since);
    // Only closing a connection frees hyper's chunks, and that harms its other streams. So discard read-ahead first.
    let mut unsent: usize = backlogs.iter().map(|backlog| backlog.unsent).sum();
    for Backlog { meter, read_ahead, unsent: own, since } in backlogs {
        // Spare a client that may only be slow, unless even the slack is used up.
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
