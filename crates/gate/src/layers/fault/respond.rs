//! The actions `respond` and `loseResponse`, which replace the shard's response. Extra layers can use them too.

use http::{HeaderMap, HeaderValue, StatusCode};
use transport::http::{Request, Response};
use wire::{RequestInfo, Status, failure_response, watch::Encoding};

use super::{
    Subject,
    action::{Format, Respond},
};
use crate::respond::{Decision, answer, in_stream_response};

/// The status code of a shard's response that `loseResponse` discarded. It is in the substitute response's extensions.
#[derive(Clone, Copy)]
pub struct LostResponse(pub StatusCode);

/// Answers a request without forwarding it.
pub fn respond(request: Request, action: &Respond, subject: &Subject) -> Response {
    let response = failure(action, subject, request.headers());
    answer(request, Decision::Injected, response)
}

/// Returns `substitute` in place of the shard's response, whose status code was `lost`.
pub fn lose_response(lost: StatusCode, mut substitute: Response) -> Response {
    substitute.extensions_mut().insert(LostResponse(lost));
    Decision::Injected.mark(substitute)
}

fn failure(action: &Respond, subject: &Subject, request: &HeaderMap) -> Response {
    let mut status = match (action.code.0, &subject.generate_name) {
        (StatusCode::CONFLICT, prefix) if subject.info.name.is_empty() && !prefix.is_empty() => {
            Status::no_unique_name(&subject.info, prefix)
        }
        (code, _) => Status::of_server(code, &subject.info),
    };
    status.reason = action.reason.clone().unwrap_or(status.reason);
    status.message = action.message.clone().unwrap_or(status.message);
    if let Some(details) = &mut status.details {
        details.retry_after_seconds.take_if(|_| action.retry_after.is_some());
        details.causes.retain(|_| action.causes != Some(false));
    }
    if let Some(wait) = action.retry_after.filter(|wait| !wait.is_zero()) {
        status = status.retry_after(wait);
    }
    match action.format.unwrap_or_default() {
        Format::Status => negotiated(&status, request),
        Format::Event => in_stream_response(request, &status),
        Format::Text => {
            let content_type = HeaderValue::from_static("text/plain; charset=utf-8");
            failure_response(&status, content_type, format!("{}\n", status.message).into())
        }
    }
}

/// The response that `loseResponse` sends instead of the shard's. A 504 is always worded as a plain timeout here.
pub fn substitute(code: StatusCode, info: &RequestInfo, request: &HeaderMap) -> Response {
    let status =
        if code == StatusCode::GATEWAY_TIMEOUT { Status::timeout() } else { Status::of_server(code, info) };
    negotiated(&status, request)
}

fn negotiated(status: &Status, request: &HeaderMap) -> Response {
    let encoding = Encoding::accepted(request);
    failure_response(status, encoding.content_type(), status.encode(encoding))
}
