//! HTTP/1.1 connections, which carry one request at a time.

use std::{
    sync::{Mutex, Weak},
    time::{Duration, Instant},
};

use http::{Method, StatusCode};
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;

use super::{SendError, Socket, download};
use crate::{
    descriptors::{self, DescriptorUse},
    http::{Body, BoxError, MAX_HEADER_BYTES, MAX_HEADERS, Request, Response},
    sync::lock,
};

const MAX_IDLE: usize = 256;
/// This many idle connections are kept even when descriptors are scarce.
const ALWAYS_IDLE: usize = 2;
/// Below the API server's 90 s, so that no request is sent on a connection just as the server closes it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Connection {
    sender: SendRequest<Body>,
    /// The idle list to return to. It is gone once the pool has retired its connections.
    pool: Weak<Idle>,
}

impl Connection {
    pub(super) async fn open(stream: Socket, pool: Weak<Idle>) -> Result<Self, BoxError> {
        let mut builder = Builder::new();
        builder.max_buf_size(MAX_HEADER_BYTES).max_headers(MAX_HEADERS);
        let (mut sender, connection) = builder.handshake(TokioIo::new(stream.with_short_reads())).await?;
        tokio::spawn(async move {
            // A connection error also reaches the affected request, so it can be ignored here.
            let _ = connection.with_upgrades().await;
        });
        sender.ready().await?;
        Ok(Self { sender, pool })
    }

    /// Sends a request. The connection returns to the pool once the response has been read to its end.
    pub(super) async fn send(mut self, request: Request) -> Result<Response, SendError> {
        let is_get = request.method() == Method::GET;
        let response = self.sender.try_send_request(request).await?;
        if self.sender.is_ready() {
            self.return_to_pool();
        } else if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            tokio::spawn(async move {
                if self.sender.ready().await.is_ok() {
                    self.return_to_pool();
                }
            });
        }
        download::receive(response, is_get).await
    }

    pub(super) fn return_to_pool(self) {
        if let Some(pool) = self.pool.upgrade() {
            pool.put(self);
        }
    }
}

/// Idle connections, the newest last.
#[derive(Default)]
pub(super) struct Idle(Mutex<Vec<(Connection, Instant)>>);

impl Idle {
    pub(super) fn take(&self) -> Option<Connection> {
        let mut idle = lock(&self.0);
        let now = Instant::now();
        let stale = idle.partition_point(|(_, since)| now - *since > IDLE_TIMEOUT);
        idle.drain(..stale);
        std::iter::from_fn(|| idle.pop())
            .map(|(connection, _)| connection)
            .find(|connection| connection.sender.is_ready())
    }

    fn put(&self, connection: Connection) {
        let mut idle = lock(&self.0);
        if idle.len() < ALWAYS_IDLE || (idle.len() < MAX_IDLE && descriptors::has_room(DescriptorUse::Idle)) {
            idle.push((connection, Instant::now()));
        }
    }
}
