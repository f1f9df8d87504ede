//! The API server's exact `Status` messages for its failures, because clients match on them.

use std::time::Duration;

use http::StatusCode;

use crate::{
    Continuation, RequestInfo, ResourceVersion, Status, Verb,
    status::{Cause, Details},
};

/// Part of the API server's message for a resourceVersion that is ahead of its own.
pub const TOO_LARGE: &str = "Too large resource version";
const RETRY_AFTER: Duration = Duration::from_secs(1);

impl Status {
    /// The `Status` that an API server returns when `request` fails with `code`.
    pub fn of_server(code: StatusCode, request: &RequestInfo) -> Self {
        let resource = request.qualified_resource();
        let name = &request.name;
        let version = request.resource_version.as_ref();
        let about_the_object = |message: String| Self {
            details: Some(Details {
                name: name.to_string(),
                group: request.group.to_string(),
                kind: request.resource.to_string(),
                ..Details::default()
            }),
            ..Self::new(code, message)
        };
        match (code.as_u16(), request.verb) {
            (401, _) => Self::new(code, "Unauthorized"),
            (403, _) if name.is_empty() => about_the_object(format!("{resource} is forbidden")),
            (403, _) => about_the_object(format!("{resource} {name:?} is forbidden")),
            (404, _) if name.is_empty() => {
                Self::new(code, "the server could not find the requested resource")
            }
            (404, _) => about_the_object(format!("{resource} {name:?} not found")),
            (409, Verb::Create) => Self {
                reason: "AlreadyExists".into(),
                ..about_the_object(format!("{resource} {name:?} already exists"))
            },
            (409, _) => about_the_object(format!(
                "Operation cannot be fulfilled on {resource} {name:?}: the object has been modified; please \
                 apply your changes to the latest version and try again"
            )),
            (410, Verb::Watch) => Self::too_old(version),
            (410, _) => match &request.continue_token {
                Some(token) => Self::expired_page(token),
                None => Self::new(code, "The resourceVersion for the provided list is too old."),
            },
            (429, _) => {
                Self::new(code, "Too many requests, please try again later.").retry_after(RETRY_AFTER)
            }
            (500, _) => {
                Self::with_cause(code, "Internal error occurred: injected fault", "", "injected fault")
            }
            (503, _) => Self::new(code, "the server is currently unable to handle the request"),
            (504, verb) if verb.is_read() && !resource.is_empty() => Self::too_large(version),
            (504, _) => Self::timeout(),
            _ => Self::new(code, code.canonical_reason().unwrap_or("Error")),
        }
    }

    /// The 409 for a create with `generateName: <prefix>`, when every generated name was taken.
    pub fn no_unique_name(create: &RequestInfo, prefix: &str) -> Self {
        let named = RequestInfo { name: format!("{prefix}x7k2p").into(), ..create.clone() };
        let mut status = Self::of_server(StatusCode::CONFLICT, &named).retry_after(RETRY_AFTER);
        status.message.push_str(", the server was not able to generate a unique name for the object");
        status
    }

    /// The 410 for a watch whose resourceVersion has been compacted away.
    pub fn too_old(version: Option<&ResourceVersion>) -> Self {
        let version = version.and_then(ResourceVersion::number).unwrap_or(0);
        let oldest = version.saturating_add(1);
        Self::new(StatusCode::GONE, format!("too old resource version: {version} ({oldest})"))
    }

    /// The 504 for a request that timed out in the server. A write may still commit afterwards.
    pub fn timeout() -> Self {
        let message = "Timeout: request did not complete within the allotted timeout";
        Self { details: Some(Details::default()), ..Self::new(StatusCode::GATEWAY_TIMEOUT, message) }
    }

    fn too_large(version: Option<&ResourceVersion>) -> Self {
        let version = version.and_then(ResourceVersion::number).unwrap_or(1);
        let message = format!("Timeout: {TOO_LARGE}: {version}, current: {}", version.saturating_sub(1));
        Self::with_cause(StatusCode::GATEWAY_TIMEOUT, &message, "ResourceVersionTooLarge", TOO_LARGE)
            .retry_after(RETRY_AFTER)
    }

    fn expired_page(token: &str) -> Self {
        let expired = "The provided continue parameter is too old to display a consistent list result. You \
                       can start a new list without the continue parameter";
        let Some(token) = Continuation::at_latest(token) else {
            return Self::new(StatusCode::GONE, format!("{expired}."));
        };
        let message = format!(
            "{expired}, or use the continue token in this response to retrieve the remainder of the results. \
             Continuing with the provided token results in an inconsistent list - objects that were created, \
             modified, or deleted between the time the first chunk was returned and now may show up in the list."
        );
        let mut status = Self::new(StatusCode::GONE, message);
        status.metadata.continue_token = token;
        status
    }

    fn with_cause(code: StatusCode, message: &str, reason: &str, cause: &str) -> Self {
        let causes = vec![Cause { reason: reason.into(), message: cause.into() }];
        Self { details: Some(Details { causes, ..Details::default() }), ..Self::new(code, message) }
    }
}
