//! What a closed cluster answers to a caller who may not bypass it.

use config::{MigrationSettings, WatchExpiry};
use http::{HeaderMap, StatusCode};
use transport::http::Response;
use wire::{RequestInfo, Status, Verb, status_response};

use crate::respond::{Decision, in_stream_response};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ClosedAnswer {
    /// HTTP 410. It has no `Retry-After`, because the same request can never work again.
    Expire,
    /// A watch that opens, sends an `ERROR` 410 event, and ends.
    ExpireInStream,
    /// HTTP 503 with `Retry-After`.
    Refuse,
}

/// Chooses between 410 and 503. A request without a version to resume from never gets 410, because client-go would
/// retry it without a pause.
pub(crate) fn decide(info: &RequestInfo, watch_expiry: WatchExpiry) -> ClosedAnswer {
    match (info.resumes(), info.verb, watch_expiry) {
        (false, ..) => ClosedAnswer::Refuse,
        (true, Verb::Watch, WatchExpiry::Event) => ClosedAnswer::ExpireInStream,
        (true, ..) => ClosedAnswer::Expire,
    }
}

pub(crate) fn expired() -> Status {
    Status::new(
        StatusCode::GONE,
        "the logical cluster is being migrated, and this resourceVersion is void; list again",
    )
}

impl ClosedAnswer {
    pub(crate) fn respond(self, request: &HeaderMap, settings: &MigrationSettings) -> (Decision, Response) {
        match self {
            Self::Expire => (Decision::Expired, status_response(&expired())),
            Self::ExpireInStream => (Decision::Expired, in_stream_response(request, &expired())),
            Self::Refuse => {
                let message = "the logical cluster is being migrated; try again shortly";
                let status =
                    Status::new(StatusCode::SERVICE_UNAVAILABLE, message).retry_after(settings.retry_after);
                (Decision::Refused, status_response(&status))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use http::Method;
    use wire::Address;

    use super::{ClosedAnswer::*, *};

    #[test]
    fn only_a_request_that_resumes_expires() {
        for (target, by_status, by_event) in [
            ("pods", Refuse, Refuse),
            ("pods?resourceVersion=0", Refuse, Refuse),
            ("pods?watch=1&sendInitialEvents=true", Refuse, Refuse),
            ("nodes/n?resourceVersion=5", Refuse, Refuse),
            ("pods?resourceVersion=5", Expire, Expire),
            ("pods?continue=x", Expire, Expire),
            ("pods?watch=1&resourceVersion=5", Expire, ExpireInStream),
            ("watch/pods?resourceVersion=5", Expire, ExpireInStream),
        ] {
            let uri = format!("/api/v1/{target}").parse().unwrap();
            let (_, info) = Address::parse(&Method::GET, &uri, &HeaderMap::new(), false).unwrap();
            assert_eq!(decide(&info, WatchExpiry::Status), by_status, "{target}");
            assert_eq!(decide(&info, WatchExpiry::Event), by_event, "{target}");
        }
    }
}
