//! Asks the shard for an earlier state of what a request lists or watches, as that request's own caller.

use std::sync::Arc;

use http::{
    HeaderValue, StatusCode,
    header::{ACCEPT, AUTHORIZATION, CONNECTION, CONTENT_LENGTH, UPGRADE},
    request::Parts,
};
use tower::Service;

use crate::{
    http::{Body, Request, Response},
    kubernetes::{Classified, headers},
    layers::forward::Upstream,
    migration::Route,
    upstream::Caller,
};

pub(super) struct Recall {
    upstream: Upstream,
    head: Parts,
}

impl Recall {
    pub(super) fn new(upstream: Upstream, original: &Parts) -> Self {
        let (mut head, ()) = http::Request::new(()).into_parts();
        (head.uri, head.headers) = (original.uri.clone(), original.headers.clone());
        let authorization = headers::authorization(&head.headers);
        headers::remove_where(&mut head.headers, |name| {
            [CONNECTION, UPGRADE, CONTENT_LENGTH].contains(name)
                || name.as_str().starts_with("sec-websocket-")
        });
        head.headers.extend(authorization.map(|value| (Some(AUTHORIZATION), value)));
        let known = &original.extensions;
        if let (Some(route), Some(&caller), Some(classified)) =
            (known.get::<Route>(), known.get::<Caller>(), known.get::<Arc<Classified>>())
        {
            head.extensions.insert(Route { tunnel: None, ..route.clone() });
            head.extensions.insert(caller);
            head.extensions.insert(classified.clone());
        }
        Self { upstream, head }
    }

    pub(super) fn accepting(mut self, media_types: &'static str) -> Self {
        self.head.headers.insert(ACCEPT, HeaderValue::from_static(media_types));
        self
    }

    /// The list as it was at `version`, unless the shard no longer has that.
    pub(super) async fn list(&self, version: u64, more_query: &str) -> Option<Response> {
        let mut request = Request::from_parts(self.head.clone(), Body::empty());
        let path = self.head.uri.path();
        let target = format!("{path}?resourceVersion={version}&resourceVersionMatch=Exact&{more_query}");
        *request.uri_mut() = target.trim_end_matches('&').parse().ok()?;
        let Ok(response) = self.upstream.clone().call(request).await;
        (response.status() == StatusCode::OK).then_some(response)
    }
}
