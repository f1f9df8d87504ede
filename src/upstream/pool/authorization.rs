//! Sends `Authorization` past h2's HPACK encoder, as a plain literal.
//!
//! h2 would Huffman-code a token of 900 bytes for every request, and the server would decode it. So the header is taken out
//! of the request, and added to its HEADERS frame on the way to the socket. The literal is marked as never indexed. It thus
//! changes no HPACK table, and no caller on a shared connection can test a guess of it.

use std::{
    collections::VecDeque,
    io::{self, IoSlice},
    pin::Pin,
    sync::{Arc, Mutex, TryLockError},
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use h2::{
    SendStream,
    client::{ResponseFuture, SendRequest},
};
use http::{HeaderValue, header::AUTHORIZATION};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::{
    server::wire::{
        hpack::{AUTHORIZATION_ENTRY, plain_string_prefix},
        http2::{END_HEADERS, FRAME_HEADER_BYTES, HEADERS, MAX_FRAME_BYTES, PREFACE},
    },
    util::sync::lock,
};

/// A never-indexed literal whose name is `authorization` from the static table (RFC 7541, 6.2.3).
const LITERAL: [u8; 2] = [0x1f, AUTHORIZATION_ENTRY as u8 - 15];
/// A Huffman code has at most 30 bits.
const MAX_CODED_BYTES_PER_BYTE: usize = 4;
/// More than HPACK spends on one field beside its text.
const BYTES_PER_FIELD: usize = 16;

/// The values that wait for their HEADERS frames on one connection, by rising stream id.
#[derive(Clone, Default)]
pub(super) struct Authorizations(Arc<Mutex<VecDeque<(u32, HeaderValue)>>>);

impl Authorizations {
    /// Like `SendRequest::send_request`, on the connection that is written through [`Self::writer`].
    pub(super) fn send(
        &self,
        sender: &mut SendRequest<Bytes>,
        mut request: http::Request<()>,
        is_empty: bool,
    ) -> Result<(ResponseFuture, SendStream<Bytes>), h2::Error> {
        let Some(value) = take_authorization(&mut request) else {
            return sender.send_request(request, is_empty);
        };
        // Locked first, so that another thread cannot write the frame before its value is here.
        let mut waiting = lock(&self.0);
        let sent = sender.send_request(request, is_empty)?;
        waiting.push_back((sent.0.stream_id().into(), value));
        Ok(sent)
    }

    pub(super) fn writer<S>(&self, stream: S) -> Writer<S> {
        Writer { stream, authorizations: self.clone(), passing: PREFACE.len(), frame: Vec::new(), written: 0 }
    }

    /// The value for a stream's first HEADERS frame. It drops those of earlier streams, which were reset before they were sent.
    fn poll_take(&self, cx: &mut Context<'_>, stream: u32) -> Poll<Option<HeaderValue>> {
        // Waiting for the lock could deadlock, if h2 wrote while it held the lock for which `send` waits.
        let mut waiting = match self.0.try_lock() {
            Ok(waiting) => waiting,
            Err(TryLockError::Poisoned(waiting)) => waiting.into_inner(),
            Err(TryLockError::WouldBlock) => {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
        };
        while waiting.pop_front_if(|(id, _)| *id < stream).is_some() {}
        Poll::Ready(waiting.pop_front_if(|(id, _)| *id == stream).map(|(_, value)| value))
    }
}

/// Removes the header, if there is exactly one and all headers are sure to fit one frame.
fn take_authorization(request: &mut http::Request<()>) -> Option<HeaderValue> {
    let uri = request.uri();
    let pseudo =
        [request.method().as_str(), "https", uri.authority()?.as_str(), uri.path_and_query()?.as_str()];
    let coded = |bytes| MAX_CODED_BYTES_PER_BYTE * bytes + BYTES_PER_FIELD;
    let (mut bytes, mut count) = (pseudo.iter().map(|text| coded(text.len())).sum::<usize>(), 0);
    for (name, value) in request.headers() {
        count += usize::from(name == AUTHORIZATION);
        bytes += if name == AUTHORIZATION {
            value.len() + BYTES_PER_FIELD
        } else {
            coded(name.as_str().len() + value.len())
        };
    }
    (count == 1 && bytes <= MAX_FRAME_BYTES).then(|| request.headers_mut().remove(AUTHORIZATION))?
}

/// The stream that h2 writes to. It relies on h2 to offer each frame's header, and each HEADERS frame, in one piece.
pub(super) struct Writer<S> {
    stream: S,
    authorizations: Authorizations,
    /// How many more bytes go on unchanged before the next frame.
    passing: usize,
    /// A HEADERS frame with its literal, of which the stream has taken `written` bytes.
    frame: Vec<u8>,
    written: usize,
}

impl<S: AsyncWrite + Unpin> Writer<S> {
    fn poll_write_frame(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.written < self.frame.len() {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, &self.frame[self.written..]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => self.written += count,
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Writer<S> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        ready!(this.poll_write_frame(cx))?;
        if this.passing == 0 && !bytes.is_empty() {
            let in_pieces = || io::Error::other("h2 has written a frame in pieces");
            let &[high, middle, low, kind, flags, stream @ ..] =
                bytes.first_chunk::<FRAME_HEADER_BYTES>().ok_or_else(in_pieces)?;
            let len = FRAME_HEADER_BYTES + u32::from_be_bytes([0, high, middle, low]) as usize;
            if kind == HEADERS
                && let Some(value) = ready!(this.authorizations.poll_take(cx, u32::from_be_bytes(stream)))
            {
                let headers = bytes.get(..len).filter(|_| flags & END_HEADERS != 0).ok_or_else(in_pieces)?;
                this.frame.clear();
                [headers, &LITERAL, &plain_string_prefix(value.len()), value.as_bytes()]
                    .into_iter()
                    .for_each(|part| this.frame.extend(part));
                let payload_len = (this.frame.len() - FRAME_HEADER_BYTES) as u32;
                this.frame[..3].copy_from_slice(&payload_len.to_be_bytes()[1..]);
                // The next write or flush sends it.
                this.written = 0;
                return Poll::Ready(Ok(len));
            }
            this.passing = len;
        }
        let count =
            ready!(Pin::new(&mut this.stream).poll_write(cx, &bytes[..bytes.len().min(this.passing)]))?;
        this.passing -= count;
        Poll::Ready(Ok(count))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_write(cx, slices.iter().find(|slice| !slice.is_empty()).map_or(&[], |slice| slice))
    }

    /// Otherwise h2 would first copy small bodies into its own buffer.
    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_write_frame(cx))?;
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_write_frame(cx))?;
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Writer<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use tokio::io::duplex;
    use tokio_util::io::InspectReader;

    use super::*;

    /// Each request names its own values in the header `Expected`. The server takes few streams and few bytes at a time, so
    /// that requests queue, are cancelled in that queue, and are written in pieces.
    #[tokio::test(flavor = "multi_thread", worker_threads = 4)]
    async fn each_request_gets_its_own_value_and_no_other() {
        let ((near, far), authorizations, wire) =
            (duplex(97), Authorizations::default(), Arc::new(Mutex::new(Vec::new())));
        let seen = wire.clone();
        let far = InspectReader::new(far, move |bytes| lock(&seen).extend_from_slice(bytes));
        tokio::spawn(async move {
            let mut server = h2::server::Builder::new()
                .max_concurrent_streams(3)
                .max_pending_accept_reset_streams(1000)
                .handshake::<_, Bytes>(far)
                .await
                .unwrap();
            while let Some(Ok((request, mut respond))) = server.accept().await {
                let is_own =
                    request.headers().get_all(AUTHORIZATION).iter().eq(request.headers().get_all("expected"));
                let response = http::Response::builder().status(if is_own { 200 } else { 401 });
                let _ = respond.send_response(response.body(()).unwrap(), true);
            }
        });
        let (sender, driver) = h2::client::Builder::new()
            .initial_max_send_streams(3)
            .handshake(authorizations.writer(near))
            .await
            .unwrap();
        tokio::spawn(driver);
        let call = |seed: u64| {
            let (mut sender, authorizations, mut rng) =
                (sender.clone(), authorizations.clone(), fastrand::Rng::with_seed(seed));
            tokio::spawn(async move {
                let mut request = http::Request::post("https://shard/api");
                for _ in 0..[0, 1, 1, 1, 2][rng.usize(..5)] {
                    let value =
                        format!("Bearer {seed}.{}", "t".repeat([0, 117, 900, 3000, 4500][rng.usize(..5)]));
                    request = request.header(AUTHORIZATION, &value).header("expected", value);
                }
                let is_empty = rng.bool();
                let (response, mut body) =
                    authorizations.send(&mut sender, request.body(()).unwrap(), is_empty).unwrap();
                if !is_empty {
                    let _ = body.send_data(vec![HEADERS; rng.usize(..100)].into(), true);
                }
                if seed % 7 == 3 {
                    return body.send_reset(h2::Reason::CANCEL);
                }
                assert_eq!(response.await.unwrap().status(), 200, "seed {seed}");
            })
        };
        join_all((0..300).map(call)).await.into_iter().for_each(Result::unwrap);
        call(0).await.unwrap();
        assert!(lock(&authorizations.0).is_empty());
        assert!(
            memchr::memmem::find_iter(&lock(&wire), b"Bearer ").count() > 100,
            "few values went as plain literals"
        );
    }
}
