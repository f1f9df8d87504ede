//! A shard of three real API servers on one etcd, and what one caller's refused token does to a real server's connections.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde_json::json;
use tokio::time::sleep;

use crate::support::{
    assert_contains,
    etcd::Etcd,
    gate::{Gate, config_with_urls},
    http::{Client, End},
    kube::{ApiServer, Site, named, version},
    link::{Line, Link},
    until,
    writers::Writers,
};

const CONFIGMAPS: &str = "/api/v1/namespaces/default/configmaps";
const WRITERS: usize = 6;

async fn metric_of(gate: &Gate, name: &str, server: &ApiServer) -> f64 {
    gate.metric(&format!(r#"endpoint_{name}{{shard="a",url="{}""#, server.url)).await
}

/// Watches as an informer does, which resumes after a clean end, until it sees `last`. Returns how often it resumed.
async fn follow(client: &Client, mut from: String, last: &str) -> usize {
    for resumed in 0..100 {
        let mut watch = client
            .open(&format!(
                "{CONFIGMAPS}?watch=1&fieldSelector=metadata.name%3D{last}&resourceVersion={from}"
            ))
            .await;
        match watch.event().await {
            Ok(event) if event["type"] == "ADDED" => return resumed,
            Ok(event) => from = version(&event["object"]).into(),
            Err(end) => assert_eq!(end, End::Clean),
        }
    }
    panic!("the watch kept ending");
}

/// Sends `signal` to one server while writers, readers and watches are at work.
async fn lose_one(gate: &Gate, alice: &Client, server: &ApiServer, signal: &str) {
    let (writers, last) = (Writers::default(), format!("after-{}", signal.to_lowercase()));
    let from = version(&alice.get(CONFIGMAPS).await.ok()).to_owned();
    let watches = join_all((0..12).map(|_| follow(alice, from.clone(), &last)));
    let work = async {
        until("the watches", async || gate.metric("open_watches").await == 12.0).await;
        sleep(Duration::from_secs(1)).await;
        server.signal(signal);
        // Some of these go to the lost server, before the gate can know.
        for read in join_all((0..9).map(|_| alice.get("/api/v1/namespaces/default/configmaps?limit=1"))).await
        {
            read.ok();
        }
        until("the server to be out of use", async || metric_of(gate, "healthy", server).await == 0.0).await;
        let (chosen, began) = (metric_of(gate, "requests_total", server).await, Instant::now());
        let before = writers.acknowledged.borrow().len();
        until("more writes", async || {
            writers.acknowledged.borrow().len() > before + 200 && began.elapsed().as_secs() > 2
        })
        .await;
        assert_eq!(metric_of(gate, "requests_total", server).await, chosen);
        alice.send("POST", CONFIGMAPS, named(&last)).await.ok();
    };
    let (resumed, ()) =
        tokio::join!(watches, writers.around(alice, (WRITERS, Duration::from_millis(20)), work));
    assert!(resumed.contains(&0) && resumed.contains(&1), "the watches were not spread: {resumed:?}");

    // A writer has one write out at a time, and that is all that it may lose.
    let failures = writers.failures.borrow().clone();
    assert!(failures.len() <= WRITERS, "{failures:#?}");
    failures.iter().for_each(|failure| assert_contains(failure, "may or may not have processed"));
    let count = writers.assert_none_lost(alice).await;
    println!(
        "{signal}: {} of {count} writes failed; the slowest took {:?}",
        failures.len(),
        writers.slowest.get()
    );
    assert_contains(&gate.run("status").await.ok(), &server.url);
    assert_contains(&gate.run("status --check").await.error(), &format!("shard \"a\" at {}", server.url));
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn freezing_or_killing_one_of_three_servers_fails_only_the_writes_that_it_was_sent() {
    let first = ApiServer::start().await;
    let (second, third) = tokio::join!(first.sibling(), first.sibling());
    let gate = Gate::start(&config_with_urls("kubernetes", &[&first.url, &second.url, &third.url])).await;
    let alice = gate.client.token("alice-token").sharing().await;
    until("all to be healthy", async || gate.run("status --check").await.code == Some(0)).await;

    lose_one(&gate, &alice, &second, "STOP").await;
    second.signal("CONT");
    until("all to be healthy", async || gate.run("status --check").await.code == Some(0)).await;
    let chosen = metric_of(&gate, "requests_total", &second).await;
    until("the server to be in use again", async || {
        alice.get(&format!("{CONFIGMAPS}?limit=1")).await.ok();
        metric_of(&gate, "requests_total", &second).await > chosen
    })
    .await;

    // Each list, and the watch that follows it, reach different servers.
    let old = version(&first.root.get(&format!("{CONFIGMAPS}?limit=1")).await.ok()).to_owned();
    for (round, finish) in
        ["finish".into(), format!("finish?floor={}", first.etcd.tick().await)].iter().enumerate()
    {
        gate.close("team").await;
        gate.admin.send("POST", &format!("/v1/migrations/team/{finish}"), "").await.ok();
        for index in 0..6 {
            alice.open(&format!("{CONFIGMAPS}?watch=1&resourceVersion={old}")).await.assert_expires().await;
            let name = format!("round-{round}-{index}");
            first.root.send("POST", CONFIGMAPS, named(&format!("{name}-before"))).await.ok();
            let only = format!("{CONFIGMAPS}?fieldSelector=metadata.name%3D{name}-before&resourceVersion=0");
            let list = alice.get(&only).await.ok();
            assert_eq!(list["items"].as_array().unwrap().len(), 1);
            let target = format!("{CONFIGMAPS}?watch=1&resourceVersion={}", version(&list));
            let mut watch = alice.open(&target).await;
            alice.send("POST", CONFIGMAPS, named(&name)).await.ok();
            assert_eq!(watch.event().await.unwrap()["object"]["metadata"]["name"], name);
        }
    }

    lose_one(&gate, &alice, &first, "KILL").await;
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn an_expired_token_does_not_disturb_the_connections_of_others() {
    let site = Site::with(json!({})).await;
    let (alice, expired) = (site.alice.sharing().await, site.gate.client.token("expired").sharing().await);
    let mut watches = Vec::new();
    for _ in 0..100 {
        expired.get(&site.configmaps).await.failure(401);
        watches.push(alice.open(&format!("{}?watch=1", site.configmaps)).await);
    }
    let connections = site.gate.metric("upstream_connections").await;
    assert!(connections <= 8.0, "{connections} connections");
    alice.send("POST", &site.configmaps, named("seen")).await.ok();
    for watch in &mut watches {
        assert_eq!(watch.event().await.unwrap()["type"], "ADDED");
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_server_that_refuses_strangers_is_taken_out_of_use_when_it_loses_etcd() {
    let etcd = Etcd::start().await;
    let link = Link::to(&etcd.client.url).await;
    let start = async |etcd| ApiServer::start_with(etcd, "--anonymous-auth=false").await;
    let sound = start(etcd.clone()).await;
    let cut_off = start(etcd.at(&link.url)).await;
    let with_certificate = config_with_urls("kubernetes", &[&sound.url, &cut_off.url]);
    let mut with_tokens_only = with_certificate.clone();
    with_tokens_only["authentication"] = json!(null);
    with_tokens_only["shards"][0]["proxyClient"] = json!(null);
    let gates = [Gate::start(&with_certificate).await, Gate::start(&with_tokens_only).await];
    for (line, health) in [(Line::Stalled, 0.0), (Line::Open, 1.0)] {
        link.set(line);
        for gate in &gates {
            let root = gate.client.token("root-token");
            until("the gate to notice", async || {
                root.get("/version").await.ok();
                metric_of(gate, "healthy", &cut_off).await == health
            })
            .await;
            assert_eq!(metric_of(gate, "healthy", &sound).await, 1.0);
            for _ in 0..10 {
                root.get(&format!("{CONFIGMAPS}/absent")).await.failure(404);
            }
        }
    }
}
