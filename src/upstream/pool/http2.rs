//! HTTP/2 connections, which requests share.
//!
//! A connection at the server's limit queues further streams, and watches hold theirs for an hour. So
//! streams are counted here, from before a request is sent until its response body is dropped.
//!
//! This is h2 without hyper's client, which can report a GOAWAY for a request that has already gone out, in the
//! same words as for one that the server has turned down.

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

use super::{SendError, Socket, transfer};
use crate::{
    http::{BoxError, MAX_HEADER_BYTES, Request, Response, coalesce},
    util::sync::thread_number,
};

/// However many the server allows.
const MAX_STREAMS: usize = 1000;
/// From this many on, threads would wait for each other at the connection's lock.
const BUSY_STREAMS: usize = 8;
/// Bounds what the gate buffers for a client that has stopped reading.
const STREAM_WINDOW: u32 = 256 << 10;
/// The default. h2's buffer grows to one frame, and each unread event keeps its buffer alive.
pub(super) const SMALL_FRAME_BYTES: u32 = 16 << 10;
/// Go then fills its TLS records and packets.
pub(super) const LARGE_FRAME_BYTES: u32 = STREAM_WINDOW / 2;
/// More than all streams can fill, so that stalled readers never hold up the rest. It also sets h2's
/// allowance for small unread frames, which watches are full of.
const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
/// An unanswered stream lives at least this long, even if its client has left. A server closes a connection on which
/// many streams are reset before it has got to them, under everybody who shares it.
const MIN_STREAM_LIFE: Duration = Duration::from_millis(500);
/// And this long past `EARLY_RESETS`, because a server under a flood lags.
const MIN_STREAM_LIFE_IN_A_FLOOD: Duration = Duration::from_secs(10);
const EARLY_RESETS: Quota = Quota::per_second(NonZeroU32::MIN).allow_burst(NonZeroU32::new(8).unwrap());

struct Connection {
    sender: SendRequest<Bytes>,
    streams: AtomicUsize,
    /// The server's limit on streams, as last seen.
    limit: Arc<AtomicUsize>,
    early_resets: DefaultDirectRateLimiter,
}

impl Connection {
    /// `None` once it takes no more streams.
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

/// Connections that take new streams. One that is dropped from here closes after its last stream.
pub(super) struct Connections {
    open: ArcSwap<Vec<Arc<Connection>>>,
    frame_bytes: u32,
    spreading: Arc<Semaphore>,
}

impl Connections {
    pub(super) fn new(frame_bytes: u32) -> Self {
        Self { open: ArcSwap::default(), frame_bytes, spreading: Semaphore::new(1).into() }
    }

    /// Each thread begins with another connection, since the streams of one share a lock.
    pub(super) fn reserve(&self) -> Option<Stream> {
        let open = self.open.load();
        let (others, from_own) = open.split_at(thread_number().checked_rem(open.len())?);
        from_own.iter().chain(others).find_map(Connection::reserve)
    }

    /// One at a time, or a server with slow handshakes would get many more connections than there are workers.
    pub(super) fn turn_to_spread(&self) -> Option<OwnedSemaphorePermit> {
        self.spreading.clone().try_acquire_owned().ok()
    }

    pub(super) fn usable(&self) -> usize {
        self.open.load().iter().filter_map(|connection| connection.sender()).count()
    }

    pub(super) fn clear(&self) {
        self.open.store(Arc::default());
    }

    /// Reserves the first stream of a new connection, and adds that unless it is outdated by then.
    pub(super) async fn add(
        &self,
        stream: impl Socket,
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
            // h2 allows a head as many frames as would fill this, but Go sends it in small ones whatever is allowed.
            .max_header_list_size(MAX_HEADER_BYTES as u32 * (self.frame_bytes / SMALL_FRAME_BYTES))
            .max_concurrent_reset_streams(MAX_STREAMS)
            // Late frames for cancelled streams count as such errors, over the whole life of a connection.
            .max_local_error_reset_streams(None)
            .handshake(stream)
            .await?;
        // There is no signal for the server's settings, and a guess could overfill the connection.
        while driver.max_concurrent_send_streams() == 0 {
            tokio::select! {
                result = &mut driver => return Err(result.map_or_else(Into::into, |()| "it closed the connection".into())),
                () = sleep(Duration::from_millis(1)) => {}
            }
        }
        let limit = Arc::new(AtomicUsize::new(driver.max_concurrent_send_streams()));
        let connection = Arc::new(Connection {
            sender: sender.clone(),
            streams: 1.into(),
            limit: limit.clone(),
            early_resets: RateLimiter::direct(EARLY_RESETS),
        });
        let pings = driver.ping_pong().ok_or("the connection cannot be pinged")?;
        tokio::spawn(async move {
            flusher.begin();
            let driven = flusher.drive(poll_fn(|cx| {
                limit.store(driver.max_concurrent_send_streams(), Relaxed);
                Pin::new(&mut driver).poll(cx)
            }));
            // An error reaches the requests that it concerns, and so does dropping the driver.
            tokio::select! {
                biased;
                _ = driven => {}
                () = until_silent(pings, ping_interval) => {}
            }
        });
        self.open.rcu(|known| {
            let open = known.iter().filter(|other| other.sender().is_some());
            open.chain(is_current().then_some(&connection)).cloned().collect::<Vec<_>>()
        });
        Ok(Stream { sender, permit: StreamPermit(connection) })
    }
}

async fn until_silent(mut pings: PingPong, interval: Duration) {
    loop {
        sleep(interval).await;
        if !matches!(timeout(interval / 2, pings.ping(Ping::opaque())).await, Ok(Ok(_))) {
            return;
        }
    }
}

/// Room for one stream on a connection.
pub(super) struct StreamPermit(Arc<Connection>);

impl StreamPermit {
    /// From the stream's start, unless its answer comes sooner.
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
    pub(super) fn is_on_busy_connection(&self) -> bool {
        self.permit.0.streams.load(Relaxed) >= BUSY_STREAMS
    }

    pub(super) fn send(self, request: Request) -> impl Future<Output = Result<Response, SendError>> {
        transfer::exchange(self.sender, self.permit, request)
    }
}
