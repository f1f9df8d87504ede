//! Workloads on an existing cluster, with shell scripts as controllers. `workloads` has the real controllers.

use serde_json::json;

use super::Bench;
use crate::support::{assert_contains, process::run};

const LEADER: &str = "control-plane.alpha.kubernetes.io/leader";
/// Prints each value that `w` has.
const WATCH: &str = r#"kubectl get configmap w --watch -o 'jsonpath={.data.size}{"\n"}'"#;
const OUTAGE: &str = "fault: {match: {verbs: [patch], locks: false}, respond: {code: 500}}";

/// A bench with a workload that changes `w` twice, and has these further keys and objects.
async fn bench_with(name: &str, more: &str, objects: &str) -> Bench {
    let bench = Bench::new(name).await;
    let objects = format!(
        "apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: w}}\ndata: {{size: '0'}}\n---\n{objects}"
    );
    std::fs::write(bench.files.path("objects.yaml"), objects).unwrap();
    let patch = |size| format!("patch: {{object: configmaps/w, merge: {{data: {{size: '{size}'}}}}}}");
    let reset = "reset: [delete: configmaps/w, delete: secrets/s, delete: absent.example.com/a]";
    let workload = format!(
        "version: 1\n{reset}\nsetup: [apply: objects.yaml]\nsteps: [{}, {}]\n{more}",
        patch(1),
        patch(2)
    );
    std::fs::write(bench.files.path("w.yaml"), workload).unwrap();
    bench
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn settling_waits_for_the_leader_of_a_configmap_lock_and_no_report_shows_a_secret() {
    let objects = format!(
        "{{apiVersion: v1, kind: ConfigMap, metadata: {{name: lock, annotations: {{{LEADER}: other}}}}}}
---
{{apiVersion: v1, kind: Secret, metadata: {{name: s}}}}"
    );
    let bench = bench_with("lock", "settle: 1500ms", &objects).await;
    // It watches while it waits to lead, for longer than `settle`, and then renews more often than that.
    let script = format!(
        r#"kubectl get configmap lock; kubectl get secrets --watch & sleep 3
        while kubectl annotate --overwrite configmap lock {LEADER}=$(date +%s%N); do sleep 1; done &
        {WATCH} | while read -r size; do kubectl patch secret s -p "{{\"stringData\": {{\"k\": \"password-$size\"}}}}"; done"#
    );
    let scenario = format!(
        "recoverWithin: 1s\nsteps: [require: {{match: {{resources: [secrets], verbs: [patch]}}}}, sleep: 500ms, {OUTAGE}, work]"
    );
    let mut command = bench.command("--workload w.yaml", &scenario, &script);
    let output = command.output().await.unwrap();
    let result = bench.result();
    let printed = String::from_utf8(output.stdout).unwrap();
    let kinds = Vec::from_iter(result["findings"].as_array().unwrap().iter().map(|finding| &finding["kind"]));
    assert_eq!(kinds, ["abandoned-write", "end-state-differs"], "{printed}");
    let hidden = "(a Secret's value)";
    let difference =
        json!({"object": "secrets/bench-lock/s", "path": "/data/k", "expected": hidden, "found": hidden});
    assert_eq!(result["findings"][1]["differences"], json!([difference]));
    for report in ["r.json", "r.xml", "r.html"].map(|name| bench.read(name)).into_iter().chain([printed]) {
        assert!(
            report.contains("/data/k") && !report.contains("password-") && !report.contains("cGFzc3dvcmQt"),
            "{report}"
        );
    }
    let renewals = Vec::from_iter(
        bench.requests().into_iter().filter(|each| each["name"] == "lock" && each["verb"] == "patch"),
    );
    assert!(renewals.len() > 9 && renewals.iter().all(|renewal| renewal["code"] != 500), "{renewals:?}");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_controller_that_never_settles_is_told_so_unless_the_change_is_ignored() {
    let bench = bench_with("restless", "settle: 1s", "").await;
    let script = format!(
        r#"{WATCH} & kubectl proxy --unix-socket api & while sleep 0.1; do
        curl -s --unix-socket api -X PATCH -H 'Content-Type: application/merge-patch+json' -o /dev/null \
          -d "{{\"data\": {{\"beat\": \"$(date +%N)\"}}}}" http://localhost/api/v1/namespaces/$NAMESPACE/configmaps/w; done"#
    );
    let flags = "--workload w.yaml --require-within 10s";
    let script = format!("rm -f api; {script}");
    assert_eq!(bench.verdict_with(flags, "steps: [sleep: 1ms]", &script).await, "2");
    let error = bench.result()["scenarios"][0]["error"].to_string();
    assert!(error.contains("never settles") && error.contains("configmaps/bench-restless/w"), "{error}");

    let ignoring = bench.read("w.yaml") + "\nignore: [{resource: configmaps, path: /data/beat}]";
    std::fs::write(bench.files.path("w.yaml"), ignoring).unwrap();
    assert_eq!(bench.verdict_with(flags, "steps: [sleep: 1ms]", &script).await, "0");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_run_without_faults_that_fails_is_no_finding() {
    let bench = bench_with("no-reference", "settle: 100ms", "").await;
    for (script, reason) in
        [("exit 3", "without faults, COMMAND ended with exit status: 3"), ("true", "test --once")]
    {
        let finished = run(&mut bench.command("--workload w.yaml", "steps: [sleep: 1ms]", script)).await;
        assert_eq!(finished.code, Some(2));
        assert_contains(&finished.stdout, reason);
    }
    let invalid = "{apiVersion: v1, kind: Secret, metadata: {name: s}, data: {k: 'hunter22 is no base64'}}";
    std::fs::write(bench.files.path("objects.yaml"), invalid).unwrap();
    let printed = run(&mut bench.command("--workload w.yaml", "steps: [sleep: 1ms]", "true")).await.stdout;
    assert!(
        printed.contains("step 1 of setup (apply Secret s)") && !printed.contains("hunter22"),
        "{printed}"
    );
    // The server answers this one with a 500, which no retry would mend.
    let malformed = "{apiVersion: v1, kind: Secret, metadata: {name: s}, stringData: [hunter22]}";
    std::fs::write(bench.files.path("objects.yaml"), malformed).unwrap();
    let printed = run(&mut bench.command("--workload w.yaml", "steps: [sleep: 1ms]", "true")).await.stdout;
    assert!(printed.contains("has the wrong type") && !printed.contains("hunter22"), "{printed}");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_copy_of_an_ignored_secret_is_not_shown_and_endless_change_after_a_fault_is_a_difference() {
    let objects =
        "{apiVersion: v1, kind: Secret, metadata: {name: s}, stringData: {a: password-0, b: password-1}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: copy}, data: {k: none}}";
    let scenario = format!(
        "recoverWithin: 2s\nsteps: [require: {{match: {{verbs: [patch]}}}}, sleep: 500ms, {OUTAGE}, work]"
    );
    let copy = r#"kubectl patch configmap copy -p "{\"data\": {\"k\": \"password-$size\"}}""#;
    let first_difference = async |name, script: String| {
        let bench = bench_with(name, "settle: 1500ms\nignore: [resource: secrets]", objects).await;
        bench.command("--workload w.yaml", &scenario, &script).output().await.unwrap();
        let result = bench.result();
        let differences =
            result["findings"].as_array().unwrap().iter().map(|finding| &finding["differences"][0]);
        differences.into_iter().find(|difference| difference.is_object()).unwrap_or(&result).clone()
    };
    let dropped = first_difference("copied", format!("{WATCH} | while read -r size; do {copy}; done")).await;
    assert_eq!([&dropped["expected"], &dropped["found"]], ["(a Secret's value)"; 2], "{dropped}");
    // Annotations with `revision` are history, so every state that it passes through is the reference's.
    let churn = "while kubectl annotate --overwrite configmap copy revision=$(date +%s%N); do :; done";
    let script = format!(
        "{WATCH} | while read -r size; do {copy} || {{ until {copy}; do sleep 1; done; {churn} & }}; done"
    );
    assert_eq!(first_difference("churning", script).await["found"], "still changing");
}
