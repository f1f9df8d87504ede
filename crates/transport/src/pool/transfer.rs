//! One request and its response on an HTTP/2 stream.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use h2::{
    Reason, SendStream,
    client::{ResponseFuture, SendRequest},
};
use http::{Method, header::CONTENT_LENGTH};
use http_body::Body as _;
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout_at};

use super::{
    SendError,
    download::{self, Download},
    http2::StreamPermit,
};
use crate::http::{Body, BoxError, Request, Response};

/// Opens the stream at once. The future completes with the response headers, and for a GET with a small response also
/// waits for the start of the body.
pub(super) fn exchange(
    mut sender: SendRequest<Bytes>,
    permit: StreamPermit,
    request: Request,
) -> impl Future<Output = Result<Response, SendError>> {
    let (mut parts, body) = request.into_parts();
    let is_empty = body.is_end_stream();
    let is_read = parts.method == Method::GET;
    if let Some(length) = body.size_hint().exact().filter(|_| !is_empty) {
        parts.headers.entry(CONTENT_LENGTH).or_insert(length.into());
    }
    let opened =
        sender.send_request(http::Request::from_parts(parts, ()), is_empty).map(|(response, stream)| {
            let response = PendingResponse { stream: Some((response, permit)), opened: Instant::now() };
            (response, (!is_empty).then_some(stream))
        });
    async move {
        let (response, stream) = opened.map_err(|error| SendError::NotSent(error.into()))?;
        if let Some(stream) = stream {
            return Box::pin(send_body(body, stream, response)).await;
        }
        let response = response.await.map_err(classify_error)?;
        download::receive(response, is_read).await
    }
}

async fn send_body(
    body: Body,
    stream: SendStream<Bytes>,
    mut response: PendingResponse,
) -> Result<Response, SendError> {
    let mut uploading = Box::pin(upload(body, stream));
    let response = tokio::select! {
        biased;
        uploaded = &mut uploading => {
            // On failure, dropping `response` resets the stream once its minimum life has passed.
            uploaded.map_err(|(cause, _stream)| SendError::Unanswered(cause))?;
            response.await.map_err(classify_error)
        }
        answered = &mut response => {
            // The server may go on reading while it answers.
            let rest = async { uploading.await.map_err(|(_, mut stream)| stream.send_reset(Reason::CANCEL)) };
            answered.inspect(|_| drop(tokio::spawn(rest))).map_err(classify_error)
        }
    };
    Ok(download::into_response(response?))
}

/// Awaits the response headers. If it is dropped before they come, the stream stays open for `life_if_cancelled`.
struct PendingResponse {
    /// `None` once the response has come.
    stream: Option<(ResponseFuture, StreamPermit)>,
    opened: Instant,
}

impl Future for PendingResponse {
    type Output = Result<http::Response<Download>, h2::Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Some((response, _)) = &mut self.stream else { return Poll::Pending };
        let response = ready!(Pin::new(response).poll(cx));
        let permit = self.stream.take().map(|(_, permit)| permit);
        Poll::Ready(Ok(response?.map(|stream| Download::new(stream, permit))))
    }
}

impl Drop for PendingResponse {
    fn drop(&mut self) {
        if let Some((response, permit)) = self.stream.take()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let until = self.opened + permit.life_if_cancelled();
            runtime.spawn(async move {
                let _permit = permit;
                let _ = timeout_at(until, response).await;
            });
        }
    }
}

/// Decides whether the server may have processed the request. h2 reports a GOAWAY on a stream only if the server says
/// that it has not started that stream.
fn classify_error(error: h2::Error) -> SendError {
    match error.is_remote() && (error.is_go_away() || error.reason() == Some(Reason::REFUSED_STREAM)) {
        true => SendError::NotSent(error.into()),
        false => SendError::Unanswered(error.into()),
    }
}

/// Sends a request body. Fails only if reading `body` fails: if the stream ends early, the response reports why.
async fn upload(mut body: Body, mut stream: SendStream<Bytes>) -> Result<(), (BoxError, SendStream<Bytes>)> {
    loop {
        let frame = tokio::select! {
            biased;
            _ = poll_fn(|cx| stream.poll_reset(cx)) => return Ok(()),
            frame = body.frame() => frame,
        };
        let frame = match frame {
            Some(Ok(frame)) => frame,
            Some(Err(cause)) => return Err((cause.into(), stream)),
            None => {
                let _ = stream.send_data(Bytes::new(), true);
                return Ok(());
            }
        };
        let chunk = match frame.into_data() {
            Ok(chunk) => chunk,
            Err(trailers) => {
                let _ = stream.send_trailers(trailers.into_trailers().unwrap_or_default());
                return Ok(());
            }
        };
        let is_last = body.is_end_stream();
        if stream.send_data(chunk, is_last).is_err() || is_last {
            return Ok(());
        }
        // h2 would buffer without limit, so wait for one byte of window. h2 then holds at most one extra chunk. The first
        // chunk does not wait, so that it goes out in one write with the headers.
        stream.reserve_capacity(1);
        while stream.capacity() == 0 {
            let Some(Ok(_)) = poll_fn(|cx| stream.poll_capacity(cx)).await else { return Ok(()) };
        }
    }
}
