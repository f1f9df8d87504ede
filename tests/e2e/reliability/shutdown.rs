//! SIGTERM and SIGINT. `real::replicas` has a rolling restart.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{PODS, WATCH, gate_with};
use crate::support::{
    assert_contains,
    gate::config,
    http::End,
    kube::Kubectl,
    mock::{JSON, Mock},
    process::{Background, free_port},
    soon, until,
};

const LOG: &str = "/clusters/team/api/v1/namespaces/n/pods/p/log";

#[tokio::test]
async fn it_turns_unready_then_stops_accepting_and_lets_every_request_finish() {
    let (mock, mut gate, client) = gate_with("shutdown", json!({"delay": "3s", "timeout": "1m"})).await;
    gate.try_close("other", json!({"hold": "1m"})).await.ok();
    let (log, feed) = mock.open(&client, LOG, JSON).await;
    let (held, manual) = (client.clone(), client.header("manual", "1"));
    let held = tokio::spawn(async move { held.get("/clusters/other/api").await });
    let write = tokio::spawn(async move { manual.send("POST", PODS, "{}").await });
    let call = mock.next_call().await;
    until("the hold", async || gate.metric("shardgate_held_requests").await == 1.0).await;

    gate.process.signal("TERM");
    until("it to be unready", async || gate.admin.get("/readyz").await.code == 503).await;
    assert_eq!(client.http1().get(PODS).await.headers["connection"], "close");
    // This client connects before the port closes, and sends its request only afterwards.
    let mut late = None;
    until("the port to close", async || {
        client.http1().connect().await.map(|socket| late = Some(socket)).is_err()
    })
    .await;
    let (mut late, mut answer) = (late.unwrap(), String::new());
    late.write_all(b"GET /api HTTP/1.1\r\nHost: x\r\n\r\n").await.unwrap();
    soon("its answer", late.read_to_string(&mut answer)).await.unwrap();
    assert_contains(&answer, "200 OK");

    gate.finish("other").await;
    call.answer(201, "{}");
    feed.send("the end").await;
    drop(feed);
    assert_eq!((held.await.unwrap().code, write.await.unwrap().code), (200, 201));
    assert_eq!(log.rest().await, ("the end".into(), End::Clean));
    assert_eq!(gate.process.exit_code().await, Some(0));
    assert_eq!(gate.logged("stopped")[0]["all_requests_finished"], true);
}

#[tokio::test]
async fn watches_end_cleanly_and_not_all_at_once() {
    let (mock, mut gate, client) = Mock::behind_gate().await;
    let client = client.sharing().await;
    let open = join_all((0..150).map(|_| mock.open(&client, WATCH, JSON))).await;
    let (watches, _feeds): (Vec<_>, Vec<_>) = open.into_iter().unzip();
    let began = Instant::now();
    gate.process.signal("TERM");
    for rest in join_all(watches.into_iter().map(|watch| watch.rest())).await {
        assert_eq!(rest, ("".into(), End::Clean));
    }
    assert!(began.elapsed() > Duration::from_secs(2));
    assert_eq!(gate.process.exit_code().await, Some(0));
}

#[tokio::test]
async fn websocket_and_compressed_watches_end_cleanly_after_the_event_under_way() {
    let (mock, mut gate, client) = Mock::behind_gate().await;
    let (mut compressed, feed) = mock.open(&client, WATCH, &[JSON[0], ("content-encoding", "gzip")]).await;
    let (manual, switched) =
        (client.header("manual", "1"), async { mock.next_call().await.switch_protocols().await });
    let (mut messages, mut shard) = tokio::join!(manual.open_websocket(WATCH), switched);
    feed.send("member").await;
    assert_eq!(compressed.bytes(6).await.unwrap(), "member");
    shard.write_all(b"\x81\x011\x81\x02{").await.unwrap();
    assert_eq!(messages.next().await, (0x81, "1".into()));

    gate.process.signal("TERM");
    until("both to be told", async || gate.metric("shardgate_open_watches").await == 0.0).await;
    shard.write_all(b"}").await.unwrap();
    assert_eq!(messages.next().await, (0x81, "{}".into()));
    assert_eq!(messages.next().await, (0x88, 1000u16.to_be_bytes().to_vec().into()));
    assert_eq!(compressed.rest().await, ("".into(), End::Clean));
    assert_eq!(gate.process.exit_code().await, Some(0));
}

#[tokio::test]
async fn what_never_finishes_is_cut_at_the_timeout_or_at_once_on_sigint() {
    for (signal, timeout) in [("TERM", "2s"), ("INT", "1h")] {
        let (mock, mut gate, client) = gate_with("shutdown", json!({"timeout": timeout})).await;
        let (log, _feed) = mock.open(&client, LOG, JSON).await;
        let _silent = client.connect().await.unwrap();
        let manual = client.header("manual", "1");
        let _unanswered = match signal {
            "TERM" => Some((
                tokio::spawn(async move { manual.try_open(PODS).await.is_ok() }),
                mock.next_call().await,
            )),
            _ => None,
        };
        gate.process.signal(signal);
        assert_eq!((log.rest().await.1, gate.process.exit_code().await), (End::Cut, Some(0)));
    }
}

#[tokio::test]
async fn a_replica_that_still_waits_for_its_store_stops_too() {
    let (_mock, gate, _) = Mock::behind_gate().await;
    let nowhere = format!("https://127.0.0.1:{}", free_port());
    let (files, mut config) = (Kubectl::as_user(&nowhere, json!({}), "n"), config("kcp", &[&nowhere]));
    config["admin"]["tokenFile"] = "state/admin.token".into();
    config["state"] = json!({"kubernetes": {"kubeconfig": files.kubeconfig, "replica": "r"}});
    std::fs::write(gate.path("replica.json"), config.to_string()).unwrap();
    let mut replica =
        Background::start(&mut gate.command("serve --config replica.json"), gate.path("replica.log"));
    replica.line_with("cannot join the replicas yet").await;
    replica.signal("TERM");
    assert_eq!(replica.exit_code().await, Some(0));
}
