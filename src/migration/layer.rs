//! The layer that admits a request to its cluster's shard, or answers for a closed cluster.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use http::StatusCode;

use super::{
    Bypass, Coordinator, Settings,
    gate::{self, Verdict},
    stream,
};
use crate::{
    api::{Scope, Status, Verb, headers, watch::Encoding},
    classify::Classified,
    identity::Caller,
    message::{Answer, Decision, Handler, Request, Response, answer, handler, reject, status_response},
    traffic::{Ending, Kind, Ticket},
    upstream::Route,
};

/// What the layer consults.
pub(crate) struct Admission {
    pub(crate) coordinator: Arc<Coordinator>,
    pub(crate) bypass: Bypass,
    pub(crate) settings: Settings,
}

#[derive(Clone)]
pub(crate) struct MigrationGate<S> {
    pub(crate) inner: S,
    pub(crate) admission: Arc<Admission>,
}

handler! {
    MigrationGate<S>, BoxFuture<'static, Answer>,

    fn call(&mut self, request: Request) -> Self::Future {
        let Self { inner, admission } = self.clone();
        Box::pin(async move { Ok(admission.handle(request, inner).await) })
    }
}

/// Leave to go to a shard.
struct Pass {
    route: Route,
    ticket: Option<Arc<Ticket>>,
    is_bypass: bool,
}

impl Admission {
    async fn handle(&self, mut request: Request, mut inner: impl Handler) -> Response {
        let extensions = request.extensions();
        let (Some(classified), Some(&caller)) =
            (extensions.get::<Arc<Classified>>().cloned(), extensions.get())
        else {
            return reject(
                request,
                StatusCode::INTERNAL_SERVER_ERROR,
                "the request skipped a layer of the gate",
            );
        };
        let pass = match self.admit(&classified, caller, request.headers()).await {
            Ok(pass) => pass,
            Err((decision, response)) => return answer(request, decision, response),
        };
        request.extensions_mut().insert(pass.route);
        let response = match pass.ticket {
            Some(ticket) => self.forward_stream(request, inner, ticket).await,
            None => inner.call(request).await.unwrap_or_else(|never| match never {}),
        };
        let is_from_shard = response.extensions().get::<Decision>().is_none();
        if pass.is_bypass && is_from_shard { Decision::Bypassed.mark(response) } else { response }
    }

    async fn admit(
        &self,
        Classified { address, info }: &Classified,
        caller: Caller,
        request: &http::HeaderMap,
    ) -> Result<Pass, (Decision, Response)> {
        let is_upgrade = headers::is_upgrade(request);
        let kind = match info.verb {
            Verb::Watch => Some(Kind::Watch),
            _ => (is_upgrade || info.is_long_running()).then_some(Kind::Stream),
        };
        loop {
            let snapshot = self.coordinator.snapshot();
            let location = snapshot.locate(&address.scope).map_err(|error| {
                (Decision::Rejected, status_response(&Status::new(StatusCode::NOT_FOUND, error)))
            })?;
            if let (Scope::Cluster(path), None) = (&address.scope, &location.cluster) {
                self.coordinator.note_unknown_path(path);
            }
            let is_bypass = location.is_closed();
            if is_bypass && !self.bypass.allows(caller, request, location.shard).await {
                return Err(gate::decide(info, request, self.settings.watch_expiry).respond(&self.settings));
            }
            let revision = snapshot.state.revision;
            let traffic = &self.coordinator.traffic;
            let ticket = kind.map(|kind| Arc::new(traffic.register(address.scope.clone(), kind, revision)));
            // A change publishes its snapshot and then looks for tickets; a request takes its ticket and then
            // looks at the snapshot. One of the two always sees the other.
            if self.coordinator.revision() == revision {
                let implied_cluster = location.cluster.filter(|_| address.scope == Scope::Unnamed);
                let route = Route {
                    shard: location.shard,
                    implied_cluster,
                    ticket: ticket.clone().filter(|_| is_upgrade),
                };
                return Ok(Pass { route, ticket, is_bypass });
            }
        }
    }

    /// A stream can be ended while it still waits for the shard's headers.
    async fn forward_stream(
        &self,
        request: Request,
        mut inner: impl Handler,
        ticket: Arc<Ticket>,
    ) -> Response {
        let is_plain_watch = ticket.entry.kind == Kind::Watch && !headers::is_upgrade(request.headers());
        let encoding = is_plain_watch.then(|| Encoding::accepted(request.headers()));
        let ending = tokio::select! {
            biased;
            // First, so that nothing here takes the ticket's waker from a tunnel that has just started.
            Ok(response) = inner.call(request) => return stream::track(response, ticket),
            ending = ticket.ending() => ending,
        };
        let message = match (ending, encoding) {
            (Ending::Expired, Some(encoding)) => {
                let (decision, response) = Verdict::ExpireInStream(encoding).respond(&self.settings);
                return decision.mark(response);
            }
            (Ending::Expired, None) => {
                "the logical cluster is being migrated, so the gate gave up the request"
            }
            (Ending::Shutdown, _) => "the gate is shutting down, so it gave up the request",
        };
        // No `Retry-After`: the shard may have acted on it.
        Decision::Refused.mark(status_response(&Status::new(StatusCode::SERVICE_UNAVAILABLE, message)))
    }
}
