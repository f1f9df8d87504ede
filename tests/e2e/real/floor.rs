//! The floor, against a real API server.

use serde_json::{Value, json};

use crate::support::{
    assert_contains,
    gate::{Gate, config},
    kube::{ApiServer, Site, named, version},
    until,
};

async fn finish_at(gate: &Gate, floor: u64) -> Value {
    gate.close("team").await;
    gate.admin.send("POST", &format!("/v1/migrations/team/finish?floor={floor}"), "").await.ok()
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn the_floor_expires_what_is_at_or_below_it_for_good_and_passes_the_rest_unread() {
    let site = Site::with(json!({"fence": "0s"})).await;
    let alice = &site.alice;
    let path = &site.configmaps;
    for name in ["first", "second"] {
        let large = json!({"metadata": {"name": name}, "data": {"large": "x".repeat(100_000)}});
        alice.send("POST", path, large).await.ok();
    }
    let page = alice.get(&format!("{path}?limit=1")).await.ok();
    let old = version(&page).to_owned();
    let floor = site.a.etcd.tick().await;
    assert_eq!(finish_at(&site.gate, floor).await["floor"], floor);
    // The gate has never returned this version.
    let new = version(&site.a.root.send("POST", path, named("third")).await.ok()).to_owned();

    let gate = site.gate.crash_and_restart().await;
    gate.close("team").await;
    assert_eq!(gate.abort("team").await["floor"], floor);
    let alice = alice.at(&gate.client.url);
    alice.get(&format!("{path}?resourceVersion={floor}")).await.failure(410);
    alice
        .get(&format!("{path}?limit=1&continue={}", page["metadata"]["continue"].as_str().unwrap()))
        .await
        .failure(410);
    alice.open(&format!("{path}?watch=1&resourceVersion={old}")).await.assert_expires().await;
    let mut watch = alice.open(&format!("{path}?watch=1&resourceVersion={new}")).await;
    alice.send("POST", path, named("fourth")).await.ok();
    assert_eq!(watch.event().await.unwrap()["object"]["metadata"]["name"], "fourth");

    // While the fence's time runs, too, answers stay compressed and nothing is remembered.
    gate.try_close("team", json!({"fence": "1h"})).await.ok();
    gate.abort("team").await;
    let list = alice.header("accept-encoding", "gzip").get(&format!("{path}?resourceVersion={new}")).await;
    assert_eq!((list.code, list.headers["content-encoding"].to_str().unwrap()), (200, "gzip"));

    gate.try_close("team", json!({"fence": "1h"})).await.ok();
    assert_eq!(gate.finish("team").await["floor"], Value::Null);
    alice.get(&format!("{path}?resourceVersion={new}")).await.failure(410);
}

/// Nothing in the tests writes a PodTemplate, so its watch cache has a version from when the server started.
#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_client_that_always_lists_a_quiet_resource_at_zero_does_not_loop() {
    let site = Site::new().await;
    let root = site.gate.client.token("root-token");
    let path = format!("/api/v1/namespaces/{}/podtemplates", site.namespace);
    let mut floor = 0;
    // Otherwise this test would show nothing.
    until("the cache to be behind", async || {
        floor = site.a.etcd.tick().await;
        site.a.etcd.tick().await;
        version(&root.get(&format!("{path}?resourceVersion=0")).await.ok()).parse::<u64>().unwrap() <= floor
    })
    .await;
    finish_at(&site.gate, floor).await;

    let listed = root.get(&format!("{path}?resourceVersion=0&resourceVersionMatch=NotOlderThan")).await.ok();
    let mut watch =
        root.open(&format!("{path}?watch=1&timeoutSeconds=1&resourceVersion={}", version(&listed))).await;
    assert_eq!(watch.event().await, Err(crate::support::http::End::Clean), "from {}", version(&listed));
    let streamed = "watch=1&sendInitialEvents=true&allowWatchBookmarks=true&resourceVersionMatch=NotOlderThan&resourceVersion=0";
    let bookmark = root.open(&format!("{path}?{streamed}")).await.event().await.unwrap();
    assert!(version(&bookmark["object"]).parse::<u64>().unwrap() > floor, "{bookmark}");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_deadline_aborts_by_itself_also_across_a_restart_and_releases_held_writes() {
    let site = Site::new().await;
    let start = async |deadline| {
        site.gate
            .run(&format!("migration start team --to b --deadline {deadline} --hold 1h -o json"))
            .await
            .ok()
    };
    assert_contains(&start("1h").await, "abortsAt");
    let shorten = async {
        until("the write to be held", async || site.gate.metric("shardgate_held_requests").await == 1.0)
            .await;
        // A repeated start changes the deadline, which counts from the first start.
        start("1ms").await;
    };
    tokio::join!(site.alice.send("POST", &site.configmaps, named("held")), shorten).0.ok();
    site.a.root.get(&format!("{}/held", site.configmaps)).await.ok();
    assert_contains(&site.gate.run("migration finish team").await.error(), "already Aborted");
    assert_eq!(site.gate.logged("migration changed").last().unwrap()["from"], "its deadline");

    let mut gate = site.gate;
    gate.try_close("team", json!({"deadline": "1h"})).await.ok();
    gate.try_close("other", json!({"deadline": "3h"})).await.ok();
    gate.kill().await;
    let (gate, _clock) = Gate::serve_with_clock(gate.dir, "+2h").await;
    until("the abort", async || gate.admin.get("/v1/migrations/team").await.ok()["phase"] == "Aborted").await;
    assert_eq!(gate.finish("other").await["abortsAt"], Value::Null);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn start_and_finish_by_hand_warn_of_a_destination_that_is_down_or_behind() {
    let (a, b) = tokio::join!(ApiServer::start(), ApiServer::start());
    for server in [&a, &b] {
        let list = json!({"apiGroups": [""], "resources": ["namespaces"], "verbs": ["list"]});
        server.grant("public-namespaces", list, &["system:unauthenticated"]).await;
        let anonymous = crate::support::http::Client::new(&server.url);
        until("RBAC to take effect", async || anonymous.get("/api/v1/namespaces").await.code == 200).await;
    }
    a.etcd.advance_to(b.etcd.tick().await + 100).await;
    let gate = Gate::start(&config("kubernetes", &[&a.url, &b.url, "https://127.0.0.1:1"])).await;
    let warnings = |migration: Value| migration["warnings"].to_string();
    assert_contains(&warnings(gate.close_for("team", "b").await), "behind the origin's");
    assert_contains(&warnings(gate.finish("team").await), "behind the origin's");
    assert!(!warnings(gate.close_for("team", "a").await).contains("behind"));
    gate.admin.send("POST", "/v1/migrations/team/finish?floor=7", "").await.ok();
    assert_contains(&warnings(gate.close_for("team", "c").await), r#"shard \"c\", cannot be reached"#);
    let finished = gate.run("migration finish team").await;
    assert_contains(&finished.stderr, "shard \"c\", cannot be reached");
    assert_contains(&finished.stderr, "this finish has no floor");
    assert_contains(&finished.ok(), "Completed");
}
