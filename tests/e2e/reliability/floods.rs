//! Floods of fixed size at a gate whose memory is capped. A good client and the admin API are served throughout.

use std::{cell::Cell, time::Duration};

use futures_util::{StreamExt, future::join_all, stream};
use tokio::io::AsyncWriteExt;

use super::{PODS, WATCH};
use crate::support::{
    frames::{self, CONTINUATION, END_HEADERS, END_STREAM, HEADERS, RST_STREAM, frame},
    gate::{Gate, config},
    http::{Client, Socket},
    mock::{JSON, Mock},
    until,
};

const MEMORY_CAP: u64 = 512 << 20;

/// Counts the rounds of requests that the good client has begun.
#[derive(Default)]
pub(super) struct Rounds(Cell<usize>);

impl Rounds {
    /// Returns once the good client has finished its current round and begun another. Each flood calls this part
    /// way through, so that it meets the good client however the two are scheduled.
    pub(super) async fn until_next(&self) {
        let before = self.0.get();
        until("the good client's next round", async || self.0.get() > before).await;
    }
}

/// Runs `flood` beside a good client, none of whose requests may fail. `flood` returns the sockets that it keeps open.
pub(super) async fn withstands<T>(
    name: &str,
    open_files: Option<u64>,
    flood: impl AsyncFnOnce(&Gate, &Mock, &Rounds) -> T,
) -> Gate {
    // It allows as many streams on a connection as an API server does.
    let mock = Mock::start_with("a", &["h2", "http/1.1"], 1000).await;
    let gate = Gate::start(&config("kcp", &[&mock.url])).await;
    let client = gate.client.token("opaque");
    // An allocation past this limit aborts the gate.
    gate.limit(rustix::process::Resource::Data, MEMORY_CAP);
    open_files.inspect(|count| gate.limit(rustix::process::Resource::Nofile, *count));
    let (mut watch, feed) = mock.open(&client, WATCH, JSON).await;
    let (is_over, rounds) = (Cell::new(false), Rounds::default());
    let be_served = async || {
        rounds.0.set(rounds.0.get() + 1);
        client.send("POST", PODS, "{}").await.ok();
        client.http1().header("x-big", &"x".repeat(20_000)).get(PODS).await.ok();
        gate.reopen("bystander").await;
        feed.send("{}\n").await;
    };
    let good = async {
        while !is_over.get() {
            be_served().await;
            watch.event().await.unwrap();
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    let ((), _kept) = tokio::join!(good, async {
        let kept = flood(&gate, &mock, &rounds).await;
        // The first round begins together with the flood, before there is any load.
        assert!(rounds.0.get() > 1, "{name}: the good client began no round during the flood");
        is_over.set(true);
        kept
    });
    be_served().await;
    watch.event().await.unwrap();
    println!(
        "{name}: {} rounds of good requests, {} MiB at the peak",
        rounds.0.get(),
        gate.memory_kib("VmHWM") >> 10
    );
    gate
}

/// Opens connections, and leaves each open after its bytes.
async fn send_on_many(client: &Client, count: usize, bytes: &[u8]) -> Vec<Socket> {
    let opened = Cell::new(0usize);
    let send = async |_| {
        let mut socket = client.connect().await.ok()?;
        opened.set(opened.get() + 1);
        socket.write_all(bytes).await.ok()?;
        socket.flush().await.ok().map(|()| socket)
    };
    let kept: Vec<Socket> =
        stream::iter(0..count).map(send).buffer_unordered(16).filter_map(std::future::ready).collect().await;
    assert!(opened.get() > count / 2, "only {} of {count} connections opened", opened.get());
    kept
}

#[tokio::test]
async fn slow_headers() {
    let gate = withstands("slow headers", None, async |gate, _, rounds| {
        let large = format!("GET / HTTP/1.1\r\nx: {}", "x".repeat(1_000_000));
        let kept = send_on_many(&gate.client.http1(), 700, large.as_bytes()).await;
        rounds.until_next().await;
        let plain = Client::new(&gate.client.url.replace("https", "http"));
        (kept, send_on_many(&plain, 6000, b"\x16\x03\x01\x3f\x00\x01").await)
    })
    .await;
    assert!(gate.metric(r#"limit="headerMemory""#).await > 500.0);
}

#[tokio::test]
async fn continuation_frames() {
    let gate = withstands("CONTINUATION", None, async |gate, _, rounds| {
        let begun = [frames::preface(), frame(HEADERS, 0, 1, &frames::request_head("GET", PODS))];
        let with = |payload: &[u8], count| {
            [begun.concat(), frame(CONTINUATION, 0, 1, payload).repeat(count)].concat()
        };
        let kept =
            send_on_many(&gate.client, 700, &with(&frames::literal("x", &"x".repeat(16_000)), 60)).await;
        rounds.until_next().await;
        (kept, send_on_many(&gate.client, 100, &with(&[], 100_000)).await)
    })
    .await;
    assert!(gate.metric(r#"limit="headerMemory""#).await > 500.0);
}

#[tokio::test]
async fn rapid_resets() {
    withstands("rapid resets", None, async |gate, mock, rounds| {
        let ids = |burst: u32| (500 * burst..500 * (burst + 1)).map(|number| 2 * number + 1);
        let open = |method, burst| {
            let head = [frames::request_head(method, PODS), frames::literal("manual", "1")].concat();
            ids(burst).map(move |id| frame(HEADERS, END_HEADERS | END_STREAM, id, &head))
        };
        let reset = |burst| ids(burst).map(|id| frame(RST_STREAM, 0, id, &8u32.to_be_bytes()));
        // First, each stream is reset right after its headers, as fast as the connection takes them.
        let pairs = (0..100).flat_map(|burst| open("GET", burst).zip(reset(burst))).flat_map(<[_; 2]>::from);
        send_on_many(&gate.client, 10, &[frames::preface(), pairs.flatten().collect()].concat()).await;

        // Then each stream is reset only once it has reached the shard. The HTTP/2 library takes that for ordinary use,
        // so the gate's own limit must stop it.
        let closed = async || gate.metric(r#"limit="cancellations""#).await;
        for method in ["GET", "POST"] {
            let (mut socket, before) = (frames::open(&gate.client).await.unwrap(), closed().await);
            for burst in 0..40 {
                let _ = socket.write_all(&Vec::from_iter(open(method, burst).flatten())).await;
                let (_, mut calls) = (socket.flush().await, Vec::new());
                until("the burst to arrive", async || {
                    calls.extend(mock.calls_so_far().await);
                    calls.len() >= 500 || closed().await > before
                })
                .await;
                if burst == 0 {
                    rounds.until_next().await;
                }
                let _ = socket.write_all(&Vec::from_iter(reset(burst).flatten())).await;
                let _ = socket.flush().await;
                // The shard answers when `calls` is dropped. The pause lets the resets reach the gate first.
                tokio::time::sleep(Duration::from_millis(100)).await;
                if closed().await > before {
                    break;
                }
            }
            assert!(closed().await > before, "the {method} flood was not stopped");
        }
    })
    .await;
}

#[tokio::test]
async fn distinct_tokens_at_a_closed_cluster() {
    withstands("distinct tokens", None, async |gate, _, rounds| {
        gate.close("other").await;
        let (client, padding) = (gate.client.sharing().await, "t".repeat(2000));
        let ask = async |n: u32| {
            if n == 7_500 {
                rounds.until_next().await;
            }
            client.token(&format!("{padding}{n}")).get("/clusters/other/api").await.failure(503)
        };
        stream::iter(0..15_000).map(ask).buffer_unordered(200).count().await
    })
    .await;
}

#[tokio::test]
async fn exhausted_descriptors() {
    let gate = withstands("descriptors", Some(256), async |gate, mock, rounds| {
        let kept = send_on_many(&Client::new(&gate.client.url.replace("https", "http")), 1500, b"").await;
        let admin = send_on_many(&gate.admin, 200, b"GET /").await;
        rounds.until_next().await;
        // Anonymous requests each take a connection to the shard.
        let anonymous = gate.client.header("manual", "1").sharing().await;
        let (refused, mut calls) = (Cell::new(0), Vec::new());
        let requests = join_all((0..400).map(async |_| {
            let reply = anonymous.get(PODS).await;
            refused.set(
                refused.get() + usize::from(reply.code == 503 && reply.failure(503).contains("open files")),
            );
        }));
        tokio::join!(requests, async {
            until("each to be sent or refused", async || {
                calls.extend(mock.calls_so_far().await);
                calls.len() + refused.get() == 400
            })
            .await;
            gate.reopen("meanwhile").await;
            calls.drain(..).for_each(|call| call.answer(200, "{}"));
        });
        assert!(refused.get() > 0);
        (kept, admin)
    })
    .await;
    let output = gate.process.output();
    assert_eq!(output.lines().find(|line| line.contains("Too many open files")), None);
}
