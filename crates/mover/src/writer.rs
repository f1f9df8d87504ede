//! Makes changes on the destination, under its lock.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use quick_cache::unsync::Cache;

use crate::{
    compare::{Change, ChangeKind},
    etcd::{LeaseExpired, Lock, Write},
    keys::{self, Rules},
    storage::{Storage, WRITES_AT_ONCE},
};

/// The size of the lease cache. An API server puts up to a minute's Events under one lease, so real counts are lower.
const MAX_LEASES: usize = 10_000;

pub(super) struct Writer<'a> {
    origin: &'a Storage,
    destination: &'a Storage,
    lock: &'a Lock,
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
        for Change { key, kind } in &mut changes {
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
        let changes = withheld.map(|(key, value)| Change { key, kind: ChangeKind::Put { value, lease: 0 } });
        self.apply_as_they_are(changes.collect()).await
    }

    async fn apply_as_they_are(&mut self, changes: Vec<Change>) -> anyhow::Result<()> {
        let mut stages = BTreeMap::<_, Vec<_>>::new();
        for change in changes {
            self.changed_rules.extend(Rules::of(&change.key).filter(|_| !keys::is_own(&change.key)));
            stages.entry(keys::stage(&change.key)).or_default().push(change);
        }
        for changes in stages.into_values() {
            let mut writes = Vec::with_capacity(changes.len());
            for change in changes {
                writes.push(self.write_for(change).await?);
            }
            let sent = stream::iter(writes).map(|write| self.send(write)).buffer_unordered(WRITES_AT_ONCE);
            let sent: Vec<_> = sent.try_collect().await?;
            if let Some(log) = &mut self.log {
                log.extend(sent);
            }
        }
        Ok(())
    }

    async fn write_for(&mut self, Change { key, kind }: Change) -> anyhow::Result<Write> {
        let key = self.destination.absolute(&key);
        Ok(match kind {
            ChangeKind::Put { value, lease } => match self.lease_for(lease).await? {
                Some(lease) => Write::Put { key, value, lease },
                None => Write::Delete { key },
            },
            ChangeKind::Delete { .. } => Write::Delete { key },
            ChangeKind::Touch { revision } => Write::Touch { key, revision },
        })
    }

    /// A lease on the destination with the remaining TTL of the origin's lease `theirs`. `None` if that has expired.
    async fn lease_for(&mut self, theirs: i64) -> anyhow::Result<Option<i64>> {
        if theirs == 0 {
            return Ok(Some(0));
        }
        if let Some(ours) = self.leases.get(&theirs) {
            return Ok(*ours);
        }
        let ours = match self.origin.etcd.time_to_live(theirs).await? {
            // etcd rounds the TTL down.
            Some(seconds) => Some(self.destination.etcd.grant(seconds + 1).await?),
            None => None,
        };
        self.leases.insert(theirs, ours);
        Ok(ours)
    }

    /// Returns the write's revision and key.
    async fn send(&self, write: Write) -> anyhow::Result<(i64, Bytes)> {
        let key = write.key().clone();
        let revision = match self.lock.write(write).await {
            // The key has expired on the origin too.
            Err(error) if error.is::<LeaseExpired>() => {
                self.lock.write(Write::Delete { key: key.clone() }).await?
            }
            result => result?,
        };
        Ok((revision, key))
    }
}
