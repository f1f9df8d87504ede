//! `limits.bufferMemoryMiB`: one budget for the request and response bodies that the gate has in memory.
//!
//! Each use has its own point at which it gives way, so that what costs least is given up first: a copy for a retry,
//! then a body that can wait to be read, then a new upload. `unread` cuts stalled readers to make room for all of them.

use std::{
    sync::{
        Arc, LazyLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use http::Extensions;
use http_body::Body as _;

use super::{ClientConnection, intake::Intake};
use crate::{
    config::Limits,
    http::{Body, BodyObserver, BoxError, MAX_BODY_BYTES, read_body},
};

/// So much of a body is never charged, so that a Lease update does not depend on what others upload.
pub(crate) const FREE_BODY_BYTES: usize = 16 << 10;
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// What memory is reserved for. The number says up to how many quarters of the budget may then be reserved.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    /// A copy of a request's body, for sending it again.
    Replay = 1,
    /// A request's body that the gate reads whole.
    WholeBody = 2,
    /// The part of a request's body that an HTTP/2 client may send without being asked.
    Upload = 3,
}

pub(crate) struct Budget {
    limit: usize,
    reserved: AtomicUsize,
    /// The bytes of responses that wait for their readers, as of the last sweep.
    pub(super) unread: AtomicUsize,
    pub(crate) intake: Intake,
}

impl Budget {
    pub(super) fn new(limits: &Limits) -> Arc<Self> {
        let limit = usize::from(limits.buffer_memory_mib.get()) << 20;
        Arc::new(Self { limit, reserved: 0.into(), unread: 0.into(), intake: Intake::new() })
    }

    /// The budget of the listener that a request came to. All requests that came to none share one of the default size.
    pub(crate) fn of(request: &Extensions) -> &Arc<Self> {
        static DEFAULT: LazyLock<Arc<Budget>> = LazyLock::new(|| Budget::new(&Limits::default()));
        Self::of_listener(request).unwrap_or_else(|| &DEFAULT)
    }

    pub(crate) fn of_listener(request: &Extensions) -> Option<&Arc<Self>> {
        request.get::<Arc<ClientConnection>>().map(|client| &client.tracked.limiter.budget)
    }

    pub(crate) fn used(&self) -> usize {
        self.reserved.load(Relaxed) + self.unread.load(Relaxed)
    }

    /// What is left for unread responses. It is at least a quarter.
    pub(super) fn room_for_unread(&self) -> usize {
        self.limit.saturating_sub(self.reserved.load(Relaxed)).max(self.limit / 4)
    }

    /// `None` if there is no room. The first reservation always fits, so that a small budget still lets any body pass.
    pub(crate) fn reserve(self: &Arc<Self>, bytes: usize, purpose: Purpose) -> Option<Reservation> {
        let most = self.limit / 4 * purpose as usize;
        let grow = |reserved: usize| Some(reserved + bytes).filter(|sum| *sum <= most || reserved == 0);
        self.reserved.fetch_update(Relaxed, Relaxed, grow).ok()?;
        Some(Reservation { budget: self.clone(), bytes })
    }

    /// Waits for room, and then reads a whole body. It is charged until the last clone of the bytes is dropped.
    pub(crate) async fn read_body(self: &Arc<Self>, body: Body) -> Result<Bytes, BoxError> {
        let size = body.size_hint().upper().unwrap_or(u64::MAX).min(MAX_BODY_BYTES as u64) as usize;
        if size <= FREE_BODY_BYTES {
            return read_body(body, MAX_BODY_BYTES).await;
        }
        let mut reservation = loop {
            match self.reserve(size, Purpose::WholeBody) {
                Some(reservation) => break reservation,
                None => tokio::time::sleep(RETRY_INTERVAL).await,
            }
        };
        let bytes = read_body(body, MAX_BODY_BYTES).await?;
        reservation.shrink_to(bytes.len());
        Ok(Bytes::from_owner(Charged { bytes, _reservation: reservation }))
    }
}

/// A part of the budget, which returns to it when this is dropped.
pub(crate) struct Reservation {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Reservation {
    fn shrink_to(&mut self, bytes: usize) {
        let freed = self.bytes.saturating_sub(bytes);
        self.budget.reserved.fetch_sub(freed, Relaxed);
        self.bytes -= freed;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

/// As the observer of a body, a reservation lasts until that body has been read.
impl BodyObserver for Reservation {
    fn on_data(&mut self, _: &[u8]) {}

    fn on_end(&mut self, _: bool) {
        self.shrink_to(0);
    }
}

struct Charged {
    bytes: Bytes,
    _reservation: Reservation,
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
