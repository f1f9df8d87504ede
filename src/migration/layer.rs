//! The layer that carries out a request's admission: it answers, holds or forwards it.

use std::sync::Arc;

use futures_util::future::{BoxFuture, Either};
use http::StatusCode;

use super::{
    Admission, Postponement,
    admission::{Outcome, Pass},
    drain,
    gate::{self, Verdict},
    stream,
};
use crate::{
    api::{Status, headers, watch::Encoding},
    classify::Classified,
    message::{
        Answer, Decision, Handler, Request, Response, answer, event_response, handler, reject,
        status_response,
    },
    traffic::{Ending, Kind, Ticket},
    upstream::Filters,
};

#[derive(Clone)]
pub(crate) struct MigrationGate<S> {
    pub(crate) inner: S,
    pub(crate) admission: Arc<Admission>,
}

handler! {
    MigrationGate<S>, BoxFuture<'static, Answer>,

    fn call(&mut self, request: Request) -> Self::Future {
        let Self { inner, admission } = self.clone();
        Box::pin(async move { Ok(handle(&admission, request, inner).await) })
    }
}

async fn handle(admission: &Admission, mut request: Request, inner: impl Handler) -> Response {
    let extensions = request.extensions();
    let (Some(classified), Some(&caller)) = (extensions.get::<Arc<Classified>>().cloned(), extensions.get())
    else {
        return reject(request, StatusCode::INTERNAL_SERVER_ERROR, "the request skipped a layer of the gate");
    };
    let mut seat = None;
    // A held request is admitted, routed and fenced when it is released, like one that has just come.
    let (decision, response) = loop {
        match admission.admit(&classified, caller, request.method(), request.headers()).await {
            Outcome::Answer(decision, response) => break (decision, response),
            Outcome::Pass(mut pass) => {
                if seat.take().is_some() {
                    pass.decision = Decision::Held;
                }
                return forward(request, inner, pass).await;
            }
            Outcome::Hold { ticket, limit } => {
                let setup = admission.coordinator.snapshot().setup.clone();
                seat = seat.or_else(|| admission.lobby.enter(setup.settings.max_held, limit));
                let Some(seat) = &mut seat else {
                    break Verdict::Refuse.respond(request.headers(), &setup.settings);
                };
                if !Box::pin(seat.wait(ticket, &mut request)).await {
                    break Verdict::Refuse.respond(request.headers(), &setup.settings);
                }
            }
        }
    };
    answer(request, decision, response)
}

async fn forward(mut request: Request, mut inner: impl Handler, pass: Box<Pass>) -> Response {
    let Pass { mut route, write, stream, mut ledger, decision } = *pass;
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
    let sent = inner.call(request);
    let answered = async move {
        let Ok(response) = sent.await;
        match ledger {
            Some(ledger) => ledger.read(response),
            None => response,
        }
    };
    let answered = match write {
        Some(write) => Either::Left(drain::see_through(answered, write)),
        None => Either::Right(answered),
    };
    let response = match stream {
        Some(ticket) => open_stream(answered, ticket, watch_encoding).await,
        None => answered.await,
    };
    let is_marked = decision == Decision::Forwarded || response.extensions().get::<Decision>().is_some();
    if is_marked { response } else { decision.mark(response) }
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
