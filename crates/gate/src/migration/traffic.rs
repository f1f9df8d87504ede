//! The requests that a migration must find: streams to end, writes to wait for, held requests to release.
//!
//! Each request is registered under its cluster as the caller spelled it, and the spelling is resolved only during a
//! search. So a migration that declares a workspace path also finds the requests that used that path earlier.
//! Registering locks only the thread's own partition; a search locks every partition, and is rare.

use std::{
    any::Any,
    sync::{Arc, Mutex, OnceLock, atomic::AtomicBool},
    task::{Context, Poll},
};

use futures_util::task::AtomicWaker;
use slab::Slab;
use tokio_util::sync::CancellationToken;
use transport::{
    http::Body,
    sync::{lock, thread_number},
};
use wire::Scope;

use super::carry::OpenWatch;

const PARTITIONS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RequestKind {
    Watch,
    /// A tunnel, a log or a proxied response.
    Stream,
    /// A write that has no answer from the shard yet.
    Write,
    /// A request that waits for its cluster to reopen.
    Held,
}

/// How many tracked requests of each kind are in flight.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LiveCounts {
    pub(crate) watches: usize,
    pub(crate) streams: usize,
    pub(crate) writes: usize,
    pub(crate) held: usize,
}

impl LiveCounts {
    pub(super) fn count(&mut self, kind: RequestKind) {
        *match kind {
            RequestKind::Watch => &mut self.watches,
            RequestKind::Stream => &mut self.streams,
            RequestKind::Write => &mut self.writes,
            RequestKind::Held => &mut self.held,
        } += 1;
    }
}

/// Why the gate ends a stream or a hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum EndReason {
    /// The cluster closed or reopened: a watcher must list again.
    Changed,
    /// The gate is stopping: a watcher may resume.
    Shutdown,
}

/// A request in flight, shared between the task that serves it and any change that finds it.
pub(crate) struct TrackedRequest {
    pub(crate) scope: Scope,
    pub(crate) kind: RequestKind,
    /// The revision of the state that admitted the request.
    pub(crate) admitted_at: u64,
    /// Whether the request is a wildcard list or watch that is ended after kcp has moved a cluster. See `wildcards`.
    pub(crate) is_relisted: bool,
    /// Set if a write's request body has broken off, in which case the write cannot commit.
    pub(crate) is_incomplete: AtomicBool,
    /// For a watch that the shard has accepted: its `activity::clients::Watch`, a type that this module may not import.
    pub(crate) watcher: OnceLock<Box<dyn Any + Send + Sync>>,
    /// Set for a watch that a move may carry to another shard.
    pub(crate) carriable: OnceLock<Arc<OpenWatch>>,
    ending: OnceLock<EndReason>,
    waker: AtomicWaker,
    /// For a write: cancelled when its `Ticket` is dropped.
    finished: Option<CancellationToken>,
    /// The shard's response body. It is kept here so that `cut` can drop it even if a stuck client never reads.
    pub(crate) source: Mutex<Option<Body>>,
}

impl TrackedRequest {
    /// Asks the stream to end at its next chance.
    pub(crate) fn end(&self, ending: EndReason) {
        self.end_quietly(ending);
        self.wake();
    }

    /// Like [`Self::end`], but without waking the task: an idle stream does not notice until [`Self::wake`].
    pub(crate) fn end_quietly(&self, ending: EndReason) {
        let _ = self.ending.set(ending);
    }

    pub(crate) fn wake(&self) {
        self.waker.wake();
    }

    /// Drops the shard's response body at once, even in the middle of an event.
    pub(crate) fn cut(&self) {
        drop(lock(&self.source).take());
        self.waker.wake();
    }

    /// Waits until a write has its answer.
    pub(crate) async fn finished(&self) {
        if let Some(finished) = &self.finished {
            finished.cancelled().await;
        }
    }

    /// Ready once the request has been asked to end. Only the task that polled last is woken.
    pub(crate) fn poll_ending(&self, cx: &mut Context<'_>) -> Poll<EndReason> {
        self.waker.register(cx.waker());
        self.ending.get().map_or(Poll::Pending, |ending| Poll::Ready(*ending))
    }

    /// Whether the request still counts as in flight. A write counts until it is answered, even if asked to end.
    pub(crate) fn is_live(&self) -> bool {
        self.kind == RequestKind::Write || self.ending.get().is_none()
    }
}

type Partition = Mutex<Slab<Arc<TrackedRequest>>>;

/// The registry of tracked requests.
#[derive(Default)]
pub(crate) struct Traffic {
    partitions: [Arc<Partition>; PARTITIONS],
}

impl Traffic {
    pub(crate) fn register(
        &self,
        scope: Scope,
        kind: RequestKind,
        admitted_at: u64,
        is_relisted: bool,
    ) -> Ticket {
        let entry = Arc::new(TrackedRequest {
            scope,
            kind,
            admitted_at,
            is_relisted,
            is_incomplete: AtomicBool::new(false),
            watcher: OnceLock::new(),
            carriable: OnceLock::new(),
            ending: OnceLock::new(),
            waker: AtomicWaker::new(),
            finished: (kind == RequestKind::Write).then(CancellationToken::new),
            source: Mutex::default(),
        });
        let partition = self.partitions[thread_number() % PARTITIONS].clone();
        let key = lock(&partition).insert(entry.clone());
        Ticket { entry, partition, key }
    }

    /// The entries that `wanted` accepts. None that was registered before this call, and still is, can be missed.
    pub(crate) fn find(&self, wanted: impl Fn(&TrackedRequest) -> bool) -> Vec<Arc<TrackedRequest>> {
        let mut found = Vec::new();
        for partition in &self.partitions {
            found.extend(
                lock(partition).iter().filter(|(_, entry)| wanted(entry)).map(|(_, entry)| entry.clone()),
            );
        }
        found
    }

    pub(crate) fn live_totals(&self) -> LiveCounts {
        let mut totals = LiveCounts::default();
        self.find(TrackedRequest::is_live).iter().for_each(|entry| totals.count(entry.kind));
        totals
    }
}

/// Keeps a request registered until dropped. For a stream, it moves from the request's future to the body or tunnel.
pub(crate) struct Ticket {
    pub(crate) entry: Arc<TrackedRequest>,
    partition: Arc<Partition>,
    key: usize,
}

impl Ticket {
    pub(crate) async fn ending(&self) -> EndReason {
        std::future::poll_fn(|cx| self.entry.poll_ending(cx)).await
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        lock(&self.partition).remove(self.key);
        // A search may still hold an `Arc` of the entry, which must not keep the shard's stream open.
        self.entry.cut();
        self.entry.finished.iter().for_each(CancellationToken::cancel);
    }
}
