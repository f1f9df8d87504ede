//! Listeners: TCP, TLS, HTTP/1.1 and HTTP/2, their limits, and stopping.
//!
//! `limiter` decides which connections there is room for, and `connection` serves one. `socket` wraps the TCP stream,
//! and `stream` bounds the time and memory of request headers. `exchange` hands each request to the stack, and `client`
//! is what the layers see of the connection. `unread` keeps responses within `transport::budget`.

mod client;
mod connection;
mod exchange;
mod limit_counters;
mod limiter;
mod socket;
mod stream;
mod unread;
mod workers;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Context;
pub(crate) use client::ClientConnection;
use config::ListenerConfig;
use connection::Accepted;
use futures_util::FutureExt;
use limit_counters::Limit;
pub(crate) use limit_counters::LimitCounters;
pub use limiter::{ConnectionLimiter, ListenerKind};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    task::coop::unconstrained,
    time::sleep,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::warn;
use transport::{http::tls::ServerTls, sync::Swap, throttle::LogThrottle};
use wire::ClusterName;
pub use workers::{Workers, build_runtime};

use crate::respond::Handler;

/// How many connections the kernel may queue until the listener accepts them.
const BACKLOG: u32 = 4096;
const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// Stops listeners in three stages, each of which implies those before it, and waits for their connections.
#[derive(Clone)]
pub struct Shutdown {
    /// Stage 1: the port stays open, but each connection is asked to close when its next request is answered.
    pub(crate) unready: CancellationToken,
    /// Stage 2: the port closes, and every connection closes once its open requests have finished.
    pub(crate) requested: CancellationToken,
    /// Stage 3: connections are closed at once, even with requests open.
    pub(crate) cut: CancellationToken,
    pub(crate) connections: TaskTracker,
}

impl Default for Shutdown {
    fn default() -> Self {
        let cut = CancellationToken::new();
        let requested = cut.child_token();
        Self { unready: requested.child_token(), requested, cut, connections: TaskTracker::new() }
    }
}

impl Shutdown {
    /// For a listener that stops with the others, and whose port can also be closed alone.
    pub(crate) fn child(&self) -> Self {
        Self { requested: self.requested.child_token(), ..self.clone() }
    }
}

/// A bound port. It accepts connections once `spawn` is called.
pub struct Listener {
    socket: TcpListener,
    pub(crate) address: SocketAddr,
    /// A reload swaps in new certificates.
    pub(crate) tls: Option<Swap<ServerTls>>,
    pub(crate) workers: Workers,
    /// Set if this is one cluster's own address.
    pub(crate) cluster: Option<Swap<ClusterName>>,
}

impl Listener {
    pub fn bind(ListenerConfig { address, tls }: ListenerConfig) -> anyhow::Result<Self> {
        let tls = tls.map(Swap::from);
        let bind = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            socket.listen(BACKLOG)
        };
        let socket = bind().with_context(|| format!("cannot listen on {address}; choose another address"))?;
        Ok(Self { address: socket.local_addr()?, socket, tls, workers: Workers::default(), cluster: None })
    }

    pub(crate) fn on(self, workers: Workers) -> Self {
        Self { workers, ..self }
    }

    pub(crate) fn is_tls(&self) -> bool {
        self.tls.is_some()
    }

    pub fn url(&self) -> String {
        format!("{}://{}", if self.is_tls() { "https" } else { "http" }, self.address)
    }

    pub fn spawn(self, handler: impl Handler, limiter: Arc<ConnectionLimiter>, shutdown: &Shutdown) {
        shutdown.connections.spawn(self.accept(handler, limiter, shutdown.clone()));
    }

    async fn accept(self, handler: impl Handler, limiter: Arc<ConnectionLimiter>, shutdown: Shutdown) {
        let failures = LogThrottle::default();
        let log_throttle = Arc::<LogThrottle>::default();
        let take = async |(stream, address): (TcpStream, SocketAddr)| {
            // Deregister the socket from this runtime, because the worker's runtime will poll it.
            if let (Some(slot), Ok(stream)) = (limiter.admit(&shutdown).await, stream.into_std()) {
                let tls = self.tls.as_ref().map(Swap::get);
                let log_throttle = log_throttle.clone();
                let cluster = self.cluster.as_ref().map(Swap::get);
                let accepted = Accepted { stream, address, tls, cluster, slot, log_throttle };
                self.workers.spawn(connection::serve(accepted, handler.clone(), shutdown.clone()));
            }
        };
        while let Some(accepted) = shutdown.requested.run_until_cancelled(self.socket.accept()).await {
            match accepted {
                Ok(accepted) => take(accepted).await,
                Err(error) => {
                    if failures.is_due() {
                        warn!(%error, "cannot accept a connection");
                    }
                    // Most likely something else in the process has used up the descriptors.
                    if !limiter.make_room().await {
                        sleep(ACCEPT_RETRY_INTERVAL).await;
                    }
                }
            }
        }
        // Empty the backlog first: closing the port would reset the connections that the kernel has queued.
        let backlog = std::iter::from_fn(|| unconstrained(self.socket.accept()).now_or_never()?.ok());
        let backlog: Vec<_> = backlog.take(BACKLOG as usize).collect();
        drop(self.socket);
        for accepted in backlog.into_iter().take_while(|_| !shutdown.cut.is_cancelled()) {
            take(accepted).await;
        }
    }
}
