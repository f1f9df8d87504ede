//! Moves from the real kine.

use serde_json::json;

use super::{
    super::{CONFIGMAPS, Mover, Pair, cause, config_for, report, write_kubeconfig},
    new_server,
};
use crate::support::{
    assert_contains,
    etcd::Etcd,
    gate::Gate,
    kube::{ApiServer, named},
    process::free_port,
    until,
};

async fn server_on(kine: Etcd) -> ApiServer {
    let server = ApiServer::start_with(kine, "").await;
    server.grant_to_users().await;
    server
}

async fn is_sealed(server: &ApiServer) -> bool {
    server.root.send("POST", &format!("{CONFIGMAPS}?dryRun=All"), named("direct")).await.code == 500
}

#[tokio::test]
#[ignore = "needs kine, kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_cluster_moves_from_kine_over_its_socket_and_only_unseal_leads_back() {
    let kine = Etcd::start_kine("unix://DIR/kine.sock", "sqlite://DIR/state.db").await;
    let (a, b) = tokio::join!(server_on(kine), new_server(""));
    let event = json!({"metadata": {"name": "noted"}, "involvedObject": {"namespace": "default"}});
    a.root.send("POST", "/api/v1/namespaces/default/events", event).await.ok();
    a.root.send("POST", CONFIGMAPS, named("kept")).await.ok();
    let pair = Pair::of(a, b).await;
    assert_contains(
        &pair.gate.run("move team --to b --dry-run --config gate.json").await.ok(),
        "No move leads back to kine",
    );
    // Without writers, since `unseal` allows for two minutes of their writes, and kine takes those one by one.
    assert_eq!(report(Mover::run(&pair.gate, "--to b").await)["gapBack"], json!(null));
    assert!(is_sealed(&pair.a).await);
    assert!(pair.b.etcd.keys("/registry/health").await.is_empty());
    assert!(pair.b.etcd.seconds_left("/registry/events/default/noted").await > 3000);
    assert_contains(&cause(Mover::run(&pair.gate, "--to a").await, "Refused"), "shard \"a\" is on kine");

    let listed = pair.alice.get(CONFIGMAPS).await.ok();
    pair.gate.run("unseal a --force --config gate.json").await.ok();
    assert!(!is_sealed(&pair.a).await && is_sealed(&pair.b).await);
    let version = super::super::number;
    assert!(version(&pair.alice.get(CONFIGMAPS).await.ok()["items"][0]) > version(&listed));
}

#[tokio::test]
#[ignore = "needs kine, kube-apiserver, etcd and kubectl; run scripts/test"]
async fn on_kine_the_seal_outlasts_a_slow_finish_and_no_dead_mover() {
    let kine = Etcd::start_kine(&format!("http://127.0.0.1:{}", free_port()), "sqlite://DIR/state.db").await;
    let (a, b) = tokio::join!(server_on(kine), new_server(""));
    let pair = Pair::of(a, b).await;
    let seal = async || {
        let seal = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/shardgate-seal";
        pair.a.root.get(seal).await.json()["metadata"]["resourceVersion"].take()
    };
    for signal in ["INT", "KILL"] {
        let (mover, _trap) = pair.mover_at_its_finish("--to b --max-pause 8s", false).await;
        let first = seal().await;
        until("the seal's renewal", async || seal().await != first).await;
        assert!(is_sealed(&pair.a).await);
        mover.0.signal(signal);
        mover.end().await;
        // A mover that was interrupted has lifted it.
        assert_eq!(is_sealed(&pair.a).await, signal == "KILL");
        until("the seal to go", async || !is_sealed(&pair.a).await).await;
        pair.until_it_is("Aborted on a").await;
    }
    pair.move_unnoticed(async |_| {}).await;
    let retired = report(pair.gate.run("retire a --config gate.json -o json").await);
    assert!(retired["deleted"].as_u64() > Some(0) && is_sealed(&pair.a).await, "{retired}");
    assert_eq!(pair.a.root.get(CONFIGMAPS).await.ok()["items"], json!([]));
}

/// `KINE_DATABASE` names an empty database, such as `postgres://user@127.0.0.1:5432/kine?sslmode=disable`.
#[tokio::test]
#[ignore = "needs PostgreSQL; see docs/development.md"]
async fn table_of_a_move_from_two_kines_on_one_database() {
    let database = std::env::var("KINE_DATABASE").expect("KINE_DATABASE");
    let start = async || Etcd::start_kine(&format!("http://127.0.0.1:{}", free_port()), &database).await;
    let a = server_on(start().await).await;
    let sibling = ApiServer::start_with(start().await, "").await;
    let b = new_server("").await;
    let mut config = config_for(&[&a, &b]);
    config["shards"][0]["urls"] = json!([a.url, sibling.url]);
    config["shards"][0].as_object_mut().unwrap().remove("url");
    config["shards"][0]["etcd"]["endpoints"] = json!([a.etcd.client.url, sibling.etcd.client.url]);
    let gate = Gate::start(&config).await;
    write_kubeconfig(gate.dir.path(), 0, &a.root);
    write_kubeconfig(gate.dir.path(), 1, &b.root);
    let pair = Pair { alice: gate.client.token("alice-token"), a, b, gate, config };

    let writers = super::Writers::default();
    let load = (16, std::time::Duration::from_millis(50));
    let moved = report(writers.around(&pair.alice, load, Mover::run(&pair.gate, "--to b")).await);
    let count = writers.assert_none_lost(&pair.b.root).await;
    assert!(is_sealed(&pair.a).await && is_sealed(&sibling).await);
    println!("{count} writes, {:?} failed, pause {} ms", writers.failures.borrow(), moved["pauseMs"]);
}
