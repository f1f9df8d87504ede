//! Measures a move beside `etcdctl make-mirror`, and prints a table. `scripts/bench-move` runs it.

use std::time::{Duration, Instant};

use tokio::process::Command;

use super::{CONFIGMAPS, Mover, Pair, Writers, report};
use crate::support::{
    etcd::Etcd,
    kube::{ApiServer, tool},
    process::Background,
    within,
};

pub(super) const QUOTA: &str = "--quota-backend-bytes=8000000000";
const LIMIT: Duration = Duration::from_secs(1800);
/// Fifty writes a second in all.
pub(super) const WRITERS: (usize, Duration) = (10, Duration::from_millis(200));

/// The most memory that a process has had, until it ends.
pub(super) async fn peak_mib(process: &mut Background) -> f64 {
    let (file, mut peak) = (format!("/proc/{}/status", process.child.id().unwrap()), 0.0);
    within(LIMIT, "the mover to end", async || {
        let status = std::fs::read_to_string(&file).unwrap_or_default();
        if let Some(kib) = status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next()) {
            peak = kib.parse::<f64>().unwrap() / 1024.0;
        }
        process.child.try_wait().unwrap().is_some()
    })
    .await;
    peak
}

/// A server's watch cache has taken in all objects once it serves a list at the latest revision.
pub(super) async fn until_cached(server: &ApiServer) {
    within(LIMIT, "the origin's cache", async || {
        let latest = server.etcd.tick().await;
        server.root.get(&format!("{CONFIGMAPS}?resourceVersion={latest}")).await.code == 200
    })
    .await;
}

/// Closes the cluster, and copies it with `make-mirror` to an etcd that has an API server too. Returns how long the copy
/// took, and how long the cluster was closed.
async fn copy_while_closed(pair: &Pair) -> (Duration, Duration) {
    let spare = ApiServer::start_with(Etcd::start_with(QUOTA).await, "").await;
    // `make-mirror` copies in key order, and never ends.
    const LAST: &str = "/registry/~last";
    pair.a.etcd.put(LAST).await;
    let closed = Instant::now();
    pair.gate.close("team").await;
    let (began, mut command) = (Instant::now(), Command::new(tool("etcdctl")));
    command.args([
        "--endpoints",
        &pair.a.etcd.client.url,
        "make-mirror",
        "--prefix",
        "/registry/",
        &spare.etcd.client.url,
    ]);
    let _mirror = Background::start(&mut command, pair.gate.path("mirror.log"));
    while spare.etcd.keys(LAST).await.is_empty() {
        assert!(began.elapsed() < LIMIT, "make-mirror did not finish");
        tokio::time::sleep(began.elapsed() / 100).await;
    }
    let copied = began.elapsed();
    pair.gate.abort("team").await;
    (copied, closed.elapsed())
}

#[tokio::test]
#[ignore = "takes about ten minutes; run scripts/bench-move"]
async fn a_move_beside_make_mirror() {
    println!(
        "\n| Objects | Pause (ms) | Slowest write (ms) | Pause with a copy while closed (ms) | Copy (s) | make-mirror (s) | Ratio \
         | Whole command (s) | Mover's memory (MiB) |\n{}|",
        "|---".repeat(9)
    );
    for (count, kilobytes) in [(1000, 2), (100_000, 2), (10_000, 100)] {
        let start = async || ApiServer::start_with(Etcd::start_with(QUOTA).await, "").await;
        let (a, b) = tokio::join!(start(), start());
        a.grant_to_users().await;
        a.etcd.load_configmaps("kube-public", count, kilobytes * 1000).await;
        let (pair, writers) = (Pair::of(a, b).await, Writers::default());
        until_cached(&pair.a).await;
        let (mirrored, closed_for) = copy_while_closed(&pair).await;

        let (began, mut mover) = (Instant::now(), Mover::start(&pair.gate, "--to b"));
        let memory = writers.around(&pair.alice.sharing().await, WRITERS, peak_mib(&mut mover.0)).await;
        let (whole, moved) = (began.elapsed(), report(mover.end().await));
        writers.assert_none_failed();
        writers.assert_none_lost(&pair.b.root).await;
        let copied = moved["copyMs"].as_f64().unwrap() / 1000.0;
        println!(
            "| {count} of {kilobytes} KB | {} | {} | {} | {copied:.1} | {:.1} | {:.2} | {:.1} | {memory:.0} |",
            moved["pauseMs"],
            writers.slowest.get().as_millis(),
            closed_for.as_millis(),
            mirrored.as_secs_f64(),
            copied / mirrored.as_secs_f64(),
            whole.as_secs_f64(),
        );
    }
}
