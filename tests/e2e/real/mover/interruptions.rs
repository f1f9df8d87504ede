//! A move that is killed, frozen or cut off loses nothing, and leaves no cluster closed.

use std::time::Duration;

use serde_json::json;

use super::{CONFIGMAPS, Mover, Pair, Writers, report};
use crate::support::{assert_contains, kube::named, link::Line, until};

const WRITERS: (usize, Duration) = (2, Duration::from_millis(250));

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_move_that_is_stopped_at_any_step_is_completed_by_running_it_again() {
    let mut pair = Pair::start().await;
    let (links, writers) = (pair.links().await, Writers::default());
    let (gate, alice) = (&pair.gate, &pair.alice);
    pair.a.etcd.load_configmaps("kube-public", 1000, 100).await;
    let while_open = async {
        for step in ["raising", "copying"] {
            let mut mover = Mover::start(gate, "--to b");
            mover.until_step(step).await;
            mover.0.child.kill().await.unwrap();
        }
        // The stalled link keeps each of these in its verification.
        for (lost, cause) in [
            (None, "interrupted"),
            (Some(&links.etcd_a), "etcd of shard \"a\""),
            (Some(&links.etcd_b), "etcd of shard \"b\""),
        ] {
            links.api_b.set(Line::Open);
            let mut mover = Mover::start(gate, "--to b");
            mover.until_step("copying").await;
            links.api_b.set(Line::Stalled);
            match lost {
                None => mover.0.signal("INT"),
                Some(link) => link.set(Line::Cut),
            }
            links.api_b.set(if lost.is_some() { Line::Open } else { Line::Stalled });
            let error = mover.end().await.error();
            assert_contains(&error, cause);
            assert_contains(&error, "goes on at shard \"a\"");
            lost.inspect(|link| link.set(Line::Open));
        }
        links.api_b.set(Line::Open);
    };
    writers.around(alice, WRITERS, while_open).await;
    assert_eq!(pair.whereabouts().await, "Open on a");

    for (stop, max_pause) in [("KILL", "3s"), ("INT", "1h"), ("", "500ms")] {
        let slow = pair.slow_write(&format!("slow-{max_pause}")).await;
        let mover = Mover::start(gate, &format!("--to b --max-pause {max_pause}"));
        if !stop.is_empty() {
            pair.until_it_is("Draining on a").await;
            mover.0.signal(stop);
            // This is held, and is answered once the cluster has reopened.
            alice.send("POST", CONFIGMAPS, named(&format!("held-{max_pause}"))).await.ok();
        }
        let ended = mover.end().await;
        match stop {
            "KILL" => assert_eq!(ended.code, None),
            "INT" => assert_contains(&ended.error(), "interrupted"),
            _ => assert_contains(&ended.error(), "over --max-pause, 500ms"),
        }
        assert_eq!(pair.whereabouts().await, "Aborted on a");
        slow.complete().await;
    }

    let last_run = async {
        let mut mover = Mover::start(gate, "--to b --max-pause 30s");
        mover.until_step("finished").await;
        mover.0.child.kill().await.unwrap();
    };
    writers.around(alice, WRITERS, last_run).await;
    assert_eq!(report(Mover::run(gate, "--to b").await)["outcome"], "AlreadyThere");
    assert!(pair.b.etcd.keys("/registry/shardgate/move").await.is_empty());
    writers.assert_none_failed();
    writers.assert_none_lost(&pair.b.root).await;
    assert_eq!(pair.b.etcd.keys("/registry/configmaps/default/slow-").await.len(), 3);
    assert_eq!(pair.b.etcd.keys("/registry/configmaps/kube-public/").await.len(), 1000);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn two_moves_exclude_each_other_and_a_frozen_one_that_wakes_changes_nothing() {
    let mut pair = Pair::start().await;
    let links = pair.links().await;
    let (gate, contested) = (&pair.gate, format!("{CONFIGMAPS}/contested"));
    let slow = pair.slow_write("contested").await;
    let mut frozen = Mover::start(gate, "--to b --max-pause 10m");
    frozen.until_step("raising").await;
    links.api_b.set(Line::Stalled);
    let mut direct = pair.config.clone();
    direct["shards"][1]["lookupKubeconfig"] = "lookup-2.kubeconfig".into();
    super::write_kubeconfig(gate.dir.path(), 2, &pair.b.root);
    std::fs::write(gate.path("direct.json"), direct.to_string()).unwrap();
    frozen.until_step("verifying").await;
    let (same_cluster, same_shard) = tokio::join!(
        gate.run("move team --to b --config direct.json"),
        gate.run("raise b --rewrite --config direct.json")
    );
    assert_contains(
        &same_cluster.error(),
        "shard \"a\" is locked by another command, \"shardgate move team --to b\"",
    );
    assert_contains(&same_shard.error(), "shard \"b\" is locked by another command");

    // It freezes with the cluster closed, and with one change left to copy.
    links.api_b.set(Line::Open);
    pair.until_it_is("Draining on a").await;
    frozen.0.signal("STOP");
    slow.complete().await;
    pair.until_it_is("Migrating on a").await;
    assert_eq!(report(Mover::run(gate, "--to b --max-pause 30s").await)["outcome"], "Moved");
    let newer = pair.alice.merge_patch(&contested, json!({"data": {"by": "a later write"}})).await;
    let record = gate.admin.get("/v1/migrations/team").await.ok()["revision"].take();

    frozen.0.signal("CONT");
    assert_contains(&frozen.end().await.error(), "lost its lock");
    assert_eq!(pair.alice.get(&contested).await.ok(), newer);
    assert_eq!(gate.admin.get("/v1/migrations/team").await.ok()["revision"], record);
    until("the mover's keys to be gone", async || pair.b.etcd.keys("/registry/shardgate/").await.is_empty())
        .await;
}
