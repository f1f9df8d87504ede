//! HTTP/1.1 connections beside an HTTP/2 connection, for short reads.
//!
//! A Go server answers sooner over HTTP/1.1, and with less CPU. But such a connection can close just as a request is sent,
//! with no word on whether that was processed, so only a request that may be sent twice uses one. No request waits for a
//! side connection: if none is idle, or it fails, the request takes the HTTP/2 connection.
//!
//! HTTP/1.1 has no ping, so side connections are cut if that of their HTTP/2 connection fails. Behind a load balancer they
//! may lead to other servers than it does, so each is also closed once it has been silent for as long.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{CONNECT_TIMEOUT, Pool, http1};
use crate::descriptors::{self, DescriptorUse};

const MAX_SIDE_CONNECTIONS: usize = 64;
/// One more is opened each time that this many requests have found none idle. So handshakes stay rare even if reads are,
/// or if the server closes every connection.
const MISSES_PER_CONNECTION: usize = 32;

pub(super) struct SideConnections {
    idle: Arc<http1::Idle>,
    misses: AtomicUsize,
    /// That of the HTTP/2 connection.
    pub(super) cut: CancellationToken,
}

impl SideConnections {
    pub(super) fn new(cut: CancellationToken) -> Self {
        Self { idle: Arc::default(), misses: 0.into(), cut }
    }

    pub(super) fn take(&self) -> Option<http1::Connection> {
        self.idle.take()
    }

    /// Notes that none was idle, and in time opens one on this thread.
    pub(super) fn note_miss(&self, pool: &Arc<Pool>) {
        // Each connection has a weak reference to its list, also while it is being opened.
        if !(self.misses.fetch_add(1, Relaxed) + 1).is_multiple_of(MISSES_PER_CONNECTION)
            || Arc::weak_count(&self.idle) >= MAX_SIDE_CONNECTIONS
            || !descriptors::has_room(DescriptorUse::Idle)
        {
            return;
        }
        let idle = Arc::downgrade(&self.idle);
        let cut = self.cut.child_token();
        let pool = pool.clone();
        tokio::spawn(timeout(CONNECT_TIMEOUT, async move {
            let (socket, _) = pool.open_socket(&pool.connector.get(), false, cut).await?;
            // A ping finds a frozen server within one and a half intervals, which is two of these periods.
            let socket = socket.with_silence_limit(pool.ping_interval * 3 / 4);
            http1::Connection::open(socket, idle).await.map(http1::Connection::return_to_pool)
        }));
    }
}
