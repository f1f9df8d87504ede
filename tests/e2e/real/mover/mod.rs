//! `shardgate move` and `raise`. A move takes a whole server, so each test has servers of its own.

mod benchmark;
mod carry;
mod checks;
mod controllers;
mod copy;
mod disturbed;
mod formats;
mod hosting;
mod interruptions;
mod readiness;
mod replicas;
mod restore;
mod seal;
mod soak;
mod stranded;
mod unknown_writes;
mod way_back;

use std::{path::Path, time::Duration};

use serde_json::{Value, json};
use tokio::task::JoinHandle;

use crate::support::{
    etcd::Etcd,
    gate::{Gate, config},
    http::{Client, Reply},
    kube::{ApiServer, Kubectl, named},
    link::{Link, Trap},
    mock::Feed,
    process::{Background, Finished, free_port},
    until, within,
    writers::Writers,
};

const CONFIGMAPS: &str = "/api/v1/namespaces/default/configmaps";
/// A move takes several seconds of CPU in an unoptimised build, and other tests run beside it.
const MOVE_PATIENCE: Duration = Duration::from_secs(180);

/// A gate's config for these servers, with the one cluster `team` on the first. Its addresses stay across a restart.
fn config_for(servers: &[&ApiServer]) -> Value {
    let mut config = config("kubernetes", &Vec::from_iter(servers.iter().map(|server| server.url.as_str())));
    config["clusters"].as_array_mut().unwrap().pop();
    for listener in ["listen", "admin"] {
        config[listener]["address"] = format!("127.0.0.1:{}", free_port()).into();
    }
    for (index, server) in servers.iter().enumerate() {
        config["shards"][index]["etcd"] = server.etcd.config();
        config["shards"][index]["lookupKubeconfig"] = format!("lookup-{index}.kubeconfig").into();
    }
    config
}

fn write_kubeconfig(dir: &Path, index: usize, root: &Client) {
    std::fs::write(
        dir.join(format!("lookup-{index}.kubeconfig")),
        Kubectl::new(root, "default").kubeconfig_text(),
    )
    .unwrap();
}

/// A gate before the server `a`, and the new server `b`.
struct Pair {
    a: ApiServer,
    b: ApiServer,
    gate: Gate,
    config: Value,
    /// An ordinary user, through the gate.
    alice: Client,
}

/// The mover's connections, which a test can cut or stall.
struct Links {
    etcd_a: Link,
    etcd_b: Link,
    api_b: Link,
}

impl Pair {
    async fn start() -> Self {
        let (a, b) =
            tokio::join!(ApiServer::start(), async { ApiServer::start_with(Etcd::start().await, "").await });
        Self::of(a, b).await
    }

    async fn of(a: ApiServer, b: ApiServer) -> Self {
        let config = config_for(&[&a, &b]);
        // The gate starts before the kubeconfigs exist, because it must not need them.
        let gate = Gate::start(&config).await;
        write_kubeconfig(gate.dir.path(), 0, &a.root);
        write_kubeconfig(gate.dir.path(), 1, &b.root);
        let alice = gate.client.token("alice-token");
        Self { a, b, gate, config, alice }
    }

    /// From now on, the mover connects through links.
    async fn links(&mut self) -> Links {
        let (etcd_a, etcd_b) =
            (Link::to(&self.a.etcd.client.url).await, Link::to(&self.b.etcd.client.url).await);
        let api_b = Link::to(&self.b.url).await;
        self.config["shards"][0]["etcd"]["endpoints"] = json!([etcd_a.url]);
        self.config["shards"][1]["etcd"]["endpoints"] = json!([etcd_b.url]);
        std::fs::write(self.gate.path("gate.json"), self.config.to_string()).unwrap();
        write_kubeconfig(self.gate.dir.path(), 1, &self.b.root.at(&api_b.url));
        Links { etcd_a, etcd_b, api_b }
    }

    /// Starts a mover, and returns when it has sent its finish, which never gets an answer.
    async fn mover_at_its_finish(&self, arguments: &str, is_delivered: bool) -> (Mover, Trap) {
        let mut trap = Trap::set(&self.gate.admin.url, "/finish", is_delivered).await;
        let mover = Mover::start(&self.gate, &format!("{arguments} --admin {}", trap.url));
        trap.sprung().await;
        (mover, trap)
    }

    /// The phase of the cluster's migration, and its shard.
    async fn whereabouts(&self) -> String {
        let record = self.gate.admin.get("/v1/migrations/team").await.json();
        format!(
            "{} on {}",
            record["phase"].as_str().unwrap_or("Open"),
            record["route"].as_str().unwrap_or("a")
        )
    }

    async fn until_it_is(&self, whereabouts: &str) {
        until(whereabouts, async || self.whereabouts().await == whereabouts).await;
    }

    /// Begins to create a ConfigMap, and keeps its body back. A drain waits up to 5 s for that.
    async fn slow_write(&self, name: &str) -> SlowWrite {
        self.slow_create(self.alice.clone(), CONFIGMAPS.into(), named(name)).await
    }

    async fn slow_create(&self, client: Client, path: String, object: Value) -> SlowWrite {
        let (feed, body) = Feed::new();
        let reply =
            tokio::spawn(async move { Reply::read(client.begin("POST", &path, body).await.unwrap()).await });
        until("the write to be counted", async || {
            self.gate.metric("shardgate_outstanding_writes").await == 1.0
        })
        .await;
        SlowWrite { feed, reply, body: object.to_string() }
    }
}

struct SlowWrite {
    feed: Feed,
    body: String,
    reply: JoinHandle<Reply>,
}

impl SlowWrite {
    async fn complete(self) {
        self.feed.send(self.body).await;
        drop(self.feed);
        self.reply.await.unwrap().ok();
    }
}

/// A running `shardgate move team ... --config gate.json -o json`.
struct Mover(Background);

impl Mover {
    fn start(gate: &Gate, arguments: &str) -> Self {
        let mut command = gate.command(&format!("move team {arguments} --config gate.json -o json"));
        Self(Background::start(&mut command, gate.path(&format!("mover-{}.log", fastrand::u64(..)))))
    }

    async fn run(gate: &Gate, arguments: &str) -> Finished {
        Self::start(gate, arguments).end().await
    }

    async fn until_step(&mut self, step: &str) {
        self.0.line_with(step).await;
    }

    async fn end(mut self) -> Finished {
        within(MOVE_PATIENCE, "the mover to end", async || self.0.child.try_wait().unwrap().is_some()).await;
        let (code, output) = (self.0.exit_code().await, self.0.output());
        // Both streams are in one file. The JSON is the lines from `{` to `}`.
        let json =
            output.find("{\n").zip(output.rfind("\n}\n")).map_or("", |(start, end)| &output[start..end + 2]);
        Finished { code, stdout: json.into(), stderr: output.replacen(json, "", 1) }
    }
}

fn report(finished: Finished) -> Value {
    serde_json::from_str(&finished.ok()).unwrap()
}

/// The cause of a command that has exited with 1, given that its JSON has this `outcome`.
#[track_caller]
fn cause(finished: Finished, outcome: &str) -> String {
    let json: Value = serde_json::from_str(&finished.stdout).unwrap_or_else(|_| panic!("{finished:#?}"));
    assert_eq!((finished.code, &json["outcome"]), (Some(1), &json!(outcome)), "{finished:#?}");
    json["cause"].as_str().unwrap().into()
}

/// Kills the gate, and starts it again without its state folder.
async fn lose_state(gate: &mut Gate) {
    gate.kill().await;
    std::fs::remove_dir_all(gate.path("state")).unwrap();
    gate.start_again().await;
}

/// Runs the commands that `status` gives for a gate that routes a cluster to a sealed shard.
async fn mend_as_status_says(gate: &Gate) {
    let problem = gate.run("status --check").await.error();
    let commands =
        Vec::from_iter(problem.split('`').filter_map(|part| part.strip_prefix("shardgate migration ")));
    assert_eq!(commands.len(), 2, "{problem}");
    for command in commands {
        gate.run(&format!("migration {command}")).await.ok();
    }
}

fn number(object: &Value) -> u64 {
    crate::support::kube::version(object).parse().unwrap()
}
