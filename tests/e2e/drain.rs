//! The drain barrier, against a shard that answers when the test says so.

use axum::body::Body;
use http_body_util::BodyExt;
use serde_json::json;

use crate::support::{
    assert_contains,
    gate::{Gate, config},
    http::Client,
    mock::{Call, Feed, Mock},
    pki::{BYPASS, USERS},
    process::Background,
    until,
};

const PODS: &str = "/clusters/team/api/v1/pods";

/// A request that has reached the shard, and the task of the client that awaits its code.
async fn begin(
    mock: &Mock,
    client: &Client,
    method: &'static str,
    target: &'static str,
) -> (Call, tokio::task::JoinHandle<u16>) {
    let client = client.header("manual", "1");
    let task = tokio::spawn(async move {
        client.begin(method, target, Body::empty()).await.map_or(0, |r| r.status().as_u16())
    });
    (mock.next_call().await, task)
}

#[tokio::test]
async fn start_waits_for_every_earlier_write_and_shows_the_count_falling() {
    let (mock, gate, client) = Mock::behind_gate().await;
    let mut writes = Vec::new();
    for (client, method) in [(client.clone(), "POST"), (client.http1(), "DELETE"), (client.clone(), "PATCH")]
    {
        writes.push(begin(&mock, &client, method, PODS).await);
    }
    let _not_waited_for = (
        begin(&mock, &client, "GET", PODS).await,
        begin(&mock, &client, "POST", "/clusters/other/api/v1/pods").await,
    );
    let mut start = Background::start(&mut gate.command("migration start team"), gate.path("start.log"));
    start.line_with("outstanding writes: 3").await;
    client.send("POST", PODS, "{}").await.failure(503);
    assert_contains(&gate.run("migration finish team").await.error(), "still Draining");
    let _bypassing = begin(&mock, &gate.client.certificate(USERS.client("m", &[BYPASS])), "POST", PODS).await;

    while let Some((call, task)) = writes.pop() {
        start.line_with(&format!("outstanding writes: {}", writes.len() + 1)).await;
        call.answer(201, "{}");
        assert_eq!(task.await.unwrap(), 201);
    }
    assert_eq!(start.exit_code().await, Some(0));
    assert_contains(&start.output(), "Migrating");
}

#[tokio::test]
async fn a_write_whose_client_has_left_still_counts_and_a_timeout_stays_draining() {
    let mock = Mock::start("a").await;
    let mut config = config("kcp", &[&mock.url]);
    config["migration"] = json!({"drainTimeout": "300ms"});
    let gate = Gate::start(&config).await;
    let client = gate.client.token("t");
    let mut calls = Vec::new();
    for client in [client.clone(), client.http1()] {
        let (call, task) = begin(&mock, &client, "POST", PODS).await;
        task.abort();
        calls.push(call);
    }
    for _ in 0..2 {
        assert_contains(&gate.try_close("team", json!({})).await.failure(504), "2 writes outstanding");
    }
    assert_eq!(gate.metric(r#"shardgate_migrations{phase="Draining"}"#).await, 1.0);
    client.get(PODS).await.failure(503);
    calls.into_iter().for_each(|call| call.answer(201, "{}"));
    until("the drain to end by itself", async || {
        gate.admin.get("/v1/migrations/team").await.ok()["phase"] == "Migrating"
    })
    .await;
}

#[tokio::test]
async fn an_abort_during_the_drain_fails_the_start() {
    let (mock, gate, client) = Mock::behind_gate().await;
    let (call, task) = begin(&mock, &client, "POST", PODS).await;
    let (started, _) = tokio::join!(gate.try_close("team", json!({})), async {
        until("Draining", async || gate.metric(r#"phase="Draining""#).await == 1.0).await;
        gate.abort("team").await
    });
    assert_contains(&started.failure(409), "do not copy");
    call.answer(201, "{}");
    assert_eq!(task.await.unwrap(), 201);
    client.get(PODS).await.ok();
}

#[tokio::test]
async fn a_path_declared_late_drains_again() {
    let (mock, gate, client) = Mock::behind_gate().await;
    let (call, _task) = begin(&mock, &client, "POST", "/clusters/root:late/api/v1/pods").await;
    gate.close("team").await;
    let mut start =
        Background::start(&mut gate.command("migration start team --path root:late"), gate.path("start.log"));
    start.line_with("outstanding writes: 1").await;
    call.answer(201, "{}");
    assert_eq!(start.exit_code().await, Some(0));
}

#[tokio::test]
async fn an_upload_that_has_stalled_is_given_up_and_cannot_commit() {
    let (mock, gate, client) = Mock::behind_gate().await;
    let mut uploads = Vec::new();
    for client in [client.clone(), gate.client.http1()] {
        let (client, (feed, body)) = (client.header("manual", "1"), Feed::new());
        let task = tokio::spawn(async move { client.begin("POST", PODS, body).await.unwrap().status() });
        feed.send("{").await;
        uploads.push((mock.next_call().await, task, feed));
    }
    gate.close("team").await;
    for (call, task, _feed) in uploads {
        assert!(call.request.into_body().collect().await.is_err());
        assert_eq!(task.await.unwrap(), 502);
    }
}
