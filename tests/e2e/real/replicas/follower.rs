//! Every replica follows kcp, each at its own pace.

use std::time::Instant;

use serde_json::json;

use crate::support::{
    fleet::{Fleet, Replica},
    gate::config,
    kube::{ApiServer, Kubectl},
    link::{Line, Link},
    mock::Mock,
    until,
};

const OBJECTS: &str = "/apis/migration.kcp.io/v1alpha1/logicalclustermigrations";

async fn until_current(replica: &Replica) {
    let since = Instant::now();
    until("the follower to catch up", async || {
        let elapsed = since.elapsed().as_secs_f64();
        replica.metric("shardgate_follower_behind_seconds").await < elapsed
    })
    .await;
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_follower_that_lags_undoes_nothing_and_any_one_is_enough() {
    // kcp's objects go to the second shared server, because the followers of other tests use the first.
    let (kcp, mock) = (ApiServer::shared(1).await, Mock::start("a").await);
    kcp.install("migration.kcp.io", "v1alpha1", "LogicalClusterMigration", "Cluster").await;
    let mut fleet = Fleet::new(config("kcp", &[&mock.url])).await;
    fleet.config["migration"] = json!({"fence": "0s"});
    fleet.config["state"]["kubernetes"]["keepEnded"] = "0s".into();
    let mut follow = async |name| {
        let link = Link::to(&kcp.url).await;
        let files = Kubectl::new(&kcp.root.at(&link.url), "");
        fleet.config["kcp"] = json!({"kubeconfig": files.kubeconfig});
        let replica = fleet.add(name).await;
        until("the first list", async || replica.metric("shardgate_follower_synced").await == 1.0).await;
        (replica, link, files)
    };
    let ((prompt, prompt_link, _files), (late, late_link, _more)) =
        (follow("prompt").await, follow("late").await);
    let set_phase = async |phase: &str, code: u16| {
        kcp.root.merge_patch(&format!("{OBJECTS}/team/status"), json!({"status": {"phase": phase}})).await;
        until(phase, async || [prompt.code("team").await, late.code("team").await] == [code; 2]).await;
    };
    let object = json!({
        "apiVersion": "migration.kcp.io/v1alpha1", "kind": "LogicalClusterMigration",
        "metadata": {"name": "team"}, "spec": {"logicalCluster": "team"},
    });

    late_link.set(Line::Stalled);
    kcp.root.send("POST", OBJECTS, object).await.ok();
    set_phase("Preparing", 503).await;
    set_phase("Completed", 200).await;
    let finished = late.admin.get("/v1/migrations/team").await.ok();
    late_link.set(Line::Open);
    until_current(&late).await;
    // The lagging follower has changed nothing. The record is also kept despite `keepEnded: 0s`, because without it a
    // completion that has no time would count again.
    assert_eq!(prompt.admin.get("/v1/migrations/team").await.ok(), finished);

    // This record is what a replica would leave if it saw a move begin, and died before kcp's object was deleted.
    let head = fleet.path("gatestates/shardgate");
    let mut stored = fleet.store.root.get(&head).await.ok();
    let (revision, mut record) = (
        stored["spec"]["revision"].as_u64().unwrap() + 1,
        stored["spec"]["changes"]["team"]["record"].clone(),
    );
    (record["cluster"], record["revision"], record["phase"], record["endedAt"]) =
        (json!("left"), json!(revision), json!("Migrating"), json!(null));
    record["kcp"]["claims"] = json!({"gone": {"name": "gone", "isDeleted": false}});
    (stored["spec"]["revision"], stored["spec"]["changes"]["left"]) =
        (json!(revision), json!({"revision": revision, "record": record}));
    fleet.store.root.send("PUT", &head, stored).await.ok();
    until("the others to look again", async || prompt.metric("shardgate_abandoned_clusters").await == 1.0)
        .await;

    prompt_link.set(Line::Cut);
    set_phase("Preparing", 503).await;
    set_phase("Completed", 200).await;
    prompt_link.set(Line::Open);
    kcp.root.send("DELETE", &format!("{OBJECTS}/team"), "").await.ok();
    until("it to be forgotten", async || late.admin.get("/v1/migrations/team").await.code == 404).await;
}
