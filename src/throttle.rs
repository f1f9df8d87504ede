//! Spaces out what every request would otherwise do, such as logging the same failure.

use std::time::Duration;

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};

const LOG_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) struct Throttle(DefaultDirectRateLimiter);

impl Default for Throttle {
    fn default() -> Self {
        Self::every(LOG_INTERVAL)
    }
}

impl Throttle {
    pub(crate) fn every(interval: Duration) -> Self {
        Self(RateLimiter::direct(Quota::with_period(interval).expect("the interval is not zero")))
    }

    /// True at most once in each interval.
    pub(crate) fn is_due(&self) -> bool {
        self.0.check().is_ok()
    }
}
