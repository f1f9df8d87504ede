//! The state folder.

use serde_json::{Value, json};

use crate::support::{
    assert_contains, columns,
    gate::{Gate, config},
    mock::Mock,
    until,
};

const SERVE: &str = "serve --config gate.json";

#[tokio::test]
async fn a_second_process_on_the_same_folder_is_refused() {
    let (_mock, gate, _) = Mock::behind_gate().await;
    assert_contains(&gate.run(SERVE).await.error(), "another shardgate process is using the state folder");
    gate.close("team").await;
}

#[tokio::test]
async fn a_damaged_state_file_stops_start_up_and_is_left_as_it_is() {
    let (_mock, mut gate, _) = Mock::behind_gate().await;
    gate.close("team").await;
    gate.kill().await;
    let file = gate.path("state/state.json");
    let good = std::fs::read_to_string(&file).unwrap();
    for (damaged, cause) in [
        (String::new(), "damaged"),
        (good[..good.len() / 2].into(), "damaged"),
        (good.replace("Migrating", "Completed"), "checksum"),
        (good.replace(r#""version":5"#, r#""version":99"#), "format version 99"),
    ] {
        std::fs::write(&file, &damaged).unwrap();
        let error = gate.run(SERVE).await.error();
        assert_contains(&error, "state/state.json");
        assert_contains(&error, cause);
        assert_eq!(std::fs::read_to_string(&file).unwrap(), damaged);
    }
}

#[tokio::test]
async fn a_route_to_a_shard_that_left_the_config_stops_start_up() {
    let url = "https://127.0.0.1:1";
    let mut gate = Gate::start(&config("kcp", &[url, url])).await;
    gate.close_for("team", "b").await;
    gate.finish("team").await;
    gate.kill().await;
    std::fs::write(gate.path("gate.json"), config("kcp", &[url]).to_string()).unwrap();
    assert_contains(&gate.run(SERVE).await.error(), "cluster team needs shard b");
}

#[tokio::test]
async fn every_field_survives_a_crash() {
    let url = "https://127.0.0.1:1";
    let gate = Gate::start(&config("kcp", &[url, url])).await;
    gate.try_close("x", json!({"owner": "Zoë \"z\"", "destination": "b", "paths": ["root:x"]})).await.ok();
    gate.close_for("team", "b").await;
    gate.finish("team").await;
    gate.close("other").await;
    gate.abort("other").await;
    let before: Value = gate.admin.get("/v1/migrations").await.ok();
    let gate = gate.crash_and_restart().await;
    assert_eq!(gate.admin.get("/v1/migrations").await.ok(), before);
    assert_contains(&gate.client.get("/clusters/root:x/api").await.failure(503), "being migrated");
    assert_eq!(gate.close("other").await["revision"], 10, "an old ETag never matches again");
}

#[tokio::test]
async fn a_change_that_cannot_be_stored_is_not_in_force() {
    let (_mock, gate, client) = Mock::behind_gate().await;
    gate.close("team").await;
    // A folder in place of the temporary file makes the next write fail, even for root.
    std::fs::create_dir(gate.path("state/.state.json.new")).unwrap();
    assert_contains(&gate.run("migration finish team").await.error(), "could not be stored");
    client.get("/clusters/team/api").await.failure(503);
    std::fs::remove_dir(gate.path("state/.state.json.new")).unwrap();
    gate.finish("team").await;
    client.get("/clusters/team/api").await.ok();
}

#[tokio::test]
async fn a_cluster_that_left_the_config_is_not_kept_alive_by_an_ended_migration() {
    let mut config = config("kubernetes", &["https://127.0.0.1:1"]);
    let gate = Gate::start(&config).await;
    gate.close("other").await;
    gate.abort("other").await;
    config["clusters"].as_array_mut().unwrap().pop();
    std::fs::write(gate.path("gate.json"), config.to_string()).unwrap();
    gate.crash_and_restart().await.client.get("/clusters/other/api").await.failure(404);
}

/// Every release must open every folder under `tests/fixtures`.
#[tokio::test]
async fn a_state_folder_of_format_1_opens() {
    let url = "https://127.0.0.1:1";
    let gate = Gate::start(&config("kcp", &[url, url])).await;
    std::fs::write(gate.path("state/state.json"), include_str!("../fixtures/state-v1/state.json")).unwrap();
    let gate = gate.crash_and_restart().await;
    until("the drain", async || gate.admin.get("/v1/migrations/draining").await.ok()["phase"] == "Migrating")
        .await;
    let list = gate.admin.get("/v1/migrations").await.ok();
    let fields = ["cluster", "phase", "owner", "route", "paths", "hold", "fence"];
    let found: Vec<_> =
        list["items"].as_array().unwrap().iter().map(|item| fields.map(|name| &item[name])).collect();
    let expected = json!([
        ["aborted", "Aborted", "admin", "a", [], "0s", "1h"],
        ["closed", "Migrating", "ann", "a", ["root:closed"], "1s 500ms", "2h"],
        ["draining", "Migrating", "admin", "a", [], "0s", "1h"],
        ["moved", "Completed", "admin", "b", [], "0s", "1h"],
    ]);
    assert_eq!(json!(found), expected);
}

#[tokio::test]
async fn a_reach_file_of_format_1_opens() {
    let url = "https://127.0.0.1:1";
    let mut gate = Gate::start(&config("kcp", &[url, url])).await;
    gate.kill().await;
    std::fs::write(gate.path("state/state.json"), include_str!("../fixtures/state-v1/state.json")).unwrap();
    std::fs::write(gate.path("state/reach.json"), include_str!("../fixtures/reach-v1/reach.json")).unwrap();
    assert_contains(&gate.run(SERVE).await.error(), "its path \"root:configured\"");
}

#[tokio::test]
async fn a_state_folder_of_format_2_opens() {
    let (_mock, gate, _) = Mock::behind_gate().await;
    std::fs::write(gate.path("state/state.json"), include_str!("../fixtures/state-v2/state.json")).unwrap();
    let gate = gate.crash_and_restart().await;
    let list = gate.admin.get("/v1/migrations").await.ok();
    let fields = ["cluster", "phase", "owner", "origin", "destination", "kcpMigrations"];
    let found: Vec<_> =
        list["items"].as_array().unwrap().iter().map(|item| fields.map(|name| &item[name])).collect();
    let expected = json!([
        ["abandoned", "Migrating", "kcp", "alpha", "beta", ["abandoned"]],
        ["moved", "Completed", "kcp", "alpha", "beta", null],
        ["moving", "Migrating", "kcp", "alpha", "beta", ["moving"]],
    ]);
    assert_eq!(json!(found), expected);
}

#[tokio::test]
async fn a_state_folder_of_format_3_opens() {
    let url = "https://127.0.0.1:1";
    let gate = Gate::start(&config("kcp", &[url, url])).await;
    std::fs::write(gate.path("state/state.json"), include_str!("../fixtures/state-v3/state.json")).unwrap();
    assert_has_the_floors_of_the_fixtures(&gate.crash_and_restart().await).await;
}

#[tokio::test]
async fn a_state_folder_of_format_4_opens_unless_the_config_lacks_a_closed_clusters_path() {
    let mut config = config("kcp", &["https://127.0.0.1:1"; 2]);
    let mut gate = Gate::start(&config).await;
    gate.kill().await;
    std::fs::write(gate.path("state/state.json"), include_str!("../fixtures/state-v4/state.json")).unwrap();
    assert_contains(&gate.run(SERVE).await.error(), "its path \"root:configured\"");
    config["clusters"] = json!([{"name": "closed", "shard": "a", "paths": ["root:configured"]}]);
    std::fs::write(gate.path("gate.json"), config.to_string()).unwrap();
    let gate = Gate::serve(gate.dir, "--config gate.json".into()).await;
    assert_contains(&gate.client.get("/clusters/root:configured/api").await.failure(503), "being migrated");
    // The mover of `rewriting` has long been silent, so that cluster is fenced too.
    until("the relist", async || {
        gate.admin.get("/v1/migrations/rewriting").await.ok()["relistsAt"].is_null()
    })
    .await;
    for (cluster, code) in [("rewriting", 410), ("carried", 503), ("kept", 503)] {
        gate.client.get(&format!("/clusters/{cluster}/api/v1/pods?resourceVersion=151")).await.failure(code);
    }
}

#[tokio::test]
async fn a_state_folder_of_format_5_opens() {
    let mut gate = Gate::start(&config("kcp", &["https://127.0.0.1:1"; 2])).await;
    gate.kill().await;
    std::fs::write(gate.path("state/state.json"), include_str!("../fixtures/state-v5/state.json")).unwrap();
    assert_contains(&gate.run(SERVE).await.error(), "state/older.json");
    std::fs::write(gate.path("state/older.json"), include_str!("../fixtures/state-v5/older.json")).unwrap();
    let gate = Gate::serve(gate.dir, "--config gate.json".into()).await;
    let list = gate.admin.get("/v1/migrations").await.ok();
    let found = columns(&list["items"], &["cluster", "phase", "route"]);
    // `moved` is only in the older file, `closed` only in the other, and `reopened` in both.
    let expected =
        json!([["closed", "Migrating", "a"], ["moved", "Completed", "b"], ["reopened", "Aborted", "a"]]);
    assert_eq!(json!(found.as_array().unwrap()[127..]), expected);
}

/// `state-v3` and `shared-v2` hold the same records. The deadline of `overdue` has long passed.
pub(crate) async fn assert_has_the_floors_of_the_fixtures(gate: &Gate) {
    until("the deadline", async || gate.admin.get("/v1/migrations/overdue").await.ok()["phase"] == "Aborted")
        .await;
    let list = gate.admin.get("/v1/migrations").await.ok();
    let fields = ["cluster", "phase", "route", "floor", "exemptGroups"];
    let found =
        Vec::from_iter(list["items"].as_array().unwrap().iter().map(|item| fields.map(|name| &item[name])));
    let expected =
        json!([["moved", "Completed", "b", 5000, ["metrics.k8s.io"]], ["overdue", "Aborted", "a", 70, null]]);
    assert_eq!(json!(found), expected);
    gate.client.get("/clusters/moved/api/v1/pods?resourceVersion=5000").await.failure(410);
}
