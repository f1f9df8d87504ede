//! Tracks COMMAND's lives, each from a start to an exit, to tell a restart from a crash loop.

use std::time::Duration;

/// If COMMAND keeps crashing, only this many of its last crashes are remembered.
pub(super) const MAX_CRASHES: usize = 1000;
/// After a crash, COMMAND must live at least this long to count as running.
const MIN_UPTIME: Duration = Duration::from_secs(3);
/// A life that crashed under a fault counts as at most this long, since it says little about the next life.
const MAX_PROVOKED_LIFE: Duration = Duration::from_secs(40);

#[derive(Default)]
pub(super) struct Lives {
    pub(super) running_since: Option<Duration>,
    pub(super) crashes: Vec<Duration>,
    /// When COMMAND last ended without being due for a restart.
    pub(super) last_end: Duration,
    /// How long the last life that crashed had lasted, and whether a fault had acted on it.
    last_crashed: Option<(Duration, bool)>,
}

impl Lives {
    pub(super) fn crashed(&mut self, now: Duration, was_provoked: bool) {
        self.last_crashed = Some((now - self.running_since.take().unwrap_or(now), was_provoked));
        if self.crashes.len() >= MAX_CRASHES {
            self.crashes.remove(0);
        }
        self.crashes.push(now);
    }

    pub(super) fn ended(&mut self, now: Duration) {
        self.running_since = None;
        self.last_crashed = None;
        self.last_end = now;
    }

    /// Whether COMMAND has clearly outlived the life that crashed last.
    pub(super) fn is_stable(&self, now: Duration) -> bool {
        self.last_crashed.is_none_or(|(lasted, was_provoked)| {
            let lasted = if was_provoked { lasted.min(MAX_PROVOKED_LIFE) } else { lasted };
            self.has_been_up(MIN_UPTIME + lasted.mul_f64(1.5), now)
        })
    }

    /// Call when the recovery time, which began at `since`, is over. One recent restart under a fault is no loop.
    pub(super) fn is_in_a_crash_loop(&self, since: Duration, now: Duration) -> bool {
        let is_suspect = self.last_crashed.is_some_and(|(_, was_provoked)| !was_provoked)
            || self.crashes.iter().filter(|at| **at >= since).count() > 1
            || !self.has_been_up(MIN_UPTIME, now);
        is_suspect && !self.is_stable(now)
    }

    pub(super) fn has_been_up(&self, time: Duration, now: Duration) -> bool {
        self.running_since.is_some_and(|since| since + time <= now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crash_loop_is_told_from_a_restart_however_long_each_life_is() {
        // The lives that crashed, as (from, to, provoked). The faults end at 100 s, and the last life begins at `up`.
        for (crashed, up, now, is_stable, is_looping) in [
            (vec![], 0, 101, true, false),
            (vec![(0, 99, true)], 100, 101, false, true),
            (vec![(0, 99, true)], 100, 110, false, false),
            (vec![(0, 99, true)], 100, 163, true, false),
            (vec![(95, 105, true), (106, 116, false)], 118, 127, false, true),
            (vec![(95, 105, true), (106, 116, true)], 118, 127, false, true),
            (vec![(95, 105, true), (106, 116, false)], 118, 136, true, false),
            (vec![(20, 120, false)], 121, 190, false, true),
        ] {
            let mut lives = Lives::default();
            let seconds = Duration::from_secs;
            for &(from, to, was_provoked) in &crashed {
                lives.running_since = Some(seconds(from));
                lives.crashed(seconds(to), was_provoked);
            }
            lives.running_since = Some(seconds(up));
            let found = (lives.is_stable(seconds(now)), lives.is_in_a_crash_loop(seconds(100), seconds(now)));
            assert_eq!(found, (is_stable, is_looping), "{crashed:?} {up} {now}");
        }
    }
}
