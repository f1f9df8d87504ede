//! The layer that picks a request's fault, and carries out the actions on requests.

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
};

use config::ShardId;
use futures_util::{FutureExt, future::BoxFuture};
use http::{
    HeaderName, HeaderValue, StatusCode,
    header::{CONTENT_LENGTH, EXPECT},
};
use http_body::Body as _;
use tokio::time::{Instant, sleep_until};
use tower::{Layer, Service, ServiceExt};
use transport::http::{Body, Request, Response};
use wire::{Classified, Verb, headers, lock, query, splitter::Wire, watch::Encoding};

use super::{
    Fault, FaultState, Faults, Subject,
    action::{Delay, FaultAction, GoAway, LoseResponse, RequestAction, StaleList},
    generations::Generations,
    history::VersionHistory,
    past_lister::{PastLister, stale_list},
    registry::BudgetClaim,
    respond, shape,
    watch::WatchContext,
};
use crate::{
    layers::{buffered::buffer_object, forward::Filters, migration::Postponement},
    migration::Route,
    respond::{Answer, Decision, Handler, NoResponse, answer, reject_skipped_layer, take_ready},
    server::ClientConnection,
};

const FAULT_HEADER: HeaderName = HeaderName::from_static("shardgate-fault");

/// Marks a response whose fault could not act after all, so that the response gets no `shardgate-fault` header.
#[derive(Clone)]
struct Untouched;

#[derive(Clone)]
pub(crate) struct InjectLayer {
    pub(crate) faults: Arc<Faults>,
}

impl<S> Layer<S> for InjectLayer {
    type Service = Inject<S>;

    fn layer(&self, inner: S) -> Inject<S> {
        Inject { inner, faults: self.faults.clone(), history: Arc::default() }
    }
}

#[derive(Clone)]
pub(crate) struct Inject<S> {
    inner: S,
    faults: Arc<Faults>,
    history: Arc<VersionHistory>,
}

impl<S: Handler<Body = Body>> Service<Request> for Inject<S> {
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

struct FaultContext {
    subject: Subject,
    shard: ShardId,
    /// The serial number of the newest fault that the request was matched against.
    last_matched_serial: u64,
}

impl<S: Handler<Body = Body>> Inject<S> {
    async fn handle(self, request: Request) -> Response {
        let (mut parts, mut body) = request.into_parts();
        let (Some(classified), Some(route)) =
            (parts.extensions.get::<Arc<Classified>>(), parts.extensions.get::<Route>())
        else {
            return reject_skipped_layer(Request::from_parts(parts, body));
        };
        let mut subject = Subject::new(&parts, classified, route.cluster.clone());
        let shard = route.shard;
        let faults = self.faults.all();
        if matches!(subject.info.verb, Verb::List | Verb::Watch) {
            headers::ask_for_readable(&mut parts.headers);
        }
        if subject.info.verb.has_object() && faults.iter().any(|fault| needs_body(fault, &subject)) {
            match buffer_object(&parts, body).await {
                Ok(object) => {
                    subject.read_body(&object);
                    body = object.bytes.into();
                }
                Err(refusal) => return *refusal,
            }
        }
        let claim = faults
            .iter()
            .filter(|fault| is_for(fault, &subject))
            .find_map(|fault| fault.try_claim_for(&subject));
        let context = FaultContext {
            subject,
            shard,
            last_matched_serial: faults.last().map_or(0, |fault| fault.serial),
        };
        let request = Request::from_parts(parts, body);
        let Some(claim) = claim else { return self.forward(request, &context, None).await };
        let fault = claim.fault.clone();
        let mut response = match &fault.action {
            FaultAction::Request(action) => self.act(action, claim, request, &context).await,
            _ => self.forward(request, &context, Some(claim)).await,
        };
        let is_untouched = response.extensions_mut().remove::<Untouched>().is_some();
        if let (false, Ok(name)) = (is_untouched, HeaderValue::from_str(fault.name.as_str())) {
            response.headers_mut().insert(FAULT_HEADER, name);
        }
        response
    }

    async fn act(
        self,
        action: &RequestAction,
        claim: BudgetClaim,
        mut request: Request,
        context: &FaultContext,
    ) -> Response {
        let subject = &context.subject;
        let client = request.extensions().get::<Arc<ClientConnection>>().cloned();
        let own_answer = match action {
            RequestAction::Respond(action) => {
                claim.fire(subject);
                return respond::respond(request, action, subject);
            }
            RequestAction::Hang => {
                // `answer` drains the body only without `Expect`, and until then a client's close goes unnoticed.
                request.headers_mut().remove(EXPECT);
                NoResponse(Some(claim.fire(subject).ended.clone())).into_response()
            }
            RequestAction::Reset => {
                claim.fire(subject);
                NoResponse(None).into_response()
            }
            RequestAction::GoAway(GoAway { graceful: false }) => {
                client.iter().for_each(|client| client.cut());
                NoResponse(Some(claim.fire(subject).ended.clone())).into_response()
            }
            RequestAction::GoAway(_) => {
                claim.fire(subject);
                client.iter().for_each(|client| client.go_away());
                return self.forward(request, context, None).await;
            }
            RequestAction::Delay(action) => return self.delay(action, claim, request, context).await,
            RequestAction::Throttle(action) => {
                let action = action.clone();
                let fault = claim.fire(subject);
                return self
                    .shaped(request, context, move |body| shape::throttle(body, &action, fault))
                    .await;
            }
            RequestAction::Truncate(action) => {
                let action = action.clone();
                let subject = subject.clone();
                return self
                    .shaped(request, context, move |body| shape::truncate(body, &action, claim, subject))
                    .await;
            }
            RequestAction::LoseResponse(action) => return self.lose(action, claim, request, context).await,
            RequestAction::StaleList(action) => {
                return self.stale_list(action, claim, request, context).await;
            }
        };
        answer(request, Decision::Injected, own_answer)
    }

    async fn delay(
        self,
        action: &Delay,
        claim: BudgetClaim,
        request: Request,
        context: &FaultContext,
    ) -> Response {
        let (parts, mut body) = request.into_parts();
        let postponed = parts.extensions.get().and_then(Postponement::begin);
        let due = Instant::now() + action.duration + action.jitter.unwrap_or_default().mul_f64(claim.share);
        let fault = claim.fire(&context.subject);
        // Read the body first, so that the write is complete even if its client leaves or its cluster closes.
        if !body.is_end_stream() && !context.subject.info.is_long_running() {
            match buffer_object(&parts, body).await {
                Ok(object) => body = object.bytes.into(),
                Err(refusal) => return *refusal,
            }
        }
        fault.ended.run_until_cancelled(sleep_until(due)).await;
        drop(postponed);
        self.forward(Request::from_parts(parts, body), context, None).await
    }

    /// Applies `shape` to the tunnel if the request asks for one, and else to the response's body.
    async fn shaped(
        self,
        mut request: Request,
        context: &FaultContext,
        shape: impl FnOnce(Body) -> Body + Send + 'static,
    ) -> Response {
        if !headers::is_upgrade(request.headers()) {
            return self.forward(request, context, None).await.map(shape);
        }
        Filters::add(&mut request, shape);
        self.forward(request, context, None).await
    }

    async fn lose(
        self,
        action: &LoseResponse,
        claim: BudgetClaim,
        request: Request,
        context: &FaultContext,
    ) -> Response {
        let substitute = match action.code {
            Some(code) => respond::substitute(code.0, &context.subject.info, request.headers()),
            None => NoResponse(None).into_response(),
        };
        let lost = self.forward(request, context, None).await;
        claim.fire(&context.subject);
        respond::lose_response(lost.status(), substitute)
    }

    async fn stale_list(
        mut self,
        action: &StaleList,
        claim: BudgetClaim,
        request: Request,
        context: &FaultContext,
    ) -> Response {
        let (parts, body) = request.into_parts();
        // A new clone releases what `poll_ready` reserved, or the call below might wait for this request's own permit.
        self.inner = self.inner.clone();
        if let Some(version) = self.history.of(context.shard, &context.subject.info).version(action.age)
            && let Some(response) = stale_list(self.inner.clone(), &parts, version).await
        {
            claim.fire(&context.subject);
            return response;
        }
        let mut response = self.forward(Request::from_parts(parts, body), context, None).await;
        response.extensions_mut().insert(Untouched);
        response
    }

    /// Calls the inner service, and passes a watch's events through the watch and event actions. `claim` is set if a
    /// watch action matched the request.
    async fn forward(self, request: Request, context: &FaultContext, claim: Option<BudgetClaim>) -> Response {
        let info = &context.subject.info;
        if info.verb != Verb::Watch {
            // A dry run echoes whatever version it was sent, so its response stays out of the history.
            let is_dry_run = request.uri().query().is_some_and(|raw| query::value(raw, "dryRun").is_some());
            let Ok(response) = self.inner.oneshot(request).await;
            return if is_dry_run { response } else { self.history.read(context.shard, info, response) };
        }
        let (parts, body) = request.into_parts();
        let opening = WatchContext {
            subject: context.subject.clone(),
            faults: self.faults.list.subscribe(),
            last_matched_serial: context.last_matched_serial,
            claim,
            generations: Generations::new(PastLister::new(self.inner.clone(), &parts)),
            timeline: self.history.of(context.shard, info),
        };
        let mut request = Request::from_parts(parts, body);
        if headers::is_websocket(request.headers()) {
            let wire = Wire::WebSocket(Encoding::accepted(request.headers()));
            Filters::add(&mut request, move |messages| opening.filter(wire, messages));
            let Ok(response) = self.inner.oneshot(request).await;
            return response;
        }
        let Ok(mut response) = self.inner.oneshot(request).await;
        let encoding =
            Encoding::of_response(response.headers()).filter(|_| response.status() == StatusCode::OK);
        let Some(encoding) = encoding else { return response };
        response.headers_mut().remove(CONTENT_LENGTH);
        response.map(|body| opening.filter(Wire::Http(encoding), body))
    }
}

/// Whether the fault applies to this request. An event action never does: it applies to single events, and leaves the
/// request to newer faults.
fn is_for(fault: &Fault, subject: &Subject) -> bool {
    let info = &subject.info;
    let applies = match fault.action {
        FaultAction::Request(RequestAction::StaleList(_)) => {
            info.verb == Verb::List && info.accepts_any_version && !info.resumes()
        }
        FaultAction::Request(_) => true,
        FaultAction::Watch(_) => info.verb == Verb::Watch,
        FaultAction::Event(..) => false,
    };
    applies && fault.matcher.fits(subject)
}

/// Whether matching or answering this write needs its body: for a create's name, or to recognize a leader's lock.
fn needs_body(fault: &Fault, subject: &Subject) -> bool {
    let info = &subject.info;
    let matcher = &fault.matcher;
    let responds = matches!(fault.action, FaultAction::Request(RequestAction::Respond(_)));
    let needs_name = info.verb == Verb::Create
        && info.name.is_empty()
        && (matcher.has_names() || (responds && matcher.fits(subject)));
    fault.state() == FaultState::Active
        && (needs_name || (matcher.has_locks() && lock::may_be_lock(&info.resource)))
}
