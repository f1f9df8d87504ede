//! Timers for limits that most requests never come near.
//!
//! Setting or dropping one of Tokio's takes a lock that all its threads share. These first wait for the next tick
//! of their own thread, and only one that outlives that becomes Tokio's.

use std::{
    cell::RefCell,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use pin_project_lite::pin_project;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

const TICK: Duration = Duration::from_secs(1);

/// Comes within a second.
pub(crate) fn next_tick() -> CancellationToken {
    thread_local!(static NEXT: RefCell<Option<CancellationToken>> = const { RefCell::new(None) });
    NEXT.with_borrow_mut(|next| {
        next.take_if(|tick| tick.is_cancelled());
        let tick = next.get_or_insert_with(|| {
            let tick = CancellationToken::new();
            // It also comes if the runtime ends first.
            let guard = tick.clone().drop_guard();
            tokio::spawn(async move {
                sleep(TICK).await;
                drop(guard);
            });
            tick
        });
        tick.clone()
    })
}

pin_project! {
    pub(crate) struct Alarm {
        deadline: Instant,
        #[pin]
        tick: Option<WaitForCancellationFutureOwned>,
        timer: Option<Pin<Box<tokio::time::Sleep>>>,
    }
}

impl Alarm {
    pub(crate) fn after(duration: Duration) -> Self {
        let tick = (duration > TICK).then(|| next_tick().cancelled_owned());
        Self { deadline: Instant::now() + duration, tick, timer: None }
    }
}

impl Future for Alarm {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let mut this = self.project();
        if let Some(tick) = this.tick.as_mut().as_pin_mut() {
            ready!(tick.poll(cx));
            this.tick.set(None);
        }
        this.timer.get_or_insert_with(|| Box::pin(sleep_until(*this.deadline))).as_mut().poll(cx)
    }
}

impl hyper::rt::Sleep for Alarm {}

/// For hyper, which sets one for each HTTP/1.1 request.
pub(crate) struct Timer;

impl hyper::rt::Timer for Timer {
    fn sleep(&self, duration: Duration) -> Pin<Box<dyn hyper::rt::Sleep>> {
        Box::pin(Alarm::after(duration))
    }

    fn sleep_until(&self, deadline: std::time::Instant) -> Pin<Box<dyn hyper::rt::Sleep>> {
        self.sleep(deadline.saturating_duration_since(std::time::Instant::now()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_alarm_comes_on_time_wherever_the_tick_falls() {
        for millis in [120_000, 300, 1001, 999, 1500] {
            drop(Alarm::after(10 * TICK));
            sleep(TICK / 4).await;
            let (began, duration) = (Instant::now(), Duration::from_millis(millis));
            Alarm::after(duration).await;
            assert_eq!(began.elapsed(), duration);
        }
    }
}
