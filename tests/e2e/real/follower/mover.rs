//! `shardgate move --kubeconfig`. A real API server holds objects of the shape of kcp's, and the test plays kcp's
//! controller. `matrix::kcp` runs the command on kcp itself.

use serde_json::{Value, json};

use super::{
    Following, OBJECTS,
    gates::{both, until_held, write},
};
use crate::support::{
    assert_contains,
    etcd::Etcd,
    gate::{Gate, config},
    kube::{ApiServer, Kubectl, named},
    mock::JSON,
    process::{Background, free_port},
    until,
};

/// Returns a gate that serves the objects under `/clusters`, as the front-proxy does.
async fn front_proxy(server: &ApiServer, beta_url: &str) -> Gate {
    let down = format!("https://127.0.0.1:{}", free_port());
    for (group, kind, name, annotations, spec) in [
        ("core.kcp.io", "Shard", "alpha", json!({}), json!({"baseURL": server.url})),
        ("core.kcp.io", "Shard", "beta", json!({}), json!({"baseURL": beta_url})),
        ("core.kcp.io", "Shard", "down", json!({}), json!({"baseURL": down})),
        ("core.kcp.io", "LogicalCluster", "cluster", json!({"core.kcp.io/shard": "alpha"}), json!({})),
        ("tenancy.kcp.io", "Workspace", "team", json!({}), json!({"cluster": "moving"})),
    ] {
        server.install(group, "v1alpha1", kind, "Cluster").await;
        let metadata = json!({"name": name, "annotations": annotations});
        let object = json!({"apiVersion": format!("{group}/v1alpha1"), "kind": kind, "metadata": metadata, "spec": spec});
        server
            .root
            .send("POST", &format!("/apis/{group}/v1alpha1/{}s", kind.to_lowercase()), object)
            .await
            .ok();
    }
    let mut config = config("kubernetes", &[&server.url]);
    config["clusters"] = json!([{"name": "team"}, {"name": "root"}, {"name": "moving"}]);
    Gate::start(&config).await
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_move_checks_raises_and_drains_before_it_tells_kcp() {
    let (server, beta_etcd) = tokio::join!(ApiServer::start(), Etcd::start());
    let proxy = front_proxy(&server, &server.url).await;
    let files = Kubectl::new(&proxy.client.token("root-token"), "");
    let arguments = |more: &str| format!("move {more} --kubeconfig {}", files.kubeconfig.display());
    assert_contains(
        &proxy.run(&arguments("root:team --to beta")).await.error(),
        "is not bound in workspace \"root\"",
    );

    let ([alpha, beta], _links) = both("moving", &server).await;
    for (site, more, cause) in [
        (&alpha, "root:team --to betta", "kcp has no shard \"betta\", only alpha, beta, down"),
        (&alpha, "root:taem --to beta", "no workspace \"root:taem\""),
        (&alpha, "root:team --to alpha", "is on shard \"alpha\" already"),
        (&alpha, "root:team --to down", "shard \"down\" is not ready"),
        (&alpha, "root --to beta", "cannot move"),
        (&beta, "moving --to beta --config gate.json", "this is the gate of shard \"beta\""),
    ] {
        assert_contains(&site.gate.run(&arguments(more)).await.error(), cause);
    }
    let path = alpha.gate.path("gate.json");
    let mut config: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    config["kcp"]["gates"][1]["etcd"] = beta_etcd.config();
    std::fs::write(&path, config.to_string()).unwrap();
    let for_real = arguments("root:team --to beta --config gate.json -o json");
    let (kopf, watch) =
        (|site: &Following| site.gate.client.header("user-agent", "kopf/1"), alpha.path("?watch=1"));
    let _before = alpha.mock.open(&kopf(&alpha), &watch, JSON).await;
    let planned = alpha.gate.run(&format!("{for_real} --dry-run")).await;
    assert_contains(&planned.stderr, "warning: client system:anonymous (kopf/1): kopf keeps objects");
    assert_contains(&planned.ok(), "Planned");
    let created = async || server.root.get(OBJECTS).await.ok()["items"][0]["metadata"]["name"].clone();
    assert!(created().await.is_null() && beta_etcd.tick().await < 10);

    let under_way = write(&alpha.gate.client.token("t").header("manual", "1"), alpha.path(""), "{}".into());
    let at_shard = alpha.mock.next_call().await;
    let mut mover = Background::start(&mut alpha.gate.command(&for_real), alpha.gate.path("mover.log"));
    until("the close", async || alpha.record().await["phase"] == "Draining").await;
    let held = write(&alpha.gate.client.token("t"), alpha.path(""), "{}".into());
    until_held(&alpha, 1).await;
    assert!(created().await.is_null() && beta_etcd.tick().await > server.etcd.tick().await);
    at_shard.answer(201, "{}");
    under_way.await.unwrap().ok();
    mover.line_with("following").await;
    let status = format!("{OBJECTS}/{}/status", created().await.as_str().unwrap());
    server
        .root
        .merge_patch(
            &status,
            json!({"status": {"phase": "DestinationFinalize", "originShard": "alpha", "entriesCopied": 7}}),
        )
        .await;
    mover.line_with("restart the processes of shard \"beta\"").await;

    // kcp has taken over from the deadline, and a second run follows the same object.
    assert!(alpha.record().await["abortsAt"].is_null());
    mover.child.kill().await.unwrap();
    let mut mover = Background::start(&mut alpha.gate.command(&for_real), alpha.gate.path("again.log"));
    mover.line_with("following").await;
    server.root.merge_patch(&status, json!({"status": {"phase": "Completed"}})).await;
    held.await.unwrap().ok();
    assert_eq!((mover.exit_code().await, beta.at_shard("pods")), (Some(0), 1), "{}", mover.output());
    assert_contains(&mover.output(), "\"objects\": 7");
    assert_contains(&mover.output(), "\"watchersReturnAt\": \"beta\"");
    // The front-proxy sends the watcher to the destination's gate, which has never seen it.
    let _after = beta.mock.open(&kopf(&beta), &watch, JSON).await;
    assert_contains(
        &alpha.gate.run("migration report moving").await.ok(),
        "not back here; see the gate of shard beta",
    );
    let arrived = beta.gate.run("migration report moving").await.ok();
    for part in ["alpha to beta, Completed", "by the follower", "1 of 1 back"] {
        assert_contains(&arrived, part);
    }
    // With that gate's admin API in its config, the origin's gate asks there. It reads the token at each call.
    let token = alpha.gate.path("beta.token");
    std::fs::write(&token, "a-wrong-token").unwrap();
    config["kcp"]["gates"][1]["admin"] = json!({"url": beta.gate.admin.url, "tokenFile": "beta.token"});
    std::fs::write(&path, config.to_string()).unwrap();
    alpha.gate.process.signal("HUP");
    let report = async || alpha.gate.run("migration report moving").await;
    until("the reload", async || report().await.stderr.contains("answers 401 Unauthorized")).await;
    assert_contains(&report().await.ok(), "see the gate of shard beta");
    std::fs::copy(beta.gate.path("state/admin.token"), &token).unwrap();
    // A later migration there is not taken for this move.
    beta.gate.reopen("moving").await;
    let whole = report().await;
    assert_eq!(whole.stderr, "");
    assert_contains(&whole.ok(), "1 of 1 back");
    std::fs::remove_file(&token).unwrap();
    assert_contains(
        &alpha.gate.run("check --config gate.json").await.error(),
        "kcp.gates[1].admin: cannot read",
    );
    std::fs::write(&token, "any").unwrap();

    let moved = json!({"metadata": {"annotations": {"core.kcp.io/shard": "beta"}}});
    server.root.merge_patch("/apis/core.kcp.io/v1alpha1/logicalclusters/cluster", moved).await;
    assert_contains(&alpha.gate.run(&for_real).await.ok(), "AlreadyThere");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_move_needs_the_same_encryption_or_the_operators_word_and_reads_the_workspace_back() {
    let (origin, other) = tokio::join!(ApiServer::start_encrypting('A'), ApiServer::start_encrypting('B'));
    let proxy = front_proxy(&origin, &other.url).await;
    origin.install("migration.kcp.io", "v1alpha1", "LogicalClusterMigration", "Cluster").await;
    let files = Kubectl::new(&proxy.client.token("root-token"), "");
    let arguments = |more: &str| {
        format!("move root:team --to beta {more} -o json --kubeconfig {}", files.kubeconfig.display())
    };
    let refused = proxy.run(&arguments("")).await;
    assert_contains(&refused.stdout, "Refused");
    assert_contains(&refused.error(), "has another --encryption-provider-config");
    assert_eq!(origin.root.get(OBJECTS).await.ok()["items"], json!([]));

    // The operator's word is wrong: the workspace ends up with a Secret under the other key.
    let mut mover = Background::start(
        &mut proxy.command(&arguments("--destination-can-decrypt")),
        proxy.path("mover.log"),
    );
    mover.line_with("following").await;
    other.root.send("POST", "/api/v1/namespaces/default/secrets", named("locked")).await.ok();
    origin.etcd.copy_from(&other.etcd, "/registry/secrets/").await;
    let name = origin.root.get(OBJECTS).await.ok()["items"][0]["metadata"]["name"].take();
    let status = format!("{OBJECTS}/{}/status", name.as_str().unwrap());
    origin.root.merge_patch(&status, json!({"status": {"phase": "Completed", "originShard": "alpha"}})).await;
    assert_eq!(mover.exit_code().await, Some(1), "{}", mover.output());
    for part in ["\"outcome\": \"Failed\"", "has moved, but its secrets cannot be read"] {
        assert_contains(&mover.output(), part);
    }
}
