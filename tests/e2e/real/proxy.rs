//! What works directly works through an open gate.

use futures_util::future::join_all;
use serde_json::json;
use tokio::io::AsyncReadExt;

use crate::support::{
    assert_contains,
    kube::{Site, named, names},
    process::Background,
    soon,
};

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn kubectl_creates_applies_pages_watches_and_deletes() {
    let site = Site::new().await;
    let kubectl = site.kubectl(&site.alice);
    for name in ["one", "two", "three"] {
        kubectl.run(&format!("create configmap {name} --from-literal=k=old")).await.ok();
    }
    let mut watch = kubectl.command(
        "get configmaps --watch --output-watch-events -o jsonpath={.type}:{.object.metadata.name}{\"\\n\"}",
    );
    let mut watch = Background::start(&mut watch, kubectl.path("watch.log"));
    watch.line_with("ADDED:two").await;

    let manifest =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "one"}, "data": {"k": "new"}});
    std::fs::write(kubectl.path("one.json"), manifest.to_string()).unwrap();
    kubectl.run("apply -f one.json").await.ok();
    watch.line_with("MODIFIED:one").await;
    assert_eq!(site.a.root.get(&format!("{}/one", site.configmaps)).await.ok()["data"]["k"], "new");

    let paged = kubectl.run("get configmaps --chunk-size=1 -o name -v=6").await;
    assert_eq!(paged.stderr.matches("continue=").count(), 2, "{}", paged.stderr);
    assert_eq!(paged.ok(), "configmap/one\nconfigmap/three\nconfigmap/two\n");

    kubectl.run("delete configmap two").await.ok();
    watch.line_with("DELETED:two").await;
    assert_eq!(names(&site.a.root.get(&site.configmaps).await.ok()), ["one", "three"]);
    assert_contains(
        &kubectl.run("get secrets").await.error(),
        r#"User "alice" cannot list resource "secrets""#,
    );
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_websocket_watch_works_and_a_migration_cuts_it() {
    let site = Site::new().await;
    let mut tunnel = site.alice.websocket().tunnel("GET", &format!("{}?watch=1", site.configmaps)).await;
    site.alice.send("POST", &site.configmaps, named("seen")).await.ok();
    let mut received = Vec::new();
    while !String::from_utf8_lossy(&received).contains(r#""name":"seen""#) {
        assert_ne!(soon("an event", tunnel.read_buf(&mut received)).await.unwrap(), 0);
    }
    site.gate.close("team").await;
    let _ = soon("the tunnel's end", tunnel.read_to_end(&mut received)).await;
    assert_eq!(site.gate.metric("shardgate_open_watches").await, 0.0);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn more_watches_than_one_connection_has_streams_block_nothing() {
    let site = Site::new().await;
    let (first, second) = (site.alice.sharing().await, site.alice.sharing().await);
    let target = format!("{}?watch=1&resourceVersion=0", site.configmaps);
    let mut watches = Vec::new();
    for client in [&first, &second].repeat(11) {
        watches.extend(join_all((0..50).map(|_| client.open(&target))).await);
    }
    site.alice.send("POST", &site.configmaps, named("x")).await.ok();
    for watch in &mut watches {
        assert_eq!(watch.event().await.unwrap()["type"], "ADDED");
    }
    let connections = site.gate.metric(r#"shardgate_upstream_connections{shard="a"}"#).await;
    // At 90 streams each, the watches fill 13. Each worker may also have opened one of its own.
    let most = 13 + std::thread::available_parallelism().unwrap().get();
    assert!((2..=most).contains(&(connections as usize)), "{connections} connections");
}

/// The server shuts an HTTP/2 connection when one request on it has a bad token.
#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn bad_tokens_do_not_fail_other_callers_writes() {
    let site = Site::new().await;
    let (alice, stranger) = (site.alice.sharing().await, site.gate.client.token("wrong").sharing().await);
    let pest = async {
        for _ in 0..150 {
            assert_eq!(stranger.get("/api").await.code, 401);
        }
    };
    let writers = (0..8).map(async |writer| {
        for count in 0..25 {
            let object = json!({"metadata": {"name": format!("w{writer}-{count}")}, "data": {"k": "v".repeat(20_000)}});
            alice.send("POST", &site.configmaps, object).await.ok();
        }
    });
    tokio::join!(pest, join_all(writers));
    assert_eq!(names(&site.a.root.get(&site.configmaps).await.ok()).len(), 200);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn large_objects_and_headers_meet_only_the_servers_limits() {
    let site = Site::new().await;
    for (name, client) in [("h2", site.alice.clone()), ("h1", site.alice.http1())] {
        let object = |size| json!({"metadata": {"name": name}, "data": {"k": "v".repeat(size)}});
        assert_contains(
            &client.send("POST", &site.configmaps, object(1_100_000)).await.failure(422),
            "Too long",
        );
        client.send("POST", &site.configmaps, object(1_000_000)).await.ok();
    }
    let actor = site
        .gate
        .client
        .token("actor-token")
        .header("impersonate-user", "x")
        .header("x-big", &"x".repeat(100_000));
    let actor = (0..400).fold(actor, |actor, n| actor.header("impersonate-group", &format!("group-{n}")));
    for client in [actor.clone(), actor.http1()] {
        let list = client.header("impersonate-group", "devs").get(&site.configmaps).await.ok();
        assert_eq!(names(&list), ["h1", "h2"]);
    }
    // The server echoes the `Audit-ID` header, which at this size takes some fifty HTTP/2 frames.
    for target in [site.configmaps.clone(), format!("{}/h1", site.configmaps)] {
        let reply = site.alice.header("audit-id", &"X".repeat(800_000)).get(&target).await;
        assert_eq!((reply.code, reply.headers["audit-id"].len()), (200, 800_000));
    }
}
