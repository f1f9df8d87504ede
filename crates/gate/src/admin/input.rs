//! Reads and validates the parameters and bodies of admin calls.

use std::{error::Error, time::Duration};

use axum::{body::Body, http::StatusCode};
use http_body_util::{BodyExt, Collected, LengthLimitError};
use transport::http::Response;
use wire::{Status, status_response};

use crate::migration::state::Floor;

pub(super) const MAX_BODY_BYTES: usize = 128 << 10;
pub(super) const BODY_TIMEOUT: Duration = Duration::from_secs(10);

const MAX_EXEMPT: usize = 64;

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

pub(super) fn read_floor(
    floor: Option<String>,
    groups: Option<String>,
    resources: Option<String>,
) -> Result<Option<Floor>, String> {
    let read = |name: &str, list: Option<String>, kind: &str| {
        let items =
            list.iter().flat_map(|list| list.split(',')).map(str::trim).filter(|item| !item.is_empty());
        let items = Vec::from_iter(items.map(String::from).collect::<std::collections::BTreeSet<_>>());
        let is_name = |item: &String| {
            item.len() <= 253
                && item.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.'))
        };
        match items.iter().find(|item| !is_name(item)) {
            _ if floor.is_none() && !items.is_empty() => Err(format!("{name} needs a floor")),
            Some(bad) => Err(format!("{name} holds {kind}, not {bad:?}")),
            None if items.len() > MAX_EXEMPT => Err(format!("a floor can have at most {MAX_EXEMPT} {name}")),
            None => Ok(items),
        }
    };
    let exempt_groups = read("exemptGroups", groups, "API groups, such as metrics.k8s.io")?;
    let exempt_resources = read("exemptResources", resources, "resources, such as events.events.k8s.io")?;
    let Some(floor) = floor else { return Ok(None) };
    // An empty floor is an error, because it is what a script sends when its variable is not set.
    let revision = floor.parse::<i64>().ok().filter(|revision| *revision > 0);
    let revision =
        revision.ok_or_else(|| format!("floor is a revision, a whole number above zero, not {floor:?}"))?;
    Ok(Some(Floor { revision: revision.unsigned_abs(), exempt_groups, exempt_resources }))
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
