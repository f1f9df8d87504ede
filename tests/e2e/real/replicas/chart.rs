//! The Helm chart, installed on a real API server. There is no kubelet, so the test lays out a Pod's volumes
//! and environment, and runs the container's command.

use std::{collections::BTreeSet, path::Path};

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use crate::support::{
    assert_contains,
    fleet::Fleet,
    gate::{config, shardgate},
    http::Client,
    kube::{ApiServer, Kubectl, named},
    pki::{self, SERVERS, USERS},
    process::{Background, free_port, run},
    until,
};

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/shardgate");

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn each(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// One release, in a namespace of its name that enforces `restricted`.
struct Release {
    server: &'static ApiServer,
    name: &'static str,
}

impl Release {
    /// With the example values of that name, and `more` in the form of `--set`.
    async fn install(name: &'static str, more: &str) -> Self {
        let server = ApiServer::shared(1).await;
        let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
        server
            .root
            .send("POST", "/api/v1/namespaces", json!({"metadata": {"name": name, "labels": labels}}))
            .await
            .ok();
        let files = Kubectl::new(&server.root, name);
        let mut helm = Command::new("helm");
        helm.env("HOME", files.path("")).arg("--kubeconfig").arg(&files.kubeconfig);
        helm.args(["install", name, CHART, "--values", &format!("{CHART}/ci/{name}.yaml"), "--set", more]);
        let found = helm.output().await.expect("helm is missing; scripts/test installs it");
        assert!(found.status.success(), "{}", String::from_utf8_lossy(&found.stderr));
        Self { server, name }
    }

    async fn get(&self, api: &str, tail: &str) -> Value {
        self.server.root.get(&format!("{api}/namespaces/{}/{tail}", self.name)).await.ok()
    }

    /// Creates a Pod from the Deployment's template, as the Deployment's controller would.
    async fn create_pod(&self) -> Value {
        let template = self.get("/apis/apps/v1", "deployments").await["items"][0]["spec"]["template"].take();
        let pod = json!({"metadata": {"name": "gate-0"}, "spec": template["spec"]});
        self.server.root.send("POST", &format!("/api/v1/namespaces/{}/pods", self.name), pod).await.ok()
    }

    /// With stand-ins for the Secrets and CAs that a user brings. Returns the path of the config.
    async fn mount(&self, pod: &Value, root: &Path) -> std::path::PathBuf {
        let (pair, kubeconfig) = (SERVERS.server(), Kubectl::new(&self.server.root, "").kubeconfig_text());
        let container = &pod["spec"]["containers"][0];
        for mount in each(&container["volumeMounts"]) {
            let volume =
                each(&pod["spec"]["volumes"]).find(|volume| volume["name"] == mount["name"]).unwrap();
            let dir = root.join(&text(&mount["mountPath"])[1..]);
            std::fs::create_dir_all(&dir).unwrap();
            if volume["name"] == "config" {
                let config =
                    self.get("/api/v1", &format!("configmaps/{}", text(&volume["configMap"]["name"]))).await;
                std::fs::write(dir.join("config.yaml"), text(&config["data"]["config.yaml"])).unwrap();
                continue;
            }
            let items = each(&volume["secret"]["items"]).chain(each(&volume["configMap"]["items"]));
            let mut files: Vec<_> = items.map(|item| text(&item["path"])).collect();
            if files.is_empty() {
                files.push("kubeconfig");
            }
            for file in files {
                let content = match file {
                    "tls.crt" => pair.certificate.clone(),
                    "tls.key" => pair.key.clone(),
                    "token" if mount["name"] == "admin-read-token" => "chart-read-token".into(),
                    "token" => "chart-token".into(),
                    "ca.crt" if mount["name"] == "admin-client-ca" => USERS.pem(),
                    _ if file.contains("kubeconfig") => kubeconfig.clone(),
                    _ => pki::Authority::new(text(&mount["name"])).pem(),
                };
                std::fs::write(dir.join(file), content).unwrap();
            }
        }
        let arguments: Vec<_> = each(&container["args"]).map(text).collect();
        assert_eq!(arguments[..2], ["serve", "--config"]);
        root.join(&arguments[2][1..])
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and helm; run scripts/test"]
async fn the_chart_installs_and_a_replica_runs_under_exactly_its_rights() {
    let server = ApiServer::shared(1).await;
    for kind in ["ServiceMonitor", "PrometheusRule"] {
        server.install("monitoring.coreos.com", "v1", kind, "Namespaced").await;
    }
    let root = TempDir::new().unwrap();
    let mut last = None;
    let roles = "admin.readToken.secret=read,admin.clientCA.configMap=staff,admin.operators={group:platform},admin.viewers={support}";
    for (example, more) in [("kcp-shard", ""), ("several-shards", ""), ("minimal", roles)] {
        let release = Release::install(example, more).await;
        let pod = release.create_pod().await;
        let config = release.mount(&pod, &root.path().join(example)).await;
        assert_contains(&run(shardgate(root.path(), "check --config").arg(&config)).await.ok(), "is valid");
        last = Some((release, pod, config));
    }

    // Only what needs a real Pod changes: the addresses, and where the service account's token lies.
    let (release, pod, path) = last.unwrap();
    let (account, namespace) = (text(&pod["spec"]["serviceAccountName"]), release.name);
    let tokens = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token");
    let token = server.root.send("POST", &tokens, json!({"spec": {}})).await.ok()["status"]["token"].take();
    let account = Client::new(&server.url).token(text(&token));
    let files = Kubectl::new(&account, namespace);
    let mut config: Value = serde_saphyr::from_str(&std::fs::read_to_string(&path).unwrap()).unwrap();
    let [address, admin_address] = [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));
    (config["listen"]["address"], config["admin"]["address"]) = (json!(address), json!(admin_address));
    config["shards"][0]["url"] = json!(server.url);
    config["state"]["kubernetes"]["kubeconfig"] = json!(files.kubeconfig);
    config["state"]["kubernetes"]["keepEnded"] = "0s".into();
    config["clusters"] = (0..70).map(|n| json!({"name": format!("c{n}")})).collect();
    std::fs::write(&path, config.to_string()).unwrap();
    let mut command = shardgate(root.path(), "serve --config");
    for variable in each(&pod["spec"]["containers"][0]["env"]) {
        let value = match variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
            Some("status.podIP") => "127.0.0.1",
            Some(field) => text(pod.pointer(&format!("/{}", field.replace('.', "/"))).unwrap()),
            None => text(&variable["value"]),
        };
        command.env(text(&variable["name"]), value);
    }
    let mut replica = Background::start(command.arg(&path), root.path().join("log"));
    replica.line_with("serving").await;

    let admin = Client::new(&format!("https://{admin_address}")).token("chart-token").sharing().await;
    for probe in ["startupProbe", "livenessProbe", "readinessProbe"] {
        assert_eq!(admin.get(text(&pod["spec"]["containers"][0][probe]["httpGet"]["path"])).await.code, 200);
    }
    let listed = admin.get("/v1/replicas").await.ok()["items"][0].take();
    assert_eq!(
        (&listed["name"], &listed["problem"]),
        (&json!("gate-0"), &Value::Null),
        "it trusts its own kind"
    );
    let stranger = Client::new(&admin.url);
    for (caller, expected) in [
        (stranger.certificate(USERS.client("bo", &["platform"])), [200, 404]),
        (stranger.certificate(USERS.client("cy", &["support"])), [200, 403]),
        (stranger.token("chart-read-token"), [200, 403]),
        (stranger.certificate(USERS.client("dan", &[])), [403, 403]),
    ] {
        let (read, change) =
            (caller.get("/v1/history").await, caller.send("DELETE", "/v1/migrations/c0", "").await);
        assert_eq!([read.code, change.code], expected, "{change:?}");
    }
    let stored = async |resource| release.get("/apis/shardgate.io/v1alpha1", resource).await["items"].take();
    assert_eq!(
        stored("gatereplicas").await[0]["metadata"]["ownerReferences"][0]["uid"],
        pod["metadata"]["uid"]
    );

    // Seventy migrations make the store create pages, and their end makes it delete them. Both need rights.
    for (method, body, are_pages) in [("PUT", json!({"fence": "0s"}), true), ("DELETE", json!({}), false)] {
        let calls =
            (0..70).map(async |n| admin.send(method, &format!("/v1/migrations/c{n}"), &body).await.ok());
        futures_util::future::join_all(calls).await;
        until("the pages", async || {
            (each(&stored("gatestates?labelSelector=shardgate.io/gate").await).count() > 1) == are_pages
        })
        .await;
    }
    assert_eq!(each(&stored("gatestates").await[1]["spec"]["entries"]).count(), 70, "the history");
    let page = String::from_utf8(admin.get("/metrics").await.body.into()).unwrap();
    assert_contains(&page, "shardgate_store_failures_total 0\n");
    replica.signal("TERM");
    assert_eq!((replica.exit_code().await, stored("gatereplicas").await), (Some(0), json!([])));

    for (method, path) in [
        ("GET", format!("/api/v1/namespaces/{namespace}/secrets")),
        ("GET", "/apis/shardgate.io/v1alpha1/namespaces/kcp-shard/gatestates".into()),
        ("PATCH", format!("/apis/shardgate.io/v1alpha1/namespaces/{namespace}/gatestates/any")),
        ("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions".into()),
    ] {
        assert_eq!(account.send(method, &path, named("x")).await.code, 403, "{method} {path}");
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn every_metric_in_the_dashboard_and_the_alerts_exists() {
    // A replica with a follower and faults has them all.
    let mut fleet = Fleet::new(config("kcp", &["https://127.0.0.1:1"])).await;
    let nowhere = Kubectl::new(&Client::new(&format!("https://127.0.0.1:{}", free_port())).token("t"), "");
    (fleet.config["kcp"], fleet.config["faults"]) =
        (json!({"kubeconfig": nowhere.kubeconfig}), json!({"enabled": true}));
    let replica = fleet.add("r0").await;
    replica.fault("respond: {code: 429}").await;
    assert_eq!(replica.code("team").await, 429);
    let page = String::from_utf8(replica.admin.get("/metrics").await.body.into()).unwrap();
    let names = |text: &str| {
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        BTreeSet::from_iter(words.filter(|word| word.starts_with("shardgate_")).map(String::from))
    };
    let samples = names(&Vec::from_iter(page.lines().filter(|line| !line.starts_with('#'))).join("\n"));
    for file in ["dashboard.json", "alerts.yaml"] {
        let used = names(&std::fs::read_to_string(format!("{CHART}/{file}")).unwrap());
        assert!(
            used.len() > 5 && used.is_subset(&samples),
            "{file}: {:?}",
            used.difference(&samples).collect::<Vec<_>>()
        );
    }
}
