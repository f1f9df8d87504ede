//! What lies in the store: how much, for how long, and what happens when it is wrong.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, future::join_all, stream};
use serde_json::{Value, json};

use super::fleet;
use crate::support::{assert_contains, fleet::Replica, http::Client, link::Line, until, within};

/// Calls for all the clusters at once, spread over the replicas.
async fn for_all(admins: &[Client], clusters: std::ops::Range<usize>, method: &str, tail: &str, body: Value) {
    let calls = clusters.map(async |index| {
        let (admin, target) = (&admins[index % admins.len()], format!("/v1/migrations/c{index}{tail}"));
        let mut reply = admin.send(method, &target, &body).await;
        // On a busy machine the store may miss the gate's timeout. The gate then tells its caller to repeat the call.
        for _ in 0..10 {
            if reply.code == 503 && reply.failure(503).contains("the store did not answer") {
                reply = admin.send(method, &target, &body).await;
            }
        }
        reply.ok();
    });
    stream::iter(calls).buffer_unordered(1000).count().await;
}

async fn admins(replicas: &[Replica]) -> Vec<Client> {
    join_all(replicas.iter().map(|replica| replica.admin.sharing())).await
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn ten_thousand_clusters_and_a_thousand_migrations_at_once() {
    let (mut fleet, _mocks) = fleet(json!({"drainTimeout": "55s"})).await;
    fleet.config["clusters"] = (0..10_000).map(|n| json!({"name": format!("c{n}"), "shard": "a"})).collect();
    let replicas = fleet.start::<3>().await;
    let (admins, client) = (admins(&replicas).await, replicas[1].client.sharing().await);
    let served = async |client: &Client, index: usize| {
        let reply = client.get(&format!("/clusters/c{index}/api")).await;
        if reply.code == 200 { reply.json()["shard"].to_string() } else { reply.code.to_string() }
    };
    let began = Instant::now();
    for_all(&admins, 0..1000, "PUT", "", json!({"destination": "b"})).await;
    let closing = began.elapsed();
    assert_eq!(join_all((0..1000).map(|index| served(&client, index))).await, ["503"; 1000]);
    let began = Instant::now();
    for_all(&admins, 0..1000, "POST", "/finish", json!({})).await;
    println!("1,000 starts took {closing:.1?}, and their finishes {:.1?}", began.elapsed());

    // A replica that joins now must read most of the state from the pages, because the head object has shrunk.
    until("a small head", async || {
        let head = fleet.store.root.get(&fleet.path("gatestates/shardgate")).await.ok();
        head["spec"]["changes"].as_object().unwrap().len() <= 64
    })
    .await;
    let newcomer = fleet.add("newcomer").await;
    let client = newcomer.client.sharing().await;
    for index in (0..10_000).step_by(37) {
        assert_eq!(served(&client, index).await, if index < 1000 { "\"b\"" } else { "\"a\"" });
    }
    let listed = newcomer.admin.get("/v1/migrations").await.ok();
    assert!(listed == admins[0].get("/v1/migrations").await.ok());
    assert_eq!(listed["items"].as_array().unwrap().len(), 1000);
    assert!(fleet.stored("gatestates").await.len() <= 33);
    replicas[0].close("c0").await;
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn ended_migrations_go_once_they_decide_nothing() {
    let (mut fleet, _mocks) = fleet(json!({"fence": "0s"})).await;
    fleet.config["state"]["kubernetes"]["keepEnded"] = "1s".into();
    let replicas = fleet.start::<2>().await;
    let (admins, first) = (admins(&replicas).await, &replicas[0]);
    for_all(&admins, 0..200, "PUT", "", json!({})).await;
    until("pages", async || fleet.stored("gatestates").await.len() > 20).await;
    for (cluster, body) in [
        ("moved", json!({"destination": "b"})),
        ("fenced", json!({"fence": "1h"})),
        ("named", json!({"paths": ["root:n"]})),
    ] {
        first.try_close(cluster, body).await.ok();
        first.finish(cluster).await;
    }
    // The cluster returns to the shard that the config gives it, and then has a migration that moves nothing.
    first.close_for("moved", "a").await;
    first.finish("moved").await;
    first.reopen("moved").await;
    let closed = first.close("closed").await;
    for_all(&admins, 0..100, "POST", "/finish", json!({})).await;
    for_all(&admins, 100..200, "DELETE", "", json!({})).await;

    within(Duration::from_secs(60), "the store to shrink", async || {
        let stored = fleet.stored("gatestates").await;
        stored.len() <= 5 && json!(stored).to_string().matches("startedAt").count() == 4
    })
    .await;
    let listed = fleet.add("newcomer").await.admin.get("/v1/migrations").await.ok();
    let clusters: Vec<_> = listed["items"].as_array().unwrap().iter().map(|item| &item["cluster"]).collect();
    assert_eq!(clusters, ["closed", "fenced", "moved", "named"]);
    assert_eq!(listed["items"][0], closed);
    assert_eq!(replicas[1].code("c7").await, 200);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_store_that_is_lost_or_has_gone_back_opens_nothing() {
    let (fleet, _mocks) = fleet(json!({})).await;
    let [first] = fleet.start().await;
    let (root, head) = (&fleet.store.root, fleet.path("gatestates/shardgate"));
    let mut backup = root.get(&head).await.ok();
    first.close("team").await;

    root.send("DELETE", &head, "").await.ok();
    assert_contains(&first.try_close("other", json!({})).await.failure(503), "is missing");
    assert_contains(&fleet.refuses("second").await, "missing, older than or not the same");
    backup["metadata"]["resourceVersion"].take();
    root.send("POST", &fleet.path("gatestates"), backup).await.ok();
    assert_contains(&first.try_close("other", json!({})).await.failure(503), "has gone back");
    assert_contains(&fleet.refuses("second").await, "missing, older than or not the same");
    assert_eq!(first.code("team").await, 503);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_replica_never_mixes_two_histories() {
    let runs = [false, true].into_iter().map(async |keeps_its_uid: bool| {
        let (fleet, _mocks) = fleet(json!({})).await;
        let [old] = fleet.start().await;
        let (root, head) = (&fleet.store.root, fleet.path("gatestates/shardgate"));
        let mut backup = root.get(&head).await.ok();
        old.close_for("team", "b").await;
        old.finish("team").await;

        // The replica registers again with the revision that it serves, which keeps out replicas that read an older
        // one.
        root.send("DELETE", &fleet.path("gatereplicas"), "").await.ok();
        until("its return", async || json!(fleet.stored("gatereplicas").await)[0]["spec"]["serving"] == 3)
            .await;
        old.link.set(Line::Cut);
        if keeps_its_uid {
            backup["metadata"] = root.get(&head).await.ok()["metadata"].take();
            root.send("PUT", &head, backup).await.ok();
        } else {
            root.send("DELETE", &head, "").await.ok();
        }
        assert_contains(&fleet.refuses("new").await, "that replica \"r0\" serves");

        root.send("DELETE", &fleet.path("gatereplicas"), "").await.ok();
        let new = fleet.add("new").await;
        new.reopen("other").await;
        new.reopen("other").await;
        old.link.set(Line::Open);
        until("it to say so", async || {
            old.run("status --ca-file ca.crt").await.ok().contains("has gone back")
        })
        .await;
        until("its return", async || fleet.stored("gatereplicas").await.len() == 2).await;
        assert_eq!(new.admin.get("/v1/replicas").await.ok()["items"][1]["acknowledged"], 0);
        assert_contains(&old.client.get("/clusters/team/api").await.failure(503), "out of touch");
    });
    join_all(runs.map(Box::pin)).await;
}
