//! After a move, wildcard watchers list again.

use serde_json::{Value, json};

use super::{Following, OBJECTS};
use crate::support::{
    http::Client,
    kube::ApiServer,
    mock::{JSON, Mock},
    until,
};

const RELISTED: &str = "wildcard watches must list again";
const PODS: &str = "/clusters/*/api/v1/pods";
const EXPORTED: &str = "/services/apiexport/provider/export/clusters/*/apis/example.com/v1/widgets:1a2b";
const SPARED: [&str; 2] = [
    "/clusters/*/apis/core.kcp.io/v1alpha1/logicalclusters",
    "/clusters/*/apis/tenancy.kcp.io/v1alpha1/workspaces",
];

/// Lists, and has the shard answer with this version.
async fn list(mock: &Mock, client: &Client, version: &str) {
    let list = json!({"kind": "PodList", "metadata": {"resourceVersion": version}, "items": []});
    let client = client.header("manual", "1");
    tokio::join!(client.get(PODS), async { mock.next_call().await.answer(200, list) }).0.ok();
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn moves_from_or_to_the_shard_share_a_relist_of_wildcard_watchers() {
    // Other tests' migrations would cause relists too.
    let server = ApiServer::start().await;
    let gate_of = async |shard: &str, wildcards: &str| {
        let adjust = |config: &mut Value| {
            (config["kcp"]["shard"], config["kcp"]["wildcards"]) = (shard.into(), wildcards.into())
        };
        Following::with("ghosts", &server, &server.root, adjust).await
    };
    let (origin, destination) = (gate_of("alpha", "relist").await, gate_of("beta", "relist").await);
    let untouched = [gate_of("gamma", "relist").await, gate_of("alpha", "leave").await];
    let open = async |site: &Following, path: &str| {
        site.mock.open(&site.gate.client.token("t"), &format!("{path}?watch=1&resourceVersion=7"), JSON).await
    };
    let ended = [open(&origin, PODS).await, open(&origin, EXPORTED).await, open(&destination, PODS).await];
    let mut spared = vec![open(&origin, SPARED[0]).await, open(&origin, SPARED[1]).await];
    for site in &untouched {
        spared.push(open(site, PODS).await);
    }
    let sleeper = origin.gate.client.token("sleeper");
    list(&origin.mock, &sleeper, "7").await;

    let began = std::time::Instant::now();
    for name in 0..8 {
        origin.create(&name.to_string()).await;
        origin.set_phase(&name.to_string(), "Migrating").await;
        origin.set_phase(&name.to_string(), "Completed").await;
    }
    let intervals = began.elapsed().as_secs() as usize / 10 + 2;
    for (watch, _feed) in ended {
        watch.assert_expires().await;
    }
    sleeper.open(&format!("{PODS}?watch=1&resourceVersion=7")).await.assert_expires().await;
    sleeper.get(&format!("{EXPORTED}?resourceVersion=7")).await.failure(410);
    sleeper.get(&format!("{}?resourceVersion=7", SPARED[0])).await.ok();
    // A second relist may be due, if the moves ended on both sides of one.
    until("a watch after a new list", async || {
        list(&origin.mock, &sleeper, "9").await;
        sleeper.get(&format!("{PODS}?resourceVersion=9")).await.code == 200
    })
    .await;
    for (mut watch, feed) in spared {
        feed.send("{\"type\":\"ADDED\"}\n").await;
        assert_eq!(watch.event().await.unwrap()["type"], "ADDED");
    }
    assert!((1..=intervals).contains(&origin.gate.logged(RELISTED).len()));

    // A restart forgets nothing, and an abort counts even if the follower saw none of its phases.
    let origin = origin.restart(async |_| {}).await;
    let stale = async |site: &Following| {
        site.gate.client.token("t").get(&format!("{PODS}?resourceVersion=7")).await.code
    };
    until("the fence after a restart", async || stale(&origin).await == 410).await;
    let [bystander, _] = untouched;
    assert_eq!(stale(&bystander).await, 200);
    bystander.create("aborted").await;
    let status = json!({"phase": "Failed", "originShard": "gamma", "conditions": [{"type": "Aborted", "status": "True"}]});
    server.root.merge_patch(&format!("{OBJECTS}/ghosts-aborted/status"), json!({"status": status})).await;
    until("the relist after an abort", async || stale(&bystander).await == 410).await;

    // While the gate is down, a cluster leaves its shard and moves on between two others.
    let late = gate_of("delta", "relist").await.restart(async |site| {
        let conditions = json!([{"type": "Completed", "lastTransitionTime": jiff::Timestamp::now()}]);
        for (name, status) in [
            ("away", json!({"phase": "Completed", "originShard": "delta", "conditions": conditions})),
            ("onward", json!({"phase": "Migrating", "originShard": "gamma"})),
        ] {
            site.create(name).await;
            site.set_status(name, status).await;
        }
    });
    let late = late.await;
    until("the relist for the first move", async || stale(&late).await == 410).await;
}
