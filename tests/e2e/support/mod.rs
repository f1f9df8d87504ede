//! The harness that every test shares.

pub(crate) mod browser;
pub(crate) mod etcd;
pub(crate) mod fleet;
pub(crate) mod frames;
pub(crate) mod gate;
pub(crate) mod haproxy;
pub(crate) mod http;
pub(crate) mod kube;
pub(crate) mod link;
pub(crate) mod mock;
pub(crate) mod pki;
pub(crate) mod process;
pub(crate) mod writers;

use std::time::Duration;

/// Only a failing test waits this long.
pub(crate) const PATIENCE: Duration = Duration::from_secs(120);

/// Awaits what must happen, and fails instead of hanging.
pub(crate) async fn soon<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

/// Polls until `condition` holds.
pub(crate) async fn until(what: &str, condition: impl AsyncFnMut() -> bool) {
    poll(PATIENCE, Duration::from_millis(10), what, condition).await;
}

/// Like `until`, for a slow condition: it has a limit of its own, and polls less often.
pub(crate) async fn within(limit: Duration, what: &str, condition: impl AsyncFnMut() -> bool) {
    poll(limit, Duration::from_millis(250), what, condition).await;
}

async fn poll(limit: Duration, pause: Duration, what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let poll = async {
        while !condition().await {
            tokio::time::sleep(pause).await;
        }
    };
    tokio::time::timeout(limit, poll).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"));
}

#[track_caller]
pub(crate) fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "expected {part:?} in:\n{text}");
}

/// Some fields of each item of a JSON list, to compare as one table. A field is a JSON pointer without its first slash.
#[track_caller]
pub(crate) fn columns(items: &serde_json::Value, fields: &[&str]) -> serde_json::Value {
    let row = |item: &serde_json::Value| {
        Vec::from_iter(fields.iter().map(|field| item.pointer(&format!("/{field}")).cloned()))
    };
    serde_json::json!(Vec::from_iter(items.as_array().unwrap().iter().map(row)))
}
