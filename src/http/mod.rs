//! The messages that pass through the stack, and the one place where a `Status` becomes a response.

pub(crate) mod coalesce;
pub(crate) mod connect;
pub(crate) mod tls;

use std::{convert::Infallible, time::Duration};

pub(crate) use axum::body::Body;
use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue, StatusCode,
    header::{CACHE_CONTROL, CONTENT_TYPE, EXPECT, RETRY_AFTER, X_CONTENT_TYPE_OPTIONS},
};
use http_body::Body as _;
use http_body_util::{BodyExt, Limited};
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
use tokio_util::sync::CancellationToken;
use tower::Service;

use crate::kubernetes::{Status, event::Failure, headers, watch::Encoding, websocket};

pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;
pub(crate) type Request = http::Request<Body>;
pub(crate) type Response = http::Response<Body>;

/// The most of a request's body that the gate reads itself. Above the API server's own limit of 3 MiB.
pub(crate) const MAX_BODY_BYTES: usize = 4 << 20;
/// Go's limit. hyper's defaults would refuse large tokens and long lists of impersonated groups.
pub(crate) const MAX_HEADER_BYTES: usize = 1 << 20;
pub(crate) const MAX_HEADERS: usize = 4096;
const DISCARD_TIMEOUT: Duration = Duration::from_secs(10);

/// A layer of the stack, or the whole of it. It is always ready, and a refusal is a response.
pub(crate) trait Handler:
    Service<Request, Response = Response, Error = Infallible, Future: Send> + Clone + Send + Sync + 'static
{
}

impl<S> Handler for S where
    S: Service<Request, Response = Response, Error = Infallible, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static
{
}

/// Implements `Service` for a [`Handler`], given its future and its `call`.
macro_rules! handler {
    ($name:ident $(<$inner:ident>)?, $future:ty, $($call:tt)+) => {
        impl$(<$inner: $crate::http::Handler>)? tower::Service<$crate::http::Request> for $name$(<$inner>)? {
            type Response = $crate::http::Response;
            type Error = std::convert::Infallible;
            type Future = $future;

            fn poll_ready(&mut self, _: &mut std::task::Context<'_>) -> std::task::Poll<Result<(), Self::Error>> {
                std::task::Poll::Ready(Ok(()))
            }

            $($call)+
        }
    };
}

pub(crate) use handler;

pub(crate) type Answer = Result<Response, Infallible>;

/// What the gate did with a request. A response without one was forwarded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Decision {
    #[default]
    Forwarded,
    /// Forwarded to a closed cluster.
    Bypassed,
    /// Forwarded after waiting for its cluster to reopen.
    Held,
    /// 410 from a closed cluster, as a status or as an event.
    Expired,
    /// 410 from the fence, likewise.
    Fenced,
    /// 503 from a closed cluster.
    Refused,
    /// A bad path, an unknown cluster or a bad credential.
    Rejected,
    /// The shard did not answer.
    Failed,
    /// A fault answered, or withheld the answer.
    Injected,
}

impl Decision {
    pub(crate) const ALL: [Self; 9] = [
        Self::Forwarded,
        Self::Bypassed,
        Self::Held,
        Self::Expired,
        Self::Fenced,
        Self::Refused,
        Self::Rejected,
        Self::Failed,
        Self::Injected,
    ];

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Forwarded => "forwarded",
            Self::Bypassed => "bypassed",
            Self::Held => "held",
            Self::Expired => "expired",
            Self::Fenced => "fenced",
            Self::Refused => "refused",
            Self::Rejected => "rejected",
            Self::Failed => "failed",
            Self::Injected => "injected",
        }
    }

    pub(crate) fn mark(self, mut response: Response) -> Response {
        response.extensions_mut().insert(self);
        response
    }
}

pub(crate) fn status_response(status: &Status) -> Response {
    failure_response(status, Encoding::Json.content_type(), status.to_json())
}

/// The code and headers of `status`, with any body.
pub(crate) fn failure_response(status: &Status, content_type: HeaderValue, body: Vec<u8>) -> Response {
    let mut response = Response::new(Body::from(body));
    *response.status_mut() = StatusCode::from_u16(status.code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, content_type);
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-cache, private"));
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    if let Some(seconds) = status.retry_after_seconds() {
        headers.insert(RETRY_AFTER, seconds.into());
    }
    response
}

/// A watch that fails as an API server's does: HTTP 200, one `ERROR` event, end of stream.
pub(crate) fn event_response(encoding: Encoding, status: &Status) -> Response {
    let mut response = Response::new(Body::from(encoding.error_event(status)));
    response.headers_mut().insert(CONTENT_TYPE, encoding.stream_content_type());
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-cache, private"));
    response
}

/// Makes the server break the stream instead of sending the response that carries it: at once, or when the
/// token is cancelled. The layers in between are done with the request, so a drain does not wait for it.
#[derive(Clone)]
pub(crate) struct Silence(pub(crate) Option<CancellationToken>);

impl Silence {
    pub(crate) fn into_response(self) -> Response {
        let mut response = Response::default();
        *response.status_mut() = StatusCode::BAD_GATEWAY;
        response.extensions_mut().insert(self);
        response
    }
}

/// The status code that the client gets, or 0 for none.
pub(crate) fn code_of(response: &Response) -> u16 {
    if response.extensions().get::<Silence>().is_some() { 0 } else { response.status().as_u16() }
}

/// What `answer` sends on a connection once it has switched protocols.
#[derive(Clone)]
struct LastWords(Bytes);

/// A watch that fails with one `ERROR` event, over HTTP or WebSocket, whichever the request asks for.
pub(crate) fn in_stream_response(request: &HeaderMap, status: &Status) -> Response {
    let encoding = Encoding::accepted(request);
    match headers::is_upgrade(request) {
        true => {
            websocket_event_response(request, encoding, status).unwrap_or_else(|| status_response(status))
        }
        false => event_response(encoding, status),
    }
}

/// `None` if the request is not a WebSocket handshake.
fn websocket_event_response(request: &HeaderMap, encoding: Encoding, status: &Status) -> Option<Response> {
    let mut response = Response::default();
    *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
    *response.headers_mut() = websocket::accept(request)?;
    response.extensions_mut().insert(LastWords(websocket::error_and_close(encoding, status)));
    // For the layers above, which see no body.
    response.extensions_mut().insert(Failure { code: status.code, message: status.message.clone() });
    Some(response)
}

/// Answers a request in the gate, without forwarding it.
pub(crate) fn answer(request: Request, decision: Decision, mut response: Response) -> Response {
    if let Some(LastWords(bytes)) = response.extensions_mut().remove() {
        tokio::spawn(tokio::time::timeout(DISCARD_TIMEOUT, async move {
            let mut socket = TokioIo::new(hyper::upgrade::on(request).await?);
            socket.write_all(&bytes).await?;
            socket.shutdown().await?;
            // Closing with the client's reply unread would reset the connection, and might lose the bytes.
            Ok::<_, BoxError>(tokio::io::copy(&mut socket, &mut tokio::io::sink()).await?)
        }));
    } else if !request.headers().contains_key(EXPECT) {
        discard(request.into_body());
    }
    decision.mark(response)
}

/// Reads and drops the rest of a request's body. A client that sends it all before it reads would
/// otherwise see a broken pipe instead of the answer.
pub(crate) fn discard(body: Body) {
    if !body.is_end_stream()
        && let Ok(runtime) = tokio::runtime::Handle::try_current()
    {
        let mut body = Limited::new(body, MAX_BODY_BYTES);
        let read = async move { while let Some(Ok(_)) = body.frame().await {} };
        runtime.spawn(async { tokio::time::timeout(DISCARD_TIMEOUT, read).await });
    }
}

/// Answers a request that no shard should see.
pub(crate) fn reject(request: Request, code: StatusCode, message: impl ToString) -> Response {
    answer(request, Decision::Rejected, status_response(&Status::new(code, message)))
}

/// Reads a whole body of at most `limit` bytes.
pub(crate) async fn read_body(body: Body, limit: usize) -> Result<Bytes, BoxError> {
    Ok(Limited::new(body, limit).collect().await?.to_bytes())
}
