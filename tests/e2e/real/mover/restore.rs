//! The runbook for a restore of etcd, with etcd's own tools.

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use super::{
    CONFIGMAPS, config_for,
    controllers::{claim_volume, component, create_volume},
    number,
};
use crate::support::{
    assert_contains,
    etcd::Etcd,
    gate::Gate,
    kube::{ApiServer, named, tool},
    process::run,
};

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn after_a_restore_by_the_runbook_a_stale_update_fails_and_the_volume_controller_carries_on() {
    let (server, dir) = (ApiServer::start().await, TempDir::new().unwrap());
    let gate = Gate::start(&config_for(&[&server])).await;
    let (root, alice) = (gate.client.token("root-token"), gate.client.token("alice-token"));
    let flags = "--leader-elect=false --use-service-account-credentials --controllers=persistentvolume-binder-controller";
    let _controllers = component(&gate, "kube-controller-manager", flags);
    let etcd_tool = async |name, arguments: String| {
        run(Command::new(tool(name)).current_dir(dir.path()).args(arguments.split(' '))).await.ok()
    };
    create_volume(&root, "old").await;
    let (path, stale) =
        (format!("{CONFIGMAPS}/kept"), alice.send("POST", CONFIGMAPS, named("kept")).await.ok());
    etcd_tool("etcdctl", format!("--endpoints {} snapshot save backup", server.etcd.client.url)).await;

    // After the snapshot, the controller sees a later version of the volume than the one that will be restored.
    root.merge_patch("/api/v1/persistentvolumes/old", json!({"metadata": {"labels": {"lost": "yes"}}})).await;
    create_volume(&root, "lost").await;
    let seen = number(&alice.merge_patch(&path, json!({"data": {"lost": "yes"}})).await);

    gate.close("team").await;
    let (api_url, etcd_url) = (server.url.clone(), server.etcd.client.url.clone());
    drop(server);
    let restore = "snapshot restore backup --data-dir restored --bump-revision 1000000000 --mark-compacted";
    etcd_tool("etcdutl", restore.into()).await;
    let etcd = Etcd::start_restored(&etcd_url, &dir.path().join("restored")).await;
    let raised = gate.run("raise a --rewrite --config gate.json -o json").await.ok();
    let raised: Value = serde_json::from_str(&raised).unwrap();
    assert!(raised["rewritten"].as_u64() > Some(100), "{raised}");
    let _server =
        ApiServer::start_with(etcd, &format!("--secure-port={}", api_url.rsplit(':').next().unwrap())).await;
    gate.run(&format!("migration finish team --floor {}", raised["floor"])).await.ok();

    assert!(number(&alice.get(&path).await.ok()) > seen);
    assert_contains(&alice.send("PUT", &path, stale).await.failure(409), "the object has been modified");
    alice.get(&format!("{CONFIGMAPS}?resourceVersion={seen}")).await.failure(410);
    claim_volume(&root, "old").await;
}
