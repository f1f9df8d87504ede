//! HTTP/2 connections, which requests share.
//!
//! A connection at the server's limit queues further streams, and watches hold theirs for an hour. So
//! streams are counted here, from before a request is sent until its response body is dropped.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use arc_swap::ArcSwap;
use bytes::Bytes;
use http_body::{Frame, SizeHint};
use hyper::{
    body::Incoming,
    client::conn::http2::{Builder, SendRequest},
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};

use super::{SendError, Socket};
use crate::{
    message::{Body, BoxError, Request, Response},
    server::MAX_HEADER_BYTES,
};

/// However many the server allows.
const MAX_STREAMS: usize = 1000;
/// Bounds what the gate buffers for a client that has stopped reading.
const STREAM_WINDOW: u32 = 256 << 10;
/// More than all streams can fill, so that stalled readers never hold up the rest. It also sets h2's
/// allowance for small unread frames, which watches are full of.
const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
const PING_INTERVAL: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(15);

struct Connection {
    sender: SendRequest<Body>,
    streams: AtomicUsize,
    /// The server's limit on streams, as last seen.
    limit: Arc<AtomicUsize>,
}

impl Connection {
    fn reserve(self: &Arc<Self>) -> Option<Stream> {
        // The server frees a stream a moment after the gate does, hence the margin.
        let limit = self.limit.load(Relaxed).min(MAX_STREAMS);
        let usable = if self.sender.is_closed() { 0 } else { limit - limit / 10 };
        self.streams
            .fetch_update(Relaxed, Relaxed, |streams| (streams < usable).then_some(streams + 1))
            .ok()?;
        Some(Stream(self.clone()))
    }
}

/// Connections that take new streams, oldest first. One that is dropped from here closes after its last stream.
#[derive(Default)]
pub(super) struct Connections(ArcSwap<Vec<Arc<Connection>>>);

impl Connections {
    pub(super) fn reserve(&self) -> Option<Stream> {
        self.0.load().iter().find_map(Connection::reserve)
    }

    /// Adds a connection, and reserves its first stream.
    pub(super) async fn add(&self, stream: impl Socket) -> Result<Stream, BoxError> {
        let (sender, mut driver) = Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .initial_max_send_streams(0)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_header_list_size(MAX_HEADER_BYTES as u32)
            .max_concurrent_reset_streams(MAX_STREAMS)
            .keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT)
            .keep_alive_while_idle(true)
            .handshake(TokioIo::new(stream))
            .await?;
        // hyper has no signal for the server's settings, and a guess could overfill the connection.
        while driver.current_max_send_streams() == 0 {
            tokio::select! {
                result = &mut driver => return Err(result.map_or_else(Into::into, |()| "it closed the connection".into())),
                () = tokio::time::sleep(Duration::from_millis(1)) => {}
            }
        }
        let limit = Arc::new(AtomicUsize::new(driver.current_max_send_streams()));
        let connection = Arc::new(Connection { sender, streams: AtomicUsize::new(1), limit: limit.clone() });
        tokio::spawn(async move {
            // An error reaches the requests that it concerns.
            let _ = poll_fn(|cx| {
                limit.store(driver.current_max_send_streams(), Relaxed);
                Pin::new(&mut driver).poll(cx)
            })
            .await;
        });
        self.0.rcu(|known| {
            known
                .iter()
                .filter(|other| !other.sender.is_closed())
                .chain([&connection])
                .cloned()
                .collect::<Vec<_>>()
        });
        Ok(Stream(connection))
    }
}

/// One reserved stream.
pub(super) struct Stream(Arc<Connection>);

impl Stream {
    pub(super) async fn send(self, request: Request) -> Result<Response, SendError> {
        let response = self.0.sender.clone().try_send_request(request).await?;
        Ok(response.map(|body| Body::new(StreamBody { body, _stream: self })))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.0.streams.fetch_sub(1, Relaxed);
    }
}

struct StreamBody {
    body: Incoming,
    _stream: Stream,
}

impl http_body::Body for StreamBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
