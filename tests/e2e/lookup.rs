//! Workspace paths that only the shard can resolve.

use serde_json::json;

use crate::support::{
    assert_contains,
    gate::{Gate, config},
    http::Client,
    kube::Kubectl,
    mock::{JSON, Mock},
    until,
};

/// The shard knows the cluster `hidden` by two paths, which the config does not declare.
async fn site() -> (Mock, Gate, Kubectl) {
    let mock = Mock::start("a").await;
    for (path, cluster) in [("root:org:hidden", "hidden"), ("org:hidden", "hidden"), ("root:free", "free")] {
        mock.name_workspace(path, cluster);
    }
    let files = Kubectl::new(&Client::new(&format!("{}/clusters/root", mock.url)).token("lookup-token"), "");
    let mut config = config("kcp", &[&mock.url]);
    config["shards"][0]["lookupKubeconfig"] = json!(files.kubeconfig);
    (mock, Gate::start(&config).await, files)
}

fn pods(cluster: &str, query: &str) -> String {
    format!("/clusters/{cluster}/api/v1/pods{query}")
}

#[tokio::test]
async fn no_spelling_reaches_a_closed_or_fenced_cluster() {
    let (mock, gate, _files) = site().await;
    let client = &gate.client;
    let (watch, feed) = mock.open(client, &pods("root:org:hidden", "?watch=1"), JSON).await;
    let (mut other, other_feed) = mock.open(client, &pods("root:free", "?watch=1"), JSON).await;
    let started = gate.close("org:hidden").await;
    assert_eq!((&started["cluster"], started.get("warnings")), (&json!("hidden"), None));
    watch.assert_expires().await;
    feed.released().await;
    for spelling in ["hidden", "root:org:hidden", "org%3Ahidden"] {
        assert_contains(&client.get(&pods(spelling, "")).await.failure(503), "being migrated");
    }
    let forwarded = client.get(&pods("root:free", "")).await.ok();
    assert_eq!(
        (&forwarded["target"], forwarded["headers"].get("authorization")),
        (&json!(pods("root:free", "")), None)
    );

    gate.finish("hidden").await;
    client.get(&pods("org:hidden", "")).await.ok();
    client.get(&pods("org:hidden", "?resourceVersion=7")).await.failure(410);
    other_feed.send("{\"type\":\"ADDED\"}\n").await;
    assert_eq!(other.event().await.unwrap()["type"], "ADDED");
    assert!(!gate.process.output().contains("lookup-token"));
}

#[tokio::test]
async fn a_path_whose_lookup_fails_passes_only_while_nothing_is_closed_or_fenced() {
    let (mock, gate, _files) = site().await;
    let (client, unknown) = (&gate.client, pods("root:new", ""));
    let (watch, _feed) = mock.open(client, &format!("{unknown}?watch=1"), JSON).await;
    let manual = client.header("manual", "1");
    let migrate = async {
        let write = mock.next_call().await;
        // The path is unresolved, so both the watch and the write may belong to the cluster that closes.
        let answer = async {
            watch.assert_expires().await;
            assert_eq!(gate.admin.get("/v1/migrations/hidden").await.ok()["phase"], "Draining");
            write.answer(201, "{}");
        };
        tokio::join!(gate.close("hidden"), answer);
    };
    tokio::join!(manual.send("POST", &unknown, "{}"), migrate).0.ok();

    assert_contains(&client.get(&unknown).await.failure(503), "cannot tell which cluster");
    gate.finish("hidden").await;
    assert_eq!(client.get(&unknown).await.headers["retry-after"], "1");
    mock.name_workspace("root:new", "new");
    until("another lookup", async || client.get(&unknown).await.code == 200).await;
}

#[tokio::test]
async fn a_burst_of_requests_costs_one_lookup() {
    let (mock, gate, _files) = site().await;
    let (client, path) = (gate.client.sharing().await, pods("root:free", ""));
    for reply in futures_util::future::join_all((0..50).map(|_| client.get(&path))).await {
        reply.ok();
    }
    client.get(&pods("root:org:team", "")).await.ok();
    client.get(&pods("free", "")).await.ok();
    assert!((1..=2).contains(&mock.lookups().len()), "{:?}", mock.lookups());
    assert!(mock.lookups().iter().all(|lookup| lookup == "root:free Bearer lookup-token"));
}

#[tokio::test]
async fn a_watch_on_a_workspace_that_was_made_again_belongs_to_its_new_cluster() {
    let (mock, gate, _files) = site().await;
    gate.try_close("free", json!({"paths": ["root:free"]})).await.ok();
    gate.finish("free").await;
    gate.client.get(&pods("root:free", "")).await.ok();
    mock.name_workspace("root:free", "successor");
    let (watch, _feed) = mock.open(&gate.client, &pods("root:free", "?watch=1"), JSON).await;
    gate.close("successor").await;
    watch.assert_expires().await;
}
