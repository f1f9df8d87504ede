//! What a move copies, and what it does about the changes that both servers see meanwhile.

use std::collections::BTreeSet;

use serde_json::json;

use super::{CONFIGMAPS, Mover, Pair, number, report};
use crate::support::{assert_contains, kube::named, link::Line};

const OWN_CONFIGMAP: &str = "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication";
const AGGREGATED: &str = "/apis/apiregistration.k8s.io/v1/apiservices";

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_copy_survives_a_compaction_and_a_used_up_margin_and_keeps_leases() {
    let mut pair = Pair::start().await;
    let links = pair.links().await;
    let (gate, a, b) = (&pair.gate, &pair.a, &pair.b);
    a.etcd.load_configmaps("kube-public", 1500, 100).await;
    // Together these are more than one answer from etcd may hold.
    a.etcd.load_configmaps("kube-node-lease", 20, 1_000_000).await;
    a.install_widgets().await;
    a.create_widget("default", "custom").await;
    // A finalizer keeps this object, and so its definition, which is deleted below.
    let widget = "/apis/example.com/v1/namespaces/default/widgets/custom";
    a.root.merge_patch(widget, json!({"metadata": {"finalizers": ["example.com/kept"]}})).await;
    let spec = json!({"group": "metrics.example.com", "version": "v1", "groupPriorityMinimum": 1, "versionPriority": 1, "service": {"namespace": "default", "name": "absent"}});
    a.root
        .send("POST", AGGREGATED, json!({"metadata": {"name": "v1.metrics.example.com"}, "spec": spec}))
        .await
        .ok();
    let event = json!({"metadata": {"name": "noted"}, "involvedObject": {"namespace": "default"}});
    a.root.send("POST", "/api/v1/namespaces/default/events", event).await.ok();
    a.root.send("POST", CONFIGMAPS, named("deleted-meanwhile")).await.ok();
    b.root.send("POST", CONFIGMAPS, named("left-over")).await.ok();
    let own = b.root.get(OWN_CONFIGMAP).await.ok();

    let mut mover = Mover::start(gate, "--to b --overwrite --max-pause 30s");
    mover.until_step("copying").await;
    links.api_b.set(Line::Stalled);
    mover.0.signal("STOP");
    a.root.send("DELETE", &format!("{CONFIGMAPS}/deleted-meanwhile"), "").await.ok();
    a.root.send("POST", CONFIGMAPS, named("made-meanwhile")).await.ok();
    a.etcd.compact().await;
    mover.0.signal("CONT");
    mover.until_step("all keys are compared again").await;
    mover.until_step("verifying").await;
    let first_floor = b.etcd.note().await["floor"].as_u64().unwrap();
    // Several at once, to be done before the stalled connection misses a ping.
    futures_util::future::join_all((0..8).map(|_| a.etcd.advance_to(first_floor))).await;
    // Only now, because a minute later the API server writes that the deletion has failed.
    a.root
        .send("DELETE", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/widgets.example.com", "")
        .await
        .ok();
    links.api_b.set(Line::Open);
    let ended = mover.end().await;
    assert_contains(&ended.stderr, "the margin has run out");
    let moved = report(ended);

    let floor = moved["floor"].as_u64().unwrap();
    assert!(floor > a.etcd.tick().await && floor > first_floor, "{moved}");
    let stored = b.etcd.keys("/registry/").await;
    let revisions = BTreeSet::from_iter(
        stored.iter().map(|kv| kv["mod_revision"].as_str().unwrap().parse::<u64>().unwrap()),
    );
    assert!(
        revisions.len() == stored.len() && revisions.first() > Some(&floor),
        "{:?} {floor}",
        revisions.first()
    );
    let names = crate::support::kube::names(&pair.alice.get(CONFIGMAPS).await.ok()).join(" ");
    assert_eq!(names, "made-meanwhile");
    assert_eq!(b.etcd.keys("/registry/configmaps/kube-node-lease/").await.len(), 20);
    pair.alice.get(widget).await.ok();
    let (theirs, ours) = (
        a.etcd.seconds_left("/registry/events/default/noted").await,
        b.etcd.seconds_left("/registry/events/default/noted").await,
    );
    assert!(theirs > 3000 && ours.abs_diff(theirs) <= 5, "{theirs} {ours}");
    let own_now = b.root.get(OWN_CONFIGMAP).await.ok();
    assert!(own_now["metadata"]["uid"] == own["metadata"]["uid"] && number(&own_now) > floor, "{own_now}");
    assert_eq!(
        gate.admin.get("/v1/migrations/team").await.ok()["exemptGroups"],
        json!(["metrics.example.com"])
    );
    // The origin's data stays, and the destination's watch caches are above the floor.
    a.root.get(&format!("{CONFIGMAPS}/made-meanwhile")).await.ok();
    assert!(number(&b.root.get("/api/v1/podtemplates?resourceVersion=0").await.ok()) > floor);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_write_past_the_gate_is_copied_from_the_origin_and_not_left_on_the_destination() {
    let mut pair = Pair::start().await;
    let links = pair.links().await;
    let (gate, a, b) = (&pair.gate, &pair.a, &pair.b);
    let stray = format!("{CONFIGMAPS}/stray");
    a.root.send("POST", CONFIGMAPS, named("stray")).await.ok();

    // On the destination, before the verification.
    let mut mover = Mover::start(gate, "--to b");
    mover.until_step("raising").await;
    links.api_b.set(Line::Stalled);
    mover.until_step("verifying").await;
    b.root.merge_patch(&stray, json!({"data": {"on": "b"}})).await;
    links.api_b.set(Line::Open);
    assert_contains(
        &mover.end().await.error(),
        "/registry/configmaps/default/stray has changed on shard \"b\"",
    );

    // On the destination, in the close.
    let slow = pair.slow_write("last").await;
    let mover = Mover::start(gate, "--to b --max-pause 30s");
    pair.until_it_is("Draining on a").await;
    b.root.send("DELETE", &stray, "").await.ok();
    slow.complete().await;
    assert_contains(
        &mover.end().await.error(),
        "/registry/configmaps/default/stray has changed on shard \"b\"",
    );
    assert_eq!(pair.whereabouts().await, "Aborted on a");

    // A write on the origin before the seal is copied. What the destination's API server may change is put right.
    let slow = pair.slow_write("very-last").await;
    let mover = Mover::start(gate, "--to b --max-pause 30s");
    pair.until_it_is("Draining on a").await;
    a.root.merge_patch(&stray, json!({"data": {"on": "a"}})).await;
    let service = format!("{AGGREGATED}/v1.apps");
    b.root.merge_patch(&service, json!({"metadata": {"annotations": {"a": "b"}}})).await;
    slow.complete().await;
    assert_contains(&report(mover.end().await)["changedByDestination"].to_string(), "apiservices/v1.apps");
    assert!(b.root.get(&service).await.ok()["metadata"]["annotations"].is_null());
    assert_eq!(pair.alice.get(&stray).await.ok()["data"]["on"], "a");
}
