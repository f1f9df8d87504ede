//! Counts and logs the limits that clients run into.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tracing::warn;
use transport::throttle::LogThrottle;

#[derive(Clone, Copy)]
pub(super) enum Limit {
    Connections,
    Idle,
    HeaderMemory,
    HeaderTimeout,
    Cancellations,
    BufferMemory,
    StalledReader,
}

/// In the order of `Limit`: the metric's label, and the log's message.
const NAMES: [(&str, &str); 7] = [
    ("connections", "refusing connections; raise limits.connections, or the limit on open files"),
    ("resting", "closing connections that have no request, to make room"),
    ("headerMemory", "large headers have used up limits.headerMemoryMiB"),
    ("headerTimeout", "closing connections whose headers take longer than limits.headerTimeout"),
    ("cancellations", "closing connections that cancel requests in a flood"),
    ("bufferMemory", "refusing large uploads, which have used up limits.bufferMemoryMiB"),
    (
        "stalledReader",
        "cutting responses that their clients do not read, to keep within limits.bufferMemoryMiB",
    ),
];

#[derive(Default)]
pub struct LimitCounters([(AtomicU64, LogThrottle); NAMES.len()]);

impl LimitCounters {
    pub(super) fn note(&self, reached: Limit) {
        let (count, log_throttle) = &self.0[reached as usize];
        let (limit, message) = NAMES[reached as usize];
        count.fetch_add(1, Relaxed);
        if log_throttle.is_due() {
            warn!(limit, "{message}");
        }
    }

    pub(crate) fn counts(&self) -> Vec<(&'static str, u64)> {
        NAMES.iter().zip(&self.0).map(|((limit, _), (count, _))| (*limit, count.load(Relaxed))).collect()
    }
}
