//! Drain: a closed cluster is not ready to copy until every write admitted earlier has its answer.

use std::{
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::join_all;
use http::StatusCode;
use http_body::{Body as _, Frame, SizeHint};
use tokio::{
    sync::{Mutex, OwnedMutexGuard, oneshot},
    time::{sleep, timeout},
};

use super::{ChangeError, Coordinator};
use crate::{
    api::Status,
    message::{Body, Decision, Response, status_response},
    state::{Action, Command, Migration, Phase, Precondition, Refusal},
    traffic::{Ending, Entry, Kind, Ticket},
};

/// How long a write is followed after its client has left. An API server gives up after 60 s.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(90);
/// How long a write's body may still take once the cluster has closed.
const UPLOAD_GRACE: Duration = Duration::from_secs(5);
const STORE_RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Lets a drain give up a write whose body has stalled, which would otherwise block every move. A body
/// that is cut short cannot commit.
pub(super) fn watch_upload(body: Body, ticket: &Ticket) -> Body {
    if body.is_end_stream() { body } else { Body::new(Upload { body, entry: ticket.entry.clone() }) }
}

struct Upload {
    body: Body,
    entry: Arc<Entry>,
}

impl http_body::Body for Upload {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        match Pin::new(&mut self.body).poll_frame(cx) {
            Poll::Pending => self.entry.poll_ending(cx).map(|_| {
                Some(Err(axum::Error::new("the cluster closed for a migration before the body had arrived")))
            }),
            ready => ready,
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// In a write's extensions. While a lower layer postpones the write, its time as an orphan does not run.
#[derive(Clone, Default)]
pub(crate) struct Postponement(Arc<Mutex<()>>);

impl Postponement {
    pub(crate) fn begin(&self) -> Option<OwnedMutexGuard<()>> {
        self.0.clone().try_lock_owned().ok()
    }
}

/// Sees a write through, even if its client leaves. A cancelled write may still commit, at a moment
/// that the gate would never learn.
pub(super) async fn see_through(
    write: impl Future<Output = Response> + Send + 'static,
    (ticket, postponement): (Ticket, Postponement),
) -> Response {
    let (mut sender, receiver) = oneshot::channel();
    tokio::spawn(async move {
        let abandoned = async {
            sender.closed().await;
            drop(postponement.0.lock().await);
            sleep(ORPHAN_TIMEOUT).await;
        };
        let response = tokio::select! {
            biased;
            response = write => response,
            () = abandoned => return,
        };
        drop(ticket);
        let _ = sender.send(response);
    });
    receiver.await.unwrap_or_else(|_| {
        let message = "the gate lost track of the request, which the shard may or may not have processed";
        Decision::Failed.mark(status_response(&Status::new(StatusCode::BAD_GATEWAY, message)))
    })
}

impl Coordinator {
    /// Makes a published `Draining` record `Migrating` once its writes are done, unless it changes first.
    pub(super) async fn drain(self: Arc<Self>, draining: Arc<Migration>) {
        let writes = self.entries_of(&draining.cluster, |entry| entry.kind == Kind::Write);
        let mut finished = pin!(join_all(writes.iter().map(|write| write.finished())));
        if timeout(UPLOAD_GRACE, &mut finished).await.is_err() {
            if self.snapshot().state.migrations.get(&draining.cluster) != Some(&draining) {
                return;
            }
            writes.iter().for_each(|write| write.end(Ending::Changed));
            finished.await;
        }
        let command = Command {
            cluster: draining.cluster.clone().into(),
            owner: draining.owner.clone(),
            precondition: Precondition::ETags(vec![draining.etag()]),
            action: Action::Drained,
        };
        while let Err(ChangeError::Failed(_)) = self.execute(command.clone(), "the gate".into()).await {
            sleep(STORE_RETRY_INTERVAL).await;
        }
    }

    /// Waits until a migration that has been started is `Migrating`.
    pub(crate) async fn drained(
        &self,
        started: &Migration,
        limit: Duration,
    ) -> Result<Arc<Migration>, ChangeError> {
        let cluster = &started.cluster;
        let settled = async {
            loop {
                let changed = self.changed.notified();
                let current = self.snapshot().state.migrations.get(cluster).cloned();
                match current.filter(|current| current.started_at == started.started_at) {
                    Some(current) if current.phase == Phase::Draining => changed.await,
                    Some(current) if current.phase == Phase::Migrating => return Ok(current),
                    _ => {
                        let message =
                            format!("cluster \"{cluster}\" was reopened while it drained; do not copy it");
                        return Err(Refusal::Conflict(message).into());
                    }
                }
            }
        };
        timeout(limit, settled).await.unwrap_or_else(|_| {
            let writes = self.entries_of(cluster, |entry| entry.kind == Kind::Write).len();
            Err(ChangeError::StillDraining { cluster: cluster.clone(), writes, limit })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{api::Scope, traffic::Traffic};

    #[tokio::test(start_paused = true)]
    async fn an_orphan_is_given_up_only_once_it_has_been_at_the_shard_for_its_time() {
        let (ticket, postponement) =
            (Traffic::default().register(Scope::Unnamed, Kind::Write, 0), Postponement::default());
        let (entry, postponed, began) =
            (ticket.entry.clone(), postponement.begin(), tokio::time::Instant::now());
        let write = async {
            sleep(2 * ORPHAN_TIMEOUT).await;
            drop(postponed);
            std::future::pending().await
        };
        assert!(timeout(Duration::from_secs(1), see_through(write, (ticket, postponement))).await.is_err());
        entry.finished().await;
        assert_eq!(began.elapsed(), 3 * ORPHAN_TIMEOUT);
    }
}
