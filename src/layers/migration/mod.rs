//! The migration layer: it answers, holds or forwards each request, as `migration::Admission` decides.
//!
//! `hold` keeps a request waiting, and `pass` forwards one, with `drain` for a write, `stream` for a watch, and
//! `turn` for a paced request. `refusal` holds a request that kcp has refused. `embed` is the public way to make and control this layer.

mod drain;
pub mod embed;
mod hold;
#[cfg(test)]
mod model;
mod pass;
mod refusal;
mod stream;
mod turn;

use std::{
    any::Any,
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
pub(crate) use drain::Postponement;
use futures_util::{TryFutureExt, future::BoxFuture};
use hold::{HoldQueue, HoldSlot};
use http::{Extensions, StatusCode, header::UPGRADE};
use http_body::{Frame, SizeHint};
use tokio::time::Instant;
use tokio_util::sync::DropGuard;
use tower::{Layer, Service, ServiceExt};

use super::classify::classify;
use crate::{
    http::{Body, BoxError, Decision, Response, answer, in_stream_response, status_response, take_ready},
    kubernetes::{Classified, Scope, Status, headers},
    migration::{
        Admission, AdmissionOutcome, Admitted, Requester, gate,
        pace::{Arrival, Turn},
        traffic::Ticket,
    },
    server::ClientConnection,
};

/// Wraps services in [`MigrationGate`]. Its clones, and all the services that they wrap, share one set of migrations.
#[derive(Clone)]
pub struct MigrationGateLayer(Arc<LayerState>);

struct LayerState {
    admission: Arc<Admission>,
    hold_queue: HoldQueue,
    /// If the layer is embedded: stops its drains when it is dropped, so that they let go of the state folder.
    _stop_drains: Option<DropGuard>,
}

impl MigrationGateLayer {
    pub(crate) fn with_admission(admission: Arc<Admission>) -> Self {
        Self(Arc::new(LayerState { admission, hold_queue: HoldQueue::default(), _stop_drains: None }))
    }
}

impl fmt::Debug for MigrationGateLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MigrationGateLayer").finish_non_exhaustive()
    }
}

impl<S> Layer<S> for MigrationGateLayer {
    type Service = MigrationGate<S>;

    fn layer(&self, inner: S) -> MigrationGate<S> {
        MigrationGate { inner, layer: self.clone() }
    }
}

/// Keeps requests from a cluster that is being migrated, and passes all others to the inner service.
///
/// It is ready when the inner service is, and its errors are the inner service's. Its own refusals are responses.
#[derive(Clone, Debug)]
pub struct MigrationGate<S> {
    inner: S,
    layer: MigrationGateLayer,
}

impl<S, B, R> Service<http::Request<B>> for MigrationGate<S>
where
    S: Service<http::Request<B>, Response = http::Response<R>, Error: Send, Future: Send>
        + Clone
        + Send
        + 'static,
    B: http_body::Body + Send + 'static,
    R: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = http::Response<ResponseBody>;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<Self::Response, S::Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: http::Request<B>) -> Self::Future {
        let Self { mut inner, layer } = take_ready(self);
        Box::pin(async move {
            // A held request gives up what `poll_ready` has reserved. Otherwise held requests could take every permit
            // of a limit beneath this layer, from other clusters and from the copy that they wait for.
            let mut has_waited = false;
            let give_up_readiness = || (inner, has_waited) = (inner.clone(), true);
            let pass = match layer.0.admit_or_hold(&mut request, &mut None, give_up_readiness).await {
                Ok(pass) => pass,
                Err(refusal) => return Ok(answer(request, refusal.0, refusal.1).map(ResponseBody)),
            };
            if has_waited {
                inner.ready().await?;
            }
            if let Some(limit) = pass.hold_if_refused {
                let forwarded = Box::pin(refusal::forward_or_hold(&layer.0, inner, request, (pass, limit)));
                return Ok(forwarded.await?.map(ResponseBody));
            }
            let call = move |request| inner.call(request).map_ok(|response| response.map(Body::new));
            Ok(pass::forward(request, *pass, call).await?.map(ResponseBody))
        })
    }
}

impl LayerState {
    /// The error is the layer's own answer to the request. `on_wait` is called before the request waits. `slot` is the
    /// request's place in the hold queue, once it has one.
    async fn admit_or_hold<'a, B: 'static>(
        &'a self,
        request: &mut http::Request<B>,
        slot: &mut Option<HoldSlot<'a>>,
        mut on_wait: impl FnMut(),
    ) -> Result<Box<Admitted>, Box<(Decision, Response)>> {
        let Self { admission, hold_queue, .. } = self;
        let classified = match request.extensions().get::<Arc<Classified>>() {
            Some(classified) => classified.clone(),
            // A program that embeds this layer has no classify layer above it. Its hop-by-hop headers stay, or a client
            // could name a header of the program's own authentication in `Connection`, and have it removed here.
            None => {
                if headers::requested_upgrade(request.headers()).is_none() {
                    request.headers_mut().remove(UPGRADE);
                }
                classify(request, admission.coordinator.routes_by_token()).map_err(|error| {
                    (Decision::Rejected, status_response(&Status::new(StatusCode::BAD_REQUEST, error)))
                })?
            }
        };
        let requester = Requester::of(request.extensions());
        let (info, mut turn, mut has_waited_for_turn) = (&classified.info, None, false);
        let refuse = |request: &http::Request<B>, scope: &Scope| {
            let settings = &admission.coordinator.snapshot().setup.settings;
            let (decision, response) =
                gate::decide(info, settings.watch_expiry).respond(request.headers(), settings);
            admission.coordinator.count(scope, decision);
            Err((decision, response).into())
        };
        // A request that has waited is admitted, routed and fenced anew, like one that has just arrived. It has no ticket
        // meanwhile, so no drain waits for it.
        loop {
            if let Some(slot) = slot {
                let arrival = Arrival { info, at: slot.entered, held_count: hold_queue.len() };
                (turn, has_waited_for_turn) = (Box::pin(self.turn(&classified, arrival)).await, true);
                if !Box::pin(slot.is_still_wanted(request)).await {
                    return refuse(request, &slot.scope);
                }
            }
            let peer = request.extensions().get::<Arc<ClientConnection>>().map(|client| &client.ip);
            let (ticket, limit) = match admission
                .admit(&classified, &requester, request.method(), request.headers(), peer)
                .await
            {
                AdmissionOutcome::Answer(decision, response) => return Err((decision, response).into()),
                AdmissionOutcome::Admitted(pass) if pass.is_paced && !has_waited_for_turn => {
                    drop(pass);
                    on_wait();
                    let arrival = Arrival { info, at: Instant::now(), held_count: 0 };
                    (turn, has_waited_for_turn) = (Box::pin(self.turn(&classified, arrival)).await, true);
                    continue;
                }
                AdmissionOutcome::Admitted(mut pass) => {
                    pass.turn = turn;
                    if slot.is_some() {
                        pass.decision = Decision::Held;
                    }
                    return Ok(pass);
                }
                AdmissionOutcome::Hold { ticket, limit } => (ticket, limit),
            };
            turn = None;
            on_wait();
            let Some(held) = self.hold(slot, &ticket.entry.scope, request.extensions(), limit) else {
                return refuse(request, &ticket.entry.scope);
            };
            if !Box::pin(held.wait(ticket, request)).await {
                return refuse(request, &held.scope);
            }
            // This is a watch that was held during a drain, and its version is the origin's.
            if info.resumes() {
                admission.coordinator.count(&held.scope, Decision::Expired);
                return Err(
                    (Decision::Expired, in_stream_response(request.headers(), &gate::expired())).into()
                );
            }
        }
    }

    /// Gives a request a place in the hold queue for at most `limit`, unless it has one. `None` if there is no room.
    fn hold<'a, 's>(
        &'a self,
        slot: &'s mut Option<HoldSlot<'a>>,
        scope: &Scope,
        request: &Extensions,
        limit: Duration,
    ) -> Option<&'s mut HoldSlot<'a>> {
        if slot.is_none() {
            let coordinator = &self.admission.coordinator;
            let capacity = coordinator.snapshot().setup.settings.max_held;
            *slot = Some(self.hold_queue.enter(scope.clone(), request, capacity, limit)?);
            coordinator.count(scope, Decision::Held);
        }
        slot.as_mut()
    }

    /// Waits for a request's turn at its shard. `None` if it goes without one.
    async fn turn(&self, classified: &Classified, arrival: Arrival<'_>) -> Option<Turn> {
        let (setup, shard) = {
            let active = self.admission.coordinator.snapshot();
            (active.setup.clone(), active.locate(&classified.address.scope).ok()?.shard)
        };
        setup.pacers.get(shard.0)?.turn(arrival).await
    }
}

/// The inner service takes the request's own type of body. So the layer can put another body in its place only if
/// that type is axum's `Body`, which can hold any other.
fn replaceable_body<B: 'static>(request: &mut http::Request<B>) -> Option<&mut Body> {
    (request.body_mut() as &mut dyn Any).downcast_mut()
}

/// In the extensions of a request that asks for an upgrade, such as an exec or a watch over WebSocket.
///
/// The bytes after a `101` do not pass through the layer, so it cannot end the tunnel. Whoever serves the tunnel takes
/// this guard from the request, and closes the tunnel when [`ended`](Self::ended) completes.
#[derive(Clone)]
pub struct TunnelGuard {
    pub(super) ticket: Arc<Ticket>,
}

impl TunnelGuard {
    /// Completes once the tunnel's cluster has closed or reopened. Await it in one task only, after the upgrade.
    pub async fn ended(self) {
        self.ticket.ending().await;
    }
}

impl fmt::Debug for TunnelGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TunnelGuard").finish_non_exhaustive()
    }
}

/// The body of a response from [`MigrationGate`].
#[derive(Debug, Default)]
pub struct ResponseBody(pub(crate) Body);

impl http_body::Body for ResponseBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        Pin::new(&mut self.0).poll_frame(cx).map_err(axum::Error::into_inner)
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}
