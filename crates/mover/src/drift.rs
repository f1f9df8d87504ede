//! Keeps the destination equal to the copy, from the verification to the finish.
//!
//! The destination's own controllers run meanwhile. What they change is put right, and any other change that is not the
//! mover's fails the move.

use std::collections::{BTreeSet, HashSet};

use anyhow::ensure;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use wire::ShardName;

use crate::{
    MAX_LISTED_KEYS,
    compare::{BATCH_KEYS, Change, ChangeKind, Size, change_of, compare},
    etcd::{Compacted, Watch},
    keys,
    storage::Storage,
    writer::Writer,
};

const READS_AT_ONCE: usize = 32;

#[derive(Debug, thiserror::Error)]
#[error(
    "the key {key} has changed on shard \"{shard}\" since it was copied; stop whatever writes to that shard, such as a \
     controller manager that is connected to it"
)]
struct Drifted {
    key: String,
    shard: ShardName,
}

pub(super) struct DriftGuard<'a> {
    origin: &'a Storage,
    destination: &'a Storage,
    floor: i64,
    watch: Watch<'a>,
    /// The keys that the destination's API server has changed.
    pub(super) changed_by_destination: BTreeSet<String>,
}

impl<'a> DriftGuard<'a> {
    /// Starts to watch the destination, and compares every key and value with the origin's at `revision`. Also returns
    /// the size of the origin's objects.
    pub(super) async fn verify(
        (origin, revision): (&'a Storage, i64),
        (destination, floor): (&'a Storage, i64),
        writer: &mut Writer<'a>,
    ) -> anyhow::Result<(Self, Size)> {
        let watch = Watch::after(writer.lock, destination.etcd.revision().await?).await?;
        writer.log = Some(HashSet::new());
        let mut this = Self { origin, destination, floor, watch, changed_by_destination: BTreeSet::new() };
        let size = compare((origin, revision), (destination, floor), None, async |changes, _| {
            this.mend(changes, writer).await
        });
        let size = match size.await {
            // The backlog of kine's watch may have lacked that change.
            Err(error) if origin.etcd.is_kine && error.is::<Drifted>() => {
                return Err(error.context(Compacted));
            }
            size => size?,
        };
        Ok((this, size))
    }

    /// The destination's revision up to which every change has been looked at.
    pub(super) fn position(&self) -> i64 {
        self.watch.position()
    }

    /// Deals with what others have changed since the last call. The destination must hold the origin at `revision`.
    pub(super) async fn put_right(&mut self, revision: i64, writer: &mut Writer<'_>) -> anyhow::Result<()> {
        self.watch.mark().await?;
        let own_writes = writer.log.replace(HashSet::new()).unwrap_or_default();
        let mut changed = BTreeSet::new();
        while let Some(events) = self.watch.next().await? {
            for event in events {
                let key = self
                    .destination
                    .relative(&event.kv.key)
                    .filter(|key| !keys::is_own(key) && !keys::is_event(key));
                let is_own_write = own_writes.contains(&(event.kv.mod_revision, event.kv.key.clone()));
                changed.extend(key.filter(|_| !is_own_write).map(Bytes::copy_from_slice));
            }
            ensure!(changed.len() <= BATCH_KEYS, self.complaint(changed.first().unwrap_or(&Bytes::new())));
        }
        let changes = stream::iter(changed).map(async |key| {
            let (wanted, found) = tokio::try_join!(
                self.origin.etcd.get_at(self.origin.absolute(&key), revision),
                self.destination.etcd.get(self.destination.absolute(&key))
            )?;
            anyhow::Ok(change_of(&key, (wanted.as_ref(), found.as_ref()), self.floor))
        });
        let changes: Vec<_> = changes.buffered(READS_AT_ONCE).try_collect().await?;
        self.mend(changes.into_iter().flatten().collect(), writer).await
    }

    async fn mend(&mut self, changes: Vec<Change>, writer: &mut Writer<'_>) -> anyhow::Result<()> {
        for Change { key, kind, .. } in changes.iter().filter(|change| !writer.is_withheld(&change.key)) {
            let is_maintained = match kind {
                // A leased key may expire on the destination just before it does on the origin.
                ChangeKind::Touch { .. } | ChangeKind::Put { lease: 1.., .. } => continue,
                ChangeKind::Put { value, .. } => keys::is_maintained(key, value),
                ChangeKind::Delete { is_maintained } => *is_maintained,
            };
            ensure!(is_maintained, self.complaint(key));
            if self.changed_by_destination.len() < MAX_LISTED_KEYS && !keys::is_event(key) {
                self.changed_by_destination.insert(self.destination.show(key));
            }
        }
        writer.apply(changes).await
    }

    fn complaint(&self, key: &[u8]) -> Drifted {
        Drifted { key: self.destination.show(key), shard: self.destination.shard.clone() }
    }
}
