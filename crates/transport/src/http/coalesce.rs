//! Buffers what an HTTP/2 connection writes during one poll of its task, and sends it in one write.
//!
//! h2 flushes after each DATA frame. Each flush would be a TLS record and a system call, which are most of the cost of
//! a small response or a watch event. This adds no delay: the buffer is sent as soon as the poll ends.

use std::{
    cell::Cell,
    future::poll_fn,
    io::{self, IoSlice},
    pin::Pin,
    sync::{Arc, Mutex, Weak},
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::BoxError;
use crate::sync::lock;

/// Four full TLS records, which is what rustls takes at once.
const BUFFER_BYTES: usize = 64 << 10;

thread_local! {
    /// The buffer of this thread's last batch, reused because it is still in the processor's cache.
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// The half that the connection reads and writes. Until [`Flusher::begin`], writes pass straight through.
pub struct CoalescingStream<S>(Arc<Mutex<Shared<S>>>);

/// The half that sends the buffer, for the task that polls the connection. It does not keep the stream open.
pub struct Flusher<S>(Weak<Mutex<Shared<S>>>);

struct Shared<S> {
    stream: S,
    is_coalescing: bool,
    /// Holds no memory between batches, because the allocation moves to `SPARE`.
    buffer: Vec<u8>,
    sent: usize,
}

pub fn split<S>(stream: S) -> (CoalescingStream<S>, Flusher<S>) {
    let shared = Arc::new(Mutex::new(Shared { stream, is_coalescing: false, buffer: Vec::new(), sent: 0 }));
    (CoalescingStream(shared.clone()), Flusher(Arc::downgrade(&shared)))
}

impl<S: AsyncWrite + Unpin> Shared<S> {
    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.sent < self.buffer.len() {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, &self.buffer[self.sent..]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => self.sent += count,
            }
        }
        if std::mem::take(&mut self.sent) > 0 {
            self.buffer.clear();
            SPARE.set(std::mem::take(&mut self.buffer));
        }
        Pin::new(&mut self.stream).poll_flush(cx)
    }
}

impl<S: AsyncWrite + Unpin> Flusher<S> {
    /// Starts buffering. From here on, the stream may be written only within [`Self::drive`].
    pub fn begin(&self) {
        self.0.upgrade().inspect(|shared| lock(shared).is_coalescing = true);
    }

    /// Polls `connection`, and sends the buffer after each poll. The last bytes are sent when the connection itself
    /// shuts the stream down.
    pub fn drive<T, E: Into<BoxError>>(
        &self,
        mut connection: impl Future<Output = Result<T, E>> + Unpin,
    ) -> impl Future<Output = Result<T, BoxError>> {
        poll_fn(move |cx| {
            let outcome = Pin::new(&mut connection).poll(cx).map_err(Into::into);
            let sent = self.0.upgrade().map(|shared| {
                let mut shared = lock(&shared);
                if shared.is_coalescing { shared.poll_send(cx) } else { Poll::Pending }
            });
            match (outcome, sent) {
                (Poll::Pending, Some(Poll::Ready(Err(error)))) => Poll::Ready(Err(error.into())),
                (outcome, _) => outcome,
            }
        })
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for CoalescingStream<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut lock(&self.0).stream).poll_read(cx, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for CoalescingStream<S> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let shared = &mut *lock(&self.0);
        if !shared.is_coalescing {
            return Pin::new(&mut shared.stream).poll_write_vectored(cx, slices);
        }
        if shared.buffer.len() == BUFFER_BYTES {
            ready!(shared.poll_send(cx))?;
        }
        let before = shared.buffer.len();
        if before == 0 {
            shared.buffer = SPARE.take();
            shared.buffer.reserve_exact(BUFFER_BYTES);
        }
        for slice in slices {
            shared.buffer.extend_from_slice(&slice[..slice.len().min(BUFFER_BYTES - shared.buffer.len())]);
        }
        Poll::Ready(Ok(shared.buffer.len() - before))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let shared = &mut *lock(&self.0);
        if shared.is_coalescing { Poll::Ready(Ok(())) } else { shared.poll_send(cx) }
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let shared = &mut *lock(&self.0);
        if std::mem::take(&mut shared.is_coalescing) || !shared.buffer.is_empty() {
            ready!(shared.poll_send(cx))?;
        }
        Pin::new(&mut shared.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
    use tokio_util::io::InspectWriter;

    use super::*;

    #[tokio::test]
    async fn one_turn_is_one_write_and_it_waits_for_nothing() {
        let mut writes = Vec::new();
        let (mut stream, flusher) =
            split(InspectWriter::new(Vec::new(), |bytes| writes.push(bytes.to_vec())));
        flusher.begin();
        let connection = async move {
            for frame in [b"a", b"b", b"c"] {
                stream.write_all(frame).await?;
                stream.flush().await?;
            }
            std::future::pending::<io::Result<()>>().await
        };
        assert!(flusher.drive(Box::pin(connection)).now_or_never().is_none());
        assert_eq!(writes, [b"abc"]);
    }

    #[tokio::test]
    async fn a_slow_reader_holds_the_writer_back_and_gets_every_byte() {
        let (near, mut far) = duplex(999);
        let (mut stream, flusher) = split(near);
        let sent = Vec::from_iter((0..300_000).map(|n| (n % 251) as u8));
        let mut received = Vec::new();
        flusher.begin();
        let connection = pin!(async {
            stream.write_all(&sent).await?;
            stream.shutdown().await
        });
        let mut driven = pin!(flusher.drive(connection));
        assert!(driven.as_mut().now_or_never().is_none());
        assert_eq!(lock(&flusher.0.upgrade().unwrap()).buffer.len(), BUFFER_BYTES);
        let (written, read) = tokio::join!(driven, far.read_to_end(&mut received));
        assert!(written.is_ok() && read.is_ok() && received == sent);
    }
}
