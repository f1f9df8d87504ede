//! The mover's etcd client: tonic's gRPC over `transport`'s connections.
//!
//! Calls are never retried, because the first attempt at a put could land after a later write. So a failure ends the
//! caller's work, and once the `Lock` is released, writes that are still in flight have no effect.

mod lock;
mod proto;
mod scan;
mod watch;

use std::{sync::Arc, time::Duration};

use anyhow::{Context, anyhow, bail};
use bytes::Bytes;
use http::uri::PathAndQuery;
use hyper::{body::Incoming, client::conn::http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
pub(crate) use lock::{Lease, Lock, Write};
pub(crate) use proto::{Event, KeyValue};
use proto::{LeaseGrantRequest, LeaseRequest, LeaseResponse, RangeRequest, RangeResponse, StatusResponse};
pub(crate) use scan::Scan;
use tokio::time::timeout;
use tonic::{Code, Streaming, client::Grpc, metadata::MetadataValue};
use tonic_prost::ProstCodec;
use tower::util::BoxCloneSyncService;
use transport::{
    http::{Body, BoxError, MAX_BODY_BYTES, connect::Connector, read_body},
    pool::{ConnectionClass, Pool},
};
pub(crate) use watch::Watch;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const CALL_TIMEOUT: Duration = Duration::from_secs(20);
/// The largest answer that is read. etcd limits a value to 1.5 MiB by default, and advises against more than 10 MiB.
const MAX_MESSAGE_BYTES: usize = 16 << 20;
/// The HTTP/2 flow-control window of one call. The connection's is larger, so that an unread watch blocks no other call.
const STREAM_WINDOW: u32 = 2 << 20;

type Channel = BoxCloneSyncService<http::Request<tonic::body::Body>, http::Response<Incoming>, hyper::Error>;

#[derive(Debug, thiserror::Error)]
#[error("etcd has compacted away a revision that was still needed")]
pub(crate) struct Compacted;

#[derive(Debug, thiserror::Error)]
#[error("a lease has expired")]
pub(crate) struct LeaseExpired;

#[derive(Debug, thiserror::Error)]
#[error("etcd's answer is larger than {MAX_MESSAGE_BYTES} bytes")]
struct TooLarge;

/// A connection to one member of an etcd cluster.
#[derive(Clone)]
pub(crate) struct Etcd {
    grpc: Grpc<Channel>,
    connector: Arc<Connector>,
    /// What error messages call this etcd.
    name: Arc<str>,
}

impl Etcd {
    /// Connects to the first endpoint that answers a consistent read.
    pub(crate) async fn connect(name: String, endpoints: &[Connector]) -> anyhow::Result<Self> {
        let mut problems = Vec::new();
        for connector in endpoints {
            let attempt = async {
                let grpc = handshake(connector).await.map_err(|error| anyhow!(error))?;
                let etcd = Self { grpc, connector: Arc::new(connector.clone()), name: "it".into() };
                etcd.revision().await.map(|_| etcd)
            };
            match timeout(CONNECT_TIMEOUT, attempt).await {
                Ok(Ok(etcd)) => return Ok(Self { name: name.into(), ..etcd }),
                Ok(Err(error)) => problems.push(format!("{}: {error:#}", connector.origin)),
                Err(_) => {
                    problems.push(format!("{}: no answer within {CONNECT_TIMEOUT:?}", connector.origin))
                }
            }
        }
        bail!(
            "{name} cannot be reached ({}); start it, or check the endpoints and files under `etcd` in the config",
            problems.join("; ")
        )
    }

    /// The latest revision. Every write that was acknowledged before this call is at or below it.
    pub(crate) async fn revision(&self) -> anyhow::Result<i64> {
        let request = RangeRequest { key: "shardgate".into(), ..RangeRequest::default() };
        Ok(self.range(request).await?.header.revision)
    }

    pub(crate) async fn get(&self, key: Bytes) -> anyhow::Result<Option<KeyValue>> {
        self.get_at(key, 0).await
    }

    /// The key as it was at `revision`. 0 is the latest.
    pub(crate) async fn get_at(&self, key: Bytes, revision: i64) -> anyhow::Result<Option<KeyValue>> {
        Ok(self.range(RangeRequest { key, revision, ..RangeRequest::default() }).await?.kvs.pop())
    }

    async fn range(&self, request: RangeRequest) -> anyhow::Result<RangeResponse> {
        self.call("/etcdserverpb.KV/Range", request).await
    }

    /// Grants a lease, and returns its id.
    pub(crate) async fn grant(&self, seconds: i64) -> anyhow::Result<i64> {
        // A random id, because two etcds that started together with the same settings choose the same ids.
        let request = LeaseGrantRequest { seconds, id: fastrand::i64(1..) };
        Ok(self.call::<LeaseResponse>("/etcdserverpb.Lease/LeaseGrant", request).await?.id)
    }

    /// The seconds that a lease has left. `None` if it has expired, or is not this etcd's.
    pub(crate) async fn time_to_live(&self, id: i64) -> anyhow::Result<Option<i64>> {
        let lease: LeaseResponse =
            self.call("/etcdserverpb.Lease/LeaseTimeToLive", LeaseRequest { id }).await?;
        Ok((lease.seconds >= 0).then_some(lease.seconds))
    }

    async fn revoke(&self, id: i64) -> anyhow::Result<()> {
        self.call("/etcdserverpb.Lease/LeaseRevoke", LeaseRequest { id }).await
    }

    /// Whether `other` is the same etcd cluster, tested with a lease so that no key or revision changes.
    ///
    /// Cluster ids cannot tell, because all etcds with the default peer URL have the same one.
    pub(crate) async fn is_same_as(&self, other: &Self) -> anyhow::Result<bool> {
        let lease = self.grant(60).await?;
        let is_known = other.time_to_live(lease).await?.is_some();
        self.revoke(lease).await.map(|()| is_known)
    }

    /// How many more bytes etcd can store. `None` if its quota is unknown.
    pub(crate) async fn free_bytes(&self) -> anyhow::Result<Option<u64>> {
        let status: StatusResponse = self.call("/etcdserverpb.Maintenance/Status", ()).await?;
        if status.alarms.iter().any(|alarm| alarm.contains("NOSPACE")) {
            return Ok(Some(0));
        }
        let quota = timeout(CALL_TIMEOUT, self.quota()).await.ok().flatten();
        Ok(quota.map(|quota| quota.saturating_sub(status.bytes_in_use.unsigned_abs())))
    }

    /// Before etcd 3.6, only its metrics show the quota.
    async fn quota(&self) -> Option<u64> {
        let pool = Arc::new(Pool::new(Connector::clone(&self.connector)));
        let mut request = http::Request::get("/metrics").body(Body::empty()).ok()?;
        let response = pool.send(&mut request, ConnectionClass::Exclusive).await.ok()?;
        let page = read_body(response.into_body(), MAX_BODY_BYTES).await.ok()?;
        let mut lines = std::str::from_utf8(&page).ok()?.lines();
        let quota: f64 =
            lines.find_map(|line| line.strip_prefix("etcd_server_quota_backend_bytes "))?.parse().ok()?;
        (quota > 0.0).then_some(quota as u64)
    }

    async fn call<R: prost::Message + Default + 'static>(
        &self,
        method: &'static str,
        request: impl prost::Message + 'static,
    ) -> anyhow::Result<R> {
        let mut grpc = self.grpc.clone();
        let method = PathAndQuery::from_static(method);
        let call = grpc.unary(with_leader(request), method, ProstCodec::default());
        Ok(self.answer(call).await?.into_inner())
    }

    /// Sends one request on a streaming method.
    async fn open<R: prost::Message + Default + 'static>(
        &self,
        method: &'static str,
        request: impl prost::Message + 'static,
    ) -> anyhow::Result<Streaming<R>> {
        let mut grpc = self.grpc.clone();
        let method = PathAndQuery::from_static(method);
        let call = grpc.server_streaming(with_leader(request), method, ProstCodec::default());
        Ok(self.answer(call).await?.into_inner())
    }

    /// Waits for a call, and turns its failure into one of this module's errors.
    async fn answer<T>(&self, call: impl Future<Output = tonic::Result<T>>) -> anyhow::Result<T> {
        let answered = timeout(CALL_TIMEOUT, call).await;
        let answered =
            answered.ok().with_context(|| format!("{} did not answer within {CALL_TIMEOUT:?}", self.name))?;
        answered.map_err(|status| match (status.code(), status.message()) {
            (Code::OutOfRange, message) if message.contains("compacted") => Compacted.into(),
            (Code::OutOfRange, message) if message.contains("too large") => TooLarge.into(),
            (Code::NotFound, message) if message.contains("lease") => LeaseExpired.into(),
            (_, message) => {
                let cause =
                    std::iter::successors(std::error::Error::source(&status), |&cause| cause.source()).last();
                let cause = cause.map(|cause| format!(": {cause}")).unwrap_or_default();
                anyhow!("{} failed: {}{cause}", self.name, message.escape_debug())
            }
        })
    }
}

/// Makes a member that has lost its leader fail the call, instead of leaving it open.
fn with_leader<T>(message: T) -> tonic::Request<T> {
    let mut request = tonic::Request::new(message);
    request.metadata_mut().insert("hasleader", MetadataValue::from_static("true"));
    request
}

async fn handshake(connector: &Connector) -> Result<Grpc<Channel>, BoxError> {
    let (stream, _) = connector.connect(true).await?;
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(8 * STREAM_WINDOW);
    let (sender, connection) = builder.handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let channel = tower::service_fn(move |request| http2::SendRequest::clone(&sender).send_request(request));
    let grpc = Grpc::with_origin(Channel::new(channel), connector.origin.to_string().parse()?);
    Ok(grpc.max_decoding_message_size(MAX_MESSAGE_BYTES))
}
