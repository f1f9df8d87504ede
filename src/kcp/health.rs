//! How the follower is doing, for `status` and the metrics.

use std::{sync::Mutex, time::Duration};

use tokio::time::Instant;

use crate::sync::lock;

pub(crate) struct Health {
    started: Instant,
    report: Mutex<Report>,
}

#[derive(Clone, Default)]
pub(crate) struct Report {
    /// The last moment of which it is known that every change before it is in force.
    confirmed: Option<Instant>,
    /// Since then.
    pub(crate) problem: Option<String>,
    pub(crate) failures: u64,
    pub(crate) objects: usize,
}

impl Report {
    pub(crate) fn has_synced(&self) -> bool {
        self.confirmed.is_some()
    }
}

impl Health {
    pub(super) fn new() -> Self {
        Self { started: Instant::now(), report: Mutex::default() }
    }

    pub(crate) fn report(&self) -> Report {
        lock(&self.report).clone()
    }

    /// At most this far. A silent watch proves nothing until it has ended.
    pub(crate) fn behind(&self) -> Duration {
        lock(&self.report).confirmed.unwrap_or(self.started).elapsed()
    }

    pub(super) fn confirm(&self, as_of: Instant) {
        let mut report = lock(&self.report);
        (report.confirmed, report.problem) = (Some(as_of), None);
    }

    pub(super) fn count(&self, objects: usize) {
        lock(&self.report).objects = objects;
    }

    pub(super) fn fail(&self, problem: String) {
        let mut report = lock(&self.report);
        (report.problem, report.failures) = (Some(problem), report.failures + 1);
    }
}
