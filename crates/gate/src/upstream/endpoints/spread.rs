//! Chooses the endpoint for a request.
//!
//! Endpoints take turns. Socket reads and writes are most of what a small message costs, and messages on one connection
//! share them. So under load, requests that arrive together go to the same endpoint.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use transport::sync::lock;

use super::endpoint::Endpoint;

/// Short requests within a time slice of this length go to the same endpoint.
const SLICE_MILLIS: u128 = 20;
/// A turn takes one extra watch for every this many recent watches, which bounds how uneven the spread gets.
const RECENT_WATCHES_PER_EXTRA: u32 = 8;
const MAX_WATCHES_PER_TURN: u32 = 512;
const RECENT: Duration = Duration::from_secs(60);

/// The kind of load that a request puts on an endpoint.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Load {
    Short,
    /// A list or a tunnel.
    Heavy,
    Watch,
}

pub(super) struct Spread {
    started: Instant,
    heavy_requests: AtomicU32,
    watches: Mutex<WatchTurns>,
}

/// Groups watches that open together, because they tend to get events together, as the informers of one rollout do.
#[derive(Default)]
struct WatchTurns {
    turn: u32,
    /// How many more watches this turn takes.
    room: u32,
    /// The number of watches opened since `counted_from`, which is measured from `Spread::started`.
    recent: u32,
    counted_from: Duration,
}

impl WatchTurns {
    fn next(&mut self, now: Duration) -> u32 {
        if now >= self.counted_from + RECENT {
            *self = Self { turn: self.turn, counted_from: now, ..Self::default() };
        }
        if self.room == 0 {
            self.turn = self.turn.wrapping_add(1);
            self.room = MAX_WATCHES_PER_TURN.min(1 + self.recent / RECENT_WATCHES_PER_EXTRA);
        }
        self.room -= 1;
        self.recent += 1;
        self.turn
    }
}

impl Spread {
    pub(super) fn new() -> Self {
        Self { started: Instant::now(), heavy_requests: 0.into(), watches: Mutex::default() }
    }

    /// Chooses by weight among the endpoints that have not `failed`. If none of them is healthy, all weigh the same.
    pub(super) fn pick(&self, all: &[Arc<Endpoint>], failed: &[usize], load: Load) -> usize {
        if all.len() == 1 {
            return 0;
        }
        let left = || (0..all.len()).filter(|index| !failed.contains(index));
        let is_any_healthy = left().any(|index| all[index].is_healthy());
        let weight = |index: usize| if is_any_healthy { all[index].weight.load(Relaxed).into() } else { 1 };
        // The fractional parts of the golden ratio's multiples cover 0 to 1 evenly, even over a few turns.
        let fraction = u64::from(self.turn(load).wrapping_mul(0x9E37_79B9));
        let point = (fraction * left().map(weight).sum::<u64>()) >> 32;
        let mut sum = 0;
        let chosen = left().find(|index| {
            sum += weight(*index);
            point < sum
        });
        // A probe may have changed the weights meanwhile.
        chosen.or_else(|| left().next()).unwrap_or_default()
    }

    fn turn(&self, load: Load) -> u32 {
        match load {
            Load::Short => (self.started.elapsed().as_millis() / SLICE_MILLIS) as u32,
            Load::Heavy => self.heavy_requests.fetch_add(1, Relaxed),
            Load::Watch => lock(&self.watches).next(self.started.elapsed()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn watches_share_a_turn_only_in_a_storm() {
        let mut turns = WatchTurns::default();
        let mut runs = |count, now| {
            let taken = Vec::from_iter((0..count).map(|_| turns.next(now)));
            Vec::from_iter(taken.chunk_by(|a, b| a == b).map(<[u32]>::len))
        };
        assert_eq!(runs(12, Duration::ZERO), [1, 1, 1, 1, 1, 1, 1, 1, 2, 2]);
        assert_eq!(runs(10_000, Duration::ZERO).into_iter().max(), Some(512));
        assert_eq!(runs(3, RECENT), [1, 1, 1]);
    }
}
