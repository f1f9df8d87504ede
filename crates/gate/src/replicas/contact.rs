//! Enforces `state.kubernetes.outOfTouchTimeout` on this replica, and waits it out for replicas that have vanished.
//!
//! A replica serves only for that long after it last confirmed its registration. So whoever sees a registration
//! vanish, and then waits that long, knows that its replica has stopped. Each side reads only its own monotonic clock.

use std::{collections::HashMap, sync::Mutex, time::Duration};

use tokio::time::Instant;
use transport::sync::{Swap, lock};

use super::roster::Member;

/// Allows for clocks that run at different speeds.
const CLOCK_MARGIN: f64 = 1.05;

pub(crate) struct Contact {
    /// `None` if this replica keeps serving however long it cannot reach the store.
    pub(crate) timeout: Option<Duration>,
    own: Swap<Option<Period>>,
    /// By [`Member::id`]: when each replica whose registration has vanished will have stopped serving.
    vanished: Mutex<HashMap<String, Instant>>,
}

/// A time during which this replica has been in touch without a gap, under one registration.
struct Period {
    number: u64,
    member_id: String,
    ends: Instant,
}

impl Contact {
    pub(super) fn new(timeout: Option<Duration>) -> Self {
        Self { timeout, own: None.into(), vanished: Mutex::default() }
    }

    /// The number of the current `Period`. `None` while this replica is out of touch.
    pub(crate) fn contact_period(&self) -> Option<u64> {
        if self.timeout.is_none() {
            return Some(0);
        }
        Option::as_ref(&self.own.peek())
            .filter(|period| Instant::now() < period.ends)
            .map(|period| period.number)
    }

    /// When this replica will be out of touch, unless it is renewed.
    pub(super) fn period_end(&self) -> Option<Instant> {
        Option::as_ref(&self.own.peek()).map(|period| period.ends)
    }

    /// Whether this replica has been in touch under this very registration.
    pub(super) fn has_served_as(&self, own: &Member) -> bool {
        Option::as_ref(&self.own.peek()).is_some_and(|period| period.member_id == own.id())
    }

    /// Records that `own` was registered at some moment after `asked`, and that the state has been read since.
    pub(super) fn renew(&self, own: &Member, asked: Instant) {
        let number = Option::as_ref(&self.own.peek()).map_or(0, |period| {
            let has_gap = Instant::now() >= period.ends || period.member_id != own.id();
            period.number + u64::from(has_gap)
        });
        self.own.set(self.timeout.map(|timeout| Period {
            number,
            member_id: own.id(),
            ends: asked + timeout,
        }));
    }

    /// Notes that a registration has been deleted or replaced, perhaps while its process runs.
    pub(super) fn note_gone(&self, member: &Member) {
        if let Some(timeout) = member.registration.out_of_touch_timeout {
            self.note_missing(
                member.id(),
                if member.registration.has_left { Duration::ZERO } else { timeout },
            );
        }
    }

    /// Notes that the replica `id` has no registration now, and may serve for `timeout` more.
    pub(super) fn note_missing(&self, id: String, timeout: Duration) {
        lock(&self.vanished).entry(id).or_insert_with(|| Instant::now() + timeout.mul_f64(CLOCK_MARGIN));
    }

    pub(crate) fn until_vanished_stop(&self) -> Duration {
        let last = lock(&self.vanished).values().max().copied();
        last.map(|stop| stop.saturating_duration_since(Instant::now())).unwrap_or_default()
    }

    /// Removes and returns the vanished replicas that have been waited out.
    pub(super) fn take_stopped(&self) -> Vec<String> {
        lock(&self.vanished).extract_if(|_, stop| *stop <= Instant::now()).map(|(id, _)| id).collect()
    }
}
