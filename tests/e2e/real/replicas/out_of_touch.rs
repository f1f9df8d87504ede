//! A replica that is cut off from the store while it runs.

use std::time::{Duration, Instant};

use serde_json::json;

use super::{fleet, impatient};
use crate::support::{assert_contains, fleet::Replica, http::End, link::Line, mock::JSON, until};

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
async fn a_replica_that_is_removed_while_it_runs_serves_nothing_and_acknowledges_no_write_that_a_copy_misses()
{
    let (mut fleet, [a, _b]) = fleet(json!({})).await;
    fleet.config["state"]["kubernetes"]["outOfTouchTimeout"] = format!("{TIMEOUT:?}").into();
    let [r0, r1, mut r2] = fleet.start().await;
    let seconds_left =
        async || r0.admin.get("/v1/clusters/team/unknown-writes").await.ok()["secondsLeft"].clone();
    assert_eq!(seconds_left().await, 0.0, "nobody waits after a first start");
    r2.stop().await;
    until("r2 to have left", async || r0.metric("shardgate_replicas ").await == 2.0).await;
    assert_eq!(seconds_left().await, 0.0, "nobody waits for a replica that has left");

    let client = r1.client.token("t");
    until("r1 to take writes", async || client.send("POST", PODS, "{}").await.code == 200).await;
    let (mut watch, _feed) = a.open(&client, &format!("{PODS}?watch=1"), JSON).await;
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
        client.get(PODS).await.failure(503);
        assert_eq!(watch.event().await, Err(End::Clean));
        assert_contains(&r1.admin.get("/readyz").await.failure(503), "out of touch");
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

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn by_default_a_start_waits_for_a_replica_that_vanished_unseen_and_not_after_a_restart() {
    let (fleet, _mocks) = fleet(json!({})).await;
    let [mut r0, mut r1] = fleet.start().await;
    let seconds_left = async |replica: &Replica| {
        replica.admin.get("/v1/clusters/team/unknown-writes").await.ok()["secondsLeft"].as_f64().unwrap()
    };
    r0.stop().await;
    r0.start_again().await;
    r1.gate.kill().await;
    r1.start_again().await;
    r0.reopen("team").await;
    assert_eq!([seconds_left(&r0).await, seconds_left(&r1).await], [0.0, 0.0]);

    r0.stop().await;
    r1.process.signal("STOP");
    fleet.store.root.send("DELETE", &fleet.path("gatereplicas/shardgate.r1"), "").await.ok();
    let began = Instant::now();
    r0.start_again().await;
    r0.close("team").await;
    assert!(began.elapsed() >= Duration::from_secs(15));
    until("r1 to be forgotten", async || {
        let members = fleet.store.root.get(&fleet.path("gatestates/shardgate.members")).await.ok();
        members["spec"]["members"].as_object().unwrap().len() == 1
    })
    .await;
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_list_of_members_of_format_1_is_waited_out() {
    let (fleet, _mocks) = fleet(json!({})).await;
    fleet.add("first").await.stop().await;
    let path = fleet.path("gatestates/shardgate.members");
    let spec: serde_json::Value =
        serde_json::from_str(include_str!("../../../fixtures/members-v1/spec.json")).unwrap();
    fleet.store.root.merge_patch(&path, json!({"spec": spec})).await;
    let waiting = fleet.add("first").await.admin.get("/v1/clusters/team/unknown-writes").await.ok();
    assert!(waiting["secondsLeft"].as_f64() > Some(3000.0), "{waiting}");
}
