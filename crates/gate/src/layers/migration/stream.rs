//! The body of a watch, log or other long response, which the gate can end.
//!
//! A watch ends between two events, with an `ERROR` 410 that makes its client list again. Any other
//! stream, and a watch that the gate cannot read, is cut, so that it does not look complete. When the gate
//! stops, every watch ends with no error event, so that its client resumes.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures_util::stream::poll_fn;
use http::{StatusCode, header::CONTENT_LENGTH};
use http_body::{Body as _, Frame};
use tokio::time::{Sleep, sleep};
use transport::{
    http::{Body, BoxError, Response},
    sync::lock,
};
use wire::{
    gzip::GzipWatch,
    watch::{Encoding, Framer},
    websocket::{self, MessageScanner},
};

use crate::{
    migration::{
        closed,
        traffic::{EndReason, RequestKind, Ticket, TrackedRequest},
    },
    upstream::HasOtherEndpoints,
};

/// A server flushes whole events, so a watch that is silent for this long is taken to be between two events. If it is
/// not, the client still detects the truncation, because gzip and CBOR have framing of their own.
const PAUSE: Duration = Duration::from_millis(250);

/// Wraps a response's body so that the gate can end it. The request stays registered until the body is dropped.
pub(super) fn track(response: Response, ticket: Arc<Ticket>) -> Response {
    if ticket.entry.kind == RequestKind::Watch && response.status() != StatusCode::OK {
        // An error response needs no tracking, and a tunnel holds the ticket itself.
        return response;
    }
    let encoding =
        Encoding::of_response(response.headers()).filter(|_| ticket.entry.kind == RequestKind::Watch);
    let (mut parts, body) = response.into_parts();
    if parts.status == StatusCode::SWITCHING_PROTOCOLS || body.is_end_stream() {
        return Response::from_parts(parts, body);
    }
    if ticket.entry.kind == RequestKind::Watch {
        parts.headers.remove(CONTENT_LENGTH);
    }
    *lock(&ticket.entry.source) = Some(body);
    let gzip = GzipWatch::of_response(&parts.headers).filter(|_| ticket.entry.kind == RequestKind::Watch);
    let framer = encoding.map(Framer::new);
    let can_resume = parts.extensions.get::<HasOtherEndpoints>().is_some();
    Response::from_parts(
        parts,
        Body::new(Tracked { ticket, framer, gzip, can_resume, pause: None, has_ended: false }),
    )
}

/// When the gate stops, ends a WebSocket watch with a Close frame between two messages.
pub(super) fn close_at_shutdown(mut messages: Body, entry: Arc<TrackedRequest>) -> Body {
    let mut scanner = MessageScanner::default();
    Body::from_stream(poll_fn(move |cx| {
        if entry.poll_ending(cx) == Poll::Ready(EndReason::Shutdown) && scanner.is_between_messages() {
            let is_open = !std::mem::replace(&mut scanner.has_ended, true);
            return Poll::Ready(is_open.then(|| Ok(websocket::close())));
        }
        Pin::new(&mut messages).poll_frame(cx).map_ok(|frame| {
            let chunk = frame.into_data().unwrap_or_default();
            scanner.feed(&chunk);
            chunk
        })
    }))
}

/// A response body that the gate can end. The shard's body is kept in the ticket's entry, so that a cut can drop it.
struct Tracked {
    ticket: Arc<Ticket>,
    /// `None` if the gate cannot tell where events end.
    framer: Option<Framer>,
    gzip: Option<GzipWatch>,
    /// If set, a watch whose API server fails between two events ends cleanly, so that its client resumes on another.
    can_resume: bool,
    /// Times the shard's silence against `PAUSE`. Used only once the stream is to end, and only without a framer.
    pause: Option<Pin<Box<Sleep>>>,
    has_ended: bool,
}

impl http_body::Body for Tracked {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let this = self.get_mut();
        if this.has_ended {
            return Poll::Ready(None);
        }
        let ending = this.ticket.entry.poll_ending(cx);
        let mut source = lock(&this.ticket.entry.source);
        let cut = || Poll::Ready(Some(Err("the gate ended the stream".into())));
        match (ending, &this.framer) {
            (Poll::Ready(ending), Some(framer)) if framer.is_between_events() => {
                *source = None;
                this.has_ended = true;
                let last =
                    (ending == EndReason::Changed).then(|| framer.encoding().error_event(&closed::expired()));
                return Poll::Ready(last.map(|event| Ok(Frame::data(event))));
            }
            (Poll::Ready(EndReason::Shutdown), None) if this.ticket.entry.kind == RequestKind::Watch => {}
            (Poll::Ready(_), None) if this.gzip.is_none() => return cut(),
            _ => {}
        }
        let Some(body) = source.as_mut() else { return cut() };
        let expiring_gzip = this.gzip.as_ref().filter(|_| ending == Poll::Ready(EndReason::Changed));
        let Poll::Ready(mut frame) = Pin::new(body).poll_frame(cx) else {
            if ending.is_pending() || this.framer.is_some() {
                return Poll::Pending;
            }
            ready!(this.pause.get_or_insert_with(|| Box::pin(sleep(PAUSE))).as_mut().poll(cx));
            *source = None;
            this.has_ended = true;
            return match expiring_gzip {
                Some(gzip) if gzip.may_be_between_members() => {
                    Poll::Ready(Some(Ok(Frame::data(gzip.error_member(&closed::expired())))))
                }
                Some(_) => cut(),
                None => Poll::Ready(None),
            };
        };
        this.pause = None;
        if let Some(chunk) = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref()) {
            if let Some((gzip, at)) =
                expiring_gzip.and_then(|gzip| Some((gzip, GzipWatch::next_member(chunk)?)))
            {
                *source = None;
                this.has_ended = true;
                let last = [chunk.slice(..at), gzip.error_member(&closed::expired())].concat();
                return Poll::Ready(Some(Ok(Frame::data(last.into()))));
            }
            if expiring_gzip.is_some() && GzipWatch::ends_within_member(chunk) {
                return cut();
            }
            this.gzip.iter_mut().for_each(|gzip| gzip.note(chunk));
        }
        if matches!(frame, Some(Err(_)))
            && this.can_resume
            && this.framer.as_ref().is_some_and(Framer::is_between_events)
        {
            *source = None;
            this.has_ended = true;
            return Poll::Ready(None);
        }
        if let (Some(Ok(frame)), Some(framer)) = (&mut frame, &mut this.framer)
            && let Some(chunk) = frame.data_mut()
        {
            match ending {
                Poll::Pending => framer.skip(chunk),
                Poll::Ready(_) => chunk.truncate(framer.advance(chunk)),
            }
        }
        Poll::Ready(frame.map(|frame| frame.map_err(axum::Error::into_inner)))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::{FutureExt, StreamExt, stream};
    use http::header::CONTENT_TYPE;
    use http_body_util::{BodyExt, StreamBody};
    use wire::Scope;

    use super::*;
    use crate::migration::traffic::Traffic;

    /// A stream that sends `chunks` and then stays silent.
    fn open(content_type: &str, chunks: &'static [&'static str]) -> (Body, Arc<TrackedRequest>) {
        let frames = chunks.iter().map(|chunk| Ok::<_, BoxError>(Frame::data(Bytes::from(*chunk))));
        let body = Body::new(StreamBody::new(stream::iter(frames).chain(stream::pending())));
        let response = http::Response::builder().header(CONTENT_TYPE, content_type).body(body).unwrap();
        let ticket = Arc::new(Traffic::default().register(Scope::Unnamed, RequestKind::Watch, 0, false));
        let entry = ticket.entry.clone();
        (track(response, ticket).into_body(), entry)
    }

    fn next(body: &mut Body) -> String {
        match body.frame().now_or_never() {
            None => "pending".into(),
            Some(None) => "end".into(),
            Some(Some(Err(_))) => "cut".into(),
            Some(Some(Ok(frame))) => String::from_utf8(frame.into_data().unwrap().into()).unwrap(),
        }
    }

    #[test]
    fn the_event_under_way_is_finished_and_no_other_begun() {
        let (mut body, entry) = open("application/json", &["{1}\n{2", "}\n{3}\n"]);
        assert_eq!(next(&mut body), "{1}\n{2");
        entry.end(EndReason::Changed);
        assert_eq!(next(&mut body), "}\n");
        assert!(next(&mut body).starts_with(r#"{"type":"ERROR""#));
        assert_eq!(next(&mut body), "end");
    }

    #[test]
    fn an_event_that_is_never_finished_is_cut() {
        let (mut body, entry) = open("application/json", &["{1"]);
        assert_eq!(next(&mut body), "{1");
        entry.end(EndReason::Changed);
        assert_eq!(next(&mut body), "pending");
        entry.cut();
        assert_eq!(next(&mut body), "cut");
    }

    #[test]
    fn an_unreadable_watch_is_cut_at_once() {
        let (mut body, entry) = open("application/cbor-seq", &["x"]);
        entry.end(EndReason::Changed);
        assert_eq!(next(&mut body), "cut");
    }

    #[test]
    fn shutting_down_does_not_make_a_watcher_list_again() {
        let (mut body, entry) = open("application/json", &[]);
        entry.end(EndReason::Shutdown);
        assert_eq!(next(&mut body), "end");
    }
}
