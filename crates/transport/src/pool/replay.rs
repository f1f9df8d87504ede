//! A request body that can be sent again after a shard has refused the request without processing it.
//!
//! An API server shuts an HTTP/2 connection whenever one request on it fails to authenticate. Other callers' requests
//! that were already in flight on that connection must not fail as a result.

use std::{
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body::{Body as _, Frame, SizeHint};

use crate::{
    budget::{Budget, BudgetUse, FREE_BODY_BYTES, Reservation},
    http::{Body, BoxError, Request, discard},
    sync::lock,
};

/// How much of a body is kept for a retry. This is enough, because a server grants no further flow-control window to a
/// stream that it ignores, and Go's initial window is at most 1 MiB.
const MAX_KEPT_BYTES: usize = 2 << 20;

/// A request body, with a copy of what has been read of it. `None` if the body is empty.
pub struct Replay(Option<Arc<Mutex<ReplayBuffer>>>);

struct ReplayBuffer {
    source: Body,
    size: SizeHint,
    /// `None` once the body can no longer be sent again.
    kept: Option<Vec<(Bytes, Option<Reservation>)>>,
    kept_bytes: usize,
    budget: Arc<Budget>,
    /// The number of the latest attempt, which alone may read the body.
    attempts: u32,
}

impl ReplayBuffer {
    /// Saves a chunk for a retry. `None` if the size limit or the budget leaves no room.
    fn keep(&mut self, chunk: &Bytes) -> Option<()> {
        self.kept_bytes += chunk.len();
        let kept = self.kept.as_mut().filter(|_| self.kept_bytes <= MAX_KEPT_BYTES)?;
        let reservation = match self.size.upper().is_some_and(|size| size <= FREE_BODY_BYTES as u64) {
            true => None,
            false => Some(self.budget.reserve(chunk.len(), BudgetUse::Replay)?),
        };
        kept.push((chunk.clone(), reservation));
        Some(())
    }
}

/// Drains the rest of the body, which is left unread if the shard was not reached or answered early.
impl Drop for ReplayBuffer {
    fn drop(&mut self) {
        discard(std::mem::take(&mut self.source));
    }
}

impl Replay {
    /// Takes the body out of `request`.
    pub fn of(request: &mut Request) -> Self {
        let source = std::mem::take(request.body_mut());
        if source.is_end_stream() {
            Self(None)
        } else {
            Self::new(source, Budget::of(request.extensions()).clone())
        }
    }

    pub fn new(source: Body, budget: Arc<Budget>) -> Self {
        let size = source.size_hint();
        let buffer =
            ReplayBuffer { source, size, kept: Some(Vec::new()), kept_bytes: 0, budget, attempts: 0 };
        Self(Some(Arc::new(Mutex::new(buffer))))
    }

    /// Whether `rewind` would succeed.
    pub fn is_whole(&self) -> bool {
        self.0.as_ref().is_none_or(|shared| lock(shared).kept.is_some())
    }

    /// The body from its first byte, if that is still possible.
    pub fn rewind(&self) -> Option<Body> {
        let Some(shared) = &self.0 else { return Some(Body::empty()) };
        let mut buffer = lock(shared);
        buffer.kept.as_ref()?;
        buffer.attempts += 1;
        Some(Body::new(Attempt { buffer: shared.clone(), number: buffer.attempts, chunks_sent: 0 }))
    }
}

/// The body of one attempt to send the request: first the kept chunks, then the rest of the source.
struct Attempt {
    buffer: Arc<Mutex<ReplayBuffer>>,
    number: u32,
    chunks_sent: usize,
}

impl http_body::Body for Attempt {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let this = self.get_mut();
        let buffer = &mut *lock(&this.buffer);
        if buffer.attempts != this.number {
            return Poll::Ready(Some(Err("the request was sent again".into())));
        }
        if let Some((chunk, _)) = buffer.kept.as_ref().and_then(|kept| kept.get(this.chunks_sent)) {
            this.chunks_sent += 1;
            return Poll::Ready(Some(Ok(Frame::data(chunk.clone()))));
        }
        let Some(frame) = ready!(Pin::new(&mut buffer.source).poll_frame(cx)) else {
            return Poll::Ready(None);
        };
        match frame.as_ref().ok().and_then(Frame::data_ref).and_then(|chunk| buffer.keep(chunk)) {
            Some(()) => this.chunks_sent += 1,
            None => buffer.kept = None,
        }
        Poll::Ready(Some(frame.map_err(axum::Error::into_inner)))
    }

    fn is_end_stream(&self) -> bool {
        let buffer = lock(&self.buffer);
        let has_caught_up = buffer.kept.as_ref().is_none_or(|kept| kept.len() == self.chunks_sent);
        buffer.attempts == self.number && has_caught_up && buffer.source.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        if self.chunks_sent == 0 { lock(&self.buffer).size } else { SizeHint::default() }
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::{BodyExt, StreamBody};

    use super::*;

    fn replay(chunks: Vec<Vec<u8>>) -> Replay {
        let frames = chunks.into_iter().map(|chunk| Ok::<_, BoxError>(Frame::data(Bytes::from(chunk))));
        Replay::of(&mut Request::new(Body::new(StreamBody::new(futures_util::stream::iter(frames)))))
    }

    #[tokio::test]
    async fn a_second_attempt_gets_the_whole_body_and_the_first_gets_no_more() {
        let replay = replay(vec![b"ab".into(), b"cd".into(), b"ef".into()]);
        let mut first = replay.rewind().unwrap();
        first.frame().await.unwrap().unwrap();
        let second = replay.rewind().unwrap();
        assert!(first.frame().await.unwrap().is_err());
        assert_eq!(second.collect().await.unwrap().to_bytes(), "abcdef");
    }

    #[tokio::test]
    async fn a_body_past_the_limit_is_sent_whole_but_only_once() {
        let replay = replay(vec![vec![0; MAX_KEPT_BYTES], vec![0; 1], vec![0; 1]]);
        assert_eq!(replay.rewind().unwrap().collect().await.unwrap().to_bytes().len(), MAX_KEPT_BYTES + 2);
        assert!(replay.rewind().is_none());
    }
}
