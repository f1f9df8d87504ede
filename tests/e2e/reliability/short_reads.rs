//! Short reads, which take HTTP/1.1 connections beside the shared one.

use axum::body::Body;
use http::{Response, Version};
use serde_json::json;

use super::PODS;
use crate::support::{
    gate::{Gate, config},
    http::Client,
    link::{Line, Link},
    mock::{Call, Mock},
    until,
};

const POD: &str = "/clusters/team/api/v1/namespaces/default/pods/web";

/// A gate that has an idle HTTP/1.1 connection to the shard, through the link.
async fn warmed_up() -> (Mock, Link, Gate, Client) {
    let mock = Mock::start("a").await;
    let link = Link::to(&mock.url).await;
    let mut config = config("kcp", &[&link.url]);
    config["limits"] = json!({"pingInterval": "6s"});
    let gate = Gate::start(&config).await;
    let client = gate.client.token("t").sharing().await;
    assert_eq!(client.get(POD).await.ok()["version"], "HTTP/2.0");
    until("a side connection", async || client.get(POD).await.ok()["version"] == "HTTP/1.1").await;
    (mock, link, gate, client)
}

#[tokio::test]
async fn only_what_may_be_sent_twice_takes_a_side_connection() {
    let (_mock, _link, _gate, client) = warmed_up().await;
    for (method, target, body) in [
        ("PUT", POD, "{}"),
        ("DELETE", POD, ""),
        ("GET", POD, "a body"),
        ("GET", PODS, ""),
        ("GET", "/clusters/team/openapi/v2", ""),
        ("GET", &format!("{PODS}?watch=true"), ""),
        ("GET", &format!("{POD}/proxy/reset"), ""),
        ("GET", &format!("{POD}/log"), ""),
    ] {
        assert_eq!(client.send(method, target, body).await.ok()["version"], "HTTP/2.0", "{method} {target}");
    }
}

#[tokio::test]
async fn a_read_does_not_wait_for_a_busy_side_connection_and_outlives_a_broken_one() {
    let (mock, _link, _gate, client) = warmed_up().await;
    let manual = client.header("manual", "1");
    let mut reads = Vec::new();
    let mut calls = Vec::new();
    // The warm-up may have opened a few.
    while calls.last().is_none_or(|call: &Call| call.request.version() == Version::HTTP_11) {
        let manual = manual.clone();
        reads.push(tokio::spawn(async move { manual.get(POD).await }));
        calls.push(mock.next_call().await);
    }
    // A body that fails at once makes the mock close the connection before it has sent anything.
    let broken = Body::from_stream(futures_util::stream::iter([Err::<Vec<u8>, _>("broken")]));
    calls.remove(0).reply.send(Response::new(broken)).unwrap();
    let again = mock.next_call().await;
    assert_eq!(again.request.version(), Version::HTTP_2);
    again.answer(200, "{}");
    reads.remove(0).await.unwrap().ok();
}

#[tokio::test]
async fn a_failed_ping_ends_a_read_on_a_side_connection() {
    let (mock, link, _gate, client) = warmed_up().await;
    let manual = client.header("manual", "1");
    let (reply, call) = tokio::join!(manual.get(POD), async {
        let call = mock.next_call().await;
        link.set(Line::Stalled);
        call
    });
    assert_eq!(call.request.version(), Version::HTTP_11);
    reply.failure(502);
}

#[tokio::test]
async fn a_read_is_repeated_if_only_its_side_connection_falls_silent() {
    let (mock, _link, _gate, client) = warmed_up().await;
    let manual = client.header("manual", "1");
    let (reply, _unanswered) = tokio::join!(manual.get(POD), async {
        let first = mock.next_call().await;
        assert_eq!(first.request.version(), Version::HTTP_11);
        let again = mock.next_call().await;
        assert_eq!(again.request.version(), Version::HTTP_2);
        again.answer(200, "{}");
        first
    });
    reply.ok();
}
