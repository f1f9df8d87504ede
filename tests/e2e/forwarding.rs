//! What reaches the shard, and what comes back.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::{
    assert_contains,
    gate::{Gate, config},
    http::{Client, End},
    link::{Line, Link},
    mock::{JSON, Mock},
    pki::{BYPASS, USERS},
    process::free_port,
    soon, until,
};

const PODS: &str = "/clusters/team/api/v1/pods";

#[tokio::test]
async fn either_http_version_reaches_either() {
    for (protocol, version) in [("h2", "HTTP/2.0"), ("http/1.1", "HTTP/1.1")] {
        let mock = Mock::start_with("a", &[protocol], 100).await;
        let gate = Gate::start(&config("kcp", &[&mock.url])).await;
        let client = gate
            .client
            .token("t")
            .header("x-twice", "1")
            .header("x-twice", "2")
            .header("x-forwarded-for", "10.1.1.1");
        let target = "/clusters/root%3aorg/api/v1/namespaces/n/services/s/proxy/a%2Fb//c?x=%zz;y&x=+";
        for client in [client.clone(), client.http1().header("connection", "x-hop").header("x-hop", "1")] {
            let reply = client.send("PUT", target, "payload").await;
            let echo = reply.ok();
            assert_eq!(
                (&echo["version"], &echo["target"], &echo["body"]),
                (&json!(version), &json!(target), &json!("payload"))
            );
            assert_eq!(echo["headers"]["x-twice"], json!(["1", "2"]));
            assert_eq!(echo["headers"]["x-forwarded-for"], json!(["10.1.1.1, 127.0.0.1"]));
            assert_eq!(echo["headers"]["audit-id"][0], reply.headers["audit-id"].to_str().unwrap());
            assert_eq!((echo["headers"].get("x-hop"), echo["headers"].get("connection")), (None, None));
        }
        let ports: HashSet<_> = mock.echoed().iter().map(|echo| echo["link"]["port"].to_string()).collect();
        assert_eq!(ports.len(), 1, "the connection is used again");
    }
}

#[tokio::test]
async fn only_a_verified_identity_travels_under_the_proxy_certificate() {
    let (_mock, gate, with_token) = Mock::behind_gate().await;
    let certified = gate.client.certificate(USERS.client("carol", &["devs"]));
    for (client, user) in
        [(certified, json!(["carol"])), (with_token, json!(null)), (gate.client.clone(), json!(null))]
    {
        let echo =
            client.header("x-remote-user", "root").header("x-remote-extra-scope", "all").get(PODS).await.ok();
        assert_eq!(echo["headers"]["x-remote-user"], user);
        assert_eq!(echo["headers"].get("x-remote-extra-scope"), None);
        assert_eq!(echo["link"]["certified"], !user.is_null());
    }
}

#[tokio::test]
async fn headers_and_each_chunk_arrive_at_once_and_leaving_releases_the_shard() {
    let (mock, _gate, client) = Mock::behind_gate().await;
    for client in [client.clone(), client.http1()] {
        let (mut stream, feed) =
            mock.open(&client, &format!("{PODS}?watch=1"), &[("warning", "1"), ("warning", "2")]).await;
        assert_eq!(stream.headers.get_all("warning").iter().count(), 2);
        feed.send("x").await;
        assert_eq!(stream.bytes(1).await.unwrap(), "x");
        drop(stream);
        feed.released().await;
    }
}

#[tokio::test]
async fn a_late_body_holds_up_no_event_on_its_connection() {
    let (mock, _gate, client) = Mock::behind_gate().await;
    let (mut watch, events) = mock.open(&client, &format!("{PODS}?watch=1"), JSON).await;
    let reader = client.header("manual", "1");
    let read = tokio::spawn(async move { reader.get(&format!("{PODS}/one")).await });
    let body = mock.next_call().await.stream(&[("content-length", "9000")]);
    for _ in 0..20 {
        events.send("x").await;
        assert_eq!(watch.bytes(1).await.unwrap(), "x");
    }
    body.send("y".repeat(9000)).await;
    drop(body);
    assert_eq!(read.await.unwrap().body, "y".repeat(9000));
}

#[tokio::test]
async fn callers_that_share_a_connection_each_keep_their_own_long_token() {
    let (_mock, gate, _) = Mock::behind_gate().await;
    let client = gate.client.sharing().await;
    for last in "aaabaabbb".chars() {
        let token = format!("{}{last}", "t0K-".repeat(225));
        let echo = client.token(&token).send("PUT", &format!("{PODS}/one"), last).await.ok();
        assert_eq!(echo["headers"]["authorization"], json!([format!("Bearer {token}")]));
        assert_eq!(echo["body"], last.to_string());
    }
}

#[tokio::test]
async fn a_body_that_the_shard_cuts_short_does_not_look_complete() {
    let (mock, _gate, client) = Mock::behind_gate().await;
    for client in [client.clone(), client.http1()] {
        let (mut stream, feed) = mock.open(&client, PODS, JSON).await;
        feed.send("{").await;
        stream.bytes(1).await.unwrap();
        feed.0.send(Err("broken".into())).await.unwrap();
        assert_eq!(stream.rest().await.1, End::Cut);
    }
}

#[tokio::test]
async fn lists_share_a_connection_with_each_other_and_nothing_else() {
    let (_mock, _gate, client) = Mock::behind_gate().await;
    let port = async |rest| client.get(&format!("{PODS}{rest}")).await.ok()["link"]["port"].take();
    let (lists, others) = (port("").await, port("/one").await);
    assert_ne!(lists, others);
    assert_eq!([port("?limit=1").await, port("?watch=1").await], [lists, others]);
}

#[tokio::test]
async fn the_pool_follows_a_low_stream_limit_from_the_first_burst_on() {
    let mock = Mock::start_with("a", &["h2"], 4).await;
    let gate = Gate::start(&config("kcp", &[&mock.url])).await;
    let client = gate.client.token("t").sharing().await;
    let target = format!("{PODS}?watch=1");
    for _ in 0..2 {
        let open = join_all((0..30).map(|_| mock.open(&client, &target, JSON))).await;
        client.get(&format!("{PODS}/one")).await.ok();
        assert_eq!(gate.metric("shardgate_upstream_connections").await, 8.0);
        let (mut streams, feeds): (Vec<_>, Vec<_>) = open.into_iter().unzip();
        for feed in &feeds {
            feed.send("x").await;
        }
        for stream in &mut streams {
            assert_eq!(stream.bytes(1).await.unwrap(), "x");
        }
        drop(streams);
        join_all(feeds.iter().map(|feed| feed.released())).await;
    }
}

#[tokio::test]
async fn under_load_each_worker_gets_a_connection_of_its_own() {
    let mock = Mock::start("a").await;
    let link = Link::to(&mock.url).await;
    let mut config = config("kcp", &[&link.url]);
    config["workers"] = 2.into();
    let gate = Gate::start(&config).await;
    // Two connections, and so one on each worker.
    let clients = [gate.client.token("t").sharing().await, gate.client.token("t").sharing().await];
    // A subresource, because reads of the object itself would open side connections.
    let (watch, one) = (format!("{PODS}?watch=1"), format!("{PODS}/one/status"));
    // The connections that each client's requests have taken.
    let burst = async || {
        let of_client = async |client: &Client| {
            let replies = join_all((0..30).map(|_| client.get(&one))).await;
            HashSet::<_>::from_iter(replies.into_iter().map(|reply| reply.ok()["link"]["port"].take()))
        };
        let (first, second) = tokio::join!(of_client(&clients[0]), of_client(&clients[1]));
        (first.len(), second.len(), first.is_disjoint(&second))
    };
    clients[0].get(&one).await.ok();
    // The load begins while a handshake takes seconds.
    link.set(Line::Stalled);
    join_all((0..30).map(async |nth| {
        tokio::time::sleep(nth * Duration::from_millis(100)).await;
        if nth == 29 {
            link.set(Line::Open);
        }
        clients[1].get(&one).await.ok();
    }))
    .await;
    let _open = join_all((0..30).map(|_| mock.open(&clients[0], &watch, JSON))).await;
    until("each worker to use its own connection", async || burst().await == (1, 1, true)).await;
    let began = Instant::now();
    while began.elapsed() < Duration::from_secs(2) {
        assert_eq!(burst().await, (1, 1, true));
    }
    assert_eq!(gate.metric("shardgate_upstream_connections").await, 2.0);
}

#[tokio::test]
async fn readers_that_stall_slow_nobody_else() {
    let (mock, _gate, client) = Mock::behind_gate().await;
    let mut stalled = Vec::new();
    for _ in 0..20 {
        let (stream, feed) = mock.open(&client, &format!("{PODS}?watch=1"), JSON).await;
        feed.send(vec![b'x'; 4 << 20]).await;
        stalled.push((stream, feed));
    }
    let (tiny, feed) = mock.open(&client, &format!("{PODS}?watch=1"), JSON).await;
    feed.send(vec![b'x'; 600 << 10]).await;
    let trickle = tokio::spawn(async move {
        for _ in 0..2000 {
            feed.send("x").await;
        }
    });
    let body = "y".repeat(3 << 20);
    assert_eq!(client.send("POST", PODS, &body).await.ok()["body"], body);
    let (rest, end) = tiny.rest().await;
    assert_eq!((rest.len(), end), ((600 << 10) + 2000, End::Clean));
    trickle.await.unwrap();
}

#[tokio::test]
async fn an_upgrade_becomes_a_tunnel_only_after_the_shards_101() {
    let (mock, _gate, client) = Mock::behind_gate().await;
    let (client, exec) = (client.upgrading("SPDY/3.1").header("manual", "1"), format!("{PODS}/p/exec"));
    let (reply, ()) =
        tokio::join!(client.send("POST", &exec, ""), async { mock.next_call().await.answer(403, "no") });
    assert_eq!((reply.code, reply.body.as_ref()), (403, b"no".as_slice()));

    let (mut near, mut far) =
        tokio::join!(client.tunnel("POST", &exec), async { mock.next_call().await.switch_protocols().await });
    for (from, to) in [(0, 1), (1, 0)] {
        let ends = [&mut near, &mut far];
        ends[from].write_all(b"last words").await.unwrap();
        ends[from].shutdown().await.unwrap();
        let mut received = String::new();
        soon("the close to be passed on", ends[to].read_to_string(&mut received)).await.unwrap();
        assert_eq!(received, "last words");
    }
}

#[tokio::test]
async fn a_refused_body_is_read_and_never_taken_for_the_next_request() {
    let (mock, gate, client) = Mock::behind_gate().await;
    gate.close("team").await;
    let smuggled = "GET /smuggled HTTP/1.1\r\nHost: x\r\n\r\n".repeat(50_000);
    let refused =
        format!("POST {PODS} HTTP/1.1\r\nHost: x\r\nContent-Length: {}\r\n\r\n{smuggled}", smuggled.len());
    let mut socket = client.http1().connect().await.unwrap();
    soon("the body to be read", socket.write_all(refused.as_bytes())).await.unwrap();
    socket.write_all(b"GET /next HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n").await.unwrap();
    socket.flush().await.unwrap();
    let mut answers = String::new();
    soon("both answers", socket.read_to_string(&mut answers)).await.unwrap();
    assert!(answers.starts_with("HTTP/1.1 503"), "{answers}");
    assert_eq!(mock.echoed().iter().map(|echo| &echo["target"]).collect::<Vec<_>>(), ["/next"]);
}

#[tokio::test]
async fn a_shard_that_is_down_is_named_and_grants_no_bypass() {
    let gate = Gate::start(&config("kcp", &[&format!("https://127.0.0.1:{}", free_port())])).await;
    let reply = gate.client.token("t").get(PODS).await;
    assert_contains(&reply.failure(503), r#"shard "a" cannot be reached: Connection refused"#);
    assert_eq!(reply.headers.get("retry-after"), None);
    assert_contains(&gate.run("status").await.ok(), "Connection refused");
    gate.close("team").await;
    assert_contains(&gate.client.token("t").get(PODS).await.failure(503), "being migrated");
    let member = gate.client.certificate(USERS.client("m", &[BYPASS]));
    assert_contains(&member.get(PODS).await.failure(503), "cannot be reached");
}

#[tokio::test]
async fn a_shard_of_another_ca_is_not_trusted() {
    let mock = Mock::start("a").await;
    let mut config = config("kcp", &[&mock.url]);
    config["shards"][0]["caFile"] = "client-ca.crt".into();
    let gate = Gate::start(&config).await;
    assert_contains(&gate.client.token("t").get(PODS).await.failure(503), "UnknownIssuer");
    assert!(mock.echoed().is_empty());
}

#[tokio::test]
async fn identity_is_reviewed_only_for_closed_clusters_at_root_and_once() {
    let (mock, gate, client) = Mock::behind_gate().await;
    let reviews = || mock.echoed().into_iter().filter(|echo| echo["method"] == "POST").collect::<Vec<_>>();
    client.get(PODS).await.ok();
    gate.close("team").await;
    client.get("/clusters/other/api").await.ok();
    gate.client.get(PODS).await.failure(503);
    gate.client.certificate(USERS.client("carol", &[])).get(PODS).await.failure(503);
    assert_eq!(reviews().len(), 0);

    let client = client.header("impersonate-user", "x").sharing().await;
    for reply in join_all((0..50).map(|_| client.get(PODS))).await {
        reply.failure(503);
    }
    let [review] = reviews().try_into().unwrap();
    assert_eq!(review["target"], "/clusters/root/apis/authentication.k8s.io/v1/selfsubjectreviews");
    assert_eq!(review["headers"]["authorization"], json!(["Bearer opaque"]));
    assert_eq!(
        (&review["headers"]["impersonate-user"], &review["link"]["certified"]),
        (&json!(["x"]), &json!(false))
    );

    let (flood, began) = (gate.client.sharing().await, std::time::Instant::now());
    join_all((0..900).map(async |n| flood.token(&format!("t{n}")).get(PODS).await.failure(503))).await;
    assert!(reviews().len() > 1, "none of the new tokens was reviewed");
    let allowed = 201.0 + 200.0 * began.elapsed().as_secs_f64();
    assert!(reviews().len() as f64 <= allowed, "{} reviews, where {allowed} are allowed", reviews().len());
}

#[tokio::test]
async fn a_client_that_writes_before_it_reads_learns_that_the_shard_is_down() {
    let gate = Gate::start(&config("kcp", &[&format!("https://127.0.0.1:{}", free_port())])).await;
    let mut socket = gate.client.http1().connect().await.unwrap();
    let head = format!("POST {PODS} HTTP/1.1\r\nHost: x\r\nContent-Length: 3000000\r\n\r\n");
    for bytes in [
        head.into_bytes(),
        vec![b'x'; 3_000_000],
        b"GET / HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n".into(),
    ] {
        soon("the gate to read", socket.write_all(&bytes)).await.unwrap();
    }
    socket.flush().await.unwrap();
    let mut answers = String::new();
    soon("both answers", socket.read_to_string(&mut answers)).await.unwrap();
    assert_eq!(answers.matches("HTTP/1.1 503").count(), 2, "{answers}");
    assert_eq!(gate.logged("requests to a shard fail").len(), 1);
}

#[tokio::test]
async fn too_many_headers_get_431() {
    let (_mock, _gate, mut client) = Mock::behind_gate().await;
    client
        .headers
        .extend((0..5000).map(|n| (format!("h{n}").parse::<http::HeaderName>().unwrap(), 1.into())));
    assert_contains(&client.get(PODS).await.failure(431), "4096");
}
