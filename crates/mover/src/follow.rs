//! Brings the origin's later changes to the destination.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::{
    changes::ChangeLog,
    compare::{BATCH_BYTES, BATCH_KEYS, Change, ChangeKind},
    etcd::{Event, Watch},
    keys,
    rewrite::Urgency,
    storage::Storage,
    writer::Writer,
};

pub(super) struct ChangeCopier<'a> {
    origin: &'a Storage,
    watch: Watch,
    pub(super) log: ChangeLog,
    pub(super) urgency: Urgency,
}

impl<'a> ChangeCopier<'a> {
    /// Starts to watch the origin after `revision`, up to which the destination must already hold the copy.
    pub(super) async fn after(
        origin: &'a Storage,
        revision: i64,
        log: ChangeLog,
        urgency: Urgency,
    ) -> anyhow::Result<Self> {
        Ok(Self { origin, watch: Watch::after(&origin.etcd, revision).await?, log, urgency })
    }

    /// The revision of the origin that the destination holds.
    pub(super) fn position(&self) -> i64 {
        self.watch.position()
    }

    /// Applies at least every change that the origin had made before this call. Returns whether there was any.
    pub(super) async fn catch_up(&mut self, writer: &mut Writer<'_>) -> anyhow::Result<bool> {
        let revision = self.origin.etcd.revision().await?;
        let mut has_changed = false;
        while self.position() < revision {
            // Only a key's last change in a batch is applied.
            let mut batch = BTreeMap::new();
            let mut bytes = 0;
            while self.position() < revision && batch.len() < BATCH_KEYS && bytes < BATCH_BYTES {
                let events = self.watch.next().await?;
                for Event { kv, .. } in &events {
                    if let Some(key) = self.origin.relative(&kv.key).filter(|key| !keys::is_event(key)) {
                        self.log.note(key, kv.mod_revision);
                        self.urgency.note(key, kv.mod_revision);
                    }
                }
                for change in events.iter().filter_map(|event| self.change_of(event)) {
                    bytes += change.bytes();
                    batch.insert(change.key.clone(), change);
                }
            }
            has_changed |= !batch.is_empty();
            writer.apply(batch.into_values().collect()).await?;
        }
        Ok(has_changed)
    }

    fn change_of(&self, Event { is_delete, kv }: &Event) -> Option<Change> {
        let key = self.origin.relative(&kv.key).filter(|key| !keys::is_own(key))?;
        Some(match is_delete {
            true => {
                Change { key: Bytes::copy_from_slice(key), kind: ChangeKind::Delete { is_maintained: false } }
            }
            false => Change::put(key, kv),
        })
    }
}
