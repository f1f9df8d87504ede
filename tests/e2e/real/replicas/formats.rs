//! Every release must open the shared states in `tests/fixtures`, and must not misread a later format.

use serde_json::{Value, json};

use super::fleet;
use crate::support::{assert_contains, fleet::Fleet, until};

fn objects(fixture: &str) -> Vec<Value> {
    serde_json::from_str(fixture).unwrap()
}

/// Replaces the fleet's state with `objects`.
async fn store(fleet: &Fleet<'_>, objects: &[Value]) {
    // A replica that starts creates the CustomResourceDefinitions.
    fleet.add("first").await.stop().await;
    let states = fleet.path("gatestates");
    fleet.store.root.send("DELETE", &states, "").await.ok();
    for object in objects {
        fleet.store.root.send("POST", &states, object).await.ok();
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_shared_state_of_format_1_opens_but_not_without_a_page() {
    let (fleet, _mocks) = fleet(json!({"fence": "0s"})).await;
    let objects = objects(include_str!("../../../fixtures/shared-v1/gatestates.json"));
    let (last, others) = objects.split_last().unwrap();
    store(&fleet, others).await;
    assert_contains(&fleet.refuses("first").await, "is missing");
    fleet.store.root.send("POST", &fleet.path("gatestates"), last).await.ok();

    let listed = fleet.add("first").await.admin.get("/v1/migrations").await.ok();
    let fields = ["cluster", "phase", "owner", "route", "paths", "fence", "kcpMigrations"];
    let found: Vec<_> =
        listed["items"].as_array().unwrap().iter().map(|item| fields.map(|name| &item[name])).collect();
    let expected = json!([
        ["closed", "Migrating", "ann", "a", ["root:closed"], "2h", null],
        ["followed", "Migrating", "kcp", "a", [], "0s", ["move"]],
        ["moved", "Completed", "admin", "b", [], "0s", null],
    ]);
    assert_eq!(json!(found), expected);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_shared_state_of_format_2_opens() {
    let (fleet, _mocks) = fleet(json!({})).await;
    store(&fleet, &objects(include_str!("../../../fixtures/shared-v2/gatestates.json"))).await;
    crate::state::assert_has_the_floors_of_the_fixtures(&fleet.add("first").await.gate).await;
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_closed_clusters_path_must_stay_in_the_config_in_format_3_and_by_the_annotation() {
    let mut annotated = objects(include_str!("../../../fixtures/shared-v1/gatestates.json"));
    // The entry must have the start time of the state's record.
    let reach =
        include_str!("../../../fixtures/reach-v1/reach.json").replace("12:00:00.123456789Z", "19:00:00Z");
    annotated[0]["metadata"]["annotations"] = json!({"shardgate.io/reach": reach});
    for objects in [objects(include_str!("../../../fixtures/shared-v3/gatestates.json")), annotated] {
        let (mut fleet, _mocks) = fleet(json!({})).await;
        store(&fleet, &objects).await;
        assert_contains(&fleet.refuses("first").await, "its path \"root:configured\"");
        fleet.config["clusters"] = json!([{"name": "closed", "shard": "a", "paths": ["root:configured"]}]);
        assert_eq!(fleet.add("first").await.code("root:configured").await, 503);
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_replica_that_cannot_read_the_state_acknowledges_nothing_and_keeps_its_routes() {
    let (fleet, _mocks) = fleet(json!({})).await;
    let [replica] = fleet.start().await;
    let revision = replica.close_for("team", "b").await["revision"].take();
    // A later release ends the migration in a way that this release would misread.
    let later = json!({"format": 99, "revision": 50, "changes": {"team": {"record": {"phase": "Aborted"}}}});
    fleet.store.root.merge_patch(&fleet.path("gatestates/shardgate"), json!({"spec": later})).await;
    until("the replica to say so", async || {
        replica.run("status --ca-file ca.crt").await.ok().contains("format 99")
    })
    .await;
    assert_eq!([replica.code("team").await, replica.code("other").await], [503, 200]);
    assert_eq!(fleet.stored("gatereplicas").await[0]["spec"]["acknowledged"], revision);
    assert_contains(&replica.try_close("other", json!({})).await.failure(503), "format 99");
    assert_contains(&fleet.refuses("second").await, "format 99");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_registration_of_a_later_format_holds_a_start_up() {
    let (fleet, _mocks) = fleet(json!({"drainTimeout": "1s"})).await;
    let [replica] = fleet.start().await;
    let mut later = fleet.stored("gatereplicas").await.remove(0);
    later["metadata"] = json!({"name": "shardgate.later", "labels": later["metadata"]["labels"]});
    later["spec"]["format"] = 2.into();
    later["spec"]["acknowledged"] = 1000.into();
    fleet.store.root.send("POST", &fleet.path("gatereplicas"), later).await.ok();
    until("a start to blame it", async || {
        replica.try_close("team", json!({})).await.failure(504).contains("acknowledged it: later")
    })
    .await;
    replica.admin.send("DELETE", "/v1/replicas/later", "").await.ok();
    until("the drain to end", async || replica.try_close("team", json!({})).await.code == 200).await;
}
