//! `shardgate raise` on a live etcd.

use serde_json::json;
use tempfile::TempDir;

use crate::support::{assert_contains, etcd::Etcd, gate::shardgate, process::Background};

/// Starts `shardgate raise a` with a config that names only `etcd`.
pub(super) fn start_raise(etcd: &Etcd, dir: &TempDir, arguments: &str) -> Background {
    let shard =
        json!({"name": "a", "kind": "kubernetes", "url": "http://127.0.0.1:1", "etcd": etcd.config()});
    let config = json!({"version": 1, "listen": {"address": "127.0.0.1:0"}, "shards": [shard]});
    std::fs::write(dir.path().join("gate.json"), config.to_string()).unwrap();
    let mut command = shardgate(dir.path(), &format!("raise a --config gate.json {arguments}"));
    Background::start(&mut command, dir.path().join(format!("{}.log", fastrand::u64(..))))
}

#[tokio::test]
#[ignore = "needs etcd; run scripts/test"]
async fn a_raise_of_any_gap_shows_its_progress_keeps_its_rate_and_can_be_stopped() {
    let etcd = Etcd::start().await;
    let dir = TempDir::new().unwrap();
    let began = std::time::Instant::now();
    let mut raise = start_raise(&etcd, &dir, "--above 300000000 --rate 50");
    let progress = raise.line_with("of 300000001").await;
    assert!(progress.contains(" a second, about ") && progress.contains("month"), "{progress}");
    raise.signal("INT");
    assert_eq!(raise.exit_code().await, Some(1));
    assert_contains(&raise.output(), "a later one goes on from there");
    let reached = etcd.tick().await;
    assert!((50..=50 * (began.elapsed().as_secs() + 2)).contains(&reached), "{reached}");
    assert!(etcd.keys("/registry/").await.is_empty());
}

#[tokio::test]
#[ignore = "needs etcd; run scripts/test"]
async fn near_the_quota_a_raise_waits_for_the_owners_compaction() {
    let etcd = Etcd::start_with("--quota-backend-bytes=1500000").await;
    let dir = TempDir::new().unwrap();
    let mut raise = start_raise(&etcd, &dir, "--above 20000");
    raise.line_with("waiting for a compaction").await;
    // A neighbour can still write.
    assert!(etcd.try_put("/neighbour", 50_000).await);
    assert!(etcd.tick().await < 20_000);
    etcd.compact().await;
    assert_eq!(raise.exit_code().await, Some(0), "{}", raise.output());
    assert!(etcd.tick().await > 20_000);
}
