//! A client's connection as the layers see it: its address, its certificates, and ways to close it.

use std::{
    any::Any,
    net::SocketAddr,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use http::HeaderValue;
use rustls::pki_types::CertificateDer;
use tokio_util::sync::CancellationToken;
use transport::sync::lock;
use wire::ClusterName;

use super::{Limit, Shutdown, limiter::TrackedConnection, socket::CloseProbe};

/// A connection that cancels this many requests within `CANCELLATION_WINDOW` is closed. The number is several times
/// `MAX_STREAMS`, so that a client may cancel all its requests at once.
const MAX_CANCELLATIONS: u32 = 3000;
const CANCELLATION_WINDOW: Duration = Duration::from_secs(10);

/// A client's connection. Each request has it in its extensions, in an `Arc`.
pub(crate) struct ClientConnection {
    pub(crate) address: SocketAddr,
    /// The client's IP address, formatted for `X-Forwarded-For`.
    pub(crate) ip: HeaderValue,
    pub(crate) socket: CloseProbe,
    /// Set if the client has connected to that cluster's own address.
    pub(crate) cluster: Option<Arc<ClusterName>>,
    /// The name in the TLS handshake.
    pub(crate) server_name: Option<Box<str>>,
    /// Leaf first, and not yet verified.
    pub(crate) certificates: Vec<CertificateDer<'static>>,
    /// The identity layer's cache of what it derives from `certificates`.
    pub(crate) identity: OnceLock<Box<dyn Any + Send + Sync>>,
    pub(super) tracked: Arc<TrackedConnection>,
    pub(super) unready: CancellationToken,
    /// Cancelled when the connection should take no new requests.
    pub(super) stop: CancellationToken,
    is_cut: AtomicBool,
    /// The start of the current window, and the number of requests cancelled in it.
    cancellations: Mutex<(Instant, u32)>,
}

impl ClientConnection {
    pub(super) fn new(
        address: SocketAddr,
        socket: CloseProbe,
        tracked: Arc<TrackedConnection>,
        shutdown: &Shutdown,
    ) -> Self {
        Self {
            address,
            ip: address.ip().to_canonical().to_string().try_into().expect("an address is ASCII"),
            socket,
            cluster: None,
            server_name: None,
            certificates: Vec::new(),
            identity: OnceLock::new(),
            tracked,
            unready: shutdown.unready.child_token(),
            stop: shutdown.requested.child_token(),
            is_cut: AtomicBool::new(false),
            cancellations: Mutex::new((Instant::now(), 0)),
        }
    }

    /// Takes no new requests on this connection, and lets the open ones finish.
    pub(crate) fn go_away(&self) {
        self.stop.cancel();
    }

    /// Sends GOAWAY, and then closes the connection even if requests are open.
    pub(crate) fn cut(&self) {
        self.is_cut.store(true, Ordering::Relaxed);
        self.stop.cancel();
    }

    pub(super) fn is_cut(&self) -> bool {
        self.is_cut.load(Ordering::Relaxed)
    }

    /// Counts a cancelled request, and closes a connection that cancels too many. A cancelled stream stops counting
    /// against the stream limit at once, so that limit does not bound the work that such streams cause.
    pub(super) fn note_cancellation(&self) {
        let (since, count) = &mut *lock(&self.cancellations);
        if since.elapsed() > CANCELLATION_WINDOW {
            *since = Instant::now();
            *count = 0;
        }
        *count += 1;
        if *count == MAX_CANCELLATIONS {
            self.tracked.limiter.limits_reached.note(Limit::Cancellations);
            self.tracked.close.cancel();
        }
    }
}
