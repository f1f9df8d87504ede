//! A shard with several URLs, or with a name that has several addresses.

use std::net::TcpListener;

use serde_json::json;

use super::{PODS, WATCH};
use crate::support::{
    assert_contains,
    gate::{Gate, config, config_with_urls, folder_with},
    http::End,
    kube::tool,
    link::{Line, Link},
    mock::{JSON, Mock},
    process::free_port,
    until,
};

#[tokio::test]
#[ignore = "needs nss_wrapper; run scripts/test"]
async fn every_address_of_a_name_is_probed_and_a_dead_first_one_fails_no_request() {
    let mock = Mock::start("a").await;
    let port = mock.url.rsplit(':').next().unwrap();
    // Connections to this address are accepted by the kernel, and then never answered.
    let _frozen = TcpListener::bind(format!("127.0.0.2:{port}")).unwrap();
    let mut config = config("kcp", &[&format!("https://shard.test:{port}")]);
    config["shards"][0]["serverName"] = "localhost".into();
    let dir = folder_with(&config);
    let hosts = dir.path().join("hosts");
    std::fs::write(&hosts, "127.0.0.2 shard.test\n127.0.0.3 shard.test\n127.0.0.1 shard.test\n").unwrap();
    let library = tool("nss_wrapper.pl").parent().unwrap().join("../lib/libnss_wrapper.so");
    let variables = [("LD_PRELOAD", library), ("NSS_WRAPPER_HOSTS", hosts)];
    let gate = Gate::serve_with(dir, "--config gate.json".into(), &variables).await;

    for _ in 0..9 {
        gate.client.token("opaque").get(PODS).await.ok();
        gate.client.token("opaque").send("POST", PODS, "{}").await.ok();
    }
    assert_eq!(mock.echoed().iter().filter(|echo| echo["method"] == "POST").count(), 9);
    let shard = &gate.admin.get("/v1/status").await.ok()["shards"][0];
    let health =
        shard["endpoints"].as_array().unwrap().iter().map(|at| json!([at["address"], at["healthy"]]));
    assert_eq!(
        json!([shard["healthy"], Vec::from_iter(health)]),
        json!([true, [["127.0.0.1", true], ["127.0.0.2", false], ["127.0.0.3", false]]])
    );
    assert_contains(&gate.run("status --check").await.error(), "(127.0.0.2)");
}

#[tokio::test]
async fn a_write_goes_elsewhere_only_if_it_was_not_sent() {
    let mocks = [Mock::start("a").await, Mock::start("a").await];
    let (one, two, dead) = (Link::to(&mocks[0].url).await, Link::to(&mocks[1].url).await, free_port());
    let gate =
        Gate::start(&config_with_urls("kcp", &[&format!("https://127.0.0.1:{dead}"), &one.url, &two.url]))
            .await;
    let client = gate.client.token("opaque");
    // Enough of them that the dead endpoint has its turn.
    for _ in 0..20 {
        assert_eq!(client.send("POST", PODS, "whole").await.ok()["body"], "whole");
    }

    let manual = client.header("manual", "1");
    let (reply, _call) = tokio::join!(manual.send("POST", PODS, "once"), async {
        let (link, call) = tokio::select! {
            call = mocks[0].next_call() => (&one, call),
            call = mocks[1].next_call() => (&two, call),
        };
        link.set(Line::Cut);
        call
    });
    assert_contains(&reply.failure(502), "may or may not");
    assert!(mocks[0].calls_so_far().await.is_empty() && mocks[1].calls_so_far().await.is_empty());
}

#[tokio::test]
async fn servers_that_all_look_frozen_keep_their_requests_and_are_still_tried() {
    let mock = Mock::start("a").await;
    let links = [Link::to(&mock.url).await, Link::to(&mock.url).await];
    let gate = Gate::start(&config_with_urls("kcp", &[&links[0].url, &links[1].url])).await;
    let client = gate.client.token("opaque");
    let (mut watch, feed) = mock.open(&client, WATCH, JSON).await;
    links.iter().for_each(|link| link.set(Line::Stalled));
    until("both to be unhealthy", async || gate.metric("endpoint_healthy").await == 0.0).await;
    assert_eq!(gate.admin.get("/v1/status").await.ok()["shards"][0]["healthy"], false);

    let chosen = gate.metric("endpoint_requests_total").await;
    let (reply, ()) = tokio::join!(client.send("POST", PODS, "{}"), async {
        until("the write to be sent", async || gate.metric("endpoint_requests_total").await > chosen).await;
        links.iter().for_each(|link| link.set(Line::Open));
    });
    reply.ok();
    feed.send("{}\n{").await;
    assert_eq!(watch.event().await, Ok(json!({})));
    // Half an event has been sent, so this end must not look clean.
    links.iter().for_each(|link| link.set(Line::Cut));
    assert_eq!(watch.event().await, Err(End::Cut));
}

#[tokio::test]
async fn a_server_that_returns_is_eased_back_in() {
    let (steady, returning) = (Mock::start("steady").await, Mock::start("returning").await);
    let link = Link::to(&returning.url).await;
    link.set(Line::Cut);
    let gate = Gate::start(&config_with_urls("kcp", &[&steady.url, &link.url])).await;
    let client = gate.client.token("opaque").sharing().await;
    until("one to be unhealthy", async || gate.metric("endpoint_healthy").await == 1.0).await;
    link.set(Line::Open);
    until("it to return", async || gate.metric("endpoint_healthy").await == 2.0).await;
    let share = async || {
        let lists = futures_util::future::join_all((0..100).map(|_| client.get(PODS))).await;
        lists.iter().filter(|list| list.ok()["shard"] == "returning").count()
    };
    let at_first = share().await;
    assert!((1..40).contains(&at_first), "{at_first}");
    until("its full share", async || share().await >= 49).await;
}

#[tokio::test]
async fn a_fenced_read_at_zero_is_consistent_if_the_shard_has_several_servers() {
    let (one, two) = (Mock::start("a").await, Mock::start("a").await);
    let gate = Gate::start(&config_with_urls("kcp", &[&one.url, &two.url])).await;
    let (client, target) = (gate.client.token("opaque"), format!("{PODS}?limit=5&resourceVersion=0"));
    assert_eq!(client.get(&target).await.ok()["target"], target);
    gate.reopen("team").await;
    assert_eq!(client.get(&target).await.ok()["target"], format!("{PODS}?limit=5"));
}

#[tokio::test]
async fn adding_a_url_by_a_reload_ends_no_watch() {
    let (one, two) = (Mock::start("a").await, Mock::start("a").await);
    let gate = Gate::start(&config("kcp", &[&one.url])).await;
    let (mut watch, feed) = one.open(&gate.client.token("opaque"), WATCH, JSON).await;
    std::fs::write(gate.path("gate.json"), config_with_urls("kcp", &[&two.url, &one.url]).to_string())
        .unwrap();
    gate.process.signal("HUP");
    until("the reload", async || gate.metric("endpoint_healthy").await == 2.0).await;
    feed.send("{}\n").await;
    assert_eq!(watch.event().await, Ok(json!({})));
}

#[tokio::test]
async fn the_many_watches_of_one_connection_are_spread_too() {
    let start = |name| Mock::start_with(name, &["h2", "http/1.1"], 1000);
    let mocks = [start("a").await, start("b").await];
    let gate = Gate::start(&config_with_urls("kcp", &[&mocks[0].url, &mocks[1].url])).await;
    let (client, mut open) = (gate.client.token("t").header("manual", "1").sharing().await, Vec::new());
    for _ in 0..900 {
        let shard = async {
            tokio::select! {
                call = mocks[0].next_call() => (0, call.stream(JSON)),
                call = mocks[1].next_call() => (1, call.stream(JSON)),
            }
        };
        open.push(tokio::join!(client.open(WATCH), shard));
    }
    let on_second: usize = open.iter().map(|(_, (index, _))| index).sum();
    assert!((300..600).contains(&on_second), "{on_second}");
}
