//! Asks the shard for an earlier state of what a request lists or watches, as that request's own caller.

use std::{convert::Infallible, sync::Arc};

use http::{
    HeaderValue, StatusCode,
    header::{ACCEPT, AUTHORIZATION, CONNECTION, CONTENT_LENGTH, UPGRADE},
    request::Parts,
};
use tower::{ServiceExt, util::BoxCloneSyncService};

use crate::{
    http::{Body, Handler, Request, Response},
    kubernetes::{Classified, headers},
    migration::Route,
    upstream::AuthMethod,
};

pub(super) struct Recall {
    inner: BoxCloneSyncService<Request, Response, Infallible>,
    head: Parts,
}

impl Recall {
    pub(super) fn new(inner: impl Handler<Body = Body>, original: &Parts) -> Self {
        let (mut head, ()) = http::Request::new(()).into_parts();
        (head.uri, head.headers) = (original.uri.clone(), original.headers.clone());
        let authorization = headers::authorization(&head.headers);
        headers::remove_where(&mut head.headers, |name| {
            [CONNECTION, UPGRADE, CONTENT_LENGTH].contains(name)
                || name.as_str().starts_with("sec-websocket-")
        });
        head.headers.extend(authorization.map(|value| (Some(AUTHORIZATION), value)));
        let known = &original.extensions;
        if let (Some(route), Some(&auth), Some(classified)) =
            (known.get::<Route>(), known.get::<AuthMethod>(), known.get::<Arc<Classified>>())
        {
            head.extensions.insert(route.clone());
            head.extensions.insert(auth);
            head.extensions.insert(classified.clone());
        }
        Self { inner: BoxCloneSyncService::new(inner), head }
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
        let Ok(response) = self.inner.clone().oneshot(request).await;
        (response.status() == StatusCode::OK).then_some(response)
    }
}
