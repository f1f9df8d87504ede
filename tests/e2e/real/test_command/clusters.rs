//! A kubeconfig that names a kcp workspace, and further clusters.

use serde_json::json;

use super::Bench;
use crate::support::{
    http::Client,
    kube::{Kubectl, Site},
};

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_workspace_keeps_its_path_and_its_virtual_workspaces_lead_through_the_gate() {
    // A gate before a plain API server serves `/clusters/team` as kcp would.
    let (bench, site) = tokio::join!(Bench::new("workspace"), Site::new());
    site.a.install("apis.kcp.io", "v1alpha1", "APIExportEndpointSlice", "Cluster").await;
    let (slices, url) = ("/apis/apis.kcp.io/v1alpha1/apiexportendpointslices", &site.gate.client.url);
    let slice = json!({"apiVersion": "apis.kcp.io/v1alpha1", "kind": "APIExportEndpointSlice", "metadata": {"name": "s"}, "url": format!("{url}/services/x")});
    site.a.root.send("POST", slices, slice).await.ok();
    let workspace =
        Kubectl::new(&Client::new(&format!("{url}/clusters/team")).token("root-token"), &site.namespace);
    let script = "kubectl config view -o jsonpath={..server} >server; kubectl get apiexportendpointslice s -o jsonpath={.url} >url
        exec kubectl get configmaps --watch";
    let scenario =
        "restart: onFailure\nsteps: [require: {match: {verbs: [watch]}}, migrate: {window: 100ms}]";
    let flags = format!("--kubeconfig {}", workspace.kubeconfig.display());
    assert_eq!(bench.verdict_with(&flags, scenario, script).await, "0");

    let server = bench.read("server");
    let gate = server.strip_suffix("/clusters/team").expect(&server);
    assert_ne!(gate, url);
    assert_eq!(bench.read("url"), format!("{gate}/services/x"));
    let watch = bench.requests().into_iter().find(|request| request["verb"] == "watch").unwrap();
    assert!(watch["answer"].as_str().unwrap().contains("ERROR 410"), "{watch}");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_further_cluster_has_its_own_kubeconfig_faults_and_state() {
    let (bench, site) = tokio::join!(Bench::new("two-clusters"), Site::new());
    let far = Kubectl::new(&Client::new(&site.b.url).token("alice-token"), &site.namespace);
    let workload = "version: 1
reset: [delete: configmaps/w, {delete: configmaps/w, cluster: far}]
steps: [apply: {apiVersion: v1, kind: ConfigMap, metadata: {name: w}}, run: ['true']]
settle: 300ms";
    std::fs::write(bench.files.path("w.yaml"), workload).unwrap();
    let script = "unset KUBECONFIG; kubectl --kubeconfig {kubeconfig} get configmap w &&
        kubectl --kubeconfig={kubeconfig:far} create configmap w; true";
    let flags = format!("--once --workload w.yaml --cluster far={}", far.kubeconfig.display());
    let scenario = "steps: [fault: {match: {clusters: [far]}, respond: {code: 500}}, work]";
    assert_eq!(bench.verdict_with(&flags, scenario, script).await, "0");

    let tested = bench.requests().into_iter().filter(|request| request["scenario"] == "s");
    let (hit, passed): (Vec<_>, Vec<_>) = tested.partition(|request| request["code"] == 500);
    assert!(!hit.is_empty() && hit.iter().all(|request| request["cluster"] == "far"), "{hit:?}");
    assert!(passed.iter().any(|request| request["cluster"] == "far" && request["code"] == 201));
    far.run("get configmap w").await.ok();
}
