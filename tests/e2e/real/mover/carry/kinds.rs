//! Each kind of watch goes on, and what is not copied leaves its cache.

use std::time::Duration;

use serde_json::json;

use super::{
    super::{CONFIGMAPS, Mover, Pair, Writers, config_for, number, replicas::two_replicas, report},
    Informer,
};
use crate::support::{
    assert_contains,
    etcd::Etcd,
    fleet::Fleet,
    http::{PROTOBUF, Stream},
    kube::{ApiServer, named},
    pki::USERS,
    until,
};

/// How long an API server remembers the events of a busy resource.
const SERVERS_MEMORY: Duration = Duration::from_secs(75);

/// Reads a watch up to the event that contains `name`.
async fn read_to(stream: &mut Stream, name: &str) {
    let is_protobuf = stream.headers["content-type"] != "application/json";
    loop {
        let event = match is_protobuf {
            true => String::from_utf8_lossy(&stream.frame().await.unwrap()).into_owned(),
            false => stream.event().await.unwrap().to_string(),
        };
        assert!(!event.contains("ERROR"), "{event}");
        if event.contains(name) {
            return;
        }
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn every_kind_of_watch_goes_on_behind_replicas_and_several_servers_there_and_back() {
    let (a, b) =
        tokio::join!(ApiServer::start(), async { ApiServer::start_with(Etcd::start().await, "").await });
    let siblings = tokio::join!(a.sibling(), b.sibling());
    let mut config = config_for(&[&a, &b]);
    for (index, urls) in [[&a.url, &siblings.0.url], [&b.url, &siblings.1.url]].iter().enumerate() {
        config["shards"][index].as_object_mut().unwrap().remove("url");
        config["shards"][index]["urls"] = json!(urls);
    }
    a.install_widgets().await;
    a.create_widget("default", "w").await;
    a.root
        .send("POST", CONFIGMAPS, json!({"metadata": {"name": "old", "labels": {"rare": "yes"}}}))
        .await
        .ok();
    // Only the origin has this server's Lease.
    let leases = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases";
    a.root.send("POST", leases, named(&format!("apiserver-{}", "a".repeat(26)))).await.ok();
    let [first, second] = two_replicas(&Fleet::new(config).await, [&a, &b]).await;
    let root = second.client.token("root-token");
    let alice = second.client.token("alice-token");
    let certified = first.client.certificate(USERS.client("carol", &["devs"])).http1();

    let bookmarks = "&allowWatchBookmarks=true";
    let streaming = format!("{bookmarks}&sendInitialEvents=true&resourceVersionMatch=NotOlderThan");
    let all = format!("{CONFIGMAPS}?");
    let rare = format!("{CONFIGMAPS}?labelSelector=rare");
    let mut informers = vec![
        Informer::start(&certified, &format!("/clusters/root:org:team{all}"), "&timeoutSeconds=600").await,
        Informer::start(&alice, &rare, "").await,
        Informer::start(&alice, &format!("{all}fieldSelector=metadata.name%3Dold"), bookmarks).await,
        Informer::start(&alice, "/apis/example.com/v1/widgets?", bookmarks).await,
        Informer::start(&root, "/api/v1/pods?", bookmarks).await,
        Informer::start_without_list(&alice, &rare, &streaming).await,
        Informer::start_without_list(&alice, &rare, "").await,
        Informer::start_without_list(&alice, &format!("{all}labelSelector=none"), "&resourceVersion=0").await,
        Informer::start(&root, &format!("{leases}?"), bookmarks).await,
        Informer::start(
            &root,
            "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations?",
            bookmarks,
        )
        .await,
        Informer::start(&root, "/api/v1/namespaces/kube-system/configmaps?", bookmarks).await,
    ];
    let from_now = format!("{rare}&watch=1&resourceVersion={}", number(&alice.get(&rare).await.ok()));
    let mut others = Vec::new();
    for accept in [PROTOBUF, "application/json;as=Table;v=v1;g=meta.k8s.io"] {
        others.push(alice.header("accept", accept).open(&from_now).await);
    }
    let watches = informers.len() + others.len();
    let mut websocket = Some(alice.open_websocket(&from_now).await);
    assert_contains(
        &first.run("clients team --config gate.json").await.ok(),
        "1 of its watches will be expired",
    );

    let writers = Writers::default();
    for to in ["b", "a"] {
        let arguments = format!("--to {to} --max-pause 30s");
        let moved = report(
            writers.around(&alice, (2, Duration::from_millis(50)), Mover::run(&first, &arguments)).await,
        );
        assert_eq!((&moved["carriesWatches"], &moved["warnings"]), (&json!(true), &json!([])), "{moved}");
        assert!(moved["rewritten"].as_u64() > Some(200), "{moved}");
        let name = format!("now-on-{to}");
        alice
            .send("POST", CONFIGMAPS, json!({"metadata": {"name": name, "labels": {"rare": "yes"}}}))
            .await
            .ok();
        for informer in &mut informers {
            informer.catch_up(&root).await;
        }
        for stream in &mut others {
            read_to(stream, &name).await;
        }
        until("the report to count every watch", async || {
            first.admin.get("/v1/clusters/team/report").await.ok()["requests"]["carried"] == watches
        })
        .await;
        if let Some(mut websocket) = websocket.take() {
            assert_eq!(websocket.try_next().await, None);
        }
    }
    writers.assert_none_failed();
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_watch_without_bookmarks_goes_on_after_it_was_idle_for_longer_than_its_server_remembers() {
    let pair = Pair::start().await;
    let rare = format!("{CONFIGMAPS}?labelSelector=rare");
    let mut idle = Informer::start(&pair.alice, &rare, "").await;
    let writers = Writers::default();
    let forgotten = format!("{rare}&watch=1&timeoutSeconds=1&resourceVersion={}", idle.version);
    let idle_time = async {
        tokio::time::sleep(SERVERS_MEMORY).await;
        until("the server to forget", async || {
            pair.a.root.get(&forgotten).await.body.starts_with(br#"{"type":"ERROR""#)
        })
        .await;
    };
    writers.around(&pair.alice.sharing().await, (1, Duration::from_millis(400)), idle_time).await;
    report(Mover::run(&pair.gate, "--to b --max-pause 30s").await);
    pair.alice
        .send("POST", CONFIGMAPS, json!({"metadata": {"name": "new", "labels": {"rare": "yes"}}}))
        .await
        .ok();
    idle.catch_up(&pair.alice).await;
    assert_eq!(idle.cache.len(), 1);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn clients_list_again_without_room_for_a_second_put_or_if_a_storage_migration_begins() {
    let small =
        async { ApiServer::start_with(Etcd::start_with("--quota-backend-bytes=40000000").await, "").await };
    let (a, b) = tokio::join!(ApiServer::start(), small);
    a.etcd.load_configmaps("kube-public", 250, 100_000).await;
    let pair = Pair::of(a, b).await;
    let all = format!("{CONFIGMAPS}?");
    let mut informer = Informer::start(&pair.alice, &all, "").await;
    let moved = report(Mover::run(&pair.gate, "--to b --max-pause 30s").await);
    assert_contains(&moved["warnings"].to_string(), "every client will list again");
    assert_eq!((&moved["carriesWatches"], informer.next().await), (&json!(false), None));

    let mut informer = Informer::start(&pair.alice, &all, "").await;
    let mut mover = Mover::start(&pair.gate, "--to a --max-pause 30s");
    mover.until_step("putting every key").await;
    pair.a.etcd.put("/registry/storageversionmigrations/secrets").await;
    let moved = report(mover.end().await);
    assert_contains(&moved["warnings"].to_string(), "a StorageVersionMigration has begun");
    assert_eq!((&moved["carriesWatches"], informer.next().await), (&json!(false), None));
}
