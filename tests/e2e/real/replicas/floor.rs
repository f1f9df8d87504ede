//! Floors and deadlines in the shared state.

use serde_json::{Value, json};

use super::fleet;
use crate::support::{assert_contains, link::Line, until};

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_floor_or_deadline_waits_for_older_replicas_to_go_and_only_then_changes_the_format() {
    let (fleet, _mocks) = fleet(json!({})).await;
    let [replica] = fleet.start().await;
    replica.close("team").await;
    // A registration as the first release with replicas wrote it.
    let mut older = fleet.stored("gatereplicas").await.remove(0);
    older["metadata"] = json!({"name": "shardgate.older", "labels": older["metadata"]["labels"]});
    older["spec"].as_object_mut().unwrap().remove("stateFormat").unwrap();
    fleet.store.root.send("POST", &fleet.path("gatereplicas"), older).await.ok();
    let finish = async || replica.admin.send("POST", "/v1/migrations/team/finish?floor=7", "").await;
    assert_contains(&finish().await.failure(409), "earlier release: older");
    assert_contains(
        &replica.try_close("other", json!({"deadline": "1h"})).await.failure(409),
        "earlier release: older",
    );
    assert_eq!(replica.admin.get("/v1/status").await.ok()["acceptsFloors"], false);
    assert_eq!(fleet.stored("gatestates").await[0]["spec"]["format"], 1);

    fleet
        .store
        .root
        .send("DELETE", &format!("{}/shardgate.older", fleet.path("gatereplicas")), "")
        .await
        .ok();
    assert_eq!(finish().await.ok()["floor"], 7);
    assert_eq!(fleet.stored("gatestates").await[0]["spec"]["format"], 2);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_replica_without_its_store_stays_closed_past_a_deadline() {
    let (fleet, _mocks) = fleet(json!({})).await;
    let [first, cut_off] = fleet.start().await;
    first.close("team").await;
    let revision = first.try_close("team", json!({"deadline": "5s"})).await.ok()["revision"].take();
    until("the deadline to reach the other replica", async || {
        cut_off.admin.get("/v1/migrations/team").await.ok()["revision"] == revision
    })
    .await;
    cut_off.link.set(Line::Cut);
    until("the abort", async || first.code("team").await == 200).await;
    until("the other replica's own attempt", async || !cut_off.logged("cannot store a change").is_empty())
        .await;
    assert_eq!(cut_off.code("team").await, 503);
    cut_off.link.set(Line::Open);
    until("the other replica to reopen", async || cut_off.code("team").await == 200).await;
}

/// Every release must open `tests/fixtures/shared-v2`.
#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_shared_state_of_format_2_opens() {
    let (fleet, _mocks) = fleet(json!({})).await;
    // A replica that starts creates the CustomResourceDefinitions.
    fleet.add("first").await.stop().await;
    let (root, states) = (&fleet.store.root, fleet.path("gatestates"));
    root.send("DELETE", &states, "").await.ok();
    let objects: Vec<Value> =
        serde_json::from_str(include_str!("../../../fixtures/shared-v2/gatestates.json")).unwrap();
    for object in objects {
        root.send("POST", &states, object).await.ok();
    }
    crate::state::assert_has_the_floors_of_the_fixtures(&fleet.add("first").await.gate).await;
}
