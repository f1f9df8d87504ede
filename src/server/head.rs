//! Bounds the time and memory of a request's head, which hyper gathers before the gate sees anything.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf},
    time::{Sleep, sleep},
};

use super::{
    Breach, Peer,
    crowd::FREE_HEAD_BYTES,
    escape::{Frames, Line},
};

const LINGER: Duration = Duration::from_millis(500);
pub(super) const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
pub(super) const FRAME_HEADER_BYTES: usize = 9;
pub(super) const HEADERS: u8 = 0x1;
pub(super) const CONTINUATION: u8 = 0x9;
pub(super) const END_HEADERS: u8 = 0x4;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Position {
    /// This much of HTTP/2's preface has come.
    Preface(usize),
    Http1,
    FrameHeader {
        bytes: [u8; FRAME_HEADER_BYTES],
        len: usize,
    },
    Payload {
        remaining: usize,
        ends_head: bool,
    },
}

const NEXT_FRAME: Position = Position::FrameHeader { bytes: [0; FRAME_HEADER_BYTES], len: 0 };

/// Follows the bytes of either protocol just far enough to know how many belong to an unfinished head.
#[derive(Debug, PartialEq)]
struct Scanner {
    position: Position,
    pending: usize,
    /// Heads that have ended.
    ended: u64,
}

impl Scanner {
    fn new() -> Self {
        Self { position: Position::Preface(0), pending: 0, ended: 0 }
    }

    /// On HTTP/1.1 only hyper knows where heads end, and what comes while a request is open is its body.
    fn learn(&mut self, requests_begun: u64, is_busy: bool) {
        if self.position == Position::Http1 && (is_busy || requests_begun != self.ended) {
            (self.pending, self.ended) = (0, requests_begun);
        }
    }

    /// Returns the size of the largest head that the chunk has a part of.
    fn feed(&mut self, mut chunk: &[u8]) -> usize {
        let mut largest = 0;
        while let Some(&next) = chunk.first() {
            let (used, position) = match self.position {
                Position::Preface(len) if next != PREFACE[len] => (chunk.len(), Position::Http1),
                Position::Preface(len) if len + 1 == PREFACE.len() => {
                    (1, Position::Payload { remaining: 0, ends_head: true })
                }
                Position::Preface(len) => (1, Position::Preface(len + 1)),
                Position::Http1 => (chunk.len(), Position::Http1),
                Position::FrameHeader { mut bytes, len } => {
                    let used = chunk.len().min(FRAME_HEADER_BYTES - len);
                    bytes[len..len + used].copy_from_slice(&chunk[..used]);
                    (used, self.after_header(bytes, len + used))
                }
                Position::Payload { remaining, ends_head } => {
                    let used = chunk.len().min(remaining);
                    (used, Position::Payload { remaining: remaining - used, ends_head })
                }
            };
            match self.position {
                Position::Preface(_) | Position::Http1 => self.pending += used,
                Position::Payload { .. } if self.pending > 0 => self.pending += used,
                _ => {}
            }
            (chunk, self.position, largest) = (&chunk[used..], position, largest.max(self.pending));
            if let Position::Payload { remaining: 0, ends_head } = position {
                self.position = NEXT_FRAME;
                if ends_head {
                    (self.pending, self.ended) = (0, self.ended + 1);
                }
            }
        }
        largest
    }

    fn after_header(&mut self, bytes: [u8; FRAME_HEADER_BYTES], len: usize) -> Position {
        if len < FRAME_HEADER_BYTES {
            return Position::FrameHeader { bytes, len };
        }
        let [high, middle, low, kind, flags, ..] = bytes;
        let is_head = [HEADERS, CONTINUATION].contains(&kind);
        if is_head {
            self.pending += FRAME_HEADER_BYTES;
        }
        let remaining = u32::from_be_bytes([0, high, middle, low]) as usize;
        Position::Payload { remaining, ends_head: is_head && flags & END_HEADERS != 0 }
    }
}

/// A client's stream, after TLS.
pub(super) struct Metered<S> {
    stream: S,
    peer: Arc<Peer>,
    scanner: Scanner,
    line: Line,
    frames: Frames,
    /// Escaped, and yet to be read.
    unread: Bytes,
    /// Only once a head has kept the gate waiting, and with the number of that head.
    deadline: Option<(u64, Pin<Box<Sleep>>)>,
    linger: Option<Pin<Box<Sleep>>>,
}

impl<S> Metered<S> {
    pub(super) fn new(stream: S, peer: Arc<Peer>) -> Self {
        let (scanner, line, frames) = (Scanner::new(), Line::Method, Frames::new());
        Self { stream, peer, scanner, line, frames, unread: Bytes::new(), deadline: None, linger: None }
    }

    fn poll_deadline(&mut self, cx: &mut Context<'_>) -> Poll<io::Error> {
        let Scanner { pending, ended, .. } = self.scanner;
        self.deadline.take_if(|(head, _)| pending == 0 || *head != ended);
        if pending == 0 {
            return Poll::Pending;
        }
        let crowd = &self.peer.guest.crowd;
        let (_, deadline) =
            self.deadline.get_or_insert_with(|| (ended, Box::pin(sleep(crowd.limits.header_timeout))));
        ready!(deadline.as_mut().poll(cx));
        crowd.breaches.note(Breach::HeaderTimeout);
        Poll::Ready(io::Error::new(io::ErrorKind::TimedOut, "a request's headers took too long"))
    }
}

impl<S: AsyncRead + Unpin> Metered<S> {
    /// On HTTP/1.1, no more than is free. So a body that comes with its head costs nothing, and hyper's buffer, which
    /// grows with each read that fills it, stays small.
    fn poll_piece(&mut self, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let most = if self.scanner.position == Position::Http1 { FREE_HEAD_BYTES as u64 } else { u64::MAX };
        Pin::new(&mut (&mut self.stream).take(most)).poll_read(cx, buffer)
    }

    fn poll_metered(&mut self, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let (before, is_busy) = (buffer.filled().len(), self.peer.guest.is_busy());
        self.scanner.learn(self.peer.guest.requests_begun(), is_busy);
        // Escaping a body would change its length, and make its end the start of another request.
        if is_busy || self.peer.guest.upload.load(Relaxed) != 0 {
            self.line = Line::Past;
        } else if self.scanner.pending == 0 {
            self.line = Line::Method;
        }
        if self.poll_piece(cx, buffer)?.is_pending() {
            self.peer.guest.is_in_large_head.fetch_and(self.scanner.pending > 0, Relaxed);
            return self.poll_deadline(cx).map(Err);
        }
        if is_busy && self.scanner.position == Position::Http1 {
            return Poll::Ready(Ok(()));
        }
        Poll::Ready(match self.peer.guest.pay_for_head(self.scanner.feed(&buffer.filled()[before..])) {
            true => Ok(()),
            false => Err(io::Error::other("there is no memory for a request's headers")),
        })
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Metered<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (this, before) = (self.get_mut(), buffer.filled().len());
        while this.unread.is_empty() {
            ready!(this.poll_metered(cx, buffer))?;
            let (chunk, is_http1) = (&buffer.filled()[before..], this.scanner.position == Position::Http1);
            if chunk.is_empty() || (is_http1 && this.line == Line::Past) {
                return Poll::Ready(Ok(()));
            }
            let mut escaped = Vec::with_capacity(chunk.len());
            match is_http1 {
                true => this.line.feed(chunk, &mut escaped),
                false => this.frames.feed(chunk, &mut escaped),
            }
            if this.frames.is_table_skewed {
                this.peer.go_away();
            }
            this.unread = escaped.into();
            buffer.set_filled(before);
        }
        buffer.put_slice(&this.unread.split_to(this.unread.len().min(buffer.remaining())));
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for Metered<S> {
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

    /// Closing a socket on which bytes still arrive resets it, and the client may then never read a last GOAWAY or
    /// refusal. So this waits a moment for the client's close, unless it is a tunnel's half-close.
    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if this.linger.is_none() {
            ready!(Pin::new(&mut this.stream).poll_shutdown(cx))?;
            if this.scanner.position == Position::Http1 && this.peer.guest.is_busy() {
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

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(kind: u8, flags: u8, len: usize) -> Vec<u8> {
        [&(len as u32).to_be_bytes()[1..], &[kind, flags, 0, 0, 0, 1], &vec![HEADERS; len]].concat()
    }

    #[test]
    fn only_the_frames_of_a_head_count_wherever_chunks_end() {
        let whole =
            [frame(HEADERS, 0, 300), frame(CONTINUATION, END_HEADERS, 0), frame(0, END_HEADERS, 70_000)]
                .concat();
        let stream = [PREFACE, &frame(4, 0, 0), &whole, &frame(HEADERS, END_HEADERS, 50)[..29]].concat();
        for size in [1, 2, 8, 9, 10, 333, usize::MAX] {
            let mut scanner = Scanner::new();
            let largest = stream.chunks(size).map(|chunk| scanner.feed(chunk)).max();
            assert_eq!((largest, scanner.pending), (Some(318), 29), "in chunks of {size}");
        }
    }

    #[test]
    fn on_http1_a_head_ends_when_hyper_says_so() {
        let mut scanner = Scanner::new();
        assert_eq!([b"P".as_slice(), b"UT /", b" HTTP"].map(|chunk| scanner.feed(chunk)), [1, 5, 10]);
        scanner.learn(0, false);
        assert_eq!(scanner.pending, 10);
        scanner.learn(1, false);
        assert_eq!(scanner.feed(b"GET"), 3);
    }
}
