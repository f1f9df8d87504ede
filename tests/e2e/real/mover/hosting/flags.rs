//! The dry run names the flags in which the servers differ.

use serde_json::json;

use super::{
    super::{Mover, Pair, cause, report},
    new_server,
};
use crate::support::{
    assert_contains,
    etcd::Etcd,
    http::Client,
    kube::{ApiServer, named},
    until,
};

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn the_dry_run_names_each_flag_and_says_what_to_do_about_a_full_etcd() {
    let origin = async {
        let etcd = Etcd::start_with("--max-request-bytes=3000000 --quota-backend-bytes=8000000").await;
        let flags = "--enable-admission-plugins=NodeRestriction --service-node-port-range=20000-22767 \
                     --feature-gates=CoordinatedLeaderElection=true --runtime-config=coordination.k8s.io/v1beta1=true";
        ApiServer::start_with(etcd, flags).await
    };
    let (a, b) = tokio::join!(
        origin,
        new_server("--runtime-config=batch/v1=false --requestheader-allowed-names=shardgate")
    );
    a.etcd.load_configmaps("kube-public", 1, 1_700_000).await;
    let pod = json!({"spec": {"restartPolicy": "Never", "containers": [{"name": "c", "image": "i"}]}});
    let job = json!({"metadata": {"name": "j"}, "spec": {"template": pod}});
    a.root.send("POST", "/apis/batch/v1/namespaces/default/jobs", job).await.ok();
    Client::new(&a.url).token("auditee-token").get("/api").await.ok();
    let _controller = b.root.open("/apis/apps/v1/replicasets?watch=1").await;
    let pair = Pair::of(a, b).await;

    let refused = Mover::run(&pair.gate, "--to b --dry-run").await;
    for warning in [
        "other --feature-gates than the origin, which has CoordinatedLeaderElection=true",
        "--service-node-port-range \"30000-32767\", and the origin \"20000-22767\"",
        "because it differs in --requestheader-allowed-names\n",
        "see --audit-policy-file",
    ] {
        assert_contains(&refused.stderr, warning);
    }
    let error = cause(refused, "Refused");
    for problem in [
        "for 4 reasons",
        "such as a controller manager or a scheduler",
        "does not run the admission plugins NodeRestriction;",
        "does not serve jobs.batch, of which the cluster has objects",
        "the key /registry/configmaps/kube-public/c0 has 17",
        "--max-request-bytes",
    ] {
        assert_contains(&error, problem);
    }

    until("the origin's alarm", async || !pair.a.etcd.try_put("/filler", 1_000_000).await).await;
    let error = cause(Mover::run(&pair.gate, "--to b --dry-run").await, "Refused");
    assert_contains(&error, "the etcd of shard \"a\" is full");
    assert_contains(&error, "etcdctl alarm disarm");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn the_dry_run_finds_a_wrong_encryption_key_of_the_same_name_and_leaves_no_secret() {
    let (a, b) = tokio::join!(ApiServer::start_encrypting('A'), ApiServer::start_encrypting('B'));
    a.root.send("POST", "/api/v1/namespaces/default/secrets", named("locked")).await.ok();
    let pair = Pair::of(a, b).await;
    let error = cause(Mover::run(&pair.gate, "--to b --dry-run").await, "Refused");
    assert_contains(&error, "shard \"b\" cannot read secrets that are encrypted by \"aesgcm:v1:k\"");
    assert_contains(&error, "--encryption-provider-config");
    assert!(pair.b.etcd.keys("/registry/secrets/").await.is_empty());

    // An older value is in the way of the trial.
    pair.b.etcd.set("/registry/secrets/default/locked", "k8s:enc:aesgcm:v1:older:0123456789abcdef").await;
    let error = cause(Mover::run(&pair.gate, "--to b --dry-run --overwrite").await, "Refused");
    assert_contains(&error, "may not read secrets that are encrypted by \"aesgcm:v1:k\"");
    assert_eq!(pair.b.etcd.keys("/registry/secrets/").await[0]["version"], "1");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn coordinated_leader_election_and_a_definition_made_during_the_verification_stop_no_move() {
    let flags =
        "--feature-gates=CoordinatedLeaderElection=true --runtime-config=coordination.k8s.io/v1beta1=true";
    let (a, b) = tokio::join!(new_server(flags), new_server(flags));
    for server in [&a, &b] {
        let lease = "/registry/leases/kube-system/leader-election-controller";
        until("the server's own Lease", async || !server.etcd.keys(lease).await.is_empty()).await;
    }
    let pair = Pair::of(a, b).await;
    let mut mover = Mover::start(&pair.gate, "--to b --max-pause 30s");
    mover.until_step("verifying").await;
    mover.0.signal("STOP");
    pair.a.install_widgets().await;
    pair.a.create_widget("default", "late").await;
    mover.0.signal("CONT");
    assert_eq!(report(mover.end().await)["warnings"], json!([]));
    pair.b.root.get("/apis/example.com/v1/namespaces/default/widgets/late").await.ok();
}
