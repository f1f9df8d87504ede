//! Asks the server whether a write would change anything, without making it.

use bytes::Bytes;
use gate::layers::extra::Next;
use http::{
    Method, StatusCode,
    header::{CONTENT_LENGTH, CONTENT_TYPE},
    request::Parts,
};
use transport::http::{Body, MAX_BODY_BYTES, Request, read_body};
use wire::Verb;

/// Whether the write would change anything; true when in doubt. Many controllers repeat their writes in every
/// reconcile, and failing such a no-op would test nothing.
pub(super) async fn would_change(next: &Next, verb: Verb, write: &Parts, body: &Bytes) -> bool {
    let send = async |parts: Parts, body: Body| {
        let response = next.clone().run(Request::from_parts(parts, body)).await;
        Some((response.status(), read_body(response.into_body(), MAX_BODY_BYTES).await.ok()?))
    };
    let present = async || {
        let mut get = write.clone();
        get.method = Method::GET;
        get.uri = write.uri.path().parse().ok()?;
        [CONTENT_LENGTH, CONTENT_TYPE].iter().for_each(|name| _ = get.headers.remove(name));
        send(get, Body::empty()).await
    };
    let dry_run = async || {
        let mut dry = write.clone();
        dry.uri = format!("{}?dryRun=All&{}", write.uri.path(), write.uri.query().unwrap_or_default())
            .parse()
            .ok()?;
        send(dry, body.clone().into()).await
    };
    // A delete with a body ignores `dryRun` in its query, so only check whether the object exists.
    let answer = match verb {
        Verb::Delete => present().await,
        Verb::Create | Verb::Update | Verb::Patch => dry_run().await,
        _ => None,
    };
    match answer {
        Some((StatusCode::NOT_FOUND | StatusCode::CONFLICT, _)) => false,
        Some((StatusCode::OK, _)) if verb != Verb::Delete => present().await != answer,
        _ => true,
    }
}
