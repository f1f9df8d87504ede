//! Reading what a caller of the admin API sends.

use std::time::Duration;

use axum::{body::Body, http::StatusCode};
use http_body_util::LengthLimitError;

use crate::{http::read_body, kubernetes::Status};

const MAX_BODY_BYTES: usize = 128 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) fn bad_request(message: impl ToString) -> Status {
    Status::new(StatusCode::BAD_REQUEST, message)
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
    let read = tokio::time::timeout(BODY_TIMEOUT, read_body(body, MAX_BODY_BYTES)).await;
    let bytes = read.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(|error| match error
        .is::<LengthLimitError>(
    ) {
        true => {
            Status::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over {MAX_BODY_BYTES} bytes"))
        }
        false => bad_request(format!("cannot read the body: {error}")),
    })?;
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    if text.trim_ascii().is_empty() {
        return Ok(T::default());
    }
    serde_json::from_slice::<serde_json::Map<_, _>>(text)
        .map_err(|error| bad_request(format!("the body is not a JSON object: {error}")))?;
    // From the text again, where a key that is given twice still shows.
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(text))
        .map_err(|error| Status::new(StatusCode::UNPROCESSABLE_ENTITY, error))
}
