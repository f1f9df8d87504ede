//! Raises an etcd's revision, for a move or for `shardgate raise`.

use std::time::Duration;

use anyhow::{anyhow, bail, ensure};
use bytes::Bytes;
use config::StorageConfig;
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, future::LocalBoxFuture, stream};
use serde::Serialize;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use wire::{ShardName, duration};

use crate::{
    Failed, Notice, Notify,
    etcd::{Lock, Write},
    rewrite::{check_rewrite, rewrite},
    seal::StoredSeal,
    storage::{Storage, WRITES_AT_ONCE},
};

/// The fewest revisions by which a shard is raised above another, to allow for further writes to the other shard.
pub(super) const MIN_MARGIN: i64 = 1000;
const MAX_RAISE_TIME: Duration = Duration::from_secs(600);
/// The assumed revisions per second. A raise switches to its measured rate after `MEASURING_TIME`.
pub(super) const USUAL_RATE: f64 = 8000.0;
const MEASURING_TIME: Duration = Duration::from_secs(10);
/// How many revisions are added between two progress checks.
const STEP: i64 = 4096;

/// Refuses a gap that would take too long at `rate`, and says how to close it offline.
pub(super) fn ensure_in_reach(storage: &Storage, gap: i64, rate: f64) -> anyhow::Result<()> {
    ensure!(
        gap as f64 / rate <= MAX_RAISE_TIME.as_secs_f64(),
        "raising shard \"{}\" by {gap} revisions would take over {}. Save a snapshot of its etcd, stop that and its API \
         servers, run `etcdutl snapshot restore SNAPSHOT --data-dir NEW_DIR --bump-revision {} --mark-compacted`, and \
         start them on the new folder",
        storage.shard,
        duration::format(MAX_RAISE_TIME),
        // The extra million allows for the origin's writes in the meantime.
        gap.saturating_add(1_000_000),
    );
    Ok(())
}

/// Raises the revision to at least `target`, and returns the new revision. A transaction adds one revision however many
/// keys it writes, so there is no faster way while etcd runs.
pub(super) async fn raise_to(
    storage: &Storage,
    lock: &Lock,
    target: i64,
    notify: Notify<'_>,
) -> anyhow::Result<i64> {
    let began = Instant::now();
    let first = storage.etcd.revision().await?;
    let mut revision = first;
    while revision < target {
        let gap = target - revision;
        let elapsed = began.elapsed();
        let measured = (elapsed > MEASURING_TIME).then(|| (revision - first) as f64 / elapsed.as_secs_f64());
        ensure_in_reach(storage, gap, measured.unwrap_or(USUAL_RATE))?;
        notify(Notice::Count(format!("raising shard {}: revision {revision} of {target}", storage.shard)));
        // The key has the lock's lease, so etcd deletes it with the lock.
        let put = || Write::Put { key: storage.own_key("raise"), value: Bytes::new(), lease: lock.lease.id };
        write_all(lock, (0..gap.min(STEP)).map(|_| put())).await?;
        revision = storage.etcd.revision().await?;
    }
    Ok(revision)
}

pub(super) async fn write_all(lock: &Lock, writes: impl IntoIterator<Item = Write>) -> anyhow::Result<()> {
    stream::iter(writes)
        .map(Ok)
        .try_for_each_concurrent(WRITES_AT_ONCE, |write| lock.write(write).map_ok(drop))
        .await
}

/// The result of `shardgate raise`.
#[derive(Serialize)]
pub struct Raised {
    pub shard: ShardName,
    /// The revision after the raise. Every key that was rewritten, or is put from now on, is above it.
    pub floor: i64,
    /// `None` without `--rewrite`.
    pub rewritten: Option<usize>,
}

/// `shardgate raise`. `above` is a shard's name or, if no shard has that name, a revision.
pub fn raise<'a>(
    config: &'a StorageConfig,
    shard: &'a ShardName,
    above: Option<&'a str>,
    rewrites: bool,
    notify: Notify<'a>,
) -> LocalBoxFuture<'a, anyhow::Result<Raised>> {
    Box::pin(async move {
        let storage = Storage::open(config, shard).await?;
        let target = match above {
            Some(above) => target_above(config, &storage, above).await?,
            None => 0,
        };
        let gap = (target - storage.etcd.revision().await?).max(0);
        ensure_in_reach(&storage, gap, USUAL_RATE)?;
        let work = async |lock: &Lock| {
            if rewrites {
                if let Some(seal) = StoredSeal::read(&storage).await?.permanent() {
                    bail!("shard \"{shard}\" {seal}; `shardgate unseal {shard}` raises and rewrites it");
                }
                check_rewrite(&storage, gap, notify).await?;
            }
            let floor = raise_to(&storage, lock, target, notify).await.map_err(Failed)?;
            let rewritten = if rewrites {
                Some(rewrite(&storage, lock, floor, notify).await.map_err(Failed)?)
            } else {
                None
            };
            Ok(Raised { shard: shard.clone(), floor, rewritten })
        };
        storage.locked(&format!("shardgate raise {shard}"), &CancellationToken::new(), work).await
    })
}

async fn target_above(config: &StorageConfig, storage: &Storage, above: &str) -> anyhow::Result<i64> {
    let Some(other) = above.parse().ok().filter(|name| config.topology.shard_id(name).is_some()) else {
        let revision =
            above.parse::<i64>().ok().filter(|revision| *revision >= 0).and_then(|n| n.checked_add(1));
        return revision.ok_or_else(|| {
            anyhow!(
                "--above takes a revision or a shard, one of {}, not {above:?}",
                config.topology.shard_names()
            )
        });
    };
    let other = Storage::open(config, &other).await?;
    ensure!(
        !other.etcd.is_same_as(&storage.etcd).await?,
        "shards \"{}\" and \"{}\" have the same etcd, and so the same revision",
        storage.shard,
        other.shard
    );
    Ok(other.etcd.revision().await? + MIN_MARGIN)
}
