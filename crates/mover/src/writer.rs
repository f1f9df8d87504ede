//! Makes changes on the destination, under its lock.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use quick_cache::unsync::Cache;

use crate::{
    compare::{Change, ChangeKind},
    etcd::{LeaseExpired, Lock, RequestTooLarge, Write},
    keys::{self, Rules},
    storage::Storage,
};

/// The size of the lease cache. An API server puts up to a minute's Events under one lease, so real counts are lower.
const MAX_LEASES: usize = 10_000;

pub(super) struct Writer<'a> {
    origin: &'a Storage,
    pub(super) destination: &'a Storage,
    pub(super) lock: &'a Lock,
    /// The destination's lease for each of the origin's. `None` for a lease that has expired.
    leases: Cache<i64, Option<i64>>,
    /// The true values of the CustomResourceDefinitions that are being deleted. Until the close the destination gets them
    /// unmarked, or its own finalizer could delete the objects of a definition that the origin has installed again.
    withheld: BTreeMap<Bytes, Bytes>,
    /// The kinds of rules that have been written, and that the destination may not enforce yet.
    pub(super) changed_rules: BTreeSet<Rules>,
    /// If set, gets the revision and the whole key of each write.
    pub(super) log: Option<HashSet<(i64, Bytes)>>,
}

impl<'a> Writer<'a> {
    pub(super) fn new(origin: &'a Storage, destination: &'a Storage, lock: &'a Lock) -> Self {
        Self {
            origin,
            destination,
            lock,
            leases: Cache::new(MAX_LEASES),
            withheld: BTreeMap::new(),
            changed_rules: BTreeSet::new(),
            log: None,
        }
    }

    /// Returns once etcd has acknowledged all of `changes`. They are sent concurrently, so no key may occur twice.
    pub(super) async fn apply(&mut self, mut changes: Vec<Change>) -> anyhow::Result<()> {
        for Change { key, kind, .. } in &mut changes {
            self.withheld.remove(key);
            if let ChangeKind::Put { value, .. } = kind
                && let Some(unmarked) = keys::definition_before_deletion(key, value)
            {
                self.withheld.insert(key.clone(), std::mem::replace(value, unmarked.into()));
            }
        }
        self.apply_as_they_are(changes).await
    }

    pub(super) fn is_withheld(&self, key: &[u8]) -> bool {
        self.withheld.contains_key(key)
    }

    /// Writes the true values of the definitions that are being deleted. Call it in the close.
    pub(super) async fn release_withheld(&mut self) -> anyhow::Result<()> {
        let withheld = std::mem::take(&mut self.withheld).into_iter();
        let changes = withheld.map(|(key, value)| Change {
            key,
            kind: ChangeKind::Put { value, lease: 0 },
            is_new: false,
        });
        self.apply_as_they_are(changes.collect()).await
    }

    async fn apply_as_they_are(&mut self, changes: Vec<Change>) -> anyhow::Result<()> {
        let leases = self.leases_for(&changes).await?;
        let mut stages = BTreeMap::<_, Vec<_>>::new();
        for change in changes {
            self.changed_rules.extend(Rules::of(&change.key).filter(|_| !keys::is_own(&change.key)));
            stages.entry(keys::stage(&change.key)).or_default().push(change);
        }
        for changes in stages.into_values() {
            let writes = changes.into_iter().map(|change| self.write_for(change, &leases));
            let at_once = self.destination.etcd.writes_at_once();
            let sent = stream::iter(writes).map(|write| self.send(write)).buffer_unordered(at_once);
            let sent: Vec<_> = sent.try_collect().await?;
            if let Some(log) = &mut self.log {
                log.extend(sent);
            }
        }
        Ok(())
    }

    fn write_for(&self, Change { key, kind, .. }: Change, leases: &BTreeMap<i64, Option<i64>>) -> Write {
        let key = self.destination.absolute(&key);
        match kind {
            ChangeKind::Put { value, lease } => match leases.get(&lease).copied().unwrap_or(Some(0)) {
                Some(lease) => Write::Put { key, value, lease },
                None => Write::Delete { key },
            },
            ChangeKind::Delete { .. } => Write::Delete { key },
            ChangeKind::Touch { revision } => Write::Touch { key, revision },
        }
    }

    /// For each of the origin's leases in `changes`, one on the destination with its remaining TTL, or `None` if it has
    /// expired.
    async fn leases_for(&mut self, changes: &[Change]) -> anyhow::Result<BTreeMap<i64, Option<i64>>> {
        let theirs = BTreeSet::from_iter(changes.iter().filter_map(|change| match change.kind {
            ChangeKind::Put { lease, .. } if lease != 0 => Some(lease),
            _ => None,
        }));
        let pairs = stream::iter(theirs).map(async |theirs| {
            let ours = match self.leases.peek(&theirs) {
                Some(ours) => *ours,
                None => match self.origin.etcd.time_to_live(theirs).await? {
                    // etcd rounds the TTL down.
                    Some(seconds) => Some(self.destination.etcd.grant(seconds + 1).await?),
                    None => None,
                },
            };
            anyhow::Ok((theirs, ours))
        });
        let leases: BTreeMap<_, _> =
            pairs.buffer_unordered(self.destination.etcd.writes_at_once()).try_collect().await?;
        leases.iter().for_each(|(theirs, ours)| self.leases.insert(*theirs, *ours));
        Ok(leases)
    }

    /// Returns the write's revision and key.
    async fn send(&self, write: Write) -> anyhow::Result<(i64, Bytes)> {
        let key = write.key().clone();
        let revision = match self.lock.write(write).await {
            // The key has expired on the origin too.
            Err(error) if error.is::<LeaseExpired>() => {
                self.lock.write(Write::Delete { key: key.clone() }).await?
            }
            Err(error) if error.is::<RequestTooLarge>() => {
                return Err(error.context(format!(
                    "cannot copy the key {}",
                    String::from_utf8_lossy(&key).escape_debug()
                )));
            }
            result => result?,
        };
        Ok((revision, key))
    }
}
