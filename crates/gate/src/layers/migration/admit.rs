//! Takes a request through admission, the hold and pacing, until it can be forwarded or answered.

use std::{sync::Arc, time::Duration};

use http::{Extensions, HeaderMap, HeaderValue, Method, StatusCode, Uri, header::UPGRADE};
use tokio::time::Instant;
use transport::http::Response;
use wire::{Classified, Scope, Status, headers, status_response};

use super::{LayerState, hold::HoldSlot, pass::Pass};
use crate::{
    activity::clients::ClientRequest,
    kcp::MoveSide,
    layers::classify::classify,
    migration::{
        AdmissionOutcome, AdmissionRequest, Requester, closed,
        pace::{Arrival, Turn},
    },
    respond::{Decision, in_stream_response},
    server::ClientConnection,
};

impl LayerState {
    /// The error is the layer's own answer to the request. `on_wait` is called before the request waits. `slot` is the
    /// request's place in the hold queue, once it has one.
    pub(super) async fn admit_or_hold<'a, B: 'static>(
        &'a self,
        request: &mut http::Request<B>,
        slot: &mut Option<HoldSlot<'a>>,
        mut on_wait: impl FnMut(),
    ) -> Result<Pass, Box<(Decision, Response)>> {
        let Self { admission, hold_queue, .. } = self;
        let classified = match request.extensions().get::<Arc<Classified>>() {
            Some(classified) => classified.clone(),
            // A program that embeds this layer has no `ClassifyLayer`. Keep the hop-by-hop headers, or a client could
            // use `Connection` to strip a header that the program's own authentication has set.
            None => {
                if headers::requested_upgrade(request.headers()).is_none() {
                    request.headers_mut().remove(UPGRADE);
                }
                classify(request, &admission.coordinator).map_err(|error| {
                    (Decision::Rejected, status_response(&Status::new(StatusCode::BAD_REQUEST, error)))
                })?
            }
        };
        let requester = Requester::of(request.extensions());
        let info = &classified.info;
        let mut turn = None;
        let mut has_waited_for_turn = false;
        let refuse = |request: &http::Request<B>, scope: &Scope| {
            let active = admission.coordinator.snapshot();
            let settings = &active.setup.settings;
            let record = active.locate(scope).ok().and_then(|location| location.migration);
            let expiry = record.map_or(settings.watch_expiry, |record| record.watch_expiry_under(settings));
            let (decision, response) = closed::decide(info, expiry).respond(request.headers(), settings);
            self.count(scope, decision);
            Err((decision, response).into())
        };
        // After a wait, a request is admitted, routed and fenced again, like a new one. It has no admission while it
        // waits, so no drain waits for it.
        loop {
            if let Some(slot) = slot {
                let arrival = Arrival { info, at: slot.entered, held_count: hold_queue.len() };
                turn = Box::pin(self.turn(&classified, arrival)).await;
                has_waited_for_turn = true;
                if !Box::pin(slot.is_still_wanted(request)).await {
                    return refuse(request, &slot.scope);
                }
            }
            let peer = request.extensions().get::<Arc<ClientConnection>>().map(|client| &client.ip);
            let (outcome, client_request) = self
                .admit(&classified, &requester, request.method(), (request.uri(), request.headers()), peer)
                .await;
            let (ticket, limit) = match outcome {
                AdmissionOutcome::Answer(decision, response) => return Err((decision, response).into()),
                AdmissionOutcome::Admitted(admitted) if admitted.is_paced && !has_waited_for_turn => {
                    drop((admitted, client_request));
                    on_wait();
                    let arrival = Arrival { info, at: Instant::now(), held_count: 0 };
                    turn = Box::pin(self.turn(&classified, arrival)).await;
                    has_waited_for_turn = true;
                    continue;
                }
                AdmissionOutcome::Admitted(mut admitted) => {
                    if slot.is_some() {
                        admitted.decision = Decision::Held;
                    }
                    return Ok(Pass { admitted, turn, client_request });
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
            // A held request that resumes is a watch, and its resourceVersion is the origin's. That is still valid if the
            // cluster is closed or open there with its watches kept.
            let is_valid = || {
                let active = admission.coordinator.snapshot();
                active
                    .locate(&held.scope)
                    .is_ok_and(|location| location.migration.is_some_and(|record| record.keeps_watches()))
            };
            if info.resumes() && !is_valid() {
                self.count(&held.scope, Decision::Expired);
                return Err(
                    (Decision::Expired, in_stream_response(request.headers(), &closed::expired())).into()
                );
            }
        }
    }

    /// Runs admission once. Counts an admitted request in the table of clients, and a refusal in the history of the
    /// cluster's migration. `peer` is the IP address of the request's connection.
    async fn admit(
        &self,
        Classified { address, info }: &Classified,
        requester: &Requester,
        method: &Method,
        (uri, headers): (&Uri, &HeaderMap),
        peer: Option<&HeaderValue>,
    ) -> (AdmissionOutcome, Option<ClientRequest>) {
        let mut active = self.admission.coordinator.snapshot();
        let mut looked_up = None;
        if let Scope::Cluster(path) = &address.scope
            && active.lookup_for(path).is_some()
        {
            looked_up = Box::pin(active.look_up(path, info.is_long_running())).await.map(Scope::Cluster);
            active = self.admission.coordinator.snapshot();
        }
        let scope = looked_up.as_ref().unwrap_or(&address.scope);
        if let Some(side) = MoveSide::of(info)
            && let Ok(location) = active.locate(scope)
            && let Some((decision, response)) =
                Box::pin(self.dumps.wait(side, (&active, &location), (requester, headers))).await
        {
            return (AdmissionOutcome::Answer(decision, response), None);
        }
        let request = AdmissionRequest { scope, info, requester, method, headers, active: &active };
        let outcome = self.admission.admit(&request).await;
        let mut client_request = None;
        match (&outcome, &self.activity, requester) {
            (AdmissionOutcome::Answer(decision, _), ..) => self.count(scope, *decision),
            (AdmissionOutcome::Admitted(admitted), Some(activity), Requester::ByHeaders(auth))
                if *scope != Scope::Wildcard =>
            {
                let client = activity.clients.find(scope, *auth, (uri, headers), peer);
                let stream = admitted.stream.as_ref().map(|ticket| &ticket.entry);
                client_request = Some(ClientRequest::new(client, info, stream, activity));
            }
            _ => {}
        }
        (outcome, client_request)
    }

    pub(super) fn count(&self, scope: &Scope, decision: Decision) {
        self.activity.iter().for_each(|activity| activity.count(scope, decision));
    }

    /// Gives a request a place in the hold queue for at most `limit`, unless it has one. `None` if there is no room.
    pub(super) fn hold<'a, 's>(
        &'a self,
        slot: &'s mut Option<HoldSlot<'a>>,
        scope: &Scope,
        request: &Extensions,
        limit: Duration,
    ) -> Option<&'s mut HoldSlot<'a>> {
        if slot.is_none() {
            let capacity = self.admission.coordinator.snapshot().setup.settings.max_held;
            *slot = Some(self.hold_queue.enter(scope.clone(), request, capacity, limit)?);
            self.count(scope, Decision::Held);
        }
        slot.as_mut()
    }

    /// Waits until the shard's pacer lets the request through. `None` if there is no pacer, or the wait times out.
    async fn turn(&self, classified: &Classified, arrival: Arrival<'_>) -> Option<Turn> {
        let (setup, shard) = {
            let active = self.admission.coordinator.snapshot();
            (active.setup.clone(), active.locate(&classified.address.scope).ok()?.shard)
        };
        setup.pacers.get(shard.0)?.turn(arrival).await
    }
}
