//! Hold: requests that wait for a closed cluster to reopen, instead of failing.

use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::{
    gate::{Gate, config},
    http::Client,
    mock::Mock,
    soon, until,
};

const PODS: &str = "/clusters/team/api/v1/pods";

/// A gate whose cluster `team` is closed, on its way from `a` to `b`.
async fn closed(migration: Value) -> (Mock, Mock, Gate, Client) {
    let (a, b) = (Mock::start("a").await, Mock::start("b").await);
    let mut config = config("kcp", &[&a.url, &b.url]);
    config["migration"] = migration;
    config["migration"]["bypassGroups"] = json!([]);
    let gate = Gate::start(&config).await;
    gate.close_for("team", "b").await;
    let client = gate.client.token("t");
    (a, b, gate, client)
}

async fn until_held(gate: &Gate, count: u16) {
    until(&format!("{count} held requests"), async || {
        gate.metric("shardgate_held_requests").await == f64::from(count)
    })
    .await;
}

#[tokio::test]
async fn held_requests_go_whole_to_wherever_the_cluster_reopens() {
    let (a, _b, gate, client) = closed(json!({"hold": "5m"})).await;
    client.get(&format!("{PODS}?resourceVersion=5")).await.failure(410);
    let body = "x".repeat(3 << 20);
    let callers = [client.clone(), client.http1(), client.http1().header("transfer-encoding", "chunked")];
    let (replies, _) =
        tokio::join!(join_all(callers.iter().map(|caller| caller.send("POST", PODS, &body))), async {
            until_held(&gate, 3).await;
            assert_eq!(gate.admin.get("/v1/migrations/team").await.ok()["heldRequests"], 3);
            gate.finish("team").await
        });
    for echo in replies.iter().map(|reply| reply.ok()) {
        assert!(echo["shard"] == "b" && echo["body"] == body);
    }
    assert!(a.echoed().is_empty());
    assert_eq!(gate.metric(r#"decision="held""#).await, 3.0);

    gate.close_for("team", "a").await;
    let (reply, _) = tokio::join!(client.get(PODS), async {
        until_held(&gate, 1).await;
        gate.abort("team").await
    });
    assert_eq!(reply.ok()["shard"], "b");
}

#[tokio::test]
async fn a_request_that_overflows_or_waits_too_long_gets_the_503() {
    let (_a, _b, mut gate, client) = closed(json!({"hold": "5m", "maxHeld": 2})).await;
    gate.run("migration start other --hold 200ms").await.ok();
    assert_eq!(client.get("/clusters/other/api").await.headers["retry-after"], "1");
    let (replies, ()) = tokio::join!(join_all([client.get(PODS), client.get(PODS)]), async {
        until_held(&gate, 2).await;
        assert_eq!(client.get(PODS).await.headers["retry-after"], "1");
        gate.process.signal("TERM");
    });
    assert!(replies.iter().all(|reply| reply.code == 503 && reply.headers["retry-after"] == "1"));
    assert_eq!(gate.process.exit_code().await, Some(0));
}

#[tokio::test]
async fn held_bodies_do_not_block_their_connection() {
    let (_a, _b, gate, client) = closed(json!({"hold": "5m"})).await;
    let (client, body) = (client.sharing().await, "x".repeat(100 << 10));
    let (replies, _) = tokio::join!(join_all((0..300).map(|_| client.send("POST", PODS, &body))), async {
        until_held(&gate, 300).await;
        assert!(client.send("POST", "/clusters/other/api", &body).await.ok()["body"] == body);
        gate.finish("team").await
    });
    assert!(replies.iter().all(|reply| reply.code == 200));
}

#[tokio::test]
async fn a_request_whose_client_has_left_is_never_forwarded() {
    let (_a, b, gate, client) = closed(json!({"hold": "5m"})).await;
    let over_http2 = client.clone();
    let over_http2 = tokio::spawn(async move { over_http2.send("POST", PODS, "{}").await });
    let mut sockets = Vec::new();
    for (size, trailing) in [(0, ""), (2, ""), (2, "\r\n"), (20_000, ""), (1_000_000, "")] {
        let mut socket = client.http1().connect().await.unwrap();
        let body = "x".repeat(size);
        let request =
            format!("POST {PODS} HTTP/1.1\r\nHost: x\r\nContent-Length: {size}\r\n\r\n{body}{trailing}");
        // The whole request fits the kernel's buffers, so the client's close arrives behind a complete request.
        socket.write_all(request.as_bytes()).await.unwrap();
        socket.flush().await.unwrap();
        sockets.push(socket);
    }
    until_held(&gate, 6).await;
    over_http2.abort();
    for socket in &mut sockets {
        socket.shutdown().await.unwrap();
    }
    until("the gate to see what it can", async || gate.metric("shardgate_held_requests").await <= 1.0).await;
    gate.finish("team").await;
    for mut socket in sockets {
        let _ = soon("the gate to be done with it", socket.read_to_end(&mut Vec::new())).await;
    }
    client.get(PODS).await.ok();
    // A start and a finish probe the destination.
    let forwarded = b.echoed().into_iter().filter(|echo| echo["target"] != "/readyz");
    assert_eq!(Vec::from_iter(forwarded.map(|echo| echo["method"].clone())), ["GET"]);
}
