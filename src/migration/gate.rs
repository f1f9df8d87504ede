//! What a closed cluster answers to a caller who may not bypass it.

use http::{HeaderMap, StatusCode};

use super::{Settings, WatchExpiry};
use crate::{
    api::{RequestInfo, Status, Verb, headers, watch::Encoding},
    message::{Decision, Response, event_response, status_response},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Verdict {
    /// 410: as an event in this encoding, or else as the HTTP status.
    Expire(Option<Encoding>),
    /// HTTP 503 with `Retry-After`.
    Refuse,
}

/// A request without a resourceVersion never expires: client-go would repeat it without a pause.
pub(super) fn decide(info: &RequestInfo, request: &HeaderMap, watch_expiry: WatchExpiry) -> Verdict {
    if info.resumes() {
        Verdict::Expire(watch_encoding(info, request).filter(|_| watch_expiry == WatchExpiry::Event))
    } else {
        Verdict::Refuse
    }
}

/// The encoding in which a request can be sent an event. A list or a WebSocket has none.
pub(super) fn watch_encoding(info: &RequestInfo, request: &HeaderMap) -> Option<Encoding> {
    (info.verb == Verb::Watch && !headers::is_upgrade(request)).then(|| Encoding::accepted(request))
}

/// There is no `Retry-After`, because the same request can never work again.
pub(super) fn expire(as_event: Option<Encoding>, status: &Status) -> Response {
    as_event.map_or_else(|| status_response(status), |encoding| event_response(encoding, status))
}

pub(super) fn expired() -> Status {
    Status::new(
        StatusCode::GONE,
        "the logical cluster is being migrated, and this resourceVersion is void; list again",
    )
}

impl Verdict {
    pub(super) fn respond(self, settings: &Settings) -> (Decision, Response) {
        match self {
            Self::Expire(as_event) => (Decision::Expired, expire(as_event, &expired())),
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
    use http::{Method, header};

    use super::{Verdict::*, *};
    use crate::api::Address;

    #[test]
    fn only_a_request_that_resumes_expires() {
        let protobuf = (header::ACCEPT, "application/vnd.kubernetes.protobuf, */*");
        let websocket = (header::UPGRADE, "websocket");
        for (target, extra, by_status, by_event) in [
            ("pods", None, Refuse, Refuse),
            ("pods?resourceVersion=0", None, Refuse, Refuse),
            ("pods?watch=1&sendInitialEvents=true", None, Refuse, Refuse),
            ("nodes/n?resourceVersion=5", None, Refuse, Refuse),
            ("pods?resourceVersion=5", None, Expire(None), Expire(None)),
            ("pods?continue=x", None, Expire(None), Expire(None)),
            ("pods?watch=1&resourceVersion=5", None, Expire(None), Expire(Some(Encoding::Json))),
            ("watch/pods?resourceVersion=5", Some(protobuf), Expire(None), Expire(Some(Encoding::Protobuf))),
            ("pods?watch=1&resourceVersion=5", Some(websocket), Expire(None), Expire(None)),
        ] {
            let headers = extra.into_iter().map(|(name, value)| (name, value.parse().unwrap())).collect();
            let uri = format!("/api/v1/{target}").parse().unwrap();
            let (_, info) = Address::parse(&Method::GET, &uri, &headers, false).unwrap();
            assert_eq!(decide(&info, &headers, WatchExpiry::Status), by_status, "{target}");
            assert_eq!(decide(&info, &headers, WatchExpiry::Event), by_event, "{target}");
        }
    }
}
