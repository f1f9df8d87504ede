//! Joining, falling silent, and leaving.

use std::time::Duration;

use serde_json::{Value, json};

use super::{fleet, impatient};
use crate::support::{assert_contains, link::Line, mock::JSON, until};

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_silent_replica_is_waited_for_until_it_answers_or_is_removed() {
    let (fleet, _mocks) = fleet(impatient()).await;
    let [first, frozen, mut killed] = fleet.start().await;
    let cli = async |arguments: &str| first.run(&format!("replica {arguments} --ca-file ca.crt")).await;
    frozen.process.signal("STOP");
    killed.gate.kill().await;
    until("only the silent to be named", async || {
        first.try_close("team", json!({})).await.failure(504).contains("not acknowledged it: r1, r2.")
    })
    .await;
    assert_eq!(first.sees().await, ["r0 true", "r1 false", "r2 false"]);
    assert_eq!(first.metric("shardgate_replicas_behind").await, 2.0);
    let table = cli("list").await.ok();
    ["r0 (this)", "does not answer", "cannot be reached"]
        .iter()
        .for_each(|part| assert_contains(&table, part));

    frozen.process.signal("CONT");
    assert_contains(&cli("remove r2").await.ok(), "Removed replica r2");
    assert_eq!(first.patiently("PUT", "team", json!({})).await["phase"], "Migrating");
    assert_contains(&cli("remove r2").await.error(), "no replica \"r2\"");
    assert_contains(&cli("remove r1").await.error(), "still answers");
    assert_contains(&cli("remove ../r1").await.error(), "not a replica's name");

    frozen.process.signal("STOP");
    let message = first.admin.send("POST", "/v1/migrations/team/finish", "").await.failure(504);
    assert_contains(&message, "is Completed");
    assert_contains(&message, "r1.");
    assert_eq!((first.code("team").await, frozen.process.signal("CONT")), (200, ()));
    first.patiently("POST", "team/finish", json!({})).await;
    assert_eq!(frozen.code("team").await, 200);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_replica_joins_closed_leaves_cleanly_and_returns_if_it_is_removed_alive() {
    let (fleet, [a, _b]) = fleet(json!({})).await;
    let [first] = fleet.start().await;
    first.close("team").await;
    let mut second = fleet.add("second").await;
    assert_eq!(second.code("team").await, 503);

    first.admin.send("DELETE", "/v1/replicas/second?force=true", "").await.ok();
    second.gate.process.line_with("registering again").await;
    until("its return", async || first.sees().await == ["r0 true", "second true"]).await;

    // A replica that is stopping goes on acknowledging changes while it finishes a write.
    let writer = second.client.header("manual", "1");
    let write =
        tokio::spawn(async move { writer.send("POST", "/clusters/other/api/v1/pods", "").await.code });
    let call = a.next_call().await;
    second.process.signal("TERM");
    until("it to be unready", async || second.admin.get("/readyz").await.code == 503).await;
    first.finish("team").await;
    assert_eq!(fleet.stored("gatereplicas").await.len(), 2);
    call.answer(201, "{}");
    assert_eq!((write.await.unwrap(), second.gate.process.exit_code().await), (201, Some(0)));
    assert_eq!(first.sees().await, ["r0 true"]);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn only_force_removes_a_replica_whose_registration_changes_while_it_is_probed() {
    let (fleet, _mocks) = fleet(json!({})).await;
    let [first, frozen] = fleet.start().await;
    // The probe then lasts until its timeout.
    frozen.process.signal("STOP");
    let path = format!("{}/shardgate.r1", fleet.path("gatereplicas"));
    let root = fleet.store.root.header("content-type", "application/merge-patch+json");
    let change = async {
        for acknowledged in 1..10_000 {
            root.send("PATCH", &path, json!({"spec": {"acknowledged": acknowledged}})).await;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    let remove = async {
        assert_contains(
            &first.admin.send("DELETE", "/v1/replicas/r1", "").await.failure(409),
            "just changed",
        );
        first.admin.send("DELETE", "/v1/replicas/r1?force=true", "").await.ok();
    };
    tokio::select! {
        () = change => panic!("the removals did not end"),
        () = remove => assert_eq!(first.sees().await, ["r0 true"]),
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn two_processes_never_serve_under_one_name() {
    let (fleet, _mocks) = fleet(json!({})).await;
    let [mut first] = fleet.start().await;
    assert_contains(&fleet.refuses("r0").await, "is running at https://127.0.0.1");
    first.reopen("team").await;

    first.process.signal("STOP");
    let successor = fleet.add("r0").await;
    first.process.signal("CONT");
    assert_eq!(first.gate.process.exit_code().await, Some(1));
    assert_contains(&first.process.output(), "taken this replica's name");
    assert_eq!(successor.sees().await, ["r0 true"]);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_replica_without_the_store_serves_its_last_state_and_catches_up() {
    let (fleet, [a, _b]) = fleet(impatient()).await;
    let [first, cut] = fleet.start().await;
    first.patiently("PUT", "other", json!({})).await;
    cut.admin.get("/v1/migrations/other").await.ok();
    let (watch, _feed) = a.open(&cut.client, "/clusters/team/api/v1/pods?watch=1", JSON).await;
    cut.link.set(Line::Cut);

    assert_contains(&cut.try_close("team", json!({})).await.failure(503), "repeat the call");
    assert_contains(&cut.try_close("other", json!({})).await.failure(503), "nothing was changed");
    assert_contains(&first.try_close("team", json!({})).await.failure(504), "r1");
    first.admin.send("DELETE", "/v1/migrations/team", "").await.failure(504);
    assert_eq!((cut.code("team").await, cut.code("other").await), (200, 503));
    assert_eq!(cut.admin.get("/readyz").await.code, 200);
    assert_contains(&cut.run("migration list --ca-file ca.crt").await.stderr, "last state");
    assert_contains(&cut.run("status --ca-file ca.crt").await.ok(), "task state fails");
    assert!(cut.metric("shardgate_store_failures_total").await > 0.0);

    // The replica that was cut off has missed a whole migration, and must still expire its watch.
    cut.link.set(Line::Open);
    watch.assert_expires().await;
    first.patiently("DELETE", "team", json!({})).await;
    until("every task to recover", async || {
        let store = cut.admin.get("/v1/status").await.ok()["store"].take();
        let tasks = store["tasks"].as_array().unwrap();
        !tasks.is_empty() && tasks.iter().all(|task| task["problem"] == Value::Null)
    })
    .await;
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_replica_whose_config_lacks_a_shard_says_so_and_acknowledges_nothing() {
    let (mut fleet, _mocks) = fleet(impatient()).await;
    let [first] = fleet.start().await;
    fleet.config["shards"].as_array_mut().unwrap().pop();
    let behind = fleet.add("behind").await;
    assert_contains(&first.run("replica list --ca-file ca.crt").await.ok(), "other shards or clusters");
    assert_contains(
        &first.patiently("PUT", "third", json!({})).await["warnings"].to_string(),
        "other shards",
    );
    assert_eq!(first.metric("shardgate_replicas_unlike").await, 1.0);
    first.try_close("team", json!({"destination": "b"})).await.failure(504);
    until("the cause", async || behind.run("status --ca-file ca.crt").await.ok().contains("needs shard b"))
        .await;
    assert_contains(&behind.try_close("other", json!({})).await.failure(503), "needs shard b");
    assert_contains(&fleet.refuses("third").await, "needs shard b");
    assert_eq!(fleet.stored("gatereplicas").await.len(), 2, "one that cannot start leaves nothing behind");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_replica_that_cannot_be_trusted_is_not_taken_for_dead() {
    let (mut fleet, _mocks) = fleet(json!({})).await;
    fleet.config["state"]["kubernetes"]["peerCAFile"] = "client-ca.crt".into();
    let [first, _second] = fleet.start().await;
    assert_contains(&first.admin.send("DELETE", "/v1/replicas/r1", "").await.failure(409), "still answers");
    assert_contains(&fleet.refuses("r1").await, "is running");
    assert_contains(&first.close("team").await["warnings"].to_string(), "UnknownIssuer");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_replica_whose_config_lacks_a_closed_clusters_path_cannot_join() {
    let (mut fleet, _mocks) = fleet(json!({})).await;
    let [mut first] = fleet.start().await;
    first.close("team").await;
    first.stop().await;
    fleet.config["clusters"][0]["paths"] = json!([]);
    assert_contains(&fleet.refuses("second").await, "its path \"root:org:team\"");
}
