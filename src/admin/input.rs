//! Reading what a caller of the admin API sends.

use std::{error::Error, time::Duration};

use axum::{body::Body, http::StatusCode};
use http_body_util::{BodyExt, Collected, LengthLimitError};

use crate::{
    http::{Response, status_response},
    kubernetes::Status,
};

pub(super) const MAX_BODY_BYTES: usize = 128 << 10;
pub(super) const BODY_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) fn bad_request(message: impl ToString) -> Status {
    Status::new(StatusCode::BAD_REQUEST, message)
}

fn too_large() -> Status {
    Status::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over {MAX_BODY_BYTES} bytes"))
}

/// tower-http answers a `Content-Length` over the limit in plain text, but every error of this API is a `Status`.
pub(super) async fn too_large_as_status(response: Response) -> Response {
    if response.status() == StatusCode::PAYLOAD_TOO_LARGE { status_response(&too_large()) } else { response }
}

pub(super) fn read_flag(name: &str, value: Option<String>) -> Result<bool, String> {
    match value.as_deref() {
        None | Some("" | "false" | "0") => Ok(false),
        Some("true" | "1") => Ok(true),
        Some(other) => Err(format!("{name} is true or false, not {other:?}")),
    }
}

/// Reads a JSON object whatever the Content-Type. An empty body is an empty object.
pub(super) async fn read_json<T: serde::de::DeserializeOwned + Default>(body: Body) -> Result<T, Status> {
    // The router's layers bound the body's size and time.
    let bytes = body.collect().await.map(Collected::to_bytes).map_err(|error| {
        let mut causes = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
        match causes.any(|cause| cause.is::<LengthLimitError>()) {
            true => too_large(),
            false => bad_request(format!("cannot read the body: {error}")),
        }
    })?;
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    if text.trim_ascii().is_empty() {
        return Ok(T::default());
    }
    serde_json::from_slice::<serde_json::Map<_, _>>(text)
        .map_err(|error| bad_request(format!("the body is not a JSON object: {error}")))?;
    // Parse the text again, not the map, which would hide a duplicate key.
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(text))
        .map_err(|error| Status::new(StatusCode::UNPROCESSABLE_ENTITY, error))
}
