//! Rations the process's file descriptors, so that connections cannot starve the admin API or the state store.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The reserve is a quarter of the open-file limit, but at most this many descriptors.
const MAX_RESERVE: usize = 4096;
/// The upper bound of [`for_refusals`].
pub const MAX_REFUSALS: usize = MAX_RESERVE / 16;

static USED: AtomicUsize = AtomicUsize::new(0);
/// What `budget_and_reserve` last found.
static LAST_BUDGET: AtomicUsize = AtomicUsize::new(usize::MAX);

/// What a descriptor is for, by rising priority: later variants still get a descriptor when earlier ones do not.
#[derive(Clone, Copy, PartialEq)]
pub enum DescriptorUse {
    /// An idle connection to a shard.
    Idle,
    /// A client's connection.
    Client,
    /// A connection to a shard that carries one request.
    Exclusive,
    /// A connection to a shard that carries many requests.
    Shared,
}

/// Counts one descriptor as used until it is dropped.
pub struct Descriptor(());

impl Descriptor {
    pub fn take() -> Self {
        USED.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        USED.fetch_sub(1, Relaxed);
    }
}

/// The descriptors for connections, and the reserve. The limit is read each time, since it can change from outside.
fn budget_and_reserve() -> (usize, usize) {
    let limit = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
    let reserve = MAX_RESERVE.min(limit / 4);
    LAST_BUDGET.store(limit - reserve, Relaxed);
    (limit - reserve, reserve)
}

pub fn has_room(purpose: DescriptorUse) -> bool {
    // A connection goes idle after each request, which is too often for a system call.
    let (pool, reserve) =
        if purpose == DescriptorUse::Idle { (LAST_BUDGET.load(Relaxed), 0) } else { budget_and_reserve() };
    USED.load(Relaxed)
        < match purpose {
            DescriptorUse::Idle => pool / 2,
            DescriptorUse::Client => pool - pool / 8,
            DescriptorUse::Exclusive => pool,
            DescriptorUse::Shared => pool + reserve / 8,
        }
}

/// How many connections the admin API may have. They come from the reserve.
pub fn for_admin() -> usize {
    budget_and_reserve().1 / 2
}

/// How many connections one listener may have open only to refuse them. They too come from the reserve.
pub fn for_refusals() -> usize {
    (budget_and_reserve().1 * MAX_REFUSALS / MAX_RESERVE).max(1)
}

/// Raises the soft limit on open files to the hard limit, as Go does. The usual 1,024 only protects `select` callers.
pub fn raise_limit() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
