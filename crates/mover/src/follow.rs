//! Brings the origin's later changes to the destination.

use std::{collections::BTreeMap, time::Duration};

use anyhow::anyhow;
use bytes::Bytes;
use tokio::time::{Instant, timeout};

use crate::{
    changes::ChangeLog,
    compare::{Change, ChangeKind, is_full},
    etcd::{Event, Lock, Watch},
    keys,
    rewrite::Urgency,
    storage::Storage,
    writer::Writer,
};

/// By how much copying some changes may take longer than the origin took to make them. It allows for a member of
/// etcd that falls silent, and for the change to another.
const MAX_SLIP: Duration = Duration::from_secs(25);

pub(super) struct ChangeCopier<'a> {
    origin: &'a Storage,
    watch: Watch<'a>,
    /// When the origin was at `position`.
    as_of: Instant,
    pub(super) log: ChangeLog,
    pub(super) urgency: Urgency,
}

impl<'a> ChangeCopier<'a> {
    /// Starts to watch the origin after `revision`, up to which the destination must already hold the copy.
    pub(super) async fn after(
        (origin, lock): (&'a Storage, &'a Lock),
        (revision, as_of): (i64, Instant),
        log: ChangeLog,
        urgency: Urgency,
    ) -> anyhow::Result<Self> {
        Ok(Self { origin, watch: Watch::after(lock, revision).await?, as_of, log, urgency })
    }

    /// The revision of the origin that the destination holds.
    pub(super) fn position(&self) -> i64 {
        self.watch.position()
    }

    /// Applies at least every change that the origin had made before this call. Returns whether there was any.
    pub(super) async fn catch_up(&mut self, writer: &mut Writer<'_>) -> anyhow::Result<bool> {
        let behind = std::mem::replace(&mut self.as_of, Instant::now()).elapsed();
        let copied = timeout(behind + MAX_SLIP, self.copy_changes(writer)).await;
        copied.map_err(|_| {
            anyhow!(
                "the changes of {} have taken over {} to copy, so the cluster's writes come faster than the link carries them, or an \
                 etcd hangs; move at a quieter time, or over a faster link",
                wire::duration::format_ms(behind.as_millis() as u64),
                wire::duration::format_ms((behind + MAX_SLIP).as_millis() as u64),
            )
        })?
    }

    async fn copy_changes(&mut self, writer: &mut Writer<'_>) -> anyhow::Result<bool> {
        self.watch.mark().await?;
        let mut has_changed = false;
        // Only a key's last change in a batch is applied.
        let mut batch = BTreeMap::new();
        let mut bytes = 0;
        while let Some(events) = self.watch.next().await? {
            for Event { kv, .. } in &events {
                if let Some(key) = self.origin.relative(&kv.key).filter(|key| !keys::is_event(key)) {
                    self.log.note(key, kv.mod_revision);
                    self.urgency.note(key, kv.mod_revision);
                }
            }
            for change in events.iter().filter_map(|event| self.change_of(event)) {
                has_changed = true;
                bytes += change.bytes();
                batch.insert(change.key.clone(), change);
            }
            if is_full(batch.len(), bytes, writer.destination) {
                writer.apply(std::mem::take(&mut batch).into_values().collect()).await?;
                bytes = 0;
            }
        }
        writer.apply(batch.into_values().collect()).await?;
        Ok(has_changed)
    }

    fn change_of(&self, Event { is_delete, kv }: &Event) -> Option<Change> {
        let key =
            self.origin.relative(&kv.key).filter(|key| !keys::is_own(key) && !self.origin.leaves(key))?;
        Some(match is_delete {
            true => Change {
                key: Bytes::copy_from_slice(key),
                kind: ChangeKind::Delete { is_maintained: false },
                is_new: false,
            },
            false => Change::put(key, kv),
        })
    }
}
