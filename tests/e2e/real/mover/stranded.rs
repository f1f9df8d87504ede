//! Moves that would strand a client, mislead a migration of storage, or exhaust an etcd.

use std::time::Duration;

use serde_json::json;
use tokio::time::sleep;

use super::{CONFIGMAPS, Mover, Pair, cause, config_for, report, write_kubeconfig};
use crate::support::{
    assert_contains,
    etcd::Etcd,
    gate::Gate,
    http::Client,
    kube::{ApiServer, named},
    until,
};

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";

/// Renews a node's Lease for ever.
async fn renew(client: &Client, node: &str, interval: Duration) {
    client.send("POST", LEASES, named(node)).await;
    loop {
        let spec = json!({"holderIdentity": node, "leaseDurationSeconds": 40, "renewTime": format!("{:.6}", jiff::Timestamp::now())});
        client.merge_patch(&format!("{LEASES}/{node}"), json!({"spec": spec})).await;
        sleep(interval).await;
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_lease_or_a_pod_that_goes_past_the_gate_refuses_the_move() {
    let pair = Pair::start().await;
    let root = &pair.a.root;
    let subsets = json!([{"addresses": [{"ip": "192.0.2.1"}], "ports": [{"name": "https", "port": 6443}]}]);
    let endpoints = json!({"metadata": {"name": "kubernetes"}, "subsets": subsets});
    root.send("POST", "/api/v1/namespaces/default/endpoints", endpoints).await.ok();
    root.send("POST", "/api/v1/namespaces/default/serviceaccounts", named("default")).await.ok();
    let moves = async {
        until("both Leases", async || {
            root.get(LEASES).await.ok().to_string().matches("\"renewTime\"").count() == 2
        })
        .await;
        let refusal = cause(Mover::run(&pair.gate, "--to b --dry-run").await, "Refused");
        assert_contains(&refusal, "directly: kube-node-lease/direct. After");
        assert!(!refusal.contains("Pods"), "{refusal}");

        let pod =
            json!({"metadata": {"name": "operator"}, "spec": {"containers": [{"name": "c", "image": "i"}]}});
        root.send("POST", "/api/v1/namespaces/default/pods", pod).await.ok();
        let refusal = cause(Mover::run(&pair.gate, "--to b").await, "Refused");
        for part in ["to 192.0.2.1:6443, so Pods such as default/operator", "--allow-direct-clients"] {
            assert_contains(&refusal, part);
        }
        report(Mover::run(&pair.gate, "--to b --dry-run --allow-direct-clients").await);
    };
    tokio::select! {
        () = moves => {}
        () = renew(root, "direct", Duration::from_secs(3)) => {}
        () = renew(&pair.alice, "through-the-gate", Duration::from_millis(300)) => {}
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_shard_that_is_in_other_use_refuses_the_move() {
    let start = async || ApiServer::start_with(Etcd::start().await, "").await;
    let (a, b, c) = tokio::join!(start(), start(), start());
    let mut aliased = config_for(&[&a, &b]);
    aliased["clusters"] = json!([{"name": "team", "shard": "a"}, {"name": "alias", "shard": "a"}]);
    let mut gates = Vec::new();
    for (config, origin) in [(aliased, &a), (config_for(&[&a, &b]), &a), (config_for(&[&c, &b]), &c)] {
        let gate = Gate::start(&config).await;
        write_kubeconfig(gate.dir.path(), 0, &origin.root);
        write_kubeconfig(gate.dir.path(), 1, &b.root);
        gates.push(gate);
    }
    assert_contains(
        &cause(Mover::run(&gates[0], "--to b").await, "Refused"),
        "also serves its data as cluster \"alias\"",
    );

    // The second move begins while the destination is still empty, and gets the lock after the first.
    let mut first = Mover::start(&gates[1], "--to b --max-pause 30s");
    first.until_step("raising").await;
    let mut second = Mover::start(&gates[2], "--to b");
    second.until_step("checking").await;
    second.0.signal("STOP");
    report(first.end().await);
    second.0.signal("CONT");
    assert_eq!(second.end().await.code, Some(1));
    assert_contains(
        &cause(Mover::run(&gates[2], "--to b").await, "Refused"),
        "holds objects beyond a new server's own",
    );
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn an_unfinished_storage_migration_or_a_full_etcd_refuses_a_move_and_a_rewrite() {
    let flags =
        "--feature-gates=StorageVersionMigrator=true --runtime-config=storagemigration.k8s.io/v1alpha1=true";
    let start = async |etcd_flags| ApiServer::start_with(Etcd::start_with(etcd_flags).await, flags).await;
    let (a, b) = tokio::join!(start("--quota-backend-bytes=20000000"), start(""));
    a.grant_to_users().await;
    let pair = Pair::of(a, b).await;
    let migrations = "/apis/storagemigration.k8s.io/v1alpha1/storageversionmigrations";
    let migration = json!({"metadata": {"name": "rotate"}, "spec": {"resource": {"version": "v1", "resource": "secrets"}}});
    let rewrite = async || pair.gate.run("raise a --rewrite --config gate.json -o json").await;

    // It begins after the checks.
    let slow = pair.slow_create(pair.gate.client.token("root-token"), migrations.into(), migration).await;
    let mover = Mover::start(&pair.gate, "--to b --max-pause 30s");
    pair.until_it_is("Draining on a").await;
    slow.complete().await;
    let named_in = |error: String| assert_contains(&error, "StorageVersionMigration \"rotate\"");
    named_in(cause(mover.end().await, "Failed"));
    named_in(cause(Mover::run(&pair.gate, "--to b --dry-run").await, "Refused"));
    named_in(cause(rewrite().await, "Refused"));

    let condition = json!({"type": "Succeeded", "status": "True", "reason": "Done", "lastUpdateTime": "2026-01-01T00:00:00Z"});
    pair.a
        .root
        .merge_patch(&format!("{migrations}/rotate/status"), json!({"status": {"conditions": [condition]}}))
        .await;
    report(rewrite().await);
    pair.a.etcd.load_configmaps("default", 120, 100_000).await;
    assert_contains(&cause(rewrite().await, "Refused"), "--quota-backend-bytes");
    pair.a.root.send("POST", CONFIGMAPS, named("still-writable")).await.ok();
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_dry_run_over_small_objects_and_then_large_ones_spares_the_origins_memory() {
    let pair = Pair::start().await;
    let etcd = &pair.a.etcd;
    // The API servers would cache objects, so these keys belong to no resource.
    etcd.load("/registry/unserved/a", 3000, 100).await;
    etcd.load("/registry/unserved/b", 300, 700_000).await;
    let heap_mib = || {
        let status = std::fs::read_to_string(format!("/proc/{}/status", etcd.daemon.pid())).unwrap();
        status.split("RssAnon:").nth(1).unwrap().split_whitespace().next().unwrap().parse::<u64>().unwrap()
            / 1024
    };
    let pid = etcd.daemon.pid();
    etcd.compact().await;
    etcd.daemon.restart();
    until("etcd's restart", async || {
        etcd.client.try_send("GET", "/health", "").await.is_some() && etcd.daemon.pid() != pid
    })
    .await;
    until("the origin", async || {
        pair.a.root.get("/api/v1/namespaces").await.code == 200
            && pair.gate.run("status --check").await.code == Some(0)
    })
    .await;
    let before = heap_mib();
    let mut peak = before;
    let mut mover = Mover::start(&pair.gate, "--to b --dry-run");
    until("the dry run", async || {
        peak = peak.max(heap_mib());
        mover.0.child.try_wait().unwrap().is_some()
    })
    .await;
    assert!(report(mover.end().await)["objects"].as_u64() > Some(3300));
    println!("from {before} to {peak} MiB");
    assert!(peak < before + 256, "from {before} to {peak} MiB");
}
