//! kcp's copy waits for the gate, however late the follower is.

use serde_json::json;

use super::{CLOSED, DUMPS, FENCED, Following, OPEN};
use crate::support::{
    assert_contains,
    fleet::Fleet,
    gate::{Gate, config},
    kube::{ApiServer, Kubectl, Site},
    link::{Line, Link},
    mock::Mock,
    pki::{BYPASS, USERS},
    until,
};

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_dump_closes_and_drains_the_cluster_although_the_followers_watch_is_stalled() {
    let between = Site::with_faults().await.gate;
    between.fault("stallWatch: {}").await;
    let site = Following::through("late", &between.client.token("root-token")).await;
    between.until_injected(1).await;
    site.dump().await.unwrap().ok();
    assert_eq!((site.codes().await, site.at_shard(DUMPS)), (OPEN, 1));
    assert_contains(&site.follower().await["warnings"].to_string(), "saw no migration of it");

    let (writer, path) = (site.gate.client.token("t").header("manual", "1"), site.path(""));
    let write = tokio::spawn(async move { writer.send("POST", &path, "{}").await });
    let at_shard = site.mock.next_call().await;
    site.create("a").await;
    site.set_phase("a", "Migrating").await;
    let dump = site.dump();
    site.until_it_is(CLOSED).await;
    assert_eq!((&site.record().await["phase"], site.at_shard(DUMPS)), (&json!("Draining"), 1));
    at_shard.answer(201, "{}");
    write.await.unwrap().ok();
    dump.await.unwrap().ok();
    assert_eq!(site.at_shard(DUMPS), 2);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_dump_is_refused_while_the_gate_cannot_tell_and_only_a_bypass_caller_makes_it_ask() {
    let server = ApiServer::shared(0).await;
    let link = Link::to(&server.url).await;
    let impatient = |config: &mut serde_json::Value| config["migration"]["drainTimeout"] = "1s".into();
    let site = Following::with("unsure", server, &server.root.at(&link.url), impatient).await;
    site.until_current().await;
    let stranger = site.gate.client.certificate(USERS.client("mallory", &["system:masters"]));
    for path in
        [format!("/clusters/unsure{DUMPS}"), format!("/services/migratingworkspaces/clusters/unsure{DUMPS}")]
    {
        assert_contains(&stranger.send("POST", &path, "{}").await.failure(403), "bypassGroups");
    }
    stranger.get("/clusters/unsure/apis/shardgate.io/v1/closed").await.failure(403);

    // kcp's cache can show an object without its phase, after the destination has read that phase.
    site.create("a").await;
    let refusal = site.dump().await.unwrap();
    assert!(refusal.headers.contains_key("retry-after"));
    assert_contains(&refusal.failure(503), "not known to be closed");
    site.delete("a").await;
    link.set(Line::Cut);
    site.dump().await.unwrap().failure(503);
    assert_eq!((site.codes().await, site.at_shard(DUMPS)), (OPEN, 0));

    // kcp would delete a cluster that it has moved onto its own shard.
    link.set(Line::Open);
    site.create("b").await;
    site.set_status("b", json!({"phase": "Migrating", "originShard": "beta"})).await;
    until("the drain", async || site.record().await["phase"] == "Migrating").await;
    assert_contains(&site.dump().await.unwrap().failure(409), "copy it onto itself");
}

#[tokio::test]
async fn without_a_follower_a_dump_waits_only_for_a_drain() {
    let mock = Mock::start("a").await;
    let mut config = config("kcp", &[&mock.url]);
    config["migration"] = json!({"drainTimeout": "300ms"});
    let gate = Gate::start(&config).await;
    let (copier, path) =
        (gate.client.certificate(USERS.client("beta", &[BYPASS])), format!("/clusters/team{DUMPS}"));
    gate.client.token("t").send("POST", &path, "{}").await.ok();

    let writer = gate.client.token("t").header("manual", "1");
    let write = tokio::spawn(async move { writer.send("POST", "/clusters/team/api/v1/pods", "{}").await });
    let at_shard = mock.next_call().await;
    gate.try_close("team", json!({})).await.failure(504);
    copier.send("POST", &path, "{}").await.failure(503);
    at_shard.answer(201, "{}");
    write.await.unwrap().ok();
    gate.patiently("PUT", "team", json!({})).await;
    copier.send("POST", &path, "{}").await.ok();
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_cluster_that_leaves_without_a_dump_through_any_replica_is_reported() {
    // This gate's follower only lends its helpers.
    let site = Following::new("unseen").await;
    let files = Kubectl::new(&site.kcp, "");
    let mut config = config("kcp", &[&site.mock.url]);
    config["kcp"] =
        json!({"kubeconfig": files.kubeconfig, "shard": "departing", "shardsWithoutGate": ["beta"]});
    let [first, second] = Fleet::new(config).await.start().await;
    let warnings = async |gate: &Gate| gate.admin.get("/v1/status").await.ok()["follower"]["warnings"].take();
    for replica in [&first, &second] {
        until("the first list", async || replica.metric("follower_synced").await == 1.0).await;
    }
    for (name, is_dumped) in [("a", true), ("b", false)] {
        site.create(name).await;
        site.set_status(name, json!({"phase": "Migrating", "originShard": "departing"})).await;
        site.until_it_is(CLOSED).await;
        if is_dumped {
            let copier = second.client.certificate(USERS.client("beta", &[BYPASS]));
            copier.send("POST", &format!("/clusters/unseen{DUMPS}"), "{}").await.ok();
        }
        site.set_status(name, json!({"phase": "Completed"})).await;
        site.until_it_is(FENCED).await;
        until("the reopening", async || first.code("unseen").await == 200).await;
    }
    for replica in [&first, &second] {
        until("the warning", async || warnings(replica).await != json!([])).await;
    }
    assert_contains(&first.run("status --config gate.json").await.ok(), "--shard-virtual-workspace-url");
    let logged = first.logged("a cluster has left this shard, and its dump did not pass through the gate");
    assert_eq!(logged.len(), 1, "{logged:?}");
}
