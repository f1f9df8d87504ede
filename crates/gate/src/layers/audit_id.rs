//! The request id: Kubernetes' `Audit-ID`. The shard adopts it, so it links the gate's log to the shard's audit log.

use http::{HeaderValue, Request};
use tower_http::request_id::{MakeRequestId, RequestId};
use tracing::{Span, debug_span};
use wire::headers::AUDIT_ID;

/// Makes a random UUID without a system call, which tower-http's `MakeRequestUuid` needs for every request.
#[derive(Clone, Copy)]
pub(crate) struct MakeAuditId;

impl MakeRequestId for MakeAuditId {
    fn make_request_id<B>(&mut self, _: &Request<B>) -> Option<RequestId> {
        let id = uuid::Builder::from_random_bytes(fastrand::u128(..).to_be_bytes()).into_uuid();
        let mut id =
            HeaderValue::from_str(id.hyphenated().encode_lower(&mut uuid::Uuid::encode_buffer())).ok()?;
        // The id is no secret, but it never repeats, so in an HPACK table it would only evict useful entries.
        id.set_sensitive(true);
        Some(id.into())
    }
}

pub(super) fn of<B>(request: &Request<B>) -> &str {
    request.headers().get(AUDIT_ID).and_then(|id| id.to_str().ok()).unwrap_or_default()
}

/// The span of one request. At the debug level, it adds the id to everything logged for that request.
pub(super) fn span<B>(request: &Request<B>) -> Span {
    debug_span!("request", audit_id = of(request))
}
