//! Limits reading from shards between two memory sweeps (the gate's `server::unread`), which may run late under load.

use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

use tokio::sync::Notify;

/// The least that may be read between two sweeps, so that responses keep flowing even when the budget is full.
const MIN_ALLOWANCE: usize = 8 << 20;
const UNLIMITED: isize = isize::MAX;

/// How many more bytes may be read from shards before the next sweep.
pub struct Intake {
    allowance: AtomicIsize,
    /// Notified when the allowance runs out, to trigger an early sweep.
    pub used_up: Notify,
}

impl Intake {
    pub(super) fn new() -> Self {
        Self { allowance: UNLIMITED.into(), used_up: Notify::new() }
    }

    /// Sets the allowance until the next sweep. `None` lifts the limit, for when no response is waiting for its client.
    pub fn allow(&self, bytes: Option<usize>) {
        self.allowance.store(bytes.map_or(UNLIMITED, |bytes| bytes.max(MIN_ALLOWANCE) as isize), Relaxed);
    }

    pub(crate) fn spend(&self, bytes: usize) {
        let spend = |left| (left != UNLIMITED).then(|| left - bytes as isize);
        if self
            .allowance
            .fetch_update(Relaxed, Relaxed, spend)
            .is_ok_and(|left| (1..=bytes as isize).contains(&left))
        {
            self.used_up.notify_one();
        }
    }

    pub(crate) fn is_used_up(&self) -> bool {
        self.allowance.load(Relaxed) <= 0
    }
}
