//! Puts every key of a shard again, with the same value, so that each object gets a new version and each watcher an event.
//!
//! A move does that for the clients whose watches it has carried, and `raise --rewrite` and `unseal` after a restore.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::Duration,
};

use anyhow::{anyhow, ensure};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, future::ready, stream};
use tokio::time::{Instant, sleep_until};

use crate::{
    Notice, Notify,
    compare::Size,
    etcd::{Lock, Write},
    keys::{self, Place},
    room,
    storage::Storage,
    storage_migration,
};

/// How many of the most recently written keys go early.
const RECENT_KEYS: usize = 128;
const MAX_RESOURCES: usize = 10_000;
const NODE_LEASES: &str = "leases/kube-node-lease/";
/// The pace on a shard that is serving. etcd could take more, but the API servers and their watchers must keep up.
const KEYS_PER_SECOND: f64 = 5000.0;
const BYTES_PER_SECOND: f64 = (16 << 20) as f64;
/// How much lost time the pace makes up for, since a timer is coarser than the time between two keys.
const BURST: Duration = Duration::from_millis(5);

/// Which keys a client is likely to update soon: Leases, what was written last, and then resources from the smallest up.
#[derive(Default)]
pub(super) struct Urgency {
    /// By the revision of the write.
    recent: BTreeSet<(i64, Bytes)>,
    /// The number of writes seen, by the prefix of their resource.
    sizes: BTreeMap<String, u64>,
}

impl Urgency {
    /// `key` is without the shard's prefix.
    pub(super) fn note(&mut self, key: &[u8], revision: i64) {
        let Some(Place { prefix, .. }) = Place::of(key).filter(|_| !keys::is_event(key)) else { return };
        if let Some(size) = self.sizes.get_mut(prefix) {
            *size += 1;
        } else if self.sizes.len() < MAX_RESOURCES {
            self.sizes.insert(prefix.into(), 1);
        }
        let is_recent = self.recent.len() < RECENT_KEYS
            || self.recent.first().is_some_and(|(oldest, _)| revision > *oldest);
        if is_recent && !key.starts_with(b"leases/") {
            self.recent.retain(|(_, known)| known != key);
            self.recent.insert((revision, Bytes::copy_from_slice(key)));
            if self.recent.len() > RECENT_KEYS {
                self.recent.pop_first();
            }
        }
    }

    /// Ranges that hold every key once, except Events, whose watches are not carried.
    fn ranges(&self) -> Vec<Range<String>> {
        let mut by_size = Vec::from_iter(self.sizes.keys().map(|prefix| keys::under(prefix)));
        by_size.sort_by_key(|range| self.sizes[&range.start]);
        let mut in_key_order = [&by_size[..], &[keys::under("events/")]].concat();
        in_key_order.sort_by(|a, b| a.start.cmp(&b.start));
        by_size.into_iter().chain(keys::gaps_around(&in_key_order)).collect()
    }
}

pub(super) struct Rewrite<'a> {
    storage: &'a Storage,
    lock: &'a Lock,
    /// A key that has changed after this revision is left alone.
    through: i64,
    on_progress: &'a dyn Fn(usize),
    count: Cell<usize>,
}

impl<'a> Rewrite<'a> {
    /// `on_progress` gets the number of keys so far.
    pub(super) fn new(
        storage: &'a Storage,
        lock: &'a Lock,
        through: i64,
        on_progress: &'a dyn Fn(usize),
    ) -> Self {
        Self { storage, lock, through, on_progress, count: Cell::new(0) }
    }

    /// For a shard that nobody uses. Returns the number of keys.
    pub(super) async fn at_once(self) -> anyhow::Result<usize> {
        self.put(self.keys_in(vec![Range::default()]), self.storage.etcd.writes_at_once()).await
    }

    /// For a shard that is serving. Returns the number of keys.
    pub(super) async fn paced(self, urgency: &Urgency) -> anyhow::Result<usize> {
        // A kubelet does not take its Lease from a watch.
        let leases = keys::under("leases/");
        let node_leases = keys::under(NODE_LEASES);
        let leases = self.keys_in(vec![leases.start..node_leases.start, node_leases.end..leases.end]);
        let recent = urgency.recent.iter().rev().map(|(_, key)| Ok((self.storage.absolute(key), 0)));
        let due = Cell::new(Instant::now());
        let keys = leases.chain(stream::iter(recent)).chain(self.keys_in(urgency.ranges()));
        let keys = keys.and_then(async |(key, bytes)| {
            if due.get() > Instant::now() {
                sleep_until(due.get()).await;
            }
            let seconds = KEYS_PER_SECOND.recip().max(bytes as f64 / BYTES_PER_SECOND);
            due.set(due.get().max(Instant::now() - BURST) + Duration::from_secs_f64(seconds));
            Ok((key, bytes))
        });
        self.put(keys, self.storage.etcd.writes_at_once().div_ceil(4)).await
    }

    /// The keys that still need a new revision, each with the size of its value.
    fn keys_in(&self, ranges: Vec<Range<String>>) -> impl Stream<Item = anyhow::Result<(Bytes, usize)>> {
        let scans = stream::iter(ranges).map(async |range| {
            let mut scan = self.storage.scan(&range, None);
            scan.peek().await?;
            anyhow::Ok(scan.into_stream())
        });
        // Most ranges are small or empty, and should not cost a round trip each.
        scans.buffered(self.storage.etcd.distance.min(8)).try_flatten().try_filter_map(|stored| {
            // Steps of a hundred, so that no message is made for each key.
            (self.on_progress)(self.count.get() / 100 * 100);
            let is_old = stored.mod_revision <= self.through;
            ready(Ok(is_old.then(|| (Bytes::copy_from_slice(&stored.key), stored.value.len()))))
        })
    }

    async fn put(
        &self,
        keys: impl Stream<Item = anyhow::Result<(Bytes, usize)>>,
        at_once: usize,
    ) -> anyhow::Result<usize> {
        let Self { storage, lock, through, .. } = *self;
        let migrations = storage_migration::PREFIXES
            .map(keys::under)
            .map(|range| storage.absolute(range.start.as_bytes())..storage.absolute(range.end.as_bytes()));
        let touch = async |(key, _)| {
            ensure!(
                lock.write_unless_created(Write::Touch { key, revision: through }, &migrations, through)
                    .await?,
                "a StorageVersionMigration has begun on shard \"{}\", and would skip objects that get a new version",
                storage.shard
            );
            self.count.set(self.count.get() + 1);
            Ok(())
        };
        keys.try_for_each_concurrent(at_once, touch).await?;
        Ok(self.count.get())
    }
}

/// Refuses a rewrite, after a raise by `gap`, that would fill the etcd or mislead a StorageVersionMigration.
pub(super) async fn check_rewrite(storage: &Storage, gap: i64, notify: Notify<'_>) -> anyhow::Result<()> {
    let mut size = Size::default();
    let mut scan = storage.scan(&Default::default(), None);
    while let Some(stored) = scan.next().await? {
        size.add(stored.key.len() + stored.value.len());
    }
    ensure!(
        size.objects > 0,
        "the etcd of shard \"{}\" has no key under {}; check `etcd.prefix`",
        storage.shard,
        storage.prefix
    );
    storage_migration::ensure_none(storage).await?;
    let mut warnings = Vec::new();
    let problem = room::problem(storage, size, gap, &mut warnings).await;
    warnings.into_iter().for_each(|warning| notify(Notice::Warning(warning)));
    problem.map_or(Ok(()), |problem| Err(anyhow!(problem)))
}

/// Gives each key at or below `floor` a new revision, and returns their number.
pub(super) async fn rewrite(
    storage: &Storage,
    lock: &Lock,
    floor: i64,
    notify: Notify<'_>,
) -> anyhow::Result<usize> {
    let shown = Cell::new(0);
    let show = |count| {
        if shown.replace(count) != count {
            notify(Notice::Count(format!("rewriting shard {}: {count} keys", storage.shard)));
        }
    };
    Rewrite::new(storage, lock, floor, &show).at_once().await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_is_in_one_range_and_small_resources_and_late_writes_come_first() {
        let mut urgency = Urgency::default();
        (0..1000).for_each(|n| urgency.note(format!("configmaps/a/{n}").as_bytes(), 5000 - n));
        for key in ["secrets/a/b", "example.com/widgets/w", "services/specs/a/b", "leases/a/b", "events/a/b"]
        {
            urgency.note(key.as_bytes(), 6000);
        }
        urgency.note(b"secrets/a/b", 6001);
        let latest = Vec::from_iter(urgency.recent.iter().rev().take(4).map(|(_, key)| key.clone()));
        assert_eq!(latest, ["secrets/a/b", "services/specs/a/b", "example.com/widgets/w", "configmaps/a/0"]);
        assert_eq!(urgency.recent.len(), RECENT_KEYS);

        let ranges = urgency.ranges();
        let place = |key: &str| {
            let holds =
                |range: &&Range<String>| *range.start <= *key && (range.end.is_empty() || *key < *range.end);
            assert_eq!(ranges.iter().filter(holds).count(), 1, "{key}");
            ranges.iter().position(|range| holds(&range))
        };
        assert!(!ranges.iter().any(|range| range.contains(&"events/a/b".to_owned())));
        assert!(place("secrets/z/z") < place("configmaps/a/1"));
        for unseen in ["", "example.com/gadgets/g", "services/endpoints/a/b", "~"] {
            assert!(place("configmaps/a/1") < place(unseen), "{unseen}");
        }
    }
}
