//! Closing, reopening and moving a cluster.

use bytes::Bytes;
use prost::Message;
use serde_json::{Value, json};

use crate::support::{
    assert_contains,
    http::{Client, End, PROTOBUF, Pair},
    kube::{Site, named, names, version},
    process::Background,
    until,
};

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_closed_cluster_answers_by_the_table() {
    let site = Site::with(json!({"retryAfter": "3s"})).await;
    let path = &site.configmaps;
    for name in ["x", "y"] {
        site.alice.send("POST", path, named(name)).await.ok();
    }
    let page = site.alice.get(&format!("{path}?limit=1")).await.ok();
    let (rv, token) = (version(&page), page["metadata"]["continue"].as_str().unwrap());
    site.gate.close("team").await;
    for (method, target, code) in [
        ("GET", format!("{path}?resourceVersion={rv}"), 410),
        ("GET", format!("{path}?watch=1&resourceVersion={rv}"), 410),
        ("GET", format!("/api/v1/watch/configmaps?resourceVersion={rv}"), 410),
        ("GET", format!("{path}?limit=1&continue={token}"), 410),
        ("GET", format!("/clusters/root:org:team{path}?resourceVersion={rv}"), 410),
        ("GET", path.clone(), 503),
        ("GET", format!("{path}?resourceVersion=0"), 503),
        ("GET", format!("{path}?resourceVersion="), 503),
        ("GET", format!("{path}?watch=1"), 503),
        ("GET", format!("{path}?watch=1&resourceVersion=0"), 503),
        ("GET", format!("{path}/x?resourceVersion={rv}"), 503),
        ("GET", "/apis".into(), 503),
        ("POST", path.clone(), 503),
        ("PUT", format!("{path}/x"), 503),
        ("PATCH", format!("{path}/x"), 503),
        ("DELETE", format!("{path}/x"), 503),
        ("DELETE", format!("{path}?resourceVersion={rv}"), 503),
    ] {
        for client in [site.alice.clone(), site.alice.http1()] {
            let reply = client.send(method, &target, "").await;
            assert_contains(&reply.failure(code), "being migrated");
            let (reason, retry_after) =
                if code == 410 { ("Expired", None) } else { ("ServiceUnavailable", Some("3")) };
            assert_eq!(reply.json()["reason"], reason, "{method} {target}");
            assert_eq!(reply.headers.get("retry-after").map(|value| value.to_str().unwrap()), retry_after);
        }
    }
    site.alice.websocket().get(&format!("{path}?watch=1&resourceVersion={rv}")).await.failure(410);
    assert_eq!(names(&site.alice.get(&format!("/clusters/other{path}")).await.ok()), ["x", "y"]);
    let shown =
        site.kubectl(&site.alice).run(&format!("get --raw {path}?resourceVersion={rv}")).await.error();
    assert_contains(&shown, "(Expired): the logical cluster is being migrated");
}

#[derive(PartialEq, Message)]
struct Status {
    #[prost(string, tag = "2")]
    status: String,
    #[prost(string, tag = "4")]
    reason: String,
    #[prost(int32, tag = "6")]
    code: i32,
}

/// All of a protobuf `ERROR` event but its message: type, magic, kind and status.
fn error_event(frame: Bytes) -> (Bytes, Bytes, Bytes, Status) {
    let event = Pair::decode(frame).unwrap();
    let mut object = Pair::decode(event.second).unwrap().first;
    let magic = object.split_to(4);
    let envelope = Pair::decode(object).unwrap();
    (event.first, magic, envelope.first, Status::decode(envelope.second).unwrap())
}

/// The server's own 410 to a protobuf watch.
async fn real_error_event(site: &Site) -> (Bytes, Bytes, Bytes, Status) {
    let mut watch =
        site.a.root.header("accept", PROTOBUF).open("/api/v1/configmaps?watch=1&resourceVersion=1").await;
    let event = error_event(watch.frame().await.unwrap());
    assert_eq!(event.3.code, 410);
    event
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn watch_expiry_event_answers_as_the_server_does() {
    let site = Site::with(json!({"watchExpiry": "event"})).await;
    let target = "/api/v1/configmaps?watch=1&resourceVersion=1";
    site.gate.close("team").await;
    site.a.root.open(target).await.assert_expires().await;
    site.alice.open(target).await.assert_expires().await;

    let mut watch = site.alice.header("accept", PROTOBUF).open(target).await;
    let real = site.a.root.header("accept", PROTOBUF).open(target).await;
    assert_eq!(watch.headers["content-type"], real.headers["content-type"]);
    assert_eq!(error_event(watch.frame().await.unwrap()), real_error_event(&site).await);
    assert_eq!(watch.frame().await, Err(End::Clean));

    site.alice.get("/api/v1/configmaps?resourceVersion=1").await.failure(410);
    for accept in ["application/json", PROTOBUF] {
        let frames = async |client: &Client| {
            let mut socket = client.header("accept", accept).open_websocket(target).await;
            let ((kind, event), close) = (socket.next().await, socket.next().await);
            let event = match serde_json::from_slice::<Value>(&event) {
                Ok(event) => {
                    format!("{} {} {}", event["type"], event["object"]["reason"], event["object"]["code"])
                }
                Err(_) => format!("{:?}", error_event(event)),
            };
            (kind, event, close)
        };
        assert_eq!(frames(&site.alice).await, frames(&site.a.root).await, "{accept}");
    }
    site.alice.get("/api/v1/configmaps?watch=1").await.failure(503);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn start_ends_the_clusters_watches_and_no_others() {
    let site = Site::new().await;
    let target = format!("{}?watch=1", site.configmaps);
    // One connection to the gate, and so one to the shard, for the closed cluster and the open one.
    let alice = site.alice.sharing().await;
    let mut watches = vec![
        alice.open(&target).await,
        alice.open(&format!("/clusters/root:org:team{target}&pretty=true")).await,
        alice.header("accept", "application/json;as=Table;v=v1;g=meta.k8s.io").open(&target).await,
        site.alice.http1().open(&format!("/api/v1/watch/namespaces/{}/configmaps", site.namespace)).await,
    ];
    let mut protobuf = alice.header("accept", PROTOBUF).open(&target).await;
    let mut bystander = alice.open(&format!("/clusters/other{target}")).await;
    let kubectl = site.kubectl(&site.alice);
    let mut get =
        Background::start(&mut kubectl.command("get configmaps --watch -o yaml"), kubectl.path("log"));
    until("kubectl's watch", async || site.gate.metric("shardgate_open_watches").await == 7.0).await;

    alice
        .send(
            "POST",
            &site.configmaps,
            json!({"metadata": {"name": "big"}, "data": {"k": "v\n".repeat(100_000)}}),
        )
        .await
        .ok();
    for watch in watches.iter_mut().chain([&mut bystander]) {
        assert_eq!(watch.event().await.unwrap()["type"], "ADDED");
    }
    protobuf.frame().await.unwrap();
    site.gate.close("team").await;

    for watch in watches {
        watch.assert_expires().await;
    }
    assert_eq!(error_event(protobuf.frame().await.unwrap()), real_error_event(&site).await);
    assert_eq!(protobuf.frame().await, Err(End::Clean));
    get.line_with("being migrated").await;
    alice.send("POST", &format!("/clusters/other{}", site.configmaps), named("later")).await.ok();
    assert_eq!(bystander.event().await.unwrap()["object"]["metadata"]["name"], "later");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn finish_moves_the_route_and_abort_keeps_it() {
    let site = Site::new().await;
    site.a.root.send("POST", &site.configmaps, named("on-a")).await.ok();
    site.b.root.send("POST", &site.configmaps, named("on-b")).await.ok();
    site.gate.close_for("team", "b").await;
    site.gate.abort("team").await;
    assert_eq!(names(&site.alice.get(&site.configmaps).await.ok()), ["on-a"]);

    site.gate.close_for("team", "b").await;
    let mut on_origin =
        site.gate.client.token("migrator-token").open(&format!("{}?watch=1", site.configmaps)).await;
    on_origin.event().await.unwrap();
    site.gate.finish("team").await;
    on_origin.assert_expires().await;
    assert_eq!(names(&site.alice.get(&site.configmaps).await.ok()), ["on-b"]);
    assert_eq!(names(&site.alice.get(&format!("/clusters/other{}", site.configmaps)).await.ok()), ["on-a"]);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_kubectl_create_that_starts_while_closed_succeeds_on_the_destination() {
    let site = Site::new().await;
    let kubectl = site.kubectl(&site.alice);
    site.gate.run("migration start team --destination b").await.ok();
    let mut create = Background::start(&mut kubectl.command("create configmap patient"), kubectl.path("log"));
    until("a refused create", async || site.gate.metric(r#"verb="create",code="503""#).await > 0.0).await;
    site.gate.run("migration finish team").await.ok();
    assert_eq!(create.exit_code().await, Some(0), "{}", create.output());
    assert_eq!(names(&site.b.root.get(&site.configmaps).await.ok()), ["patient"]);
    assert!(names(&site.a.root.get(&site.configmaps).await.ok()).is_empty());
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_crash_while_closed_leaves_the_cluster_closed_and_the_move_possible() {
    let Site { gate, b, configmaps, .. } = Site::new().await;
    gate.try_close("team", json!({"owner": "mover", "destination": "b"})).await.ok();
    let gate = gate.crash_and_restart().await;
    gate.client.token("alice-token").send("POST", &configmaps, named("early")).await.failure(503);
    assert_contains(&gate.run("migration finish team").await.error(), "mover");
    gate.run("migration finish team --owner mover").await.ok();

    let gate = gate.crash_and_restart().await;
    gate.client.token("alice-token").send("POST", &configmaps, named("late")).await.ok();
    assert_eq!(names(&b.root.get(&configmaps).await.ok()), ["late"]);
}
