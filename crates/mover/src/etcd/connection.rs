//! One gRPC connection to an etcd cluster. When its member fails, it goes to whichever member answers first.

use std::{sync::Arc, time::Duration};

use anyhow::anyhow;
use bytes::Bytes;
use futures_util::{StreamExt, stream, stream::FuturesUnordered};
use http::uri::PathAndQuery;
use hyper::{body::Incoming, client::conn::http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tonic::{Streaming, client::Grpc, metadata::MetadataValue};
use tonic_prost::ProstCodec;
use tower::util::BoxCloneSyncService;
use transport::http::{BoxError, connect::Connector};

use super::{
    errors::{self, Unavailable},
    proto::{RANGE, RangeRequest, RangeResponse},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// When a call has waited this long, a new connection tells whether the member is silent, or the link only busy.
const SUSPICION: Duration = Duration::from_secs(3);
/// How long a failed call is repeated. An election takes a second or two.
const FAILOVER_TIMEOUT: Duration = Duration::from_secs(10);
const FAILOVER_INTERVAL: Duration = Duration::from_millis(200);
/// The largest answer that is read. etcd limits a value to 1.5 MiB by default, and advises against more than 10 MiB.
pub(super) const MAX_MESSAGE_BYTES: usize = 16 << 20;
/// The HTTP/2 flow-control window of one call. The connection's is larger, so that an unread watch blocks no other call.
const STREAM_WINDOW: u32 = 8 << 20;

type Channel = BoxCloneSyncService<http::Request<tonic::body::Body>, http::Response<Incoming>, hyper::Error>;

/// What all connections to one etcd share.
pub(super) struct Address {
    /// What error messages call this etcd.
    pub(super) name: String,
    pub(super) endpoints: Vec<Connector>,
    /// The only keys that the mover reads, watches or writes.
    pub(super) prefix: String,
}

impl Address {
    /// The start of the mover's own keys. No API server uses it, because a custom resource's group has a dot.
    pub(super) fn own_prefix(&self) -> Bytes {
        format!("{}shardgate/", self.prefix).into()
    }
}

pub(super) struct Connection {
    address: Arc<Address>,
    /// A member that leaves a call unanswered for this long has failed.
    patience: Duration,
    member: Mutex<Option<Arc<Member>>>,
}

impl Connection {
    /// Connects at the first call.
    pub(super) fn new(address: Arc<Address>, patience: Duration) -> Self {
        Self { address, patience, member: Mutex::default() }
    }

    /// The member in use, or a new one if that has failed.
    pub(super) async fn member(&self) -> anyhow::Result<Arc<Member>> {
        let mut member = self.member.lock().await;
        match member.as_ref().filter(|member| !member.failure.is_cancelled()) {
            Some(member) => Ok(member.clone()),
            None => Ok(member.insert(Arc::new(self.first_to_answer().await?)).clone()),
        }
    }

    async fn first_to_answer(&self) -> anyhow::Result<Member> {
        let attempts = self
            .address
            .endpoints
            .iter()
            .map(async |connector| (connector, connect(connector, &self.address).await));
        let mut attempts = FuturesUnordered::from_iter(attempts);
        let mut problems = Vec::new();
        while let Some((connector, attempt)) = attempts.next().await {
            match attempt {
                Ok(grpc) => {
                    return Ok(Member {
                        grpc,
                        connector: connector.clone(),
                        address: self.address.clone(),
                        patience: self.patience,
                        failure: CancellationToken::new(),
                        probing: Mutex::default(),
                    });
                }
                Err(error) if error.is::<errors::Denied>() => return Err(error),
                Err(error) => problems.push(format!("{connector}: {error:#}")),
            }
        }
        Err(Unavailable(format!(
            "{} cannot be reached ({}); start it, or check the endpoints and files under `etcd` in the config",
            self.address.name,
            problems.join("; ")
        ))
        .into())
    }

    /// Makes a call that does no harm if it takes effect twice, or late.
    pub(super) async fn call<R: Message + Default + 'static>(
        &self,
        method: &'static str,
        request: impl Message + Clone + 'static,
    ) -> anyhow::Result<R> {
        with_failover(|| async { self.member().await?.call(method, request.clone()).await }).await
    }
}

/// Repeats `attempt` for a while, if it fails because a member is lost or has no leader.
pub(super) async fn with_failover<T, F>(mut attempt: impl FnMut() -> F) -> anyhow::Result<T>
where
    F: Future<Output = anyhow::Result<T>>,
{
    let mut error = match attempt().await {
        Err(error) if error.is::<Unavailable>() => error,
        result => return result,
    };
    let deadline = Instant::now() + FAILOVER_TIMEOUT;
    while Instant::now() < deadline {
        match tokio::time::timeout_at(deadline, attempt()).await {
            Ok(Err(again)) if again.is::<Unavailable>() => error = again,
            Ok(result) => return result,
            Err(_) => break,
        }
        sleep(FAILOVER_INTERVAL).await;
    }
    Err(error)
}

/// An open connection to one member.
pub(super) struct Member {
    grpc: Grpc<Channel>,
    pub(super) connector: Connector,
    address: Arc<Address>,
    patience: Duration,
    /// Ends every call that is waiting.
    failure: CancellationToken,
    /// Held by the one call that looks whether the member is silent.
    probing: Mutex<()>,
}

impl Member {
    pub(super) async fn call<R: Message + Default + 'static>(
        &self,
        method: &'static str,
        request: impl Message + 'static,
    ) -> anyhow::Result<R> {
        let mut grpc = self.grpc.clone();
        let call = grpc.unary(with_leader(request), PathAndQuery::from_static(method), ProstCodec::default());
        Ok(self.answer(call).await?.into_inner())
    }

    /// Sends one request on a streaming method. This side of the stream stays open, because kine and etcd's grpc-proxy
    /// end a stream whose client has finished sending.
    pub(super) async fn open<R: Message + Default + 'static>(
        &self,
        method: &'static str,
        request: impl Message + 'static,
    ) -> anyhow::Result<Streaming<R>> {
        let mut grpc = self.grpc.clone();
        let requests = with_leader(stream::iter([request]).chain(stream::pending()));
        let call = grpc.streaming(requests, PathAndQuery::from_static(method), ProstCodec::default());
        Ok(self.answer(call).await?.into_inner())
    }

    pub(super) async fn next<R>(&self, responses: &mut Streaming<R>) -> anyhow::Result<R> {
        let next = async {
            responses.message().await?.ok_or_else(|| tonic::Status::unavailable("it has ended a stream"))
        };
        self.answer(next).await
    }

    async fn answer<T>(&self, call: impl Future<Output = tonic::Result<T>>) -> anyhow::Result<T> {
        let Self { address, patience, .. } = self;
        let unavailable = |cause: &str| Unavailable(format!("{} {cause}", address.name)).into();
        let error = tokio::select! {
            biased;
            answer = timeout(*patience, call) => match answer {
                Ok(Ok(answer)) => return Ok(answer),
                Ok(Err(status)) => errors::of(&status, address),
                Err(_) => unavailable(&format!("did not answer within {patience:?}")),
            },
            () = self.failure.cancelled() => unavailable("has failed"),
            () = self.falls_silent() => unavailable("has fallen silent"),
        };
        if error.is::<Unavailable>() {
            self.failure.cancel();
        }
        Err(error)
    }

    async fn falls_silent(&self) {
        sleep(SUSPICION).await;
        let _probing = self.probing.lock().await;
        while Box::pin(connect(&self.connector, &self.address)).await.is_ok() {
            sleep(SUSPICION).await;
        }
    }
}

/// Makes a member that has lost its leader fail the call, instead of leaving it open.
fn with_leader<T>(message: T) -> tonic::Request<T> {
    let mut request = tonic::Request::new(message);
    request.metadata_mut().insert("hasleader", MetadataValue::from_static("true"));
    request
}

/// Succeeds once the member has answered a consistent read.
async fn connect(connector: &Connector, address: &Address) -> anyhow::Result<Grpc<Channel>> {
    let attempt = async {
        let mut grpc = handshake(connector).await.map_err(|error| anyhow!(error))?;
        let read = with_leader(RangeRequest::of(address.own_prefix()));
        let read = grpc
            .unary::<_, RangeResponse, _>(read, PathAndQuery::from_static(RANGE), ProstCodec::default())
            .await;
        read.map(|_| grpc).map_err(|status| errors::of(&status, address))
    };
    timeout(CONNECT_TIMEOUT, attempt).await.map_err(|_| anyhow!("no answer within {CONNECT_TIMEOUT:?}"))?
}

async fn handshake(connector: &Connector) -> Result<Grpc<Channel>, BoxError> {
    let (stream, _) = connector.connect(true).await?;
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(16 * STREAM_WINDOW);
    let (sender, connection) = builder.handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let channel = tower::service_fn(move |request| http2::SendRequest::clone(&sender).send_request(request));
    let grpc = Grpc::with_origin(Channel::new(channel), connector.origin.to_string().parse()?);
    Ok(grpc.max_decoding_message_size(MAX_MESSAGE_BYTES))
}
