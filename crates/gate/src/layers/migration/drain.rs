//! Makes writes drainable: the gate waits for each write's response, and can abort a write whose upload has stalled.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http_body::{Body as _, Frame, SizeHint};
use tokio::{
    runtime::Handle,
    sync::{Mutex, OwnedMutexGuard},
    time::sleep,
};
use tracing::Instrument;
use transport::http::{Body, Response};

use crate::migration::{
    AdmittedWrite,
    traffic::{Ticket, TrackedRequest},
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

type Answered<E> = BoxFuture<'static, Result<Response, E>>;

/// Runs a write to completion even if its client leaves, because a cancelled write could still commit unnoticed.
pub(super) async fn run_to_completion<E: Send + 'static>(
    answered: Answered<E>,
    (write, postponement): (AdmittedWrite, Postponement),
) -> Result<Response, E> {
    let mut running = RunningWrite(Some((answered, write, postponement)));
    poll_fn(move |cx| {
        // Take the write out while polling, so that after a panic it is dropped instead of resumed as an orphan.
        let (mut answered, write, postponement) =
            running.0.take().expect("a future is not polled after its end");
        let Poll::Ready(result) = answered.as_mut().poll(cx) else {
            running.0 = Some((answered, write, postponement));
            return Poll::Pending;
        };
        write.conclude(&result);
        Poll::Ready(result)
    })
    .await
}

/// A write that has no response yet. If dropped, the write continues as an orphan in its own task.
struct RunningWrite<E: Send + 'static>(Option<(Answered<E>, AdmittedWrite, Postponement)>);

impl<E: Send + 'static> Drop for RunningWrite<E> {
    fn drop(&mut self) {
        let (Some((answered, write, postponement)), Ok(runtime)) = (self.0.take(), Handle::try_current())
        else {
            return;
        };
        let orphan = async move {
            let abandoned = async {
                drop(postponement.0.lock().await);
                sleep(ORPHAN_TIMEOUT).await;
            };
            tokio::select! {
                biased;
                result = answered => write.conclude(&result),
                () = abandoned => write.give_up(),
            }
        };
        runtime.spawn(orphan.in_current_span());
    }
}

#[cfg(test)]
mod tests {
    use config::MigrationSettings;
    use tokio::time::timeout;
    use wire::{Scope, ShardKind};

    use super::*;
    use crate::migration::{
        Coordinator, Setup,
        store::OpenedStore,
        traffic::{RequestKind, Traffic},
    };

    #[tokio::test(start_paused = true)]
    async fn an_orphan_is_given_up_only_once_it_has_been_at_the_shard_for_its_time() {
        let topology = crate::migration::state::example_topology(ShardKind::Kcp);
        let setup = Setup::new(MigrationSettings::default(), [].into(), None);
        let coordinator = Coordinator::start(topology, setup.into(), OpenedStore::memory(), None).unwrap();
        let ticket = Traffic::default().register(
            Scope::Cluster("team".parse().unwrap()),
            RequestKind::Write,
            0,
            false,
        );
        let postponement = Postponement::default();
        let entry = ticket.entry.clone();
        let postponed = postponement.begin();
        let began = tokio::time::Instant::now();
        let write = async {
            sleep(2 * ORPHAN_TIMEOUT).await;
            drop(postponed);
            std::future::pending::<crate::respond::Answer>().await
        };
        assert!(
            timeout(
                Duration::from_secs(1),
                run_to_completion(Box::pin(write), (AdmittedWrite::new(ticket, &coordinator), postponement))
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
