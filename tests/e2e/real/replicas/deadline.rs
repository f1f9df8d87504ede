//! A deadline in the shared state.

use jiff::Timestamp;
use serde_json::json;

use super::fleet;
use crate::support::{link::Line, until};

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_replica_without_its_store_stays_closed_past_a_deadline() {
    let (fleet, _mocks) = fleet(json!({})).await;
    let [first, cut_off] = fleet.start().await;
    // The link must be cut after the replica has seen the deadline, and before the deadline passes. On a slow machine that
    // takes further attempts, with later deadlines.
    let mut seconds = 1;
    until("a cut before the deadline", async || {
        cut_off.link.set(Line::Open);
        first.patiently("PUT", "team", json!({})).await;
        seconds *= 2;
        let started = first.try_close("team", json!({"deadline": format!("{seconds}s")})).await.json();
        let Some(aborts_at) = started["abortsAt"].as_str() else { return false };
        until("the deadline to reach the other replica", async || {
            cut_off.admin.get("/v1/migrations/team").await.ok()["revision"].as_u64()
                >= started["revision"].as_u64()
        })
        .await;
        cut_off.link.set(Line::Cut);
        let is_cut = !cut_off.admin.get("/v1/migrations/team").await.ok()["warnings"].is_null();
        let is_in_time = is_cut && Timestamp::now() < aborts_at.parse().unwrap();
        if !is_in_time {
            until("the abort", async || first.code("team").await == 200).await;
        }
        is_in_time
    })
    .await;
    until("the abort", async || first.code("team").await == 200).await;
    until("the other replica's own attempt", async || !cut_off.logged("cannot store a change").is_empty())
        .await;
    assert_eq!(cut_off.code("team").await, 503);
    cut_off.link.set(Line::Open);
    until("the other replica to reopen", async || cut_off.code("team").await == 200).await;
}
