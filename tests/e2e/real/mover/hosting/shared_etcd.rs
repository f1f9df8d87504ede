//! The mover keeps to its tenant's prefix, and to the etcd that holds the objects.

use serde_json::json;

use super::{
    super::{Mover, Pair, cause, number, report},
    new_server,
};
use crate::support::{assert_contains, etcd::Etcd, kube::ApiServer};

/// An etcd on which the user of the API server and of the mover has rights to `/t1/` alone, beside a tenant `/t10/`.
async fn tenant_of_a_shared_etcd() -> ApiServer {
    let etcd = Etcd::start_on_mutual_tls().await;
    for command in [
        "user add root --no-password",
        "user grant-role root root",
        "user add etcd-client --no-password",
        "role add t1",
        "role grant-permission t1 readwrite /t1/ --prefix",
        "user grant-role etcd-client t1",
        "put /t10/secrets/default/theirs value",
        "auth enable",
    ] {
        etcd.ctl(command).await;
    }
    ApiServer::start_with(etcd, "--etcd-prefix=/t1 --etcd-compaction-interval=0").await
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_tenant_moves_with_its_own_role_and_the_dry_run_names_a_missing_right() {
    let (a, b) = tokio::join!(tenant_of_a_shared_etcd(), tenant_of_a_shared_etcd());
    a.grant_to_users().await;
    let mut pair = Pair::of(a, b).await;
    let refusal = async |pair: &Pair| cause(Mover::run(&pair.gate, "--to b --dry-run").await, "Refused");
    pair.set_etcd(0, "prefix", "/t1".into());
    pair.set_etcd(1, "prefix", "/t10".into());
    assert_contains(&refusal(&pair).await, "the right to read is missing: the etcd of shard \"b\"");
    pair.b.etcd.ctl("role grant-permission t1 read /t10/ --prefix").await;
    let error = refusal(&pair).await;
    assert_contains(&error, "the right to write is missing");
    assert_contains(&error, "readwrite on the prefix /t10/");
    pair.b.etcd.ctl("role revoke-permission t1 /t10/ --prefix").await;
    pair.set_etcd(1, "prefix", "/t1".into());

    // The neighbour takes revisions too, also the origin's latest.
    let neighbour = async |mover: &mut Mover| {
        for step in ["copying", "verifying"] {
            mover.until_step(step).await;
            pair.a.etcd.ctl("put /t10/secrets/default/theirs changed").await;
        }
    };
    let moved = pair.move_unnoticed(neighbour).await;
    assert!(moved["outcome"] == "Moved" && moved["gapBack"].as_u64() > Some(2000), "{moved}");
    assert_eq!(pair.b.etcd.ctl("get /t10/ --prefix").await, "/t10/secrets/default/theirs\nvalue\n");
    for server in [&pair.a, &pair.b] {
        assert_eq!(server.etcd.ctl("get /t1/shardgate/ --prefix").await, "");
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn events_in_an_etcd_of_their_own_stay_behind_and_can_be_watched_through_a_grpc_proxy_move() {
    const EVENTS: &str = "/api/v1/namespaces/default/events";
    let (ours, theirs) = tokio::join!(Etcd::start(), Etcd::start());
    let flags = [&ours, &theirs].map(|etcd| format!("--etcd-servers-overrides=/events#{}", etcd.client.url));
    let (a, b) = tokio::join!(new_server(&flags[0]), new_server(&flags[1]));
    a.grant_to_users().await;
    let proxies = tokio::join!(a.etcd.behind_proxy(), b.etcd.behind_proxy());
    let mut pair = Pair::of(a, b).await;
    pair.set_etcd(0, "endpoints", json!([proxies.0.client.url]));
    pair.set_etcd(1, "endpoints", json!([proxies.1.client.url]));
    let event = |name| json!({"metadata": {"name": name}, "involvedObject": {"namespace": "default"}});
    let alice = &pair.alice;
    let old = number(&alice.send("POST", EVENTS, event("old")).await.ok());
    // The destination would take the origin's version for one of its own.
    theirs.advance_to(old + 10).await;

    let plan = pair.gate.run("move team --to b --dry-run --config gate.json").await.ok();
    assert_contains(&plan, "which stay behind:\n  events\n  events.events.k8s.io");
    assert_contains(&plan, "A move back would raise shard a by about");
    let moved = pair.move_unnoticed(async |_| {}).await;
    assert_eq!(moved["exemptResources"], json!(["events", "events.events.k8s.io"]));

    alice.open(&format!("{EVENTS}?watch=1&resourceVersion={old}")).await.assert_expires().await;
    let list = alice.get(EVENTS).await.ok();
    assert!(list["items"] == json!([]) && Some(number(&list)) < moved["floor"].as_u64(), "{list}");
    let mut watch = alice.open(&format!("{EVENTS}?watch=1&resourceVersion={}", number(&list))).await;
    alice.send("POST", EVENTS, event("new")).await.ok();
    assert_eq!(watch.event().await.unwrap()["object"]["metadata"]["name"], "new");
    assert_eq!(report(Mover::run(&pair.gate, "--to b").await)["outcome"], "AlreadyThere");
}
