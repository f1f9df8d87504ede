//! The commands, as people and scripts use them.

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use crate::support::{
    assert_contains,
    gate::{Gate, config, shardgate},
    http::Client,
    kube::path_with_tools,
    mock::Mock,
    process::{Background, free_port, run},
};

fn parsed(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

#[tokio::test]
async fn a_migration_is_driven_with_tables_or_json() {
    let (_mock, gate, _) = Mock::behind_gate().await;
    assert_contains(&gate.run("migration list").await.ok(), "No migrations");
    let table = gate.run("migration start root:org:team --owner a&b=c --destination a").await.ok();
    let rows: Vec<Vec<&str>> = table.lines().map(|line| line.split_whitespace().take(5).collect()).collect();
    assert_eq!(
        rows,
        [["CLUSTER", "PHASE", "OWNER", "ORIGIN", "DESTINATION"], ["team", "Migrating", "a&b=c", "a", "a"]]
    );
    assert_contains(&gate.run("status").await.ok(), "Closed clusters: team");
    assert_eq!(parsed(&gate.run("status -o json").await.ok())["shards"][0]["healthy"], true);
    assert_eq!(
        parsed(&gate.run("migration list -o json").await.ok()),
        gate.admin.get("/v1/migrations").await.ok()
    );
    assert_contains(&gate.run("migration abort team").await.error(), "or use force");
    assert_contains(&gate.run("migration abort team --force --if-match 99").await.error(), "has changed");
    assert_eq!(
        parsed(&gate.run("migration finish team --owner a&b=c -o json").await.ok())["phase"],
        "Completed"
    );
}

#[tokio::test]
async fn wait_reports_progress_and_tells_how_it_ended() {
    let (_mock, gate, _) = Mock::behind_gate().await;
    let waiting = |flags: &str, log: &str| {
        Background::start(&mut gate.command(&format!("migration wait team {flags}")), gate.path(log))
    };
    assert_contains(&gate.run("migration wait team").await.error(), "no migration");
    let mut for_start = waiting("--for migrating", "1.log");
    for_start.line_with("has no migration; waiting for Migrating").await;
    gate.close("team").await;
    assert_eq!(for_start.exit_code().await, Some(0));
    assert_contains(&gate.run("migration wait team --timeout 1s").await.error(), "after 1s, team");

    let (mut for_any_end, mut for_success) = (waiting("", "2.log"), waiting("--for Completed", "3.log"));
    for_any_end.line_with("is Migrating").await;
    gate.abort("team").await;
    assert_eq!((for_any_end.exit_code().await, for_success.exit_code().await), (Some(0), Some(1)));
    assert_contains(&for_success.output(), "ended as Aborted");
}

#[tokio::test]
async fn commands_find_a_tls_admin_api_by_its_config_or_say_what_is_missing() {
    let mut config = config("kcp", &["https://127.0.0.1:1"]);
    config["admin"] = json!({"address": format!("127.0.0.1:{}", free_port()), "certFile": "server.crt", "keyFile": "server.key"});
    let gate = Gate::start(&config).await;
    let elsewhere = TempDir::new().unwrap();
    let by_config = format!("migration list --config {}", gate.path("gate.json").display());
    run(&mut shardgate(elsewhere.path(), &by_config)).await.ok();
    gate.run("migration list --ca-file ca.crt").await.ok();

    std::fs::write(gate.path("wrong.token"), "wrong\r\n").unwrap();
    for (flags, mend) in [
        ("--ca-file client-ca.crt".into(), "--ca-file"),
        ("--ca-file ca.crt --token-file wrong.token".into(), "does not accept the token in wrong.token"),
        ("--token-file absent".into(), "--token-file"),
        (format!("--admin 127.0.0.1:{}", free_port()), "is the gate running?"),
    ] {
        assert_contains(&gate.run(&format!("status {flags}")).await.error(), mend);
    }
}

#[tokio::test]
async fn completions_know_the_commands() {
    for shell in ["bash", "zsh", "fish"] {
        assert_contains(
            &run(&mut shardgate(&std::env::temp_dir(), &format!("completions {shell}"))).await.ok(),
            "destination",
        );
    }
}

#[tokio::test]
async fn the_demo_needs_nothing_and_leaves_nothing() {
    let dir = TempDir::new().unwrap();
    let story = run(shardgate(dir.path(), "demo --exit").env_clear().env("TMPDIR", dir.path())).await.ok();
    for part in [
        "watcher   saw banana at resourceVersion 1000",
        "sleeper   its watch got an ERROR event, 410",
        "created banana at resourceVersion 9002",
        "created cherry at resourceVersion 1000",
        "No write was lost",
    ] {
        assert_contains(&story, part);
    }
    assert_eq!(
        story.matches("watcher   listed").count() + story.matches("watcher   its watch").count(),
        1,
        "{story}"
    );
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn the_lines_that_the_demo_prints_work() {
    let dir = TempDir::new().unwrap();
    let mut demo = Background::start(&mut shardgate(dir.path(), "demo"), dir.path().join("log"));
    demo.line_with("Serving until Ctrl-C").await;
    let output = demo.output();
    let between = |before, after| output.split_once(before).unwrap().1.split_once(after).unwrap().0;
    let token = std::fs::read_to_string(between("`cat '", "'`")).unwrap();
    let page = Client::new(between("See the move at ", "/ui")).token(token.trim());
    assert_contains(
        &String::from_utf8_lossy(&page.get("/v1/ui/migrations?cluster=team").await.body),
        "carried, within",
    );

    let lines = output
        .lines()
        .map(str::trim)
        .filter(|line| line.starts_with("kubectl ") || line.starts_with("curl "));
    let expected = [
        "damson",
        r#""name":"elder""#,
        "Migrating",
        "HTTP/1.1 503",
        "HTTP/1.1 410",
        "Completed",
        "elder",
        "Active",
        "HTTP/1.1 429",
    ];
    assert_eq!(lines.clone().count(), expected.len());
    let path = path_with_tools();
    for (line, expected) in lines.zip(expected) {
        assert_contains(
            &run(Command::new("sh").args(["-c", line]).env("PATH", &path).env("HOME", dir.path())).await.ok(),
            expected,
        );
    }
    demo.signal("INT");
    assert_eq!(demo.exit_code().await, Some(0));
}
