//! Keeps a listener's connections, and the memory of their requests' heads, within bounds.
//!
//! Past a bound, what goes is the connection that has gone longest without a request. So those who connect and
//! say nothing, or say it slowly, crowd out only each other.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::task_tracker::TaskTrackerToken};

use super::{Breach, Breaches, Shutdown, wire::Http1Progress};
use crate::{
    config::Limits,
    util::{
        descriptors::{self, Descriptor, Purpose},
        sync::lock,
    },
};

/// Connections without a request, which need no credential, at about 30 KiB each.
const MAX_RESTING: usize = 4096;
/// How long a connection is safe when there are too many of those, and when there is no room at all.
const RESTING_GRACE: Duration = Duration::from_secs(2);
const FULL_GRACE: Duration = Duration::from_millis(250);
/// A search that found nothing is not repeated sooner.
const SEARCH_INTERVAL: Duration = Duration::from_millis(50);
/// How long a connection past the limit waits for its turn to be told so.
const SURPLUS_WAIT: Duration = Duration::from_millis(100);
/// What a head may take without counting against the budget.
pub(super) const FREE_HEAD_BYTES: usize = 16 << 10;

const UNKNOWN_LEN: u64 = u64::MAX;

/// One connection.
pub(super) struct Guest {
    id: u64,
    pub(super) crowd: Arc<Crowd>,
    /// Closes it, whatever is open on it.
    pub(super) close: CancellationToken,
    /// It gets a refusal, and nothing else.
    pub(super) is_surplus: bool,
    requests_begun: AtomicU64,
    requests_open: AtomicUsize,
    /// In milliseconds since the crowd's start.
    resting_since: AtomicU64,
    /// For its largest head so far, because the buffers that grew for that stay.
    charge: AtomicUsize,
    pub(super) is_in_large_head: AtomicBool,
    /// On HTTP/1.1: the number of the last request if its body has not been seen to end, and otherwise 0.
    pub(super) upload: AtomicU64,
    /// On HTTP/1.1: the length of the last request's body, or `UNKNOWN_LEN`.
    body_len: AtomicU64,
}

impl Guest {
    pub(super) fn requests_begun(&self) -> u64 {
        self.requests_begun.load(Relaxed)
    }

    pub(super) fn is_busy(&self) -> bool {
        self.requests_open.load(Relaxed) > 0
    }

    pub(super) fn begin_request(self: &Arc<Self>) -> Busy {
        self.requests_begun.fetch_add(1, Relaxed);
        self.requests_open.fetch_add(1, Relaxed);
        Busy(self.clone())
    }

    pub(super) fn set_body_len(&self, len: Option<u64>) {
        self.body_len.store(len.unwrap_or(UNKNOWN_LEN), Relaxed);
    }

    pub(super) fn http1_progress(&self) -> Http1Progress {
        Http1Progress {
            requests_begun: self.requests_begun(),
            body_len: Some(self.body_len.load(Relaxed)).filter(|len| *len != UNKNOWN_LEN),
            is_busy: self.is_busy(),
            is_uploading: self.upload.load(Relaxed) != 0,
        }
    }

    /// For a tunnel.
    pub(super) fn stay_busy(&self) {
        self.requests_open.fetch_add(1, Relaxed);
    }

    /// Whether it may keep a head of this size.
    pub(super) fn pay_for_head(&self, bytes: usize) -> bool {
        let owed = bytes.saturating_sub(FREE_HEAD_BYTES);
        if owed <= self.charge.load(Relaxed) {
            return true;
        }
        let mut roll = lock(&self.crowd.roll);
        if roll.guests.contains_key(&self.id) {
            roll.head_bytes += owed - self.charge.swap(owed, Relaxed);
            self.is_in_large_head.store(true, Relaxed);
            if !self.crowd.fit_heads(&mut roll) {
                roll.evict(self.id);
            }
        }
        roll.guests.contains_key(&self.id)
    }
}

/// Lasts while a request or its response is on its way.
pub(super) struct Busy(pub(super) Arc<Guest>);

impl Clone for Busy {
    fn clone(&self) -> Self {
        self.0.requests_open.fetch_add(1, Relaxed);
        Self(self.0.clone())
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        if self.0.requests_open.fetch_sub(1, Relaxed) == 1 {
            self.0.resting_since.store(self.0.crowd.now(), Relaxed);
        }
    }
}

/// Keeps a guest counted. It lives in the socket, which a tunnel takes along.
pub(super) struct Place {
    pub(super) guest: Arc<Guest>,
    _descriptor: Option<Descriptor>,
    _surplus: Option<OwnedSemaphorePermit>,
    _tracked: TaskTrackerToken,
}

impl Drop for Place {
    fn drop(&mut self) {
        lock(&self.guest.crowd.roll).remove(self.guest.id);
    }
}

/// Part of the budget for heads, for as long as a request keeps its headers.
pub(super) struct Loan(Arc<Crowd>, usize);

impl Drop for Loan {
    fn drop(&mut self) {
        lock(&self.0.roll).head_bytes -= self.1;
    }
}

#[derive(Default)]
struct Roll {
    guests: BTreeMap<u64, Arc<Guest>>,
    next_id: u64,
    head_bytes: usize,
    next_search: Option<Instant>,
}

impl Roll {
    fn remove(&mut self, id: u64) -> Option<Arc<Guest>> {
        self.guests.remove(&id).inspect(|guest| self.head_bytes -= guest.charge.load(Relaxed))
    }

    fn evict(&mut self, id: u64) {
        self.remove(id).inspect(|guest| guest.close.cancel());
    }

    /// First those that never had a request, and among equals the longest at rest.
    fn resting(&self) -> Vec<(bool, u64, u64)> {
        let resting = self.guests.values().filter(|guest| !guest.is_busy());
        let mut resting: Vec<_> = resting
            .map(|guest| (guest.requests_begun() > 0, guest.resting_since.load(Relaxed), guest.id))
            .collect();
        resting.sort_unstable();
        resting
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Audience {
    Clients,
    Operators,
}

pub(crate) struct Crowd {
    audience: Audience,
    pub(super) limits: Limits,
    pub(super) breaches: Arc<Breaches>,
    started: Instant,
    /// Taken when a connection comes or goes, and for large heads. An ordinary request does not.
    roll: Mutex<Roll>,
    surplus: Arc<Semaphore>,
}

impl Crowd {
    pub(crate) fn new(audience: Audience, limits: Limits, breaches: Arc<Breaches>) -> Arc<Self> {
        let (started, surplus) = (Instant::now(), Arc::new(Semaphore::new(descriptors::MAX_REFUSALS)));
        Arc::new(Self { audience, limits, breaches, started, roll: Mutex::default(), surplus })
    }

    pub(crate) fn connections(&self) -> usize {
        lock(&self.roll).guests.len()
    }

    fn now(&self) -> u64 {
        self.started.elapsed().as_millis() as u64
    }

    fn is_full(&self) -> bool {
        match self.audience {
            Audience::Clients => {
                self.connections() >= self.limits.connections.get() as usize
                    || !descriptors::has_room(Purpose::Client)
            }
            Audience::Operators => self.connections() >= descriptors::for_admin(),
        }
    }

    /// `None` if there is not even room to refuse it.
    pub(super) async fn admit(self: &Arc<Self>, shutdown: &Shutdown) -> Option<Place> {
        let has_room = !self.is_full() || self.make_room().await;
        let surplus = match has_room {
            true => None,
            false => {
                self.breaches.note(Breach::Connections);
                // The limit on open files can change, so it is the size of a turn that follows it.
                let turn = descriptors::MAX_REFUSALS.div_ceil(descriptors::for_refusals()) as u32;
                Some(timeout(SURPLUS_WAIT, self.surplus.clone().acquire_many_owned(turn)).await.ok()?.ok()?)
            }
        };
        self.thin_out();
        let mut roll = lock(&self.roll);
        roll.next_id += 1;
        let guest = Arc::new(Guest {
            id: roll.next_id,
            crowd: self.clone(),
            close: shutdown.cut.child_token(),
            is_surplus: !has_room,
            requests_begun: 0.into(),
            requests_open: 0.into(),
            resting_since: self.now().into(),
            charge: 0.into(),
            is_in_large_head: false.into(),
            upload: 0.into(),
            body_len: 0.into(),
        });
        if has_room {
            roll.guests.insert(guest.id, guest.clone());
        }
        let _descriptor = (has_room && self.audience == Audience::Clients).then(Descriptor::take);
        Some(Place { guest, _descriptor, _surplus: surplus, _tracked: shutdown.connections.token() })
    }

    /// Closes a few resting connections. It waits out their grace, while newcomers wait in the backlog.
    pub(super) async fn make_room(&self) -> bool {
        let mut may_wait = true;
        loop {
            let wait = {
                let mut roll = lock(&self.roll);
                if may_wait && roll.next_search.is_some_and(|next| Instant::now() < next) {
                    return false;
                }
                let (resting, batch) = (roll.resting(), roll.guests.len() / 16 + 1);
                if self.evict_oldest(&mut roll, &resting, batch, FULL_GRACE) > 0 {
                    break;
                }
                match resting.first() {
                    Some(&(false, since, _)) if std::mem::take(&mut may_wait) => {
                        FULL_GRACE.saturating_sub(Duration::from_millis(self.now() - since))
                    }
                    _ => {
                        roll.next_search = Some(Instant::now() + SEARCH_INTERVAL);
                        return false;
                    }
                }
            };
            sleep(wait + Duration::from_millis(1)).await;
        }
        // For their descriptors to be closed.
        sleep(Duration::from_millis(1)).await;
        true
    }

    fn thin_out(&self) {
        let mut roll = lock(&self.roll);
        if roll.guests.len() > MAX_RESTING && roll.next_id.is_multiple_of(256) {
            let resting = roll.resting();
            self.evict_oldest(&mut roll, &resting, resting.len().saturating_sub(MAX_RESTING), RESTING_GRACE);
        }
    }

    fn evict_oldest(
        &self,
        roll: &mut Roll,
        resting: &[(bool, u64, u64)],
        most: usize,
        grace: Duration,
    ) -> usize {
        let now = self.now();
        let old =
            resting.iter().filter(|(_, since, _)| Duration::from_millis(now - since) >= grace).take(most);
        old.inspect(|(.., id)| roll.evict(*id)).inspect(|_| self.breaches.note(Breach::Resting)).count()
    }

    /// Closes those with the largest heads, but none for a head that has become a request under way.
    fn fit_heads(&self, roll: &mut Roll) -> bool {
        while roll.head_bytes > usize::from(self.limits.header_memory_mib.get()) << 20 {
            self.breaches.note(Breach::HeaderMemory);
            let liable =
                roll.guests.values().filter(|guest| !guest.is_busy() || guest.is_in_large_head.load(Relaxed));
            match liable.map(|guest| (guest.charge.load(Relaxed), guest.id)).max() {
                Some((1.., id)) => roll.evict(id),
                _ => return false,
            }
        }
        true
    }

    /// One HTTP/2 connection can carry many large heads at once, in few bytes.
    pub(super) fn lend(self: &Arc<Self>, bytes: usize) -> Option<Loan> {
        let loan = Loan(self.clone(), bytes);
        let fits = {
            let mut roll = lock(&self.roll);
            roll.head_bytes += bytes;
            self.fit_heads(&mut roll)
        };
        fits.then_some(loan)
    }
}
