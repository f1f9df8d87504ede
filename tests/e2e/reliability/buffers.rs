//! `limits.bufferMemoryMiB`: floods of large writes and of readers that have stopped, and who gives way.

use std::{cell::Cell, convert::Infallible, time::Duration};

use axum::body::Body;
use bytes::Bytes;
use futures_util::{StreamExt, future::join_all, stream};
use http_body_util::BodyExt;
use serde_json::json;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{PODS, WATCH, floods::withstands, gate_with};
use crate::support::{
    assert_contains,
    gate::{Gate, config},
    http::{Client, End, Reply},
    link::{Line, Link},
    mock::{Call, Feed, JSON, Mock},
    until, within,
};

const MIB: f64 = (1 << 20) as f64;

/// Callers whose requests the test answers, with one HTTP/2 connection for each 500 of `count` requests.
async fn callers(client: &Client, count: usize) -> Vec<Client> {
    let manual = client.token("opaque").header("manual", "1");
    join_all((0..count.div_ceil(500)).map(|_| manual.sharing())).await
}

/// Like Go's client, it sends no more of the body once the answer has come.
async fn write(client: &Client, body: &Bytes) -> Reply {
    let answered = CancellationToken::new();
    let body = body.clone();
    let chunks =
        (0..body.len()).step_by(50_000).map(move |at| Ok::<_, Infallible>(body.slice(at..at + 50_000)));
    let body = Body::from_stream(stream::iter(chunks).take_until(answered.clone().cancelled_owned()));
    let response = client.begin("POST", PODS, body).await.unwrap();
    answered.cancel();
    Reply::read(response).await
}

/// Reads a write's body, and answers with its length after `delay`.
async fn answer_slowly(mut call: Call, delay: Duration) {
    let mut length = 0;
    while let Some(frame) = call.request.body_mut().frame().await {
        length += frame.unwrap().data_ref().map_or(0, Bytes::len);
    }
    sleep(delay).await;
    call.answer(200, length);
}

/// Sends `count` writes of 1 MB at once, to a shard that answers after 4 s. Returns how many were told to come back.
async fn large_writes(count: usize) -> usize {
    let body = Bytes::from(vec![b'x'; 1_000_000]);
    let told_to_wait = Cell::new(0);
    let arrived = Cell::new(0);
    withstands(&format!("{count} large writes"), None, async |gate, mock, _| {
        let callers = callers(&gate.client, count).await;
        let writes = join_all((0..count).map(async |index| {
            let reply = write(&callers[index / 500], &body).await;
            if !reply.headers.contains_key("retry-after") {
                return assert_eq!(reply.ok(), body.len());
            }
            assert_contains(&reply.failure(503), "limits.bufferMemoryMiB");
            told_to_wait.set(told_to_wait.get() + 1);
        }));
        let shard = async {
            while arrived.get() <= count {
                tokio::spawn(answer_slowly(mock.next_call().await, Duration::from_secs(4)));
                arrived.set(arrived.get() + 1);
            }
        };
        tokio::select! {
            _ = writes => assert_eq!(arrived.get() + told_to_wait.get(), count),
            () = shard => panic!("a write was sent twice"),
        }
    })
    .await;
    told_to_wait.get()
}

#[tokio::test]
async fn floods_of_600_large_writes() {
    assert_eq!(large_writes(600).await, 0);
}

/// The floods at ten times their size, which move gigabytes.
mod soak {
    use super::*;

    #[tokio::test]
    #[ignore = "run scripts/soak"]
    async fn floods_of_5000_unread_watches() {
        withstands("5000 unread watches", None, async |gate, mock, _| {
            stalled_watches(gate, mock, &gate.client, 5000, || ()).await
        })
        .await;
    }

    #[tokio::test]
    #[ignore = "run scripts/soak"]
    async fn floods_of_6000_large_writes() {
        assert!(large_writes(6000).await < 5400);
    }
}

#[tokio::test]
async fn floods_of_6000_large_writes_that_the_shard_does_not_read() {
    const COUNT: usize = 6000;
    let body = Bytes::from(vec![b'x'; 1_000_000]);
    let told_to_wait = Cell::new(0);
    withstands("6000 unread writes", None, async |gate, mock, rounds| {
        let callers = callers(&gate.client, COUNT).await;
        let writes = join_all((0..COUNT).map(async |index| {
            let reply = write(&callers[index / 500], &body).await;
            assert_eq!(reply.headers.contains_key("retry-after"), reply.code != 200, "{reply:?}");
            told_to_wait.set(told_to_wait.get() + usize::from(reply.code != 200));
        }));
        let shard = async {
            let mut calls = Vec::new();
            until("each to arrive or be turned away", async || {
                calls.extend(mock.calls_so_far().await);
                calls.len() + told_to_wait.get() == COUNT
            })
            .await;
            assert!(calls.len() > 600, "only {} were let in", calls.len());
            rounds.until_next().await;
            calls.into_iter().for_each(|call| call.answer(200, "{}"));
        };
        tokio::join!(writes, shard)
    })
    .await;
}

/// Answers with events of `size` bytes for as long as the gate takes them.
fn stream_for_ever(call: Call, size: usize) {
    let event = Bytes::from(format!("{:size$}\n", "{}"));
    let events =
        stream::repeat(event).take((8 << 20) / size).chain(stream::pending()).map(Ok::<_, Infallible>);
    let response = http::Response::builder().header("content-type", "application/json");
    let _ = call.reply.send(response.body(Body::from_stream(events)).unwrap());
}

/// Opens `count` watches through `client`, and lets the shard fill them after `stall` has been called.
async fn stalled_watches(gate: &Gate, mock: &Mock, client: &Client, count: usize, stall: impl Fn()) {
    let callers = callers(client, count).await;
    let opened = join_all((0..count).map(|index| callers[index / 500].try_open(WATCH)));
    let shard = async {
        let mut calls = Vec::new();
        while calls.len() < count {
            calls.push(mock.next_call().await);
        }
        stall();
        calls
            .into_iter()
            .enumerate()
            .for_each(|(index, call)| stream_for_ever(call, [3000, 40_000][index % 2]));
    };
    let cut = async {
        until("the watches to fill", async || gate.metric("buffer_memory_bytes").await > 64.0 * MIB).await;
        let mut earlier = [0.0; 2];
        within(Duration::from_secs(120), "the gate to settle", async || {
            sleep(Duration::from_secs(1)).await;
            let now =
                [gate.metric(r#"limit="stalledReader""#).await, gate.metric("buffer_memory_bytes").await];
            std::mem::replace(&mut earlier, now) == now
        })
        .await;
        assert!(gate.metric("buffer_memory_bytes").await <= 128.0 * MIB);
    };
    // The headers may never come, if the client's line is stalled.
    let opened = async {
        let _watches = opened.await;
        std::future::pending::<()>().await
    };
    tokio::select! {
        () = opened => {}
        () = async { shard.await; cut.await } => {}
    }
}

#[tokio::test]
async fn floods_of_500_unread_watches() {
    withstands("500 unread watches", None, async |gate, mock, _| {
        stalled_watches(gate, mock, &gate.client, 500, || ()).await
    })
    .await;
}

#[tokio::test]
#[ignore = "moves 2 GB; run scripts/test"]
async fn floods_of_5000_watches_of_frozen_clients() {
    withstands("5000 watches of frozen clients", None, async |gate, mock, _| {
        let link = Link::to(&gate.client.url).await;
        stalled_watches(gate, mock, &gate.client.at(&link.url), 5000, || link.set(Line::Stalled)).await
    })
    .await;
}

#[tokio::test]
async fn the_longest_stalled_reader_is_cut_first_and_its_connection_goes_on() {
    let (mock, gate, client) = gate_with("limits", json!({"bufferMemoryMiB": 1})).await;
    let client = client.sharing().await;
    let (mut read, feed) = mock.open(&client, WATCH, JSON).await;
    let manual = client.header("manual", "1");
    let mut unread = Vec::new();
    while gate.metric(r#"limit="stalledReader""#).await == 0.0 {
        assert!(unread.len() < 8);
        unread.push(
            tokio::join!(manual.open(WATCH), async { stream_for_ever(mock.next_call().await, 3000) }).0,
        );
        sleep(Duration::from_millis(700)).await;
    }
    assert!(unread.len() > 2, "cut with room to spare");
    feed.send("{}\n").await;
    assert_eq!(read.event().await, Ok(json!({})));
    let mut youngest = unread.pop().unwrap();
    for _ in 0..1000 {
        assert_eq!(youngest.event().await, Ok(json!({})));
    }
    assert_eq!(unread.remove(0).rest().await.1, End::Cut);
    drop((youngest, unread));
    until("the memory to be free", async || gate.metric("buffer_memory_bytes").await == 0.0).await;
}

#[tokio::test]
async fn a_full_budget_turns_away_large_uploads_and_not_small_ones() {
    let (mock, gate, client) = gate_with("limits", json!({"bufferMemoryMiB": 1})).await;
    gate.try_close("team", json!({"hold": "50s"})).await.ok();
    let client = client.sharing().await;
    let large = Bytes::from(vec![b'x'; 200_000]);
    let manual = client.header("manual", "1");
    let (held, ()) = tokio::join!(join_all((0..7).map(|_| write(&manual, &large))), async {
        until("the writes to be held", async || gate.metric("held_requests").await == 7.0).await;
        // Held bodies have used up their part, and leave room for one upload to an open cluster.
        assert_contains(&write(&manual, &large).await.failure(503), "being migrated");
        let (feed, body) = Feed::new();
        let other = "/clusters/other/api/v1/pods";
        until("its memory to be free", async || {
            gate.metric("buffer_memory_bytes").await == 7.0 * 96.0 * 1024.0
        })
        .await;
        let (_, refused) = tokio::join!(manual.begin("POST", other, body), async {
            let call = mock.next_call().await;
            let refused = client.send("POST", other, "x".repeat(200_000)).await;
            drop(feed);
            answer_slowly(call, Duration::ZERO).await;
            refused
        });
        assert_contains(&refused.failure(503), "limits.bufferMemoryMiB");
        assert_eq!(refused.headers["retry-after"], "1");
        client.send("POST", "/clusters/other/api/v1/pods", "{}").await.ok();
        gate.finish("team").await;
        join_all((0..7).map(async |_| answer_slowly(mock.next_call().await, Duration::ZERO).await)).await;
    });
    held.iter().for_each(|reply| assert_eq!(reply.ok(), large.len()));
    until("the memory to be free", async || gate.metric("buffer_memory_bytes").await == 0.0).await;
}

#[tokio::test]
async fn a_body_that_a_fault_reads_whole_passes_a_budget_that_is_smaller_than_it() {
    let mock = Mock::start("a").await;
    let mut config = config("kcp", &[&mock.url]);
    (config["limits"], config["faults"]) = (json!({"bufferMemoryMiB": 1}), json!({"enabled": true}));
    let gate = Gate::start(&config).await;
    gate.fault("delay: {duration: 10ms}").await;
    let client = gate.client.token("t").header("manual", "1");
    let body = Bytes::from(vec![b'x'; 2_000_000]);
    let shard = join_all((0..3).map(async |_| answer_slowly(mock.next_call().await, Duration::ZERO).await));
    let (replies, _) = tokio::join!(join_all((0..3).map(|_| write(&client, &body))), shard);
    replies.iter().for_each(|reply| assert_eq!(reply.ok(), body.len()));
}
