//! Moves behind a gate of several replicas.

use std::time::Duration;

use futures_util::future::join_all;

use super::{CONFIGMAPS, Mover, Pair, Writers, cause, number, report, write_kubeconfig};
use crate::support::{
    assert_contains,
    fleet::{Fleet, Replica},
    kube::{ApiServer, named},
    link::Line,
    mock::Feed,
    until,
};

pub(super) async fn two_replicas(fleet: &Fleet<'_>, servers: [&ApiServer; 2]) -> [Replica; 2] {
    let replicas: [Replica; 2] = fleet.start().await;
    for (index, server) in servers.iter().enumerate() {
        write_kubeconfig(replicas[0].dir.path(), index, &server.root);
    }
    replicas
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_move_works_with_replicas() {
    let Pair { a, b, config, .. } = Pair::start().await;
    let [first, second] = two_replicas(&Fleet::new(config).await, [&a, &b]).await;
    let (writers, alice) = (Writers::default(), second.client.token("alice-token"));
    let old = format!("{CONFIGMAPS}?resourceVersion={}", number(&alice.get(CONFIGMAPS).await.ok()));
    let moved = Mover::run(&first, "--to b --max-pause 30s");
    let moved = report(writers.around(&alice, (4, Duration::from_millis(100)), moved).await);
    writers.assert_none_failed();
    writers.assert_none_lost(&b.root).await;
    alice.get(&old).await.failure(410);
    until("the other replica's floor", async || {
        second.admin.get("/v1/migrations/team").await.ok()["floor"] == moved["floor"]
    })
    .await;
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_shard_that_stores_the_gates_state_is_no_origin_and_no_destination() {
    let Pair { a, b, config, .. } = Pair::start().await;
    for (name, store) in [("a", &a), ("b", &b)] {
        let [replica, _other] = two_replicas(&Fleet::on(store, config.clone()).await, [&a, &b]).await;
        let refusal = cause(Mover::run(&replica, "--to b --overwrite").await, "Refused");
        assert_contains(&refusal, &format!("shard \"{name}\" stores this gate's own state"));
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_close_that_a_replica_or_the_store_holds_up_says_so_and_a_removed_replica_loses_no_write() {
    let Pair { a, b, config, .. } = Pair::start().await;
    let mut fleet = Fleet::new(config).await;
    // Then only the seal keeps the removed replica from losing writes.
    fleet.config["state"]["kubernetes"]["outOfTouchTimeout"] = "off".into();
    let [first, second] = two_replicas(&fleet, [&a, &b]).await;

    let mut mover = Mover::start(&first, "--to b --max-pause 1s");
    mover.until_step("copying").await;
    second.link.set(Line::Stalled);
    let error = cause(mover.end().await, "Failed");
    for part in ["waiting for the gate to close the cluster", "is open again, except at these replicas", "r1"]
    {
        assert_contains(&error, part);
    }
    second.link.set(Line::Open);

    // The drain waits for this write, and the store stalls meanwhile.
    let (feed, body) = Feed::new();
    let writer = first.client.token("alice-token");
    let write = tokio::spawn(async move { writer.begin("POST", CONFIGMAPS, body).await });
    let mover = Mover::start(&first, "--to b --max-pause 3s");
    until("the close", async || first.metric(r#"phase="Draining""#).await == 1.0).await;
    first.link.set(Line::Stalled);
    feed.send(named("slow").to_string()).await;
    drop(feed);
    write.await.unwrap().unwrap();
    let error = cause(mover.end().await, "Failed");
    for part in ["has not moved from shard \"a\", and may be closed", "cannot read the store"] {
        assert_contains(&error, part);
    }
    first.link.set(Line::Open);
    until("the abort", async || first.metric(r#"phase="Aborted""#).await == 1.0).await;

    second.process.signal("STOP");
    second.link.set(Line::Stalled);
    let alice = second.client.token("alice-token");
    let queued = Vec::from_iter((0..10).map(|index| {
        let alice = alice.clone();
        tokio::spawn(async move { alice.send("POST", CONFIGMAPS, named(&format!("queued-{index}"))).await })
    }));
    first.run("replica remove r1 --force --config gate.json").await.ok();
    report(Mover::run(&first, "--to b --max-pause 30s").await);
    second.process.signal("CONT");
    for reply in join_all(queued).await {
        assert!(reply.unwrap().code >= 500);
    }
    assert!(a.etcd.keys("/registry/configmaps/default/queued").await.is_empty());
    second.link.set(Line::Open);
    until("the replica's return", async || alice.send("POST", CONFIGMAPS, named("later")).await.code == 201)
        .await;
    b.root.get(&format!("{CONFIGMAPS}/later")).await.ok();
}
