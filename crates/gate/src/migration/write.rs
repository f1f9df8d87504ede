//! The end of a write: whether its answer may reach the client, and whether it might yet commit.
//!
//! A drain waits only for answers. A write that has ended without one, by a timeout or a broken connection, no longer
//! blocks the drain, yet can still commit after the cluster has been copied.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::Duration,
};

use api::UnknownWrites;
use http::StatusCode;
use tokio::time::Instant;
use transport::{http::Response, sync::lock};
use wire::{ClusterName, Scope, Status, status_response};

use super::{ActiveState, AdmissionRequest, Coordinator, state::Snapshot, traffic::Ticket};
use crate::respond::Decision;

/// An API server's default request timeout, after which an unanswered write can no longer commit.
const COMMIT_PERIOD: Duration = Duration::from_secs(60);
const MAX_REMEMBERED: usize = 65_536;

/// What must still hold when a shard has accepted a write, for its client to be told so.
pub(crate) struct Acknowledgement {
    /// Weak, so that a write which hangs does not keep the state folder locked.
    coordinator: Weak<Coordinator>,
    scope: Scope,
    /// The state that admitted the write, and the [`Coordinator::contact_period`] at that time.
    admitted_by: Arc<ActiveState>,
    period: u64,
}

impl Acknowledgement {
    pub(super) fn new(coordinator: &Arc<Coordinator>, request: &AdmissionRequest<'_>, period: u64) -> Self {
        Self {
            coordinator: Arc::downgrade(coordinator),
            scope: request.scope.clone(),
            admitted_by: request.active.clone(),
            period,
        }
    }

    /// Returns the response for the client: the shard's, or 504 if the cluster may have left that shard.
    pub(crate) fn confirm(self, response: Response) -> Response {
        let Some(coordinator) = self.coordinator.upgrade().filter(|_| response.status().is_success()) else {
            return response;
        };
        let cause = if coordinator.contact_period() != Some(self.period) {
            "this replica of the gate has been out of touch with its store, and the cluster may have moved meanwhile"
        } else if !coordinator.is_active(&self.admitted_by) && self.has_moved(&coordinator.snapshot()) {
            "the cluster has moved to another shard since the write was sent"
        } else {
            return response;
        };
        let message = format!("{cause}, so the write may or may not last");
        Decision::Failed.mark(status_response(&Status::new(StatusCode::GATEWAY_TIMEOUT, message)))
    }

    fn has_moved(&self, now: &ActiveState) -> bool {
        let before = &*self.admitted_by;
        match (before.locate(&self.scope), now.locate(&self.scope)) {
            (Ok(from), Ok(to)) => before.is_other_shard(from.shard, now, to.shard),
            _ => false,
        }
    }
}

/// A write that a drain waits for.
pub(crate) struct AdmittedWrite {
    pub(crate) ticket: Ticket,
    /// Weak, as in [`Acknowledgement`].
    coordinator: Weak<Coordinator>,
}

impl AdmittedWrite {
    pub(crate) fn new(ticket: Ticket, coordinator: &Arc<Coordinator>) -> Self {
        Self { ticket, coordinator: Arc::downgrade(coordinator) }
    }

    /// Releases the write from any drain. An error is that of a service beneath an embedded layer, such as a timeout.
    pub(crate) fn conclude<E>(self, result: &Result<Response, E>) {
        // After a 502 or 504 the write may still commit, whether the gate, a load balancer or the shard sent it.
        let is_unanswered = |response: &Response| {
            matches!(response.status(), StatusCode::BAD_GATEWAY | StatusCode::GATEWAY_TIMEOUT)
                && response.extensions().get() != Some(&Decision::Injected)
        };
        if result.as_ref().map_or(true, is_unanswered) {
            self.give_up();
        }
    }

    /// Ends a write that has no answer. It is logged before its ticket drops, so the log is complete when a drain ends.
    pub(crate) fn give_up(self) {
        if let Some(coordinator) =
            self.coordinator.upgrade().filter(|_| !self.ticket.entry.is_incomplete.load(Relaxed))
        {
            lock(&coordinator.unanswered).note(self.ticket.entry.scope.clone());
        }
    }
}

/// The writes of the last `COMMIT_PERIOD` that have ended without an answer, oldest first.
#[derive(Default)]
pub(super) struct UnknownWriteLog {
    recent: VecDeque<(Instant, Scope)>,
    /// When the newest write that was evicted from `recent` ended. Its cluster is lost, so it counts for every cluster.
    overflowed: Option<Instant>,
}

impl UnknownWriteLog {
    fn note(&mut self, scope: Scope) {
        self.forget_old();
        if self.recent.len() == MAX_REMEMBERED {
            self.overflowed = self.recent.pop_front().map(|(at, _)| at);
        }
        self.recent.push_back((Instant::now(), scope));
    }

    /// `vanished_stop` is how much longer a replica whose registration has vanished may take writes.
    pub(super) fn of_cluster(
        &mut self,
        snapshot: &Snapshot,
        cluster: &ClusterName,
        vanished_stop: Option<Duration>,
    ) -> UnknownWrites {
        self.forget_old();
        let own = self.recent.iter().filter(|(_, scope)| snapshot.may_reach(scope, cluster));
        let ended = Vec::from_iter(self.overflowed.into_iter().chain(own.map(|(at, _)| *at)));
        let commits_for = ended.last().map(|at| COMMIT_PERIOD.saturating_sub(at.elapsed()));
        let seconds_left = commits_for.max(vanished_stop).unwrap_or_default().as_secs_f64();
        UnknownWrites { count: ended.len(), seconds_left, silent_replicas: 0 }
    }

    fn forget_old(&mut self) {
        self.recent.drain(..self.recent.partition_point(|(at, _)| at.elapsed() >= COMMIT_PERIOD));
        self.overflowed.take_if(|at| at.elapsed() >= COMMIT_PERIOD);
    }
}
