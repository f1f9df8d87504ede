//! Reading, discarding and observing bodies.

use std::{
    pin::{Pin, pin},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, Bytes};
use http_body::{Frame, SizeHint};
use http_body_util::{BodyExt, Limited};

use super::{Body, BoxError};

/// The largest request body that the gate itself reads, above the API server's own limit of 3 MiB.
pub const MAX_BODY_BYTES: usize = 4 << 20;
/// How long the gate keeps reading, only to discard, from a client that it has already answered.
pub const DISCARD_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn read_body(body: Body, limit: usize) -> Result<Bytes, BoxError> {
    Ok(Limited::new(body, limit).collect().await?.to_bytes())
}

/// Reads and drops the rest of a request's body. A client that sends its whole body before it reads would
/// otherwise see a broken pipe instead of the answer.
pub fn discard(body: impl http_body::Body + Send + 'static) {
    if !body.is_end_stream()
        && let Ok(runtime) = tokio::runtime::Handle::try_current()
    {
        let read = async move {
            let mut body = pin!(body);
            let mut discarded = 0;
            while discarded <= MAX_BODY_BYTES
                && let Some(Ok(frame)) = body.frame().await
            {
                discarded += frame.data_ref().map_or(0, Buf::remaining);
            }
        };
        runtime.spawn(async { tokio::time::timeout(DISCARD_TIMEOUT, read).await });
    }
}

/// Sees a body's bytes just before its reader does. If the reader leaves early, the observer is dropped without
/// a call of `on_end`.
pub trait BodyObserver: Send + Unpin + 'static {
    fn on_data(&mut self, chunk: &[u8]);

    /// `is_complete` is false if the body has failed. This may be called more than once.
    fn on_end(&mut self, is_complete: bool);
}

/// Wraps `body`, so that `observer` sees each chunk as it is read.
pub fn observe_body(body: Body, observer: impl BodyObserver) -> Body {
    Body::new(ObservedBody { body, observer })
}

struct ObservedBody<O> {
    body: Body,
    observer: O,
}

impl<O: BodyObserver> http_body::Body for ObservedBody<O> {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        if let Some(chunk) = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref()) {
            self.observer.on_data(chunk);
        }
        match &frame {
            Some(Err(_)) => self.observer.on_end(false),
            Some(Ok(_)) if !self.body.is_end_stream() => {}
            // hyper does not poll a body again once `is_end_stream` is true.
            _ => self.observer.on_end(true),
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
