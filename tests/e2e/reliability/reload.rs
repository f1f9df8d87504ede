//! Reloading the config on SIGHUP.

use serde_json::{Value, json};

use super::{PODS, WATCH};
use crate::support::{
    assert_contains,
    gate::{Gate, config},
    mock::{JSON, Mock},
    pki::USERS,
    until,
};

/// Writes the config and sends SIGHUP. Returns the logged problem if the reload fails.
async fn reload(gate: &Gate, config: impl ToString) -> Option<String> {
    let outcomes =
        || [gate.logged("reloaded"), gate.logged("cannot reload, so what was read before stays in force")];
    let before = outcomes().map(|lines| lines.len());
    std::fs::write(gate.path("gate.json"), config.to_string()).unwrap();
    gate.process.signal("HUP");
    until("the reload", async || outcomes().map(|lines| lines.len()) != before).await;
    outcomes()[1].get(before[1]).map(|line| line["problem"].as_str().unwrap().into())
}

#[tokio::test]
async fn shards_clusters_and_settings_change_under_open_streams_and_a_closed_cluster() {
    let (a, b) = (Mock::start("a").await, Mock::start("b").await);
    let gate = Gate::start(&config("kcp", &[&a.url])).await;
    let client = gate.client.token("t");
    gate.reopen("team").await;
    let manual = client.header("manual", "1");
    tokio::join!(manual.get(PODS), async {
        a.next_call().await.answer(200, r#"{"metadata":{"resourceVersion":"7"}}"#)
    });
    gate.close("other").await;
    let (mut untouched, feed) = a.open(&client, WATCH, JSON).await;
    let (in_use, _feed) = a.open(&client, "/clusters/third/api/v1/pods?watch=1", JSON).await;
    let (by_path, _feed) = a.open(&client, "/clusters/root:late/api/v1/pods?watch=1", JSON).await;
    let port = client.get(PODS).await.ok()["link"]["port"].take();

    let mut next = config("kcp", &[&a.url, &b.url]);
    next["clusters"] =
        json!([{"name": "other", "shard": "a", "paths": ["root:late"]}, {"name": "third", "shard": "b"}]);
    next["migration"] = json!({"retryAfter": "7s", "bypassGroups": ["movers"]});
    assert_contains(
        &reload(&gate, &next).await.unwrap(),
        "moves cluster \"third\" from shard \"a\" to \"b\"",
    );
    drop(in_use);
    until("its watch to end", async || gate.metric("shardgate_open_watches").await == 2.0).await;
    assert_eq!(reload(&gate, &next).await, None);

    assert_eq!(client.get("/clusters/third/api").await.ok()["shard"], "b");
    assert_eq!(client.get("/clusters/root:late/api").await.headers["retry-after"], "7");
    gate.client.certificate(USERS.client("m", &["movers"])).get("/clusters/other/api").await.ok();
    by_path.assert_expires().await;
    feed.send("{}\n").await;
    assert_eq!(untouched.event().await, Ok(json!({})));
    // The reload has kept the connection to the shard, and the versions that the fence remembers.
    assert_eq!(client.get(&format!("{PODS}?resourceVersion=7")).await.ok()["link"]["port"], port);
    client.get(&format!("{PODS}?resourceVersion=8")).await.failure(410);

    next["shards"][0]["url"] = json!(b.url);
    assert_eq!(reload(&gate, &next).await, None);
    untouched.assert_expires().await;
}

#[tokio::test]
async fn a_config_that_cannot_be_used_changes_nothing() {
    let (a, b) = (Mock::start("a").await, Mock::start("b").await);
    let mut good = config("kcp", &[&a.url, &b.url]);
    good["clusters"][1]["paths"] = json!(["root:other"]);
    good["clusters"].as_array_mut().unwrap().push(json!({"name": "idle", "shard": "a"}));
    let gate = Gate::start(&good).await;
    gate.close_for("team", "b").await;
    gate.finish("team").await;
    gate.close("other").await;
    let with = |pointer: &str, value: Value| {
        let mut config = good.clone();
        config["migration"] = json!({"retryAfter": "9s"});
        *config.pointer_mut(pointer).unwrap() = value;
        config.to_string()
    };
    for (text, cause) in [
        ("shards: [".into(), "gate.json:"),
        (with("/shards", json!([good["shards"][0]])), "cluster team needs shard b"),
        (with("/clusters/1/paths", json!([])), "could let requests past"),
        (with("/clusters/2/shard", json!("b")), "without a migration"),
        (with("/shards/1/caFile", json!("absent")), "shards[1].caFile"),
        (with("/listen/address", json!("127.0.0.1:1")), "listen.address: this change needs a restart"),
    ] {
        assert_contains(&reload(&gate, text).await.unwrap(), cause);
        assert_contains(&gate.run("status").await.ok(), cause);
        assert_eq!(gate.client.get(PODS).await.ok()["shard"], "b");
        assert_eq!(gate.client.get("/clusters/other/api").await.headers["retry-after"], "1");
    }
    assert_eq!(reload(&gate, &good).await, None);
    assert_eq!(gate.metric("shardgate_reload_problems").await, 0.0);
}

#[tokio::test]
async fn requests_reach_their_own_shard_while_the_shards_change_places() {
    let mocks = [Mock::start("a").await, Mock::start("b").await];
    let mut config = config("kcp", &[&mocks[0].url, &mocks[1].url]);
    config["clusters"][1]["shard"] = "b".into();
    let gate = Gate::start(&config).await;
    let client = gate.client.token("t").sharing().await;
    let ask = async |cluster: &str, shard: &str| loop {
        assert_eq!(client.send("POST", &format!("/clusters/{cluster}/api"), "").await.ok()["shard"], shard);
    };
    let reloads = async {
        for round in 1..=500 {
            config["shards"].as_array_mut().unwrap().reverse();
            assert_eq!(reload(&gate, &config).await, None);
            if round >= 20 && mocks.iter().all(|mock| mock.echoed().len() > 20) {
                return;
            }
        }
        panic!("too few requests were answered between the reloads");
    };
    tokio::select! {
        () = reloads => {}
        () = ask("team", "a") => {}
        () = ask("other", "b") => {}
    }
}
