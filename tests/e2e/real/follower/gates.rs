//! The gates of two shards work together, so that a move shows no error.

use std::time::Duration;

use http::Response;
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tokio::task::JoinHandle;

use super::{DUMPS, Following};
use crate::support::{
    assert_contains,
    http::{Client, Reply},
    kube::ApiServer,
    link::{Line, Link},
    mock::Call,
    pki::USERS,
    process::free_port,
    until,
};

/// The gates of the shards `alpha` and `beta`, and the links of their followers. The objects move a cluster to `beta`.
pub(super) async fn both(cluster: &'static str, server: &ApiServer) -> ([Following; 2], [Link; 2]) {
    let (ports, links) =
        ([free_port(), free_port()], [Link::to(&server.url).await, Link::to(&server.url).await]);
    let entry =
        |shard, port| json!({"shard": shard, "url": format!("https://127.0.0.1:{port}"), "caFile": "ca.crt"});
    let start = async |index: usize| {
        let adjust = |config: &mut Value| {
            config["listen"]["address"] = format!("127.0.0.1:{}", ports[index]).into();
            config["admin"]["address"] = format!("127.0.0.1:{}", free_port()).into();
            config["authentication"]["requestHeader"]["allowedNames"] = json!(["front-proxy", "shardgate"]);
            config["clusters"] = json!([{"name": cluster, "paths": [format!("root:{cluster}")]}]);
            config["kcp"]["shard"] = ["alpha", "beta"][index].into();
            config["kcp"]["shardsWithoutGate"] = json!([]);
            config["kcp"]["hold"] = "1m".into();
            config["kcp"]["gates"] = json!([entry("alpha", ports[0]), entry("beta", ports[1])]);
        };
        let site = Following::with(cluster, server, &server.root.at(&links[index].url), adjust).await;
        until("the first list", async || site.follower().await["synced"] == true).await;
        site
    };
    ([start(0).await, start(1).await], links)
}

pub(super) fn write(client: &Client, path: String, body: String) -> JoinHandle<Reply> {
    let client = client.clone();
    tokio::spawn(async move { client.send("POST", &path, body).await })
}

pub(super) async fn until_held(site: &Following, count: u16) {
    until("held requests", async || site.gate.metric("shardgate_held_requests").await == f64::from(count))
        .await;
}

/// As kcp's filter answers.
fn refuse(call: Call) {
    let response =
        Response::builder().status(503).header("retry-after", "1").header("content-type", "text/plain");
    call.reply.send(response.body("logical cluster is being migrated\n".into()).unwrap()).unwrap();
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_dump_waits_for_a_gate_that_only_the_shard_object_names() {
    let server = ApiServer::shared(0).await;
    let ([_, beta], [_, beta_link]) = both("found", server).await;
    let without_gates = |config: &mut Value| {
        config["kcp"]["shard"] = "alpha".into();
        config["kcp"]["shardsWithoutGate"] = json!([]);
        config["migration"]["drainTimeout"] = "2s".into();
    };
    let alpha = Following::with("found", server, &server.root, without_gates).await;
    beta_link.set(Line::Stalled);
    alpha.create("a").await;
    alpha.set_phase("a", "Migrating").await;
    let refusal = async || alpha.dump().await.unwrap().failure(503);
    until("the search", async || refusal().await.contains("the gate of shard \"beta\" cannot be found"))
        .await;

    server.install("core.kcp.io", "v1alpha1", "Shard", "Cluster").await;
    let spec = json!({"baseURL": beta.gate.client.url});
    let shard = json!({"apiVersion": "core.kcp.io/v1alpha1", "kind": "Shard", "metadata": {"name": "beta"}, "spec": spec});
    server.root.send("POST", "/apis/core.kcp.io/v1alpha1/shards", shard).await.ok();
    assert_contains(&refusal().await, "the gate of shard \"beta\" has not closed it");
    assert_eq!(alpha.gate.admin.get("/v1/gates/beta").await.ok(), beta.gate.client.url);
    assert_contains(&alpha.gate.admin.get("/v1/gates/gamma").await.failure(503), "kcp.shardsWithoutGate");
    assert_eq!(alpha.at_shard(DUMPS), 0);
    beta_link.set(Line::Open);
    until("the dump", async || alpha.dump().await.unwrap().code == 200).await;
    assert_eq!(beta.record().await["phase"], "Migrating");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_dump_waits_for_the_destinations_gate_and_held_requests_follow_the_cluster() {
    let ([alpha, beta], [_alpha_link, beta_link]) = both("handed", ApiServer::shared(0).await).await;
    beta_link.set(Line::Stalled);
    alpha.create("a").await;
    alpha.set_phase("a", "Migrating").await;
    let dump = alpha.dump();
    until("the drain", async || alpha.record().await["phase"] == "Migrating").await;
    tokio::time::sleep(Duration::from_millis(500)).await;
    assert_eq!(alpha.at_shard(DUMPS), 0);
    beta_link.set(Line::Open);
    dump.await.unwrap().ok();
    assert_eq!(beta.record().await["phase"], "Migrating");

    let alice = alpha.gate.client.certificate(USERS.client("alice", &["devs"]));
    let by_certificate = write(&alice, "/clusters/root:handed/api/v1/pods".into(), "first".into());
    let by_token = write(&alpha.gate.client.token("t").http1(), alpha.path(""), "second".into());
    let at_destination = write(&beta.gate.client.token("u"), beta.path(""), "third".into());
    tokio::join!(until_held(&alpha, 2), until_held(&beta, 1));
    // The destination's gate goes on holding them until it too has seen the end.
    beta_link.set(Line::Stalled);
    alpha.set_phase("a", "Completed").await;
    until_held(&beta, 3).await;
    beta_link.set(Line::Open);
    let (first, second) = (by_certificate.await.unwrap().ok(), by_token.await.unwrap().ok());
    at_destination.await.unwrap().ok();
    let shown = |echo: &Value| {
        json!([
            echo["body"],
            echo["target"],
            echo["link"]["certified"],
            echo["headers"]["x-remote-user"],
            echo["headers"]["authorization"]
        ])
    };
    assert_eq!(shown(&first), json!(["first", alpha.path(""), true, ["alice"], null]));
    assert_eq!(shown(&second), json!(["second", alpha.path(""), false, null, ["Bearer t"]]));

    // What the front-proxy still sends to the origin goes the same way, and meets the destination's fence.
    alice.get(&alpha.path("")).await.ok();
    alice.get(&alpha.path("?resourceVersion=7")).await.failure(410);
    assert_eq!(beta.gate.metric(r#"decision="fenced""#).await, 1.0);
    alice.header("shardgate-sent-on-from", "beta").get(&alpha.path("")).await.failure(503);
    assert_eq!((alpha.at_shard("pods"), beta.at_shard("pods")), (0, 4));
    assert_contains(&alpha.gate.run("status").await.ok(), &beta.gate.client.url);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_request_that_kcps_filter_refuses_is_held_and_no_other_503_is() {
    let ([alpha, beta], _links) = both("refused", ApiServer::shared(0).await).await;
    let (client, body) = (alpha.gate.client.token("t").header("manual", "1"), "x".repeat(200_000));
    let other = write(&client, alpha.path(""), "{}".into());
    alpha.mock.next_call().await.answer(503, "x".repeat(34));
    assert_eq!(other.await.unwrap().body, "x".repeat(34));

    let early = write(&client, alpha.path(""), body.clone());
    refuse(alpha.mock.next_call().await);
    // The gate has not closed the cluster, so it asks kcp again.
    refuse(alpha.mock.next_call().await);
    alpha.create("a").await;
    alpha.set_phase("a", "Migrating").await;
    until("the drain", async || {
        alpha.mock.calls_so_far().await.into_iter().for_each(refuse);
        alpha.record().await["phase"] == "Migrating"
    })
    .await;
    alpha.set_phase("a", "Completed").await;
    let Call { request, reply } = beta.mock.next_call().await;
    assert_eq!(request.into_body().collect().await.unwrap().to_bytes(), body);
    reply.send(Response::new("{}".into())).unwrap();
    early.await.unwrap().ok();
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn an_abort_reopens_the_cluster_where_it_was() {
    let ([alpha, beta], _links) = both("aborting", ApiServer::shared(0).await).await;
    alpha.create("a").await;
    for phase in ["Migrating", "Aborting"] {
        alpha.set_phase("a", phase).await;
    }
    until("the drain", async || alpha.record().await["phase"] == "Migrating").await;
    let held = write(&alpha.gate.client.token("t"), alpha.path(""), "{}".into());
    until_held(&alpha, 1).await;
    alpha
        .set_status("a", json!({"phase": "Failed", "conditions": [{"type": "Aborted", "status": "True"}]}))
        .await;
    held.await.unwrap().ok();
    until("the other gate", async || beta.record().await["phase"] == "Aborted").await;
    // A later migration by hand has nothing to do with the shard that kcp's move had named.
    alpha.gate.reopen("aborting").await;
    alpha.gate.client.token("t").get(&alpha.path("")).await.ok();
    assert_eq!((alpha.at_shard("pods"), beta.at_shard("pods")), (2, 0));
}
