//! Follows every change under an etcd's prefix.
//!
//! Other prefixes take revisions too, so the events alone do not show how far the watch has come. Progress notifications
//! would, but in some releases of etcd they overtake events. So the mover writes a *mark* of its own under the prefix:
//! once that has arrived, so has every change before it.

use std::sync::Arc;

use anyhow::ensure;
use tokio_util::task::AbortOnDropHandle;
use tonic::Streaming;

use super::{
    Compacted, Etcd, Event, Lock,
    connection::{Member, with_failover},
    errors::{AnswerTooLarge, Unavailable},
    proto::{WatchCreateRequest, WatchRequest, WatchResponse},
};

/// How many failures in a row the watch survives.
const MAX_REOPENINGS: usize = 3;

pub(crate) struct Watch<'a> {
    lock: &'a Lock,
    stream: Stream,
    position: i64,
    /// The position when the latest mark was written, and that mark's revision.
    before_mark: i64,
    mark: i64,
    /// Whether etcd has compacted any of the revisions that led up to the mark. Before 3.5.16, a watch that lags silently
    /// drops a delete at the very revision of a compaction. The answer is awaited with the next mark, so it adds no delay.
    was_compacted: Option<AbortOnDropHandle<anyhow::Result<bool>>>,
}

type Stream = (Arc<Member>, Streaming<WatchResponse>);

impl<'a> Watch<'a> {
    /// Watches the prefix whose lock this is.
    pub(crate) async fn after(lock: &'a Lock, revision: i64) -> anyhow::Result<Self> {
        Ok(Self {
            lock,
            stream: open(&lock.etcd, revision).await?,
            position: revision,
            before_mark: revision,
            mark: revision,
            was_compacted: None,
        })
    }

    /// Every event up to this revision has been returned.
    pub(crate) fn position(&self) -> i64 {
        self.position
    }

    /// Writes a mark. `next` then returns at least every change that was acknowledged before this call.
    pub(crate) async fn mark(&mut self) -> anyhow::Result<()> {
        self.before_mark = self.position;
        self.mark = self.lock.mark().await?;
        if let Some(was_compacted) = self.was_compacted.take() {
            ensure!(!was_compacted.await??, Compacted);
        }
        Ok(())
    }

    /// The next events, possibly none. `None` once the mark has arrived.
    pub(crate) async fn next(&mut self) -> anyhow::Result<Option<Vec<Event>>> {
        let etcd = &self.lock.etcd;
        if self.position >= self.mark {
            if self.was_compacted.is_none() {
                let etcd = etcd.clone();
                let revision = self.before_mark;
                let check = tokio::spawn(async move { etcd.is_compacted(revision).await });
                self.was_compacted = Some(AbortOnDropHandle::new(check));
            }
            return Ok(None);
        }
        let WatchResponse { mut events, fragment, .. } = self.receive().await?;
        // A fragment's last revision may have further events.
        if let Some(last) = events.last().filter(|_| !fragment) {
            self.position = last.kv.mod_revision;
        }
        events.retain(|event| !etcd.is_own(&event.kv.key));
        Ok(Some(events))
    }

    async fn receive(&mut self) -> anyhow::Result<WatchResponse> {
        let etcd = &self.lock.etcd;
        let mut reopenings = 0;
        loop {
            let (member, responses) = &mut self.stream;
            let error = match member.next(responses).await {
                Ok(response) if response.compact_revision != 0 => return Err(Compacted.into()),
                Ok(response) if !response.canceled => return Ok(response),
                Ok(WatchResponse { cancel_reason, .. }) => {
                    Unavailable(format!("{} has cancelled the watch: {cancel_reason:?}", etcd.address.name))
                        .into()
                }
                Err(error) => error,
            };
            // kine and the grpc-proxy send a backlog in one message. kine's can lack a write that commits out of order. As
            // after a compaction, only comparing all keys again helps.
            ensure!(!(error.is::<AnswerTooLarge>() || etcd.is_kine), Compacted);
            reopenings += 1;
            if !error.is::<Unavailable>() || reopenings > MAX_REOPENINGS {
                return Err(error);
            }
            self.stream = open(etcd, self.position).await?;
        }
    }
}

pub(super) async fn open(etcd: &Etcd, after: i64) -> anyhow::Result<Stream> {
    let open = || async {
        let keys = etcd.all_keys();
        let create = WatchCreateRequest {
            key: keys.start,
            range_end: keys.end,
            start_revision: after + 1,
            fragment: true,
        };
        let member = etcd.connection().member().await?;
        let responses = member.open("/etcdserverpb.Watch/Watch", WatchRequest { create }).await?;
        Ok((member, responses))
    };
    with_failover(open).await
}
