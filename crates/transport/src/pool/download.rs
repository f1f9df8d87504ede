//! Response bodies, with accounting for the bytes that have arrived but have not been read.

use std::{
    collections::VecDeque,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use h2::RecvStream;
use http::{HeaderMap, header::CONTENT_LENGTH};
use http_body::{Frame, SizeHint};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::timeout;

use super::{SendError, http2::StreamPermit, socket::MAX_HTTP1_READ};
use crate::{
    budget::{LongResponse, ReadAhead},
    http::{Body, BoxError, Response},
    sync::lock,
};

const PREFETCH_TIMEOUT: Duration = Duration::from_secs(1);
/// Smaller chunks of a long response are copied, or each unread event would keep a whole read buffer alive.
const SMALL_CHUNK_BYTES: usize = 8 << 10;

fn is_small(response: &HeaderMap) -> bool {
    let length = response.get(CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse::<usize>().ok());
    length.is_some_and(|length| length < 10_000)
}

/// Like [`into_response`], but waits a short while for the start of a GET's small body. Go often sends headers and body
/// separately. Waiting for both saves the gate a write and the client a read, and a failure between them can be retried.
pub(super) async fn receive(
    response: http::Response<impl Source>,
    is_get: bool,
) -> Result<Response, SendError> {
    if !is_get || !is_small(response.headers()) {
        return Ok(into_response(response));
    }
    let (head, mut body) = response.into_parts();
    let first = timeout(PREFETCH_TIMEOUT, body.frame()).await.ok().flatten().transpose();
    let first = first.map_err(|error| SendError::Unanswered(error.into()))?;
    let first = first.and_then(|frame| frame.into_data().ok()).unwrap_or_default();
    let body = match body.is_end_stream() {
        true => first.into(),
        false => Body::from_stream(stream::once(async { Ok(first) }).chain(body.into_data_stream())),
    };
    Ok(Response::from_parts(head, body))
}

/// Boxes the body. A long response also gets a [`LongResponse`] extension, which keeps its memory within the budget.
pub(super) fn into_response(response: http::Response<impl Source>) -> Response {
    if response.body().is_end_stream() || is_small(response.headers()) {
        return response.map(Body::new);
    }
    let (mut parts, body) = response.into_parts();
    let shared = Arc::new(SharedProgress(Mutex::new(Progress { body: Some(body), is_awaited: false })));
    parts.extensions.insert(LongResponse(Arc::downgrade(&shared) as _));
    Response::from_parts(parts, Body::new(LongBody(shared)))
}

/// A response's body on either version of HTTP.
pub(super) trait Source:
    http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + Unpin + 'static
{
    /// The bytes that have arrived and are unread. Call it only while no task waits for the next frame.
    fn unread_bytes(&mut self) -> usize;
}

/// hyper does not report its buffered bytes, so assume the most that its buffer can hold.
impl Source for Incoming {
    fn unread_bytes(&mut self) -> usize {
        2 * MAX_HTTP1_READ
    }
}

struct Progress<B> {
    /// `None` once the body has been discarded.
    body: Option<B>,
    is_awaited: bool,
}

struct SharedProgress<B>(Mutex<Progress<B>>);

impl<B: Source> ReadAhead for SharedProgress<B> {
    fn measure(&self) -> Option<usize> {
        let Progress { body, is_awaited } = &mut *lock(&self.0);
        body.as_mut().filter(|_| !*is_awaited).map(B::unread_bytes)
    }

    fn discard(&self) {
        let Progress { body, is_awaited } = &mut *lock(&self.0);
        // Spare a reader that has caught up meanwhile, because nothing would wake it.
        body.take_if(|_| !*is_awaited);
    }
}

struct LongBody<B>(Arc<SharedProgress<B>>);

impl<B: Source> http_body::Body for LongBody<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Progress { body, is_awaited } = &mut *lock(&self.0.0);
        let Some(body) = body else {
            return Poll::Ready(Some(Err("the client did not read the response".into())));
        };
        let frame = Pin::new(body).poll_frame(cx);
        *is_awaited = frame.is_pending();
        frame.map_ok(|frame| frame.map_data(copy_if_small)).map_err(Into::into)
    }

    fn is_end_stream(&self) -> bool {
        lock(&self.0.0).body.as_ref().is_some_and(B::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        lock(&self.0.0).body.as_ref().map(B::size_hint).unwrap_or_default()
    }
}

fn copy_if_small(chunk: Bytes) -> Bytes {
    if chunk.len() < SMALL_CHUNK_BYTES { Bytes::copy_from_slice(&chunk) } else { chunk }
}

/// A response's body on HTTP/2. Holds the stream's permit until it is dropped.
pub(super) struct Download {
    stream: RecvStream,
    /// Chunks that `unread_bytes` has taken from `stream`. They still count against its flow-control window.
    #[expect(clippy::box_collection, reason = "every watch has the field, and few need the queue")]
    gathered: Option<Box<VecDeque<Bytes>>>,
    _permit: Option<StreamPermit>,
}

impl Download {
    pub(super) fn new(stream: RecvStream, permit: Option<StreamPermit>) -> Self {
        Self { stream, gathered: None, _permit: permit }
    }
}

impl Source for Download {
    /// Also copies small chunks out of the connection's read buffers, so that they do not keep those buffers alive.
    fn unread_bytes(&mut self) -> usize {
        // h2 reports the end of the stream, or its error, again at the next poll.
        while let Poll::Ready(Some(Ok(chunk))) =
            self.stream.poll_data(&mut Context::from_waker(Waker::noop()))
        {
            self.gathered.get_or_insert_default().push_back(copy_if_small(chunk));
        }
        self.stream.flow_control().used_capacity()
            + self.gathered.as_ref().map_or(0, |queue| queue.capacity()) * size_of::<Bytes>()
    }
}

impl http_body::Body for Download {
    type Data = Bytes;
    type Error = h2::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        let next = match self.gathered.as_mut().and_then(|queue| queue.pop_front()) {
            Some(chunk) => Some(Ok(chunk)),
            None => {
                self.gathered = None;
                ready!(self.stream.poll_data(cx))
            }
        };
        let Some(chunk) = next.transpose()? else {
            return self
                .stream
                .poll_trailers(cx)
                .map(|trailers| Some(trailers.transpose()?.map(Frame::trailers)));
        };
        let _ = self.stream.flow_control().release_capacity(chunk.len());
        Poll::Ready(Some(Ok(Frame::data(chunk))))
    }

    fn is_end_stream(&self) -> bool {
        self.gathered.as_ref().is_none_or(|queue| queue.is_empty()) && self.stream.is_end_stream()
    }
}
