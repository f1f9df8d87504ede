//! `limits.bufferMemoryMiB`: one budget for the request and response bodies that the gate has in memory.
//!
//! Each `BudgetUse` has its own ceiling, so that the use that is cheapest to refuse is refused first. The gate's
//! `server::unread` disconnects stalled clients to make room.

mod intake;

use std::{
    num::NonZeroU16,
    sync::{
        Arc, LazyLock, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use http::Extensions;
use http_body::Body as _;
use intake::Intake;
use tokio::time::{Instant, sleep};

use crate::http::{Body, BodyObserver, BoxError, MAX_BODY_BYTES, discard, read_body};

/// A body that declares at most this length is never charged, so that others' uploads cannot block a Lease update.
pub const FREE_BODY_BYTES: usize = 16 << 10;
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
const MAX_WAIT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub enum BudgetUse {
    /// A copy of a request's body, for sending it again.
    Replay,
    /// The part of a request's body that an HTTP/2 client may send within its initial flow-control window.
    Upload,
    /// An `Upload` whose request is held. Takes no further memory, but a lower ceiling leaves room for open clusters.
    HeldUpload,
    /// A body that the gate reads whole. Counted separately, because it waits for room while it is charged as `Upload`.
    WholeBody,
}

/// The bytes of a response that have arrived from the shard, and that the client has not yet read.
pub trait ReadAhead: Send + Sync {
    /// The number of buffered bytes. `None` if the body is waiting for the shard, or has been discarded.
    fn measure(&self) -> Option<usize>;

    /// Drops the buffered bytes and abandons the response, whose body then fails.
    fn discard(&self);
}

/// A response extension through which the memory sweep measures, and can discard, a response that may be long.
#[derive(Clone)]
pub struct LongResponse(pub Weak<dyn ReadAhead>);

/// A request extension: the number of bytes reserved for the request as an `Upload`.
#[derive(Clone, Copy)]
pub struct UploadBytes(pub usize);

#[derive(Debug, thiserror::Error)]
#[error("bodies have used up the gate's limits.bufferMemoryMiB")]
pub struct NoRoom;

pub struct Budget {
    limit: usize,
    /// Replays and uploads.
    in_transit: AtomicUsize,
    held: AtomicUsize,
    whole: AtomicUsize,
    /// The bytes of responses that their clients have not read, as of the last sweep.
    pub unread: AtomicUsize,
    pub intake: Intake,
}

impl Budget {
    pub const DEFAULT_MIB: NonZeroU16 = NonZeroU16::new(128).unwrap();

    pub fn new(mib: NonZeroU16) -> Arc<Self> {
        let limit = usize::from(mib.get()) << 20;
        Arc::new(Self {
            limit,
            in_transit: 0.into(),
            held: 0.into(),
            whole: 0.into(),
            unread: 0.into(),
            intake: Intake::new(),
        })
    }

    /// The budget of the listener that accepted a request. Other requests share one budget of the default size.
    pub fn of(request: &Extensions) -> &Arc<Self> {
        static DEFAULT: LazyLock<Arc<Budget>> = LazyLock::new(|| Budget::new(Budget::DEFAULT_MIB));
        Self::of_listener(request).unwrap_or_else(|| &DEFAULT)
    }

    pub(crate) fn of_listener(request: &Extensions) -> Option<&Arc<Self>> {
        request.get()
    }

    /// The counter that `purpose` is charged to, and the ceiling for that purpose.
    fn share(&self, purpose: BudgetUse) -> (&AtomicUsize, usize) {
        let sixteenth = self.limit / 16;
        match purpose {
            BudgetUse::Replay => (&self.in_transit, 4 * sixteenth),
            BudgetUse::Upload => (&self.in_transit, 12 * sixteenth),
            BudgetUse::HeldUpload => (&self.held, 11 * sixteenth),
            BudgetUse::WholeBody => (&self.whole, 2 * sixteenth),
        }
    }

    fn reserved(&self) -> usize {
        self.in_transit.load(Relaxed) + self.whole.load(Relaxed)
    }

    pub fn used(&self) -> usize {
        self.reserved() + self.unread.load(Relaxed)
    }

    pub fn room_for_unread(&self) -> usize {
        self.limit.saturating_sub(self.reserved()).max(self.limit / 8)
    }

    /// `None` if there is no room. A counter's first reservation always fits, so that a small budget lets any body pass.
    pub fn reserve(self: &Arc<Self>, bytes: usize, purpose: BudgetUse) -> Option<Reservation> {
        let (counter, most) = self.share(purpose);
        let grow = |reserved: usize| Some(reserved + bytes).filter(|sum| *sum <= most || reserved == 0);
        counter.fetch_update(Relaxed, Relaxed, grow).ok()?;
        Some(Reservation { budget: self.clone(), purpose, bytes })
    }

    /// Waits for room, then reads a whole body, which stays charged until the last clone of the bytes is dropped.
    pub async fn read_body(self: &Arc<Self>, body: Body) -> Result<Bytes, BoxError> {
        let size = body.size_hint().upper().unwrap_or(u64::MAX).min(MAX_BODY_BYTES as u64) as usize;
        if size <= FREE_BODY_BYTES {
            return read_body(body, MAX_BODY_BYTES).await;
        }
        let began = Instant::now();
        let mut reservation = loop {
            match self.reserve(size, BudgetUse::WholeBody) {
                Some(reservation) => break reservation,
                None if began.elapsed() > MAX_WAIT => {
                    discard(body);
                    return Err(NoRoom.into());
                }
                None => sleep(RETRY_INTERVAL).await,
            }
        };
        let bytes = read_body(body, MAX_BODY_BYTES).await?;
        reservation.shrink_to(bytes.len());
        Ok(Bytes::from_owner(Charged { bytes, _reservation: reservation }))
    }
}

/// Bytes reserved in the budget, and released on drop.
pub struct Reservation {
    budget: Arc<Budget>,
    purpose: BudgetUse,
    bytes: usize,
}

impl Reservation {
    fn shrink_to(&mut self, bytes: usize) {
        let freed = self.bytes.saturating_sub(bytes);
        self.budget.share(self.purpose).0.fetch_sub(freed, Relaxed);
        self.bytes -= freed;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

/// Releases the reservation once the observed body has been read.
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
