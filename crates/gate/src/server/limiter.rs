//! Keeps a listener's connections, and the memory of their request headers, within limits.
//!
//! At the connection limit, the longest idle connections are closed, starting with those that never sent a request. So
//! clients that connect and send nothing, or send slowly, displace only each other.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use config::Limits;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::task_tracker::TaskTrackerToken};
use transport::{
    budget::Budget,
    descriptors::{self, Descriptor, DescriptorUse},
    sync::lock,
};
use wire::framing::Http1Progress;

use super::{Limit, LimitCounters, Shutdown, unread::UnreadResponses};

/// The limit on idle connections. Opening one needs no credential, and each takes about 30 KiB.
const MAX_IDLE: usize = 4096;
/// How long a connection must have been idle before it is closed for exceeding `MAX_IDLE`.
const IDLE_GRACE: Duration = Duration::from_secs(2);
/// How long a connection must have been idle before it is closed to make room for a new one.
const FULL_GRACE: Duration = Duration::from_millis(250);
/// After a search finds no idle connection to close, the next search waits this long.
const SEARCH_INTERVAL: Duration = Duration::from_millis(50);
/// How long a connection over the limit waits for a refusal permit. Without one, it is closed with no response.
const REFUSAL_WAIT: Duration = Duration::from_millis(100);
/// The size that a request's headers may have without counting against `limits.headerMemoryMiB`.
pub(super) const FREE_HEADER_BYTES: usize = 16 << 10;

const UNKNOWN_LEN: u64 = u64::MAX;

/// What the limiter knows of one connection.
pub(super) struct TrackedConnection {
    id: u64,
    pub(super) limiter: Arc<ConnectionLimiter>,
    /// Cancelling this closes the connection, even with requests open.
    pub(super) close: CancellationToken,
    /// Accepted over the connection limit, only to be answered with 503.
    pub(super) is_over_limit: bool,
    requests_begun: AtomicU64,
    requests_open: AtomicUsize,
    /// In milliseconds since `ConnectionLimiter::started`.
    idle_since: AtomicU64,
    /// Bytes of header memory charged for the largest headers so far, because their buffers stay allocated.
    charged_bytes: AtomicUsize,
    /// Set while headers that raised `charged_bytes` are arriving. Even a busy connection may then be evicted.
    pub(super) is_reading_large_headers: AtomicBool,
    /// On HTTP/1.1: the number of the last request if its body has not been seen to end, and otherwise 0.
    pub(super) upload: AtomicU64,
    /// On HTTP/1.1: the length of the last request's body, or `UNKNOWN_LEN`.
    body_len: AtomicU64,
    may_become_tunnel: AtomicBool,
}

impl TrackedConnection {
    pub(super) fn requests_begun(&self) -> u64 {
        self.requests_begun.load(Relaxed)
    }

    pub(super) fn is_busy(&self) -> bool {
        self.requests_open.load(Relaxed) > 0
    }

    pub(super) fn begin_request(self: &Arc<Self>) -> BusyGuard {
        self.requests_begun.fetch_add(1, Relaxed);
        self.requests_open.fetch_add(1, Relaxed);
        BusyGuard(self.clone())
    }

    pub(super) fn note_http1_request(&self, body_len: Option<u64>, may_become_tunnel: bool) {
        self.may_become_tunnel.store(may_become_tunnel, Relaxed);
        self.body_len.store(body_len.unwrap_or(UNKNOWN_LEN), Relaxed);
    }

    pub(super) fn http1_progress(&self) -> Http1Progress {
        Http1Progress {
            requests_begun: self.requests_begun(),
            body_len: Some(self.body_len.load(Relaxed)).filter(|len| *len != UNKNOWN_LEN),
            may_become_tunnel: self.may_become_tunnel.load(Relaxed),
            is_busy: self.is_busy(),
            is_uploading: self.upload.load(Relaxed) != 0,
        }
    }

    /// Counts the connection as busy for the rest of its life, because it has become a tunnel.
    pub(super) fn stay_busy(&self) {
        self.requests_open.fetch_add(1, Relaxed);
    }

    /// Charges request headers of this size to the budget. Returns false if the connection must close for lack of room.
    pub(super) fn charge_header_memory(&self, bytes: usize) -> bool {
        let owed = bytes.saturating_sub(FREE_HEADER_BYTES);
        if owed <= self.charged_bytes.load(Relaxed) {
            return true;
        }
        let mut open = lock(&self.limiter.open);
        if open.connections.contains_key(&self.id) {
            open.header_bytes += owed - self.charged_bytes.swap(owed, Relaxed);
            self.is_reading_large_headers.store(true, Relaxed);
            if !self.limiter.fit_header_memory(&mut open) {
                open.evict(self.id);
            }
        }
        open.connections.contains_key(&self.id)
    }
}

/// Keeps a connection counted as busy while a request or its response is in flight.
pub(super) struct BusyGuard(pub(super) Arc<TrackedConnection>);

impl Clone for BusyGuard {
    fn clone(&self) -> Self {
        self.0.requests_open.fetch_add(1, Relaxed);
        Self(self.0.clone())
    }
}

impl Drop for BusyGuard {
    fn drop(&mut self) {
        if self.0.requests_open.fetch_sub(1, Relaxed) == 1 {
            self.0.idle_since.store(self.0.limiter.now(), Relaxed);
        }
    }
}

/// Keeps a connection counted. The `Socket` owns the slot, so the count holds when a tunnel takes the socket over.
pub(super) struct ConnectionSlot {
    pub(super) tracked: Arc<TrackedConnection>,
    _descriptor: Option<Descriptor>,
    _refusal: Option<OwnedSemaphorePermit>,
    _shutdown_token: TaskTrackerToken,
}

impl Drop for ConnectionSlot {
    fn drop(&mut self) {
        lock(&self.tracked.limiter.open).remove(self.tracked.id);
    }
}

/// A share of the header memory budget, held for as long as an HTTP/2 request keeps its headers.
pub(super) struct HeaderMemoryPermit(Arc<ConnectionLimiter>, usize);

impl Drop for HeaderMemoryPermit {
    fn drop(&mut self) {
        lock(&self.0.open).header_bytes -= self.1;
    }
}

/// The connections that were admitted within the limit, and the header memory in use.
#[derive(Default)]
struct OpenConnections {
    connections: BTreeMap<u64, Arc<TrackedConnection>>,
    next_id: u64,
    header_bytes: usize,
    next_search: Option<Instant>,
}

impl OpenConnections {
    fn remove(&mut self, id: u64) -> Option<Arc<TrackedConnection>> {
        self.connections
            .remove(&id)
            .inspect(|tracked| self.header_bytes -= tracked.charged_bytes.load(Relaxed))
    }

    fn evict(&mut self, id: u64) {
        self.remove(id).inspect(|tracked| tracked.close.cancel());
    }

    /// The idle connections as (has had a request, idle since, id), in the order of eviction: unused connections first,
    /// and then the longest idle.
    fn idle(&self) -> Vec<(bool, u64, u64)> {
        let idle = self.connections.values().filter(|tracked| !tracked.is_busy());
        let mut idle: Vec<_> = idle
            .map(|tracked| (tracked.requests_begun() > 0, tracked.idle_since.load(Relaxed), tracked.id))
            .collect();
        idle.sort_unstable();
        idle
    }
}

/// Whom a listener serves: API clients, or operators on the admin API. Each kind has its own connection limit.
#[derive(Clone, Copy, PartialEq)]
pub enum ListenerKind {
    Clients,
    Operators,
}

/// Admits, refuses and evicts the connections of one listener.
pub struct ConnectionLimiter {
    kind: ListenerKind,
    pub(super) limits: Limits,
    pub(super) limits_reached: Arc<LimitCounters>,
    pub(crate) budget: Arc<Budget>,
    pub(super) unread: UnreadResponses,
    started: Instant,
    /// Locked when a connection opens or closes, and for large headers. An ordinary request does not take the lock.
    open: Mutex<OpenConnections>,
    /// Bounds the connections that are open only to be answered with 503.
    refusals: Arc<Semaphore>,
}

impl ConnectionLimiter {
    pub fn new(kind: ListenerKind, limits: Limits, limits_reached: Arc<LimitCounters>) -> Arc<Self> {
        let started = Instant::now();
        let refusals = Arc::new(Semaphore::new(descriptors::MAX_REFUSALS));
        let budget = Budget::new(limits.buffer_memory_mib);
        let unread = UnreadResponses::default();
        Arc::new(Self {
            kind,
            limits,
            limits_reached,
            budget,
            unread,
            started,
            open: Mutex::default(),
            refusals,
        })
    }

    pub(crate) fn connections(&self) -> usize {
        lock(&self.open).connections.len()
    }

    fn now(&self) -> u64 {
        self.started.elapsed().as_millis() as u64
    }

    fn is_full(&self) -> bool {
        match self.kind {
            ListenerKind::Clients => {
                self.connections() >= self.limits.connections.get() as usize
                    || !descriptors::has_room(DescriptorUse::Client)
            }
            ListenerKind::Operators => self.connections() >= descriptors::for_admin(),
        }
    }

    /// Finds a slot for a new connection. `None` if there is not even room to answer it with 503.
    pub(super) async fn admit(self: &Arc<Self>, shutdown: &Shutdown) -> Option<ConnectionSlot> {
        let has_room = !self.is_full() || self.make_room().await;
        let refusals = match has_room {
            true => None,
            false => {
                self.limits_reached.note(Limit::Connections);
                // The limit on open files can change while the semaphore's size is fixed, so the number of permits per
                // refusal varies instead.
                let permits = descriptors::MAX_REFUSALS.div_ceil(descriptors::for_refusals()) as u32;
                Some(
                    timeout(REFUSAL_WAIT, self.refusals.clone().acquire_many_owned(permits))
                        .await
                        .ok()?
                        .ok()?,
                )
            }
        };
        self.close_excess_idle();
        let mut open = lock(&self.open);
        open.next_id += 1;
        let tracked = Arc::new(TrackedConnection {
            id: open.next_id,
            limiter: self.clone(),
            close: shutdown.cut.child_token(),
            is_over_limit: !has_room,
            requests_begun: 0.into(),
            requests_open: 0.into(),
            idle_since: self.now().into(),
            charged_bytes: 0.into(),
            is_reading_large_headers: false.into(),
            upload: 0.into(),
            body_len: 0.into(),
            may_become_tunnel: false.into(),
        });
        if has_room {
            open.connections.insert(tracked.id, tracked.clone());
        }
        let _descriptor = (has_room && self.kind == ListenerKind::Clients).then(Descriptor::take);
        Some(ConnectionSlot {
            tracked,
            _descriptor,
            _refusal: refusals,
            _shutdown_token: shutdown.connections.token(),
        })
    }

    /// Closes a few idle connections, and returns whether it closed any. It may wait up to `FULL_GRACE` for an unused
    /// connection to be old enough, while new connections wait in the backlog.
    pub(super) async fn make_room(&self) -> bool {
        let mut may_wait = true;
        loop {
            let wait = {
                let mut open = lock(&self.open);
                if may_wait && open.next_search.is_some_and(|next| Instant::now() < next) {
                    return false;
                }
                let idle = open.idle();
                let batch = open.connections.len() / 16 + 1;
                if self.evict_oldest(&mut open, &idle, batch, FULL_GRACE) > 0 {
                    break;
                }
                match idle.first() {
                    Some(&(false, since, _)) if std::mem::take(&mut may_wait) => {
                        FULL_GRACE.saturating_sub(Duration::from_millis(self.now() - since))
                    }
                    _ => {
                        open.next_search = Some(Instant::now() + SEARCH_INTERVAL);
                        return false;
                    }
                }
            };
            sleep(wait + Duration::from_millis(1)).await;
        }
        // Give the evicted connections' tasks time to close their descriptors.
        sleep(Duration::from_millis(1)).await;
        true
    }

    fn close_excess_idle(&self) {
        let mut open = lock(&self.open);
        if open.connections.len() > MAX_IDLE && open.next_id.is_multiple_of(256) {
            let idle = open.idle();
            self.evict_oldest(&mut open, &idle, idle.len().saturating_sub(MAX_IDLE), IDLE_GRACE);
        }
    }

    fn evict_oldest(
        &self,
        open: &mut OpenConnections,
        idle: &[(bool, u64, u64)],
        most: usize,
        grace: Duration,
    ) -> usize {
        let now = self.now();
        let old = idle.iter().filter(|(_, since, _)| Duration::from_millis(now - since) >= grace).take(most);
        old.inspect(|(.., id)| open.evict(*id)).inspect(|_| self.limits_reached.note(Limit::Idle)).count()
    }

    /// Evicts the connections with the largest headers until the budget is met, and returns whether it is. A busy
    /// connection is spared unless it is still reading large headers.
    fn fit_header_memory(&self, open: &mut OpenConnections) -> bool {
        while open.header_bytes > usize::from(self.limits.header_memory_mib.get()) << 20 {
            self.limits_reached.note(Limit::HeaderMemory);
            let candidates = open
                .connections
                .values()
                .filter(|tracked| !tracked.is_busy() || tracked.is_reading_large_headers.load(Relaxed));
            match candidates.map(|tracked| (tracked.charged_bytes.load(Relaxed), tracked.id)).max() {
                Some((1.., id)) => open.evict(id),
                _ => return false,
            }
        }
        true
    }

    /// Charges one request's headers to the budget. A charge per connection is not enough on HTTP/2, where a few
    /// compressed bytes can open many requests with large headers.
    pub(super) fn reserve_header_memory(self: &Arc<Self>, bytes: usize) -> Option<HeaderMemoryPermit> {
        let permit = HeaderMemoryPermit(self.clone(), bytes);
        let fits = {
            let mut open = lock(&self.open);
            open.header_bytes += bytes;
            self.fit_header_memory(&mut open)
        };
        fits.then_some(permit)
    }
}
