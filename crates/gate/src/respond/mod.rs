//! What every layer uses to answer a request: the trait bounds of a service, and the gate's own responses.

mod decision;
mod own;

use std::convert::Infallible;

use bytes::Bytes;
pub use decision::Decision;
pub use own::{NoResponse, code_of, reject, reject_skipped_layer};
pub(crate) use own::{answer, event_response, in_stream_response, panic_response};
use tower::Service;
use transport::http::{BoxError, Request, Response};

pub(crate) type Answer = Result<Response, Infallible>;

/// The trait bounds on a service of the gate. The service has no errors, because a refusal is a response.
pub trait Handler:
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
