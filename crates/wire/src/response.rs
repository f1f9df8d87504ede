//! A `Status` as an HTTP response.

use axum_core::{
    body::Body,
    response::{IntoResponse, Response},
};
use http::{
    HeaderValue, StatusCode,
    header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER, X_CONTENT_TYPE_OPTIONS},
};

use crate::{Status, watch::Encoding};

pub fn status_response(status: &Status) -> Response {
    failure_response(status, Encoding::Json.content_type(), status.to_json())
}

/// A response with the code and headers of `status`, and the given body.
pub fn failure_response(status: &Status, content_type: HeaderValue, body: Vec<u8>) -> Response {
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

impl IntoResponse for Status {
    fn into_response(self) -> Response {
        status_response(&self)
    }
}
