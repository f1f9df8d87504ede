//! What becomes of a sealed copy: a move back onto it, `unseal` and `retire`.

use serde_json::json;

use super::{CONFIGMAPS, Mover, Pair, cause, number, report};
use crate::support::{
    assert_contains,
    etcd::Etcd,
    gate::Gate,
    kube::{ApiServer, named},
    process::Finished,
    until,
};

async fn run(gate: &Gate, command: &str) -> Finished {
    gate.run(&format!("{command} --config gate.json -o json")).await
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_lost_destination_is_noticed_and_the_cluster_goes_back_to_its_copy() {
    let Pair { a, b, gate, alice, .. } = Pair::start().await;
    let kept = format!("{CONFIGMAPS}/kept");
    alice.send("POST", CONFIGMAPS, named("kept")).await.ok();
    assert_contains(&cause(run(&gate, "unseal a").await, "Refused"), "is not sealed");
    report(Mover::run(&gate, "--to b --max-pause 30s").await);
    let lost = alice.merge_patch(&kept, json!({"data": {"on": "b"}})).await;
    let refusal = cause(run(&gate, "unseal a").await, "Refused");
    for part in ["shard \"b\" is serving", "s ago", "--force"] {
        assert_contains(&refusal, part);
    }
    assert_contains(&cause(run(&gate, "raise a --rewrite").await, "Refused"), "is sealed");

    // The destination comes back as it was before the move.
    let (url, etcd_url) = (b.url.clone(), b.etcd.client.url.clone());
    drop(b);
    let data = tempfile::TempDir::new().unwrap();
    let etcd = Etcd::start_restored(&etcd_url, &data.path().join("new")).await;
    let _restored =
        ApiServer::start_with(etcd, &format!("--secure-port={}", url.rsplit(':').next().unwrap())).await;
    assert_contains(&gate.run("status --check").await.error(), "below the floor");
    assert_contains(
        &cause(Mover::run(&gate, "--to a --overwrite").await, "Refused"),
        "below the cluster's floor",
    );
    assert_contains(&cause(run(&gate, "retire a").await, "Refused"), "may hold the last good copy");

    // Without the kubeconfig, the gate learns the revision from a client that the floor expires.
    let aside = gate.path("aside");
    std::fs::rename(gate.path("lookup-1.kubeconfig"), &aside).unwrap();
    let root = gate.client.token("root-token");
    until("the gate to notice", async || {
        root.get(&format!("{CONFIGMAPS}?resourceVersion=7")).await.failure(410);
        gate.run("status --check").await.code == Some(1)
    })
    .await;
    std::fs::rename(&aside, gate.path("lookup-1.kubeconfig")).unwrap();

    let planned = report(run(&gate, "unseal a --dry-run").await);
    assert!(planned["outcome"] == "Planned" && planned["floor"].as_u64() > Some(50_000), "{planned}");
    let unsealed = report(run(&gate, &format!("unseal a --above {}", number(&lost) + 100)).await);
    assert!(unsealed["ageSeconds"].as_u64() > Some(2), "{unsealed}");
    let old = alice.get(&kept).await.ok();
    assert!(old["data"].is_null() && number(&old) > number(&lost), "{old}");
    alice.send("PUT", &kept, &lost).await.failure(409);
    // Even a version above the new floor is expired, in case the lost shard had come further.
    alice.get(&format!("{CONFIGMAPS}?resourceVersion={}", number(&old) + 1)).await.failure(410);
    a.root.send("POST", CONFIGMAPS, named("direct")).await.ok();
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_half_overwritten_copy_stays_sealed_and_a_retired_one_is_gone() {
    let pair = Pair::start().await;
    let (gate, alice) = (&pair.gate, &pair.alice);
    alice.send("POST", CONFIGMAPS, named("kept")).await.ok();
    report(Mover::run(gate, "--to b --max-pause 30s").await);

    // The abort comes after the mover has lifted the copy's seal.
    let (mover, _trap) = pair.mover_at_its_finish("--to a --max-pause 30s", false).await;
    mover.0.signal("INT");
    assert_contains(&cause(mover.end().await, "Failed"), "goes on at shard \"b\"");
    pair.b.root.send("POST", CONFIGMAPS, named("after-the-abort")).await.ok();
    pair.a.root.send("POST", CONFIGMAPS, named("after-the-abort")).await.failure(500);
    assert_contains(&cause(run(gate, "unseal a --force").await, "Refused"), "its copy is incomplete");

    // A mover that is killed at that point leaves the copy without a seal, which the next run sets again.
    let (mut mover, _trap) = pair.mover_at_its_finish("--to a --max-pause 3s", false).await;
    mover.0.child.kill().await.unwrap();
    let mut mover = Mover::start(gate, "--to a");
    mover.until_step("verifying").await;
    mover.0.signal("INT");
    cause(mover.end().await, "Failed");
    // An edit through the API would store the seal in an encoding that the mover does not read.
    let seal = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/shardgate-seal";
    let editor = pair.a.root.header("content-type", "application/merge-patch+json");
    editor.send("PATCH", seal, json!({"metadata": {"labels": {"seen": "yes"}}})).await.failure(422);

    assert!(report(run(gate, "retire a").await)["deleted"].as_u64() > Some(2));
    assert!(pair.a.etcd.keys("/registry/configmaps/default/").await.is_empty());
    assert_contains(&gate.run("status --check").await.ok(), "its copy is deleted");
    assert_contains(&cause(run(gate, "unseal a --force").await, "Refused"), "its copy is deleted");
    assert_contains(&cause(run(gate, "retire b").await, "Refused"), "has no permanent seal");

    report(Mover::run(gate, "--to a --max-pause 30s").await);
    alice.send("POST", CONFIGMAPS, named("given-up")).await.ok();
    report(run(gate, "unseal b --force").await);
    alice.get(&format!("{CONFIGMAPS}/given-up")).await.failure(404);
    alice.get(&format!("{CONFIGMAPS}/after-the-abort")).await.ok();
    pair.a.root.send("POST", CONFIGMAPS, named("split")).await.failure(500);
    let repeat = Mover::run(gate, "--to b").await;
    assert_eq!(repeat.code, Some(3));
    assert_contains(&repeat.stdout, "/registry/configmaps/default/given-up");
}
