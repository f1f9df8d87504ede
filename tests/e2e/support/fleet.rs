//! Replicas of one gate, with a real API server as their store.

use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    gate::{Gate, shardgate},
    kube::{ApiServer, Kubectl},
    link::Link,
    pki,
    process::{free_port, run},
    until,
};

pub(crate) struct Replica {
    pub(crate) name: String,
    pub(crate) gate: Gate,
    /// The replica's connection to the store, which a test can cut or stall.
    pub(crate) link: Link,
}

impl std::ops::Deref for Replica {
    type Target = Gate;

    fn deref(&self) -> &Gate {
        &self.gate
    }
}

impl std::ops::DerefMut for Replica {
    fn deref_mut(&mut self) -> &mut Gate {
        &mut self.gate
    }
}

impl Replica {
    pub(crate) async fn stop(&mut self) {
        self.gate.process.signal("TERM");
        assert_eq!(self.gate.process.exit_code().await, Some(0), "{}", self.gate.process.output());
    }

    /// The status code of a plain read.
    pub(crate) async fn code(&self, cluster: &str) -> u16 {
        self.client.get(&format!("/clusters/{cluster}/api")).await.code
    }

    /// The replicas that this one lists, each as `<name> <whether it is reachable>`.
    pub(crate) async fn sees(&self) -> Vec<String> {
        let listed = self.admin.get("/v1/replicas").await.ok();
        let items = listed["items"].as_array().unwrap().iter();
        items.map(|item| format!("{} {}", item["name"].as_str().unwrap(), item["reachable"])).collect()
    }
}

/// What the replicas have in common.
pub(crate) struct Fleet<'a> {
    pub(crate) config: Value,
    pub(crate) store: &'a ApiServer,
    pub(crate) namespace: String,
}

impl Fleet<'static> {
    pub(crate) async fn new(config: Value) -> Self {
        Self::on(ApiServer::shared(0).await, config).await
    }
}

impl<'a> Fleet<'a> {
    pub(crate) async fn on(store: &'a ApiServer, mut config: Value) -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let namespace = format!("store-{}", COUNT.fetch_add(1, Ordering::Relaxed));
        store.create_namespace(&namespace).await;
        config["admin"] =
            json!({"certFile": "server.crt", "keyFile": "server.key", "tokenFile": "state/admin.token"});
        config["state"] = json!({"kubernetes": {"kubeconfig": "store.kubeconfig", "peerCAFile": "ca.crt"}});
        Self { config, store, namespace }
    }

    async fn prepare(&self, name: &str) -> (TempDir, Link) {
        let (dir, link, mut config) =
            (TempDir::new().unwrap(), Link::to(&self.store.url).await, self.config.clone());
        pki::write_all(dir.path());
        config["state"]["kubernetes"]["replica"] = name.into();
        for listener in ["listen", "admin"] {
            config[listener]["address"] = format!("127.0.0.1:{}", free_port()).into();
        }
        let files = Kubectl::new(&self.store.root.at(&link.url), &self.namespace);
        std::fs::write(dir.path().join("store.kubeconfig"), files.kubeconfig_text()).unwrap();
        std::fs::create_dir(dir.path().join("state")).unwrap();
        std::fs::write(dir.path().join("state/admin.token"), "shared-token").unwrap();
        std::fs::write(dir.path().join("gate.json"), config.to_string()).unwrap();
        (dir, link)
    }

    pub(crate) async fn add(&self, name: &str) -> Replica {
        let (dir, link) = self.prepare(name).await;
        Replica { name: name.into(), gate: Gate::serve(dir, "--config gate.json".into()).await, link }
    }

    /// Starts a replica that must fail to start, and returns its error.
    pub(crate) async fn refuses(&self, name: &str) -> String {
        let (dir, _link) = self.prepare(name).await;
        run(&mut shardgate(dir.path(), "serve --config gate.json")).await.error()
    }

    /// `r0`, `r1` and so on, started together, once each has heard of the others.
    pub(crate) async fn start<const N: usize>(&self) -> [Replica; N] {
        let started = (0..N).map(async |index| self.add(&format!("r{index}")).await);
        let replicas = futures_util::future::join_all(started).await;
        for replica in &replicas {
            until("the replicas to meet", async || replica.metric("shardgate_replicas ").await == N as f64)
                .await;
        }
        replicas.try_into().ok().unwrap()
    }

    /// The path of the namespace's `gatestates` or `gatereplicas`.
    pub(crate) fn path(&self, resource: &str) -> String {
        format!("/apis/shardgate.io/v1alpha1/namespaces/{}/{resource}", self.namespace)
    }

    /// Without the history.
    pub(crate) async fn stored(&self, resource: &str) -> Vec<Value> {
        let path = format!("{}?labelSelector=shardgate.io/gate", self.path(resource));
        serde_json::from_value(self.store.root.get(&path).await.ok()["items"].take()).unwrap()
    }
}
