//! The report and the history of a gate with a state folder.

use std::time::Duration;

use serde_json::{Value, json};

use super::with_read_token;
use crate::support::{
    assert_contains, columns,
    gate::Gate,
    http::Client,
    mock::{JSON, Mock},
    until,
};

const PODS: &str = "/clusters/team/api/v1/pods";

async fn report(gate: &Gate) -> Value {
    gate.admin.get("/v1/clusters/team/report").await.ok()
}

#[tokio::test]
async fn a_report_counts_requests_and_says_which_watcher_is_back() {
    let (mock, gate) = with_read_token(|config| config["migration"] = json!({"maxHeld": 1})).await;
    let program = |name: &str| gate.client.token(name).header("user-agent", name);
    let watch = async |client: &Client, resource: &str| {
        mock.open(client, &format!("/clusters/team/api/v1/{resource}?watch=1"), JSON).await
    };
    let [prompt, partial, gone, newcomer] = ["prompt", "partial", "gone", "newcomer"].map(program);
    let _before = [
        watch(&prompt, "pods").await,
        watch(&partial, "pods").await,
        watch(&partial, "nodes").await,
        watch(&gone, "pods").await,
    ];
    let _elsewhere = mock.open(&program("elsewhere"), "/clusters/other/api/v1/pods?watch=1", JSON).await;
    let slow = prompt.header("manual", "1");
    let (write, call) =
        (tokio::spawn(async move { slow.send("POST", PODS, "{}").await }), mock.next_call().await);
    let (started, ()) =
        tokio::join!(gate.try_close("team", json!({"destination": "b", "hold": "1h"})), async {
            until("the drain", async || {
                gate.admin.get("/v1/clusters/team/report").await.json()["phase"] == "Draining"
            })
            .await;
            tokio::time::sleep(Duration::from_millis(300)).await;
            call.answer(201, "{}");
        });
    started.ok();
    write.await.unwrap().ok();

    let waiting = prompt.clone();
    let held = tokio::spawn(async move { waiting.get(PODS).await });
    until("the hold", async || report(&gate).await["requests"]["held"] == 1).await;
    for (query, code) in
        [("", 503), ("", 503), ("?resourceVersion=7", 410), ("?resourceVersion=7&watch=1", 410)]
    {
        gone.get(&format!("{PODS}{query}")).await.failure(code);
    }
    gate.finish("team").await;
    held.await.unwrap().ok();
    // Neither a list, nor a watch that the fence expires or that the shard refuses, brings a watcher back.
    gone.get(PODS).await.ok();
    gone.open(&format!("{PODS}?watch=1&resourceVersion=7")).await.assert_expires().await;
    let (manual, target) = (gone.header("manual", "1"), format!("{PODS}?watch=1"));
    tokio::join!(manual.get(&target), async { mock.next_call().await.answer(403, "{}") });
    tokio::time::sleep(Duration::from_millis(200)).await;
    let _after =
        [watch(&prompt, "pods").await, watch(&partial, "pods").await, watch(&newcomer, "pods").await];

    let seen = report(&gate).await;
    assert_eq!(seen["requests"], json!({"held": 1, "refused": 2, "expired": 3, "carried": 0}));
    let [pause, draining, migrating] =
        ["pauseMs", "drainingMs", "migratingMs"].map(|key| seen[key].as_u64().unwrap());
    assert!(draining >= 300 && migrating > 0 && pause == draining + migrating, "{seen}");
    let mut watchers = columns(&seen["watchers"], &["userAgent", "resources", "missing"]);
    watchers.as_array_mut().unwrap().sort_by_key(ToString::to_string);
    assert_eq!(
        watchers,
        json!([
            ["gone", ["pods"], ["pods"]],
            ["partial", ["nodes", "pods"], ["nodes"]],
            ["prompt", ["pods"], []]
        ])
    );
    assert!(
        seen["watchers"][1]["backAfterMs"].is_null()
            && seen["watchers"][2]["backAfterMs"].as_u64().unwrap() >= 200
    );
    let text = gate.run("migration report root:org:team").await.ok();
    for part in [
        "cluster team, a to b, Completed",
        "1 held, 2 refused, 3 expired",
        "1 of 3 back",
        "not yet back for nodes",
    ] {
        assert_contains(&text, part);
    }

    // The next migration has a report of its own, and a restart keeps both.
    gate.try_close("team", json!({"deadline": "1ms"})).await;
    until("the deadline", async || report(&gate).await["endedBy"] == "its deadline").await;
    let (latest, mut gate) = (report(&gate).await, gate);
    gate.process.signal("TERM");
    assert_eq!(gate.process.exit_code().await, Some(0));
    let gate = Gate::serve(gate.dir, "--config gate.json".into()).await;
    assert_eq!(report(&gate).await, latest);
    assert_eq!(gate.admin.get("/v1/clusters/team/report?earlier=1").await.ok(), seen);
    assert_contains(&gate.run("migration report team --earlier 2").await.error(), "goes back only to");
    assert_contains(
        &gate.run("migration report other").await.error(),
        "has no migration of cluster \"other\"",
    );
}

#[tokio::test]
async fn a_watcher_that_returns_only_after_a_second_migration_is_back_from_the_first() {
    let (mock, gate, client) = Mock::behind_gate().await;
    let watch = format!("{PODS}?watch=1");
    let _before = mock.open(&client, &watch, JSON).await;
    gate.close("team").await;
    gate.abort("team").await;
    gate.reopen("team").await;
    let _after = mock.open(&client, &watch, JSON).await;
    assert_contains(&gate.run("migration report team --earlier 1").await.ok(), "1 of 1 back");
}

#[tokio::test]
async fn who_gave_an_answered_order_survives_a_crash() {
    let (_mock, gate, _) = Mock::behind_gate().await;
    gate.reopen("team").await;
    gate.close("other").await;
    let gate = gate.crash_and_restart().await;
    gate.abort("other").await;
    let gate = gate.crash_and_restart().await;
    gate.close("team").await;
    let history = async |path| {
        columns(&gate.admin.get(path).await.ok()["items"], &["cluster", "phase", "startedBy", "endedBy"])
    };
    let [latest, other, first] = [
        json!(["team", "Migrating", "admin-token", null]),
        json!(["other", "Aborted", "admin-token", "admin-token"]),
        json!(["team", "Completed", "admin-token", "admin-token"]),
    ];
    assert_eq!(history("/v1/history").await, json!([latest, other, first]));
    assert_eq!(history("/v1/clusters/team/history").await, json!([latest, first]));
    assert_eq!(gate.run("migration history other").await.ok().lines().count(), 2);
}

#[tokio::test]
async fn a_history_that_cannot_be_read_stops_nothing_and_is_left_as_it_is() {
    let (_mock, mut gate, _) = Mock::behind_gate().await;
    for (content, cause) in [("{\"format\":1,\"entr", "it is damaged"), ("{\"format\":3}", "it has format 3")]
    {
        gate.kill().await;
        std::fs::write(gate.path("state/history.json"), content).unwrap();
        gate = Gate::serve(gate.dir, "--config gate.json".into()).await;
        gate.close("team").await;
        assert_contains(&gate.finish("team").await["warnings"].to_string(), cause);
        let listed = gate.run("migration history").await;
        assert_contains(&listed.stderr, "state/history.json; restore it, or delete it");
        assert_contains(&listed.ok(), "Completed");
        assert_eq!(std::fs::read_to_string(gate.path("state/history.json")).unwrap(), content);
    }
    std::fs::remove_file(gate.path("state/history.json")).unwrap();
    until("a new history", async || gate.path("state/history.json").exists()).await;
}

#[tokio::test]
async fn a_history_of_format_1_opens_and_a_state_without_one_fills_it() {
    let (_mock, mut gate) = with_read_token(|_| {}).await;
    gate.kill().await;
    std::fs::write(gate.path("state/history.json"), include_str!("../../fixtures/history-v1/history.json"))
        .unwrap();
    std::fs::write(gate.path("state/state.json"), include_str!("../../fixtures/state-v2/state.json"))
        .unwrap();
    let gate = Gate::serve(gate.dir, "--config gate.json".into()).await;
    let fields = [
        "phase",
        "startedBy",
        "pauseMs",
        "drainingMs",
        "requests/expired",
        "watchers/0/missing",
        "watchers/1/backAfterMs",
    ];
    assert_eq!(
        columns(&json!([report(&gate).await]), &fields),
        json!([["Completed", "user:ann", 1500, 20, 3, ["nodes"], 900]])
    );
    // This migration was stored by a release without a history, and stays listed once the next has replaced its record.
    gate.close("moved").await;
    let gate = gate.crash_and_restart().await;
    let history = gate.admin.get("/v1/clusters/moved/history").await.ok();
    assert_eq!(
        columns(&history["items"], &["owner", "startedBy"]),
        json!([["admin", "admin-token"], ["kcp", null]])
    );
}

#[tokio::test]
async fn a_history_of_format_2_opens() {
    let (_mock, mut gate, _) = Mock::behind_gate().await;
    gate.kill().await;
    std::fs::write(gate.path("state/history.json"), include_str!("../../fixtures/history-v2/history.json"))
        .unwrap();
    gate.start_again().await;
    let report = gate.run("migration report team").await.ok();
    assert_contains(&report, "(2 watches carried)");
    assert_contains(&report, "carried, within 40 ms");
}

#[tokio::test]
async fn a_migration_that_an_earlier_release_has_ended_and_replaced_is_not_shown_as_running() {
    let (_mock, mut gate, _) = Mock::behind_gate().await;
    gate.close("team").await;
    let while_closed = std::fs::read(gate.path("state/history.json")).unwrap();
    gate.finish("team").await;
    gate.reopen("team").await;
    gate.kill().await;
    std::fs::write(gate.path("state/history.json"), while_closed).unwrap();
    let gate = Gate::serve(gate.dir, "--config gate.json".into()).await;
    let history = gate.admin.get("/v1/history").await.ok();
    assert_eq!(columns(&history["items"], &["phase", "isEndUnknown"])[1][1], true, "{history}");
    assert_contains(&gate.run("migration report team --earlier 1").await.ok(), "Pause:     unknown");
}
