//! Reads a write's body whole, for the layers that look at the object in it: faults and the recorder.

use bytes::Bytes;
use http::{StatusCode, request::Parts};
use http_body_util::LengthLimitError;

use crate::{
    http::{Body, Decision, Response, status_response},
    kubernetes::{Status, event::ObjectMeta, watch::Encoding},
    server::Budget,
};

/// The body of a write, which the gate has read whole.
pub(crate) struct BufferedObject {
    pub(crate) bytes: Bytes,
    /// `None` unless the body is an object in JSON or protobuf.
    pub(crate) metadata: Option<ObjectMeta>,
}

/// Reads the whole body and parses its metadata. The error is the response to send to the client.
pub(crate) async fn buffer_object(request: &Parts, body: Body) -> Result<BufferedObject, Box<Response>> {
    let bytes = Budget::of(&request.extensions).read_body(body).await.map_err(|error| {
        let code = if error.is::<LengthLimitError>() {
            StatusCode::PAYLOAD_TOO_LARGE
        } else {
            StatusCode::BAD_REQUEST
        };
        let status = Status::new(code, format!("cannot read the request's body: {error}"));
        Box::new(Decision::Rejected.mark(status_response(&status)))
    })?;
    // Every kind of patch is JSON too, whatever its Content-Type.
    let encoding = Encoding::of_response(&request.headers).unwrap_or(Encoding::Json);
    Ok(BufferedObject { metadata: ObjectMeta::read(encoding, &bytes), bytes })
}
