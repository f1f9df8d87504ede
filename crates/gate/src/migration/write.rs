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

use super::{Coordinator, state::Snapshot, traffic::Ticket};
use crate::respond::Decision;

/// An API server's default request timeout, after which an unanswered write can no longer commit.
const COMMIT_PERIOD: Duration = Duration::from_secs(60);
const MAX_REMEMBERED: usize = 65_536;

/// A write that is on its way to a shard.
pub(crate) struct AdmittedWrite {
    pub(crate) ticket: Ticket,
    /// Weak, so that a write which hangs does not keep the state folder locked.
    coordinator: Weak<Coordinator>,
    /// The [`Coordinator::contact_period`] in which the write was admitted.
    period: u64,
}

impl AdmittedWrite {
    pub(crate) fn new(ticket: Ticket, coordinator: &Arc<Coordinator>, period: u64) -> Self {
        Self { ticket, coordinator: Arc::downgrade(coordinator), period }
    }

    /// Returns the response for the client, and releases the write from any drain.
    pub(crate) fn conclude(self, response: Response) -> Response {
        let has_lost_touch = self
            .coordinator
            .upgrade()
            .is_some_and(|coordinator| coordinator.contact_period() != Some(self.period));
        if has_lost_touch && response.status().is_success() {
            let message = "this replica of the gate has been out of touch with its store, and the cluster may have moved \
                           meanwhile, so the write may or may not last";
            return Decision::Failed
                .mark(status_response(&Status::new(StatusCode::GATEWAY_TIMEOUT, message)));
        }
        // After a 502 or 504 the write may still commit, whether the gate, a load balancer or the shard sent it.
        let is_unanswered =
            matches!(response.status(), StatusCode::BAD_GATEWAY | StatusCode::GATEWAY_TIMEOUT);
        if is_unanswered && response.extensions().get() != Some(&Decision::Injected) {
            self.give_up();
        }
        response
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
