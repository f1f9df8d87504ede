//! The load around a migration, as an ordinary user's on a real API server with its own fairness.

mod benchmark;

use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::support::{
    gate::{Gate, config},
    http::Reply,
    kube::{ApiServer, named, version},
    mock::Mock,
    pki::SERVERS,
    until,
};

const CONFIGMAPS: &str = "/api/v1/namespaces/default/configmaps";

async fn gate_before(server: &ApiServer, migration: Value) -> Gate {
    let mut config = config("kubernetes", &[&server.url]);
    config["migration"] = migration;
    Gate::start(&config).await
}

/// Holds 900 writes of one user, releases them, and returns how many failed.
async fn failures_of_900_held_writes(gate: &Gate, prefix: &str) -> usize {
    gate.try_close("team", json!({"hold": "50s"})).await.ok();
    let alice = gate.client.token("alice-token").sharing().await;
    let writes = (0..900).map(|number| alice.send("POST", CONFIGMAPS, named(&format!("{prefix}-{number}"))));
    let (replies, ()) = tokio::join!(join_all(writes), async {
        until("all to be held", async || gate.metric("held_requests").await == 900.0).await;
        gate.finish("team").await;
    });
    replies.iter().filter(|reply| reply.code != 201).count()
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn none_of_900_held_writes_of_an_ordinary_user_fails() {
    let server = ApiServer::start().await;
    assert_eq!(failures_of_900_held_writes(&gate_before(&server, json!({})).await, "held").await, 0);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_write_whose_webhook_reads_through_the_gate_does_not_stall_the_drain() {
    let (server, webhook) = tokio::join!(ApiServer::start(), Mock::start("webhook"));
    let gate = gate_before(&server, json!({"hold": "10m"})).await;
    let hook = json!({
        "name": "check.example.com", "sideEffects": "None", "admissionReviewVersions": ["v1"], "timeoutSeconds": 30,
        "clientConfig": {"url": format!("{}/manual", webhook.url), "caBundle": BASE64_STANDARD.encode(SERVERS.pem())},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["configmaps"]}],
        "objectSelector": {"matchLabels": {"checked": "yes"}},
    });
    let path = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
    server.root.send("POST", path, json!({"metadata": {"name": "check"}, "webhooks": [hook]})).await.ok();

    // The server takes a moment to learn of the webhook.
    let alice = gate.client.token("alice-token");
    let object = json!({"metadata": {"generateName": "checked-", "labels": {"checked": "yes"}}});
    let mut writing = Box::pin(async {
        for _ in 0..1000 {
            alice.send("POST", CONFIGMAPS, &object).await.ok();
            if gate.metric(r#"phase="Draining""#).await + gate.metric(r#"phase="Migrating""#).await > 0.0 {
                return;
            }
        }
    });
    let call = tokio::select! {
        () = &mut writing => panic!("the webhook was never called"),
        call = webhook.next_call() => call,
    };
    let checking = async {
        until("the drain", async || gate.metric(r#"phase="Draining""#).await == 1.0).await;
        let listed = alice.get(CONFIGMAPS).await.ok();
        let access = json!({"spec": {"resourceAttributes": {"verb": "get", "resource": "configmaps"}}});
        let review =
            alice.send("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", access).await.ok();
        let (head, body) = call.request.into_parts();
        let asked = Reply::read(http::Response::new(body)).await.json();
        let response = json!({"uid": asked["request"]["uid"], "allowed": review["status"]["allowed"]});
        let answer =
            json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response});
        let answer = http::Response::builder()
            .header("content-type", &head.headers["content-type"])
            .body(answer.to_string().into());
        call.reply.send(answer.unwrap()).unwrap();
        listed
    };
    let ((), _, listed) = tokio::join!(writing, gate.close("team"), checking);
    gate.finish("team").await;
    // That list is from before the move, so its version must not outlast it.
    alice
        .open(&format!("{CONFIGMAPS}?watch=1&resourceVersion={}", version(&listed)))
        .await
        .assert_expires()
        .await;
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_fenced_list_is_compressed_and_its_version_is_remembered() {
    let site = crate::support::kube::Site::new().await;
    site.a.install_widgets().await;
    let widgets = format!("/apis/example.com/v1/namespaces/{}/widgets", site.namespace);
    for name in ["first", "second"] {
        let noise = String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(200_000));
        let object = json!({"metadata": {"name": name}, "data": {"large": noise}});
        site.alice.send("POST", &site.configmaps, &object).await.ok();
        let widget = json!({"apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"name": name}, "spec": object["data"]});
        site.alice.send("POST", &widgets, widget).await.ok();
    }
    // A list of a custom resource has its version after its items.
    for path in [&site.configmaps, &widgets] {
        site.gate.reopen("team").await;
        let reply = site.alice.header("accept-encoding", "br, gzip").get(path).await;
        assert_eq!(reply.headers["content-encoding"], "gzip");
        let list: Value = serde_json::from_reader(flate2::read::GzDecoder::new(&*reply.body)).unwrap();
        let mut watch = site.alice.open(&format!("{path}?watch=1&resourceVersion={}", version(&list))).await;
        site.alice.send("DELETE", &format!("{path}/first"), "").await.ok();
        assert_eq!(watch.event().await.unwrap()["type"], "DELETED");
    }
}
