//! The origin's seal: what it refuses, who sees it, and what a dead mover leaves of it.

use std::time::Duration;

use serde_json::{Value, json};

use super::{
    CONFIGMAPS, Mover, Pair, Writers, cause, lose_state, mend_as_status_says, report, write_kubeconfig,
};
use crate::support::{
    assert_contains,
    etcd::Etcd,
    gate::{Gate, config},
    kube::{ApiServer, named},
    link::{Line, Link},
    process::Finished,
    until,
};

const SEAL: &str = "/registry/validatingwebhookconfigurations/shardgate-seal";

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_sealed_origin_takes_no_write_and_no_gate_serves_it() {
    let mut pair = Pair::start().await;
    let sibling = pair.a.sibling().await;
    pair.config["shards"][0]["url"] = json!(null);
    pair.config["shards"][0]["urls"] = json!([pair.a.url, sibling.url]);
    std::fs::write(pair.gate.path("gate.json"), pair.config.to_string()).unwrap();
    lose_state(&mut pair.gate).await;
    // The mover is an ordinary user, and its role is all that the destination holds.
    write_kubeconfig(pair.gate.dir.path(), 0, &pair.a.grant_to_mover().await);
    write_kubeconfig(pair.gate.dir.path(), 1, &pair.b.grant_to_mover().await);
    let mut unaware = config("kubernetes", &[&pair.a.url, &pair.b.url]);
    unaware["clusters"] = pair.config["clusters"].clone();
    let other_gate = Gate::start(&unaware).await;
    let idle = other_gate.client.token("root-token").open("/api/v1/podtemplates?watch=1").await;

    let direct = Writers::default();
    let moved = direct
        .around(
            &sibling.root,
            (2, Duration::from_millis(50)),
            Mover::run(&pair.gate, "--to b --max-pause 30s"),
        )
        .await;
    let lost = direct.lost(&pair.alice).await;
    let late = serde_json::from_str::<Value>(&moved.stdout).unwrap()["lateWrites"].to_string();
    assert!(lost.iter().all(|write| late.contains(&write[..17])), "{lost:?} {moved:#?}");
    assert!(direct.acknowledged.borrow().len() > lost.len() + 10 && !direct.failures.borrow().is_empty());
    assert!(pair.b.etcd.keys(SEAL).await.is_empty());

    // A server that starts on the sealed etcd is ready, and sealed too.
    for server in [&pair.a, &sibling, &pair.a.sibling().await] {
        assert_contains(
            &server.root.send("POST", CONFIGMAPS, named("late")).await.failure(500),
            "now-on-shard-b",
        );
        server
            .root
            .send("POST", "/apis/authentication.k8s.io/v1/tokenreviews", json!({"spec": {"token": "t"}}))
            .await
            .ok();
    }
    let status = pair.gate.run("status --check").await.ok();
    for part in [
        "shard \"a\" is sealed, because cluster \"team\" moved to shard \"b\" at 20",
        "set `shard: b` for cluster \"team\"",
    ] {
        assert_contains(&status, part);
    }
    assert_contains(&pair.gate.run("move team --to b --config gate.json").await.stdout, "Now set `shard: b`");

    idle.assert_expires().await;
    let bob = other_gate.client.token("bob-token");
    assert_contains(&bob.get(CONFIGMAPS).await.failure(503), "moved to shard \"b\"");
    unaware["clusters"][0]["shard"] = "b".into();
    std::fs::write(other_gate.path("gate.json"), unaware.to_string()).unwrap();
    other_gate.process.signal("HUP");
    until("the reload", async || bob.send("POST", CONFIGMAPS, named("newer")).await.code == 201).await;

    lose_state(&mut pair.gate).await;
    assert_contains(&pair.alice.get(CONFIGMAPS).await.failure(503), "is sealed");
    assert_contains(
        &cause(Mover::run(&pair.gate, "--to b --overwrite").await, "Refused"),
        "never copies from a sealed shard",
    );
    mend_as_status_says(&pair.gate).await;
    pair.alice.get(&format!("{CONFIGMAPS}?resourceVersion=100")).await.failure(410);

    assert_eq!(report(Mover::run(&pair.gate, "--to a --max-pause 30s").await)["outcome"], "Moved");
    pair.alice.get(&format!("{CONFIGMAPS}/newer")).await.ok();
    sibling.root.send("POST", CONFIGMAPS, named("back")).await.ok();
    pair.b.root.send("POST", CONFIGMAPS, named("back")).await.failure(500);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_gate_without_any_credential_sees_the_seal_with_its_first_callers_token() {
    let closed_to_strangers = async {
        let server = ApiServer::start_with(Etcd::start().await, "--anonymous-auth=false").await;
        server.grant_to_users().await;
        server
    };
    let (a, b) =
        tokio::join!(closed_to_strangers, async { ApiServer::start_with(Etcd::start().await, "").await });
    let pair = Pair::of(a, b).await;
    report(Mover::run(&pair.gate, "--to b --max-pause 30s").await);

    let mut bare = config("kubernetes", &[&pair.a.url, &pair.b.url]);
    bare["authentication"] = json!(null);
    bare["clusters"] = json!([{"name": "team", "shard": "a"}, {"name": "other", "shard": "b"}]);
    bare["authentication"] = json!(null);
    bare["shards"][0]["proxyClient"] = json!(null);
    let gate = Gate::start(&bare).await;
    gate.client.token("made-up").get(CONFIGMAPS).await.failure(401);
    let alice = gate.client.token("alice-token");
    assert_contains(&alice.get(CONFIGMAPS).await.failure(503), "is sealed");
    assert_contains(&gate.run("status --check").await.error(), "is sealed");
    alice.get(&format!("/clusters/other{CONFIGMAPS}")).await.ok();
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_dead_movers_seal_lapses_unnoticed_and_a_repeat_sets_the_permanent_one() {
    let pair = Pair::start().await;
    let is_sealed =
        async || pair.a.root.send("POST", &format!("{CONFIGMAPS}?dryRun=All"), named("x")).await.code == 500;
    let (mut mover, _trap) = pair.mover_at_its_finish("--to b --max-pause 3s", false).await;
    mover.0.child.kill().await.unwrap();
    // This is held through the deadline, and then until the seal's lease has run out.
    let write = async { pair.alice.send("POST", CONFIGMAPS, named("held")).await.ok() };
    tokio::join!(write, async {
        pair.until_it_is("Aborted on a").await;
        assert!(is_sealed().await);
        pair.alice.get(CONFIGMAPS).await.ok();
    });
    assert!(pair.a.etcd.keys(SEAL).await.is_empty());

    let (mut mover, _trap) = pair.mover_at_its_finish("--to b --max-pause 3s", true).await;
    pair.until_it_is("Completed on b").await;
    mover.0.child.kill().await.unwrap();
    until("the lease to run out", async || !is_sealed().await).await;
    assert_contains(&pair.gate.run("status --check").await.error(), "shard \"a\" is not sealed for good");
    assert_contains(
        &cause(pair.gate.run("retire a --config gate.json -o json").await, "Refused"),
        "has no permanent seal",
    );
    assert_eq!(report(Mover::run(&pair.gate, "--to b").await)["outcome"], "AlreadyThere");
    assert!(is_sealed().await);
    pair.gate.run("status --check").await.ok();
    assert!(pair.b.etcd.keys("/registry/shardgate/move").await.is_empty());
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_gate_that_loses_its_state_before_the_permanent_seal_does_not_copy_over_newer_data() {
    let mut pair = Pair::start().await;
    pair.alice.send("POST", CONFIGMAPS, named("newer")).await.ok();
    let (mut mover, _trap) = pair.mover_at_its_finish("--to b --max-pause 3s", true).await;
    pair.alice.send("DELETE", &format!("{CONFIGMAPS}/newer"), "").await.ok();
    mover.0.child.kill().await.unwrap();
    lose_state(&mut pair.gate).await;
    assert_contains(
        &cause(Mover::run(&pair.gate, "--to b").await, "Refused"),
        "/registry/configmaps/default/newer",
    );
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_write_that_gets_past_the_seal_is_named_until_the_copy_is_retired() {
    let pair = Pair::start().await;
    pair.a.root.send("POST", CONFIGMAPS, named("doomed")).await.ok();
    // This server admits two writes before the seal, and its etcd gets them after the finish.
    let link = Link::to(&pair.a.etcd.client.url).await;
    let slow = ApiServer::start_with(pair.a.etcd.at(&link.url), "").await;
    let mut mover = Mover::start(&pair.gate, "--to b --max-pause 30s");
    mover.until_step("verifying").await;
    link.set(Line::Stalled);
    let doomed = format!("{CONFIGMAPS}/doomed");
    let release = async {
        mover.until_step("for late writes").await;
        mover.0.signal("STOP");
        link.set(Line::Open);
    };
    let (created, ()) = tokio::join!(slow.root.send("POST", CONFIGMAPS, named("late")), release);
    created.ok();
    mover.0.signal("CONT");
    let late_writes = |finished: Finished| {
        assert_eq!(finished.code, Some(3), "{finished:#?}");
        serde_json::from_str::<Value>(&finished.stdout).unwrap()["lateWrites"].take()
    };
    assert_eq!(late_writes(mover.end().await), json!(["/registry/configmaps/default/late"]));

    pair.a.etcd.delete("/registry/configmaps/default/doomed").await;
    pair.a.etcd.compact().await;
    let both = json!(["/registry/configmaps/default/doomed", "/registry/configmaps/default/late"]);
    assert_eq!(late_writes(Mover::run(&pair.gate, "--to b").await), both);
    assert_eq!(report(pair.gate.run("retire a --config gate.json -o json").await)["lateWrites"], both);
    assert_eq!(report(Mover::run(&pair.gate, "--to b").await)["lateWrites"], json!([]));
    pair.alice.get(&doomed).await.ok();
}
