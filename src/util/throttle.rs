//! Keeps a failure that repeats with every request from flooding the log.

use std::time::Duration;

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};

const INTERVAL: Duration = Duration::from_secs(10);

/// Allows one log line per `INTERVAL`.
pub(crate) struct LogThrottle(DefaultDirectRateLimiter);

impl Default for LogThrottle {
    fn default() -> Self {
        Self(RateLimiter::direct(Quota::with_period(INTERVAL).expect("the interval is not zero")))
    }
}

impl LogThrottle {
    /// True at most once in each interval.
    pub(crate) fn is_due(&self) -> bool {
        self.0.check().is_ok()
    }
}
