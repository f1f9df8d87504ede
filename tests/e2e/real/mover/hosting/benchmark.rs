//! Measures moves over a distance and of a million objects, and a long raise. `scripts/bench-move` runs them.

use std::time::{Duration, Instant};

use serde_json::json;
use tempfile::TempDir;

use super::{
    super::{
        CONFIGMAPS, Mover, Pair, Writers,
        benchmark::{QUOTA, WRITERS, peak_mib, until_cached},
        report, write_kubeconfig,
    },
    raise::start_raise,
};
use crate::support::{
    etcd::Etcd,
    kube::{ApiServer, named},
    link::{Link, Shape},
};

const FLUSHING: &str = "--unsafe-no-fsync=false";

/// Prints a row. The mover and the gate are beside the origin, and reach the destination through links.
async fn measure(count: usize, bytes: usize, round_trip_ms: u64, server_flags: &str) {
    let start = async |etcd| ApiServer::start_with(etcd, server_flags).await;
    let flags = format!("{QUOTA} {FLUSHING}");
    let (a, mut b) = tokio::join!(
        start(Etcd::start_with(&flags).await),
        start(Etcd::start_on_mutual_tls_with(&flags).await)
    );
    a.grant_to_users().await;
    a.etcd.load_configmaps("kube-public", count, bytes).await;
    until_cached(&a).await;
    let shape = Shape { round_trip: Duration::from_millis(round_trip_ms), ..Shape::default() };
    let (to_etcd, to_server) =
        tokio::join!(Link::shaped(&b.etcd.client.url, shape), Link::shaped(&b.url, shape));
    if round_trip_ms > 0 {
        b.url = to_server.url.clone();
        b.etcd = b.etcd.at(&to_etcd.url);
    }
    let pair = Pair::of(a, b).await;
    write_kubeconfig(pair.gate.dir.path(), 1, &pair.b.root.at(&pair.b.url));

    let writers = Writers::default();
    let began = Instant::now();
    let mut mover = Mover::start(&pair.gate, "--to b");
    let memory = writers.around(&pair.alice.sharing().await, WRITERS, peak_mib(&mut mover.0)).await;
    let whole = began.elapsed().as_secs_f64();
    let moved = report(mover.end().await);
    writers.assert_none_failed();
    writers.assert_none_lost(&pair.b.root).await;
    let seconds = |field: &str| moved[field].as_f64().unwrap() / 1000.0;
    println!(
        "| {count} of {bytes} B | {round_trip_ms} | {} | {} | {:.1} | {:.1} | {whole:.1} | {memory:.0} |",
        moved["pauseMs"],
        writers.slowest.get().as_millis(),
        seconds("copyMs"),
        seconds("rewriteMs"),
    );
}

fn print_header() {
    println!(
        "\n| Objects | Round trip (ms) | Pause (ms) | Slowest write (ms) | Copy (s) | Second put (s) | Whole command (s) \
         | Mover's memory (MiB) |\n{}|",
        "|---".repeat(8)
    );
}

#[tokio::test]
#[ignore = "takes five minutes; run scripts/bench-move"]
async fn a_move_over_a_distance() {
    print_header();
    for round_trip_ms in [0, 50, 180] {
        measure(100_000, 2000, round_trip_ms, "").await;
    }
}

#[tokio::test]
#[ignore = "takes a quarter of an hour; run scripts/bench-move a_million"]
async fn a_million_objects() {
    print_header();
    measure(1_000_000, 200, 0, "--watch-cache-sizes=configmaps#0").await;
}

/// A neighbour patches a ConfigMap through an API server, which also compacts the etcd as usual.
#[tokio::test]
#[ignore = "takes most of an hour; run scripts/bench-move a_long_raise"]
async fn a_long_raise() {
    let revisions: u64 = std::env::var("REVISIONS").map_or(20_000_000, |count| count.parse().unwrap());
    let server = ApiServer::start_with(Etcd::start_with(FLUSHING).await, "").await;
    let neighbour = server.root.sharing().await;
    neighbour.send("POST", CONFIGMAPS, named("c")).await.ok();
    let write_while = async |goes_on: &mut dyn FnMut(usize) -> bool| {
        let mut times = Vec::new();
        while goes_on(times.len()) {
            let began = Instant::now();
            neighbour
                .merge_patch(
                    &format!("{CONFIGMAPS}/c"),
                    json!({"data": {"k": fastrand::u64(..).to_string()}}),
                )
                .await;
            times.push(began.elapsed().as_secs_f64() * 1000.0);
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        times.sort_by(f64::total_cmp);
        format!("p50 {:.1} ms, p99 {:.1} ms", times[times.len() / 2], times[times.len() * 99 / 100])
    };
    println!("\nbefore: {}", write_while(&mut |count| count < 500).await);
    let dir = TempDir::new().unwrap();
    let began = Instant::now();
    let mut raise = start_raise(&server.etcd, &dir, &format!("--above {revisions}"));
    let during = write_while(&mut |_| raise.child.try_wait().unwrap().is_none()).await;
    let seconds = began.elapsed().as_secs_f64();
    assert_eq!(raise.exit_code().await, Some(0), "{}", raise.output());
    let waits = raise.output().matches("waiting for a compaction").count();
    println!(
        "during: {during}; {seconds:.0} s, {:.0} revisions a second, {waits} waits",
        revisions as f64 / seconds
    );
}
