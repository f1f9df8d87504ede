//! `Config` and `Gate`, inside another program.

use std::path::Path;

use serde_json::json;
use shardgate::{Config, Gate};
use tokio::runtime::Builder;

use crate::support::{gate::config, http::Client, mock::Mock, pki, process::free_port, until};

const PODS: &str = "/clusters/team/api/v1/pods";

async fn start(dir: &Path, config: &serde_json::Value) -> Gate {
    pki::write_all(dir);
    std::fs::write(dir.join("gate.json"), config.to_string()).unwrap();
    Gate::start(Config::load(dir.join("gate.json")).unwrap()).await.unwrap()
}

/// On one thread, so that no background task of the first gate gets a turn between `shutdown` and `start`.
#[tokio::test]
async fn after_a_shutdown_the_next_gate_gets_the_ports_and_the_state_at_once() {
    let (mock, dir) = (Mock::start("a").await, tempfile::tempdir().unwrap());
    let mut config = config("kcp", &[&mock.url]);
    for section in ["listen", "admin"] {
        config[section]["address"] = format!("127.0.0.1:{}", free_port()).into();
    }
    config["shutdown"] = json!({"timeout": "1s"});
    let gate = start(dir.path(), &config).await;
    let token = std::fs::read_to_string(dir.path().join("state/admin.token")).unwrap();
    let (admin, client) =
        (Client::new(gate.admin_url()).token(token.trim()), Client::new(gate.url()).token("t"));
    let phase = async || admin.get("/v1/migrations/team").await.json()["phase"].clone();

    // A write that the shard never answers keeps a drain, and the admin call that waits for it, alive.
    let (writer, starter) = (client.header("manual", "1"), admin.clone());
    tokio::spawn(async move { writer.try_send("POST", PODS, "{}").await });
    let _unanswered = mock.next_call().await;
    tokio::spawn(async move { starter.try_send("PUT", "/v1/migrations/team", "{}").await });
    until("the drain", async || phase().await == "Draining").await;
    let _unused = admin.connect().await.unwrap();

    gate.shutdown().await;
    let gate = start(dir.path(), &config).await;
    until("the next gate to end the drain", async || phase().await == "Migrating").await;
    client.get(PODS).await.failure(503);
    gate.shutdown().await;
}

#[test]
fn a_timeout_does_not_depend_on_another_runtime_of_the_same_thread() {
    let runtimes = [(); 2].map(|()| Builder::new_current_thread().enable_all().build().unwrap());
    for (runtime, does_the_shard_hang) in runtimes.iter().zip([false, true]) {
        runtime.block_on(async {
            let (mock, dir) = (Mock::start("a").await, tempfile::tempdir().unwrap());
            let mut config = config("kcp", &[&mock.url]);
            config["limits"] = json!({"answerTimeout": if does_the_shard_hang { "1100ms" } else { "1m" }});
            let gate = start(dir.path(), &config).await;
            let client = Client::new(gate.url()).token("t");
            match does_the_shard_hang {
                false => drop(client.get(PODS).await.ok()),
                true => drop(client.header("manual", "1").get(PODS).await.failure(504)),
            }
        });
    }
}
