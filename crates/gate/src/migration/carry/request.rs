//! A watch's request, kept so that the gate can send it again as the same caller.

use std::{
    hash::BuildHasher,
    sync::{Arc, LazyLock, Weak},
    time::Duration,
};

use foldhash::quality::FixedState;
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, StatusCode,
    header::{ACCEPT, ACCEPT_ENCODING, CONTENT_LENGTH},
};
use jiff::Timestamp;
use quick_cache::sync::Cache;
use tokio::time::Instant;
use transport::{
    http::{Request, Response},
    pool::ConnectionClass,
};
use wire::{Address, RequestInfo, headers::AUDIT_ID, query};

use crate::upstream::{AuthMethod, Delivery, Load, Shard};

/// The parameters that say where a watch begins and ends.
const BOUNDS: [&str; 4] = ["resourceVersion", "resourceVersionMatch", "sendInitialEvents", "timeoutSeconds"];
/// Lets a client's watches share one copy of their headers, which is dropped with the last of them.
static CREDENTIALS: LazyLock<Cache<u64, Weak<Credential>>> = LazyLock::new(|| Cache::new(10_000));

/// Who has sent a request, and with which headers.
#[derive(PartialEq, Hash)]
pub(crate) struct Credential {
    auth: AuthMethod,
    headers: Box<[(HeaderName, HeaderValue)]>,
    /// When the certificate expires by which the gate has identified the caller. A shard checks a token by itself.
    expires: Option<Timestamp>,
}

impl Credential {
    pub(crate) fn shared(auth: AuthMethod, request: &HeaderMap, expires: Option<Timestamp>) -> Arc<Self> {
        let kept =
            request.iter().filter(|(name, _)| ![AUDIT_ID, ACCEPT_ENCODING, CONTENT_LENGTH].contains(name));
        let mut headers: Box<[_]> = kept.map(|(name, value)| (name.clone(), value.clone())).collect();
        // Go sends headers in random order. The sort is stable, because the order of one header's lines matters.
        headers.sort_by(|(a, _), (b, _)| a.as_str().cmp(b.as_str()));
        let mut this = Self { auth, headers, expires };
        let hash = FixedState::default().hash_one(&this);
        if let Some(known) =
            CREDENTIALS.get(&hash).and_then(|known| known.upgrade()).filter(|known| **known == this)
        {
            return known;
        }
        // A value that is not copied would keep its connection's whole read buffer in memory.
        for (_, value) in &mut this.headers {
            if let Ok(mut copy) = HeaderValue::from_bytes(value.as_bytes()) {
                copy.set_sensitive(value.is_sensitive());
                *value = copy;
            }
        }
        let this = Arc::new(this);
        CREDENTIALS.insert(hash, Arc::downgrade(&this));
        this
    }
}

/// Why a request of the gate has not helped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Setback {
    /// The shard is busy or down.
    Passing,
    /// The shard has answered, but that proves nothing.
    Inconclusive,
    /// The shard refuses the caller, or no longer remembers the watch's version.
    Final,
}

pub(crate) struct WatchRequest {
    credential: Arc<Credential>,
    /// The path and query, as the shard gets them.
    target: Box<str>,
    began: Instant,
    /// Watches of lower rank go first. Controllers watch all namespaces, and each kubelet a few objects.
    pub(super) rank: u8,
}

impl WatchRequest {
    pub(crate) fn new(credential: Arc<Credential>, target: &str, info: &RequestInfo) -> Self {
        let is_for_a_node = target.contains("spec.nodeName");
        let rank =
            if !info.name.is_empty() { 2 } else { u8::from(is_for_a_node || !info.namespace.is_empty()) };
        Self { credential, target: target.into(), began: Instant::now(), rank }
    }

    pub(super) fn query(&self) -> &str {
        self.target.split_once('?').map_or("", |(_, query)| query)
    }

    pub(super) fn info(&self) -> Option<RequestInfo> {
        Some(Address::parse(&Method::GET, &self.target.parse().ok()?, &HeaderMap::new(), false).ok()?.1)
    }

    /// What is left of the client's `timeoutSeconds`.
    pub(super) fn time_left(&self) -> Option<Duration> {
        let seconds =
            query::value(self.query(), "timeoutSeconds")?.parse().ok().filter(|seconds| *seconds > 0)?;
        Some(Duration::from_secs(seconds).saturating_sub(self.began.elapsed()))
    }

    /// Sends the request without its bounds and the `dropped` parameters, and with the `added` ones. `accept` replaces
    /// the client's. A response has the status 200.
    pub(super) async fn send(
        &self,
        shard: &Shard,
        (dropped, added): (&[&str], &str),
        accept: Option<HeaderValue>,
    ) -> Result<Response, Setback> {
        let Credential { auth, headers, expires } = &*self.credential;
        if expires.is_some_and(|expires| expires < Timestamp::now()) {
            return Err(Setback::Final);
        }
        let path = self.target.split('?').next().unwrap_or_default();
        let kept = query::without(self.query(), &[&BOUNDS, dropped].concat());
        let mut request = Request::default();
        *request.uri_mut() = format!("{path}?{added}&{kept}").parse().map_err(|_| Setback::Final)?;
        *request.headers_mut() = headers.iter().cloned().collect();
        if let Some(accept) = accept {
            request.headers_mut().insert(ACCEPT, accept);
        }
        let how =
            Delivery { auth: *auth, class: ConnectionClass::Shared, load: Load::Watch, is_repeatable: true };
        let response = shard.relay(&mut request, how, false).await.map_err(|_| Setback::Passing)?;
        match response.status() {
            StatusCode::OK => Ok(response),
            code if code.is_server_error() || code == StatusCode::TOO_MANY_REQUESTS => Err(Setback::Passing),
            _ => Err(Setback::Final),
        }
    }
}
