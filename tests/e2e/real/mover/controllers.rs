//! The real controller manager and scheduler carry on across a move to a server that is behind, back, and there again.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use super::{CONFIGMAPS, MOVE_PATIENCE, Mover, Pair, Writers, number, report};
use crate::matrix::client::launcher;
use crate::support::{
    assert_contains,
    etcd::Etcd,
    gate::Gate,
    http::Client,
    kube::{ApiServer, Kubectl, named, tool},
    pki::USERS,
    process::Background,
    within,
};

const DEFAULT: &str = "/api/v1/namespaces/default";
pub(super) const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/default/deployments";
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases";
/// The API server deletes an IPAddress of this age that it finds without its Service.
const REPAIR_AGE: Duration = Duration::from_secs(61);

/// A program of the control plane, through the gate and as its own user.
pub(super) fn component(gate: &Gate, name: &str, flags: &str) -> Background {
    let user = gate.client.certificate(USERS.client(&format!("system:{name}"), &[]));
    let kubeconfig = gate.path(&format!("{name}.kubeconfig"));
    std::fs::write(&kubeconfig, Kubectl::new(&user, "default").kubeconfig_text()).unwrap();
    let mut command = tokio::process::Command::new(tool(name));
    command.current_dir(gate.dir.path()).arg("--kubeconfig").arg(kubeconfig).arg("--secure-port=0");
    Background::start(command.args(flags.split_whitespace()), gate.path(&format!("{name}.log")))
}

/// The controller manager and the scheduler.
pub(super) fn control_plane(gate: &Gate) -> [Background; 2] {
    let as_controllers = "--use-service-account-credentials --service-account-private-key-file=service-account.key \
                          --controllers=*,-node-lifecycle-controller";
    // A test machine can stall for longer than the default 10 s, move or no move.
    let patient = "--leader-elect-lease-duration=60s --leader-elect-renew-deadline=40s";
    [
        component(gate, "kube-controller-manager", &format!("{as_controllers} {patient}")),
        component(gate, "kube-scheduler", patient),
    ]
}

/// `kubectl get -w`, and a loop over `Watch().stream()` in Python. Each prints the names of ConfigMaps, and never retries.
fn plain_watchers(files: &Kubectl) -> [Background; 2] {
    let mut python = tokio::process::Command::new(launcher("watch-loop"));
    python.env("KUBECONFIG", &files.kubeconfig).env("NAMESPACE", "default");
    [
        Background::start(&mut files.command("get configmaps -w"), files.path("kubectl.log")),
        Background::start(&mut python, files.path("python.log")),
    ]
}

fn storage(name: &str, size: &str) -> Value {
    let mut spec = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": name});
    spec[size] = json!({"storage": "1Gi"});
    json!({"metadata": {"name": name}, "spec": spec})
}

pub(super) async fn create_volume(root: &Client, name: &str) {
    let mut volume = storage(name, "capacity");
    volume["spec"]["hostPath"] = json!({"path": "/nowhere"});
    root.send("POST", "/api/v1/persistentvolumes", volume).await.ok();
    until_phase(root, &format!("/api/v1/persistentvolumes/{name}"), "Available").await;
}

/// Claims the volume `name`, and waits until the volume controller has bound it.
pub(super) async fn claim_volume(root: &Client, name: &str) {
    let mut claim = storage(name, "resources");
    claim["spec"]["resources"] = json!({"requests": {"storage": "1Gi"}});
    root.send("POST", &format!("{DEFAULT}/persistentvolumeclaims"), claim).await.ok();
    until_phase(root, &format!("{DEFAULT}/persistentvolumeclaims/{name}"), "Bound").await;
}

async fn until_phase(root: &Client, path: &str, phase: &str) {
    let what = format!("{path} to be {phase}");
    within(MOVE_PATIENCE, &what, async || root.get(path).await.ok()["status"]["phase"] == phase).await;
}

async fn scale_and_schedule(root: &Client, replicas: usize) {
    root.merge_patch(&format!("{DEPLOYMENTS}/web"), json!({"spec": {"replicas": replicas}})).await;
    within(MOVE_PATIENCE, "the Pods to be scheduled", async || {
        let scheduled = root.get(&format!("{DEFAULT}/pods?fieldSelector=spec.nodeName%3Dnode")).await.ok();
        scheduled["items"].as_array().unwrap().len() == replicas
    })
    .await;
}

pub(super) async fn create_workload(root: &Client) {
    let room = json!({"cpu": "8", "memory": "8Gi", "pods": "100"});
    let node = json!({"metadata": {"name": "node"}, "status": {"capacity": room, "allocatable": room}});
    root.send("POST", "/api/v1/nodes", node).await.ok();
    root.merge_patch("/api/v1/nodes/node", json!({"spec": {"taints": null}})).await;
    let (labels, containers) = (json!({"app": "web"}), json!([{"name": "web", "image": "web"}]));
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": containers}});
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    root.send("POST", DEPLOYMENTS, json!({"metadata": {"name": "web"}, "spec": spec})).await.ok();
    let owner = root.send("POST", CONFIGMAPS, named("owner")).await.ok();
    let reference =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": owner["metadata"]["uid"]});
    for child in 0..20 {
        let metadata = json!({"name": format!("child-{child}"), "ownerReferences": [reference]});
        root.send("POST", CONFIGMAPS, json!({"metadata": metadata})).await.ok();
    }
    scale_and_schedule(root, 2).await;
}

/// The resourceVersion of each object that a move must keep, by its name and UID.
async fn inventory(root: &Client) -> BTreeMap<String, u64> {
    let mut found = BTreeMap::new();
    let others =
        ["/apis/apps/v1/replicasets", "/apis/networking.k8s.io/v1/ipaddresses", "/api/v1/namespaces"];
    for path in ["configmaps", "pods", "services"]
        .map(|name| format!("{DEFAULT}/{name}"))
        .iter()
        .map(|p| &**p)
        .chain(others)
    {
        for item in root.get(path).await.ok()["items"].as_array().unwrap() {
            found.insert(
                format!("{path} {} {}", item["metadata"]["name"], item["metadata"]["uid"]),
                number(item),
            );
        }
    }
    found
}

/// The holders of both leaders' Leases, and when they last renewed them.
async fn leaders(root: &Client) -> [(Value, Value); 2] {
    let lease = async |name| root.get(&format!("{LEASES}/{name}")).await.ok()["spec"].take();
    [lease("kube-controller-manager").await, lease("kube-scheduler").await]
        .map(|spec| (json!([spec["holderIdentity"], spec["acquireTime"]]), spec["renewTime"].clone()))
}

/// Both programs lead by a Lease and were watching, and nothing else is held against them.
fn assert_names_the_control_plane(warnings: &Value, report: &Value) {
    assert_eq!(warnings.as_array().unwrap().len(), 2, "{warnings}");
    for name in ["kube-controller-manager", "kube-scheduler"] {
        assert_contains(&warnings.to_string(), &format!("it leads by Lease kube-system/{name};"));
        assert_contains(&report["watchers"].to_string(), &format!("\"user\":\"system:{name}\""));
    }
    assert_contains(&warnings.to_string(), " leader-election): ");
    assert_eq!((&report["phase"], &report["requests"]["refused"]), (&json!("Completed"), &json!(0)));
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd, kubectl and the Python client; run scripts/test"]
async fn the_control_plane_and_its_watches_carry_on_across_three_moves() {
    let on_tls = async { ApiServer::start_with(Etcd::start_on_mutual_tls().await, "").await };
    let (a, b) = tokio::join!(ApiServer::start(), on_tls);
    let pair = Pair::of(a, b).await;
    let (gate, root) = (&pair.gate, pair.gate.client.token("root-token"));
    let service = json!({"metadata": {"name": "old"}, "spec": {"type": "NodePort", "ports": [{"port": 80}]}});
    let service = root.send("POST", &format!("{DEFAULT}/services"), service).await.ok();
    let service_made = Instant::now();
    gate.run("raise a --above 4000 --config gate.json").await.ok();
    let mut programs = control_plane(gate);
    create_workload(&root).await;
    let moves = [("b", &pair.b, 4), ("a", &pair.a, 5), ("b", &pair.b, 6)];
    for (.., replicas) in moves {
        create_volume(&root, &format!("for-{replicas}")).await;
    }
    let files = Kubectl::new(&pair.alice, "default");
    let mut watchers = plain_watchers(&files);
    for watcher in &mut watchers {
        watcher.line_with("owner").await;
    }
    tokio::time::sleep_until((service_made + REPAIR_AGE).into()).await;
    assert!(number(&pair.b.root.get(CONFIGMAPS).await.ok()) < 4000, "the destination is not behind");

    let (writers, first_leaders) = (Writers::default(), leaders(&root).await);
    for (to, server, replicas) in moves {
        let (before, stale) =
            (inventory(&root).await, pair.alice.get(&format!("{CONFIGMAPS}/owner")).await.ok());
        let open = gate.metric("shardgate_open_watches").await;
        let arguments = format!("--to {to} --max-pause 30s");
        let moved =
            writers.around(&pair.alice, (4, Duration::from_millis(200)), Mover::run(gate, &arguments)).await;
        let moved = report(moved);
        assert_eq!((&moved["outcome"], &moved["warnings"]), (&json!("Moved"), &json!([])), "{moved}");
        assert!(moved["objects"].as_u64() > Some(200) && moved["bytes"].as_u64() > Some(50_000), "{moved}");
        assert!(moved["pauseMs"].as_u64() > Some(0), "{moved}");
        assert_names_the_control_plane(&moved["clientWarnings"], &moved["report"]);
        writers.assert_none_failed();
        writers.assert_none_lost(&server.root).await;
        let conflict = pair.alice.send("PUT", &format!("{CONFIGMAPS}/owner"), stale).await;
        assert_contains(&conflict.failure(409), "the object has been modified");

        claim_volume(&root, &format!("for-{replicas}")).await;
        scale_and_schedule(&root, replicas).await;
        // The garbage collector has caught up once it acts on a new deletion.
        let owner = root.send("POST", CONFIGMAPS, named("doomed")).await.ok();
        let reference = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "doomed", "uid": owner["metadata"]["uid"]});
        root.send(
            "POST",
            CONFIGMAPS,
            json!({"metadata": {"name": "orphan", "ownerReferences": [reference]}}),
        )
        .await
        .ok();
        root.send("DELETE", &format!("{CONFIGMAPS}/doomed"), "").await.ok();
        let orphan = format!("{CONFIGMAPS}/orphan");
        within(MOVE_PATIENCE, "garbage collection", async || root.get(&orphan).await.code == 404).await;

        within(MOVE_PATIENCE, "the report to show every watcher back", async || {
            let text = gate.run("migration report team").await.ok();
            text.contains("carried, within") && !text.contains("not yet")
        })
        .await;
        let carried =
            gate.admin.get("/v1/clusters/team/report").await.ok()["requests"]["carried"].as_f64().unwrap();
        println!("to {to}: {carried} of {open} watches went on");
        assert!(open > 70.0 && carried >= 0.95 * open, "{}", gate.run("migration report team").await.ok());
        root.send("POST", CONFIGMAPS, named(&format!("after-{replicas}"))).await.ok();
        for watcher in &mut watchers {
            watcher.line_with(&format!("after-{replicas}")).await;
        }
        let (after, floor) = (inventory(&server.root).await, moved["floor"].as_u64().unwrap());
        for (object, version) in before {
            assert!(
                version <= floor && after.get(&object) > Some(&floor),
                "{object}: {version}, {:?}",
                after.get(&object)
            );
        }
        assert_eq!(root.get(&format!("{DEFAULT}/services/old")).await.ok()["spec"], service["spec"]);
        let thief = json!({"metadata": {"name": "thief"}, "spec": {"clusterIP": service["spec"]["clusterIP"], "ports": [{"port": 80}]}});
        assert_contains(
            &root.send("POST", &format!("{DEFAULT}/services"), thief).await.failure(422),
            "already allocated",
        );

        let after_move = leaders(&root).await;
        within(MOVE_PATIENCE, "both leaders to renew", async || {
            leaders(&root).await.iter().zip(&after_move).all(|(now, earlier)| now.1 != earlier.1)
        })
        .await;
        assert_eq!(
            leaders(&root).await.map(|(holder, _)| holder),
            first_leaders.clone().map(|(holder, _)| holder)
        );
    }
    for program in programs.iter_mut().chain(&mut watchers) {
        assert!(program.child.try_wait().unwrap().is_none(), "{}", program.output());
    }
}
