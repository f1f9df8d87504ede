//! What happens when a client or a shard exceeds each limit.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{PODS, WATCH, gate_with};
use crate::support::{
    assert_contains,
    frames::{self, CONTINUATION, HEADERS, frame},
    gate::{Gate, config},
    http::Socket,
    mock::{JSON, Mock},
    soon, until,
};

async fn until_closed(socket: &mut (impl tokio::io::AsyncRead + Unpin)) -> String {
    let mut received = Vec::new();
    let _ = soon("the gate to close the connection", socket.read_to_end(&mut received)).await;
    String::from_utf8_lossy(&received).into()
}

async fn send(socket: &mut Socket, bytes: impl AsRef<[u8]>) {
    let _ = socket.write_all(bytes.as_ref()).await;
    let _ = socket.flush().await;
}

#[tokio::test]
async fn past_the_connection_limit_a_resting_one_goes_or_the_new_one_is_told() {
    let (mock, gate, client) = gate_with("limits", json!({"connections": 3})).await;
    let mut busy = vec![mock.open(&client, WATCH, JSON).await, mock.open(&client.http1(), WATCH, JSON).await];
    let mut resting = client.connect().await.unwrap();
    busy.push(mock.open(&client, WATCH, JSON).await);
    until_closed(&mut resting).await;

    let newcomers = [client.clone(), client.http1()].into_iter().cycle().take(30);
    for reply in join_all(newcomers.map(async |client| client.get(PODS).await)).await {
        assert_contains(&reply.failure(503), "limits.connections");
        assert_eq!(reply.headers["retry-after"], "1");
    }
    assert_eq!(gate.metric(r#"limits_reached_total{limit="connections"}"#).await, 30.0);
    for (stream, feed) in &mut busy {
        feed.send("x").await;
        stream.bytes(1).await.unwrap();
    }
    busy.pop();
    until("room", async || client.get(PODS).await.code == 200).await;
}

#[tokio::test]
async fn a_handshake_or_a_head_that_takes_too_long_is_cut_off() {
    let limits = json!({"handshakeTimeout": "1s", "headerTimeout": "1s", "idleTimeout": "1h"});
    let (_mock, gate, client) = gate_with("limits", limits).await;
    let mut bare = tokio::net::TcpStream::connect(client.url.trim_start_matches("https://")).await.unwrap();
    let (mut http1, mut http2) =
        (client.http1().connect().await.unwrap(), frames::open(&client).await.unwrap());
    let idle = client.sharing().await;
    idle.get(PODS).await.ok();
    // The slow headers belong to a connection's second request, and keep trickling in. Neither may lift the timeout.
    send(&mut http1, "GET /api HTTP/1.1\r\nHost: x\r\n\r\n").await;
    assert_ne!(soon("the first answer", http1.read(&mut [0; 4096])).await.unwrap(), 0);
    send(&mut http1, "GET /api HTTP/1.1\r\nx: ").await;
    send(&mut http2, frame(HEADERS, 0, 1, &frames::request_head("GET", PODS))).await;
    until("both to be cut off", async || {
        send(&mut http1, "x").await;
        send(&mut http2, frame(CONTINUATION, 0, 1, &frames::literal("x", "y"))).await;
        tokio::time::sleep(Duration::from_millis(200)).await;
        gate.metric(r#"limit="headerTimeout""#).await == 2.0
    })
    .await;
    tokio::join!(until_closed(&mut bare), until_closed(&mut http1), until_closed(&mut http2));
    idle.get(PODS).await.ok();
}

#[tokio::test]
async fn a_head_may_have_a_mebibyte_and_no_more() {
    let (_mock, _gate, client) = Mock::behind_gate().await;
    for client in [client.clone(), client.http1()] {
        client.header("x-big", &"x".repeat(900_000)).get(PODS).await.ok();
    }
    let mut socket = client.http1().connect().await.unwrap();
    send(&mut socket, format!("GET / HTTP/1.1\r\nx: {}", "x".repeat(1 << 20))).await;
    assert_contains(&until_closed(&mut socket).await, "431");
}

#[tokio::test]
async fn a_shards_head_past_the_limit_is_a_bad_gateway() {
    let mock = Mock::start_with("a", &["http/1.1"], 1).await;
    let gate = Gate::start(&config("kcp", &[&mock.url])).await;
    let client = gate.client.token("t").header("manual", "1");
    let answer = async { mock.next_call().await.stream(&[("x-big", &"x".repeat(3 << 20))]) };
    assert_contains(&tokio::join!(client.get(PODS), answer).0.failure(502), r#"shard "a""#);
}

#[tokio::test]
async fn connections_without_a_request_are_thinned_out_and_a_used_one_stays() {
    let (_mock, gate, client) = gate_with("limits", json!({"handshakeTimeout": "1h"})).await;
    let (used, mut silent) = (client.sharing().await, Vec::new());
    used.get(PODS).await.ok();
    // The gate looks for idle connections once in every 256 that it accepts, and spares those younger than 2 s.
    for (count, pause) in [(4200, Duration::from_secs(3)), (256, Duration::ZERO)] {
        for _ in 0..count {
            silent.push(TcpStream::connect(client.url.trim_start_matches("https://")).await.unwrap());
        }
        // Connections are accepted in order, so an answer on a new one shows that the gate has taken all of these.
        client.get(PODS).await.ok();
        tokio::time::sleep(pause).await;
    }
    assert_eq!(until_closed(&mut silent[0]).await, "");
    assert!((4096.0..=4096.0 + 256.0).contains(&gate.metric("shardgate_connections").await));
    used.get(PODS).await.ok();
}

#[tokio::test]
async fn large_heads_share_a_budget_that_small_ones_do_not_need() {
    let (mock, gate, client) = gate_with("limits", json!({"headerMemoryMiB": 1})).await;
    let mut hog = client.http1().connect().await.unwrap();
    send(&mut hog, format!("GET / HTTP/1.1\r\nx: {}", "x".repeat(900_000))).await;
    let large = client.header("x-big", &"x".repeat(300_000)).sharing().await;
    until("the larger to go", async || {
        large.get(PODS).await.code == 200 && gate.metric(r#"limit="headerMemory""#).await > 0.0
    })
    .await;
    until_closed(&mut hog).await;

    let mut waiting = Vec::new();
    for _ in 0..2 {
        let manual = large.header("manual", "1");
        waiting.push((tokio::spawn(async move { manual.get(PODS).await }), mock.next_call().await));
    }
    assert_contains(&large.get(PODS).await.failure(503), "headerMemoryMiB");
    client.get(PODS).await.ok();
    for (request, call) in waiting {
        call.answer(200, "{}");
        request.await.unwrap().ok();
    }
    large.get(PODS).await.ok();
}

#[tokio::test]
async fn a_connection_has_a_thousand_streams_and_may_cancel_them_all() {
    let (mock, gate, client) = Mock::behind_gate().await;
    let client = client.header("manual", "1").sharing().await;
    let ask = || {
        let client = client.clone();
        tokio::spawn(async move { client.get(PODS).await })
    };
    let (mut requests, mut calls) = (Vec::new(), Vec::new());
    for _ in 0..1000 {
        requests.push(ask());
        calls.push(mock.next_call().await);
    }
    let next = ask();
    assert!(tokio::time::timeout(Duration::from_millis(300), mock.next_call()).await.is_err());
    requests.iter().for_each(|request| request.abort());
    mock.next_call().await.answer(200, "{}");
    next.await.unwrap().ok();
    assert_eq!(gate.metric(r#"limit="cancellations""#).await, 0.0);
}

#[tokio::test]
async fn bodies_are_not_taken_for_heads() {
    let (_mock, gate, client) = gate_with("limits", json!({"headerMemoryMiB": 1})).await;
    gate.close("team").await;
    let post =
        format!("POST {PODS} HTTP/1.1\r\nHost: x\r\nContent-Length: 900000\r\n\r\n{}", "x".repeat(900_000));
    let mut kept = Vec::new();
    for _ in 0..20 {
        let mut socket = client.http1().connect().await.unwrap();
        send(&mut socket, post.repeat(3)).await;
        let mut answers = Vec::new();
        while String::from_utf8_lossy(&answers).matches("HTTP/1.1 503").count() < 3 {
            assert_ne!(soon("an answer", socket.read_buf(&mut answers)).await.unwrap(), 0);
        }
        kept.push(socket);
    }
    assert_eq!(gate.metric(r#"limit="headerMemory""#).await, 0.0);
}
