//! Real API servers, each with its own etcd, and the real kubectl.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::atomic::{AtomicUsize, Ordering},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{process::Command, sync::OnceCell};

use super::{
    PATIENCE,
    etcd::Etcd,
    gate::{Gate, config},
    http::Client,
    pki::{self, BYPASS, SERVERS},
    process::{Daemon, Finished, free_port, run, signal},
    until, within,
};

pub(crate) fn tool(name: &str) -> PathBuf {
    let paths = ["KUBEBUILDER_ASSETS", "PATH"].map(|variable| std::env::var_os(variable).unwrap_or_default());
    let found =
        paths.iter().flat_map(std::env::split_paths).map(|dir| dir.join(name)).find(|path| path.is_file());
    found.unwrap_or_else(|| panic!("{name} is missing; scripts/test installs it"))
}

/// A `PATH` on which kubectl is found.
pub(crate) fn path_with_tools() -> String {
    format!("{}:{}", tool("kubectl").parent().unwrap().display(), std::env::var("PATH").unwrap())
}

/// Its users' tokens are `<name>-token`:
/// `root` is in `system:masters`; `alice`, `bob` and `client0` to `client9` are in `devs`, who may do anything to ConfigMaps;
/// `migrator` is in the bypass group, which may too; `actor` may impersonate; `auditee` is audited;
/// `mover` has a role only after `grant_to_mover`.
pub(crate) struct ApiServer {
    pub(crate) url: String,
    pub(crate) root: Client,
    dir: PathBuf,
    pub(crate) daemon: Daemon,
    pub(crate) etcd: Etcd,
}

impl ApiServer {
    /// One of two servers that all tests share, each test in a namespace of its own.
    pub(crate) async fn shared(index: usize) -> &'static Self {
        static SERVERS: [OnceCell<ApiServer>; 2] = [OnceCell::const_new(), OnceCell::const_new()];
        SERVERS[index].get_or_init(Self::start).await
    }

    pub(crate) async fn start() -> Self {
        let server = Self::start_with(Etcd::start().await, "").await;
        server.grant_to_users().await;
        server
    }

    /// A new server, on which only `root` has any rights. A flag in `flags` replaces the usual one of that name.
    pub(crate) async fn start_with(etcd: Etcd, flags: &str) -> Self {
        let dir = TempDir::new().unwrap().keep();
        pki::write_all(&dir);
        let users = [("root", "system:masters"), ("alice", "devs"), ("bob", "devs"), ("migrator", BYPASS)];
        let users = users.into_iter().chain([("actor", "actors"), ("auditee", "none"), ("mover", "movers")]);
        let clients: Vec<_> = (0..10).map(|number| format!("client{number}")).collect();
        let users = users.chain(clients.iter().map(|name| (name.as_str(), "devs")));
        let tokens: String =
            users.map(|(name, group)| format!("{name}-token,{name},{name}-uid,{group}\n")).collect();
        std::fs::write(dir.join("tokens.csv"), tokens).unwrap();
        let rules = json!([{"level": "Metadata", "users": ["auditee"]}]);
        let policy = json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules});
        std::fs::write(dir.join("audit.json"), policy.to_string()).unwrap();
        let (port, d, etcd_url) = (free_port(), dir.display(), &etcd.client.url);
        let arguments = format!(
            "--etcd-servers={etcd_url} --secure-port={port} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 \
             --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24 --authorization-mode=RBAC \
             --tls-cert-file={d}/server.crt --tls-private-key-file={d}/server.key \
             --service-account-issuer=https://localhost --service-account-key-file={d}/service-account.crt \
             --service-account-signing-key-file={d}/service-account.key \
             --token-auth-file={d}/tokens.csv --client-ca-file={d}/client-ca.crt \
             --requestheader-client-ca-file={d}/front-proxy-ca.crt --requestheader-allowed-names=shardgate,front-proxy \
             --requestheader-username-headers=X-Remote-User --requestheader-uid-headers=X-Remote-Uid \
             --requestheader-group-headers=X-Remote-Group --requestheader-extra-headers-prefix=X-Remote-Extra- \
             --audit-policy-file={d}/audit.json --audit-log-path={d}/audit.log"
        );
        let to_etcd = format!(
            "--etcd-cafile={d}/ca.crt --etcd-certfile={d}/etcd-client.crt --etcd-keyfile={d}/etcd-client.key"
        );
        let all = [arguments.as_str(), if etcd.is_on_tls() { &to_etcd } else { "" }, flags];
        let by_name = BTreeMap::from_iter(
            all.iter().flat_map(|all| all.split_whitespace()).filter_map(|flag| flag.split_once('=')),
        );
        let arguments: String = by_name.iter().map(|(name, value)| format!("{name}={value} ")).collect();
        let api_server = Daemon::start(&tool("kube-apiserver"), &arguments, &dir);
        let url = format!("https://127.0.0.1:{}", by_name["--secure-port"]);
        let root = Client::new(&url).token("root-token");
        let server = Self { url, root, dir, daemon: api_server, etcd };
        // Each try runs all of the server's checks, and so takes CPU from its start.
        within(PATIENCE, "kube-apiserver to be ready", async || {
            let log = std::fs::read_to_string(server.dir.join("log")).unwrap_or_default();
            assert!(!log.contains("command failed") && !log.starts_with("Error"), "{log}");
            server.root.connect().await.is_ok() && server.root.get("/readyz").await.code == 200
        })
        .await;
        server
    }

    /// A server that encrypts Secrets and ServiceAccounts with a key made of the letter `key`.
    pub(crate) async fn start_encrypting(key: char) -> Self {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, encryption_config(key)).unwrap();
        Self::start_with(
            Etcd::start().await,
            &format!("--encryption-provider-config={}", file.path().display()),
        )
        .await
    }

    /// Another API server on the same etcd.
    pub(crate) async fn sibling(&self) -> Self {
        Self::start_with(self.etcd.clone(), "").await
    }

    pub(crate) fn certificate(&self) -> String {
        std::fs::read_to_string(self.dir.join("server.crt")).unwrap()
    }

    pub(crate) fn signal(&self, name: &str) {
        signal(self.daemon.pid(), name);
    }

    /// Stops the API server, and leaves its etcd running.
    pub(crate) fn stop(self) -> Etcd {
        self.etcd
    }

    pub(crate) async fn grant_to_users(&self) {
        let edit = json!({"apiGroups": ["", "coordination.k8s.io", "example.com"], "resources": ["configmaps", "leases", "events", "widgets", "widgets/status"], "verbs": ["*"]});
        self.grant("edit-configmaps", edit, &["devs", BYPASS]).await;
        let impersonate = json!({"apiGroups": ["*"], "resources": ["*"], "verbs": ["impersonate"]});
        self.grant("impersonate", impersonate, &["actors", BYPASS]).await;
        let actor = Client::new(&self.url).token("actor-token");
        let acting = actor.header("impersonate-user", "x").header("impersonate-group", "devs");
        until("RBAC to take effect", async || acting.get("/api/v1/configmaps").await.code == 200).await;
    }

    /// Binds the role that the manual asks for. Returns its user.
    pub(crate) async fn grant_to_mover(&self) -> Client {
        self.grant(
            "mover",
            json!({"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list"]}),
            &["movers"],
        )
        .await;
        let mover = Client::new(&self.url).token("mover-token");
        until("RBAC to take effect", async || mover.get("/api/v1/namespaces").await.code == 200).await;
        mover
    }

    pub(crate) async fn grant(&self, name: &str, rule: Value, groups: &[&str]) {
        let rbac = "/apis/rbac.authorization.k8s.io/v1";
        let role = json!({"metadata": {"name": name}, "rules": [rule]});
        self.root.send("POST", &format!("{rbac}/clusterroles"), role).await.ok();
        let subjects: Vec<_> = groups.iter().map(|group| json!({"kind": "Group", "name": group})).collect();
        let binding = json!({"metadata": {"name": name}, "roleRef": {"kind": "ClusterRole", "name": name}, "subjects": subjects});
        self.root.send("POST", &format!("{rbac}/clusterrolebindings"), binding).await.ok();
    }

    pub(crate) async fn create_namespace(&self, name: &str) {
        self.root.send("POST", "/api/v1/namespaces", named(name)).await.ok();
    }

    /// Serves `widgets.example.com`, which have a generation and a status.
    pub(crate) async fn install_widgets(&self) {
        self.install("example.com", "v1", "Widget", "Namespaced").await;
    }

    /// Serves a custom resource that takes any fields, and has a status subresource.
    pub(crate) async fn install(&self, group: &str, version: &str, kind: &str, scope: &str) {
        let plural = format!("{}s", kind.to_lowercase());
        let schema =
            json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let served = json!({"name": version, "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}});
        let spec = json!({"group": group, "scope": scope, "names": {"plural": plural, "kind": kind}, "versions": [served]});
        let definition = json!({"metadata": {"name": format!("{plural}.{group}")}, "spec": spec});
        let created = self
            .root
            .send("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
            .await;
        assert!([201, 409].contains(&created.code), "{created:?}");
        let cached = format!("/apis/{group}/{version}/{plural}?resourceVersion=0");
        until(&plural, async || self.root.get(&cached).await.code == 200).await;
    }

    pub(crate) async fn create_widget(&self, namespace: &str, name: &str) -> Value {
        let widget =
            json!({"apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"name": name}, "spec": {}});
        self.root
            .send("POST", &format!("/apis/example.com/v1/namespaces/{namespace}/widgets"), widget)
            .await
            .ok()
    }

    pub(crate) fn audit_log(&self) -> Vec<Value> {
        let log = std::fs::read_to_string(self.dir.join("audit.log")).unwrap();
        log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }
}

pub(crate) fn encryption_config(key: char) -> String {
    let provider = json!({"aesgcm": {"keys": [{"name": "k", "secret": key.to_string().repeat(42) + "A="}]}});
    let resources = json!([{"resources": ["secrets", "serviceaccounts"], "providers": [provider]}]);
    json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": resources}).to_string()
}

pub(crate) fn named(name: &str) -> Value {
    json!({"metadata": {"name": name}})
}

pub(crate) fn names(list: &Value) -> Vec<&str> {
    list["items"].as_array().unwrap().iter().map(|item| item["metadata"]["name"].as_str().unwrap()).collect()
}

pub(crate) fn version(object: &Value) -> &str {
    object["metadata"]["resourceVersion"].as_str().unwrap()
}

/// A gate before both shared servers, and a namespace that exists on both.
pub(crate) struct Site {
    pub(crate) gate: Gate,
    pub(crate) a: &'static ApiServer,
    pub(crate) b: &'static ApiServer,
    pub(crate) namespace: String,
    /// The path of the namespace's ConfigMaps.
    pub(crate) configmaps: String,
    /// The user `alice`, calling through the gate.
    pub(crate) alice: Client,
}

impl Site {
    pub(crate) async fn new() -> Self {
        Self::with(json!({})).await
    }

    /// A site whose gate has this `migration` section.
    pub(crate) async fn with(migration: Value) -> Self {
        Self::start("migration", migration).await
    }

    pub(crate) async fn with_faults() -> Self {
        Self::start("faults", json!({"enabled": true})).await
    }

    async fn start(key: &str, section: Value) -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let (a, b) = tokio::join!(ApiServer::shared(0), ApiServer::shared(1));
        let namespace = format!("test-{}", COUNT.fetch_add(1, Ordering::Relaxed));
        tokio::join!(a.create_namespace(&namespace), b.create_namespace(&namespace));
        let mut config = config("kubernetes", &[&a.url, &b.url]);
        config[key] = section;
        let gate = Gate::start(&config).await;
        let (configmaps, alice) =
            (format!("/api/v1/namespaces/{namespace}/configmaps"), gate.client.token("alice-token"));
        Self { gate, a, b, namespace, configmaps, alice }
    }

    pub(crate) fn kubectl(&self, caller: &Client) -> Kubectl {
        Kubectl::new(caller, &self.namespace)
    }
}

pub(crate) struct Kubectl {
    pub(crate) kubeconfig: PathBuf,
    dir: TempDir,
}

impl Kubectl {
    /// With the caller's server, certificate and token.
    pub(crate) fn new(caller: &Client, namespace: &str) -> Self {
        let mut user = json!({});
        if let Some(leaf) = &caller.certificate {
            user["client-certificate-data"] = BASE64_STANDARD.encode(&leaf.certificate).into();
            user["client-key-data"] = BASE64_STANDARD.encode(&leaf.key).into();
        }
        if let Some(authorization) = caller.headers.get("authorization") {
            user["token"] = authorization.to_str().unwrap().trim_start_matches("Bearer ").into();
        }
        Self::as_user(&caller.url, user, namespace)
    }

    pub(crate) fn as_user(url: &str, user: Value, namespace: &str) -> Self {
        let cluster =
            json!({"server": url, "certificate-authority-data": BASE64_STANDARD.encode(SERVERS.pem())});
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": user}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}],
        });
        let dir = TempDir::new().unwrap();
        std::fs::write(dir.path().join("kubeconfig"), kubeconfig.to_string()).unwrap();
        Self { kubeconfig: dir.path().join("kubeconfig"), dir }
    }

    pub(crate) fn using(kubeconfig: &Path) -> Self {
        Self { kubeconfig: kubeconfig.into(), dir: TempDir::new().unwrap() }
    }

    pub(crate) fn kubeconfig_text(&self) -> String {
        std::fs::read_to_string(&self.kubeconfig).unwrap()
    }

    /// A scratch file, in the folder that commands run in.
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub(crate) fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(tool("kubectl"));
        command.current_dir(self.dir.path()).env("HOME", self.dir.path());
        command.arg("--kubeconfig").arg(&self.kubeconfig).args(arguments.split_whitespace());
        command
    }

    pub(crate) async fn run(&self, arguments: &str) -> Finished {
        run(&mut self.command(arguments)).await
    }

    pub(crate) async fn whoami(&self, flags: &str) -> Value {
        let review: Value =
            serde_json::from_str(&self.run(&format!("auth whoami -o json {flags}")).await.ok()).unwrap();
        review["status"]["userInfo"].clone()
    }
}
