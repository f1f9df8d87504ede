//! The layer that carries out a request's admission: it answers, holds or forwards it.

mod drain;
mod hold;
#[cfg(test)]
mod model;
mod stream;

use std::{
    ops::ControlFlow::{self, Break, Continue},
    sync::Arc,
};

pub(crate) use drain::Postponement;
use futures_util::{
    FutureExt,
    future::{BoxFuture, Either},
};
pub(crate) use hold::Lobby;
use http::StatusCode;

use super::forward::Filters;
use crate::{
    http::{Answer, Decision, Handler, Request, Response, answer, event_response, handler, status_response},
    kubernetes::{Classified, Status, headers, watch::Encoding},
    migration::{
        Admission, Outcome, Pass,
        gate::{self, Verdict},
        traffic::{Ending, Kind, Ticket},
    },
};

#[derive(Clone)]
pub(crate) struct MigrationGate<S> {
    pub(crate) inner: S,
    pub(crate) admission: Arc<Admission>,
    pub(crate) lobby: Arc<Lobby>,
}

handler! {
    MigrationGate<S>, BoxFuture<'static, Answer>,

    fn call(&mut self, mut request: Request) -> Self::Future {
        let Self { inner, admission, lobby } = self.clone();
        Box::pin(async move {
            Ok(match admit_or_hold(&admission, &lobby, &mut request).await {
                Break((decision, response)) => answer(request, decision, response),
                Continue(pass) => forward(request, inner, *pass).await,
            })
        })
    }
}

/// Leave to go on, or the gate's own answer.
async fn admit_or_hold(
    admission: &Admission,
    lobby: &Lobby,
    request: &mut Request,
) -> ControlFlow<(Decision, Response), Box<Pass>> {
    let extensions = request.extensions();
    let (Some(classified), Some(&caller)) = (extensions.get::<Arc<Classified>>().cloned(), extensions.get())
    else {
        let status =
            Status::new(StatusCode::INTERNAL_SERVER_ERROR, "the request skipped a layer of the gate");
        return Break((Decision::Rejected, status_response(&status)));
    };
    let mut seat = None;
    // A held request is admitted, routed and fenced when it is released, like one that has just come.
    loop {
        let (ticket, limit) =
            match admission.admit(&classified, caller, request.method(), request.headers()).await {
                Outcome::Answer(decision, response) => return Break((decision, response)),
                Outcome::Pass(mut pass) => {
                    if seat.is_some() {
                        pass.decision = Decision::Held;
                    }
                    return Continue(pass);
                }
                Outcome::Hold { ticket, limit } => (ticket, limit),
            };
        let setup = admission.coordinator.snapshot().setup.clone();
        seat = seat.or_else(|| lobby.enter(setup.settings.max_held, limit));
        let is_released = match &mut seat {
            Some(seat) => Box::pin(seat.wait(ticket, request)).await,
            None => false,
        };
        if !is_released {
            return Break(Verdict::Refuse.respond(request.headers(), &setup.settings));
        }
    }
}

/// Not `async`, so that its future has no room for the request, which has gone on by then.
fn forward(mut request: Request, mut inner: impl Handler, pass: Pass) -> impl Future<Output = Response> {
    let Pass { mut route, write, stream, mut ledger, decision } = pass;
    if ledger.is_some() {
        headers::ask_for_readable(request.headers_mut());
    }
    let is_upgrade = headers::is_upgrade(request.headers());
    let is_watch = stream.as_ref().is_some_and(|ticket| ticket.entry.kind == Kind::Watch);
    let watch_encoding = (is_watch && !is_upgrade).then(|| Encoding::accepted(request.headers()));
    route.tunnel = stream.clone().filter(|_| is_upgrade);
    if let Some(ticket) =
        route.tunnel.as_ref().filter(|_| is_watch && headers::is_websocket(request.headers()))
    {
        let entry = ticket.entry.clone();
        Filters::add(&mut request, |messages| stream::close_at_shutdown(messages, entry));
    }
    if let Some(ledger) = ledger.take_if(|_| is_upgrade && is_watch) {
        Filters::add(&mut request, |messages| ledger.read_websocket(messages));
    }
    request.extensions_mut().insert(route);
    let write = write.map(|ticket| (ticket, Postponement::default()));
    if let Some((ticket, postponement)) = &write {
        request.extensions_mut().insert(postponement.clone());
        request = request.map(|body| drain::watch_upload(body, ticket));
    }
    let answered = inner.call(request).map(|Ok(response)| match ledger {
        Some(ledger) => ledger.read(response),
        None => response,
    });
    let answered = match write {
        Some(write) => Either::Left(drain::see_through(answered, write)),
        None => Either::Right(answered),
    };
    let answered = match stream {
        Some(ticket) => Either::Left(Box::pin(open_stream(answered, ticket, watch_encoding))),
        None => Either::Right(answered),
    };
    answered.map(move |response| {
        let is_marked = decision == Decision::Forwarded || response.extensions().get::<Decision>().is_some();
        if is_marked { response } else { decision.mark(response) }
    })
}

/// A stream can be ended while it still waits for the shard's headers.
async fn open_stream(
    answered: impl Future<Output = Response>,
    ticket: Arc<Ticket>,
    watch_encoding: Option<Encoding>,
) -> Response {
    let mut answered = std::pin::pin!(answered);
    let ending = tokio::select! {
        biased;
        // First, so that nothing here takes the ticket's waker from a tunnel that has just started.
        response = &mut answered => return stream::track(response, ticket),
        ending = ticket.ending() => ending,
    };
    let message = match (ending, watch_encoding) {
        (Ending::Changed, Some(encoding)) => {
            return Decision::Expired.mark(event_response(encoding, &gate::expired()));
        }
        (Ending::Changed, None) => "the logical cluster is being migrated, so the gate gave up the request",
        // It ends cleanly as soon as it has begun.
        (Ending::Shutdown, Some(_)) => return stream::track(answered.await, ticket),
        (Ending::Shutdown, None) => "the gate is shutting down, so it gave up the request",
    };
    // No `Retry-After`: the shard may have acted on it.
    Decision::Refused.mark(status_response(&Status::new(StatusCode::SERVICE_UNAVAILABLE, message)))
}
