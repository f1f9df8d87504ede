//! Listeners: TCP, TLS, HTTP/1.1 and HTTP/2, their limits, and stopping.

mod socket;

use std::{
    any::Any,
    future::ready,
    io,
    net::SocketAddr,
    pin::pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Context;
use futures_util::{FutureExt, future::Either};
use http::StatusCode;
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use rustls::{ServerConfig, pki_types::CertificateDer};
use socket::{Probe, Socket};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket, TcpStream},
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{debug, info, warn};

use crate::message::{Answer, Body, BoxError, Handler, Response, Silence, reject};

/// Go's limit. hyper's defaults would refuse large tokens and long lists of impersonated groups.
pub(crate) const MAX_HEADER_BYTES: usize = 1 << 20;
pub(crate) const MAX_HEADERS: usize = 4096;
const MAX_STREAMS: u32 = 1000;
const STREAM_WINDOW: u32 = 64 << 10;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// For a connection's first request, and for each later one on HTTP/1.1. The API server's idle limit.
const REQUEST_HEAD_TIMEOUT: Duration = Duration::from_secs(90);

/// Long enough for a GOAWAY to leave.
const CUT_GRACE: Duration = Duration::from_millis(100);

/// The other end of a connection. Left in each request's extensions, in an `Arc`.
pub(crate) struct Peer {
    pub(crate) address: SocketAddr,
    pub(crate) socket: Probe,
    /// Leaf first, and not yet verified.
    pub(crate) certificates: Vec<CertificateDer<'static>>,
    /// Room for what the identity layer makes of the certificates.
    pub(crate) identity: OnceLock<Box<dyn Any + Send + Sync>>,
    stop: CancellationToken,
    is_cut: AtomicBool,
}

impl Peer {
    /// Takes no new requests on this connection, and lets the open ones finish.
    pub(crate) fn go_away(&self) {
        self.stop.cancel();
    }

    /// Says GOAWAY, and then closes the connection under whatever is open on it.
    pub(crate) fn cut(&self) {
        self.is_cut.store(true, Ordering::Relaxed);
        self.stop.cancel();
    }
}

/// Where and how to listen.
#[derive(Clone)]
pub(crate) struct Endpoint {
    pub(crate) address: SocketAddr,
    pub(crate) tls: Option<Arc<ServerConfig>>,
}

/// Stops listeners, and waits for their connections.
#[derive(Clone)]
pub(crate) struct Shutdown {
    pub(crate) requested: CancellationToken,
    /// Also closes the connections under whatever is open on them.
    pub(crate) cut: CancellationToken,
    pub(crate) connections: TaskTracker,
}

impl Default for Shutdown {
    fn default() -> Self {
        let cut = CancellationToken::new();
        Self { requested: cut.child_token(), cut, connections: TaskTracker::new() }
    }
}

pub(crate) struct Listener {
    socket: TcpListener,
    pub(crate) address: SocketAddr,
    tls: Option<TlsAcceptor>,
}

impl Listener {
    pub(crate) fn bind(Endpoint { address, tls }: Endpoint) -> anyhow::Result<Self> {
        let bind = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            socket.listen(4096)
        };
        let socket = bind().with_context(|| format!("cannot listen on {address}; choose another address"))?;
        Ok(Self { address: socket.local_addr()?, socket, tls: tls.map(TlsAcceptor::from) })
    }

    pub(crate) fn is_tls(&self) -> bool {
        self.tls.is_some()
    }

    pub(crate) fn url(&self) -> String {
        format!("{}://{}", if self.is_tls() { "https" } else { "http" }, self.address)
    }

    pub(crate) fn spawn(self, handler: impl Handler, shutdown: &Shutdown) {
        shutdown.connections.spawn(self.accept(handler, shutdown.clone()));
    }

    async fn accept(self, handler: impl Handler, shutdown: Shutdown) {
        while let Some(accepted) = shutdown.requested.run_until_cancelled(self.socket.accept()).await {
            match accepted {
                Ok((stream, address)) => {
                    let (tls, handler, stop) =
                        (self.tls.clone(), handler.clone(), shutdown.requested.child_token());
                    shutdown.connections.spawn(shutdown.cut.clone().run_until_cancelled_owned(async move {
                        if let Err(error) = serve_tcp(stream, address, tls, handler, stop).await {
                            debug!(peer = %address, %error, "connection failed");
                        }
                    }));
                }
                Err(error) => {
                    // Most likely out of descriptors, which trying again at once would not cure.
                    warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }
}

/// Small events leave at once, and a peer that has vanished is noticed without a limit on idle streams.
pub(crate) fn tune(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let probes = TcpKeepalive::new().with_time(Duration::from_secs(20)).with_interval(Duration::from_secs(4));
    SockRef::from(stream).set_tcp_keepalive(&probes)
}

async fn serve_tcp(
    stream: TcpStream,
    address: SocketAddr,
    tls: Option<TlsAcceptor>,
    handler: impl Handler,
    stop: CancellationToken,
) -> Result<(), BoxError> {
    tune(&stream)?;
    let (stream, socket) = Socket::new(stream);
    let (certificates, identity, is_cut) = Default::default();
    let mut peer = Peer { address, socket, certificates, identity, stop, is_cut };
    let Some(tls) = tls else { return Box::pin(serve_http(stream, peer, handler)).await };
    let handshake = timeout(HANDSHAKE_TIMEOUT, tls.accept(stream));
    let Some(stream) = peer.stop.run_until_cancelled(Box::pin(handshake)).await else { return Ok(()) };
    let stream = stream?.inspect_err(|error| {
        // Port probes merely hang up. Anything else is a cause that somebody is looking for.
        if error.kind() == io::ErrorKind::InvalidData {
            info!(peer = %address, %error, "TLS handshake failed");
        }
    })?;
    peer.certificates = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
    Box::pin(serve_http(stream, peer, handler)).await
}

async fn serve_http(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    peer: Peer,
    handler: impl Handler,
) -> Result<(), BoxError> {
    let (peer, was_used) = (Arc::new(peer), AtomicBool::new(false));
    let service = service_fn(|request: http::Request<Incoming>| {
        was_used.store(true, Ordering::Relaxed);
        let mut request = request.map(Body::new);
        // HTTP/2 has no such limit of its own, and adding to a `HeaderMap` that is full panics.
        if request.headers().len() > MAX_HEADERS {
            let message = format!("the request has more than {MAX_HEADERS} header lines");
            return Either::Left(ready(Ok(reject(
                request,
                StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
                message,
            ))));
        }
        request.extensions_mut().insert(peer.clone());
        Either::Right(handler.clone().call(request).then(deliver))
    });
    let builder = builder();
    let mut connection = pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));
    let never_used = async {
        sleep(REQUEST_HEAD_TIMEOUT).await;
        !was_used.load(Ordering::Relaxed)
    };
    tokio::select! {
        result = connection.as_mut() => return result,
        true = never_used => return Err("no request came".into()),
        () = peer.stop.cancelled() => connection.as_mut().graceful_shutdown(),
    }
    if peer.is_cut.load(Ordering::Relaxed) { timeout(CUT_GRACE, connection).await? } else { connection.await }
}

/// hyper turns an error into a reset stream or, on HTTP/1.1, a closed connection.
async fn deliver(Ok(response): Answer) -> io::Result<Response> {
    let Some(Silence(until)) = response.extensions().get().cloned() else { return Ok(response) };
    if let Some(until) = until {
        Box::pin(until.cancelled_owned()).await;
    }
    Err(io::Error::other("a fault broke the stream"))
}

fn builder() -> auto::Builder<TokioExecutor> {
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(REQUEST_HEAD_TIMEOUT)
        .max_buf_size(MAX_HEADER_BYTES)
        .max_headers(MAX_HEADERS);
    builder
        .http2()
        .timer(TokioTimer::new())
        .max_header_list_size(MAX_HEADER_BYTES as u32)
        .max_concurrent_streams(MAX_STREAMS)
        .initial_stream_window_size(STREAM_WINDOW)
        // Room for every stream at once, so that bodies which nobody reads yet cannot block another.
        .initial_connection_window_size(2 * MAX_STREAMS * STREAM_WINDOW)
        // A controller that stops cancels all its requests at once, which is no attack.
        .max_pending_accept_reset_streams(MAX_STREAMS as usize);
    builder
}
