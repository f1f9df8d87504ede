//! Chooses the endpoint for a request.
//!
//! Requests take turns. A burst of short requests takes one turn together, so that they share a write to the socket:
//! writes are most of what a small request costs.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use super::endpoint::Endpoint;

/// Short requests that follow each other within this many microseconds are a burst, of at most `MAX_BURST`.
const BURST_GAP_MICROS: u64 = 150;
const MAX_BURST: u32 = 32;

/// What a request is, as far as spreading goes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Load {
    Short,
    /// A list or a tunnel.
    Heavy,
    Watch,
}

pub(super) struct Spread {
    started: Instant,
    /// In microseconds since `started`.
    last_short: AtomicU64,
    /// Divided by `MAX_BURST`, it is the turn.
    short_requests: AtomicU32,
    other_requests: AtomicU32,
}

impl Spread {
    pub(super) fn new() -> Self {
        let (last_short, short_requests, other_requests) = Default::default();
        Self { started: Instant::now(), last_short, short_requests, other_requests }
    }

    /// Chooses by weight among the endpoints that have not `failed`. If none of them is healthy, all weigh the same.
    pub(super) fn pick(&self, all: &[Arc<Endpoint>], failed: &[usize], load: Load) -> usize {
        if all.len() == 1 {
            return 0;
        }
        let left = || (0..all.len()).filter(|index| !failed.contains(index));
        let is_any_healthy = left().any(|index| all[index].is_healthy());
        let weight = |index: usize| if is_any_healthy { all[index].weight.load(Relaxed).into() } else { 1 };
        // Multiples of the golden ratio, less their whole part, cover the range from 0 to 1 evenly from the first few on.
        let fraction = u64::from(self.turn(load).wrapping_mul(0x9E37_79B9));
        let (point, mut sum) = ((fraction * left().map(weight).sum::<u64>()) >> 32, 0);
        let chosen = left().find(|index| {
            sum += weight(*index);
            point < sum
        });
        // A probe may have changed the weights meanwhile.
        chosen.or_else(|| left().next()).unwrap_or_default()
    }

    fn turn(&self, load: Load) -> u32 {
        match load {
            Load::Short => {
                let now = self.started.elapsed().as_micros() as u64;
                let is_in_burst = now.saturating_sub(self.last_short.swap(now, Relaxed)) < BURST_GAP_MICROS;
                let step = if is_in_burst { 1 } else { MAX_BURST };
                self.short_requests.fetch_add(step, Relaxed).wrapping_add(step) / MAX_BURST
            }
            Load::Watch | Load::Heavy => self.other_requests.fetch_add(1, Relaxed),
        }
    }
}
