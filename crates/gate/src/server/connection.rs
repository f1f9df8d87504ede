//! One client's connection, from its handshake to its end.

use std::{io, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use config::Limits;
use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use http::Version;
use hyper::service::service_fn;
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use tokio::{
    net::TcpStream,
    time::{sleep, timeout},
};
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;
use tracing::{debug, info};
use transport::{
    http::{BoxError, MAX_HEADER_BYTES, MAX_HEADERS, coalesce, connect::set_socket_options, tls::ServerTls},
    throttle::LogThrottle,
};
use wire::ClusterName;

use super::{
    ClientConnection, Shutdown, exchange, limiter::ConnectionSlot, socket::Socket, stream::ClientStream,
};
use crate::respond::Handler;

/// The limit on concurrent HTTP/2 streams on one connection.
const MAX_STREAMS: u32 = 1000;
/// The HTTP/2 flow-control window of each request body, in bytes.
pub(super) const STREAM_WINDOW: u32 = 64 << 10;
/// How much of one response h2 may buffer unsent: the size of one write of `coalesce`.
const SEND_BUFFER_BYTES: usize = 64 << 10;
/// How long a connection that is cut stays open, so that its GOAWAY can be sent.
const CUT_GRACE: Duration = Duration::from_millis(100);
/// How long to wait for the first request on a connection that must close because the gate is stopping or full. The
/// request is probably on its way, and should get an answer.
const FIRST_REQUEST_GRACE: Duration = Duration::from_secs(2);
const FIRST_REQUEST_POLL: Duration = Duration::from_millis(10);

/// A connection that has been accepted and given a slot, before its TLS handshake.
pub(super) struct Accepted {
    pub(super) stream: std::net::TcpStream,
    pub(super) address: SocketAddr,
    pub(super) tls: Option<Arc<ServerTls>>,
    pub(super) cluster: Option<Arc<ClusterName>>,
    pub(super) slot: ConnectionSlot,
    pub(super) log_throttle: Arc<LogThrottle>,
}

pub(super) async fn serve(accepted: Accepted, handler: impl Handler, shutdown: Shutdown) {
    let address = accepted.address;
    let tracked = accepted.slot.tracked.clone();
    let grace_expired = async {
        if !tracked.is_over_limit {
            shutdown.requested.cancelled().await;
        }
        sleep(FIRST_REQUEST_GRACE).await;
        tracked.is_over_limit || tracked.requests_begun() == 0
    };
    let closed = async {
        tokio::select! {
            () = tracked.close.cancelled() => {}
            true = grace_expired => {}
        }
    };
    tokio::select! {
        biased;
        _ = poll_only_when_woken(closed) => {}
        result = serve_tcp(accepted, handler, &shutdown) => if let Err(error) = result {
            debug!(peer = %address, %error, "connection failed");
        },
    }
}

async fn serve_tcp(accepted: Accepted, handler: impl Handler, shutdown: &Shutdown) -> Result<(), BoxError> {
    let Accepted { stream, address, tls, cluster, slot, log_throttle } = accepted;
    let stream = TcpStream::from_std(stream)?;
    set_socket_options(&stream)?;
    let tracked = slot.tracked.clone();
    let (stream, probe) = Socket::new(stream, slot, tls.is_some());
    let mut client = ClientConnection::new(address, probe, tracked, shutdown);
    client.cluster = cluster;
    let Some(tls) = tls else { return Box::pin(serve_http(Either::Right(stream), client, handler)).await };
    let tenant = client.cluster.as_deref().map(ClusterName::as_str);
    let handshake = timeout(client.tracked.limiter.limits.handshake_timeout, tls.accept(stream, tenant));
    let mut stream = Box::pin(handshake).await?.inspect_err(|error| {
        // Port probes just hang up, and are not logged. Invalid TLS is logged, to help debug the client.
        if error.kind() == io::ErrorKind::InvalidData && log_throttle.is_due() {
            info!(peer = %address, %error, "TLS handshake failed");
        }
    })?;
    let (socket, session) = stream.get_mut();
    socket.end_handshake();
    client.server_name = session.server_name().map(Into::into);
    drop(tls);
    client.certificates = session.peer_certificates().unwrap_or_default().to_vec();
    Box::pin(serve_http(Either::Left(stream), client, handler)).await
}

async fn serve_http(
    stream: Either<TlsStream<Socket>, Socket>,
    client: ClientConnection,
    handler: impl Handler,
) -> Result<(), BoxError> {
    let client = Arc::new(client);
    let tracked = &client.tracked;
    let limits = &client.tracked.limiter.limits;
    let (stream, flusher) = coalesce::split(stream);
    let service = service_fn(|request: http::Request<_>| {
        // Coalesce only HTTP/2: hyper batches HTTP/1.1 writes itself, and a tunnel moves the stream to another task.
        if request.version() == Version::HTTP_2 && tracked.requests_begun() == 0 {
            flusher.begin();
        }
        exchange::begin(request, &client, handler.clone())
    });
    let builder = builder(limits);
    let stream = TokioIo::new(ClientStream::new(stream, client.clone()));
    let mut connection = pin!(builder.serve_connection_with_upgrades(stream, service));
    let never_used = async {
        sleep(limits.idle_timeout).await;
        tracked.requests_begun() == 0
    };
    let stop_requested = async {
        client.stop.cancelled().await;
        while tracked.requests_begun() == 0 {
            sleep(FIRST_REQUEST_POLL).await;
        }
    };
    let has_been_used = async {
        tokio::select! {
            () = stop_requested => true,
            true = never_used => false,
        }
    };
    tokio::select! {
        has_been_used = poll_only_when_woken(has_been_used) => match has_been_used {
            Some(true) => connection.as_mut().graceful_shutdown(),
            _ => return Err("no request came".into()),
        },
        result = flusher.drive(connection.as_mut()) => return result,
    }
    let connection = flusher.drive(connection);
    if client.is_cut() { timeout(CUT_GRACE, connection).await? } else { connection.await }
}

/// Polls `future` only when its own waker has fired, and not each time that the connection's task wakes.
fn poll_only_when_woken<T>(future: impl Future<Output = T>) -> impl Future<Output = Option<T>> {
    FuturesUnordered::from_iter([future]).into_future().map(|(output, _)| output)
}

fn builder(limits: &Limits) -> auto::Builder<TokioExecutor> {
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(limits.idle_timeout)
        .max_buf_size(MAX_HEADER_BYTES)
        .max_headers(MAX_HEADERS);
    builder
        .http2()
        .max_header_list_size(MAX_HEADER_BYTES as u32)
        .max_concurrent_streams(MAX_STREAMS)
        .max_send_buf_size(SEND_BUFFER_BYTES)
        .initial_stream_window_size(STREAM_WINDOW)
        // Covers every stream's window at once, so that unread request bodies cannot block other streams.
        .initial_connection_window_size(2 * MAX_STREAMS * STREAM_WINDOW)
        // Cancelling all requests at once is no attack: a controller does so when it stops.
        .max_pending_accept_reset_streams(MAX_STREAMS as usize);
    builder
}
