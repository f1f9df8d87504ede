//! Takes an admitted request through the inner service, and keeps it counted until its response has ended.

use std::sync::Arc;

use futures_util::{TryFutureExt, future::Either};
use http::StatusCode;
use transport::http::Response;
use wire::{Status, headers, status_response, watch::Encoding};

use super::{
    Postponement, TunnelGuard, carried, drain, replaceable_body, stream,
    turn::{self, TurnEnd},
};
use crate::{
    activity::clients::ClientRequest,
    layers::forward::Filters,
    migration::{
        Admitted, closed, floor,
        pace::Turn,
        traffic::{EndReason, RequestKind, Ticket},
    },
    respond::{Decision, event_response},
};

/// An admitted request, with what the layer keeps until its response.
pub(super) struct Pass {
    pub(super) admitted: Box<Admitted>,
    /// The request's turn at its shard, if it has had to wait for one.
    pub(super) turn: Option<Turn>,
    pub(super) client_request: Option<ClientRequest>,
}

/// `call` sends the request to the inner service. This function is not `async`, so that its future reserves no space
/// for the request.
pub(super) fn forward<B: 'static, F, E>(
    mut request: http::Request<B>,
    Pass { admitted, turn, client_request }: Pass,
    call: impl FnOnce(http::Request<B>) -> F,
) -> impl Future<Output = Result<Response, E>>
where
    F: Future<Output = Result<Response, E>> + Send + 'static,
    E: Send + 'static,
{
    let Admitted {
        route,
        write,
        acknowledgement,
        stream,
        mut request_fence,
        needs_consistent_read,
        decision,
        ..
    } = *admitted;
    let turn = turn.map(|turn| (TurnEnd::of(request.uri(), stream.is_some()), turn));
    if needs_consistent_read && let Some(uri) = floor::as_consistent_read(request.uri()) {
        *request.uri_mut() = uri;
    }
    if let Some(request_fence) = &request_fence {
        request_fence.ask_for_readable(request.headers_mut());
    }
    let is_upgrade = headers::is_upgrade(request.headers());
    let is_watch = stream.as_ref().is_some_and(|ticket| ticket.entry.kind == RequestKind::Watch);
    let watch_encoding = (is_watch && !is_upgrade).then(|| Encoding::accepted(request.headers()));
    if let Some(ticket) = stream.as_ref().filter(|_| is_upgrade) {
        request.extensions_mut().insert(TunnelGuard { ticket: ticket.clone() });
        if is_watch && headers::is_websocket(request.headers()) {
            let entry = ticket.entry.clone();
            Filters::add(&mut request, |messages| stream::close_at_shutdown(messages, entry));
        }
    }
    if let Some(request_fence) = request_fence.take_if(|_| is_upgrade && is_watch) {
        Filters::add(&mut request, |messages| request_fence.read_websocket(messages));
    }
    let watch = stream.as_ref().filter(|_| watch_encoding.is_some());
    let carry = watch.and_then(|ticket| carried::register(&request, &route, &ticket.entry));
    request.extensions_mut().insert(route);
    let write = write.map(|write| (write, Postponement::default()));
    if let Some((write, postponement)) = &write {
        request.extensions_mut().insert(postponement.clone());
        if let Some(body) = replaceable_body(&mut request) {
            *body = drain::abortable_upload(std::mem::take(body), &write.ticket);
        }
    }
    let answered = call(request).map_ok(|mut response| {
        if let Some(carry) = carry {
            response = carry(response);
        }
        match request_fence {
            Some(request_fence) => request_fence.read(response),
            None => response,
        }
    });
    let answered = match write {
        Some(write) => Either::Left(drain::run_to_completion(Box::pin(answered), write)),
        None => Either::Right(answered),
    };
    let answered = match stream {
        Some(ticket) => Either::Left(Box::pin(open_stream(answered, ticket, watch_encoding))),
        None => Either::Right(answered),
    };
    answered.map_ok(move |mut response| {
        if let Some(acknowledgement) = acknowledgement {
            response = acknowledgement.confirm(response);
        }
        client_request.into_iter().for_each(|request| request.answered(&response));
        if let Some((end, turn)) = turn {
            response = turn::keep_until(end, turn, response);
        }
        let is_marked = decision == Decision::Forwarded || response.extensions().get::<Decision>().is_some();
        if is_marked { response } else { decision.mark(response) }
    })
}

/// Waits for the headers of a stream's response, unless the gate ends the stream first.
async fn open_stream<E>(
    answered: impl Future<Output = Result<Response, E>>,
    ticket: Arc<Ticket>,
    watch_encoding: Option<Encoding>,
) -> Result<Response, E> {
    let mut answered = std::pin::pin!(answered);
    let ending = tokio::select! {
        biased;
        // This is polled first, so that the other branch does not take the ticket's waker from a new tunnel.
        response = &mut answered => return Ok(stream::track(response?, ticket)),
        ending = ticket.ending() => ending,
    };
    let message = match (ending, watch_encoding) {
        (EndReason::Changed, Some(encoding)) => {
            return Ok(Decision::Expired.mark(event_response(encoding, &closed::expired())));
        }
        (EndReason::Changed, None) => {
            "the logical cluster is being migrated, so the gate gave up the request"
        }
        // At shutdown, wait for the watch's response, which `track` then ends cleanly at once.
        (EndReason::Shutdown, Some(_)) => return Ok(stream::track(answered.await?, ticket)),
        (EndReason::Shutdown, None) => "the gate is shutting down, so it gave up the request",
    };
    // No `Retry-After`, because the shard may have acted on the request.
    Ok(Decision::Refused.mark(status_response(&Status::new(StatusCode::SERVICE_UNAVAILABLE, message))))
}
