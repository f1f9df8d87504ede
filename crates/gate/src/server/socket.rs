//! A client's TCP connection, which can be asked whether the client has closed it.
//!
//! hyper notices a close only after reading all earlier bytes. A held HTTP/1.1 request needs to know sooner.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{Arc, Mutex, Weak},
    task::{Context, Poll, ready},
};

use futures_util::FutureExt;
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest, ReadBuf},
    net::TcpStream,
};
use transport::sync::lock;

use super::limiter::ConnectionSlot;

/// A client's TCP stream, below TLS.
pub(super) struct Socket {
    stream: Arc<Mutex<TcpStream>>,
    slot: ConnectionSlot,
    /// The bytes read so far of an unfinished TLS handshake. rustls buffers them, so they count as header memory.
    handshake_bytes: Option<usize>,
}

/// Tells whether the client has closed a [`Socket`], without keeping the socket open.
pub(crate) struct CloseProbe(Weak<Mutex<TcpStream>>);

impl Socket {
    pub(super) fn new(stream: TcpStream, slot: ConnectionSlot, is_tls: bool) -> (Self, CloseProbe) {
        let stream = Arc::new(Mutex::new(stream));
        let probe = CloseProbe(Arc::downgrade(&stream));
        (Self { stream, slot, handshake_bytes: is_tls.then_some(0) }, probe)
    }

    pub(super) fn end_handshake(&mut self) {
        self.handshake_bytes = None;
    }
}

impl CloseProbe {
    /// Whether the client's close has reached this host, even if earlier bytes are still unread.
    pub(crate) fn is_closed(&self) -> bool {
        let Some(stream) = self.0.upgrade() else { return true };
        let ready = lock(&stream).ready(Interest::READABLE).now_or_never();
        ready.is_some_and(|ready| ready.map_or(true, |ready| ready.is_read_closed()))
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let before = buffer.filled().len();
        ready!(Pin::new(&mut *lock(&this.stream)).poll_read(cx, buffer))?;
        if let Some(bytes) = &mut this.handshake_bytes {
            *bytes += buffer.filled().len() - before;
            if !this.slot.tracked.charge_header_memory(*bytes) {
                return Poll::Ready(Err(io::Error::other("there is no memory for the handshake")));
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut *lock(&self.stream)).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match slices {
            // `send` costs less in the kernel than `writev`.
            [only] => self.poll_write(cx, only),
            _ => Pin::new(&mut *lock(&self.stream)).poll_write_vectored(cx, slices),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *lock(&self.stream)).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *lock(&self.stream)).poll_shutdown(cx)
    }
}
