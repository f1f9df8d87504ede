//! Enforces `state.kubernetes.outOfTouchTimeout` on this replica, and waits it out for replicas that have vanished.
//!
//! A replica takes writes only for that long after it last confirmed its registration. So whoever sees a registration
//! vanish, and then waits that long, knows that its replica has stopped. Each side reads only its own monotonic clock.

use std::{sync::Mutex, time::Duration};

use tokio::time::Instant;
use transport::sync::lock;

use super::roster::Member;

/// Allows for clocks that run at different speeds.
const CLOCK_MARGIN: f64 = 1.05;

pub(crate) struct Contact {
    /// `None` if this replica keeps taking writes however long it cannot reach the store.
    pub(crate) timeout: Option<Duration>,
    own: Mutex<Option<Period>>,
    /// The time by which every replica that has vanished will have stopped taking writes.
    vanished_stop: Mutex<Instant>,
}

/// A time during which this replica has been in touch without a gap, under one registration.
struct Period {
    number: u64,
    registration_uid: Option<String>,
    ends: Instant,
}

impl Contact {
    pub(super) fn new(timeout: Option<Duration>) -> Self {
        Self { timeout, own: Mutex::default(), vanished_stop: Instant::now().into() }
    }

    /// The number of the current `Period`. `None` while this replica is out of touch.
    pub(crate) fn contact_period(&self) -> Option<u64> {
        if self.timeout.is_none() {
            return Some(0);
        }
        lock(&self.own).as_ref().filter(|period| Instant::now() < period.ends).map(|period| period.number)
    }

    /// Records that `own` was registered at some moment after `asked`, and that the state has been read since.
    pub(crate) fn renew(&self, own: &Member, asked: Instant) {
        let mut period = lock(&self.own);
        let uid = &own.metadata.uid;
        let number = period.as_ref().map_or(0, |period| {
            let has_gap = Instant::now() >= period.ends || period.registration_uid != *uid;
            period.number + u64::from(has_gap)
        });
        *period = self.timeout.map(|timeout| Period {
            number,
            registration_uid: uid.clone(),
            ends: asked + timeout,
        });
    }

    /// Notes that a registration has been deleted or replaced, perhaps while its process runs.
    pub(super) fn note_gone(&self, member: &Member) {
        if !member.registration.has_left {
            self.note_unseen(member);
        }
    }

    /// Notes that a replica with the timeout of `like` may have vanished just now, as during a gap in the watch.
    pub(super) fn note_unseen(&self, like: &Member) {
        if let Some(timeout) = like.registration.out_of_touch_timeout {
            let mut stop = lock(&self.vanished_stop);
            *stop = (*stop).max(Instant::now() + timeout.mul_f64(CLOCK_MARGIN));
        }
    }

    pub(crate) fn until_vanished_stop(&self) -> Duration {
        lock(&self.vanished_stop).saturating_duration_since(Instant::now())
    }
}
