//! Brings the origin's later changes to the destination, and notices writes that come after the close.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::{
    MAX_LISTED_KEYS,
    compare::{BATCH_BYTES, BATCH_KEYS, Change, ChangeKind},
    etcd::{Event, Watch},
    keys,
    storage::Storage,
    writer::Writer,
};

pub(super) struct ChangeCopier<'a> {
    origin: &'a Storage,
    watch: Watch,
    /// The origin's revision after the drain. No later change is copied.
    closed_at: Option<i64>,
    /// Keys that changed after `closed_at`, and so were written without going through the gate.
    pub(super) late_writes: Vec<String>,
}

impl<'a> ChangeCopier<'a> {
    /// Starts to watch the origin after `revision`, up to which the destination must already hold the copy.
    pub(super) async fn after(origin: &'a Storage, revision: i64) -> anyhow::Result<Self> {
        Ok(Self {
            origin,
            watch: Watch::after(&origin.etcd, revision).await?,
            closed_at: None,
            late_writes: Vec::new(),
        })
    }

    /// The revision of the origin that the destination holds, until the close.
    pub(super) fn position(&self) -> i64 {
        self.watch.position()
    }

    /// Applies at least every change that the origin had made before this call.
    pub(super) async fn catch_up(&mut self, writer: &mut Writer<'_>) -> anyhow::Result<()> {
        let revision = self.origin.etcd.revision().await?;
        self.advance_to(revision, writer).await
    }

    /// Applies the last changes, and treats any later one as a late write. Call it once the cluster has drained.
    pub(super) async fn close(&mut self, writer: &mut Writer<'_>) -> anyhow::Result<()> {
        let revision = *self.closed_at.insert(self.origin.etcd.revision().await?);
        self.advance_to(revision, writer).await
    }

    async fn advance_to(&mut self, revision: i64, writer: &mut Writer<'_>) -> anyhow::Result<()> {
        while self.position() < revision {
            // Only a key's last change in a batch is applied.
            let mut batch = BTreeMap::new();
            let mut bytes = 0;
            while self.position() < revision && batch.len() < BATCH_KEYS && bytes < BATCH_BYTES {
                let events = self.watch.next().await?;
                for change in events.iter().filter_map(|event| self.change_of(event)) {
                    bytes += change.bytes();
                    batch.insert(change.key.clone(), change);
                }
            }
            writer.apply(batch.into_values().collect()).await?;
        }
        Ok(())
    }

    fn change_of(&mut self, Event { is_delete, kv }: &Event) -> Option<Change> {
        let key = self.origin.relative(&kv.key).filter(|key| !keys::is_own(key))?;
        if self.closed_at.is_some_and(|closed_at| kv.mod_revision > closed_at) {
            let shown = self.origin.show(key);
            if !keys::is_event(key)
                && self.late_writes.len() < MAX_LISTED_KEYS
                && !self.late_writes.contains(&shown)
            {
                self.late_writes.push(shown);
            }
            return None;
        }
        Some(match is_delete {
            true => {
                Change { key: Bytes::copy_from_slice(key), kind: ChangeKind::Delete { is_maintained: false } }
            }
            false => Change::put(key, kv),
        })
    }
}
