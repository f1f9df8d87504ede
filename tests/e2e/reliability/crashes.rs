//! `kill -9` and a full disk, in the middle of changes.

use std::time::Duration;

use futures_util::future::join_all;
use rustix::process::Resource;
use serde_json::json;

use crate::support::{
    assert_contains,
    gate::{Gate, config},
    http::Client,
    mock::Mock,
};

/// Moves one cluster back and forth between the shards. Each call to start or finish a migration is a step.
#[derive(Default)]
struct Walk {
    acknowledged: usize,
}

/// The status code of a request after this many steps, and the shard that gets it or will get it.
fn after(steps: usize) -> (u16, &'static str) {
    [(200, "a"), (503, "b"), (200, "b"), (503, "a")][steps % 4]
}

impl Walk {
    /// Takes steps until the connection to the gate breaks.
    async fn run(&mut self, admin: &Client, cluster: &str) {
        loop {
            let (method, tail, body) = match after(self.acknowledged + 1) {
                (503, shard) => ("PUT", "", json!({"destination": shard})),
                _ => ("POST", "/finish", json!({})),
            };
            match admin.try_send(method, &format!("/v1/migrations/{cluster}{tail}"), body).await {
                Some(reply) => drop(reply.ok()),
                None => return,
            }
            self.acknowledged += 1;
        }
    }
}

#[tokio::test]
async fn two_hundred_kills_lose_no_acknowledged_change() {
    let mocks = [Mock::start("a").await, Mock::start("b").await];
    let mut gate = Gate::start(&config("kcp", &[&mocks[0].url, &mocks[1].url])).await;
    let mut walks = ["x", "y", "z"].map(|cluster| (cluster, Walk::default()));
    let (mut random, mut unacknowledged) = (fastrand::Rng::with_seed(9), 0);
    // On a busy machine most kills come before any change, so it may take more than 200.
    for round in 1..=1000 {
        let admin = gate.admin.clone();
        tokio::join!(join_all(walks.iter_mut().map(|(cluster, walk)| walk.run(&admin, cluster))), async {
            tokio::time::sleep(Duration::from_micros(random.u64(..40_000))).await;
            gate.kill().await;
        });
        gate = Gate::serve(gate.dir, "--config gate.json".into()).await;
        let client = gate.client.token("t").sharing().await;
        for (cluster, walk) in &walks {
            let reply = client.get(&format!("/clusters/{cluster}/api")).await;
            let shard = match reply.code {
                200 => reply.json()["shard"].take(),
                _ => gate.admin.get(&format!("/v1/migrations/{cluster}")).await.ok()["destination"].take(),
            };
            // The call that was under way may have been stored. Repeating it is harmless.
            let found = (reply.code, shard.as_str().unwrap());
            assert!(
                [0, 1].map(|more| after(walk.acknowledged + more)).contains(&found),
                "{cluster} in round {round}: {found:?}"
            );
            unacknowledged += usize::from(found != after(walk.acknowledged));
        }
        let acknowledged: usize = walks.iter().map(|(_, walk)| walk.acknowledged).sum();
        if round >= 200 && acknowledged > 100 && unacknowledged > 0 {
            return println!(
                "{round} kills: {acknowledged} changes acknowledged, and {unacknowledged} found stored before their answer"
            );
        }
    }
    panic!("the kills missed the changes");
}

/// The limit on a file's size makes writes stop short and fail as a full disk does, the log's too, and needs no
/// privilege.
#[tokio::test]
async fn a_full_disk_refuses_changes_and_keeps_those_before() {
    let (_mock, gate, client) = Mock::behind_gate().await;
    gate.close("team").await;
    gate.limit(Resource::Fsize, 2000);
    let mut closed = vec!["team".to_owned()];
    let refused = loop {
        let cluster = format!("c{}", closed.len());
        match gate.try_close(&cluster, json!({})).await {
            reply if reply.code == 200 => closed.push(cluster),
            reply => break (cluster, reply.failure(500)),
        }
    };
    assert_contains(&refused.1, "not in force");
    gate.limit(Resource::Fsize, 0);
    gate.admin.send("POST", "/v1/migrations/team/finish", "").await.failure(500);
    let holds = async |client: &Client| {
        for cluster in &closed {
            client.get(&format!("/clusters/{cluster}/api")).await.failure(503);
        }
        client.get(&format!("/clusters/{}/api", refused.0)).await.ok();
    };
    holds(&client).await;
    let gate = gate.crash_and_restart().await;
    holds(&gate.client).await;
    gate.finish("team").await;
}
