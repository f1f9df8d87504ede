//! Connections to one server, under one TLS identity.
//!
//! - No request waits behind another: when every connection is busy or full, one more is opened.
//! - Under load each thread has shared connections of its own, so that a request wakes no other thread.
//! - A request is sent again only if the server provably did not process it, or if it is a short read.

mod download;
mod http1;
mod http2;
mod replay;
mod side;
mod socket;
mod transfer;

use std::{
    error::Error,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Duration,
};

use futures_util::future::Either;
use http::{HeaderValue, Uri, Version, header::HOST};
use http_body::Body as _;
use hyper::client::conn::TrySendError;
pub use replay::Replay;
use socket::{Reading, Socket};
use tokio::{
    sync::Mutex,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    budget::Budget,
    descriptors::{self, Descriptor, DescriptorUse},
    http::{
        Body, BoxError, MAX_HEADERS, Request, Response,
        connect::{Connector, Origin},
    },
    sync::{Swap, thread_number},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// After this many attempts, a request gets an HTTP/1.1 connection, which no other request's failure can close.
const SHARED_ATTEMPTS: u32 = 2;
const MAX_ATTEMPTS: u32 = 5;
/// The pause between the extra connections that `Pool::grow` opens.
const GROWTH_INTERVAL: Duration = Duration::from_millis(500);

/// Which connections may carry a request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ConnectionClass {
    /// HTTP/2, if the server speaks it.
    Shared,
    /// Like `Shared`, but on an idle HTTP/1.1 connection if there is one. Only for a request that may be sent twice.
    ShortRead,
    /// Like `Shared`, but on separate connections with large frames, so that a long list delays no watch event.
    Lists,
    /// Like `Shared`, but on separate connections, for a token not yet accepted: a 401 closes the whole connection.
    Unproven,
    /// HTTP/1.1: the connection carries nothing else meanwhile.
    Exclusive,
}

#[derive(Debug, thiserror::Error)]
pub enum SendError {
    /// The server has certainly not processed the request, unless that is a [`ConnectionClass::ShortRead`].
    #[error("cannot be reached: {}", causes(.0))]
    NotSent(BoxError),
    /// The server may have processed the request.
    #[error("did not answer, and may or may not have processed the request: {}", causes(.0))]
    Unanswered(BoxError),
}

#[derive(Debug, thiserror::Error)]
#[error("the gate is at its limit on open files")]
struct NoDescriptors;

impl SendError {
    /// Whether the server is unreachable. A refused stream, or the gate's own lack of descriptors, does not count.
    pub fn shows_server_down(&self) -> bool {
        let Self::NotSent(cause) = self else { return false };
        !cause.is::<NoDescriptors>() && !cause.downcast_ref().is_some_and(h2::Error::is_remote)
    }

    pub fn no_way_to_authenticate() -> Self {
        Self::NotSent("the gate has no way to pass on this kind of credential".into())
    }
}

fn causes(error: &BoxError) -> String {
    let chain = std::iter::successors(Some(&**error as &dyn Error), |&error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

impl From<TrySendError<Request>> for SendError {
    fn from(mut failure: TrySendError<Request>) -> Self {
        match failure.take_message() {
            Some(_never_written) => Self::NotSent(failure.into_error().into()),
            None => Self::Unanswered(failure.into_error().into()),
        }
    }
}

/// Adds one to a counter until the guard is dropped.
pub struct CountGuard(Arc<AtomicUsize>);

impl CountGuard {
    fn new(count: &Arc<AtomicUsize>) -> Self {
        count.fetch_add(1, Ordering::Relaxed);
        Self(count.clone())
    }

    /// Like `new`, but `None` if the counter has already reached `limit`.
    pub fn below(count: &Arc<AtomicUsize>, limit: usize) -> Option<Self> {
        let is_below = count.fetch_add(1, Ordering::Relaxed) < limit;
        Some(Self(count.clone())).filter(|_| is_below)
    }
}

impl Drop for CountGuard {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

/// A connection or stream that is reserved for one request.
enum Slot {
    Http1(http1::Connection),
    Http2(http2::Stream),
}

/// The connections to one server: idle HTTP/1.1 connections, and three sets of shared HTTP/2 connections.
pub struct Pool {
    origin: Origin,
    connector: Swap<Connector>,
    ping_interval: Duration,
    idle: Swap<http1::Idle>,
    shared: http2::Connections,
    lists: http2::Connections,
    unproven: http2::Connections,
    /// Held while a shared connection is being opened, so that a burst of requests opens only one.
    opening: Mutex<()>,
    /// Whether the server declined HTTP/2 in the last handshake, or speaks plain HTTP.
    is_http1_only: AtomicBool,
    open: Arc<AtomicUsize>,
    /// Cancelling this token breaks every open or opening connection. [`Self::cut`] cancels and replaces it.
    cut: Swap<CancellationToken>,
    reading: Arc<Reading>,
}

impl Pool {
    pub const DEFAULT_PING_INTERVAL: Duration = Duration::from_secs(30);

    pub fn new(connector: Connector) -> Self {
        Self {
            is_http1_only: AtomicBool::new(!connector.origin.is_tls()),
            origin: connector.origin.clone(),
            connector: connector.into(),
            ping_interval: Self::DEFAULT_PING_INTERVAL,
            idle: http1::Idle::default().into(),
            shared: http2::Connections::new(http2::SMALL_FRAME_BYTES),
            lists: http2::Connections::new(http2::LARGE_FRAME_BYTES),
            unproven: http2::Connections::new(http2::SMALL_FRAME_BYTES),
            cut: CancellationToken::new().into(),
            reading: Arc::default(),
            opening: Mutex::default(),
            open: Arc::default(),
        }
    }

    pub fn pinging_every(self, ping_interval: Duration) -> Self {
        Self { ping_interval, ..self }
    }

    /// Opens later connections with `fresh`. With `retire`, existing connections close after their open requests.
    pub fn renew(&self, fresh: Connector, retire: bool) {
        self.connector.set(fresh);
        if retire {
            self.retire();
        }
    }

    fn retire(&self) {
        self.idle.set(http1::Idle::default());
        [&self.shared, &self.lists, &self.unproven].into_iter().for_each(http2::Connections::clear);
    }

    /// Breaks every connection, which fails the requests on it. Later requests open new connections.
    pub fn cut(&self) {
        let earlier = self.cut.get();
        self.cut.set(CancellationToken::new());
        self.retire();
        earlier.cancel();
    }

    /// Whether the server has sent anything since the last call.
    pub fn take_has_heard(&self) -> bool {
        self.reading.has_heard.swap(false, Ordering::Relaxed)
    }

    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    pub fn open_connections(&self) -> usize {
        self.open.load(Ordering::Relaxed)
    }

    /// Sends a request, taking its body out of `request`. Only the path and query of its URI are used.
    pub async fn send(
        self: &Arc<Self>,
        request: &mut Request,
        class: ConnectionClass,
    ) -> Result<Response, SendError> {
        let replay = Replay::of(request);
        self.send_with(request, &replay, class).await
    }

    /// Like `send`, with the body in `replay`, so that the caller can still send it elsewhere.
    pub async fn send_with(
        self: &Arc<Self>,
        request: &mut Request,
        replay: &Replay,
        class: ConnectionClass,
    ) -> Result<Response, SendError> {
        if self.reading.budget.get().is_none()
            && let Some(budget) = Budget::of_listener(request.extensions())
        {
            self.reading.budget.get_or_init(|| budget.clone());
        }
        let mut refusal = None;
        for attempt in 0..MAX_ATTEMPTS {
            let Some(body) = replay.rewind() else { break };
            let class = if attempt < SHARED_ATTEMPTS { class } else { ConnectionClass::Exclusive };
            let slot = self.slot(class).await.map_err(SendError::NotSent)?;
            if let Slot::Http2(stream) = &slot
                && (class, attempt) == (ConnectionClass::ShortRead, 0)
                && body.is_end_stream()
                && let Some(connection) = stream.side_connection(self)
            {
                let addressed = self.address(request, Body::empty(), false).map_err(SendError::NotSent)?;
                match connection.send(addressed).await {
                    // After a cut, another try at this server would only wait for a timeout.
                    Err(_) if !stream.is_cut() => continue,
                    result => return result,
                }
            }
            let sent = {
                let addressed = self
                    .address(request, body, matches!(slot, Slot::Http2(_)))
                    .map_err(SendError::NotSent)?;
                match slot {
                    Slot::Http1(connection) => Either::Left(Box::pin(connection.send(addressed))),
                    Slot::Http2(stream) => Either::Right(stream.send(addressed)),
                }
            };
            match sent.await {
                Err(SendError::NotSent(cause)) => refusal = Some(cause),
                // h2 does not limit the number of headers, and adding to a full `HeaderMap` panics.
                Ok(response) if response.headers().len() > MAX_HEADERS => {
                    let cause = format!("its response has more than {MAX_HEADERS} header lines");
                    return Err(SendError::Unanswered(cause.into()));
                }
                result => return result,
            }
        }
        Err(SendError::NotSent(refusal.unwrap_or_else(|| "it refused the request".into())))
    }

    /// A copy of `original` that is addressed to this server, in the form that the HTTP version needs.
    fn address(&self, original: &Request, body: Body, is_http2: bool) -> Result<Request, BoxError> {
        let origin = self.origin();
        let mut target = original.uri().path_and_query().ok_or("the request has no path")?.clone();
        if origin.has_base_path() {
            target = format!("{}{target}", origin.base_path).try_into()?;
        }
        let mut request = Request::new(body);
        *request.method_mut() = original.method().clone();
        *request.headers_mut() = original.headers().clone();
        let mut uri = Uri::builder().path_and_query(target);
        if is_http2 {
            *request.version_mut() = Version::HTTP_2;
            request.headers_mut().remove(HOST);
            uri = uri.scheme(origin.scheme.clone()).authority(origin.authority.clone());
        } else {
            request.headers_mut().insert(HOST, HeaderValue::from_str(origin.authority.as_str())?);
        }
        *request.uri_mut() = uri.build()?;
        Ok(request)
    }

    async fn slot(self: &Arc<Self>, class: ConnectionClass) -> Result<Slot, BoxError> {
        if let Some(slot) = self.existing_slot(class) {
            if matches!(&slot, Slot::Http2(stream) if stream.is_on_busy_connection_of_other_thread()) {
                self.grow(class);
            }
            return Ok(slot);
        }
        // Boxed, or every request's future would have room for a TLS handshake.
        let opened = Box::pin(async {
            timeout(CONNECT_TIMEOUT, self.cut.get().run_until_cancelled(self.new_slot(class))).await
        });
        opened.await.map_err(|_| format!("no connection within {CONNECT_TIMEOUT:?}"))?.ok_or(socket::CUT)?
    }

    /// Opens an HTTP/2 connection for this thread in the background. No request waits for that connection, or fails if it
    /// cannot be opened.
    fn grow(self: &Arc<Self>, class: ConnectionClass) {
        let Some(turn) = self.connections(class).try_growth_permit() else { return };
        let pool = self.clone();
        let thread = thread_number();
        tokio::spawn(async move {
            let _turn = turn;
            if descriptors::has_room(DescriptorUse::Idle) {
                let _ = timeout(CONNECT_TIMEOUT, pool.connect(class, thread)).await;
            }
            sleep(GROWTH_INTERVAL).await;
        });
    }

    fn shares(&self, class: ConnectionClass) -> bool {
        class != ConnectionClass::Exclusive && !self.is_http1_only.load(Ordering::Relaxed)
    }

    fn connections(&self, class: ConnectionClass) -> &http2::Connections {
        match class {
            ConnectionClass::Lists => &self.lists,
            ConnectionClass::Unproven => &self.unproven,
            ConnectionClass::Shared | ConnectionClass::ShortRead | ConnectionClass::Exclusive => &self.shared,
        }
    }

    fn existing_slot(&self, class: ConnectionClass) -> Option<Slot> {
        if self.shares(class) {
            self.connections(class).reserve().map(Slot::Http2)
        } else {
            self.idle.peek().take().map(Slot::Http1)
        }
    }

    async fn new_slot(&self, class: ConnectionClass) -> Result<Slot, BoxError> {
        let turn = if self.shares(class) { Some(self.opening.lock().await) } else { None };
        if let Some(slot) = self.existing_slot(class) {
            return Ok(slot);
        }
        // The previous holder of the lock may have found that the server has no HTTP/2. Then connect without the lock.
        let _turn = turn.filter(|_| self.shares(class));
        if !descriptors::has_room(if self.shares(class) {
            DescriptorUse::Shared
        } else {
            DescriptorUse::Exclusive
        }) {
            return Err(NoDescriptors.into());
        }
        self.connect(class, thread_number()).await
    }

    /// Opens a connection. If it is HTTP/2, requests on `thread` will prefer it.
    async fn connect(&self, class: ConnectionClass, thread: usize) -> Result<Slot, BoxError> {
        // Read in the opposite order of `renew`'s writes, so that a connection made with the old connector never joins
        // the new idle list.
        let idle = Arc::downgrade(&self.idle.get());
        let connector = self.connector.get();
        let cut = self.cut.peek().child_token();
        let offers_http2 = class != ConnectionClass::Exclusive;
        let (stream, is_http2) = self.open_socket(&connector, offers_http2, cut.clone()).await?;
        if offers_http2 {
            self.is_http1_only.store(!is_http2, Ordering::Relaxed);
        }
        Ok(match is_http2 {
            true => {
                let is_current = || Arc::ptr_eq(&connector, &self.connector.peek());
                Slot::Http2(
                    self.connections(class)
                        .add((stream, cut), thread, self.ping_interval, is_current)
                        .await?,
                )
            }
            false => Slot::Http1(http1::Connection::open(stream, idle).await?),
        })
    }

    /// Also returns whether the server has chosen HTTP/2.
    async fn open_socket(
        &self,
        connector: &Connector,
        offers_http2: bool,
        cut: CancellationToken,
    ) -> Result<(Socket, bool), BoxError> {
        let descriptor = Descriptor::take();
        let (stream, is_http2) = connector.connect(offers_http2).await?;
        Ok((
            Socket::new(stream, cut, self.reading.clone(), (CountGuard::new(&self.open), descriptor)),
            is_http2,
        ))
    }
}
