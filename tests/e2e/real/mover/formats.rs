//! Every release must read the notes and seals in `tests/fixtures`.

use serde_json::json;

use super::{CONFIGMAPS, Mover, Pair, cause, report};
use crate::support::{assert_contains, kube::named, until};

const NOTE_V1: &str = "shardgate/move/registry/";
const NOTE: &str = "/registry/shardgate/move";

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn notes_of_versions_1_and_2_and_a_seal_of_version_1_are_read() {
    let pair = Pair::start().await;
    let uid = pair.a.root.get("/api/v1/namespaces/kube-system").await.ok()["metadata"]["uid"].take();
    let of_this_cluster = |fixture: &str| fixture.replace("CLUSTER_UID", uid.as_str().unwrap());
    pair.b.root.send("POST", CONFIGMAPS, named("half-copied")).await.ok();
    cause(Mover::run(&pair.gate, "--to b --dry-run").await, "Refused");
    pair.b.etcd.set(NOTE_V1, &of_this_cluster(include_str!("../../../fixtures/note-v1/note.json"))).await;
    report(Mover::run(&pair.gate, "--to b --dry-run").await);

    // The run that wrote this note died after its finish.
    pair.b.etcd.copy_from(&pair.a.etcd, "/registry/namespaces/").await;
    pair.b.etcd.set(NOTE, &of_this_cluster(include_str!("../../../fixtures/note-v2/note.json"))).await;
    pair.gate.run("raise b --above 5000 --rewrite --config gate.json").await.ok();
    pair.gate.run("migration start team --destination b").await.ok();
    pair.gate.run("migration finish team --floor 5000").await.ok();
    assert_contains(&Mover::run(&pair.gate, "--to b").await.stdout, "AlreadyThere");
    for note in [NOTE_V1, NOTE] {
        assert!(pair.b.etcd.keys(note).await.is_empty());
    }
    let seal = of_this_cluster(include_str!("../../../fixtures/seal-v1/seal.json"));
    let seal_of =
        async |index: usize| pair.gate.admin.get("/v1/status").await.ok()["shards"][index]["seal"].take();
    let expected: serde_json::Value = serde_json::from_str(&seal).unwrap();
    until("the seal", async || seal_of(0).await == expected).await;
    let stored = pair
        .a
        .root
        .get("/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/shardgate-seal")
        .await;
    assert_eq!(stored.ok()["metadata"]["annotations"], json!({"shardgate.io/seal": seal.trim()}));
}
