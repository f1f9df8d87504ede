//! Runs that share a sandbox one after the other, or a machine side by side.

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{assert_contains, gate::shardgate, kube::path_with_tools};

const WATCH: &str = r#"kubectl get configmap w --watch -o 'jsonpath={.data.size}{"\n"}'"#;
const WORKLOAD: &str = "version: 1
settle: 1s
setup:
  - apply: {apiVersion: v1, kind: ConfigMap, metadata: {name: w}, data: {size: '0'}}
  - apply: {apiVersion: v1, kind: Secret, metadata: {name: doomed}}
steps:
  - patch: {object: configmaps/w, merge: {data: {size: '1'}}}
  - delete: secrets/doomed";

/// Returns the JSON report, with the exit status as `status` and standard error as `progress`.
async fn play(dir: &TempDir, arguments: &str, script: &str) -> Value {
    std::fs::write(dir.path().join("w.yaml"), WORKLOAD).unwrap();
    let mut command = shardgate(dir.path(), &format!("{arguments} --json r.json -- sh -c"));
    let output =
        command.arg(script).env("PATH", path_with_tools()).env("HOME", dir.path()).output().await.unwrap();
    let progress = String::from_utf8(output.stderr).unwrap();
    println!("{progress}{}", String::from_utf8_lossy(&output.stdout));
    let mut report: Value = std::fs::read_to_string(dir.path().join("r.json")).unwrap().parse().unwrap();
    report["status"] = output.status.code().into();
    report["progress"] = progress.into();
    report
}

/// Ends if a copy of itself is running, as a program with a fixed port does.
const ALONE: &str = "exec 9>lock; flock --nonblock 9 || exit 1";

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_plan_sees_nothing_of_an_earlier_one_and_a_command_with_a_fixed_port_gets_one_job() {
    let dir = TempDir::new().unwrap();
    // It notes which cluster it is in and what it finds there, and then changes things that are not compared too.
    let script = format!(
        r#"{ALONE}
        kubectl get namespace/default -o 'jsonpath={{.metadata.uid}} ' >>seen
        kubectl get --ignore-not-found secret/doomed configmap/w namespace/litter -o 'jsonpath={{.items[*].metadata.name}} {{.items[*].data}}{{"\n"}}' >>seen
        kubectl create namespace litter
        {WATCH} | while read -r size; do until kubectl label --overwrite configmap w "seen=$size"; do :; done; done"#
    );
    let report = play(&dir, "explore --workload w.yaml --kinds lost-answer", &script).await;
    assert_eq!((&report["status"], &report["kinds"]["lost-answer"]["run"]), (&0.into(), &3.into()));
    assert_contains(report["progress"].as_str().unwrap(), "going on with one job");
    let seen = std::fs::read_to_string(dir.path().join("seen")).unwrap();
    let starts = Vec::from_iter(seen.lines().rev().take(3).map(|line| line.split_once(' ').unwrap()));
    assert_eq!(starts, [(starts[0].0, r#"doomed w {"size":"0"}"#); 3]);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn scenarios_run_side_by_side_and_one_whose_command_met_a_copy_of_itself_runs_again_alone() {
    let dir = TempDir::new().unwrap();
    // The sleep makes sure that the two overlap.
    std::fs::write(
        dir.path().join("s.yaml"),
        "version: 1\nsteps: [require: {match: {verbs: [watch]}}, sleep: 15s]",
    )
    .unwrap();
    let script = format!("{ALONE}; kubectl get configmaps --watch");
    let report = play(&dir, "test --sandbox --scenario s.yaml --scenario s.yaml", &script).await;
    assert_eq!((&report["status"], report["scenarios"].as_array().unwrap().len()), (&0.into(), 2));
    assert_eq!(report["progress"].as_str().unwrap().matches("playing that alone").count(), 1);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn all_scenarios_are_those_that_apply_and_none_is_no_pass() {
    let bench = super::Bench::new("all").await;
    let arguments =
        format!("test --scenario all --require-within 1ms --kubeconfig {}", bench.files.kubeconfig.display());
    let report = play(&TempDir::new().unwrap(), &arguments, "exec sleep 600").await;
    let verdicts =
        Vec::from_iter(report["scenarios"].as_array().unwrap().iter().map(|each| &each["verdict"]));
    assert_eq!((&report["status"], verdicts), (&2.into(), vec![&Value::from("skipped"); 9]));
}
