//! A pooled connection's byte stream, which the pool can break even after it has become a tunnel.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf},
    time::{Instant, Interval, MissedTickBehavior, Sleep, interval_at, sleep},
};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use super::CountGuard;
use crate::{budget::Budget, descriptors::Descriptor, http::connect::Stream};

pub(super) const CUT: &str = "it has stopped answering, so the gate closed its connections";
/// Caps each HTTP/1.1 read, because hyper's buffer grows with each read that fills it, up to `MAX_HEADER_BYTES`.
pub(super) const MAX_HTTP1_READ: usize = 60 << 10;

const INTAKE_PAUSE: Duration = Duration::from_millis(1);

/// What all the sockets of a pool share.
#[derive(Default)]
pub(super) struct Reading {
    /// Set whenever bytes arrive.
    pub(super) has_heard: AtomicBool,
    /// The budget of the listener whose requests the pool serves. Set by the first such request.
    pub(super) budget: OnceLock<Arc<Budget>>,
}

pub(super) struct Socket {
    stream: Stream,
    max_read: u64,
    cut: Pin<Box<WaitForCancellationFutureOwned>>,
    reading: Arc<Reading>,
    pause: Option<Pin<Box<Sleep>>>,
    silence_limit: Option<Interval>,
    /// Whether a read or write has completed since the last tick of `silence_limit`.
    was_active: bool,
    /// Owned by the socket, because a connection that the server is shutting down outlives its place in the pool.
    _counted: (CountGuard, Descriptor),
}

impl Socket {
    pub(super) fn new(
        stream: Stream,
        cut: CancellationToken,
        reading: Arc<Reading>,
        counted: (CountGuard, Descriptor),
    ) -> Self {
        Self {
            stream,
            max_read: u64::MAX,
            cut: Box::pin(cut.cancelled_owned()),
            reading,
            pause: None,
            silence_limit: None,
            was_active: false,
            _counted: counted,
        }
    }

    pub(super) fn with_short_reads(self) -> Self {
        Self { max_read: MAX_HTTP1_READ as u64, ..self }
    }

    /// Makes a read fail after a silence of one to two periods. Unlike a timeout, this sets no timer for each request.
    pub(super) fn with_silence_limit(self, period: Duration) -> Self {
        let mut ticks = interval_at(Instant::now() + period, period);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self { silence_limit: Some(ticks), ..self }
    }

    /// Polls `operation`, but fails instead of waiting once the connection has been cut, or silent for too long.
    fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        operation: impl FnOnce(Pin<&mut Stream>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if let outcome @ Poll::Ready(_) = operation(Pin::new(&mut self.stream), cx) {
            return outcome;
        }
        while self.silence_limit.as_mut().is_some_and(|ticks| ticks.poll_tick(cx).is_ready()) {
            if !std::mem::take(&mut self.was_active) {
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
        }
        self.cut.as_mut().poll(cx).map(|()| Err(io::Error::other(CUT)))
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if let Some(pause) = &mut self.pause {
            ready!(pause.as_mut().poll(cx));
            self.pause = None;
        }
        if self.reading.budget.get().is_some_and(|budget| budget.intake.is_used_up()) {
            self.pause = Some(Box::pin(sleep(INTAKE_PAUSE)));
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let most = self.max_read;
        let before = buffer.filled().len();
        ready!(self.poll(cx, |stream, cx| Pin::new(&mut stream.take(most)).poll_read(cx, buffer)))?;
        self.was_active = true;
        let Reading { has_heard, budget } = &*self.reading;
        // Load before storing, so that threads do not contend for the flag's cache line.
        if !has_heard.load(Relaxed) {
            has_heard.store(true, Relaxed);
        }
        budget.get().inspect(|budget| budget.intake.spend(buffer.filled().len() - before));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(self.poll(cx, |stream, cx| stream.poll_write_vectored(cx, slices)));
        self.was_active = true;
        Poll::Ready(written)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(cx, |stream, cx| stream.poll_flush(cx))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(cx, |stream, cx| stream.poll_shutdown(cx))
    }
}
