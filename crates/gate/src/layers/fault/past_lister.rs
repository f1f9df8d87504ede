//! Asks the shard for an earlier state of what a request lists or watches, as that request's own caller.

use std::{convert::Infallible, sync::Arc};

use http::{
    HeaderValue, StatusCode,
    header::{ACCEPT, AUTHORIZATION, CONNECTION, CONTENT_LENGTH, UPGRADE},
    request::Parts,
};
use tower::{ServiceExt, util::BoxCloneSyncService};
use transport::http::{Body, Request, Response};
use wire::{Classified, headers, query};

use crate::{migration::Route, respond::Handler, upstream::AuthMethod};

/// Repeats a request as a list at an exact resourceVersion, with the request's own credentials and route.
pub(super) struct PastLister {
    inner: BoxCloneSyncService<Request, Response, Infallible>,
    parts: Parts,
}

impl PastLister {
    pub(super) fn new(inner: impl Handler<Body = Body>, original: &Parts) -> Self {
        let (mut parts, ()) = http::Request::new(()).into_parts();
        parts.uri = original.uri.clone();
        parts.headers = original.headers.clone();
        let authorization = headers::authorization(&parts.headers);
        headers::remove_where(&mut parts.headers, |name| {
            [CONNECTION, UPGRADE, CONTENT_LENGTH].contains(name)
                || name.as_str().starts_with("sec-websocket-")
        });
        parts.headers.extend(authorization.map(|value| (Some(AUTHORIZATION), value)));
        let known = &original.extensions;
        if let (Some(route), Some(&auth), Some(classified)) =
            (known.get::<Route>(), known.get::<AuthMethod>(), known.get::<Arc<Classified>>())
        {
            parts.extensions.insert(route.clone());
            parts.extensions.insert(auth);
            parts.extensions.insert(classified.clone());
        }
        Self { inner: BoxCloneSyncService::new(inner), parts }
    }

    pub(super) fn accepting(mut self, media_types: &'static str) -> Self {
        self.parts.headers.insert(ACCEPT, HeaderValue::from_static(media_types));
        self
    }

    /// The list as it was at `version`. `None` unless the shard answers 200, which it does not after a compaction.
    pub(super) async fn list(&self, version: u64, more_query: &str) -> Option<Response> {
        let mut request = Request::from_parts(self.parts.clone(), Body::empty());
        let path = self.parts.uri.path();
        let target = format!("{path}?resourceVersion={version}&resourceVersionMatch=Exact&{more_query}");
        *request.uri_mut() = target.trim_end_matches('&').parse().ok()?;
        let Ok(response) = self.inner.clone().oneshot(request).await;
        (response.status() == StatusCode::OK).then_some(response)
    }
}

/// The action `staleList`: answers a list at resourceVersion 0 with the state at `version`, unless that is compacted.
pub async fn stale_list(inner: impl Handler<Body = Body>, list: &Parts, version: u64) -> Option<Response> {
    // The client's own limit is dropped, because an API server ignores a limit at version 0.
    let rest = query::without(
        list.uri.query().unwrap_or_default(),
        &["resourceVersion", "resourceVersionMatch", "limit"],
    );
    // Kubernetes before 1.19 has no `resourceVersionMatch`. There, setting a limit makes the version exact.
    PastLister::new(inner, list).list(version, &format!("limit={}&{rest}", i32::MAX)).await
}
