//! Shards that misbehave.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use axum::body::Body;
use futures_util::future::join_all;
use http_body_util::BodyExt;
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};

use super::PODS;
use crate::support::{
    assert_contains,
    gate::{Gate, config},
    http::{Client, End},
    link::{Line, Link},
    mock::{JSON, Mock},
    pki::{BYPASS, USERS},
    until,
};

#[tokio::test]
async fn a_shard_that_restarts_gets_no_request_twice() {
    for protocol in ["h2", "http/1.1"] {
        let mock = Mock::start_with("a", &[protocol], 100).await;
        let link = Link::to(&mock.url).await;
        let gate = Gate::start(&config("kcp", &[&link.url])).await;
        let client = gate.client.token("t");
        client.get(PODS).await.ok();
        let manual = client.header("manual", "1");
        let (reply, _call) = tokio::join!(manual.send("POST", PODS, "{}"), async {
            let call = mock.next_call().await;
            link.set(Line::Cut);
            call
        });
        assert_contains(
            &reply.failure(502),
            r#"shard "a" did not answer, and may or may not have processed"#,
        );
        assert_eq!(reply.headers.get("retry-after"), None);
        assert_contains(
            &client.send("POST", PODS, "{}").await.failure(503),
            r#"shard "a" cannot be reached"#,
        );

        link.set(Line::Open);
        let (_, ()) = tokio::join!(manual.send("PUT", PODS, "{}"), async {
            let call = mock.next_call().await;
            assert_eq!(call.request.method(), "PUT", "the POST came again");
            call.answer(200, "{}");
        });
    }
}

#[tokio::test]
async fn a_shard_that_keeps_saying_goaway_fails_no_write_and_gets_each_once() {
    // A second gate stands in for the shard. A fault makes it send GOAWAY after one request in five.
    let mock = Mock::start("a").await;
    let mut inner = config("kcp", &[&mock.url]);
    inner["faults"] = json!({"enabled": true});
    let inner = Gate::start(&inner).await;
    inner.fault("goAway: {graceful: true}, probability: 0.2, seed: 1").await;
    let gate = Gate::start(&config("kcp", &[&inner.client.url])).await;
    let client = gate.client.token("t").sharing().await;
    join_all((0..10).map(async |writer| {
        for count in 0..30 {
            client.send("POST", PODS, writer * 30 + count).await.ok();
        }
    }))
    .await;
    let mut bodies: Vec<u32> =
        mock.echoed().iter().map(|echo| echo["body"].as_str().unwrap().parse().unwrap()).collect();
    bodies.sort_unstable();
    assert_eq!(bodies, Vec::from_iter(0..300));
    assert!(inner.fault_counts("f").await[1] > 20);
}

#[tokio::test]
async fn headers_do_not_wait_long_for_a_small_body() {
    let (mock, _gate, client) = Mock::behind_gate().await;
    let (stream, feed) = mock.open(&client, PODS, &[("content-length", "2")]).await;
    feed.send("{}").await;
    drop(feed);
    assert_eq!(stream.rest().await, ("{}".into(), End::Clean));
}

#[tokio::test]
async fn a_response_with_too_many_headers_becomes_502() {
    let (mock, _gate, client) = Mock::behind_gate().await;
    let (manual, names) = (client.header("manual", "1"), Vec::from_iter((0..5000).map(|n| format!("h{n}"))));
    let headers = Vec::from_iter(names.iter().map(|name| (name.as_str(), "1")));
    let (reply, ()) = tokio::join!(manual.get(PODS), async { drop(mock.next_call().await.stream(&headers)) });
    assert_contains(&reply.failure(502), "more than 4096 header lines");
}

#[tokio::test]
async fn no_way_of_cutting_a_body_looks_complete() {
    // HTTP/1.1: a body that is shorter than its Content-Length, and one that lacks its last chunk.
    let (listener, served) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::new(AtomicUsize::new(0)));
    let mut plain = config("kcp", &["https://unused"]);
    plain["shards"] = json!([{"name": "a", "url": format!("http://{}", listener.local_addr().unwrap())}]);
    plain["authentication"].take();
    let (gate, count) = (Gate::start(&plain).await, served.clone());
    let (go, mut may_close) = tokio::sync::mpsc::channel::<()>(1);
    tokio::spawn(async move {
        for ending in ["Content-Length: 9\r\n\r\n{", "Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n"].repeat(2)
        {
            let (mut socket, _) = listener.accept().await.unwrap();
            assert_ne!(socket.read(&mut [0; 4096]).await.unwrap(), 0);
            socket.write_all(format!("HTTP/1.1 200 OK\r\n{ending}").as_bytes()).await.unwrap();
            count.fetch_add(1, Relaxed);
            may_close.recv().await;
        }
    });
    for client in [gate.client.clone(), gate.client.clone(), gate.client.http1(), gate.client.http1()] {
        let mut stream = client.open(PODS).await;
        stream.bytes(1).await.unwrap();
        go.send(()).await.unwrap();
        assert_eq!(stream.rest().await.1, End::Cut);
    }
    assert_eq!(served.load(Relaxed), 4);

    // HTTP/2: reset reasons that a client might take for a clean end, or for permission to repeat the request.
    let (mock, _gate, client) = Mock::behind_gate().await;
    for reason in [h2::Reason::NO_ERROR, h2::Reason::REFUSED_STREAM, h2::Reason::CANCEL] {
        let manual = client.header("manual", "1");
        let (response, feed) = tokio::join!(manual.begin("GET", PODS, Body::empty()), async {
            mock.next_call().await.stream(JSON)
        });
        feed.0.send(Err(h2::Error::from(reason).into())).await.unwrap();
        let error = response.unwrap().into_body().collect().await.unwrap_err();
        let passed_on =
            std::error::Error::source(&error).and_then(|cause| cause.downcast_ref::<h2::Error>()?.reason());
        assert_eq!(passed_on, Some(h2::Reason::INTERNAL_ERROR));
    }
}

#[tokio::test]
async fn a_silent_shard_is_named_in_time_and_holds_up_no_other() {
    let (silent, good) = (Mock::start("a").await, Mock::start("b").await);
    let never_shakes_hands = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut config = config(
        "kcp",
        &[&silent.url, &good.url, &format!("https://{}", never_shakes_hands.local_addr().unwrap())],
    );
    config["clusters"] = json!([{"name": "good", "shard": "b"}, {"name": "mute", "shard": "c"}]);
    config["limits"] = json!({"answerTimeout": "12s", "pendingPerShard": 200});
    let gate = Gate::start(&config).await;
    gate.close("dumped").await;
    let (client, migrator) =
        (gate.client.token("t").sharing().await, gate.client.certificate(USERS.client("m", &[BYPASS])));
    let ask = |client: &Client, target: &'static str| {
        let client = client.header("manual", "1");
        tokio::spawn(async move { client.get(target).await })
    };
    let dump = ask(&migrator, "/clusters/dumped/api");
    let dump_call = silent.next_call().await;
    let (waiting, mute) =
        (Vec::from_iter((0..199).map(|_| ask(&client, PODS))), ask(&client, "/clusters/mute/api"));
    let mut calls = Vec::new();
    until("the silent shard to have them all", async || {
        calls.push(silent.next_call().await);
        calls.len() == 199
    })
    .await;

    assert_contains(&client.get(PODS).await.failure(503), "pendingPerShard");
    client.get("/clusters/good/api").await.ok();
    assert!(!mute.is_finished() && waiting.iter().all(|request| !request.is_finished()));
    assert_contains(
        &mute.await.unwrap().failure(503),
        r#"shard "c" cannot be reached: no connection within"#,
    );
    for request in waiting {
        assert_contains(&request.await.unwrap().failure(504), r#"shard "a" did not answer"#);
    }
    dump_call.answer(200, "{}");
    dump.await.unwrap().ok();
    client.get(PODS).await.ok();
}
