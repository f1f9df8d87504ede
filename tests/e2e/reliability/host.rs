//! Trouble on the gate's own host: its log, its signals, its disk, its clock and its config.

use std::{io::Write, process::Stdio};

use rustix::{
    fs::{CWD, Mode, mkfifoat},
    process::Resource,
};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{PODS, WATCH};
use crate::support::{
    assert_contains,
    gate::{Gate, config, folder_with, shardgate},
    http::Client,
    mock::Mock,
    process::{Background, signal},
    soon, until,
};

const NOWHERE: &str = "https://127.0.0.1:1";

#[tokio::test]
async fn a_log_that_nobody_reads_holds_up_nothing_and_its_lost_lines_are_counted() {
    let mock = Mock::start("a").await;
    let dir = folder_with(&config("kcp", &[&mock.url]));
    let mut command = shardgate(dir.path(), "serve --config gate.json --log-format json --log-level debug");
    let mut gate = command.stderr(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let mut log = BufReader::new(gate.stderr.take().unwrap()).lines();
    let serving: serde_json::Value = serde_json::from_str(&log.next_line().await.unwrap().unwrap()).unwrap();
    let [client, admin] = ["url", "admin"].map(|key| Client::new(serving[key].as_str().unwrap()));

    let client = client.token("t").sharing().await;
    let target = format!("{PODS}/{}", "x".repeat(10_000));
    until("lines to be lost", async || {
        for _ in 0..100 {
            client.get(&target).await.ok();
        }
        let page = String::from_utf8(admin.get("/metrics").await.body.into()).unwrap();
        assert_contains(&page, "shardgate_log_lines_lost_total ");
        !page.contains("shardgate_log_lines_lost_total 0")
    })
    .await;
    signal(gate.id().unwrap(), "TERM");
    assert!(soon("the gate to stop", gate.wait()).await.unwrap().success());
}

#[tokio::test]
async fn a_sighup_while_the_config_is_being_read_does_not_end_the_gate() {
    let config = config("kcp", &[NOWHERE]);
    let dir = folder_with(&config);
    let pipe = dir.path().join("slow.json");
    mkfifoat(CWD, &pipe, Mode::RWXU).unwrap();
    let mut gate =
        Background::start(&mut shardgate(dir.path(), "serve --config slow.json"), dir.path().join("log"));
    // This returns once the gate has opened the pipe.
    let mut writer = std::fs::File::create(&pipe).unwrap();
    std::fs::rename(dir.path().join("gate.json"), &pipe).unwrap();
    gate.signal("HUP");
    writer.write_all(config.to_string().as_bytes()).unwrap();
    drop(writer);
    gate.line_with("serving").await;
    gate.line_with("reloaded").await;
}

#[tokio::test]
async fn a_disk_that_is_full_when_a_drain_ends_is_named_in_the_answer() {
    let (mock, gate, client) = Mock::behind_gate().await;
    let manual = client.header("manual", "1");
    let (_, started) = tokio::join!(manual.send("POST", PODS, "{}"), async {
        let write = mock.next_call().await;
        let fill = async {
            until("the drain", async || gate.metric(r#"phase="Draining""#).await == 1.0).await;
            gate.limit(Resource::Fsize, 0);
            write.answer(200, "{}");
        };
        tokio::join!(gate.try_close("team", json!({})), fill).0
    });
    assert_contains(&started.failure(500), "has drained, but that could not be stored: cannot write");
    client.get(PODS).await.failure(503);
}

#[tokio::test]
#[ignore = "needs libfaketime; run scripts/test"]
async fn a_fence_keeps_its_full_time_when_the_clock_jumps_past_its_end() {
    let mock = Mock::start("a").await;
    let dir = folder_with(&config("kcp", &[&mock.url]));
    let (gate, offset) = Gate::serve_with_clock(dir, "+0").await;
    gate.reopen("team").await;
    std::fs::write(gate.path("later"), "+2h").unwrap();
    std::fs::rename(gate.path("later"), &offset).unwrap();
    let is_after_jump = |record: serde_json::Value, key: &str| {
        record[key].as_str().unwrap().parse::<jiff::Timestamp>().unwrap()
            > jiff::Timestamp::now() + jiff::SignedDuration::from_mins(90)
    };
    until("the gate's clock to jump", async || {
        gate.close("other").await;
        is_after_jump(gate.abort("other").await, "endedAt")
    })
    .await;
    gate.client.token("t").open(&format!("{WATCH}&resourceVersion=5")).await.assert_expires().await;
    assert!(is_after_jump(gate.admin.get("/v1/migrations/team").await.ok(), "fencedUntil"));
}

#[tokio::test]
async fn a_restart_with_a_config_that_would_open_a_closed_cluster_is_refused() {
    let good = config("kubernetes", &[NOWHERE]);
    let mut gate = Gate::start(&good).await;
    gate.close("team").await;
    gate.kill().await;
    let mut without_path = good.clone();
    let mut other_default = good.clone();
    without_path["clusters"][0]["paths"] = json!([]);
    other_default["defaultCluster"] = "other".into();
    for (config, cause) in [(&other_default, "defaultCluster"), (&without_path, "its path \"root:org:team\"")]
    {
        std::fs::write(gate.path("gate.json"), config.to_string()).unwrap();
        assert_contains(&gate.run("serve --config gate.json").await.error(), cause);
    }

    std::fs::write(gate.path("gate.json"), good.to_string()).unwrap();
    let gate = Gate::serve(gate.dir, "--config gate.json".into()).await;
    gate.finish("team").await;
    std::fs::write(gate.path("gate.json"), without_path.to_string()).unwrap();
    gate.crash_and_restart().await;
}

#[tokio::test]
async fn a_duration_that_overflows_is_an_error_in_a_flag_a_file_and_a_body() {
    const ENDLESS: &str = "18446744073709551615s 1000000000ns";
    let mut config = config("kcp", &[NOWHERE]);
    let gate = Gate::start(&config).await;
    assert_contains(
        &gate.try_close("team", json!({"hold": ENDLESS})).await.failure(422),
        "longer than a year",
    );
    let flag = crate::support::process::run(gate.command("migration start team --hold").arg(ENDLESS)).await;
    assert_eq!((flag.code, flag.stderr.contains("longer than a year")), (Some(2), true), "{flag:?}");
    config["migration"] = json!({"hold": ENDLESS});
    std::fs::write(gate.path("bad.json"), config.to_string()).unwrap();
    assert_contains(&gate.run("check --config bad.json").await.error(), "longer than a year");
}
