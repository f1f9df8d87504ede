//! The threads that serve, and their pace.
//!
//! A thread that wakes for every packet spends more on waking, and on writes that each carry one message, than on
//! the messages. So a busy one wakes at most once a [`TURN`], as a network card spaces its interrupts, and takes
//! together what has come by then. One that is mostly idle never waits.

use std::{
    cell::RefCell,
    io, thread,
    time::{Duration, Instant},
};

use tokio::runtime::{Builder, Runtime};

/// The longest that a message waits for others.
const TURN: Duration = Duration::from_micros(500);
/// A thread is busy if it has worked for a third of the last such span.
const SPAN: Duration = Duration::from_millis(20);

/// `None` is a worker for every CPU.
pub(super) fn runtime(workers: Option<usize>) -> io::Result<Runtime> {
    thread_local!(static PACE: RefCell<Pace> = RefCell::new(Pace::new(Instant::now())));
    let mut builder =
        if workers == Some(1) { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    if let Some(workers) = workers {
        builder.worker_threads(workers);
    }
    builder
        .on_thread_unpark(|| PACE.with_borrow_mut(|pace| pace.woke = Instant::now()))
        // Only a thread with nothing left to do gets here.
        .on_thread_park(|| thread::sleep(PACE.with_borrow_mut(|pace| pace.rest(Instant::now()))))
        .enable_all()
        .build()
}

struct Pace {
    woke: Instant,
    span_began: Instant,
    worked: Duration,
    is_busy: bool,
}

impl Pace {
    fn new(now: Instant) -> Self {
        Self { woke: now, span_began: now, worked: Duration::ZERO, is_busy: false }
    }

    /// How long to wait before looking for more work.
    fn rest(&mut self, now: Instant) -> Duration {
        let (turn, span) = (now - self.woke, now - self.span_began);
        self.worked += turn;
        if span >= SPAN {
            *self = Self { is_busy: self.worked > span / 3, ..Self::new(now) };
        }
        if self.is_busy { TURN.saturating_sub(turn) } else { Duration::ZERO }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_busy_thread_waits_and_only_for_the_rest_of_its_turn() {
        let mut now = Instant::now();
        let mut pace = Pace::new(now);
        // In microseconds. The last rest counts.
        for (turns, idle, work, rest) in
            [(99, 700, 300, 0), (200, 200, 120, 380), (1, 0, 600, 0), (1, 0, 10, 490), (1, 999_000, 10, 0)]
        {
            let rests = (0..turns).map(|_| {
                pace.woke = now + Duration::from_micros(idle);
                now = pace.woke + Duration::from_micros(work);
                pace.rest(now)
            });
            assert_eq!(rests.fold(None, |_, rest| Some(rest.as_micros())), Some(rest), "{idle} {work}");
        }
    }
}
