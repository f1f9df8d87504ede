//! A deadline in the shared state.

use serde_json::json;

use super::fleet;
use crate::support::{link::Line, until};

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
