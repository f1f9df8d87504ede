//! A move goes on when etcd loses a member, and gives up when its link is too slow.

use std::time::Duration;

use serde_json::json;

use super::{
    super::{CONFIGMAPS, Mover, Pair, cause, report},
    new_server,
};
use crate::support::{
    assert_contains,
    etcd::Etcd,
    kube::{ApiServer, named},
    link::{Line, Link, Shape, Trap},
    process::signal,
};

/// An API server on three members, of which the first leads.
async fn server_on_three() -> (ApiServer, [Etcd; 3]) {
    let members = Etcd::start_three().await;
    // The API server uses the members that stay.
    let flags = format!("--etcd-servers={},{}", members[1].client.url, members[2].client.url);
    (ApiServer::start_with(members[1].clone(), &flags).await, members)
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_move_goes_on_when_both_etcds_lose_the_leader_that_it_uses() {
    let ((a, ours), (b, theirs)) = tokio::join!(server_on_three(), server_on_three());
    a.grant_to_users().await;
    a.etcd.load_configmaps("kube-public", 3000, 100).await;
    let mut pair = Pair::of(a, b).await;
    let mut spares = Vec::new();
    for (shard, members) in [&ours, &theirs].into_iter().enumerate() {
        let spare = Link::to(&members[2].client.url).await;
        spare.set(Line::Cut);
        pair.set_etcd(shard, "endpoints", json!([members[0].client.url, spare.url]));
        spares.push(spare);
    }
    pair.alice.send("POST", CONFIGMAPS, named("changed")).await.ok();

    let mut mover = Mover::start(&pair.gate, "--to b --max-pause 30s");
    mover.until_step("copying").await;
    spares.iter().for_each(|spare| spare.set(Line::Open));
    signal(theirs[0].daemon.pid(), "KILL");
    mover.until_step("verifying").await;
    pair.alice.merge_patch(&format!("{CONFIGMAPS}/changed"), json!({"data": {"k": "v"}})).await;
    // This one only falls silent.
    signal(ours[0].daemon.pid(), "STOP");
    let ended = mover.end().await;
    assert!(!ended.stderr.contains("compared again"), "{}", ended.stderr);
    assert_eq!(report(ended)["outcome"], "Moved");
    assert_eq!(pair.alice.get(&format!("{CONFIGMAPS}/changed")).await.ok()["data"]["k"], "v");
    assert_eq!(pair.b.etcd.keys("/registry/configmaps/kube-public/").await.len(), 3000);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_write_that_was_repeated_does_nothing_when_its_first_attempt_arrives_late() {
    let mut pair = Pair::start().await;
    let contested = format!("{CONFIGMAPS}/contested");
    pair.alice
        .send("POST", CONFIGMAPS, json!({"metadata": {"name": "contested"}, "data": {"k": "overtaken"}}))
        .await
        .ok();
    let mut trap = Trap::delaying(&pair.b.etcd.client.url, "overtaken").await;
    pair.set_etcd(1, "endpoints", json!([trap.url]));

    let slow = pair.slow_write("last").await;
    let mover = Mover::start(&pair.gate, "--to b --max-pause 60s");
    trap.sprung().await;
    pair.until_it_is("Draining on a").await;
    pair.a.root.merge_patch(&contested, json!({"data": {"k": "newer"}})).await;
    let before = pair.b.root.get(&contested).await.ok();
    trap.deliver().await;
    assert_eq!(
        pair.b.etcd.keys("/registry/configmaps/default/contested").await[0]["mod_revision"],
        before["metadata"]["resourceVersion"]
    );
    slow.complete().await;
    report(mover.end().await);
    assert_eq!(pair.alice.get(&contested).await.ok()["data"]["k"], "newer");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_move_gives_up_when_writes_come_faster_than_the_link_carries_them() {
    let (a, b) = tokio::join!(ApiServer::start(), new_server(""));
    let link =
        Link::shaped(&b.etcd.client.url, Shape { bytes_per_second: 300_000, ..Shape::default() }).await;
    let mut pair = Pair::of(a, b).await;
    pair.set_etcd(1, "endpoints", json!([link.url]));
    let mut mover = Mover::start(&pair.gate, "--to b");
    mover.until_step("copying").await;
    let flood = async {
        for round in 0..1000 {
            pair.a.etcd.load(&format!("/registry/configmaps/n{round}"), 3, 100_000).await;
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    };
    let ended = tokio::select! {
        ended = mover.end() => ended,
        () = flood => panic!("the mover has not given up"),
    };
    assert_contains(&cause(ended, "Failed"), "faster than the link carries them");
    assert_eq!(pair.whereabouts().await, "Open on a");
}
