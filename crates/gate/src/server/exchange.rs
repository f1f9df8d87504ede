//! One request on a client's connection: checks the limits, calls the stack, and hands the response to hyper.

use std::{
    future::ready,
    io,
    pin::Pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{FutureExt, TryFutureExt};
use http::{
    HeaderValue, Method, StatusCode, Uri, Version,
    header::{CONNECTION, UPGRADE},
};
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::Either;
use hyper::body::Incoming;
use tower::ServiceExt;
use transport::{
    budget::{BudgetUse, FREE_BODY_BYTES, UploadBytes},
    http::{Body, BoxError, MAX_HEADERS, Request, observe_body},
};
use wire::{Status, framing::target, status_response};

use super::{
    ClientConnection, Limit,
    connection::STREAM_WINDOW,
    limiter::{BusyGuard, FREE_HEADER_BYTES},
    unread::Meter,
};
use crate::respond::{Decision, Handler, NoResponse, answer};

/// The memory that a header takes in a `HeaderMap`, on top of its name and value.
const BYTES_PER_HEADER: usize = 100;

/// The handler's response, or a refusal because of a limit.
type Outgoing<H> = http::Response<BusyBody<Either<<H as Handler>::Body, Body>>>;

pub(super) fn begin<H: Handler>(
    mut request: http::Request<Incoming>,
    client: &Arc<ClientConnection>,
    handler: H,
) -> impl Future<Output = io::Result<Outgoing<H>>> + use<H> {
    let busy = client.tracked.begin_request();
    let is_http1 = request.version() < Version::HTTP_2;
    if is_http1 {
        let may_become_tunnel =
            request.headers().contains_key(UPGRADE) || request.method() == Method::CONNECT;
        client.tracked.note_http1_request(request.body().size_hint().exact(), may_become_tunnel);
    } else if let Some(uri) = restore_target(request.uri()) {
        *request.uri_mut() = uri;
    }
    let upload = (is_http1 && !request.body().is_end_stream()).then(|| client.tracked.requests_begun());
    client.tracked.upload.store(upload.unwrap_or(0), Relaxed);
    let mut request = match upload {
        // The request body may outlast the response, and must not be mistaken for the next request's headers.
        Some(upload) => {
            request.map(|body| Body::new(BusyBody { body, busy: busy.clone(), upload, meter: None }))
        }
        None if request.body().is_end_stream() => request.map(|_| Body::empty()),
        None => request.map(Body::new),
    };
    let answered = match refusal(&mut request, client) {
        Some(status) => {
            let response = answer(request, Decision::Rejected, status_response(&status));
            Box::pin(ready(Ok(response.map(Either::Right)))).left_future()
        }
        None => {
            request.extensions_mut().insert(client.clone());
            request.extensions_mut().insert(client.tracked.limiter.budget.clone());
            // Boxed, because hyper keeps the memory of this function's future for as long as a watch stays open.
            Box::pin(handler.oneshot(request)).map_ok(|response| response.map(Either::Left)).right_future()
        }
    };
    let mut pending = PendingAnswer { client: client.clone(), is_answered: false };
    async move {
        // Scope the response to this block, or this future would reserve space for it as long as a watch is open.
        let until = {
            let Ok(mut response) = answered.await;
            pending.end(&mut response, is_http1);
            let Some(NoResponse(until)) = response.extensions().get().cloned() else {
                let meter =
                    response.extensions_mut().remove().map(|long| Meter::new(long, busy.0.clone(), is_http1));
                return Ok(response.map(|body| BusyBody { body, busy, upload: 0, meter }));
            };
            until
        };
        if let Some(until) = until {
            Box::pin(until.cancelled_owned()).await;
        }
        // hyper turns an error into a reset stream or, on HTTP/1.1, a closed connection.
        Err(io::Error::other("a fault broke the stream"))
    }
}

/// Undoes the character substitution of `wire::framing::target`. `None` if there is none, or it cannot be undone.
fn restore_target(uri: &Uri) -> Option<Uri> {
    let target = target::restore(uri.path_and_query()?.as_str().as_bytes())?;
    let mut parts = uri.clone().into_parts();
    parts.path_and_query = Some(target.try_into().ok()?);
    Uri::from_parts(parts).ok()
}

/// The `Status` to answer with, if the request or its connection is over a limit.
fn refusal(request: &mut Request, client: &ClientConnection) -> Option<Status> {
    let busy =
        |message| Status::new(StatusCode::SERVICE_UNAVAILABLE, message).retry_after(Duration::from_secs(1));
    if client.tracked.is_over_limit {
        return Some(busy(
            "the gate has as many connections as limits.connections, or its limit on open files, allows",
        ));
    }
    let target = request.uri().path_and_query().map_or("", |target| target.as_str());
    if target.as_bytes() == target::TOO_LONG {
        let message =
            "the request's path and query are over 64 KiB; shorten the selector, or split the request";
        return Some(Status::new(StatusCode::URI_TOO_LONG, message));
    }
    // A substituted target that `restore_target` could not restore.
    if target.starts_with('?') {
        let message = "the request target is not a path, or has raw characters that must be percent-encoded";
        return Some(Status::new(StatusCode::BAD_REQUEST, message));
    }
    // hyper limits the number of headers only on HTTP/1.1, and adding to a full `HeaderMap` panics.
    if request.headers().len() > MAX_HEADERS {
        let message = format!("the request has more than {MAX_HEADERS} header lines");
        return Some(Status::new(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, message));
    }
    if request.version() == Version::HTTP_2 {
        let lines = request
            .headers()
            .iter()
            .map(|(name, value)| name.as_str().len() + value.len() + BYTES_PER_HEADER);
        let bytes =
            lines.sum::<usize>() + request.uri().path_and_query().map_or(0, |target| target.as_str().len());
        if bytes > FREE_HEADER_BYTES {
            let Some(permit) = client.tracked.limiter.reserve_header_memory(bytes - FREE_HEADER_BYTES) else {
                return Some(busy(
                    "requests with large headers have used up the gate's limits.headerMemoryMiB",
                ));
            };
            request.extensions_mut().insert(Arc::new(permit));
        }
        // An HTTP/2 client sends its first flow-control window unasked, so only a 503 can slow it down.
        let length = request.body().size_hint().upper().unwrap_or(u64::MAX);
        if length > FREE_BODY_BYTES as u64 {
            let limiter = &client.tracked.limiter;
            let window = length.min(STREAM_WINDOW.into()) as usize;
            // Allow another half window for the bytes on their way to the shard.
            let bytes = window + window / 2;
            let Some(reservation) = limiter.budget.reserve(bytes, BudgetUse::Upload) else {
                limiter.limits_reached.note(Limit::BufferMemory);
                return Some(busy("large uploads have used up the gate's limits.bufferMemoryMiB"));
            };
            *request.body_mut() = observe_body(std::mem::take(request.body_mut()), reservation);
            request.extensions_mut().insert(UploadBytes(bytes));
        }
    }
    None
}

/// Counts a cancellation if it is dropped before the request has been answered.
struct PendingAnswer {
    client: Arc<ClientConnection>,
    is_answered: bool,
}

impl PendingAnswer {
    /// Marks the request as answered. The connection stays busy if it becomes a tunnel, and is asked to close if it is
    /// over the limit or the gate is stopping.
    fn end(&mut self, response: &mut http::Response<impl Sized>, is_http1: bool) {
        self.is_answered = true;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            self.client.tracked.stay_busy();
        } else if self.client.tracked.is_over_limit || self.client.unready.is_cancelled() {
            self.client.go_away();
            if is_http1 {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
        }
    }
}

impl Drop for PendingAnswer {
    fn drop(&mut self) {
        if !self.is_answered {
            self.client.note_cancellation();
        }
    }
}

/// A body that keeps its connection from counting as idle.
pub(super) struct BusyBody<B> {
    body: B,
    busy: BusyGuard,
    /// The request's number for an HTTP/1.1 request body, and otherwise 0. See `TrackedConnection::upload`.
    upload: u64,
    /// Set for a response that is marked `LongResponse`.
    meter: Option<Arc<Meter>>,
}

impl<B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Unpin> http_body::Body for BusyBody<B> {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let mut frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        if let (Some(meter), Some(Ok(frame))) = (&self.meter, &mut frame)
            && let Some(chunk) = frame.data_mut()
        {
            *chunk = meter.count(std::mem::take(chunk));
        }
        if self.upload != 0 && (frame.is_none() || self.body.is_end_stream()) {
            // Clear only this request's number, because a later request's body may have begun by now.
            let _ = self.busy.0.upload.compare_exchange(self.upload, 0, Relaxed, Relaxed);
        }
        // Keep only the error's text, or hyper would pass on a shard's NO_ERROR or REFUSED_STREAM. Some clients take
        // NO_ERROR for the end of the body, and REFUSED_STREAM for permission to send the request again.
        Poll::Ready(frame).map_err(|error| io::Error::other(error.into().to_string()))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
