//! Keeps the destination equal to the copy, from the verification to the finish.
//!
//! The destination's own controllers run meanwhile. What they change is put right, and any other change that is not the
//! mover's fails the move.

use std::collections::{BTreeSet, HashSet};

use anyhow::ensure;
use bytes::Bytes;

use crate::{
    MAX_LISTED_KEYS,
    compare::{BATCH_KEYS, Change, ChangeKind, Size, change_of, compare},
    etcd::Watch,
    keys,
    storage::Storage,
    writer::Writer,
};

pub(super) struct DriftGuard<'a> {
    origin: &'a Storage,
    destination: &'a Storage,
    floor: i64,
    watch: Watch,
    /// The keys that the destination's API server has changed.
    pub(super) changed_by_destination: BTreeSet<String>,
}

impl<'a> DriftGuard<'a> {
    /// Starts to watch the destination, and compares every key and value with the origin's at `revision`. Also returns
    /// the size of the origin's objects.
    pub(super) async fn verify(
        (origin, revision): (&'a Storage, i64),
        (destination, floor): (&'a Storage, i64),
        writer: &mut Writer<'_>,
    ) -> anyhow::Result<(Self, Size)> {
        let watch = Watch::after(&destination.etcd, destination.etcd.revision().await?).await?;
        writer.log = Some(HashSet::new());
        let mut this = Self { origin, destination, floor, watch, changed_by_destination: BTreeSet::new() };
        let size = compare((origin, revision), (destination, floor), None, async |changes, _| {
            this.mend(changes, writer).await
        });
        let size = size.await?;
        Ok((this, size))
    }

    /// The destination's revision up to which every change has been looked at.
    pub(super) fn position(&self) -> i64 {
        self.watch.position()
    }

    /// Deals with what others have changed since the last call. The destination must hold the origin at `revision`.
    pub(super) async fn put_right(&mut self, revision: i64, writer: &mut Writer<'_>) -> anyhow::Result<()> {
        let latest = self.destination.etcd.revision().await?;
        let own_writes = writer.log.replace(HashSet::new()).unwrap_or_default();
        let mut changed = BTreeSet::new();
        while self.position() < latest {
            for event in self.watch.next().await? {
                let key = self
                    .destination
                    .relative(&event.kv.key)
                    .filter(|key| !keys::is_own(key) && !keys::is_event(key));
                let is_own_write = own_writes.contains(&(event.kv.mod_revision, event.kv.key.clone()));
                changed.extend(key.filter(|_| !is_own_write).map(Bytes::copy_from_slice));
            }
            ensure!(changed.len() <= BATCH_KEYS, self.complaint(changed.first().unwrap_or(&Bytes::new())));
        }
        for key in changed {
            let (wanted, found) = tokio::try_join!(
                self.origin.etcd.get_at(self.origin.absolute(&key), revision),
                self.destination.etcd.get(self.destination.absolute(&key))
            )?;
            let change = change_of(&key, (wanted.as_ref(), found.as_ref()), self.floor);
            self.mend(Vec::from_iter(change), writer).await?;
        }
        Ok(())
    }

    async fn mend(&mut self, changes: Vec<Change>, writer: &mut Writer<'_>) -> anyhow::Result<()> {
        for Change { key, kind } in changes.iter().filter(|change| !writer.is_withheld(&change.key)) {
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

    fn complaint(&self, key: &[u8]) -> String {
        format!(
            "the key {} has changed on shard \"{}\" since it was copied; stop whatever writes to that shard, such as a \
             controller manager that is connected to it",
            self.destination.show(key),
            self.destination.shard
        )
    }
}
