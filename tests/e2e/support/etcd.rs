//! A real etcd, driven through its JSON gateway.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    http::Client,
    kube::tool,
    process::{Daemon, free_port},
    until,
};

pub(crate) struct Etcd {
    pub(crate) client: Client,
    _daemon: Daemon,
}

impl Etcd {
    pub(crate) async fn start() -> Self {
        let dir = TempDir::new().unwrap().keep();
        let [url, peer_url] = [(); 2].map(|()| format!("http://127.0.0.1:{}", free_port()));
        let arguments = format!(
            "--data-dir={}/data --listen-client-urls={url} --advertise-client-urls={url} \
             --listen-peer-urls={peer_url} --unsafe-no-fsync",
            dir.display()
        );
        let etcd =
            Self { _daemon: Daemon::start(&tool("etcd"), &arguments, &dir), client: Client::new(&url) };
        until("etcd to listen", async || etcd.client.connect().await.is_ok()).await;
        // So that resourceVersion 1 is older than any of the API server's caches, and gone from etcd too.
        etcd.advance_to(5).await;
        etcd.call("compaction", json!({"revision": 4})).await;
        etcd
    }

    async fn call(&self, operation: &str, request: Value) -> Value {
        self.client.send("POST", &format!("/v3/kv/{operation}"), request).await.ok()
    }

    /// Advances the counter by one, and returns it.
    pub(crate) async fn tick(&self) -> u64 {
        let put = self.call("put", json!({"key": BASE64_STANDARD.encode("/tick")})).await;
        put["header"]["revision"].as_str().unwrap().parse().unwrap()
    }

    /// Copies raw values one key at a time, as kcp does. Each gets a new version here.
    pub(crate) async fn copy_from(&self, origin: &Self, prefix: &str) {
        let [key, range_end] = [prefix.into(), format!("{prefix}~")].map(|key| BASE64_STANDARD.encode(key));
        let range = origin.call("range", json!({"key": key, "range_end": range_end})).await;
        for entry in range["kvs"].as_array().into_iter().flatten() {
            self.call("put", json!({"key": entry["key"], "value": entry["value"]})).await;
        }
    }

    pub(crate) async fn advance_to(&self, revision: u64) {
        while self.tick().await < revision {}
    }
}
