//! Keeps a failure that repeats with every request from flooding the log.

use std::{num::NonZeroU32, time::Duration};

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};

const INTERVAL: Duration = Duration::from_secs(10);

/// Allows one log line per `INTERVAL`, on average.
pub struct LogThrottle(DefaultDirectRateLimiter);

impl Default for LogThrottle {
    fn default() -> Self {
        Self::with_burst(NonZeroU32::MIN)
    }
}

impl LogThrottle {
    /// Allows a burst of `lines` after a quiet period.
    pub fn with_burst(lines: NonZeroU32) -> Self {
        Self(RateLimiter::direct(
            Quota::with_period(INTERVAL).expect("the interval is not zero").allow_burst(lines),
        ))
    }

    pub fn is_due(&self) -> bool {
        self.0.check().is_ok()
    }
}
