//! The error responses that faults send in place of the shard's.

use http::{HeaderMap, HeaderValue, StatusCode};

use super::{
    Subject,
    action::{Format, Respond},
};
use crate::{
    http::{Response, failure_response, in_stream_response},
    kubernetes::{RequestInfo, Status, watch::Encoding},
};

pub(super) fn failure(action: &Respond, subject: &Subject, request: &HeaderMap) -> Response {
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
pub(crate) fn substitute(code: StatusCode, info: &RequestInfo, request: &HeaderMap) -> Response {
    let status =
        if code == StatusCode::GATEWAY_TIMEOUT { Status::timeout() } else { Status::of_server(code, info) };
    negotiated(&status, request)
}

fn negotiated(status: &Status, request: &HeaderMap) -> Response {
    let encoding = Encoding::accepted(request);
    failure_response(status, encoding.content_type(), status.encode(encoding))
}
