//! HTTP/2 connections, which requests share.
//!
//! A connection at the server's limit queues further streams, and watches hold theirs for an hour. So
//! streams are counted here, from before a request is sent until its response body is dropped.
//!
//! This uses h2 directly. hyper's client can report a GOAWAY with the same error for a request that the server may have
//! processed as for a request that the server has refused.

use std::{
    future::poll_fn,
    num::NonZeroU32,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Waker},
    time::Duration,
};

use arc_swap::ArcSwap;
use bytes::Bytes;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use h2::{
    Ping, PingPong,
    client::{Builder, SendRequest},
};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use wire::framing::http2::FRAME_HEADER_BYTES;

use super::{Pool, SendError, Socket, http1, side::SideConnections, transfer};
use crate::{
    http::{BoxError, MAX_HEADER_BYTES, Request, Response, coalesce},
    sync::thread_number,
};

/// The limit on streams per connection, even if the server allows more.
const MAX_STREAMS: usize = 1000;
/// With this many streams a connection counts as busy, and other threads open their own.
const BUSY_STREAMS: usize = 8;
/// Bounds what is buffered for a client that has stopped reading. Two whole list frames, so that no frame is split.
const STREAM_WINDOW: u32 = 2 * LARGE_FRAME_BYTES;
/// Bounds how much of an upload h2 buffers while the server reads slowly.
const SEND_BUFFER_BYTES: usize = 32 << 10;
/// HTTP/2's default frame size. h2's buffer grows to one frame, and each unread watch event keeps its buffer alive.
pub(super) const SMALL_FRAME_BYTES: u32 = 16 << 10;
/// The frame size for lists. With large frames, a Go server fills its TLS records and packets. The gate passes such a
/// frame on as eight small ones, which with their headers fill exactly two writes of `coalesce`.
pub(super) const LARGE_FRAME_BYTES: u32 = 8 * (SMALL_FRAME_BYTES - FRAME_HEADER_BYTES as u32);
/// Larger than all stream windows together, so that stalled readers never block other streams. h2 also derives from
/// this its allowance for small unread frames, which watches are full of.
const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
/// An unanswered stream is not reset before this age, even if its client has left. A server closes a connection on
/// which many streams are reset before it has handled them, and that fails every request on the connection.
const MIN_STREAM_LIFE: Duration = Duration::from_millis(500);
/// Replaces `MIN_STREAM_LIFE` once `EARLY_RESETS` is used up, because a flooded server lags.
const MIN_STREAM_LIFE_IN_A_FLOOD: Duration = Duration::from_secs(10);
/// How many cancelled streams of one connection get the shorter `MIN_STREAM_LIFE`.
const EARLY_RESETS: Quota = Quota::per_second(NonZeroU32::MIN).allow_burst(NonZeroU32::new(8).unwrap());

struct Connection {
    sender: SendRequest<Bytes>,
    /// The thread that opened the connection. If that is a worker, the connection's task runs there too.
    thread: usize,
    streams: AtomicUsize,
    /// The server's limit on streams, as last seen.
    limit: Arc<AtomicUsize>,
    early_resets: DefaultDirectRateLimiter,
    side: SideConnections,
}

impl Connection {
    /// `None` once the connection takes no more streams.
    fn sender(&self) -> Option<SendRequest<Bytes>> {
        let mut sender = self.sender.clone();
        let readiness = sender.poll_ready(&mut Context::from_waker(Waker::noop()));
        matches!(readiness, std::task::Poll::Ready(Ok(()))).then_some(sender)
    }

    fn reserve(self: &Arc<Self>) -> Option<Stream> {
        // The server frees a stream a moment after the gate does, hence the margin.
        let limit = self.limit.load(Relaxed).min(MAX_STREAMS);
        let usable = limit - limit / 10;
        self.streams
            .fetch_update(Relaxed, Relaxed, |streams| (streams < usable).then_some(streams + 1))
            .ok()?;
        let permit = StreamPermit(self.clone());
        Some(Stream { sender: self.sender()?, permit })
    }
}

/// Connections that take new streams. A connection that is removed from here closes after its last stream.
pub(super) struct Connections {
    open: ArcSwap<Vec<Arc<Connection>>>,
    frame_bytes: u32,
    growing: Arc<Semaphore>,
}

impl Connections {
    pub(super) fn new(frame_bytes: u32) -> Self {
        Self { open: ArcSwap::default(), frame_bytes, growing: Semaphore::new(1).into() }
    }

    /// Reserves a stream, if possible on one of this thread's own connections.
    pub(super) fn reserve(&self) -> Option<Stream> {
        let open = self.open.load();
        let thread = thread_number();
        let find = |is_own| {
            open.iter()
                .filter(|connection| (connection.thread == thread) == is_own)
                .find_map(Connection::reserve)
        };
        find(true).or_else(|| find(false))
    }

    /// The permit to open an extra connection. With more than one, slow handshakes would lead to many more connections
    /// than there are workers.
    pub(super) fn try_growth_permit(&self) -> Option<OwnedSemaphorePermit> {
        self.growing.clone().try_acquire_owned().ok()
    }

    pub(super) fn clear(&self) {
        self.open.store(Arc::default());
    }

    /// Starts HTTP/2 on `stream` and reserves its first stream. The connection joins the set only if `is_current` still
    /// holds after the handshake.
    pub(super) async fn add(
        &self,
        (stream, cut): (Socket, CancellationToken),
        thread: usize,
        ping_interval: Duration,
        is_current: impl Fn() -> bool,
    ) -> Result<Stream, BoxError> {
        let (stream, flusher) = coalesce::split(stream);
        let (sender, mut driver) = Builder::new()
            .enable_push(false)
            .initial_max_send_streams(0)
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(self.frame_bytes)
            .max_send_buffer_size(SEND_BUFFER_BYTES)
            // h2 limits a header block's frames to this size divided by the frame size, but Go sends headers in small
            // frames whatever is allowed. So scale the limit with the frame size.
            .max_header_list_size(MAX_HEADER_BYTES as u32 * (self.frame_bytes.div_ceil(SMALL_FRAME_BYTES)))
            .max_concurrent_reset_streams(MAX_STREAMS)
            // No limit: h2 counts late frames for cancelled streams as errors, over the connection's whole life.
            .max_local_error_reset_streams(None)
            .handshake(stream)
            .await?;
        // Poll for the server's SETTINGS: h2 does not signal them, and a guessed limit could overfill the connection.
        while driver.max_concurrent_send_streams() == 0 {
            tokio::select! {
                result = &mut driver => return Err(result.map_or_else(Into::into, |()| "it closed the connection".into())),
                () = sleep(Duration::from_millis(1)) => {}
            }
        }
        let limit = Arc::new(AtomicUsize::new(driver.max_concurrent_send_streams()));
        let connection = Arc::new(Connection {
            sender: sender.clone(),
            thread,
            streams: 1.into(),
            limit: limit.clone(),
            early_resets: RateLimiter::direct(EARLY_RESETS),
            side: SideConnections::new(cut.clone()),
        });
        let pings = driver.ping_pong().ok_or("the connection cannot be pinged")?;
        tokio::spawn(async move {
            flusher.begin();
            let driven = flusher.drive(poll_fn(|cx| {
                limit.store(driver.max_concurrent_send_streams(), Relaxed);
                Pin::new(&mut driver).poll(cx)
            }));
            // The affected requests get an error of their own, both when the driver fails and when it is dropped.
            tokio::select! {
                biased;
                _ = driven => {}
                () = until_ping_fails(pings, ping_interval) => cut.cancel(),
            }
        });
        self.open.rcu(|known| {
            let open = known.iter().filter(|other| other.sender().is_some());
            open.chain(is_current().then_some(&connection)).cloned().collect::<Vec<_>>()
        });
        Ok(Stream { sender, permit: StreamPermit(connection) })
    }
}

/// Pings the server, and returns when a ping fails or is not answered within half of `interval`.
async fn until_ping_fails(mut pings: PingPong, interval: Duration) {
    loop {
        sleep(interval).await;
        if !matches!(timeout(interval / 2, pings.ping(Ping::opaque())).await, Ok(Ok(_))) {
            return;
        }
    }
}

/// Counts one stream against its connection's limit until it is dropped.
pub(super) struct StreamPermit(Arc<Connection>);

impl StreamPermit {
    /// How long after its start a cancelled stream is kept open, unless the response comes sooner.
    pub(super) fn life_if_cancelled(&self) -> Duration {
        if self.0.early_resets.check().is_ok() { MIN_STREAM_LIFE } else { MIN_STREAM_LIFE_IN_A_FLOOD }
    }
}

impl Drop for StreamPermit {
    fn drop(&mut self) {
        self.0.streams.fetch_sub(1, Relaxed);
    }
}

/// One reserved stream.
pub(super) struct Stream {
    sender: SendRequest<Bytes>,
    permit: StreamPermit,
}

impl Stream {
    pub(super) fn is_on_busy_connection_of_other_thread(&self) -> bool {
        self.permit.0.thread != thread_number() && self.permit.0.streams.load(Relaxed) >= BUSY_STREAMS
    }

    /// An idle HTTP/1.1 connection to use in place of this stream.
    pub(super) fn side_connection(&self, pool: &Arc<Pool>) -> Option<http1::Connection> {
        let Connection { side, thread, .. } = &*self.permit.0;
        let idle = side.take();
        if idle.is_none() && *thread == thread_number() {
            side.note_miss(pool);
        }
        idle
    }

    pub(super) fn is_cut(&self) -> bool {
        self.permit.0.side.cut.is_cancelled()
    }

    pub(super) fn send(self, request: Request) -> impl Future<Output = Result<Response, SendError>> {
        transfer::exchange(self.sender, self.permit, request)
    }
}
