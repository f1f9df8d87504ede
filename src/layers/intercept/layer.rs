//! Keeps the history, acts at the breakpoint, and answers lists from an old state.

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::{FutureExt, future::BoxFuture};
use http::StatusCode;
use tower::{Layer, Service, ServiceExt};

use super::{Action, Change, Interceptor, dry_run::would_change};
use crate::{
    http::{
        Answer, Body, BodyObserver, Decision, Handler, MAX_BODY_BYTES, NoResponse, Request, Response, answer,
        in_stream_response, observe_body, read_body, reject_skipped_layer, take_ready,
    },
    kubernetes::{
        Classified, FaultName, Status, Verb,
        event::ObjectMeta,
        headers, is_events, lock,
        scan::{Scanner, Shape},
        splitter::{Splitter, Wire},
        watch::Encoding,
    },
    layers::{
        fault::{InjectionListener, LostResponse, PastLister, substitute, without_version},
        forward::Filters,
        record::{Exchange, Log, Target, printable},
    },
};

/// It must be beneath the record layer, whose description of each request it reads.
#[derive(Clone)]
pub(crate) struct InterceptLayer {
    pub(crate) interceptor: Arc<Interceptor>,
    /// For its clock.
    pub(crate) log: Arc<Log>,
}

impl<S> Layer<S> for InterceptLayer {
    type Service = Intercept<S>;

    fn layer(&self, inner: S) -> Intercept<S> {
        Intercept { inner, layer: self.clone() }
    }
}

/// The service of [`InterceptLayer`].
#[derive(Clone)]
pub(crate) struct Intercept<S> {
    inner: S,
    layer: InterceptLayer,
}

impl<S: Handler<Body = Body>> Service<Request> for Intercept<S> {
    type Response = Response;
    type Error = Infallible;
    type Future = BoxFuture<'static, Answer>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        Box::pin(take_ready(self).handle(request).map(Ok))
    }
}

impl<S: Handler<Body = Body>> Intercept<S> {
    async fn handle(self, mut request: Request) -> Response {
        let known = request.extensions();
        let (Some(exchange), Some(classified)) =
            (known.get::<Arc<Exchange>>().cloned(), known.get::<Arc<Classified>>().cloned())
        else {
            return reject_skipped_layer(request);
        };
        let object = Target { selectors: "".into(), user_agent: "".into(), ..exchange.target.clone() };
        headers::ask_for_readable(request.headers_mut());
        match exchange.verb {
            _ if exchange.is_work() => self.write(request, &exchange, &classified, object).await,
            Verb::Watch | Verb::List if self.layer.is_expired(&exchange, &classified) => {
                mark(request.extensions().get(), "respond");
                let gone = in_stream_response(
                    request.headers(),
                    &Status::too_old(classified.info.resource_version.as_ref()),
                );
                answer(request, Decision::Injected, gone)
            }
            Verb::Watch => self.watch(request, object).await,
            Verb::List => self.list(request, &classified, &object).await,
            verb => {
                if exchange.is_lock && verb.has_object() {
                    self.layer
                        .interceptor
                        .state()
                        .history
                        .note_lock(Target { subresource: "".into(), ..object });
                }
                self.forward(request).await
            }
        }
    }

    /// Gives up what `poll_ready` reserved, which a call through a clone might wait for.
    fn release(&mut self) {
        self.inner = self.inner.clone();
    }

    async fn forward(self, request: Request) -> Response {
        let Ok(response) = self.inner.oneshot(request).await;
        response
    }

    async fn write(
        mut self,
        mut request: Request,
        exchange: &Exchange,
        classified: &Classified,
        mut object: Target,
    ) -> Response {
        let (layer, verb) = (self.layer.clone(), exchange.verb);
        let (interceptor, listener) = (&layer.interceptor, request.extensions().get().cloned());
        let own_answer = {
            let headers = request.headers().clone();
            move |code| substitute(code, &classified.info, &headers)
        };
        let seen = interceptor.state().history.version;
        let mut action = None;
        if interceptor.state().is_due(verb, &object, false) {
            let (parts, body) = request.into_parts();
            let Ok(body) = read_body(body, MAX_BODY_BYTES).await else {
                return NoResponse(None).into_response();
            };
            self.release();
            if would_change(&self.inner, verb, &parts, &body).await {
                action = layer.reach(verb, &object, false, listener.as_ref());
            }
            request = Request::from_parts(parts, body.into());
        }
        match action {
            Some(Action::Refuse(code)) => {
                layer.push(object, Change::Refused { verb, code: code.as_u16() }, None);
                return answer(request, Decision::Injected, own_answer(code));
            }
            Some(_) => interceptor.resumed.cancelled().await,
            None => {}
        }
        let (parts, body) = self.forward(request).await.into_parts();
        let Ok(body) = read_body(body, MAX_BODY_BYTES).await else { return NoResponse(None).into_response() };
        let written =
            Encoding::of_response(&parts.headers).and_then(|encoding| ObjectMeta::read(encoding, &body));
        let (code, response) = (parts.status, Response::from_parts(parts, body.into()));
        if !code.is_success() {
            layer.push(object, Change::Refused { verb, code: code.as_u16() }, None);
            return response;
        }
        let written = written.unwrap_or_default();
        let version = written.version().and_then(|version| version.number());
        // A write that changes nothing returns the version that the object had. Some deletions do that too.
        if !verb.is_deletion() && version.is_some_and(|version| version <= seen) {
            return response;
        }
        if object.name.is_empty() {
            object.name = printable(&written.name);
        }
        let has_precondition =
            exchange.write.as_ref().is_some_and(|write| write.has_precondition == Some(true));
        layer.push(object.clone(), Change::Write { verb, has_precondition, seen }, version);
        let mut replacement = match layer.reach(verb, &object, true, listener.as_ref()) {
            None => return response,
            Some(Action::LoseAnswer) => own_answer(StatusCode::GATEWAY_TIMEOUT),
            Some(_) => NoResponse(Some(interceptor.resumed.clone())).into_response(),
        };
        replacement.extensions_mut().insert(LostResponse(code));
        Decision::Injected.mark(replacement)
    }

    async fn list(mut self, request: Request, classified: &Classified, object: &Target) -> Response {
        let (interceptor, (parts, body)) = (self.layer.interceptor.clone(), request.into_parts());
        if classified.info.accepts_any_version && !classified.info.resumes() {
            interceptor.state().history.note_list_at_any_version(&object.resource);
            let old = interceptor.state().old_state.clone();
            if let Some(old) =
                old.filter(|old| old.resource.as_ref().is_none_or(|only| object.resource == only))
            {
                self.release();
                let rest = without_version(&parts);
                // Before 1.19 there is no `resourceVersionMatch`, and it is a limit that makes a version exact.
                let rest = format!("limit={}&{rest}", i32::MAX);
                let listed = PastLister::new(self.inner.clone(), &parts).list(old.version, &rest).await;
                *interceptor.state().has_served_old_state.get_or_insert(true) &= listed.is_some();
                if let Some(response) = listed {
                    mark(parts.extensions.get(), "staleList");
                    return response;
                }
            }
        }
        let response = self.forward(Request::from_parts(parts, body)).await;
        let Some(encoding) = Encoding::of_response(response.headers()) else { return response };
        let scanner = Scanner::new(encoding, Shape::List);
        response.map(|body| observe_body(body, ListReader { interceptor, scanner }))
    }

    async fn watch(self, mut request: Request, collection: Target) -> Response {
        let resource = collection.resource.as_str();
        if is_events(resource) || lock::is_lock_resource(resource) {
            return self.forward(request).await;
        }
        let layer = self.layer.clone();
        let read = |wire, body| {
            observe_body(body, EventReader { layer, collection, events: Some(Splitter::new(wire)) })
        };
        if headers::is_websocket(request.headers()) {
            let wire = Wire::WebSocket(Encoding::accepted(request.headers()));
            Filters::add(&mut request, move |messages| read(wire, messages));
            return self.forward(request).await;
        }
        let response = self.forward(request).await;
        match Encoding::of_response(response.headers()).filter(|_| response.status() == StatusCode::OK) {
            Some(encoding) => response.map(|body| read(Wire::Http(encoding), body)),
            None => response,
        }
    }
}

impl InterceptLayer {
    fn push(&self, object: Target, change: Change, version: Option<u64>) {
        let mut state = self.interceptor.state();
        state.history.push(self.log.now(), object, change, version);
    }

    /// Whether a watch resumes from a version that has expired. A list, streamed or not, gives its informer a new version.
    fn is_expired(
        &self,
        Exchange { verb, target, .. }: &Exchange,
        Classified { info, .. }: &Classified,
    ) -> bool {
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

    /// Takes the breakpoint if it is due.
    fn reach(
        &self,
        verb: Verb,
        object: &Target,
        has_committed: bool,
        listener: Option<&InjectionListener>,
    ) -> Option<Action> {
        let state = &mut *self.interceptor.state();
        let is_due = state.is_due(verb, object, has_committed);
        let point = state.breakpoint.take_if(|_| is_due)?;
        match point.action {
            Action::Refuse(_) => mark(listener, "respond"),
            Action::LoseAnswer | Action::Withhold => mark(listener, "loseResponse"),
            Action::Pause => {}
        }
        self.interceptor.reached.cancel();
        Some(point.action)
    }
}

/// Tells the recording that the plan has acted on a request, as the fault with this action would have.
fn mark(listener: Option<&InjectionListener>, action: &'static str) {
    if let (Some(listener), Ok(name)) = (listener, "plan".parse::<FaultName>()) {
        listener.0(&name, action);
    }
}

/// Notes the version of a list.
struct ListReader {
    interceptor: Arc<Interceptor>,
    scanner: Scanner,
}

impl BodyObserver for ListReader {
    fn on_data(&mut self, chunk: &[u8]) {
        self.scanner.feed(chunk);
        let version = self.scanner.found.version.take();
        self.interceptor.state().history.note_version(version.and_then(|version| version.number()));
    }

    fn on_end(&mut self, _is_complete: bool) {}
}

/// Notes the events of a watch as the client receives them.
struct EventReader {
    layer: InterceptLayer,
    collection: Target,
    /// `None` once the stream has turned out to be unreadable.
    events: Option<Splitter>,
}

impl BodyObserver for EventReader {
    fn on_data(&mut self, chunk: &[u8]) {
        let Some(splitter) = &mut self.events else { return };
        splitter.push(chunk);
        loop {
            let event = match splitter.next() {
                Ok(Some(piece)) => piece.event,
                Ok(None) => return,
                Err(_) => return self.events = None,
            };
            let Some(event) = event else { continue };
            let version = event.object.version().and_then(|version| version.number());
            if event.kind.is_change() {
                let (namespace, name) = (printable(&event.object.namespace), printable(&event.object.name));
                self.layer.push(
                    Target { namespace, name, ..self.collection.clone() },
                    Change::Event(event.kind),
                    version,
                );
            } else {
                self.layer.interceptor.state().history.note_version(version);
            }
        }
    }

    fn on_end(&mut self, _is_complete: bool) {}
}
