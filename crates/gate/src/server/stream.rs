//! Bounds the time and memory of request headers, which hyper buffers before the gate sees the request.

use std::{
    borrow::Cow,
    io::{self, IoSlice},
    pin::Pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, Bytes};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf},
    time::{Sleep, sleep},
};
use wire::framing::{HeaderSizes, WireScanner};

use super::{ClientConnection, Limit, limiter::FREE_HEADER_BYTES};

/// How long a closing connection waits for the client to close its side. See `poll_shutdown`.
const LINGER: Duration = Duration::from_millis(500);

/// A client's stream, after TLS.
pub(super) struct ClientStream<S> {
    stream: S,
    client: Arc<ClientConnection>,
    scanner: WireScanner,
    /// Bytes that have been scanned, and that hyper reads next.
    unread: Bytes,
    /// Bytes that have been received, but must not be scanned until hyper has parsed all earlier ones.
    unscanned: Bytes,
    /// The number of a header block, and its timeout. Set only once a read has to wait for the rest of the block.
    deadline: Option<(u64, Pin<Box<Sleep>>)>,
    linger: Option<Pin<Box<Sleep>>>,
}

impl<S> ClientStream<S> {
    pub(super) fn new(stream: S, client: Arc<ClientConnection>) -> Self {
        Self {
            stream,
            client,
            scanner: WireScanner::default(),
            unread: Bytes::new(),
            unscanned: Bytes::new(),
            deadline: None,
            linger: None,
        }
    }

    fn poll_deadline(&mut self, cx: &mut Context<'_>) -> Poll<io::Error> {
        let HeaderSizes { pending, ended, .. } = self.scanner.sizes;
        self.deadline.take_if(|(block, _)| pending == 0 || *block != ended);
        if pending == 0 {
            return Poll::Pending;
        }
        let limiter = &self.client.tracked.limiter;
        let (_, deadline) =
            self.deadline.get_or_insert_with(|| (ended, Box::pin(sleep(limiter.limits.header_timeout))));
        ready!(deadline.as_mut().poll(cx));
        limiter.limits_reached.note(Limit::HeaderTimeout);
        Poll::Ready(io::Error::new(io::ErrorKind::TimedOut, "a request's headers took too long"))
    }
}

impl<S: AsyncRead + Unpin> ClientStream<S> {
    /// Reads the next bytes to scan, on HTTP/1.1 at most `FREE_HEADER_BYTES`. So a body that arrives with its headers
    /// is not charged as header memory, and hyper's buffer, which grows with each read that fills it, stays small.
    fn poll_piece(&mut self, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if !self.unscanned.is_empty() {
            buffer.put_slice(&self.unscanned[..self.unscanned.len().min(buffer.remaining())]);
            return Poll::Ready(Ok(()));
        }
        let most = if self.scanner.is_http1() { FREE_HEADER_BYTES as u64 } else { u64::MAX };
        Pin::new(&mut (&mut self.stream).take(most)).poll_read(cx, buffer)
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for ClientStream<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let before = buffer.filled().len();
        while this.unread.is_empty() {
            this.scanner.catch_up(this.client.tracked.http1_progress());
            if this.poll_piece(cx, buffer)?.is_pending() {
                this.client
                    .tracked
                    .is_reading_large_headers
                    .fetch_and(this.scanner.sizes.pending > 0, Relaxed);
                return this.poll_deadline(cx).map(Err);
            }
            let chunk = &buffer.filled()[before..];
            if chunk.is_empty() {
                return Poll::Ready(Ok(()));
            }
            let (onward, rest) = this.scanner.feed(chunk);
            match this.unscanned.is_empty() {
                true => this.unscanned = Bytes::copy_from_slice(rest),
                // The chunk was copied from the start of `unscanned`.
                false => this.unscanned.advance(chunk.len() - rest.len()),
            }
            if !this.client.tracked.charge_header_memory(this.scanner.sizes.largest) {
                return Poll::Ready(Err(io::Error::other("there is no memory for a request's headers")));
            }
            if let Cow::Borrowed(unchanged @ [_, ..]) = onward {
                buffer.set_filled(before + unchanged.len());
                return Poll::Ready(Ok(()));
            }
            this.unread = onward.into_owned().into();
            buffer.set_filled(before);
        }
        buffer.put_slice(&this.unread.split_to(this.unread.len().min(buffer.remaining())));
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for ClientStream<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    /// Waits a moment for the client to close too, except on a tunnel's half-close. Closing a socket on which bytes
    /// still arrive resets it, and the client might then never read a last GOAWAY or refusal.
    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if this.linger.is_none() {
            ready!(Pin::new(&mut this.stream).poll_shutdown(cx))?;
            if this.scanner.is_http1() && this.client.tracked.is_busy() {
                return Poll::Ready(Ok(()));
            }
        }
        let linger = this.linger.get_or_insert_with(|| Box::pin(sleep(LINGER)));
        while linger.as_mut().poll(cx).is_pending() {
            let mut bytes = [0; 4096];
            let mut unwanted = ReadBuf::new(&mut bytes);
            if ready!(Pin::new(&mut this.stream).poll_read(cx, &mut unwanted)).is_err()
                || unwanted.filled().is_empty()
            {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }
}
