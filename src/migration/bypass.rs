//! Who may pass a closed gate: members of a bypass group, judged after impersonation.
//!
//! Only a shard knows whom a token stands for, and who may impersonate whom. The gate asks it with a
//! SelfSubjectReview that carries the caller's own credential, and so needs no privilege of its own.

use std::{
    convert::Infallible,
    num::NonZeroU32,
    sync::Arc,
    time::{Duration, Instant},
};

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use http::{
    HeaderMap, HeaderValue, Method, StatusCode, Uri,
    header::{ACCEPT, CONTENT_TYPE, USER_AGENT},
};
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use quick_cache::sync::Cache;
use tokio::{sync::Mutex, time::timeout};
use tracing::warn;

use crate::{
    identity::{Caller, Credential, Fingerprint},
    message::{Body, BoxError, Request, read_body},
    state::{ShardId, ShardKind},
    throttle::Throttle,
    upstream::{OWN_USER_AGENT, Shard, Shards},
};

const MAX_CREDENTIALS: usize = 10_000;
const REVIEWS_PER_SECOND: NonZeroU32 = NonZeroU32::new(200).unwrap();
const REVIEW_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_REVIEW_BYTES: usize = 2 << 20;
/// How long a shard's answer stands. The shard still checks the credential on every forwarded request.
const ANSWER_LIFETIME: Duration = Duration::from_secs(10);
/// How long the lack of one stands.
const FAILURE_LIFETIME: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Membership {
    is_member: bool,
    /// Once a member, its reviews are outside the rate limit, so that strangers cannot crowd it out.
    was_member: bool,
    valid_until: Option<Instant>,
}

pub(super) struct Bypass {
    groups: Vec<String>,
    shards: Shards,
    /// Holding an entry's lock is the right to review that credential.
    known: Cache<(ShardId, Fingerprint), Arc<Mutex<Membership>>>,
    complaints: Throttle,
    limiter: DefaultDirectRateLimiter,
}

impl Bypass {
    pub(super) fn new(groups: Vec<String>, shards: Shards) -> Self {
        let limiter = RateLimiter::direct(Quota::per_second(REVIEWS_PER_SECOND));
        Self { groups, shards, known: Cache::new(MAX_CREDENTIALS), complaints: Throttle::default(), limiter }
    }

    /// No answer means no bypass.
    pub(super) async fn allows(&self, caller: Caller, request: &HeaderMap, shard: ShardId) -> bool {
        if self.groups.is_empty() {
            return false;
        }
        if let Some(groups) = caller.known_groups(request) {
            return self.includes(groups);
        }
        let credential = Credential::of(request);
        let key = (shard, credential.fingerprint());
        let Ok(entry) = self.known.get_or_insert_with(&key, || Ok::<_, Infallible>(Arc::default()));
        let mut membership = entry.lock().await;
        if membership.valid_until.is_some_and(|until| Instant::now() < until) {
            return membership.is_member;
        }
        if !membership.was_member && self.limiter.check().is_err() {
            return false;
        }
        let shard = &self.shards[shard.0];
        let reviewed = Box::pin(timeout(REVIEW_TIMEOUT, review(shard, caller, credential))).await;
        let (is_member, lifetime) = match reviewed.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(groups) => (self.includes(groups.iter().map(String::as_bytes)), ANSWER_LIFETIME),
            Err(error) => {
                if self.complaints.is_due() {
                    warn!(shard = %shard.name, %error, "identity reviews fail, so their callers do not bypass");
                }
                (false, FAILURE_LIFETIME)
            }
        };
        let was_member = membership.was_member || is_member;
        *membership = Membership { is_member, was_member, valid_until: Some(Instant::now() + lifetime) };
        is_member
    }

    fn includes<'a>(&self, groups: impl IntoIterator<Item = &'a [u8]>) -> bool {
        groups.into_iter().any(|group| self.groups.iter().any(|bypass| bypass.as_bytes() == group))
    }
}

/// The effective user's groups; none if the shard rejects the credential or the impersonation.
async fn review(shard: &Shard, caller: Caller, credential: Credential) -> Result<Vec<String>, BoxError> {
    let mut request =
        Request::new(Body::from(r#"{"apiVersion":"authentication.k8s.io/v1","kind":"SelfSubjectReview"}"#));
    *request.method_mut() = Method::POST;
    *request.uri_mut() = Uri::from_static(match shard.kind {
        // Never the closed cluster, whose requests kcp cancels.
        ShardKind::Kcp => "/clusters/root/apis/authentication.k8s.io/v1/selfsubjectreviews",
        ShardKind::Kubernetes => "/apis/authentication.k8s.io/v1/selfsubjectreviews",
    });
    *request.headers_mut() = credential.into_headers();
    request.headers_mut().extend([
        (ACCEPT, HeaderValue::from_static("application/json")),
        (CONTENT_TYPE, HeaderValue::from_static("application/json")),
        (USER_AGENT, OWN_USER_AGENT),
    ]);
    let response = shard.send(request, caller).await?;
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
