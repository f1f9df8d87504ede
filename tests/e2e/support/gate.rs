//! The `shardgate` binary, running.

use std::path::{Path, PathBuf};

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use super::{
    http::{Client, Reply},
    pki,
    process::{Background, Finished, run},
    until,
};

/// The binary, in `dir` and without the settings of whoever runs the tests.
pub(crate) fn shardgate(dir: &Path, arguments: &str) -> Command {
    let mut command =
        Command::new(std::env::var("TEST_BINARY").as_deref().unwrap_or(env!("CARGO_BIN_EXE_shardgate")));
    command.current_dir(dir).args(arguments.split_whitespace());
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("SHARDGATE_")) {
        command.env_remove(name);
    }
    command
}

/// A config with TLS and every kind of authentication. Shards are named `a`, `b` and so on. Plain API
/// servers hold the clusters `team` (the default) and `other`, both on `a`.
pub(crate) fn config(kind: &str, urls: &[&str]) -> Value {
    let shards = urls.iter().zip('a'..).map(|(url, name)| {
        let proxy_client = json!({"certFile": "proxy-client.crt", "keyFile": "proxy-client.key"});
        json!({"name": name, "kind": kind, "url": url, "caFile": "ca.crt", "proxyClient": proxy_client})
    });
    json!({
        "version": 1,
        "listen": {"address": "127.0.0.1:0", "certFile": "server.crt", "keyFile": "server.key"},
        "admin": {"address": "127.0.0.1:0"},
        "authentication": {
            "clientCAFile": "client-ca.crt",
            "requestHeader": {"clientCAFile": "front-proxy-ca.crt", "allowedNames": ["front-proxy"]},
        },
        "shards": shards.collect::<Vec<_>>(),
        "clusters": [{"name": "team", "shard": "a", "paths": ["root:org:team"]}, {"name": "other", "shard": "a"}],
        "defaultCluster": (kind == "kubernetes").then_some("team"),
    })
}

/// Like `config`, with one shard `a` that has all the URLs.
pub(crate) fn config_with_urls(kind: &str, urls: &[&str]) -> Value {
    let mut config = config(kind, &urls[..1]);
    config["shards"][0].as_object_mut().unwrap().remove("url");
    config["shards"][0]["urls"] = urls.into();
    config
}

/// A folder with `gate.json` and the files that it names.
pub(crate) fn folder_with(config: &Value) -> TempDir {
    let dir = TempDir::new().unwrap();
    pki::write_all(dir.path());
    std::fs::write(dir.path().join("gate.json"), config.to_string()).unwrap();
    dir
}

pub(crate) struct Gate {
    pub(crate) process: Background,
    /// An anonymous caller.
    pub(crate) client: Client,
    /// The admin API, with its token.
    pub(crate) admin: Client,
    arguments: String,
    pub(crate) dir: TempDir,
}

impl Gate {
    pub(crate) async fn start(config: &Value) -> Self {
        Self::serve(folder_with(config), "--config gate.json".into()).await
    }

    /// The state must go to `dir/state`.
    pub(crate) async fn serve(dir: TempDir, arguments: String) -> Self {
        Self::serve_with(dir, arguments, &[]).await
    }

    /// A gate whose wall clock is ahead by `offset`, such as `+2h`. It reads the offset again from the returned file.
    pub(crate) async fn serve_with_clock(dir: TempDir, offset: &str) -> (Self, PathBuf) {
        let file = dir.path().join("offset");
        std::fs::write(&file, offset).unwrap();
        let variables = [
            (
                "LD_PRELOAD",
                super::kube::tool("faketime").parent().unwrap().join("../lib/faketime/libfaketimeMT.so.1"),
            ),
            ("FAKETIME_TIMESTAMP_FILE", file.clone()),
            ("FAKETIME_CACHE_DURATION", "1".into()),
            ("DONT_FAKE_MONOTONIC", "1".into()),
        ];
        (Self::serve_with(dir, "--config gate.json".into(), &variables).await, file)
    }

    pub(crate) async fn serve_with(dir: TempDir, arguments: String, variables: &[(&str, PathBuf)]) -> Self {
        let mut command =
            shardgate(dir.path(), &format!("serve --log-format json --log-level debug {arguments}"));
        // The allocator would reserve 1 GiB at the start, which a later `limit` could not take back.
        command.env("MIMALLOC_ARENA_RESERVE", "32MiB").envs(variables.iter().cloned());
        let mut process = Background::start(&mut command, dir.path().join("log"));
        let serving: Value = serde_json::from_str(&process.line_with(r#""serving""#).await).unwrap();
        let token = std::fs::read_to_string(dir.path().join("state/admin.token")).unwrap();
        let admin = Client::new(serving["admin"].as_str().unwrap()).token(token.trim());
        Self { process, client: Client::new(serving["url"].as_str().unwrap()), admin, arguments, dir }
    }

    /// `kill -9`.
    pub(crate) async fn kill(&mut self) {
        self.process.child.kill().await.unwrap();
    }

    /// Starts a gate whose process has ended, on the same folder.
    pub(crate) async fn start_again(&mut self) {
        let dir = std::mem::replace(&mut self.dir, TempDir::new().unwrap());
        *self = Self::serve(dir, self.arguments.clone()).await;
    }

    pub(crate) async fn crash_and_restart(mut self) -> Self {
        self.kill().await;
        Self::serve(self.dir, self.arguments).await
    }

    pub(crate) fn limit(&self, resource: Resource, value: u64) {
        let pid = Pid::from_raw(self.process.child.id().unwrap() as i32);
        prlimit(pid, resource, Rlimit { current: Some(value), maximum: Some(value) }).unwrap();
    }

    /// A field of `/proc/PID/status`.
    pub(crate) fn memory_kib(&self, field: &str) -> u64 {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.process.child.id().unwrap())).unwrap();
        status.split(field).nth(1).unwrap()[1..].split_whitespace().next().unwrap().parse().unwrap()
    }

    pub(crate) fn descriptors(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.process.child.id().unwrap())).unwrap().count()
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub(crate) async fn try_close(&self, cluster: &str, body: Value) -> Reply {
        self.admin.send("PUT", &format!("/v1/migrations/{cluster}"), body).await
    }

    pub(crate) async fn close(&self, cluster: &str) -> Value {
        self.try_close(cluster, json!({})).await.ok()
    }

    pub(crate) async fn close_for(&self, cluster: &str, destination: &str) -> Value {
        self.try_close(cluster, json!({"destination": destination})).await.ok()
    }

    pub(crate) async fn finish(&self, cluster: &str) -> Value {
        self.admin.send("POST", &format!("/v1/migrations/{cluster}/finish"), "").await.ok()
    }

    pub(crate) async fn abort(&self, cluster: &str) -> Value {
        self.admin.send("DELETE", &format!("/v1/migrations/{cluster}"), "").await.ok()
    }

    /// Repeats a call under `/v1/migrations/` while the answer is 503 or 504. The last answer must be a success.
    pub(crate) async fn patiently(&self, method: &str, tail: &str, body: Value) -> Value {
        let mut last = None;
        until(tail, async || {
            let reply = self.admin.send(method, &format!("/v1/migrations/{tail}"), &body).await;
            ![503, 504].contains(&last.insert(reply).code)
        })
        .await;
        last.unwrap().ok()
    }

    /// Closes a cluster and reopens it in place, which leaves it fenced.
    pub(crate) async fn reopen(&self, cluster: &str) {
        self.close(cluster).await;
        self.finish(cluster).await;
    }

    /// `spec` is YAML, without its outer braces.
    pub(crate) async fn try_fault(&self, name: &str, spec: &str) -> Reply {
        let spec: Value = serde_saphyr::from_str(&format!("{{{spec}}}")).unwrap();
        self.admin.send("PUT", &format!("/v1/faults/{name}"), spec).await
    }

    /// Adds or replaces the fault `f`.
    pub(crate) async fn fault(&self, spec: &str) -> Value {
        self.try_fault("f", spec).await.ok()
    }

    pub(crate) async fn clear_faults(&self) {
        self.admin.send("DELETE", "/v1/faults", "").await.ok();
    }

    /// How often a fault has matched, and how often it has acted.
    pub(crate) async fn fault_counts(&self, name: &str) -> [u64; 2] {
        let fault = self.admin.get(&format!("/v1/faults/{name}")).await.ok();
        ["matched", "injected"].map(|key| fault[key].as_u64().unwrap())
    }

    pub(crate) async fn until_injected(&self, count: u64) {
        until("the fault to act", async || self.fault_counts("f").await[1] >= count).await;
    }

    /// A client command, pointed at this gate.
    pub(crate) fn command(&self, arguments: &str) -> Command {
        let mut command = shardgate(self.dir.path(), arguments);
        command.env("SHARDGATE_ADMIN", &self.admin.url).env("SHARDGATE_TOKEN_FILE", "state/admin.token");
        command
    }

    pub(crate) async fn run(&self, arguments: &str) -> Finished {
        run(&mut self.command(arguments)).await
    }

    /// The log's lines with this message.
    pub(crate) fn logged(&self, message: &str) -> Vec<Value> {
        let output = self.process.output();
        let whole = output.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        whole
            .map(|line| serde_json::from_str::<Value>(line).unwrap())
            .filter(|line| line["message"] == message)
            .collect()
    }

    /// The sum of the samples whose name and labels contain `series`.
    pub(crate) async fn metric(&self, series: &str) -> f64 {
        let page = Client::new(&self.admin.url).get("/metrics").await.body;
        let samples =
            std::str::from_utf8(&page).unwrap().lines().filter(|l| l.contains(series) && !l.starts_with('#'));
        samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }
}
