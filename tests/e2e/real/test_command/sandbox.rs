//! `shardgate sandbox`, and `test --sandbox`.

use std::{os::unix::fs::PermissionsExt, path::Path};

use tempfile::TempDir;

use crate::support::{
    assert_contains,
    gate::shardgate,
    kube::{Kubectl, path_with_tools},
    process::{Background, run},
    until,
};

/// Starts shardgate with `dir/my tmp` as its folder for temporary files.
fn start(dir: &Path, arguments: &[&str]) -> Background {
    std::fs::create_dir(dir.join("my tmp")).unwrap();
    let mut command = shardgate(dir, "");
    command.args(arguments).env("TMPDIR", dir.join("my tmp")).env("PATH", path_with_tools()).env("HOME", dir);
    Background::start(&mut command, dir.join("out"))
}

/// The temporary files of `start`, and the names of the processes that have inherited its variable.
fn leftovers(dir: &Path) -> Vec<String> {
    let read = |process: &Path, name| {
        String::from_utf8_lossy(&std::fs::read(process.join(name)).unwrap_or_default()).into_owned()
    };
    let entries = |dir: &Path| Vec::from_iter(dir.read_dir().unwrap().map(|entry| entry.unwrap().path()));
    let variable = format!("TMPDIR={}/my tmp", dir.display());
    let processes = entries(Path::new("/proc"))
        .into_iter()
        .filter(|process| read(process, "environ").contains(&variable));
    let files = entries(&dir.join("my tmp")).into_iter().map(|file| file.display().to_string());
    processes.map(|process| read(&process, "comm").trim().to_owned()).chain(files).collect()
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn pods_run_and_go_claims_bind_and_grow_and_ctrl_c_leaves_nothing() {
    let dir = TempDir::new().unwrap();
    let mut sandbox = start(dir.path(), &["sandbox", "--without", "deployment"]);
    let line = sandbox.line_with("export KUBECONFIG=").await;
    let kubectl = Kubectl::using(Path::new(line.split_once('=').unwrap().1.trim().trim_matches('\'')));
    assert_contains(&sandbox.output(), kubectl.kubeconfig_text().trim());
    let workload: serde_json::Value =
        serde_saphyr::from_str(include_str!("../../../../workloads/apps.yaml")).unwrap();
    let objects =
        serde_json::json!({"apiVersion": "v1", "kind": "List", "items": workload["steps"][0]["apply"]});
    std::fs::write(kubectl.path("objects.json"), objects.to_string()).unwrap();
    for arguments in [
        "create -f objects.json",
        "wait statefulset/db replicaset/cache --for jsonpath={.status.readyReplicas}",
        "wait statefulset/db --for jsonpath={.status.readyReplicas}=2",
        "wait job/import --for condition=Complete",
        r#"patch pvc data-db-0 -p {"spec":{"resources":{"requests":{"storage":"2Gi"}}}}"#,
        "wait pvc/data-db-0 --for jsonpath={.status.capacity.storage}=2Gi",
        "delete statefulset db --cascade=foreground",
        "delete pvc --all",
    ] {
        kubectl.run(arguments).await.ok();
    }
    until("the volumes to go", async || kubectl.run("get pv -o name").await.ok().is_empty()).await;
    assert_eq!(kubectl.run("get replicasets -o name").await.ok(), "replicaset.apps/cache\n");

    check_what_an_operator_reads(&kubectl).await;
    check_that_services_lead_nowhere(&kubectl).await;

    assert!(leftovers(dir.path()).contains(&"etcd".into()));
    sandbox.signal("INT");
    assert_eq!((sandbox.exit_code().await, leftovers(dir.path())), (Some(0), vec![]));
}

async fn check_what_an_operator_reads(kubectl: &Kubectl) {
    let objects = "{apiVersion: v1, kind: List, items: [
        {apiVersion: v1, kind: Pod, metadata: {name: p}, spec: {
            readinessGates: [conditionType: example.com/open],
            initContainers: [{name: init, image: i}, {name: sidecar, image: i, restartPolicy: Always}],
            containers: [{name: c, image: i}]}},
        {apiVersion: apps/v1, kind: DaemonSet, metadata: {name: d}, spec: {selector: {matchLabels: {a: d}}, template: {
            metadata: {labels: {a: d}}, spec: {nodeSelector: {kubernetes.io/arch: amd64}, containers: [{name: c, image: i}]}}}}]}";
    std::fs::write(kubectl.path("pods.yaml"), format!("---\n{objects}")).unwrap();
    for arguments in [
        "create -f pods.yaml",
        "wait daemonset/d --for jsonpath={.status.numberReady}=1",
        "wait pod/p --for condition=ContainersReady",
        "wait pod/p --for condition=Ready=false --timeout 0",
        "wait pod/p --for jsonpath={.status.initContainerStatuses[0].state.terminated} --timeout 0",
        "wait pod/p --for jsonpath={.status.initContainerStatuses[1].state.running} --timeout 0",
        r#"patch pod p --subresource status -p {"status":{"conditions":[{"type":"example.com/open","status":"True"}]}}"#,
        "wait pod/p --for condition=Ready",
        "wait pod/p --for condition=example.com/open --timeout 0",
    ] {
        kubectl.run(arguments).await.ok();
    }
    assert_eq!(kubectl.run("logs p -c c").await.ok(), "");
    assert_eq!(kubectl.run("exec p -c c -- false").await.ok(), "");
    assert_eq!(kubectl.run("exec p -c c --stdin -- cat").await.ok(), "");
    assert_contains(&kubectl.run("attach p -c c").await.error(), "no container runs in a sandbox");
}

/// The proxy's own refusals show that the API server has not dialled these addresses itself.
async fn check_that_services_lead_nowhere(kubectl: &Kubectl) {
    kubectl.run("create service clusterip inside --tcp 443").await.ok();
    for (target, cause) in [
        (
            serde_json::json!({"service": {"namespace": "default", "name": "inside"}}),
            "no Pod runs in a sandbox",
        ),
        (serde_json::json!({"url": "https://hook.invalid"}), "a sandbox reaches nothing beyond loopback"),
    ] {
        let rule = serde_json::json!({"apiGroups": [""], "apiVersions": ["v1"], "resources": ["secrets"], "operations": ["CREATE"]});
        let webhooks = serde_json::json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": "ValidatingWebhookConfiguration",
            "metadata": {"name": "hook"},
            "webhooks": [{"name": "a.b.c", "admissionReviewVersions": ["v1"], "sideEffects": "None", "clientConfig": target, "rules": [rule]}],
        });
        std::fs::write(kubectl.path("hook.json"), webhooks.to_string()).unwrap();
        kubectl.run("apply -f hook.json").await.ok();
        until(cause, async || {
            kubectl.run("create secret generic s --dry-run=server").await.stderr.contains(cause)
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_killed_test_leaves_neither_its_sandbox_nor_command() {
    let dir = TempDir::new().unwrap();
    let script = "kubectl get nodes -o name; trap '' TERM PIPE; exec sleep 600";
    let mut test =
        start(dir.path(), &["test", "--sandbox", "--scenario", "migration", "--", "sh", "-c", script]);
    test.line_with("node/sandbox").await;
    until("COMMAND to sleep", async || leftovers(dir.path()).contains(&"sleep".into())).await;
    assert!(leftovers(dir.path()).contains(&"kube-apiserver".into()));
    test.signal("KILL");
    until("everything to go", async || leftovers(dir.path()).is_empty()).await;
}

#[tokio::test]
async fn a_program_that_is_missing_old_or_failing_is_named() {
    let dir = TempDir::new().unwrap();
    let error = async || {
        run(shardgate(dir.path(), "sandbox").env("PATH", "").env("KUBEBUILDER_ASSETS", dir.path()))
            .await
            .error()
    };
    let install = |name: &str, script: &str| {
        std::fs::write(dir.path().join(name), format!("#!/bin/sh\n{script}")).unwrap();
        std::fs::set_permissions(dir.path().join(name), PermissionsExt::from_mode(0o755)).unwrap();
    };
    assert_contains(
        &error().await,
        "kube-apiserver is neither in KUBEBUILDER_ASSETS nor on PATH. Get them with",
    );
    install("kube-apiserver", "echo Kubernetes v1.17.4");
    // The first failure is tried again, so only the second is told.
    install("etcd", "[ -e failed ] || { : >failed; exit 3; }; echo the disk is full; exit 4");
    assert_contains(&error().await, "is of Kubernetes 1.17, and a sandbox needs programs of 1.18 or later");
    install("kube-apiserver", "echo Kubernetes v1.18.0");
    assert_contains(
        &error().await,
        "the sandbox's etcd ended with exit status: 4. It last wrote:\n    the disk is full",
    );
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn reference_runs_never_agree_on_a_version_by_chance() {
    let dir = TempDir::new().unwrap();
    let step = "apply: {apiVersion: v1, kind: ConfigMap, metadata: {name: w}}";
    std::fs::write(dir.path().join("w.yaml"), format!("{{version: 1, steps: [{step}], settle: 100ms}}"))
        .unwrap();
    let script = "kubectl get namespace default -o jsonpath='{.metadata.resourceVersion} ' >> versions; kubectl get pods --watch";
    let mut explore =
        start(dir.path(), &["explore", "--jobs", "1", "--workload", "w.yaml", "--", "sh", "-c", script]);
    explore.line_with("COMMAND changed nothing").await;
    assert_eq!((explore.exit_code().await, leftovers(dir.path())), (Some(2), vec![]));
    let versions = std::fs::read_to_string(dir.path().join("versions")).unwrap();
    let versions = Vec::from_iter(versions.split_whitespace().map(|version| version.parse::<u64>().unwrap()));
    // The server creates its first objects in no fixed order.
    assert!(versions[1] >= versions[0] + 50, "{versions:?}");
}
