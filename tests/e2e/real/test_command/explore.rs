//! `shardgate explore` with shell scripts as controllers. `exploring` has the real ones.

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{gate::shardgate, kube::path_with_tools};

const WORKLOAD: &str = "version: 1
setup: [apply: {apiVersion: v1, kind: ConfigMap, metadata: {name: w}, data: {size: '0'}}]
steps: [patch: {object: configmaps/w, merge: {data: {size: '1'}}}]";

/// Returns the plan's result, and the codes or events with which the gate answered for it.
async fn replay(plan: &str, script: &str) -> (Value, Vec<String>) {
    let dir = TempDir::new().unwrap();
    std::fs::write(dir.path().join("w.yaml"), WORKLOAD).unwrap();
    std::fs::write(dir.path().join("p.yaml"), format!("{{version: 1, step: 1, {plan}}}")).unwrap();
    let flags = "--workload w.yaml --replay p.yaml --recover-within 3s --json r.json --requests requests";
    let mut command = shardgate(dir.path(), &format!("explore {flags} -- sh -c"));
    let output =
        command.arg(script).env("PATH", path_with_tools()).env("HOME", dir.path()).output().await.unwrap();
    println!("{}{}", String::from_utf8_lossy(&output.stderr), String::from_utf8_lossy(&output.stdout));
    let read = |name: &str| std::fs::read_to_string(dir.path().join(name)).unwrap();
    let requests = Vec::from_iter(read("requests").lines().map(|line| line.parse::<Value>().unwrap()));
    let disturbed = requests.iter().filter(|request| request["faults"][0] == "plan");
    let answers = disturbed.map(|request| request["answer"].as_str().unwrap().to_owned());
    (read("r.json").parse::<Value>().unwrap()["plans"][0]["result"].take(), answers.collect())
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_failure_spares_the_writes_that_change_nothing() {
    // It never repeats a write that has failed, and first writes what is already there.
    let script = r#"label() { kubectl patch configmap w -p "{\"metadata\": {\"labels\": {\"seen\": \"$1\"}}}"; }
        kubectl get configmap w --watch -o 'jsonpath={.data.size}{"\n"}' | while read -r size; do
            [ "$size" = "${last:-}" ] || { label 0; label "$size"; }; last=$size
        done"#;
    let plan = "kind: failed-write, write: {verb: patch, resource: configmaps, namespace: default, nth: 1}";
    assert_eq!(replay(plan, script).await, ("failed".into(), vec!["500 (fault plan)".into(); 2]));
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn missed_events_never_come_and_a_command_that_ends_is_started_again() {
    // As the official Python client does, it tries its old version once more. It then ends with status 0.
    let script = r#"set -- $(kubectl get configmap w -o 'jsonpath={.data.size}')
        kubectl label --overwrite configmap w "seen=$1"
        version=$(kubectl get configmap w -o 'jsonpath={.metadata.resourceVersion}')
        for try in 1 2; do
            kubectl get --raw "/api/v1/namespaces/default/configmaps?watch=1&resourceVersion=$version" |
                while read -r event; do case $event in *'"size":"1"'*) kubectl label --overwrite configmap w seen=1 ;; esac; done
        done"#;
    let (result, answers) = replay("kind: missed", script).await;
    assert_eq!((result, answers.len()), ("passed".into(), 1));
    assert!(answers[0].contains("ERROR 410"), "{answers:?}");
}
