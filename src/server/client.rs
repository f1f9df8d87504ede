//! What the layers may know of a client's connection, and do to it.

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

use super::{Limit, Shutdown, limiter::TrackedConnection, socket::CloseProbe};
use crate::util::sync::lock;

/// Several times as many as a connection can have open, so that a client may give up all its requests at once.
const MAX_CANCELLATIONS: u32 = 3000;
const CANCELLATION_WINDOW: Duration = Duration::from_secs(10);

/// The other end of a connection. Left in each request's extensions, in an `Arc`.
pub(crate) struct ClientConnection {
    pub(crate) address: SocketAddr,
    /// As `X-Forwarded-For` spells it.
    pub(crate) ip: HeaderValue,
    pub(crate) socket: CloseProbe,
    /// Leaf first, and not yet verified.
    pub(crate) certificates: Vec<CertificateDer<'static>>,
    /// Room for what the identity layer makes of the certificates.
    pub(crate) identity: OnceLock<Box<dyn Any + Send + Sync>>,
    pub(super) tracked: Arc<TrackedConnection>,
    pub(super) unready: CancellationToken,
    pub(super) stop: CancellationToken,
    is_cut: AtomicBool,
    /// Since when, and how many.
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

    /// Says GOAWAY, and then closes the connection under whatever is open on it.
    pub(crate) fn cut(&self) {
        self.is_cut.store(true, Ordering::Relaxed);
        self.stop.cancel();
    }

    pub(super) fn is_cut(&self) -> bool {
        self.is_cut.load(Ordering::Relaxed)
    }

    /// A cancelled stream frees its place at once, so the limit on streams does not bound the work that they cause.
    pub(super) fn note_cancellation(&self) {
        let (since, count) = &mut *lock(&self.cancellations);
        if since.elapsed() > CANCELLATION_WINDOW {
            (*since, *count) = (Instant::now(), 0);
        }
        *count += 1;
        if *count == MAX_CANCELLATIONS {
            self.tracked.limiter.limits_reached.note(Limit::Cancellations);
            self.tracked.close.cancel();
        }
    }
}
