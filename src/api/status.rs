//! The `Status` object, which is how the API server words every failure.

use std::time::Duration;

use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A Kubernetes `Status` that reports a failure.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Status {
    #[schema(example = "Status")]
    kind: String,
    #[schema(example = "v1")]
    api_version: String,
    metadata: Metadata,
    #[schema(example = "Failure")]
    status: String,
    /// What happened, for people.
    pub(crate) message: String,
    /// What happened, for programs.
    #[schema(example = "Conflict")]
    pub(crate) reason: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) details: Option<Details>,
    /// The HTTP status code.
    pub(crate) code: u16,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
struct Metadata {}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Details {
    pub(crate) retry_after_seconds: u64,
}

impl Status {
    /// A failure with the reason that Kubernetes pairs with `code`.
    pub(crate) fn new(code: StatusCode, message: impl ToString) -> Self {
        let reason = match code.as_u16() {
            400 => "BadRequest",
            401 => "Unauthorized",
            403 => "Forbidden",
            404 => "NotFound",
            405 => "MethodNotAllowed",
            409 | 412 => "Conflict",
            410 => "Expired",
            413 | 431 => "RequestEntityTooLarge",
            422 => "Invalid",
            503 => "ServiceUnavailable",
            504 => "Timeout",
            _ => "InternalError",
        };
        Self {
            kind: "Status".into(),
            api_version: "v1".into(),
            metadata: Metadata {},
            status: "Failure".into(),
            message: message.to_string(),
            reason: reason.into(),
            details: None,
            code: code.as_u16(),
        }
    }

    /// Invites a retry. client-go understands only whole seconds, so the wait is rounded up.
    pub(crate) fn retry_after(self, wait: Duration) -> Self {
        let seconds = wait.as_secs().saturating_add(u64::from(wait.subsec_nanos() > 0));
        Self { details: Some(Details { retry_after_seconds: seconds.max(1) }), ..self }
    }

    pub(crate) fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a Status holds only strings and numbers")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_is_spelled_as_the_api_server_spells_it() {
        let status =
            Status::new(StatusCode::SERVICE_UNAVAILABLE, "a \"b\"").retry_after(Duration::from_millis(1200));
        assert_eq!(
            String::from_utf8(status.to_json()).unwrap(),
            r#"{"kind":"Status","apiVersion":"v1","metadata":{},"status":"Failure","message":"a \"b\"","reason":"ServiceUnavailable","details":{"retryAfterSeconds":2},"code":503}"#
        );
    }
}
