//! What may resume on a fenced cluster.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use prost::Message;
use serde_json::json;

use crate::support::{
    assert_contains,
    http::{Client, PROTOBUF, Pair},
    kube::{Site, named, names, version},
    pki::USERS,
    process::Background,
    until,
};

const TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";

/// Whether a watch from the version `from` is let through. If it is, it must deliver a change: to the ConfigMap
/// that `target` selects by name, or else to one named `probe`. If not, it must end as a server's expired watch does.
async fn may_watch(site: &Site, client: &Client, target: &str, from: &str) -> bool {
    let separator = if target.contains('?') { '&' } else { '?' };
    let mut watch = client.open(&format!("{target}{separator}watch=1&resourceVersion={from}")).await;
    // Only the shard sets this header, so without it the gate has answered by itself.
    if !watch.headers.contains_key("x-kubernetes-pf-flowschema-uid") {
        watch.assert_expires().await;
        return false;
    }
    let name = target.split_once("metadata.name=").map_or("probe", |(_, name)| name);
    let changed = change(site, name).await;
    loop {
        let event = watch.event().await.unwrap();
        assert_ne!(event["type"], "ERROR", "{event}");
        if version(&event["object"]) == changed {
            break;
        }
    }
    // A watch that was still open at the gate would hand over the versions of the test's later writes.
    drop(watch);
    until_no_watch_is_open(site).await;
    true
}

/// Creates or changes a ConfigMap with the label `a`, directly at the server. Returns its new version.
async fn change(site: &Site, name: &str) -> String {
    let (metadata, data) =
        (json!({"name": name, "labels": {"a": "b"}}), json!({"probe": fastrand::u64(..).to_string()}));
    let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data});
    let client = site.a.root.header("content-type", "application/apply-patch+yaml");
    let target = format!("{}/{name}?fieldManager=test", site.configmaps);
    let applied = client.send("PATCH", &target, object).await.ok();
    version(&applied).to_owned()
}

async fn until_no_watch_is_open(site: &Site) {
    until("the watches to end", async || site.gate.metric("shardgate_open_watches").await == 0.0).await;
}

async fn fenced() -> Site {
    let site = Site::new().await;
    site.gate.reopen("team").await;
    site
}

/// Creates a ConfigMap directly at the server, and returns its version. The next list then has a new version too.
async fn create(site: &Site, name: &str) -> String {
    version(&site.a.root.send("POST", &site.configmaps, named(name)).await.ok()).into()
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_version_from_before_is_expired_and_a_fresh_lists_is_not() {
    let site = Site::new().await;
    let (alice, path) = (&site.alice, &site.configmaps);
    let before = alice.get(path).await.ok();
    assert!(may_watch(&site, alice, path, version(&before)).await);
    site.gate.reopen("team").await;
    create(&site, "x").await;

    assert!(!may_watch(&site, alice, path, version(&before)).await);
    let reply = alice.get(&format!("{path}?resourceVersion={}", version(&before))).await;
    assert_contains(&reply.failure(410), "list again");
    assert_eq!(reply.headers.get("retry-after"), None);
    let mut socket =
        alice.open_websocket(&format!("{path}?watch=1&resourceVersion={}", version(&before))).await;
    assert!(socket.next().await.1.ends_with(b"\"code\":410}}\n"));
    assert_eq!(site.gate.metric(r#"decision="fenced""#).await, 3.0);
    assert!(may_watch(&site, alice, path, "0").await && may_watch(&site, alice, path, "").await);
    assert!(may_watch(&site, alice, &format!("/clusters/other{path}"), version(&before)).await);

    // So that the list's version is not one that the watches above have handed over.
    create(&site, "y").await;
    let fresh = alice.get(path).await.ok();
    let fresh = version(&fresh);
    alice.get(&format!("{path}?resourceVersion={fresh}")).await.ok();
    assert!(
        may_watch(&site, &alice.http1(), "/clusters/root:org:team/api/v1/configmaps?labelSelector=a", fresh)
            .await
    );
    assert!(!may_watch(&site, alice, "/api/v1/events", fresh).await, "another resource");
    assert!(!may_watch(&site, &site.gate.client.token("bob-token"), path, fresh).await, "another caller");
    assert!(
        !may_watch(&site, &alice.header("impersonate-user", "bob"), path, fresh).await,
        "another effective user"
    );
    site.gate.reopen("team").await;
    assert!(!may_watch(&site, alice, path, fresh).await, "each reopening empties the memory");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_lists_version_is_read_in_every_encoding() {
    let site = fenced().await;
    let big = json!({"metadata": {"name": "worth-compressing"}, "data": {"k": "v".repeat(300_000)}});
    site.a.root.send("POST", &site.configmaps, big).await.ok();
    let metadata_only = format!("{PROTOBUF};as=PartialObjectMetadataList;v=v1;g=meta.k8s.io");
    for (number, accept) in
        ["application/json", TABLE, "application/yaml", PROTOBUF, &metadata_only].into_iter().enumerate()
    {
        let caller = site.gate.client.certificate(USERS.client(&format!("user-{number}"), &["devs"]));
        let mut reply =
            caller.header("accept", accept).header("accept-encoding", "gzip").get(&site.configmaps).await;
        if reply.headers.contains_key("content-encoding") {
            let mut plain = Vec::new();
            std::io::copy(&mut flate2::read::GzDecoder::new(&*reply.body), &mut plain).unwrap();
            reply.body = plain.into();
        }
        let handed = match reply.body.strip_prefix(b"k8s\0") {
            Some(envelope) => {
                let list = Pair::decode(Pair::decode(envelope).unwrap().second).unwrap();
                String::from_utf8(Pair::decode(list.first).unwrap().second.into()).unwrap()
            }
            None => version(&reply.ok()).into(),
        };
        assert_eq!(reply.body.starts_with(b"k8s"), accept.starts_with(PROTOBUF));
        assert!(may_watch(&site, &caller, &site.configmaps, &handed).await, "{accept}");
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_watch_hands_over_its_last_version_once_it_has_ended() {
    let site = fenced().await;
    let (alice, path) = (&site.alice, &site.configmaps);
    for (number, accept) in ["application/json", TABLE, PROTOBUF].into_iter().enumerate() {
        let from = alice.get(path).await.ok();
        let mut watch = alice
            .header("accept", accept)
            .open(&format!("{path}?watch=1&resourceVersion={}", version(&from)))
            .await;
        let mut versions = Vec::new();
        for name in ["first", "last"] {
            versions.push(create(&site, &format!("{name}-{number}")).await);
            assert!(if accept == PROTOBUF {
                watch.frame().await.is_ok()
            } else {
                watch.event().await.is_ok()
            });
        }
        assert!(!may_watch(&site, alice, path, &versions[1]).await, "{accept}: it is still open");
        drop(watch);
        until_no_watch_is_open(&site).await;
        assert!(may_watch(&site, alice, path, &versions[1]).await, "{accept}");
        assert!(!may_watch(&site, alice, path, &versions[0]).await, "{accept}: only the last counts");
    }

    // A streaming list that the server ends: its last event is a bookmark.
    let options = "watch=1&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true&timeoutSeconds=1";
    let bob = site.gate.client.token("bob-token");
    let (mut watch, mut events) = (bob.open(&format!("{path}?{options}")).await, Vec::new());
    while let Ok(event) = watch.event().await {
        events.push(event);
    }
    // The six ConfigMaps from above and `probe` come first.
    assert_eq!(events[7]["object"]["metadata"]["annotations"]["k8s.io/initial-events-end"], "true");
    assert!(may_watch(&site, &bob, path, version(&events.last().unwrap()["object"])).await);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn an_objects_version_is_good_only_for_a_watch_of_that_object() {
    let site = fenced().await;
    let (alice, path) = (&site.alice, &site.configmaps);
    let created = alice.send("POST", path, json!({"metadata": {"generateName": "made-"}})).await.ok();
    let mut objects =
        vec![(created["metadata"]["name"].as_str().unwrap().to_owned(), version(&created).to_owned())];
    for (name, accept) in [("as-json", "application/json"), ("as-table", TABLE), ("as-protobuf", PROTOBUF)] {
        objects.push((name.into(), create(&site, name).await));
        assert_eq!(alice.header("accept", accept).get(&format!("{path}/{name}")).await.code, 200);
    }
    for (name, from) in &objects {
        let by_name = format!("{path}?fieldSelector=metadata.name={name}");
        assert!(!may_watch(&site, alice, path, from).await, "{name}");
        assert!(
            !may_watch(&site, alice, &format!("{path}?fieldSelector=metadata.name=another"), from).await,
            "{name}"
        );

        // A watch without an event hands over the version at which it began, and only for its object.
        drop(alice.open(&format!("{by_name}&watch=1&resourceVersion={from}")).await);
        until_no_watch_is_open(&site).await;
        assert!(!may_watch(&site, alice, path, from).await, "{name}: watching the object does not widen it");

        // A watch with an event hands over that event's version, and again only for its object.
        assert!(may_watch(&site, alice, &by_name, from).await, "{name}");
        let changed = site.a.root.get(&format!("{path}/{name}")).await.ok();
        assert!(
            !may_watch(&site, alice, path, version(&changed)).await,
            "{name}: nor does an event widen it"
        );
        assert!(may_watch(&site, alice, &by_name, version(&changed)).await, "{name}");
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_continue_token_is_judged_by_the_version_inside() {
    let site = Site::new().await;
    let page =
        async |token: &str| site.alice.get(&format!("{}?limit=1&continue={token}", site.configmaps)).await;
    let token = |page: serde_json::Value| page["metadata"]["continue"].as_str().unwrap().to_owned();
    create(&site, "a").await;
    create(&site, "b").await;
    let old = token(page("").await.ok());
    site.gate.reopen("team").await;
    create(&site, "c").await;
    page(&old).await.failure(410);
    page("garbage").await.failure(410);
    assert_eq!(names(&page(&token(page("").await.ok())).await.ok()), ["b"]);
    let latest = BASE64_URL_SAFE_NO_PAD.encode(r#"{"v":"meta.k8s.io/v1","rv":-1,"start":"c"}"#);
    assert_eq!(names(&page(&latest).await.ok()), ["c"]);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn kubectl_watches_waits_and_deletes_on_a_fenced_cluster() {
    let site = fenced().await;
    let object = json!({"metadata": {"name": "x", "finalizers": ["example.com/slow"]}});
    site.alice.send("POST", &site.configmaps, object).await.ok();
    create(&site, "y").await;
    let kubectl = site.kubectl(&site.alice);
    let commands = [
        "get configmaps --watch --chunk-size=1 --show-labels",
        "get configmap x --watch --show-labels",
        "wait configmap/x --for=jsonpath={.metadata.labels.ready}=yes",
        "delete configmap x",
    ];
    let [mut all, mut one, mut wait, mut delete] = std::array::from_fn(|n| {
        Background::start(&mut kubectl.command(commands[n]), kubectl.path(&format!("{n}.log")))
    });
    until("four watches", async || site.gate.metric("shardgate_open_watches").await == 4.0).await;

    kubectl.run("label configmap x ready=yes").await.ok();
    assert_eq!(wait.exit_code().await, Some(0), "{}", wait.output());
    all.line_with("ready=yes").await;
    one.line_with("ready=yes").await;
    kubectl.run(r#"patch configmap x --type=merge -p {"metadata":{"finalizers":null}}"#).await.ok();
    assert_eq!(delete.exit_code().await, Some(0), "{}", delete.output());
    assert_eq!(site.gate.metric(r#"decision="fenced""#).await, 0.0);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_websocket_watch_hands_over_its_last_version_too() {
    let site = fenced().await;
    let (alice, path) = (&site.alice, &site.configmaps);
    for (name, accept) in [("text", "application/json"), ("binary", PROTOBUF)] {
        let target = format!("{path}?watch=1&resourceVersion={}", version(&alice.get(path).await.ok()));
        let mut socket = alice.header("accept", accept).open_websocket(&target).await;
        let last = create(&site, name).await;
        assert_contains(&String::from_utf8_lossy(&socket.next().await.1), "ADDED");
        assert!(!may_watch(&site, alice, path, &last).await, "{accept}: it is still open");
        drop(socket);
        until_no_watch_is_open(&site).await;
        assert!(may_watch(&site, alice, path, &last).await, "{accept}");
    }
}
