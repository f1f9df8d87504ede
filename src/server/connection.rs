//! One client's connection, from its handshake to its end.

use std::{io, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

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

use super::{Peer, Shutdown, crowd::Place, exchange, socket::Socket, stream::Metered};
use crate::{
    config::Limits,
    http::{BoxError, Handler, MAX_HEADER_BYTES, MAX_HEADERS, coalesce, connect::tune, tls::ServerTls},
    util::throttle::Throttle,
};

const MAX_STREAMS: u32 = 1000;
const STREAM_WINDOW: u32 = 64 << 10;
/// Long enough for a GOAWAY to leave.
const CUT_GRACE: Duration = Duration::from_millis(100);
/// For a connection that is to go before its first request: the gate is stopping, or has no room for it. The
/// request is probably on its way, and should get an answer.
const LAST_CALL: Duration = Duration::from_secs(2);
const LAST_CALL_POLL: Duration = Duration::from_millis(10);

pub(super) struct Accepted {
    pub(super) stream: TcpStream,
    pub(super) address: SocketAddr,
    pub(super) tls: Option<Arc<ServerTls>>,
    pub(super) place: Place,
    pub(super) complaints: Arc<Throttle>,
}

pub(super) async fn serve(accepted: Accepted, handler: impl Handler, shutdown: Shutdown) {
    let (address, guest) = (accepted.address, accepted.place.guest.clone());
    let unwanted = async {
        if !guest.is_surplus {
            shutdown.requested.cancelled().await;
        }
        sleep(LAST_CALL).await;
        guest.is_surplus || guest.requests_begun() == 0
    };
    let closed = async {
        tokio::select! {
            () = guest.close.cancelled() => {}
            true = unwanted => {}
        }
    };
    tokio::select! {
        biased;
        _ = seldom(closed) => {}
        result = serve_tcp(accepted, handler, &shutdown) => if let Err(error) = result {
            debug!(peer = %address, %error, "connection failed");
        },
    }
}

async fn serve_tcp(accepted: Accepted, handler: impl Handler, shutdown: &Shutdown) -> Result<(), BoxError> {
    let Accepted { stream, address, tls, place, complaints } = accepted;
    tune(&stream)?;
    let guest = place.guest.clone();
    let (stream, probe) = Socket::new(stream, place, tls.is_some());
    let mut peer = Peer::new(address, probe, guest, shutdown);
    let Some(tls) = tls else { return Box::pin(serve_http(Either::Right(stream), peer, handler)).await };
    let handshake = timeout(peer.guest.crowd.limits.handshake_timeout, tls.accept(stream));
    let mut stream = Box::pin(handshake).await?.inspect_err(|error| {
        // Port probes merely hang up. Anything else is a cause that somebody is looking for.
        if error.kind() == io::ErrorKind::InvalidData && complaints.is_due() {
            info!(peer = %address, %error, "TLS handshake failed");
        }
    })?;
    let (socket, session) = stream.get_mut();
    socket.end_handshake();
    peer.certificates = session.peer_certificates().unwrap_or_default().to_vec();
    Box::pin(serve_http(Either::Left(stream), peer, handler)).await
}

async fn serve_http(
    stream: Either<TlsStream<Socket>, Socket>,
    peer: Peer,
    handler: impl Handler,
) -> Result<(), BoxError> {
    let peer = Arc::new(peer);
    let (guest, limits) = (&peer.guest, &peer.guest.crowd.limits);
    let (stream, batches) = coalesce::split(stream);
    let service = service_fn(|request: http::Request<_>| {
        // hyper gathers HTTP/1.1's writes itself, and a tunnel takes the stream to another task.
        if request.version() == Version::HTTP_2 && guest.requests_begun() == 0 {
            batches.begin();
        }
        exchange::begin(request, &peer, handler.clone())
    });
    let (builder, stream) = (builder(limits), TokioIo::new(Metered::new(stream, peer.clone())));
    let mut connection = pin!(builder.serve_connection_with_upgrades(stream, service));
    let never_used = async {
        sleep(limits.idle_timeout).await;
        guest.requests_begun() == 0
    };
    let told_to_go = async {
        peer.stop.cancelled().await;
        while guest.requests_begun() == 0 {
            sleep(LAST_CALL_POLL).await;
        }
    };
    let has_been_used = async {
        tokio::select! {
            () = told_to_go => true,
            true = never_used => false,
        }
    };
    tokio::select! {
        has_been_used = seldom(has_been_used) => match has_been_used {
            Some(true) => connection.as_mut().graceful_shutdown(),
            _ => return Err("no request came".into()),
        },
        result = batches.drive(connection.as_mut()) => return result,
    }
    let connection = batches.drive(connection);
    if peer.is_cut() { timeout(CUT_GRACE, connection).await? } else { connection.await }
}

/// Polls a future only when that itself has something new, and not each time that the connection has.
fn seldom<T>(future: impl Future<Output = T>) -> impl Future<Output = Option<T>> {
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
        .initial_stream_window_size(STREAM_WINDOW)
        // Room for every stream at once, so that bodies which nobody reads yet cannot block another.
        .initial_connection_window_size(2 * MAX_STREAMS * STREAM_WINDOW)
        // A controller that stops cancels all its requests at once, which is no attack.
        .max_pending_accept_reset_streams(MAX_STREAMS as usize);
    builder
}
