//! Writes the transcript, acts at the breakpoint, answers lists from an old state, and expires watches.

use std::sync::Arc;

use gate::{
    layers::{
        extra::Next,
        fault::{
            Subject,
            action::{Format, Respond},
            lose_response, respond, stale_list, substitute,
        },
        forward::Filters,
    },
    respond::{NoResponse, reject_skipped_layer},
};
use http::StatusCode;
use transport::http::{BodyObserver, MAX_BODY_BYTES, Request, Response, observe_body, read_body};
use wire::{
    Classified, RequestInfo, Verb,
    event::ObjectMeta,
    headers, is_events, lock, query,
    scan::{Scanner, Shape},
    splitter::{Splitter, Wire},
    watch::Encoding,
};

use super::{BreakAction, Change, Interceptor, dry_run::would_change};
use crate::layers::record::{Exchange, Log, Target, clipped};

/// Must be beneath `RecordLayer`, because it reads the `Exchange` that that layer puts in the request's extensions.
pub(crate) struct InterceptLayer {
    pub(crate) interceptor: Arc<Interceptor>,
    /// Used only as the clock, so that the transcript's times match the recording's.
    pub(crate) log: Arc<Log>,
}

impl InterceptLayer {
    pub(crate) async fn handle(self: Arc<Self>, request: Request, next: Next) -> Response {
        let (parts, body) = request.into_parts();
        let (Some(exchange), Some(classified)) =
            (parts.extensions.get::<Arc<Exchange>>().cloned(), parts.extensions.get::<Arc<Classified>>())
        else {
            return reject_skipped_layer(Request::from_parts(parts, body));
        };
        let subject = Subject::new(&parts, classified, None);
        let mut request = Request::from_parts(parts, body);
        let object = Target { selectors: "".into(), user_agent: "".into(), ..exchange.target.clone() };
        headers::ask_for_readable(request.headers_mut());
        match exchange.verb {
            _ if exchange.is_work() => self.write(request, next, &exchange, &subject, object).await,
            Verb::Watch | Verb::List if self.is_expired(&exchange, &subject.info) => {
                mark(&subject, "respond");
                respond(request, &Respond::plain(StatusCode::GONE, Format::Event), &subject)
            }
            Verb::Watch if self.refuses_streaming_list(&request, &object) => {
                mark(&subject, "respond");
                respond(request, &Respond::plain(StatusCode::UNPROCESSABLE_ENTITY, Format::Status), &subject)
            }
            Verb::Watch => self.watch(request, next, object).await,
            Verb::List => self.list(request, next, &subject, &object).await,
            verb => {
                if exchange.is_lock && verb.has_object() {
                    self.interceptor
                        .state()
                        .transcript
                        .note_lock(Target { subresource: "".into(), ..object });
                }
                next.run(request).await
            }
        }
    }

    async fn write(
        &self,
        mut request: Request,
        next: Next,
        exchange: &Exchange,
        subject: &Subject,
        mut object: Target,
    ) -> Response {
        let interceptor = &self.interceptor;
        let verb = exchange.verb;
        let seen = interceptor.state().transcript.version;
        let mut action = None;
        if interceptor.state().is_due(verb, &object, false) {
            let (parts, body) = request.into_parts();
            let Ok(body) = read_body(body, MAX_BODY_BYTES).await else {
                return NoResponse(None).into_response();
            };
            if would_change(&next, verb, &parts, &body).await {
                action = self.reach(verb, &object, false, subject);
            }
            request = Request::from_parts(parts, body.into());
        }
        match action {
            Some(BreakAction::Refuse(code)) => {
                self.push(object, Change::Refused { verb, code: code.as_u16() }, None);
                return respond(request, &Respond::plain(code, Format::Status), subject);
            }
            Some(_) => interceptor.resumed.cancelled().await,
            None => {}
        }
        let timeout = substitute(StatusCode::GATEWAY_TIMEOUT, &subject.info, request.headers());
        let (parts, body) = next.run(request).await.into_parts();
        let Ok(body) = read_body(body, MAX_BODY_BYTES).await else { return NoResponse(None).into_response() };
        let written =
            Encoding::of_response(&parts.headers).and_then(|encoding| ObjectMeta::read(encoding, &body));
        let code = parts.status;
        let response = Response::from_parts(parts, body.into());
        if !code.is_success() {
            self.push(object, Change::Refused { verb, code: code.as_u16() }, None);
            return response;
        }
        let written = written.unwrap_or_default();
        let version = written.version().and_then(|version| version.number());
        // A no-op write returns the object's old resourceVersion. So do some deletions, which are not no-ops.
        if !verb.is_deletion() && version.is_some_and(|version| version <= seen) {
            return response;
        }
        if object.name.is_empty() {
            object.name = clipped(&written.name);
        }
        let has_precondition =
            exchange.write.as_ref().is_some_and(|write| write.has_precondition == Some(true));
        self.push(object.clone(), Change::Write { verb, has_precondition, seen }, version);
        match self.reach(verb, &object, true, subject) {
            None => response,
            Some(BreakAction::LoseAnswer) => lose_response(code, timeout),
            Some(_) => lose_response(code, NoResponse(Some(interceptor.resumed.clone())).into_response()),
        }
    }

    async fn list(&self, request: Request, next: Next, subject: &Subject, object: &Target) -> Response {
        let interceptor = self.interceptor.clone();
        let (parts, body) = request.into_parts();
        if subject.info.accepts_any_version && !subject.info.resumes() {
            interceptor.state().transcript.note_list_at_any_version(&object.resource);
            let old = interceptor.state().old_state.clone();
            if let Some(old) = old.filter(|old| old.is_for(&object.resource)) {
                let listed = stale_list(next.0.clone(), &parts, old.version).await;
                *interceptor.state().has_served_old_state.get_or_insert(true) &= listed.is_some();
                if let Some(response) = listed {
                    mark(subject, "staleList");
                    return response;
                }
            }
        }
        let response = next.run(Request::from_parts(parts, body)).await;
        let Some(encoding) = Encoding::of_response(response.headers()) else { return response };
        let scanner = Scanner::new(encoding, Shape::List);
        response.map(|body| observe_body(body, ListReader { interceptor, scanner }))
    }

    async fn watch(self: Arc<Self>, mut request: Request, next: Next, collection: Target) -> Response {
        let resource = collection.resource.as_str();
        if is_events(resource) || lock::is_lock_resource(resource) {
            return next.run(request).await;
        }
        self.interceptor.state().transcript.note_watch(resource);
        let read = |wire, body| {
            observe_body(body, EventReader { layer: self, collection, events: Some(Splitter::new(wire)) })
        };
        if headers::is_websocket(request.headers()) {
            let wire = Wire::WebSocket(Encoding::accepted(request.headers()));
            Filters::add(&mut request, move |messages| read(wire, messages));
            return next.run(request).await;
        }
        let response = next.run(request).await;
        match Encoding::of_response(response.headers()).filter(|_| response.status() == StatusCode::OK) {
            Some(encoding) => response.map(|body| read(Wire::Http(encoding), body)),
            None => response,
        }
    }

    /// A streaming list is always consistent. So while a resource is to be stale, it is refused as by a server that has
    /// none, and client-go then lists at resourceVersion 0.
    fn refuses_streaming_list(&self, request: &Request, collection: &Target) -> bool {
        if query::value(request.uri().query().unwrap_or_default(), "sendInitialEvents")
            .is_none_or(|value| value != "true")
        {
            return false;
        }
        let state = &mut *self.interceptor.state();
        state.transcript.note_list_at_any_version(&collection.resource);
        let is_refused = state.old_state.as_ref().is_some_and(|old| old.is_for(&collection.resource));
        state.transcript.has_refused_streaming_list |= is_refused;
        is_refused
    }

    fn push(&self, object: Target, change: Change, version: Option<u64>) {
        let mut state = self.interceptor.state();
        state.transcript.push(self.log.now(), object, change, version);
    }

    /// Whether a watch resumes from an expired resourceVersion. A list, streamed or not, ends the expiry.
    fn is_expired(&self, Exchange { verb, target, .. }: &Exchange, info: &RequestInfo) -> bool {
        let (informers, newest) = &mut self.interceptor.state().expired;
        if *verb == Verb::List || info.begins_with_state {
            let is_listed = |known: &Target| {
                known.resource == target.resource
                    && [&known.selectors, &"".into()].contains(&&target.selectors)
            };
            informers.retain(|known| !is_listed(known));
            return false;
        }
        let version = info.resource_version.as_ref().and_then(|version| version.number());
        informers.contains(target) && version.is_some_and(|version| version <= *newest)
    }

    /// If the breakpoint is due at this write, removes it, signals `reached`, and returns its action.
    fn reach(
        &self,
        verb: Verb,
        object: &Target,
        has_committed: bool,
        subject: &Subject,
    ) -> Option<BreakAction> {
        let state = &mut *self.interceptor.state();
        let is_due = state.is_due(verb, object, has_committed);
        let point = state.breakpoint.take_if(|_| is_due)?;
        match point.action {
            BreakAction::Refuse(_) => mark(subject, "respond"),
            BreakAction::LoseAnswer | BreakAction::Withhold => mark(subject, "loseResponse"),
            BreakAction::Pause => {}
        }
        self.interceptor.reached.cancel();
        Some(point.action)
    }
}

/// Marks the request in the recording as disturbed by a fault named `plan`, with this action.
fn mark(subject: &Subject, action: &'static str) {
    subject.note_injection(&"plan".parse().expect("it is a valid name"), action);
}

/// Notes a list's resourceVersion in the transcript.
struct ListReader {
    interceptor: Arc<Interceptor>,
    scanner: Scanner,
}

impl BodyObserver for ListReader {
    fn on_data(&mut self, chunk: &[u8]) {
        self.scanner.feed(chunk);
        let version = self.scanner.found.version.take();
        self.interceptor.state().transcript.note_version(version.and_then(|version| version.number()));
    }

    fn on_end(&mut self, _is_complete: bool) {}
}

/// Adds a watch's events to the transcript as the client receives them.
struct EventReader {
    layer: Arc<InterceptLayer>,
    collection: Target,
    /// `None` once the stream has turned out to be unreadable.
    events: Option<Splitter>,
}

impl BodyObserver for EventReader {
    fn on_data(&mut self, chunk: &[u8]) {
        let Some(splitter) = &mut self.events else { return };
        splitter.push(chunk);
        loop {
            let event = match splitter.next_piece() {
                Ok(Some(piece)) => piece.event,
                Ok(None) => return,
                Err(_) => return self.events = None,
            };
            let Some(event) = event else { continue };
            let version = event.object.version().and_then(|version| version.number());
            if event.kind.is_change() {
                let namespace = clipped(&event.object.namespace);
                let name = clipped(&event.object.name);
                self.layer.push(
                    Target { namespace, name, ..self.collection.clone() },
                    Change::Event(event.kind),
                    version,
                );
            } else {
                self.layer.interceptor.state().transcript.note_version(version);
            }
        }
    }

    fn on_end(&mut self, _is_complete: bool) {}
}
