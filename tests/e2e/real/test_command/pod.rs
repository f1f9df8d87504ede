//! The Pod that `--operator` gives COMMAND, as a shell script sees it. `controllers::operator` has a real operator.

use std::path::Path;

use tempfile::TempDir;

use crate::support::{
    assert_contains,
    gate::shardgate,
    kube::path_with_tools,
    mock::Mock,
    process::{Finished, run},
};

const TEMPLATES: &str = r#"
{apiVersion: v1, kind: Secret, metadata: {name: own, namespace: ns}}
---
{apiVersion: v1, kind: ServiceAccount, metadata: {name: op, namespace: ns}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: op, namespace: ns}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin}
subjects: [{kind: ServiceAccount, name: op, namespace: ns}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: only-at-deletion, namespace: ns, annotations: {helm.sh/hook: pre-delete}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: other, namespace: ns}
spec:
  selector: {matchLabels: {app: other}}
  template: {metadata: {labels: {app: other}}, spec: {containers: [{name: c, image: i}]}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: third, namespace: ns}
spec:
  selector: {matchLabels: {app: third}}
  template: {metadata: {labels: {app: third}}, spec: {containers: [{name: c, image: i}]}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: op, namespace: ns}
spec:
  serviceName: op
  volumeClaimTemplates: [metadata: {name: data}]
  selector: {matchLabels: {app: op}}
  template:
    metadata: {labels: {app: op}}
    spec:
      serviceAccountName: op
      hostAliases: [{ip: 127.0.0.1, hostnames: [db.ns.svc]}]
      containers:
        - name: c
          image: i
          args: ["--size={{ .Values.size }}", $(POD)]
          resources: {limits: {memory: 1Gi}}
          env:
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: MEMORY, valueFrom: {resourceFieldRef: {resource: limits.memory, divisor: 1Mi}}}
          volumeMounts:
            - {name: own, mountPath: /etc/shardgate-test/own}
            - {name: labels, mountPath: /usr/shardgate-test}
            - {name: data, mountPath: /usr/shardgate-test-data}
      volumes:
        - {name: own, secret: {secretName: own}}
        - name: labels
          projected: {sources: [downwardAPI: {items: [{path: a/app, fieldRef: {fieldPath: "metadata.labels['app']"}}]}]}
"#;

const SCRIPT: &str = r#"set -ex
[ "$* $MEMORY $(cat /usr/shardgate-test/a/app) $(uname -n)" = "--size=3 op-sandbox 1024 op op-sandbox" ]
curl --silent --insecure --output /dev/null "$SERVICE_ON_HOST"
kubectl get pod "$POD"
getent hosts db.ns.svc | grep ^127.0.0.1
[ -z "$(kubectl get configmap only-at-deletion --ignore-not-found)" ]
# As a client without a kubeconfig does it.
cd /var/run/secrets/kubernetes.io/serviceaccount
ask() { curl --silent --cacert ca.crt --oauth2-bearer "$(cat token)" "https://$KUBERNETES_SERVICE_HOST:$KUBERNETES_SERVICE_PORT$1"; }
ask "/api/v1/namespaces/$(cat namespace)/secrets/own" | grep '"kind": *"Secret"'
ask /api/v1/nodes | grep system:serviceaccount:ns:op
kubectl patch secret own --patch '{"stringData": {"k": "mine"}}'
for _ in $(seq 200); do [ -e /etc/shardgate-test/own/k ] || sleep 0.1; done
[ "$(cat /etc/shardgate-test/own/k)" = mine ]
touch /etc/shardgate-test/new /usr/shardgate-test-data/new
echo "all is there for user $(id -u)"
exec kubectl get secrets --watch"#;

async fn test(dir: &Path, flags: &str, service: &str) -> Finished {
    let mut command = shardgate(dir, &format!("test --scenario s.yaml {flags} -- sh -c"));
    command
        .args([SCRIPT, "sh", "{args}"])
        .env("PATH", path_with_tools())
        .env("HOME", dir)
        .env("SERVICE_ON_HOST", service);
    run(&mut command).await
}

fn chart() -> TempDir {
    let dir = TempDir::with_prefix("a chart ").unwrap();
    std::fs::create_dir_all(dir.path().join("chart/templates")).unwrap();
    for (name, text) in [
        ("chart/Chart.yaml", "{apiVersion: v2, name: op, version: 1.0.0}"),
        ("chart/values.yaml", "size: 3"),
        ("chart/templates/all.yaml", TEMPLATES),
        ("plain.yaml", "{apiVersion: v1, kind: Namespace, metadata: {name: ns}}"),
        ("s.yaml", "version: 1\nsteps: [require: {match: {verbs: [watch]}}]"),
    ] {
        std::fs::write(dir.path().join(name), text).unwrap();
    }
    dir
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd, kubectl, helm and bubblewrap; run scripts/test"]
async fn command_has_its_pods_identity_files_and_arguments_and_reaches_the_hosts_loopback() {
    let (dir, service) = (chart(), Mock::start("on the host").await);
    let finished = test(dir.path(), "--operator chart --deployment op", &service.url).await;
    assert_eq!(finished.code, Some(0), "{finished:#?}");
    assert_contains(&finished.stderr, "\nall is there for user");
    assert!(!Path::new("/etc/shardgate-test").exists() && !Path::new("/usr/shardgate-test").exists());
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and helm; run scripts/test"]
async fn manifests_without_one_deployment_are_refused() {
    let dir = chart();
    for (flags, cause) in [
        ("--operator chart", "name COMMAND's with --deployment: other, third"),
        (
            "--operator chart/Chart.yaml --deployment none",
            "there is no Deployment \"none\", only other, third",
        ),
        ("--operator plain.yaml", "there is no Deployment"),
        ("--operator chart -- ./absent", "cannot start ./absent: there is no such program"),
        ("--operator absent", "cannot read absent"),
        ("--operator chart --kubeconfig k", "cannot be used with"),
        ("--deployment op", "--operator"),
    ] {
        let finished = test(dir.path(), flags, "").await;
        assert_eq!(finished.code, Some(2), "{flags}");
        assert_contains(&finished.stderr, cause);
    }
}
