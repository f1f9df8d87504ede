//! The destination is ready when it opens: it enforces the origin's rules, is healthy, and can read every object.

use serde_json::{Value, json};

use super::{CONFIGMAPS, Mover, Pair, cause, report};
use crate::support::{
    assert_contains,
    etcd::Etcd,
    kube::{ApiServer, named},
    until,
};

const ADMISSION: &str = "/apis/admissionregistration.k8s.io";
const WIDGETS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/widgets.example.com";

/// A policy about the ConfigMaps whose names begin with `name`, with the fields of `spec`.
fn policy(name: &str, mut spec: Value) -> Value {
    let rule = json!({"apiGroups": [""], "apiVersions": ["*"], "operations": ["CREATE"], "resources": ["configmaps"]});
    spec["matchConstraints"] = json!({"resourceRules": [rule]});
    spec["matchConditions"] =
        json!([{"name": "named", "expression": format!("object.metadata.name.startsWith('{name}')")}]);
    json!({"metadata": {"name": name}, "spec": spec})
}

/// Refuses the ConfigMap `name`, because its Service does not exist.
fn unreachable_webhook(name: &str) -> Value {
    let hook = json!({
        "name": format!("{name}.example.com"), "sideEffects": "None", "admissionReviewVersions": ["v1"],
        "clientConfig": {"service": {"namespace": "default", "name": "absent"}},
        "rules": [{"apiGroups": [""], "apiVersions": ["*"], "operations": ["CREATE"], "resources": ["configmaps"]}],
        "matchConditions": [{"name": "named", "expression": format!("request.name == '{name}'")}],
    });
    json!({"metadata": {"name": name}, "webhooks": [hook]})
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn policies_hold_from_the_first_request_also_one_that_is_bound_in_the_drain() {
    let flags = "--feature-gates=MutatingAdmissionPolicy=true --runtime-config=admissionregistration.k8s.io/v1beta1=true";
    let start = async || ApiServer::start_with(Etcd::start().await, flags).await;
    let (a, b) = tokio::join!(start(), start());
    a.grant_to_users().await;
    a.install_widgets().await;
    a.create_widget("default", "limits").await;
    let deny = json!([{"expression": "false"}]);
    let binding = |name: &str| json!({"metadata": {"name": name}, "spec": {"policyName": name, "validationActions": ["Deny"]}});
    // A server finds a new kind of parameters only every 30 s, and until then this policy lets everything through.
    let with_parameters = json!({"validations": deny, "failurePolicy": "Ignore", "paramKind": {"apiVersion": "example.com/v1", "kind": "Widget"}});
    let mut with_reference = binding("denied");
    with_reference["spec"]["paramRef"] = json!({"name": "limits", "parameterNotFoundAction": "Allow"});
    let label = json!([{"patchType": "JSONPatch", "jsonPatch": {"expression": "[JSONPatch{op: 'add', path: '/data', value: {'by': 'policy'}}]"}}]);
    for (resource, object) in [
        ("v1/validatingadmissionpolicies", policy("denied", with_parameters)),
        ("v1/validatingadmissionpolicybindings", with_reference),
        ("v1/mutatingwebhookconfigurations", unreachable_webhook("mutated")),
        ("v1/validatingwebhookconfigurations", unreachable_webhook("validated")),
        ("v1/validatingadmissionpolicies", policy("last", json!({"validations": deny}))),
        (
            "v1beta1/mutatingadmissionpolicies",
            policy("changed", json!({"mutations": label, "reinvocationPolicy": "Never"})),
        ),
        (
            "v1beta1/mutatingadmissionpolicybindings",
            json!({"metadata": {"name": "changed"}, "spec": {"policyName": "changed"}}),
        ),
    ] {
        a.root.send("POST", &format!("{ADMISSION}/{resource}"), object).await.ok();
    }
    let pair = Pair::of(a, b).await;
    let alice = pair.alice.sharing().await;
    let create = async |name: &str| alice.send("POST", CONFIGMAPS, named(name)).await;
    until("the origin to deny", async || create(&format!("denied-{}", fastrand::u64(..))).await.code == 422)
        .await;

    let bindings = format!("{ADMISSION}/v1/validatingadmissionpolicybindings");
    let slow = pair.slow_create(pair.gate.client.token("root-token"), bindings, binding("last")).await;
    let mover = Mover::start(&pair.gate, "--to b --max-pause 30s");
    pair.until_it_is("Draining on a").await;
    // These are held, and so are the destination's first requests.
    let (denied, last, changed, ()) =
        tokio::join!(create("denied"), create("last"), create("changed"), async {
            until("the requests to be held", async || {
                pair.gate.metric("shardgate_held_requests").await == 3.0
            })
            .await;
            slow.complete().await;
        });
    assert_eq!((denied.code, last.code, &changed.ok()["data"]["by"]), (422, 422, &json!("policy")));
    for name in ["mutated", "validated"] {
        assert_contains(&create(name).await.failure(500), &format!("{name}.example.com"));
    }
    assert_eq!(report(mover.end().await)["outcome"], "Moved");
    pair.b.root.get(&format!("{CONFIGMAPS}/changed")).await.ok();
    assert_eq!(pair.b.etcd.keys("/registry/validatingadmissionpolicies/").await.len(), 2);
    // The probes work beside a seal too.
    report(Mover::run(&pair.gate, "--to a --max-pause 30s").await);
    assert_eq!(create("last").await.code, 422);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_destination_that_dies_in_the_close_aborts_the_move() {
    let pair = Pair::start().await;
    let slow = pair.slow_write("last").await;
    let mover = Mover::start(&pair.gate, "--to b --max-pause 30s");
    pair.until_it_is("Draining on a").await;
    pair.b.signal("KILL");
    slow.complete().await;
    assert_contains(&cause(mover.end().await, "Failed"), "shard \"b\" has become unhealthy");
    assert_eq!(pair.whereabouts().await, "Aborted on a");
    pair.a.root.send("POST", CONFIGMAPS, named("unsealed")).await.ok();
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn the_destination_does_not_finalize_a_definition_that_is_installed_again() {
    let pair = Pair::start().await;
    let (a, b) = (&pair.a, &pair.b);
    a.install_widgets().await;
    a.create_widget("default", "old").await;
    let old = "/apis/example.com/v1/namespaces/default/widgets/old";
    a.root.merge_patch(old, json!({"metadata": {"finalizers": ["example.com/kept"]}})).await;
    a.root.send("DELETE", WIDGETS, "").await.ok();

    let slow = pair.slow_write("last").await;
    let mover = Mover::start(&pair.gate, "--to b --max-pause 60s");
    pair.until_it_is("Draining on a").await;
    mover.0.signal("STOP");
    slow.complete().await;
    assert!(b.root.get(WIDGETS).await.ok()["metadata"]["deletionTimestamp"].is_null());
    b.signal("STOP");
    a.root.merge_patch(WIDGETS, json!({"metadata": {"finalizers": null}})).await;
    a.etcd.delete("/registry/example.com/widgets/default/old").await;
    until("the definition to be gone", async || a.root.get(WIDGETS).await.code == 404).await;
    a.install_widgets().await;
    a.create_widget("default", "new").await;
    mover.0.signal("CONT");
    until("the last changes", async || {
        !b.etcd.keys("/registry/example.com/widgets/default/new").await.is_empty()
    })
    .await;
    b.signal("CONT");
    report(mover.end().await);
    pair.alice.get("/apis/example.com/v1/namespaces/default/widgets/new").await.ok();
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn one_object_that_neither_shard_can_read_does_not_hide_a_wrong_key() {
    let (a, b) = tokio::join!(ApiServer::start_encrypting('A'), ApiServer::start_encrypting('B'));
    // The checks try only Secrets and ConfigMaps, so this one is left to the verification.
    a.root.send("POST", "/api/v1/namespaces/default/serviceaccounts", named("good")).await.ok();
    for resource in ["secrets", "serviceaccounts"] {
        a.etcd
            .set(&format!("/registry/{resource}/default/broken"), "k8s:enc:aesgcm:v1:lost:0123456789abcdef")
            .await;
    }
    let pair = Pair::of(a, b).await;
    let error = cause(Mover::run(&pair.gate, "--to b").await, "Failed");
    for part in ["/api/v1/namespaces/default/serviceaccounts/good", "--encryption-provider-config"] {
        assert_contains(&error, part);
    }

    let Pair { a, .. } = pair;
    let pair = Pair::of(a, ApiServer::start_encrypting('A').await).await;
    let moved = report(Mover::run(&pair.gate, "--to b --max-pause 30s").await);
    assert_contains(&moved["warnings"].to_string(), "secrets can be listed on neither shard");
    pair.b.root.get("/api/v1/namespaces/default/serviceaccounts/good").await.ok();
}
