//! Raises an etcd's revision, for a move or for `shardgate raise`.
//!
//! A transaction adds one revision however many keys it writes, so a live etcd needs one write for each revision.

use std::{num::NonZeroU32, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use config::StorageConfig;
use futures_util::{StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use serde::Serialize;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use wire::{ShardName, duration};

use crate::{
    Failed, Notice, Notify,
    etcd::{Lock, Room},
    rewrite::{check_rewrite, rewrite},
    room::BYTES_PER_REVISION,
    seal::StoredSeal,
    storage::Storage,
    unless_stopped,
};

/// The fewest revisions by which a shard is raised above another, to allow for further writes to the other shard.
pub(super) const MIN_MARGIN: i64 = 1000;
/// The longest raise that other commands do unasked.
const MAX_UNASKED: Duration = Duration::from_secs(600);
/// The assumed revisions per second, until a raise has measured its own.
const USUAL_RATE: f64 = 8000.0;
const REPORT_INTERVAL: Duration = Duration::from_secs(10);
const COUNT_INTERVAL: Duration = Duration::from_millis(250);
/// The most revisions that are added between two looks at the quota.
const STEP: i64 = 50_000;
/// API servers compact every five minutes, up to the revision of five minutes before.
const COMPACTION_WAIT: Duration = Duration::from_secs(15 * 60);
/// How many of its revisions a raise leaves uncompacted in an etcd whose quota is unknown.
const MAX_UNCOMPACTED: i64 = 5_000_000;

/// About how long a raise by `gap` takes.
pub fn time_to_raise(gap: i64) -> String {
    time_at(gap, USUAL_RATE)
}

fn time_at(gap: i64, rate: f64) -> String {
    duration::format_ms((gap as f64 / rate).ceil().min(1e12) as u64 * 1000)
}

/// Refuses a gap that would take too long to close unasked, and says how to close it.
pub(super) fn ensure_in_reach(storage: &Storage, gap: i64, target: i64) -> anyhow::Result<()> {
    ensure_in_reach_at(storage, gap, target, USUAL_RATE)
}

fn ensure_in_reach_at(
    Storage { shard, .. }: &Storage,
    gap: i64,
    target: i64,
    rate: f64,
) -> anyhow::Result<()> {
    ensure!(
        gap as f64 / rate <= MAX_UNASKED.as_secs_f64(),
        "raising shard \"{shard}\" by {gap} revisions would take about {}, so do that first, with `shardgate raise {shard} \
         --above {target}`. For an etcd that nobody uses yet, this is quicker: stop all its API servers, then save a snapshot, \
         stop etcd, run `etcdutl snapshot restore SNAPSHOT --data-dir NEW_DIR --bump-revision {} --mark-compacted`, and start \
         them on the new folder",
        time_at(gap, rate),
        // The extra million allows for the origin's writes in the meantime.
        gap.saturating_add(1_000_000),
    );
    Ok(())
}

/// Raises the revision to at least `target` as a step of another command, and returns the new revision.
pub(super) async fn raise_to(
    storage: &Storage,
    lock: &Lock,
    target: i64,
    notify: Notify<'_>,
) -> anyhow::Result<i64> {
    Raise { storage, lock, target, rate: None, is_unasked: true, notify }.run().await
}

struct Raise<'a> {
    storage: &'a Storage,
    lock: &'a Lock,
    target: i64,
    rate: Option<NonZeroU32>,
    is_unasked: bool,
    notify: Notify<'a>,
}

/// How far a raise has come.
struct Progress {
    first: i64,
    revision: i64,
    began: Instant,
    counted: Instant,
    reported: Instant,
}

impl Raise<'_> {
    async fn run(&self) -> anyhow::Result<i64> {
        let first = self.storage.etcd.revision().await?;
        let now = Instant::now();
        let mut progress = Progress { first, revision: first, began: now, counted: now, reported: now };
        let mut window = Window::new(self.storage.etcd.writes_at_once());
        while progress.revision < self.target {
            let step = self.wait_for_room(&progress).await?;
            self.add(step.min(self.target - progress.revision), &mut window, &mut progress).await?;
        }
        Ok(progress.revision)
    }

    /// Returns how many revisions may be added now. Only the etcd's owner compacts it, so near the quota this waits.
    async fn wait_for_room(&self, progress: &Progress) -> anyhow::Result<i64> {
        let Storage { shard, etcd, .. } = self.storage;
        let began = Instant::now();
        for round in 0.. {
            let step = match etcd.room().await {
                Some(room) => step_within(&room, self.target - progress.revision),
                None if progress.revision - progress.first < MAX_UNCOMPACTED => STEP,
                None if etcd.is_compacted(progress.revision - MAX_UNCOMPACTED).await? => STEP,
                None => 0,
            };
            if step > 0 {
                return Ok(step);
            }
            if round == 0 {
                (self.notify)(Notice::Step(format!(
                    "waiting for a compaction, to keep the etcd of shard {shard} within its quota"
                )));
            } else if began.elapsed() > COMPACTION_WAIT {
                break;
            }
            sleep(Duration::from_secs(1)).await;
        }
        bail!(
            "the etcd of shard \"{shard}\" is near its quota, or does not show that at /metrics, and no compaction has made room in \
             {}; compact it, or raise its --quota-backend-bytes",
            duration::format(COMPACTION_WAIT)
        )
    }

    async fn add(&self, count: i64, window: &mut Window, progress: &mut Progress) -> anyhow::Result<()> {
        let until = progress.revision + count;
        let interval = self.rate.map_or(Duration::ZERO, |rate| Duration::from_secs(1) / rate.get());
        let mut due = Instant::now();
        let mut in_flight = FuturesUnordered::new();
        loop {
            let may_send = in_flight.len() < window.size as usize
                && progress.revision + (in_flight.len() as i64) < until;
            let now = Instant::now();
            if may_send && due <= now {
                // A timer is coarser than the interval, so a little lost time is made up for.
                due = due.max(now - Duration::from_millis(10)) + interval;
                in_flight
                    .push(async move { self.lock.mark().await.map(|revision| (revision, now.elapsed())) });
                continue;
            }
            tokio::select! {
                () = sleep_until(due), if may_send => {}
                Some(marked) = in_flight.next() => {
                    let (revision, latency) = marked?;
                    window.adapt(latency);
                    progress.revision = progress.revision.max(revision);
                    self.report(progress)?;
                }
                else => return Ok(()),
            }
        }
    }

    fn report(&self, progress: &mut Progress) -> anyhow::Result<()> {
        if progress.counted.elapsed() < COUNT_INTERVAL {
            return Ok(());
        }
        progress.counted = Instant::now();
        let Self { storage, target, .. } = *self;
        let revision = progress.revision;
        let gap = (target - revision).max(0);
        let rate = (revision - progress.first) as f64 / progress.began.elapsed().as_secs_f64();
        let text = format!(
            "raising shard {}: revision {revision} of {target}, {rate:.0} a second, about {} left",
            storage.shard,
            time_at(gap, rate)
        );
        if progress.reported.elapsed() < REPORT_INTERVAL {
            (self.notify)(Notice::Count(text));
            return Ok(());
        }
        progress.reported = Instant::now();
        (self.notify)(Notice::Step(text));
        if self.is_unasked { ensure_in_reach_at(storage, gap, target, rate) } else { Ok(()) }
    }
}

/// How many revisions may be added before the next look. A tenth of the quota is left to the etcd's other users, unless
/// the whole `gap` takes only a tenth of what is free.
fn step_within(Room { quota, free }: &Room, gap: i64) -> i64 {
    let revisions = |bytes: u64| (bytes / BYTES_PER_REVISION).cast_signed();
    let step = if gap <= revisions(free / 10) { gap } else { revisions(free.saturating_sub(quota / 10)) / 2 };
    if step < gap.min(MIN_MARGIN) { 0 } else { step.min(STEP) }
}

/// How many writes a raise has in flight. It grows until they queue in etcd, where other users' writes would wait too.
struct Window {
    size: f64,
    smallest: f64,
    largest: f64,
    fastest: Duration,
}

impl Window {
    /// Writes are also slow when the etcd or its disk is busy with other work, and fewer of them would not help then. So
    /// the window never shrinks below what an etcd commits with one flush, in about a millisecond.
    const SMALLEST: usize = 32;

    fn new(largest: usize) -> Self {
        let smallest = Self::SMALLEST.min(largest) as f64;
        Self { size: 1.0, smallest, largest: largest as f64, fastest: Duration::MAX }
    }

    fn adapt(&mut self, latency: Duration) {
        self.fastest = self.fastest.min(latency);
        // A write that arrives during a flush waits for that and then for its own, so it may take twice as long.
        let allowed = self.fastest + self.fastest.min(Duration::from_millis(20)) + Duration::from_millis(2);
        let may_grow = latency <= allowed || self.size < self.smallest;
        self.size = (self.size + if may_grow { 0.25 } else { -0.25 }).clamp(1.0, self.largest);
    }
}

pub struct RaiseRequest {
    pub shard: ShardName,
    /// A shard's name or, if no shard has that name, a revision.
    pub above: Option<String>,
    pub rewrite: bool,
    /// The most revisions a second.
    pub rate: Option<NonZeroU32>,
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

/// `shardgate raise`.
pub fn raise<'a>(
    request: &'a RaiseRequest,
    config: &'a StorageConfig,
    notify: Notify<'a>,
    stop: &'a CancellationToken,
) -> LocalBoxFuture<'a, anyhow::Result<Raised>> {
    Box::pin(async move {
        let shard = &request.shard;
        let storage = &unless_stopped(stop, Storage::open(config, shard)).await?;
        let target = match &request.above {
            Some(above) => unless_stopped(stop, target_above(config, storage, above)).await?,
            None => 0,
        };
        let work = async |lock: &Lock| {
            if request.rewrite {
                if let Some(seal) = StoredSeal::read(storage).await?.permanent() {
                    bail!("shard \"{shard}\" {seal}; `shardgate unseal {shard}` raises and rewrites it");
                }
                check_rewrite(storage, 0, notify).await?;
            }
            let work = async {
                let floor = Raise { storage, lock, target, rate: request.rate, is_unasked: false, notify }
                    .run()
                    .await?;
                let mut rewritten = None;
                if request.rewrite {
                    // The raise has taken room.
                    check_rewrite(storage, 0, &drop).await?;
                    rewritten = Some(rewrite(storage, lock, floor, notify).await?);
                }
                Ok(Raised { shard: shard.clone(), floor, rewritten })
            };
            let raised = unless_stopped(stop, work).await;
            Ok(raised.context("the raise has stopped, and a later one goes on from there").map_err(Failed)?)
        };
        storage.locked(&format!("shardgate raise {shard}"), stop, work).await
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_etcd_that_turns_slow_still_gets_many_writes_at_once() {
        let mut window = Window::new(128);
        (0..1000).for_each(|_| window.adapt(Duration::from_millis(1)));
        assert_eq!(window.size as usize, 128);
        (0..1000).for_each(|_| window.adapt(Duration::from_millis(15)));
        assert_eq!(window.size.round() as usize, Window::SMALLEST);

        let mut on_kine = Window::new(1);
        [1, 15].into_iter().for_each(|ms| on_kine.adapt(Duration::from_millis(ms)));
        assert_eq!(on_kine.size as usize, 1);
    }

    #[test]
    fn a_raise_leaves_a_tenth_of_the_quota_unless_it_is_small() {
        for (free, gap, step) in [
            (1_000_000_000, 20_000_000, STEP),
            (102_000_000, 20_000_000, 10_000),
            (100_100_000, 20_000_000, 0),
            (50_000_000, 60_000, 0),
            (50_000_000, 2000, 2000),
            (0, 1, 0),
        ] {
            assert_eq!(step_within(&Room { quota: 1_000_000_000, free }, gap), step, "{free} {gap}");
        }
    }
}
