//! Keeps a forward jump of the wall clock from cutting short a period, such as a fence, that began at a stored time.

use std::{
    sync::{LazyLock, RwLock},
    time::Instant,
};

use jiff::{SignedDuration, Timestamp};

/// The wall clock counts as having jumped once it has drifted this far from the monotonic clock.
const MIN_JUMP: SignedDuration = SignedDuration::from_secs(1);
const MAX_JUMPS: usize = 64;

static JUMPS: LazyLock<RwLock<Jumps>> =
    LazyLock::new(|| RwLock::new(Jumps { set: (Timestamp::now(), Instant::now()), forward: Vec::new() }));

/// Records any jump since the last call. The first call only sets the baseline, so make it at start-up.
pub(crate) fn check() {
    let is_steady =
        JUMPS.read().is_ok_and(|jumps| jumps.drift(Timestamp::now(), Instant::now()).abs() < MIN_JUMP);
    if !is_steady && let Ok(mut jumps) = JUMPS.write() {
        jumps.note(Timestamp::now(), Instant::now());
    }
}

/// The wall-clock time at which `length` will really have passed since `began`, allowing for forward jumps.
pub(crate) fn end_of(began: Timestamp, length: std::time::Duration) -> Timestamp {
    check();
    let skipped = JUMPS.read().map(|jumps| jumps.skipped_since(began)).unwrap_or_default();
    began.checked_add(length).and_then(|end| end.checked_add(skipped)).unwrap_or(Timestamp::MAX)
}

struct Jumps {
    /// The wall clock and the monotonic clock, as of the last jump or the first check.
    set: (Timestamp, Instant),
    /// For each forward jump, oldest first: what the clock would have shown without it when it was noticed, and its size.
    forward: Vec<(Timestamp, SignedDuration)>,
}

impl Jumps {
    fn drift(&self, wall: Timestamp, steady: Instant) -> SignedDuration {
        wall.duration_since(self.set.0) - SignedDuration::try_from(steady - self.set.1).unwrap_or_default()
    }

    fn note(&mut self, wall: Timestamp, steady: Instant) {
        let drift = self.drift(wall, steady);
        if drift.abs() < MIN_JUMP {
            return;
        }
        self.set = (wall, steady);
        if drift.is_positive() {
            if self.forward.len() == MAX_JUMPS {
                // Merge the two oldest jumps, which can only make a period longer.
                let (_, size) = self.forward.remove(0);
                self.forward[0].1 += size;
            }
            self.forward.push((wall.checked_sub(drift).unwrap_or(wall), drift));
        } else if let Some((_, size)) = self.forward.last_mut() {
            // A backward jump undoes the last forward jump, up to that jump's size.
            *size = (*size + drift).max(SignedDuration::ZERO);
        }
    }

    fn skipped_since(&self, began: Timestamp) -> SignedDuration {
        self.forward.iter().filter(|(before, _)| began <= *before).map(|(_, size)| *size).sum()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_jump_lengthens_only_the_periods_that_began_before_it_and_only_until_it_is_undone() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let start = Instant::now();
        let mut jumps = Jumps { set: (at(0), start), forward: Vec::new() };
        let skipped = |jumps: &Jumps| [5, 5015].map(|began| jumps.skipped_since(at(began)).as_secs());
        jumps.note(at(5010), start + Duration::from_secs(10));
        assert_eq!(skipped(&jumps), [5000, 0]);
        jumps.note(at(5020), start + Duration::from_secs(20));
        assert_eq!(skipped(&jumps), [5000, 0]);
        jumps.note(at(30), start + Duration::from_secs(30));
        assert_eq!(skipped(&jumps), [0, 0]);
    }
}
