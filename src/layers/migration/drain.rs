//! Makes writes drainable: the gate waits for each write's response, and can abort a write whose upload has stalled.

use std::{
    panic::{AssertUnwindSafe, resume_unwind},
    pin::Pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures_util::FutureExt;
use http::StatusCode;
use http_body::{Body as _, Frame, SizeHint};
use tokio::{
    sync::{Mutex, OwnedMutexGuard, oneshot},
    time::sleep,
};
use tracing::Instrument;

use crate::{
    http::{Body, Decision, Response, status_response},
    kubernetes::Status,
    migration::{
        AdmittedWrite,
        traffic::{Ticket, TrackedRequest},
    },
};

/// How long the gate waits for a write's response after its client has left. An API server gives up after 60 s.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(90);

/// Lets a drain abort a write whose body has stalled, which would otherwise block every move. Aborting is safe, because
/// a write with an incomplete body cannot commit.
pub(super) fn abortable_upload(body: Body, ticket: &Ticket) -> Body {
    if body.is_end_stream() { body } else { Body::new(Upload { body, entry: ticket.entry.clone() }) }
}

/// A request body that fails, instead of waiting for more data, once the gate has ended its request.
struct Upload {
    body: Body,
    entry: Arc<TrackedRequest>,
}

impl http_body::Body for Upload {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = match Pin::new(&mut self.body).poll_frame(cx) {
            Poll::Pending => self.entry.poll_ending(cx).map(|_| {
                Some(Err(axum::Error::new("the cluster closed for a migration before the body had arrived")))
            }),
            ready => ready,
        };
        if matches!(frame, Poll::Ready(Some(Err(_)))) {
            self.entry.is_incomplete.store(true, Relaxed);
        }
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// A lock in a write's extensions. A lower layer holds it while delaying the write, and `ORPHAN_TIMEOUT` starts only
/// after its release.
#[derive(Clone, Default)]
pub(crate) struct Postponement(Arc<Mutex<()>>);

impl Postponement {
    pub(crate) fn begin(&self) -> Option<OwnedMutexGuard<()>> {
        self.0.clone().try_lock_owned().ok()
    }
}

/// Runs a write to completion in its own task, even if its client leaves. A cancelled write could still commit, and the
/// gate would never learn when.
pub(super) async fn run_to_completion<E: Send + 'static>(
    answered: impl Future<Output = Result<Response, E>> + Send + 'static,
    (write, postponement): (AdmittedWrite, Postponement),
) -> Result<Response, E> {
    let (mut sender, receiver) = oneshot::channel();
    let task = async move {
        let abandoned = async {
            sender.closed().await;
            drop(postponement.0.lock().await);
            sleep(ORPHAN_TIMEOUT).await;
        };
        let response = tokio::select! {
            biased;
            response = AssertUnwindSafe(answered).catch_unwind() => response,
            () = abandoned => return write.give_up(),
        };
        let outcome = response.map(|result| result.map(|response| write.conclude(response)));
        let _ = sender.send(outcome);
    };
    tokio::spawn(task.in_current_span());
    let Ok(outcome) = receiver.await else {
        let message = "the gate lost track of the request, which the shard may or may not have processed";
        return Ok(Decision::Failed.mark(status_response(&Status::new(StatusCode::BAD_GATEWAY, message))));
    };
    // A panic continues in the request's own task, where a layer above can catch it like any other.
    outcome.unwrap_or_else(|panic| resume_unwind(panic))
}

#[cfg(test)]
mod tests {
    use tokio::time::timeout;

    use super::*;
    use crate::{
        config::{MigrationSettings, ShardKind, Topology},
        kubernetes::Scope,
        migration::{
            Coordinator, Setup,
            state::State,
            store::Store,
            traffic::{RequestKind, Traffic},
        },
    };

    #[tokio::test(start_paused = true)]
    async fn an_orphan_is_given_up_only_once_it_has_been_at_the_shard_for_its_time() {
        let (topology, setup) =
            (Topology::example(ShardKind::Kcp), Setup::new(MigrationSettings::default(), [].into(), None));
        let coordinator =
            Coordinator::start(topology, setup.into(), State::default(), Store::Memory, None).unwrap();
        let (ticket, postponement) = (
            Traffic::default().register(
                Scope::Cluster("team".parse().unwrap()),
                RequestKind::Write,
                0,
                false,
            ),
            Postponement::default(),
        );
        let (entry, postponed, began) =
            (ticket.entry.clone(), postponement.begin(), tokio::time::Instant::now());
        let write = async {
            sleep(2 * ORPHAN_TIMEOUT).await;
            drop(postponed);
            std::future::pending::<crate::http::Answer>().await
        };
        assert!(
            timeout(
                Duration::from_secs(1),
                run_to_completion(write, (AdmittedWrite::new(ticket, &coordinator, 0), postponement))
            )
            .await
            .is_err()
        );
        entry.finished().await;
        assert_eq!(began.elapsed(), 3 * ORPHAN_TIMEOUT);

        let unknown = |cluster: &str| coordinator.unknown_writes(&cluster.parse().unwrap());
        assert_eq!(
            (unknown("team").count, unknown("team").seconds_left, unknown("other").count),
            (1, 60.0, 0)
        );
        sleep(Duration::from_secs(60)).await;
        assert_eq!((unknown("team").count, unknown("team").seconds_left), (0, 0.0));
    }
}
