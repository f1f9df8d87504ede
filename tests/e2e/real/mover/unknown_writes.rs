//! A move, and a write whose fate is unknown. The shards are reached through `urls`.

use std::time::{Duration, Instant};

use serde_json::json;

use super::{CONFIGMAPS, Mover, Pair, report};
use crate::support::{
    assert_contains,
    kube::named,
    link::{Line, Link},
    process::free_port,
    until,
};

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_move_aborts_if_a_write_loses_its_answer_in_the_drain_and_the_next_waits_that_write_out() {
    let mut pair = Pair::start().await;
    let link = Link::to(&pair.a.url).await;
    pair.config["shards"][0]["url"] = link.url.clone().into();
    pair.config["shards"][1]["url"] = json!(null);
    pair.config["shards"][1]["urls"] = json!([format!("https://127.0.0.1:{}", free_port()), pair.b.url]);
    std::fs::write(pair.gate.path("gate.json"), pair.config.to_string()).unwrap();
    pair.gate.process.signal("HUP");
    until("the reload", async || pair.gate.metric(&link.url).await > 0.0).await;

    let write = pair.slow_write("unknown").await;
    let mover = Mover::start(&pair.gate, "--to b --max-pause 30s");
    crate::support::within(super::MOVE_PATIENCE, "the close", async || {
        pair.whereabouts().await == "Draining on a"
    })
    .await;
    let broken_at = Instant::now();
    link.set(Line::Cut);
    write.reply.await.unwrap().failure(502);
    link.set(Line::Open);
    assert_contains(&mover.end().await.error(), "writes ended without an answer");
    assert_eq!(pair.whereabouts().await, "Aborted on a");

    let mut mover = Mover::start(&pair.gate, "--to b");
    mover.until_step("with the cluster open").await;
    pair.alice.send("POST", CONFIGMAPS, named("meanwhile")).await.ok();
    assert_eq!(report(mover.end().await)["outcome"], "Moved");
    assert!(broken_at.elapsed() >= Duration::from_secs(60));
    pair.b.root.get(&format!("{CONFIGMAPS}/meanwhile")).await.ok();
}
