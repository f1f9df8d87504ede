//! The `Status` object, in which the API server reports every failure.

use std::time::Duration;

use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{protobuf, watch::Encoding};

/// A Kubernetes `Status` that reports a failure.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    #[schema(example = "Status")]
    pub(super) kind: String,
    #[schema(example = "v1")]
    pub(super) api_version: String,
    pub(super) metadata: Metadata,
    #[schema(example = "Failure")]
    pub(super) status: String,
    /// What happened, for people.
    pub message: String,
    /// What happened, for programs.
    #[schema(example = "Conflict")]
    pub reason: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub details: Option<Details>,
    /// The HTTP status code.
    pub code: u16,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub(super) struct Metadata {
    /// After an expired page: a token for the rest of the list, as it is now.
    #[serde(rename = "continue", skip_serializing_if = "String::is_empty")]
    pub(super) continue_token: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Details {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) group: String,
    /// The resource, despite its name.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) kind: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub causes: Vec<Cause>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_after_seconds: Option<u64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Cause {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) reason: String,
    pub(crate) message: String,
}

impl Status {
    /// A failure with the reason that Kubernetes pairs with `code`.
    pub fn new(code: StatusCode, message: impl ToString) -> Self {
        let reason = match code.as_u16() {
            400 => "BadRequest",
            401 => "Unauthorized",
            403 => "Forbidden",
            404 => "NotFound",
            405 => "MethodNotAllowed",
            406 => "NotAcceptable",
            409 | 412 => "Conflict",
            410 => "Expired",
            413 | 431 => "RequestEntityTooLarge",
            415 => "UnsupportedMediaType",
            422 => "Invalid",
            429 => "TooManyRequests",
            503 => "ServiceUnavailable",
            504 => "Timeout",
            _ => "InternalError",
        };
        Self {
            kind: "Status".into(),
            api_version: "v1".into(),
            metadata: Metadata::default(),
            status: "Failure".into(),
            message: message.to_string(),
            reason: reason.into(),
            details: None,
            code: code.as_u16(),
        }
    }

    /// Sets `retryAfterSeconds`, rounded up, because client-go understands only whole seconds.
    pub fn retry_after(mut self, wait: Duration) -> Self {
        let seconds = wait.as_secs().saturating_add(u64::from(wait.subsec_nanos() > 0));
        self.details.get_or_insert_default().retry_after_seconds = Some(seconds.max(1));
        self
    }

    pub(crate) fn retry_after_seconds(&self) -> Option<u64> {
        self.details.as_ref()?.retry_after_seconds
    }

    pub fn encode(&self, encoding: Encoding) -> Vec<u8> {
        match encoding {
            Encoding::Json => self.to_json(),
            Encoding::Protobuf => protobuf::status(self),
        }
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
