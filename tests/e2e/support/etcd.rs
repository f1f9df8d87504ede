//! A real etcd, driven through its JSON gateway.

use std::{path::Path, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use super::{
    http::Client,
    kube::tool,
    pki::{self, SERVERS, USERS},
    process::{Daemon, free_port, run},
    until,
};

/// It stops when its last clone is dropped.
#[derive(Clone)]
pub(crate) struct Etcd {
    pub(crate) client: Client,
    pub(crate) daemon: Arc<Daemon>,
}

impl Etcd {
    pub(crate) async fn start() -> Self {
        Self::start_with("").await
    }

    pub(crate) async fn start_with(flags: &str) -> Self {
        let etcd =
            Self::run(&format!("http://127.0.0.1:{}", free_port()), &format!("--data-dir=DIR/data {flags}"))
                .await;
        // So that resourceVersion 1 is older than any of the API server's caches, and gone from etcd too.
        etcd.advance_to(5).await;
        etcd.call("compaction", json!({"revision": 4})).await;
        etcd
    }

    /// It has no JSON gateway, so only an API server and the mover can use it.
    pub(crate) async fn start_on_mutual_tls() -> Self {
        Self::start_on_mutual_tls_with("").await
    }

    pub(crate) async fn start_on_mutual_tls_with(more: &str) -> Self {
        let flags = "--data-dir=DIR/data --cert-file=DIR/server.crt --key-file=DIR/server.key --client-cert-auth \
                     --trusted-ca-file=DIR/client-ca.crt --enable-grpc-gateway=false";
        Self::run(&format!("https://127.0.0.1:{}", free_port()), &format!("{flags} {more}")).await
    }

    pub(crate) async fn start_restored(url: &str, data: &Path) -> Self {
        Self::run(url, &format!("--data-dir={}", data.display())).await
    }

    /// The members of one cluster. The first is its leader.
    pub(crate) async fn start_three() -> [Self; 3] {
        let peers = [0, 1, 2].map(|_| format!("http://127.0.0.1:{}", free_port()));
        let all = format!("m0={},m1={},m2={}", peers[0], peers[1], peers[2]);
        let start = async |index: usize| {
            let peer = &peers[index];
            let flags = format!(
                "--data-dir=DIR/data --name=m{index} --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster={all}"
            );
            Self::run(&format!("http://127.0.0.1:{}", free_port()), &flags).await
        };
        let mut members: [Self; 3] = tokio::join!(start(0), start(1), start(2)).into();
        until("a leader", async || {
            let status = members[0].client.send("POST", "/v3/maintenance/status", "{}").await.json();
            members.rotate_left(1);
            !status["leader"].is_null() && status["leader"] == status["header"]["member_id"]
        })
        .await;
        members.rotate_right(1);
        members
    }

    /// Starts etcd's grpc-proxy in front of this etcd.
    pub(crate) async fn behind_proxy(&self) -> Self {
        let address = format!("127.0.0.1:{}", free_port());
        let arguments = format!(
            "grpc-proxy start --endpoints={} --listen-addr={address} --advertise-client-url={address} --data-dir=DIR/data",
            self.client.url
        );
        Self::serve("etcd", &format!("http://{address}"), &arguments).await
    }

    /// kine has no JSON gateway either. `DIR` stands for its own folder.
    pub(crate) async fn start_kine(url: &str, database: &str) -> Self {
        let address = url.trim_start_matches("http://");
        Self::serve(
            "kine",
            url,
            &format!("--listen-address={address} --endpoint={database} --metrics-bind-address=0"),
        )
        .await
    }

    /// `DIR` in the flags stands for its own folder.
    async fn run(url: &str, flags: &str) -> Self {
        let arguments = format!(
            "--listen-client-urls={url} --advertise-client-urls={url} --listen-peer-urls=http://127.0.0.1:{} \
             --unsafe-no-fsync {flags}",
            free_port(),
        );
        Self::serve("etcd", url, &arguments).await
    }

    async fn serve(program: &str, url: &str, arguments: &str) -> Self {
        let dir = TempDir::new().unwrap().keep();
        pki::write_all(&dir);
        let [url, arguments] = [url, arguments].map(|text| text.replace("DIR", dir.to_str().unwrap()));
        let client = Client::new(&url).certificate(USERS.client("etcd-client", &[]));
        let etcd = Self { daemon: Daemon::start(&tool(program), &arguments, &dir).into(), client };
        until("etcd to listen", async || match url.strip_prefix("unix://") {
            Some(socket) => Path::new(socket).exists(),
            None => etcd.client.connect().await.is_ok(),
        })
        .await;
        etcd
    }

    /// Runs etcdctl as the user `root` of an etcd on mutual TLS, and returns its output.
    pub(crate) async fn ctl(&self, arguments: &str) -> String {
        let dir = TempDir::new().unwrap();
        USERS.client("root", &[]).write(dir.path(), "root");
        std::fs::write(dir.path().join("ca.crt"), SERVERS.pem()).unwrap();
        let arguments = format!(
            "--endpoints={} --cacert=ca.crt --cert=root.crt --key=root.key {arguments}",
            self.client.url
        );
        run(Command::new(tool("etcdctl")).current_dir(&dir).args(arguments.split_whitespace())).await.ok()
    }

    pub(crate) fn is_on_tls(&self) -> bool {
        self.client.url.starts_with("https")
    }

    /// A shard's `etcd` section, for a config beside the files of `pki::write_all`.
    pub(crate) fn config(&self) -> Value {
        match self.is_on_tls() {
            true => {
                json!({"endpoints": [self.client.url], "caFile": "ca.crt", "certFile": "etcd-client.crt", "keyFile": "etcd-client.key"})
            }
            false => json!({"endpoints": [self.client.url]}),
        }
    }

    async fn call(&self, operation: &str, request: Value) -> Value {
        self.client.send("POST", &format!("/v3/kv/{operation}"), request).await.ok()
    }

    /// Advances the counter by one, and returns it.
    pub(crate) async fn tick(&self) -> u64 {
        self.put("/tick").await
    }

    /// Puts an empty value, and returns its revision.
    pub(crate) async fn put(&self, key: &str) -> u64 {
        let put = self.call("put", json!({"key": BASE64_STANDARD.encode(key)})).await;
        put["header"]["revision"].as_str().unwrap().parse().unwrap()
    }

    pub(crate) async fn set(&self, key: &str, value: &str) {
        self.call("put", json!({"key": BASE64_STANDARD.encode(key), "value": BASE64_STANDARD.encode(value)}))
            .await;
    }

    /// Whether etcd has taken a value of this size.
    pub(crate) async fn try_put(&self, key: &str, bytes: usize) -> bool {
        let put =
            json!({"key": BASE64_STANDARD.encode(key), "value": BASE64_STANDARD.encode("x".repeat(bytes))});
        self.client.send("POST", "/v3/kv/put", put).await.code == 200
    }

    pub(crate) async fn delete(&self, key: &str) {
        self.call("deleterange", json!({"key": BASE64_STANDARD.encode(key)})).await;
    }

    /// The same etcd, reached at `url`.
    pub(crate) fn at(&self, url: &str) -> Self {
        Self { client: self.client.at(url), ..self.clone() }
    }

    /// Copies raw values one key at a time, as kcp does. Each gets a new version here.
    pub(crate) async fn copy_from(&self, origin: &Self, prefix: &str) {
        let [key, range_end] = [prefix.into(), format!("{prefix}~")].map(|key| BASE64_STANDARD.encode(key));
        let range = origin.call("range", json!({"key": key, "range_end": range_end})).await;
        for entry in range["kvs"].as_array().into_iter().flatten() {
            self.call("put", json!({"key": entry["key"], "value": entry["value"]})).await;
        }
    }

    /// The keys under a prefix, as the gateway shows them, without their values.
    pub(crate) async fn keys(&self, prefix: &str) -> Vec<Value> {
        let [key, range_end] = [prefix.into(), format!("{prefix}~")].map(|key| BASE64_STANDARD.encode(key));
        let range = self.call("range", json!({"key": key, "range_end": range_end, "keys_only": true})).await;
        range["kvs"].as_array().cloned().unwrap_or_default()
    }

    /// The note of an unfinished move.
    pub(crate) async fn note(&self) -> Value {
        let range =
            self.call("range", json!({"key": BASE64_STANDARD.encode("/registry/shardgate/move")})).await;
        serde_json::from_slice(&BASE64_STANDARD.decode(range["kvs"][0]["value"].as_str().unwrap()).unwrap())
            .unwrap()
    }

    /// The time until a key expires.
    pub(crate) async fn seconds_left(&self, key: &str) -> u64 {
        let lease = json!({"ID": self.keys(key).await[0]["lease"]});
        self.client.send("POST", "/v3/lease/timetolive", lease).await.ok()["TTL"]
            .as_str()
            .unwrap()
            .parse()
            .unwrap()
    }

    pub(crate) async fn compact(&self) {
        self.call("compaction", json!({"revision": self.tick().await})).await;
    }

    /// Stores ConfigMaps of about `bytes` each, far faster than an API server would.
    pub(crate) async fn load_configmaps(&self, namespace: &str, count: usize, bytes: usize) {
        self.load(&format!("/registry/configmaps/{namespace}"), count, bytes).await;
    }

    /// Like `load_configmaps`, under any `folder` whose last part is the namespace.
    pub(crate) async fn load(&self, folder: &str, count: usize, bytes: usize) {
        let namespace = folder.rsplit('/').next().unwrap();
        // Pieces whose lengths are multiples of three can be encoded apart, so the large one is encoded only once.
        let tail = BASE64_STANDARD.encode(format!(r#""data":{{"k":"{}"}}}}"#, "x".repeat(bytes)));
        let put = |number: usize| {
            let metadata =
                json!({"name": format!("c{number}"), "namespace": namespace, "uid": format!("{number:036}")});
            let mut head = format!(r#"{{"apiVersion":"v1","kind":"ConfigMap","metadata":{metadata},"#);
            head.push_str(&" ".repeat(head.len().next_multiple_of(3) - head.len()));
            let [key, head] = [format!("{folder}/c{number}"), head].map(|text| BASE64_STANDARD.encode(text));
            format!(r#"{{"request_put":{{"key":"{key}","value":"{head}{tail}"}}}}"#)
        };
        // etcd takes 128 operations and 1.5 MiB in one transaction.
        for numbers in Vec::from_iter(0..count).chunks((1_000_000 / bytes).clamp(1, 100)) {
            let puts = Vec::from_iter(numbers.iter().copied().map(put)).join(",");
            self.client.send("POST", "/v3/kv/txn", format!(r#"{{"success":[{puts}]}}"#)).await.ok();
        }
    }

    pub(crate) async fn advance_to(&self, revision: u64) {
        while self.tick().await < revision {}
    }
}
