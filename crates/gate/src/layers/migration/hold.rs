//! The hold: a request that would get 503 waits, with its body unread, for its cluster to reopen.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use http::{Extensions, Version};
use http_body::Body as _;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use transport::budget::{Budget, BudgetUse, Reservation, UploadBytes};
use wire::Scope;

use super::replaceable_body;
use crate::{
    migration::traffic::{EndReason, Ticket},
    server::ClientConnection,
};

const BODY_TIMEOUT: Duration = Duration::from_secs(10);
/// How long to wait after reading a body, so that a client's close that was queued behind the body is noticed.
const CLOSE_DELAY: Duration = Duration::from_millis(10);
/// How often to check whether a held request's client has left. Without the check, clients that time out and retry
/// would fill the hold queue with abandoned requests.
const DEPARTURE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Limits the number of held requests.
#[derive(Default)]
pub(super) struct HoldQueue {
    held: AtomicUsize,
}

impl HoldQueue {
    pub(super) fn len(&self) -> usize {
        self.held.load(Relaxed)
    }

    /// Takes a slot whose deadline is `limit` from now. `None` if `capacity` requests are already held, or held bodies
    /// have used up their part of the memory budget.
    pub(super) fn enter(
        &self,
        scope: Scope,
        request: &Extensions,
        capacity: u32,
        limit: Duration,
    ) -> Option<HoldSlot<'_>> {
        let _upload = match request.get() {
            Some(UploadBytes(bytes)) => Some(Budget::of(request).reserve(*bytes, BudgetUse::HeldUpload)?),
            None => None,
        };
        self.held
            .fetch_update(Relaxed, Relaxed, |held| (held < capacity as usize).then_some(held + 1))
            .ok()?;
        let entered = Instant::now();
        Some(HoldSlot {
            hold_queue: self,
            scope,
            entered,
            deadline: entered + limit,
            has_read_body: false,
            _upload,
        })
    }
}

/// One request's slot in the hold queue. Its deadline stays the same even if the cluster reopens and closes again.
pub(super) struct HoldSlot<'a> {
    hold_queue: &'a HoldQueue,
    /// The cluster that the request waits for.
    pub(super) scope: Scope,
    pub(super) entered: Instant,
    deadline: Instant,
    has_read_body: bool,
    _upload: Option<Reservation>,
}

impl Drop for HoldSlot<'_> {
    fn drop(&mut self) {
        self.hold_queue.held.fetch_sub(1, Relaxed);
    }
}

impl HoldSlot<'_> {
    /// Waits for the cluster to change. Returns `false` at the deadline, or if the client has left.
    pub(super) async fn wait<B: 'static>(&mut self, ticket: Ticket, request: &mut http::Request<B>) -> bool {
        let client = http1_client(request);
        let departure = async {
            while !has_left(&client) {
                sleep(DEPARTURE_CHECK_INTERVAL).await;
            }
        };
        tokio::select! {
            ending = timeout_at(self.deadline, ticket.ending()) => ending == Ok(EndReason::Changed),
            () = departure, if client.is_some() => false,
        }
    }

    /// Whether the client of a released request is still connected, so that the request may be sent.
    pub(super) async fn is_still_wanted<B: 'static>(&mut self, request: &mut http::Request<B>) -> bool {
        if request.version() < Version::HTTP_2
            && !self.has_read_body
            && replaceable_body(request).is_some_and(|body| !body.is_end_stream())
        {
            if !self.buffer_body(request).await {
                return false;
            }
            sleep(CLOSE_DELAY).await;
        }
        // Yield, so that hyper sees a stream reset that arrived together with the release.
        tokio::task::yield_now().await;
        !has_left(&http1_client(request))
    }

    /// Reads the request's whole body into memory, once. Returns `false` if the body is too slow or too large.
    pub(super) async fn buffer_body<B: 'static>(&mut self, request: &mut http::Request<B>) -> bool {
        let budget = Budget::of(request.extensions()).clone();
        let Some(body) = replaceable_body(request).filter(|_| !self.has_read_body) else { return true };
        let Ok(Ok(bytes)) = timeout(BODY_TIMEOUT, budget.read_body(std::mem::take(body))).await else {
            return false;
        };
        *body = bytes.into();
        self.has_read_body = true;
        true
    }
}

/// The connection to check for a close, on HTTP/1.1 only. There, hyper cannot see a close until the body has been read.
/// On HTTP/2, hyper drops the request's future when its client leaves.
fn http1_client<B>(request: &http::Request<B>) -> Option<Arc<ClientConnection>> {
    request.extensions().get().filter(|_| request.version() < Version::HTTP_2).cloned()
}

fn has_left(client: &Option<Arc<ClientConnection>>) -> bool {
    client.as_ref().is_some_and(|client| client.socket.is_closed())
}
