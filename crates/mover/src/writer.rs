//! Makes changes on the destination, under its lock.

use std::collections::BTreeMap;

use futures_util::{StreamExt, TryStreamExt, stream};
use quick_cache::unsync::Cache;

use crate::{
    compare::{Change, ChangeKind},
    etcd::{LeaseExpired, Lock, Write},
    keys,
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
}

impl<'a> Writer<'a> {
    pub(super) fn new(origin: &'a Storage, destination: &'a Storage, lock: &'a Lock) -> Self {
        Self { origin, destination, lock, leases: Cache::new(MAX_LEASES) }
    }

    /// Returns once etcd has acknowledged all of `changes`. They are sent concurrently, so no key may occur twice.
    pub(super) async fn apply(&mut self, changes: Vec<Change>) -> anyhow::Result<()> {
        let mut stages = BTreeMap::<_, Vec<_>>::new();
        for change in changes {
            stages.entry(keys::stage(&change.key)).or_default().push(change);
        }
        for changes in stages.into_values() {
            let mut writes = Vec::with_capacity(changes.len());
            for change in changes {
                writes.push(self.write_for(change).await?);
            }
            stream::iter(writes)
                .map(Ok)
                .try_for_each_concurrent(WRITES_AT_ONCE, |write| self.send(write))
                .await?;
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

    async fn send(&self, write: Write) -> anyhow::Result<()> {
        let (Write::Put { key, .. } | Write::Delete { key } | Write::Touch { key, .. }) = &write;
        let key = key.clone();
        match self.lock.write(write).await {
            // The key has expired on the origin too.
            Err(error) if error.is::<LeaseExpired>() => self.lock.write(Write::Delete { key }).await,
            result => result,
        }
    }
}
