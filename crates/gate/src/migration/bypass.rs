//! Decides who may reach a closed cluster: the members of a bypass group, judged after impersonation.
//!
//! Only a shard knows whom a token stands for, and who may impersonate whom. The gate asks it with a
//! SelfSubjectReview that carries the caller's own credential, and so needs no privilege of its own.

use std::time::Duration;

use config::ShardId;
use http::{
    HeaderMap, HeaderValue, Method, StatusCode, Uri,
    header::{ACCEPT, CONTENT_TYPE, USER_AGENT},
};
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use tokio::time::timeout;
use tracing::warn;
use transport::{
    http::{Body, BoxError, OWN_USER_AGENT, Request, read_body},
    throttle::LogThrottle,
};
use wire::ShardKind;

use super::{Requester, cache::RateLimitedCache};
use crate::upstream::{AuthMethod, CredentialHeaders, Fingerprint, Shard, Shards};

const MAX_CREDENTIALS: usize = 10_000;
const REVIEW_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_REVIEW_BYTES: usize = 2 << 20;
/// How long a review's answer is cached. The shard still checks the credential on every forwarded request.
const ANSWER_LIFETIME: Duration = Duration::from_secs(10);
const FAILURE_LIFETIME: Duration = Duration::from_secs(1);

pub(crate) struct Bypass {
    groups: Vec<String>,
    shards: Shards,
    members: RateLimitedCache<(ShardId, Fingerprint), ()>,
    log_throttle: LogThrottle,
}

impl Bypass {
    pub(super) fn new(groups: Vec<String>, shards: Shards) -> Self {
        Self {
            groups,
            shards,
            members: RateLimitedCache::new(MAX_CREDENTIALS),
            log_throttle: LogThrottle::default(),
        }
    }

    /// Whether the caller may bypass the gate. If the shard does not answer the review, the caller may not.
    pub(crate) async fn allows(&self, requester: &Requester, request: &HeaderMap, shard: ShardId) -> bool {
        if self.groups.is_empty() {
            return false;
        }
        let auth = match requester {
            Requester::Named(caller) => return self.includes(caller.groups()),
            Requester::ByHeaders(auth) => *auth,
        };
        if let Some(groups) = auth.known_groups(request) {
            return self.includes(groups);
        }
        let credential = CredentialHeaders::of(request);
        let key = (shard, credential.fingerprint());
        self.members.get(&key, None, || self.ask(&self.shards[shard.0], auth, credential)).await.is_some()
    }

    async fn ask(
        &self,
        shard: &Shard,
        auth: AuthMethod,
        credential: CredentialHeaders,
    ) -> (Option<()>, Duration) {
        match timeout(REVIEW_TIMEOUT, review(shard, auth, credential))
            .await
            .unwrap_or_else(|late| Err(late.into()))
        {
            Ok(groups) => (self.includes(groups.iter().map(String::as_bytes)).then_some(()), ANSWER_LIFETIME),
            Err(error) => {
                if self.log_throttle.is_due() {
                    warn!(shard = %shard.name, %error, "identity reviews fail, so their callers do not bypass");
                }
                (None, FAILURE_LIFETIME)
            }
        }
    }

    fn includes<'a>(&self, groups: impl IntoIterator<Item = &'a [u8]>) -> bool {
        groups.into_iter().any(|group| self.groups.iter().any(|bypass| bypass.as_bytes() == group))
    }
}

/// The effective user's groups; none if the shard rejects the credential or the impersonation.
async fn review(
    shard: &Shard,
    auth: AuthMethod,
    credential: CredentialHeaders,
) -> Result<Vec<String>, BoxError> {
    let mut request =
        Request::new(Body::from(r#"{"apiVersion":"authentication.k8s.io/v1","kind":"SelfSubjectReview"}"#));
    *request.method_mut() = Method::POST;
    *request.uri_mut() = Uri::from_static(match shard.kind {
        // Ask in `root`, because kcp cancels requests to a cluster that it is moving.
        ShardKind::Kcp => "/clusters/root/apis/authentication.k8s.io/v1/selfsubjectreviews",
        ShardKind::Kubernetes => "/apis/authentication.k8s.io/v1/selfsubjectreviews",
    });
    *request.headers_mut() = credential.into_headers();
    request.headers_mut().extend([
        (ACCEPT, HeaderValue::from_static("application/json")),
        (CONTENT_TYPE, HeaderValue::from_static("application/json")),
        (USER_AGENT, OWN_USER_AGENT),
    ]);
    let response = shard.send(request, auth).await?;
    match response.status() {
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Ok(Vec::new()),
        code if code.is_success() => {
            let body = read_body(response.into_body(), MAX_REVIEW_BYTES).await?;
            let review: SelfSubjectReview = serde_json::from_slice(&body)?;
            Ok(review.status.and_then(|status| status.user_info?.groups).unwrap_or_default())
        }
        code => Err(format!("the shard answered {code}").into()),
    }
}
