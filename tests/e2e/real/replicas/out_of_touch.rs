//! A replica that is cut off from the store while it runs.

use std::time::{Duration, Instant};

use serde_json::json;

use super::{fleet, impatient};
use crate::support::{assert_contains, link::Line, until};

const PODS: &str = "/clusters/team/api/v1/pods";
const TIMEOUT: Duration = Duration::from_secs(5);

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_finish_waits_for_a_replica_that_still_passes_reads() {
    let (fleet, [a, _b]) = fleet(impatient()).await;
    let [r0, r1] = fleet.start().await;
    let (writer, reader) = (r0.client.token("t").header("manual", "1"), r1.client.token("t"));
    let start = json!({"destination": "b", "hold": "50s"});
    tokio::join!(writer.send("POST", PODS, "{}"), async {
        let write = a.next_call().await;
        tokio::join!(r0.patiently("PUT", "team", start), async {
            until("r1 to acknowledge the close", async || {
                fleet.stored("gatereplicas").await[1]["spec"]["acknowledged"] == 1
            })
            .await;
            r1.link.set(Line::Stalled);
            write.answer(200, "{}");
        });
    });
    assert_eq!(reader.get(PODS).await.ok()["shard"], "a");
    let refusal = r0.admin.send("POST", "/v1/migrations/team/finish", "").await.failure(504);
    assert_contains(&refusal, "is still closed");
    assert_contains(&refusal, "r1");
    assert_eq!(r0.admin.get("/v1/migrations/team").await.ok()["phase"], "Migrating");

    r1.link.set(Line::Open);
    r0.patiently("POST", "team/finish", json!({})).await;
    assert_eq!(reader.get(PODS).await.ok()["shard"], "b");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_replica_that_is_removed_while_it_runs_acknowledges_no_write_that_a_copy_misses() {
    let (mut fleet, [a, _b]) = fleet(json!({})).await;
    fleet.config["state"]["kubernetes"]["outOfTouchTimeout"] = format!("{TIMEOUT:?}").into();
    let [r0, r1, mut r2] = fleet.start().await;
    let seconds_left =
        async || r0.admin.get("/v1/clusters/team/unknown-writes").await.ok()["secondsLeft"].clone();
    until("the replicas to settle", async || seconds_left().await == 0.0).await;
    r2.stop().await;
    until("r2 to have left", async || r0.metric("shardgate_replicas ").await == 2.0).await;
    assert_eq!(seconds_left().await, 0.0, "nobody waits for a replica that has left");

    let client = r1.client.token("t");
    until("r1 to take writes", async || client.send("POST", PODS, "{}").await.code == 200).await;
    let manual = client.header("manual", "1");
    let (early, late) = (manual.send("POST", PODS, "{}"), manual.send("POST", PODS, "{}"));
    let (first, second, ()) = tokio::join!(early, late, async {
        let (during, after) = (a.next_call().await, a.next_call().await);
        r1.link.set(Line::Stalled);
        let removed_at = Instant::now();
        r0.admin.send("DELETE", "/v1/replicas/r1?force=true", "").await.ok();
        r0.patiently("PUT", "team", json!({"destination": "b"})).await;
        assert!(removed_at.elapsed() >= TIMEOUT);
        assert_contains(&client.send("POST", PODS, "{}").await.failure(503), "out of touch");
        client.get(PODS).await.ok();
        during.answer(201, "{}");
        r0.patiently("POST", "team/finish", json!({})).await;

        r1.link.set(Line::Open);
        until("r1 to take writes again", async || {
            client.send("POST", PODS, "{}").await.json()["shard"] == "b"
        })
        .await;
        after.answer(201, "{}");
    });
    for reply in [first, second] {
        assert_contains(&reply.failure(504), "may or may not last");
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_start_counts_the_unanswered_writes_of_every_replica() {
    let (fleet, [a, _b]) = fleet(json!({})).await;
    let replicas = fleet.start::<2>().await;
    for replica in &replicas {
        let client = replica.client.token("t").header("manual", "1");
        tokio::join!(client.send("POST", PODS, "{}"), async { a.next_call().await.answer(504, "{}") });
    }
    until("both to be counted", async || replicas[0].close("team").await["unknownWrites"] == 2).await;
    replicas[1].process.signal("STOP");
    let partial = replicas[0].admin.get("/v1/clusters/team/unknown-writes").await.ok();
    assert_eq!((&partial["count"], &partial["silentReplicas"]), (&1.into(), &1.into()));
}
