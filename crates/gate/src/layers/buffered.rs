//! Buffers a write's body, for layers that inspect the object in it.

use std::time::Duration;

use bytes::Bytes;
use http::{StatusCode, request::Parts};
use http_body_util::LengthLimitError;
use transport::{
    budget::{Budget, NoRoom},
    http::{Body, Response},
};
use wire::{Status, event::ObjectMeta, status_response, watch::Encoding};

use crate::respond::Decision;

pub struct BufferedObject {
    pub bytes: Bytes,
    /// `None` unless the body is an object in JSON or protobuf.
    pub metadata: Option<ObjectMeta>,
}

/// Reads the whole body and parses its metadata. The error is the response to send to the client.
pub async fn buffer_object(request: &Parts, body: Body) -> Result<BufferedObject, Box<Response>> {
    let bytes = Budget::of(&request.extensions).read_body(body).await.map_err(|error| {
        let message = format!("cannot read the request's body: {error}");
        let status = if error.is::<NoRoom>() {
            Status::new(StatusCode::SERVICE_UNAVAILABLE, message).retry_after(Duration::from_secs(1))
        } else if error.is::<LengthLimitError>() {
            Status::new(StatusCode::PAYLOAD_TOO_LARGE, message)
        } else {
            Status::new(StatusCode::BAD_REQUEST, message)
        };
        Box::new(Decision::Rejected.mark(status_response(&status)))
    })?;
    // Every kind of patch is JSON too, whatever its Content-Type.
    let encoding = Encoding::of_response(&request.headers).unwrap_or(Encoding::Json);
    Ok(BufferedObject { metadata: ObjectMeta::read(encoding, &bytes), bytes })
}
