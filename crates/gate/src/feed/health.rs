//! Restarts a background task when it fails, and tracks its health for `shardgate status` and the metrics.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::anyhow;
use tokio::time::{Instant, sleep};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::warn;
use transport::{sync::lock, throttle::LogThrottle};

const FIRST_PAUSE: Duration = Duration::from_millis(200);
/// The longest pause between attempts. It is short, because a cluster may be moving in the meantime.
const MAX_PAUSE: Duration = Duration::from_secs(4);

/// How a supervised task is doing. The task reports progress with `confirm`.
pub(crate) struct Health {
    started: Instant,
    report: Mutex<HealthReport>,
}

#[derive(Clone, Default)]
pub(crate) struct HealthReport {
    /// The task is known to have applied every change made before this moment.
    confirmed: Option<Instant>,
    /// Whether the current attempt has proved to work, so that its failure resets the backoff.
    is_steady: bool,
    /// The latest failure, if there has been one since the last `confirm`.
    pub(crate) problem: Option<String>,
    pub(crate) failures: u64,
}

impl HealthReport {
    pub(crate) fn has_synced(&self) -> bool {
        self.confirmed.is_some()
    }
}

impl Health {
    /// Repeats `attempt` until `stop`, and logs `complaint` while it fails. Each attempt is a new task that inherits no
    /// state, so even a panic costs only a pause.
    pub(crate) fn supervise<F: Future<Output = anyhow::Result<Infallible>> + Send + 'static>(
        complaint: &'static str,
        stop: CancellationToken,
        attempt: impl Fn(Arc<Self>) -> F + Send + 'static,
    ) -> Arc<Self> {
        let health = Arc::new(Self { started: Instant::now(), report: Mutex::default() });
        let this = health.clone();
        tokio::spawn(stop.run_until_cancelled_owned(async move {
            let mut pause = FIRST_PAUSE;
            let log_throttle = LogThrottle::default();
            loop {
                let ended = AbortOnDropHandle::new(tokio::spawn(attempt(this.clone()))).await;
                let Err(error) = ended.unwrap_or_else(|panic| Err(anyhow!(panic)));
                let problem = format!("{error:#}");
                if log_throttle.is_due() {
                    warn!(problem, behind = ?this.behind(), "{complaint}; trying again");
                }
                pause = if this.fail(problem) { FIRST_PAUSE } else { MAX_PAUSE.min(pause * 2) };
                sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
            }
        }));
        health
    }

    pub(crate) fn report(&self) -> HealthReport {
        lock(&self.report).clone()
    }

    /// An upper bound on the task's lag. Even a healthy feed confirms only at the end of each watch.
    pub(crate) fn behind(&self) -> Duration {
        lock(&self.report).confirmed.unwrap_or(self.started).elapsed()
    }

    /// Records that the task is up to date as of `as_of`. `is_steady` also resets the backoff; pass `false` after a
    /// mere list, since the watch may still fail.
    pub(crate) fn confirm(&self, as_of: Instant, is_steady: bool) {
        let mut report = lock(&self.report);
        report.confirmed = Some(as_of);
        report.problem = None;
        report.is_steady |= is_steady;
    }

    /// Records a failure, and returns whether the attempt had been steady.
    fn fail(&self, problem: String) -> bool {
        let mut report = lock(&self.report);
        report.problem = Some(problem);
        report.failures += 1;
        std::mem::take(&mut report.is_steady)
    }
}
