//! Responses that the gate makes itself, without asking a shard.

use std::any::Any;

use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue, StatusCode,
    header::{CACHE_CONTROL, CONTENT_TYPE, EXPECT},
};
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
use tokio_util::sync::CancellationToken;
use transport::http::{Body, BoxError, DISCARD_TIMEOUT, Request, Response, discard};
use wire::{Status, event::Failure, headers, status_response, watch::Encoding, websocket};

use super::Decision;

/// A watch that fails as an API server's does: HTTP 200, one `ERROR` event, end of stream.
pub(crate) fn event_response(encoding: Encoding, status: &Status) -> Response {
    let mut response = Response::new(Body::from(encoding.error_event(status)));
    response.headers_mut().insert(CONTENT_TYPE, encoding.stream_content_type());
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-cache, private"));
    response
}

/// A response extension that makes `server` break the stream instead of sending the response: at once, or when the
/// token is cancelled. The other layers count the request as answered, so a drain does not wait for it.
#[derive(Clone)]
pub struct NoResponse(pub Option<CancellationToken>);

impl NoResponse {
    pub fn into_response(self) -> Response {
        let mut response = Response::default();
        *response.status_mut() = StatusCode::BAD_GATEWAY;
        response.extensions_mut().insert(self);
        response
    }
}

/// The status code that the client gets, or 0 for a [`NoResponse`].
pub fn code_of<B>(response: &http::Response<B>) -> u16 {
    if response.extensions().get::<NoResponse>().is_some() { 0 } else { response.status().as_u16() }
}

/// The WebSocket messages that `answer` sends once the connection has switched protocols.
#[derive(Clone)]
struct FinalMessages(Bytes);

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
    response.extensions_mut().insert(FinalMessages(websocket::error_and_close(encoding, status)));
    // Tells the outer layers of the failure, because this response has no body for them to read.
    response.extensions_mut().insert(Failure { code: status.code, message: status.message.clone() });
    Some(response)
}

/// Answers a request in the gate, without forwarding it.
pub(crate) fn answer(
    request: http::Request<impl http_body::Body + Send + 'static>,
    decision: Decision,
    mut response: Response,
) -> Response {
    if let Some(FinalMessages(bytes)) = response.extensions_mut().remove() {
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

/// Answers a request that no shard should see.
pub fn reject(
    request: http::Request<impl http_body::Body + Send + 'static>,
    code: StatusCode,
    message: impl ToString,
) -> Response {
    answer(request, Decision::Rejected, status_response(&Status::new(code, message)))
}

/// Answers a request that lacks what an earlier layer should have left in its extensions.
pub fn reject_skipped_layer(request: Request) -> Response {
    reject(request, StatusCode::INTERNAL_SERVER_ERROR, "the request skipped a layer of the gate")
}

/// The response to a request whose handler has panicked. There is no `Retry-After`, because the request may have taken
/// effect. The panic hook has already printed the panic's message.
pub(crate) fn panic_response(_panic: Box<dyn Any + Send>) -> Response {
    tracing::error!("a request's handler panicked");
    let message = "the gate failed while it handled the request, which may or may not have been processed";
    Decision::Failed.mark(status_response(&Status::new(StatusCode::INTERNAL_SERVER_ERROR, message)))
}
