//! HTTP as every part of the gate uses it: requests and bodies, the gate's own answers, TLS and connecting.

mod body;
pub(crate) mod coalesce;
pub(crate) mod connect;
mod decision;
pub(crate) mod proxy;
mod respond;
pub(crate) mod tls;

use std::convert::Infallible;

pub(crate) use axum::body::Body;
pub(crate) use body::{BodyObserver, MAX_BODY_BYTES, discard, observe_body, read_body};
use bytes::Bytes;
pub(crate) use decision::Decision;
pub(crate) use respond::{
    NoResponse, answer, code_of, event_response, failure_response, in_stream_response, panic_response,
    reject, reject_skipped_layer, status_response,
};
use tower::Service;

pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;
pub(crate) type Request = http::Request<Body>;
pub(crate) type Response = http::Response<Body>;
pub(crate) type Answer = Result<Response, Infallible>;

/// Go's limit on the size of headers. hyper's defaults would refuse large tokens and long lists of impersonated groups.
pub(crate) const MAX_HEADER_BYTES: usize = 1 << 20;
pub(crate) const MAX_HEADERS: usize = 4096;

/// Short for the bounds on a service of the gate. It has no errors, because a refusal is a response.
pub(crate) trait Handler:
    Service<Request, Response = http::Response<Self::Body>, Error = Infallible, Future: Send>
    + Clone
    + Send
    + Sync
    + 'static
{
    type Body: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + Unpin + 'static;
}

impl<S, B> Handler for S
where
    S: Service<Request, Response = http::Response<B>, Error = Infallible, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static,
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + Unpin + 'static,
{
    type Body = B;
}

/// Takes the service that has been polled ready, for a future to own, and leaves a clone in its place. Calling the
/// clone would break tower's contract, because a clone is not ready.
pub(crate) fn take_ready<S: Clone>(service: &mut S) -> S {
    let clone = service.clone();
    std::mem::replace(service, clone)
}
