//! Hold: a request that would get 503 waits for its cluster to reopen, its body unread.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use http::Version;
use http_body::Body as _;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep, timeout, timeout_at},
};

use super::replaceable_body;
use crate::{
    http::{Body, MAX_BODY_BYTES, read_body},
    migration::traffic::{EndReason, Ticket},
    server::ClientConnection,
};

/// The memory for the buffered bodies of all released HTTP/1.1 requests together.
const BODY_BUDGET_BYTES: usize = 64 << 20;
/// A body of a known size up to this is exempt from the budget, so that a Lease update never queues behind slow
/// uploads.
const SMALL_BODY_BYTES: u64 = 64 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);
/// After the body has been read, the time allowed for a client's close that was queued behind it to be noticed.
const CLOSE_DELAY: Duration = Duration::from_millis(10);
/// How often to check whether a held request's client has left. Without the check, clients that time out and retry
/// would fill the hold queue with abandoned requests.
const DEPARTURE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Limits the number of held requests, and the memory for their bodies.
pub(super) struct HoldQueue {
    held: AtomicUsize,
    body_bytes: Arc<Semaphore>,
}

impl HoldQueue {
    pub(super) fn new() -> Self {
        Self { held: AtomicUsize::new(0), body_bytes: Arc::new(Semaphore::new(BODY_BUDGET_BYTES)) }
    }

    /// Takes a slot whose deadline is `limit` from now. `None` if `capacity` requests are already held.
    pub(super) fn enter(&self, capacity: u32, limit: Duration) -> Option<HoldSlot<'_>> {
        self.held
            .fetch_update(Relaxed, Relaxed, |held| (held < capacity as usize).then_some(held + 1))
            .ok()?;
        Some(HoldSlot { hold_queue: self, deadline: Instant::now() + limit, has_read_body: false })
    }
}

/// One request's slot in the hold queue. Its deadline stays the same even if the cluster reopens and closes again.
pub(super) struct HoldSlot<'a> {
    hold_queue: &'a HoldQueue,
    deadline: Instant,
    has_read_body: bool,
}

impl Drop for HoldSlot<'_> {
    fn drop(&mut self) {
        self.hold_queue.held.fetch_sub(1, Relaxed);
    }
}

impl HoldSlot<'_> {
    /// Waits for the cluster to change. Returns `true` if it changed before the deadline and the client is still
    /// connected, so that the request should go through admission again.
    pub(super) async fn wait<B: 'static>(&mut self, ticket: Ticket, request: &mut http::Request<B>) -> bool {
        // hyper drops an HTTP/2 request's future when its client leaves. On HTTP/1.1 it cannot see the close until the
        // body has been read.
        let is_http1 = request.version() < Version::HTTP_2;
        let client = request.extensions().get::<Arc<ClientConnection>>().filter(|_| is_http1).cloned();
        let has_left = || client.as_ref().is_some_and(|client| client.socket.is_closed());
        let departure = async {
            while !has_left() {
                sleep(DEPARTURE_CHECK_INTERVAL).await;
            }
        };
        let ending = tokio::select! {
            ending = timeout_at(self.deadline, ticket.ending()) => ending,
            () = departure, if client.is_some() => return false,
        };
        if ending != Ok(EndReason::Changed) {
            return false;
        }
        if is_http1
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
        !has_left()
    }

    /// Reads the request's whole body into memory, once. Returns `false` if the body is too slow or too large.
    pub(super) async fn buffer_body<B: 'static>(&mut self, request: &mut http::Request<B>) -> bool {
        let Some(body) = replaceable_body(request).filter(|_| !self.has_read_body) else { return true };
        let Ok(Some(bytes)) = timeout(BODY_TIMEOUT, self.read_body(std::mem::take(body))).await else {
            return false;
        };
        (*body, self.has_read_body) = (bytes.into(), true);
        true
    }

    async fn read_body(&self, body: Body) -> Option<Bytes> {
        let size = body.size_hint().upper().unwrap_or(u64::MAX).min(MAX_BODY_BYTES as u64);
        if size <= SMALL_BODY_BYTES {
            return read_body(body, MAX_BODY_BYTES).await.ok();
        }
        let mut permit = self.hold_queue.body_bytes.clone().acquire_many_owned(size as u32).await.ok()?;
        let bytes = read_body(body, MAX_BODY_BYTES).await.ok()?;
        Some(Bytes::from_owner(Budgeted { _permit: permit.split(bytes.len())?, bytes }))
    }
}

/// A buffered body that returns its share of the memory budget when the last clone of the bytes is dropped.
struct Budgeted {
    bytes: Bytes,
    _permit: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Budgeted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
