//! What a move refuses, and that it has then changed nothing.

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{CONFIGMAPS, Mover, Pair, config_for, report, write_kubeconfig};
use crate::support::{
    assert_contains,
    etcd::Etcd,
    gate::Gate,
    kube::{ApiServer, named},
    pki::SERVERS,
    process::free_port,
    until,
};

/// Runs a move with one value of the config replaced, and returns its error.
async fn refusal(pair: &Pair, pointer: &str, value: Value) -> String {
    let mut config = pair.config.clone();
    *config.pointer_mut(pointer).unwrap() = value;
    std::fs::write(pair.gate.path("changed.json"), config.to_string()).unwrap();
    pair.gate.run("move team --to b --config changed.json").await.error()
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_wrong_config_or_a_used_destination_is_refused_and_nothing_changes() {
    let pair = Pair::start().await;
    let (gate, shards) = (&pair.gate, &pair.config["shards"]);
    let (closed_port, unused) = (format!("http://127.0.0.1:{}", free_port()), Etcd::start().await);
    write_kubeconfig(gate.dir.path(), 8, &pair.alice.at(&pair.b.url));
    write_kubeconfig(gate.dir.path(), 9, &gate.client.token("root-token"));
    let mut swapped = shards.clone();
    for key in ["etcd", "lookupKubeconfig"] {
        (swapped[0][key], swapped[1][key]) = (shards[1][key].clone(), shards[0][key].clone());
    }
    let elsewhere = json!({"endpoints": shards[1]["etcd"]["endpoints"], "prefix": "/other"});
    for (pointer, value, cause) in [
        ("/shards/1/etcd/endpoints", json!([closed_port]), "the etcd of shard \"b\" cannot be reached"),
        ("/shards/0/etcd/endpoints", json!([closed_port]), "the etcd of shard \"a\" cannot be reached"),
        ("/shards/1/etcd", unused.config(), "the etcd of shard \"b\" does not hold under /registry/"),
        ("/shards/1/etcd", elsewhere, "does not hold under /other/"),
        ("/shards/1/lookupKubeconfig", json!("lookup-9.kubeconfig"), "that server and not the gate"),
        (
            "/shards/1/lookupKubeconfig",
            json!("lookup-8.kubeconfig"),
            "a user who may get and list everything",
        ),
        ("/shards/1/etcd", shards[0]["etcd"].clone(), "are on the same data"),
        ("/shards/1/etcd", json!(null), "shards[1]: give this shard `etcd"),
        ("/shards/0/lookupKubeconfig", json!(null), "shards[0]: give this shard a `lookupKubeconfig`"),
        ("/shards/1/name", json!("c"), "there is no shard \"b\""),
        ("/shards", swapped, "but they are another's"),
    ] {
        assert_contains(&refusal(&pair, pointer, value).await, cause);
    }

    // The routes are the running gate's, whatever the mover's file says.
    let (mut stale, mut crowded) = (pair.config.clone(), pair.config.clone());
    stale["clusters"][0]["shard"] = "b".into();
    crowded["authentication"] = json!(null);
    crowded["clusters"] = json!([{"name": "team", "shard": "a"}, {"name": "other", "shard": "b"}]);
    std::fs::write(gate.path("stale.json"), stale.to_string()).unwrap();
    assert_contains(
        &gate.run("move team --to a --overwrite --config stale.json").await.ok(),
        "already on shard a",
    );
    let reload = async |config: &Value, clusters: Value| {
        std::fs::write(gate.path("gate.json"), config.to_string()).unwrap();
        gate.process.signal("HUP");
        until("the reload", async || {
            gate.admin.get("/v1/status").await.ok()["shards"][1]["clusters"] == clusters
        })
        .await;
    };
    reload(&crowded, json!(["other"])).await;
    assert_contains(
        &gate.run("move team --to b --overwrite --config stale.json").await.error(),
        "serves cluster \"other\"",
    );
    reload(&pair.config, json!([])).await;

    gate.try_close("team", json!({"owner": "ann"})).await.ok();
    assert_contains(&Mover::run(gate, "--to b").await.error(), "being migrated by owner \"ann\"");
    gate.run("migration abort team --owner ann").await.ok();
    assert_eq!(report(Mover::run(gate, "--to a").await)["outcome"], "AlreadyThere");

    // The first endpoint that answers is used.
    let mut config = pair.config.clone();
    config["shards"][1]["etcd"]["endpoints"] = json!([closed_port, pair.b.etcd.client.url]);
    std::fs::write(gate.path("gate.json"), config.to_string()).unwrap();
    let _watch = pair.alice.header("user-agent", "kopf/1").open(&format!("{CONFIGMAPS}?watch=1")).await;
    assert_eq!(report(Mover::run(gate, "--to b --dry-run").await)["clientWarnings"], json!([]));
    let planned = Mover::run(gate, "--to b --dry-run --relist").await;
    assert_contains(&planned.stderr, "(kopf/1): kopf keeps objects");
    let plan = report(planned);
    assert!(plan["outcome"] == "Planned" && plan["objects"].as_u64() > Some(100), "{plan}");

    pair.b.root.send("POST", CONFIGMAPS, named("somebodys")).await.ok();
    let error = Mover::run(gate, "--to b").await.error();
    assert_contains(&error, "/registry/configmaps/default/somebodys");
    assert_contains(&error, "--overwrite");
    assert_contains(
        &gate.run("move root:org:team --to b --config gate.json --dry-run --overwrite").await.ok(),
        "Nothing was changed",
    );

    assert_contains(
        &gate.run("raise b --above nowhere --config gate.json").await.error(),
        "a revision or a shard",
    );
    for server in [&pair.a, &pair.b] {
        assert!(server.etcd.tick().await < 1000 && server.etcd.keys("/registry/shardgate/").await.is_empty());
    }
    assert_eq!(pair.whereabouts().await, "Aborted on a");

    let Pair { a: _a, b, gate, .. } = pair;
    let _etcd = b.stop();
    assert_contains(&Mover::run(&gate, "--to b --overwrite").await.error(), "shard \"b\" is down");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn servers_that_do_not_fit_are_refused_with_every_cause() {
    let (dir, for_pods) = (TempDir::new().unwrap(), Etcd::start().await);
    SERVERS.server().write(dir.path(), "other");
    let other = dir.path().join("other").display().to_string();
    let unfit = format!(
        "--authorization-mode=AlwaysAllow --emulated-version=1.33 --service-cluster-ip-range=10.0.0.0/25 --etcd-servers-overrides=/pods#{} \
         --service-account-key-file={other}.crt --service-account-signing-key-file={other}.key",
        for_pods.client.url
    );
    let start = async |etcd_flags, flags: &str| {
        ApiServer::start_with(Etcd::start_with(etcd_flags).await, flags).await
    };
    let (a, b, c) = tokio::join!(
        ApiServer::start_encrypting('A'),
        start("--quota-backend-bytes=4000000", &unfit),
        start("", "")
    );
    a.etcd.load_configmaps("default", 30, 100_000).await;
    a.root.send("POST", "/api/v1/namespaces/default/secrets", named("locked")).await.ok();
    let gate = Gate::start(&config_for(&[&a, &b, &c])).await;
    for (index, server) in [&a, &b, &c].into_iter().enumerate() {
        write_kubeconfig(gate.dir.path(), index, &server.root);
    }

    let error = Mover::run(&gate, "--to b --overwrite").await.error();
    for cause in [
        "shard \"b\" keeps pods in another etcd",
        "shard \"b\" runs Kubernetes 1.33",
        "the service CIDR of shard \"b\" differs",
        "--quota-backend-bytes",
        "would not enforce the cluster's RBAC",
        "warning: shard \"b\" may refuse the origin's service-account tokens, because it lacks a signing key",
    ] {
        assert_contains(&error, cause);
    }
    assert!(b.etcd.keys("/registry/configmaps/default/").await.is_empty());
    // Once a service account uses the cluster, the missing key is one more cause.
    let accounts = "/api/v1/namespaces/default/serviceaccounts";
    a.root.send("POST", accounts, named("robot")).await.ok();
    let token = a.root.send("POST", &format!("{accounts}/robot/token"), json!({"spec": {}})).await.ok();
    gate.client.token(token["status"]["token"].as_str().unwrap()).get("/api").await.ok();
    assert_contains(
        &Mover::run(&gate, "--to b --overwrite").await.error(),
        "\n- shard \"b\" may refuse the origin's",
    );

    // The destination has no encryption key at all.
    let error = Mover::run(&gate, "--to c").await.error();
    for part in ["cannot read secrets", "--encryption-provider-config"] {
        assert_contains(&error, part);
    }
    gate.admin.get("/v1/migrations/team").await.failure(404);
}
