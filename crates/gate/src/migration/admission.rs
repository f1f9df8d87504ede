//! Judges one request against one snapshot: whether its cluster is closed, and then the hold, the floor, the fence and
//! the seal.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use api::Phase;
use config::ShardId;
use http::{HeaderMap, Method, StatusCode};
use jiff::Timestamp;
use transport::http::Response;
use wire::{
    ClusterName, RequestInfo, Scope, ShardName, Status, Verb, WorkspacePath, headers, status_response,
};

use super::{
    Acknowledgement, ActiveState, AdmittedWrite, Coordinator, KcpSetup, Lookup, Requester, Setup,
    closed::{self, ClosedAnswer},
    fence::{self, RequestFence},
    floor,
    gaps::CoverageGaps,
    pace, sealed,
    state::{Location, Migration},
    traffic::{RequestKind, Ticket},
    wildcards,
};
use crate::{
    respond::{Decision, in_stream_response},
    upstream::{Asker, CredentialHeaders, Shards},
};

/// Decides whether each request is forwarded, held or answered by the gate itself.
pub(crate) struct Admission {
    pub(crate) coordinator: Arc<Coordinator>,
    pub(crate) gaps: CoverageGaps,
}

pub(crate) enum AdmissionOutcome {
    Admitted(Box<Admitted>),
    Answer(Decision, Response),
    /// The request waits for at most `limit`. Its ticket is woken when the cluster reopens.
    Hold {
        ticket: Ticket,
        limit: Duration,
    },
}

/// An admitted request: its route, and the tickets by which a migration finds it.
pub(crate) struct Admitted {
    pub(crate) route: Route,
    /// Keeps a write counted for a drain until the shard answers.
    pub(crate) write: Option<AdmittedWrite>,
    /// Set for every write, also one that bypasses the gate.
    pub(crate) acknowledgement: Option<Acknowledgement>,
    /// Keeps a stream registered until the response or tunnel ends. A write that asks for an upgrade has both tickets.
    pub(crate) stream: Option<Arc<Ticket>>,
    /// Set if the cluster is fenced. It remembers the resourceVersions in the response.
    pub(crate) request_fence: Option<RequestFence>,
    /// Set soon after a reopening, when a read must not be served from a watch cache that lags.
    pub(crate) needs_consistent_read: bool,
    /// How long to hold the request if kcp or a seal refuses it because its cluster is moving.
    pub(crate) hold_if_refused: Option<Duration>,
    /// Whether the request is a relist soon after a reopening, which must wait for its turn in `pace`.
    pub(crate) is_paced: bool,
    pub(crate) decision: Decision,
}

impl Admitted {
    /// A request that is forwarded without tracking, fence or pacing.
    fn to(route: Route) -> Self {
        Self {
            route,
            write: None,
            acknowledgement: None,
            stream: None,
            request_fence: None,
            needs_consistent_read: false,
            hold_if_refused: None,
            is_paced: false,
            decision: Decision::Forwarded,
        }
    }
}

/// Where a request goes, by the snapshot that admitted it. The migration layer leaves it in the request's extensions.
#[derive(Clone)]
pub(crate) struct Route {
    pub(crate) shards: Shards,
    pub(crate) shard: ShardId,
    /// `None` if the gate does not know the cluster's name.
    pub(crate) cluster: Option<ClusterName>,
    /// Whether the request is exempt from the timeout for the shard's answer.
    pub(crate) skips_answer_timeout: bool,
    /// Set if the request is sent on to another gate, one of `shards`: kcp's name for this gate's shard.
    pub(crate) sent_on_from: Option<ShardName>,
}

/// A request, and the state that it is judged against.
#[derive(Clone, Copy)]
pub(crate) struct AdmissionRequest<'a> {
    /// If the request's workspace path was looked up, the cluster's name replaces the path here.
    pub(crate) scope: &'a Scope,
    pub(crate) info: &'a RequestInfo,
    pub(crate) requester: &'a Requester,
    pub(crate) method: &'a Method,
    pub(crate) headers: &'a HeaderMap,
    pub(crate) active: &'a Arc<ActiveState>,
}

impl Admission {
    pub(crate) fn new(coordinator: Arc<Coordinator>) -> Self {
        Self { coordinator, gaps: CoverageGaps::default() }
    }

    /// Judges a request against its state, and again if the state changes meanwhile.
    pub(crate) async fn admit(&self, request: &AdmissionRequest<'_>) -> AdmissionOutcome {
        let AdmissionRequest { scope, info, requester, headers, mut active, .. } = *request;
        let mut later;
        loop {
            let location = match active.locate(scope) {
                Ok(location) => location,
                Err(error) => {
                    let response = status_response(&Status::new(StatusCode::NOT_FOUND, error));
                    return AdmissionOutcome::Answer(Decision::Rejected, response);
                }
            };
            if location.cluster.is_none() {
                if let Some(refusal) = refuse_unresolved(scope, active) {
                    return refusal;
                }
                self.gaps.note(scope, info);
            }
            let Some(period) = self.coordinator.contact_period() else {
                return refuse_out_of_touch(active.setup.settings.retry_after);
            };
            let case = AdmissionRequest { active, ..*request };
            let mut outcome = match location.migration.filter(|migration| migration.phase.is_closed()) {
                Some(closed)
                    if !Box::pin(active.setup.bypass.allows(requester, headers, location.shard)).await =>
                {
                    self.admit_while_draining(&case, &location, closed)
                        .unwrap_or_else(|| self.hold_or_refuse(&case, closed))
                }
                Some(_) => self.admit_unless_fenced(&case, &location, Decision::Bypassed, period).await,
                None => self.admit_unless_fenced(&case, &location, Decision::Forwarded, period).await,
            };
            if matches!(outcome, AdmissionOutcome::Admitted(_))
                && let Some(response) = sealed::refusal(active, &location, headers).await
            {
                outcome = AdmissionOutcome::Answer(Decision::Failed, response);
            }
            // A fenced request is not judged again: the fence has waited for its version, and no later state accepts it.
            let is_fenced = matches!(outcome, AdmissionOutcome::Answer(Decision::Fenced, _));
            // A change publishes its snapshot and then looks for tickets; a request takes its ticket and then
            // looks at the snapshot. One of the two always sees the other, so admitting a write and counting
            // it are one step.
            if is_fenced || self.coordinator.is_active(active) {
                return outcome;
            }
            later = self.coordinator.snapshot();
            active = &later;
        }
    }

    /// Lets a short read through while a cluster drains with a hold. An outstanding write may be waiting for that very
    /// read, in an admission webhook or an aggregated API server, so holding the read would block the drain.
    fn admit_while_draining(
        &self,
        case: &AdmissionRequest<'_>,
        location: &Location<'_>,
        closed: &Migration,
    ) -> Option<AdmissionOutcome> {
        let info = case.info;
        let setup = &case.active.setup;
        let hold = closed.hold_under(&setup.settings);
        let is_read = case.method.is_safe() && matches!(info.verb, Verb::Get | Verb::List) && !info.resumes();
        let passes = closed.phase == Phase::Draining
            && !hold.is_zero()
            && (is_read || info.is_review())
            && !info.is_long_running()
            && !headers::is_upgrade(case.headers)
            // Once kcp has begun, kcp itself refuses reads, and ends the migration without waiting for any replica.
            && closed.kcp.as_ref().is_none_or(|kcp| kcp.claims.is_empty());
        passes.then(|| {
            let Location { shard, cluster, .. } = location;
            let route = Route {
                shards: setup.shards.clone(),
                shard: *shard,
                cluster: cluster.clone(),
                skips_answer_timeout: false,
                sent_on_from: None,
            };
            let hold_if_refused = setup.kcp.as_ref().map(|_| hold);
            AdmissionOutcome::Admitted(Box::new(Admitted { hold_if_refused, ..Admitted::to(route) }))
        })
    }

    fn hold_or_refuse(&self, case: &AdmissionRequest<'_>, closed: &Migration) -> AdmissionOutcome {
        let settings = &case.active.setup.settings;
        let limit = closed.hold_under(settings);
        // Reads pass during a drain, so a 410 for the watch would send the client into a tight loop of lists and watches.
        let may_follow_a_list = closed.phase == Phase::Draining && case.info.verb == Verb::Watch;
        let may_go_on = closed.keeps_watches() && case.info.verb == Verb::Watch;
        match closed::decide(case.info, closed.watch_expiry_under(settings)) {
            answer
                if !limit.is_zero() && (answer == ClosedAnswer::Refuse || may_follow_a_list || may_go_on) =>
            {
                AdmissionOutcome::Hold { ticket: self.register(case, RequestKind::Held), limit }
            }
            answer => {
                let (decision, response) = answer.respond(case.headers, settings);
                AdmissionOutcome::Answer(decision, response)
            }
        }
    }

    /// Admits a request to an open or bypassed cluster, unless the floor or the fence refuses its version.
    /// `period` is the current [`Coordinator::contact_period`].
    async fn admit_unless_fenced(
        &self,
        case: &AdmissionRequest<'_>,
        location: &Location<'_>,
        decision: Decision,
        period: u64,
    ) -> AdmissionOutcome {
        let info = case.info;
        let request = case.headers;
        let Setup { settings, fence, shards, kcp, .. } = &*case.active.setup;
        if let Some((kcp, record)) = kcp.as_ref().zip(location.migration)
            && let Some(gate) = kcp.next_gate(record, Timestamp::now())
        {
            return self.send_on(case, location.cluster.clone(), kcp, gate);
        }
        let fenced = location
            .migration
            .filter(|migration| migration.fenced_until(settings, Timestamp::now()).is_some());
        let floor = location.migration.and_then(|migration| migration.floor.as_ref());
        let is_spared = floor.is_some_and(|floor| floor.spares_resource(info));
        let floor = floor.filter(|floor| floor.covers(info));
        if let Some(floor) = floor.filter(|floor| floor.expires(info)) {
            if let (Some(shard), Requester::ByHeaders(auth)) = (shards.get(location.shard.0), case.requester)
                && let Some(list) = floor::shortest_list(info)
            {
                let asker = || Asker { auth: *auth, headers: CredentialHeaders::of(request).into_headers() };
                shard.sample_revision(floor.revision, list, asker);
            }
            return expire(case, &floor::expired());
        }
        // With several API servers, one's watch cache may still lack part of the copy when another's has all of it.
        let may_lag = || {
            floor.is_some() || shards.get(location.shard.0).is_some_and(|shard| shard.has_several_endpoints())
        };
        let needs_consistent_read =
            fenced.is_some() && info.verb.is_read() && !info.is_proxied() && may_lag();
        let reopening = match wildcards::is_relisted(case.scope, info) {
            true => case.active.wildcard_fence(Timestamp::now()),
            false if is_spared => location
                .migration
                .and_then(|migration| migration.exempt_fenced_since(settings, Timestamp::now())),
            false => {
                location.migration.and_then(|migration| migration.fenced_since(settings, Timestamp::now()))
            }
        };
        let request_fence = reopening.and_then(|reopening| {
            fence.request_fence(reopening, info, || case.requester.fingerprint(request))
        });
        if let Some(request_fence) = &request_fence
            && !Box::pin(
                request_fence.admits(info.continue_token.as_deref(), self.coordinator.replicas.as_deref()),
            )
            .await
        {
            return expire(case, &fence::expired());
        }
        let is_write = !case.method.is_safe() && !info.is_long_running() && !info.is_review();
        let acknowledgement = is_write.then(|| Acknowledgement::new(&self.coordinator, case, period));
        // A drain does not wait for writes that bypass the gate.
        let write = (is_write && decision != Decision::Bypassed)
            .then(|| AdmittedWrite::new(self.register(case, RequestKind::Write), &self.coordinator));
        let reopened_at = match wildcards::is_relisted(case.scope, info) {
            true => case.active.wildcards_relisted,
            false => location.migration.and_then(|migration| migration.ended_at),
        };
        let is_recent =
            |at: Timestamp| Timestamp::now().duration_since(at).unsigned_abs() < pace::RELIST_PERIOD;
        let is_paced = pace::is_relist(info) && reopened_at.is_some_and(is_recent);
        // A Pod behind a proxy URL may be slow to answer, and so may a bypassing request such as kcp's dump.
        let skips_answer_timeout =
            decision == Decision::Bypassed || (info.is_long_running() && info.verb != Verb::Watch);
        let Location { shard, cluster, migration } = location;
        let seal_hold = || sealed::hold_after_abort(migration.filter(|_| is_write)?, Timestamp::now());
        // A response from a Pod or to an upgrade does not prove that the request was not processed, so it is not retried.
        let hold_if_refused = kcp.as_ref().map(|kcp| kcp.hold).or_else(seal_hold).filter(|hold| {
            !hold.is_zero() && cluster.is_some() && !info.is_proxied() && !headers::is_upgrade(request)
        });
        let route = Route {
            shards: shards.clone(),
            shard: *shard,
            cluster: cluster.clone(),
            skips_answer_timeout,
            sent_on_from: None,
        };
        AdmissionOutcome::Admitted(Box::new(Admitted {
            write,
            acknowledgement,
            stream: self.register_stream(case),
            request_fence,
            needs_consistent_read,
            hold_if_refused,
            is_paced,
            decision,
            ..Admitted::to(route)
        }))
    }

    /// Sends a request on to the gate of the shard that kcp has moved its cluster to. That gate fences and drains it.
    fn send_on(
        &self,
        case: &AdmissionRequest<'_>,
        cluster: Option<ClusterName>,
        kcp: &KcpSetup,
        gate: ShardId,
    ) -> AdmissionOutcome {
        let visited = [&kcp.shard, &kcp.gates[gate.0].name].map(ShardName::as_str);
        if headers::items(case.headers, &headers::SENT_ON_FROM).any(|shard| visited.contains(&shard)) {
            // A forwarding loop: the gates disagree about where the cluster is, until one's follower has caught up.
            let (decision, response) =
                ClosedAnswer::Refuse.respond(case.headers, &case.active.setup.settings);
            return AdmissionOutcome::Answer(decision, response);
        }
        let skips_answer_timeout = case.info.is_long_running();
        let sent_on_from = Some(kcp.shard.clone());
        let route =
            Route { shards: kcp.gates.clone(), shard: gate, cluster, skips_answer_timeout, sent_on_from };
        AdmissionOutcome::Admitted(Box::new(Admitted {
            stream: self.register_stream(case),
            ..Admitted::to(route)
        }))
    }

    /// Only writes and streams are tracked. Anything else is a short read, which may simply finish.
    fn register_stream(&self, case: &AdmissionRequest<'_>) -> Option<Arc<Ticket>> {
        let kind = if case.info.verb == Verb::Watch { RequestKind::Watch } else { RequestKind::Stream };
        (case.info.is_long_running() || headers::is_upgrade(case.headers))
            .then(|| Arc::new(self.register(case, kind)))
    }

    fn register(&self, case: &AdmissionRequest<'_>, kind: RequestKind) -> Ticket {
        let is_relisted = wildcards::is_relisted(case.scope, case.info);
        self.coordinator.traffic.register(case.scope.clone(), kind, case.active.state.revision, is_relisted)
    }

    /// A ticket for a held request, which is woken at the cluster's next change.
    pub(crate) fn hold_ticket(&self, cluster: ClusterName) -> Ticket {
        let revision = self.coordinator.revision();
        self.coordinator.traffic.register(Scope::Cluster(cluster.into()), RequestKind::Held, revision, false)
    }
}

impl ActiveState {
    /// Looks up the cluster name of a workspace path that only a shard knows. `needs_fresh` skips the cache, for a
    /// caller such as a watch, which would keep a stale name for its whole life.
    pub(crate) async fn look_up(&self, path: &WorkspacePath, needs_fresh: bool) -> Option<WorkspacePath> {
        self.lookup_for(path)?.resolve(path, needs_fresh.then(Instant::now)).await.map(Into::into)
    }

    pub(crate) fn lookup_for(&self, path: &WorkspacePath) -> Option<&Lookup> {
        self.setup.lookup.as_deref().filter(|_| self.resolve(path).is_none())
    }
}

/// Expires a list or watch as an API server would.
fn expire(case: &AdmissionRequest<'_>, status: &Status) -> AdmissionOutcome {
    let response = match case.info.verb {
        // On an HTTP 410, kube-rs and fabric8 repeat their version for ever, and kopf exits.
        Verb::Watch => in_stream_response(case.headers, status),
        _ => status_response(status),
    };
    AdmissionOutcome::Answer(Decision::Fenced, response)
}

fn refuse_out_of_touch(retry_after: Duration) -> AdmissionOutcome {
    let message = "this replica of the gate is out of touch with its store, so it cannot know where the cluster is; try again shortly";
    let status = Status::new(StatusCode::SERVICE_UNAVAILABLE, message).retry_after(retry_after);
    AdmissionOutcome::Answer(Decision::Refused, status_response(&status))
}

/// Refuses a path whose lookup failed while any cluster is closed or fenced, since the path might name that cluster.
fn refuse_unresolved(scope: &Scope, active: &ActiveState) -> Option<AdmissionOutcome> {
    if !active.may_be_any_cluster(scope) {
        return None;
    }
    let settings = &active.setup.settings;
    let now = Timestamp::now();
    let is_guarded = |m: &Arc<Migration>| m.phase.is_closed() || m.fenced_until(settings, now).is_some();
    // The latest changes are the likeliest to end the search.
    active.state.migrations.changed_after(0).rev().any(is_guarded).then(|| {
        let message = format!(
            "the gate cannot tell which cluster the workspace path \"{}\" names, and a cluster is being or has just \
             been migrated; check the path, or use the cluster's name",
            scope.as_str()
        );
        let status = Status::new(StatusCode::SERVICE_UNAVAILABLE, message).retry_after(settings.retry_after);
        AdmissionOutcome::Answer(Decision::Refused, status_response(&status))
    })
}
