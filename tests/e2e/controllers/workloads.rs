//! `shardgate test --workload` on real controllers: twins with and without a flaw that only the state shows, and the stock
//! controllers of Kubernetes.

use std::{path::Path, process::Stdio};

use futures_util::future::join_all;
use serde_json::Value;
use tokio::process::Command;

use crate::{
    matrix::client::launcher,
    support::{
        gate::shardgate,
        http::Client,
        kube::{ApiServer, Kubectl, path_with_tools, tool},
    },
};

const WORKLOADS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/workloads");
const STOCK: &str = "deployment,replicaset,statefulset,job";
const EXTRA_PODS: &str = "extra Pods of the Job";
const SHORT_OUTAGE: &str = "version: 1
steps: [fault: {match: {verbs: [list, watch]}, respond: {code: 503}}, fired: {}, sleep: 4s]";

/// Runs the command, which writes `r.json` in `dir`. Returns that report, and a line for each scenario that names what it found.
async fn verdicts(mut command: Command, dir: &Path) -> (Value, Vec<String>) {
    let output =
        command.env("PATH", path_with_tools()).env("HOME", dir).stdin(Stdio::null()).output().await.unwrap();
    println!("{}", String::from_utf8_lossy(&output.stdout));
    let report: Value = serde_json::from_slice(&std::fs::read(dir.join("r.json")).unwrap()).unwrap();
    let lines = report["scenarios"].as_array().unwrap().iter().map(|scenario| {
        let found = report["findings"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|finding| finding["scenario"] == scenario["name"]);
        let mut kinds = Vec::from_iter(found.map(|finding| finding["kind"].as_str().unwrap()));
        kinds.sort_unstable();
        kinds.dedup();
        scenario["error"]
            .as_str()
            .map_or_else(|| if kinds.is_empty() { "passed".into() } else { kinds.join(", ") }, String::from)
    });
    let lines = lines.collect();
    (report, lines)
}

/// As an ordinary user, on a server that other tests use meanwhile.
async fn copy(client: &str, twin: &str, scenario: &str, has_workload: bool) -> (Value, String) {
    let (launcher_name, controller) = client.split_once(' ').unwrap();
    let server = ApiServer::shared(0).await;
    let namespace = format!("{controller}-{twin}-{has_workload}");
    server.create_namespace(&namespace).await;
    let files = Kubectl::new(&Client::new(&server.url).token("alice-token"), &namespace);
    std::fs::write(files.path("short-outage"), SHORT_OUTAGE).unwrap();
    let flags = format!("test --json r.json --log log --recover-within 15s --scenario {scenario}");
    let mut command = shardgate(&files.path(""), &flags);
    if has_workload {
        command.arg("--workload").arg(format!("{WORKLOADS}/copies.yaml"));
    } else {
        files.run("create configmap w").await.ok();
        files.run("label configmap w copy=yes").await.ok();
    }
    command.arg("--").arg(launcher(launcher_name)).args([controller, twin]);
    command.env("KUBECONFIG", &files.kubeconfig).env("NAMESPACE", &namespace);
    let (report, mut lines) = verdicts(command, &files.path("")).await;
    (report, lines.remove(0))
}

#[tokio::test]
#[ignore = "needs real API servers and client libraries; run scripts/test"]
async fn each_flawed_twin_gets_its_finding_and_each_mended_twin_passes() {
    let cases = [
        ("controller dropped-write", "write-outage", false, "abandoned-write"),
        ("controller dropped-write", "write-outage", true, "abandoned-write, end-state-differs"),
        ("controller dead-worker", "short-outage", true, "end-state-differs, stopped-reacting"),
        ("copier second-child", "lost-response", true, "end-state-differs"),
        ("copier recreate", "conflicts", true, "needless-change"),
    ];
    let runs = cases.iter().flat_map(|(client, scenario, has_workload, _)| {
        ["flawed", "mended"].map(|twin| Box::pin(copy(client, twin, scenario, *has_workload)))
    });
    let (reports, found): (Vec<_>, Vec<_>) = join_all(runs).await.into_iter().unzip();
    assert_eq!(found, cases.map(|(.., finding)| [finding, "passed"]).concat());

    // The last step heals what the outage left behind, so only the comparison before it shows that.
    let findings = reports[2]["findings"].as_array().unwrap();
    let messages =
        findings.iter().filter(|each| each["kind"] == "end-state-differs").map(|each| &each["message"]);
    assert_eq!(
        Vec::from_iter(messages),
        ["before the last step, configmaps/dropped-write-flawed-true/w-copy is missing"]
    );
    assert_eq!(
        reports[6]["findings"][0]["differences"][0]["object"],
        "configmaps/second-child-flawed-true/w-copy-*"
    );
}

/// Each of the `scenarios` in a new sandbox, whose own controller manager leaves the four controllers to COMMAND.
async fn stock(scenarios: &str) -> Vec<String> {
    let dir = tempfile::TempDir::new().unwrap();
    let flags = format!(
        r#"test --sandbox --without {STOCK} --json r.json --log log --object deployments.apps/web --status {{"replicas":7}} --scenario {}"#,
        scenarios.replace(' ', " --scenario ")
    );
    let mut command = shardgate(dir.path(), &flags);
    command
        .args(["--workload", &format!("{WORKLOADS}/apps.yaml"), "--"])
        .arg(tool("kube-controller-manager"));
    command.args(["--kubeconfig={kubeconfig}", "--secure-port=0", "--controllers", STOCK]);
    let (report, mut lines) = verdicts(command, dir.path()).await;
    // A true finding, which docs/figures.md explains. It comes by chance, when Jobs are watched later than Pods.
    let is_of_job = |finding: &&Value| finding["message"].as_str().unwrap().contains("/default/import");
    for (scenario, line) in scenarios.split(' ').zip(&mut lines) {
        let mut findings =
            report["findings"].as_array().unwrap().iter().filter(|finding| finding["scenario"] == scenario);
        if scenario.contains("watch")
            && line == "end-state-differs"
            && findings.all(|finding| is_of_job(&finding))
        {
            *line = EXTRA_PODS.into();
        }
    }
    lines
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kube-controller-manager; run scripts/test"]
async fn each_stock_controller_passes_after_lost_answers() {
    assert_eq!(stock("lost-response").await, ["passed"]);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kube-controller-manager; run scripts/rehearse"]
async fn table_of_stock_controllers() {
    let groups = [
        "list-outage migration throttling status-only",
        "expired-watch watch-drops write-outage lost-response conflicts lease-hang",
    ];
    let found = join_all([groups; 3].concat().into_iter().map(stock)).await.concat();
    let scenarios = Vec::from_iter(groups.iter().flat_map(|group| group.split(' ')));
    for (index, scenario) in scenarios.iter().enumerate() {
        let runs = Vec::from_iter(found.iter().skip(index).step_by(scenarios.len()).map(String::as_str));
        println!("| `{scenario}` | {} |", runs.join(" / "));
    }
    assert!(found.len() == 30 && found.iter().all(|line| line == "passed" || line == EXTRA_PODS));
}
