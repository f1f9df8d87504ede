//! Runs that must not end in a plain pass or in a finding, with shell scripts as controllers.

use serde_json::Value;
use tempfile::TempDir;

use super::Bench;
use crate::support::{assert_contains, gate::shardgate, kube::path_with_tools};

const WATCH: &str = r#"kubectl get configmap w --watch -o 'jsonpath={.data.size}{"\n"}'"#;
const WORKLOAD: &str = "version: 1
settle: 1s
steps: [patch: {object: configmaps/w, merge: {data: {size: '1'}}}]
setup:
  - apply: {apiVersion: v1, kind: ConfigMap, metadata: {name: w}, data: {size: '0'}}
";
const LABEL: &str = "{version: 1, kind: lost-answer, step: 1, write: {verb: patch, resource: configmaps, namespace: default, nth: 1}}";

/// Returns the JSON report, with the exit status as `status` and the text report as `text`.
async fn explore(more_setup: &str, flags: &str, script: &str) -> Value {
    let dir = TempDir::new().unwrap();
    std::fs::write(dir.path().join("w.yaml"), format!("{WORKLOAD}{more_setup}")).unwrap();
    std::fs::write(dir.path().join("p.yaml"), LABEL).unwrap();
    let mut command =
        shardgate(dir.path(), &format!("explore --workload w.yaml --json r.json {flags} -- sh -c"));
    let output =
        command.arg(script).env("PATH", path_with_tools()).env("HOME", dir.path()).output().await.unwrap();
    println!("{}{}", String::from_utf8_lossy(&output.stderr), String::from_utf8_lossy(&output.stdout));
    let mut report: Value = std::fs::read_to_string(dir.path().join("r.json")).unwrap().parse().unwrap();
    report["status"] = output.status.code().into();
    report["text"] = String::from_utf8(output.stdout).unwrap().into();
    report
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_run_that_goes_astray_is_repeated_and_what_also_happens_undisturbed_is_no_finding() {
    // After the references it goes astray once at its start, and then always in step 1, whatever is done to it.
    let script = format!(
        r#"echo >>runs; run=$(wc -l <runs)
        {WATCH} | while read -r size; do
            case $run-$size in [12]-* | [4-9]-0) seen=$size ;; *) seen=wrong ;; esac
            [ "$size" = "${{last:-}}" ] || kubectl label --overwrite configmap w "seen=$seen"; last=$size
        done"#
    );
    let report =
        explore("", "--jobs 1 --replay p.yaml --recover-within 2s --require-within 12s", &script).await;
    assert_eq!((&report["status"], &report["plans"][0]["result"]), (&0.into(), &"unsteady".into()));
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_reference_whose_writes_keep_failing_is_refused_with_the_whole_cause() {
    let webhook = "  - apply:
      - {apiVersion: v1, kind: Service, metadata: {name: hook}, spec: {ports: [port: 443]}}
      - apiVersion: admissionregistration.k8s.io/v1
        kind: ValidatingWebhookConfiguration
        metadata: {name: hook}
        webhooks:
          - name: a-webhook-with-a-long-name.of-an-operator-with-a-long-name.in-a-group-with-a-long-name.example.com
            admissionReviewVersions: [v1]
            sideEffects: None
            clientConfig: {service: {namespace: default, name: hook, path: /validate-a-group-with-a-long-name-v1-limitrange}}
            rules: [{apiGroups: [''], apiVersions: [v1], resources: [limitranges], operations: [CREATE]}]";
    let create = r#"echo '{"metadata": {"name": "l"}}' | kubectl create --raw /api/v1/namespaces/default/limitranges -f -"#;
    let script = format!("for _ in 1 2 3 4 5; do {create}; sleep 0.5; done; {WATCH}");
    let report = explore(webhook, "", &script).await;
    assert_eq!(report["status"], 2);
    let error = report["error"].as_str().unwrap();
    assert_contains(
        error,
        "COMMAND's request to create limitranges/l in default failed 5 times, last with 500",
    );
    assert_contains(error, "no Pod runs in a sandbox; give --operator");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_resource_is_read_in_its_stored_version_and_one_that_cannot_be_read_is_no_pass() {
    let definition = |stored: &str| {
        let schema = "served: true, schema: {openAPIV3Schema: {type: object}}";
        let versions =
            ["v1", "v2"].map(|name| format!("{{name: {name}, storage: {}, {schema}}}", name == stored));
        format!(
            "  - apply:
      apiVersion: apiextensions.k8s.io/v1
      kind: CustomResourceDefinition
      metadata: {{name: things.example.com}}
      spec:
        group: example.com
        names: {{kind: Thing, plural: things}}
        scope: Namespaced
        versions: [{}]
        conversion: {{strategy: Webhook, webhook: {{conversionReviewVersions: [v1], clientConfig: {{url: 'https://127.0.0.1:1'}}}}}}\n",
            versions.join(", ")
        )
    };
    let thing = "  - apply: {apiVersion: example.com/v1, kind: Thing, metadata: {name: t}}\n";
    let flags = "--without garbagecollector --replay p.yaml --recover-within 2s";
    // It drops a failed write to the Thing, which comes after its write to the ConfigMap.
    let script = format!(
        r#"{WATCH} | while read -r size; do [ "$size" = "${{last:-}}" ] && continue; last=$size
            kubectl label --overwrite configmap w "seen=$size" && kubectl label --overwrite things.v1.example.com t "seen=$size"
        done"#
    );
    let unconvertible = definition("v1") + thing + &definition("v2");
    let readable = definition("v1") + thing;
    let brief = format!("{flags} --require-within 15s");
    let (flawed, blind) =
        tokio::join!(explore(&readable, flags, &script), explore(&unconvertible, &brief, WATCH));
    assert_eq!(
        (&flawed["status"], &flawed["findings"][0]["resource"]),
        (&1.into(), &"things.example.com".into())
    );
    assert_eq!(blind["status"], 2);
    assert_contains(
        blind["error"].as_str().unwrap(),
        "things.example.com/default is written to, and cannot be compared",
    );
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_reference_that_keeps_logging_an_error_is_refused() {
    let script = format!(
        r#"for _ in $(seq 50); do echo '{{"error": "the label is missing"}}'; sleep 0.05; done; {WATCH}"#
    );
    let report = explore("", "", &script).await;
    assert_eq!(report["status"], 2);
    assert_contains(report["error"].as_str().unwrap(), "COMMAND logged `the label is missing` 50 times");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_denied_request_is_a_finding_without_a_workload_too_unless_it_is_allowed() {
    let bench = Bench::new("denied").await;
    let script = "kubectl delete configmap w --as nobody; kubectl get configmaps --watch";
    let scenario = "steps: [require: {match: {verbs: [watch]}}]";
    assert_eq!(bench.verdict(scenario, script).await, "1 forbidden");
    assert_eq!(bench.verdict(&format!("{scenario}\nallow: [forbidden]"), script).await, "0 forbidden");
}
