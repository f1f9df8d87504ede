//! Follows every change in an etcd.
//!
//! The watch covers all keys, not one prefix. Each revision then has an event, so the events alone show how far the
//! watch has come. Progress notifications are not used, because in older releases of etcd they can overtake events.

use anyhow::{Context, ensure};
use tonic::Streaming;

use super::{
    Compacted, Etcd, Event,
    proto::{WatchCreateRequest, WatchRequest, WatchResponse},
};

pub(crate) struct Watch {
    etcd: Etcd,
    responses: Streaming<WatchResponse>,
    /// The revision of the last event that was returned. That revision may have further events.
    last_seen: i64,
    position: i64,
}

impl Watch {
    pub(crate) async fn after(etcd: &Etcd, revision: i64) -> anyhow::Result<Self> {
        // From the zero byte to the zero byte is etcd's way to say all keys.
        let create = WatchCreateRequest {
            key: "\0".into(),
            range_end: "\0".into(),
            start_revision: revision + 1,
            fragment: true,
        };
        let responses = etcd.open("/etcdserverpb.Watch/Watch", WatchRequest { create }).await?;
        Ok(Self { etcd: etcd.clone(), responses, last_seen: revision, position: revision })
    }

    /// Every event up to this revision has been returned.
    pub(crate) fn position(&self) -> i64 {
        self.position
    }

    /// The next events, possibly none. Call only when etcd is known to be past `position`, or the wait times out.
    pub(crate) async fn next(&mut self) -> anyhow::Result<Vec<Event>> {
        let response = self.etcd.answer(self.responses.message()).await?;
        let response = response.with_context(|| format!("{} has ended the watch", self.etcd.name))?;
        ensure!(response.compact_revision == 0, Compacted);
        ensure!(
            !response.canceled,
            "{} has cancelled the watch: {:?}",
            self.etcd.name,
            response.cancel_reason
        );
        for event in &response.events {
            // A gap in the revisions: some etcd releases silently drop a delete at the very revision of a compaction.
            ensure!(event.kv.mod_revision <= self.last_seen + 1, Compacted);
            self.last_seen = event.kv.mod_revision;
        }
        if !response.fragment {
            self.position = self.last_seen;
        }
        Ok(response.events)
    }
}
