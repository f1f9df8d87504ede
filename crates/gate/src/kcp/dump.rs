//! Makes kcp's copy of a cluster wait for the gates.
//!
//! kcp does not wait for the follower, and only the leading process of a shard refuses writes. But the copy reads the
//! cluster with dump requests, and those pass through the origin's gate. So that gate holds a dump back until the cluster
//! is closed and drained, both here and at the destination's gate.

use std::{sync::Arc, time::Duration};

use api::Phase;
use http::{HeaderMap, StatusCode};
use tokio::time::{Instant, sleep, timeout_at};
use tracing::warn;
use transport::{
    http::{Body, MAX_BODY_BYTES, Request, Response, read_body},
    throttle::LogThrottle,
};
use wire::{ClusterName, RequestInfo, ShardName, Status, Verb, duration, status_response};

use super::{
    Follower,
    shards::{ADVICE, GateFinder},
};
use crate::{
    migration::{
        ActiveState, Coordinator, KcpSetup, Requester,
        closed::ClosedAnswer,
        state::{Following, Location, Migration},
    },
    respond::Decision,
    upstream::{CredentialHeaders, Shard},
};

/// Relative to a cluster's URL. A gate that follows kcp answers this path itself, with 204 once the cluster is closed.
pub(super) const QUESTION_PATH: &str = "apis/shardgate.io/v1/closed";
pub(super) const ONLY_BYPASS: &str =
    "only a member of migration.bypassGroups may copy a cluster, and only by the cluster's name";
const QUESTION_INTERVAL: Duration = Duration::from_millis(500);

/// Which end of a move this gate is, judging by the request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum MoveSide {
    /// The request is a dump.
    Origin,
    /// The request is the origin's gate asking for `QUESTION_PATH`.
    Destination,
}

impl MoveSide {
    pub(crate) fn of(info: &RequestInfo) -> Option<Self> {
        match (info.verb, &*info.group, &*info.resource) {
            (Verb::Create, "migration.kcp.io", "logicalclusterdumps") => Some(Self::Origin),
            (Verb::List, "shardgate.io", "closed") => Some(Self::Destination),
            _ => None,
        }
    }
}

pub(crate) struct DumpBarrier {
    coordinator: Arc<Coordinator>,
    follower: Option<Arc<Follower>>,
    log_throttle: LogThrottle,
}

impl DumpBarrier {
    pub(crate) fn new(coordinator: Arc<Coordinator>, follower: Option<Arc<Follower>>) -> Self {
        Self { coordinator, follower, log_throttle: LogThrottle::default() }
    }

    /// Waits until the request may go on to admission, or returns the gate's own answer to it.
    pub(crate) async fn wait(
        &self,
        side: MoveSide,
        (active, location): (&ActiveState, &Location<'_>),
        (requester, headers): (&Requester, &HeaderMap),
    ) -> Option<(Decision, Response)> {
        let is_closed = location.migration.is_some_and(|record| record.phase.is_closed());
        if self.follower.is_none() && (side == MoveSide::Destination || !is_closed) {
            return None;
        }
        let may_bypass = active.setup.bypass.allows(requester, headers, location.shard).await;
        let Some(cluster) = location.cluster.as_ref().filter(|_| may_bypass) else {
            // Refuse in a way that kcp retries: the caller may be kcp, whose identity review has merely failed.
            if is_closed && side == MoveSide::Origin {
                return Some(ClosedAnswer::Refuse.respond(headers, &active.setup.settings));
            }
            return Some((
                Decision::Rejected,
                status_response(&Status::new(StatusCode::FORBIDDEN, ONLY_BYPASS)),
            ));
        };
        match (self.until_ready(side, active, cluster, (requester, headers)).await, side) {
            (Ok(()), MoveSide::Origin) => None,
            (Ok(()), MoveSide::Destination) => {
                let mut closed = Response::default();
                *closed.status_mut() = StatusCode::NO_CONTENT;
                Some((Decision::Bypassed, closed))
            }
            (Err(refusal), _) => {
                if self.log_throttle.is_due() {
                    warn!(problem = refusal.message, "kcp's copy of a cluster is refused");
                }
                Some((Decision::Refused, status_response(&refusal)))
            }
        }
    }

    async fn until_ready(
        &self,
        side: MoveSide,
        active: &ActiveState,
        cluster: &ClusterName,
        caller: (&Requester, &HeaderMap),
    ) -> Result<(), Box<Status>> {
        let settings = &active.setup.settings;
        let deadline = Instant::now() + settings.drain_timeout;
        let not_yet = |problem: String| {
            let waited = duration::format(settings.drain_timeout);
            let message =
                format!("cluster \"{cluster}\" may not be copied yet, because after {waited} {problem}");
            Status::new(StatusCode::SERVICE_UNAVAILABLE, message).retry_after(settings.retry_after)
        };
        let record = timeout_at(deadline, self.until_closed(side, cluster)).await.map_err(|_| {
            let problem = self.follower.as_ref().and_then(|follower| follower.health.report().problem);
            let problem =
                problem.map(|problem| format!(", and the follower fails: {problem}")).unwrap_or_default();
            not_yet(format!("it is not known to be closed and drained{problem}; see `shardgate status`"))
        })?;
        let (MoveSide::Origin, Some(setup), Some(follower)) = (side, &active.setup.kcp, &self.follower)
        else {
            return Ok(());
        };
        let Some(kcp) =
            record.as_ref().and_then(|record| record.kcp.as_ref()).filter(|kcp| !kcp.claims.is_empty())
        else {
            follower.departures.note_unexpected_dump(cluster);
            return Ok(());
        };
        if let Some(shard) = kcp.destination.as_ref().filter(|_| kcp.origin == kcp.destination) {
            // No `Retry-After`, or kcp would still be retrying this dump after the object has been corrected.
            let message = format!(
                "cluster \"{cluster}\" is on shard \"{shard}\" already, and kcp would copy it onto itself and then delete it; \
                 give the LogicalClusterMigration another destinationShard"
            );
            return Err(Status::new(StatusCode::CONFLICT, message).into());
        }
        let gates = (setup, &*active.setup.shards[0], &follower.gates);
        until_destination_has_closed(gates, kcp, cluster, caller, deadline).await.map_err(not_yet)?;
        follower.departures.note_dump(kcp, &setup.shard);
        Ok(())
    }

    /// Waits until `is_ready` holds or, without a follower, until the cluster is not draining. Returns its record.
    async fn until_closed(&self, side: MoveSide, cluster: &ClusterName) -> Option<Arc<Migration>> {
        let asked = Instant::now();
        let mut published = self.coordinator.progress.subscribe();
        let Some(follower) = &self.follower else {
            loop {
                let record = self.coordinator.snapshot().state.migrations.get(cluster).cloned();
                if record.as_ref().is_none_or(|record| record.phase != Phase::Draining) {
                    return record;
                }
                let _ = published.changed().await;
            }
        };
        let mut current = follower.current_as_of.subscribe();
        let mut has_asked = false;
        loop {
            let unfinished =
                (*current.borrow_and_update() >= Some(asked)).then(|| follower.unfinished(cluster));
            let active = self.coordinator.snapshot();
            let record = active.state.migrations.get(cluster);
            if active.setup.kcp.as_ref().is_some_and(|setup| {
                let gates = Vec::from_iter(setup.gates.iter().map(|gate| &gate.name));
                is_ready(side, record.map(Arc::as_ref), unfinished.as_deref(), &setup.shard, &gates)
            }) {
                return record.cloned();
            }
            if !std::mem::replace(&mut has_asked, true) {
                follower.list_again();
            }
            tokio::select! {
                _ = published.changed() => {}
                _ = current.changed() => {}
            }
        }
    }
}

/// Whether this gate lets the copy begin. `unfinished` has the UIDs of kcp's unfinished migrations of the cluster, as of
/// after the request arrived, or is `None` while those have not been read.
fn is_ready(
    side: MoveSide,
    record: Option<&Migration>,
    unfinished: Option<&[String]>,
    own: &ShardName,
    gates: &[&ShardName],
) -> bool {
    let drained = record.filter(|record| record.phase == Phase::Migrating);
    let claimed = drained
        .and_then(|record| record.kcp.as_ref())
        .filter(|kcp| kcp.claims.values().any(|claim| !claim.is_deleted));
    let destination = claimed.and_then(|kcp| kcp.destination.as_ref());
    let is_claimed_by =
        |uids: &[String]| claimed.is_some_and(|kcp| uids.iter().any(|uid| kcp.claims.contains_key(uid)));
    match (side, unfinished) {
        (MoveSide::Destination, uids) => destination == Some(own) && uids.is_none_or(is_claimed_by),
        (MoveSide::Origin, Some([])) => record.is_none_or(|record| record.phase != Phase::Draining),
        (MoveSide::Origin, Some(uids)) => is_claimed_by(uids),
        // A follower that lags may still keep the cluster closed for an earlier object: one that brought the cluster here,
        // or that named a shard which does not exist.
        (MoveSide::Origin, None) => destination.is_some_and(|to| to != own && gates.contains(&to)),
    }
}

/// Needed because kcp's front-proxy switches to the destination during the copy, which would overwrite writes there.
async fn until_destination_has_closed(
    (setup, own, finder): (&KcpSetup, &Shard, &GateFinder),
    kcp: &Following,
    cluster: &ClusterName,
    caller: (&Requester, &HeaderMap),
    deadline: Instant,
) -> Result<(), String> {
    let has_other_gate =
        |shard: &&ShardName| **shard != setup.shard && !setup.shards_without_gate.contains(shard);
    let Some(destination) = kcp.destination.as_ref().filter(has_other_gate) else { return Ok(()) };
    let ask_once = async || {
        if let Some(id) = setup.gate_of(destination) {
            return ask(&setup.gates[id.0], cluster, caller).await;
        }
        let answer = match finder.find(destination, own).await {
            Ok(gate) => ask(&gate, cluster, caller)
                .await
                .map_err(|problem| format!("at {} {problem}", gate.origins[0])),
            Err(error) => Err(format!("cannot be found: {error:#}")),
        };
        answer.map_err(|problem| {
            finder.forget();
            format!("{problem}. {ADVICE}")
        })
    };
    let mut problem = "has not closed it".to_owned();
    let asking = async {
        while let Err(latest) = ask_once().await {
            problem = latest;
            sleep(QUESTION_INTERVAL).await;
        }
    };
    let answered = timeout_at(deadline, asking).await;
    answered.map_err(|_| format!("the gate of shard \"{destination}\" {problem}"))
}

/// Asks with the identity of the dump's caller, so that gates need no credential for each other.
async fn ask(
    gate: &Shard,
    cluster: &ClusterName,
    (requester, headers): (&Requester, &HeaderMap),
) -> Result<(), String> {
    let Requester::ByHeaders(auth) = requester else { return Err("cannot be told who is calling".into()) };
    let mut request = Request::new(Body::empty());
    *request.uri_mut() =
        format!("/clusters/{cluster}/{QUESTION_PATH}").parse().map_err(|_| "cannot be asked")?;
    *request.headers_mut() = CredentialHeaders::of(headers).into_headers();
    let response = gate.send(request, *auth).await.map_err(|error| error.to_string())?;
    let code = response.status();
    let body = read_body(response.into_body(), MAX_BODY_BYTES).await.unwrap_or_default();
    let message = serde_json::from_slice::<Status>(&body).map(|status| status.message).unwrap_or_default();
    match code {
        StatusCode::NO_CONTENT => Ok(()),
        StatusCode::SERVICE_UNAVAILABLE => Err(format!("answers {message:.300?}")),
        _ => Err(format!(
            "answers {code}; it must follow kcp, and its authentication.requestHeader must accept this \
             gate's proxyClient"
        )),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{MoveSide::*, *};

    #[test]
    fn a_copy_begins_only_once_the_gate_has_closed_the_cluster_for_that_very_move() {
        // `words` is a phase, and then either the destination that the object `x` names, or `deadline`.
        let record = |words: &str| -> Option<Migration> {
            let (phase, more) = words.split_once(' ')?;
            let claims = json!({"x": {"name": "x", "isDeleted": false}});
            let record = json!({
                "cluster": "team", "phase": phase, "owner": "kcp", "origin": "a", "paths": [], "hold": null, "fence": null,
                "revision": 1, "startedAt": "2026-01-01T00:00:00Z", "deadline": (more == "deadline").then_some("5s"),
                "kcp": (more.len() == 1).then(|| json!({"claims": claims, "finished": [], "destination": more})),
            });
            Some(serde_json::from_value(record).unwrap())
        };
        for (side, words, unfinished, has_gates, expected) in [
            (Origin, "", None, false, false),
            (Origin, "", Some(""), false, true),
            (Origin, "", Some("x"), false, false),
            (Origin, "Draining b", Some("x"), false, false),
            (Origin, "Migrating b", None, true, true),
            (Origin, "Migrating c", None, true, false),
            (Origin, "Migrating c", Some("x"), true, true),
            (Origin, "Migrating a", None, false, false),
            (Origin, "Migrating a", Some("y"), false, false),
            (Origin, "Draining ", Some(""), false, false),
            (Origin, "Migrating ", None, false, false),
            (Origin, "Migrating ", Some(""), false, true),
            (Origin, "Migrating b", None, false, false),
            (Origin, "Migrating ", None, true, false),
            (Origin, "Migrating deadline", None, false, false),
            (Origin, "Migrating deadline", Some("x"), false, false),
            (Destination, "", Some(""), false, false),
            (Destination, "Migrating ", None, false, false),
            (Destination, "Migrating b", None, false, false),
            (Destination, "Migrating a", None, false, true),
            (Destination, "Migrating a", Some("y"), false, false),
            (Destination, "Migrating b", Some("x"), false, false),
        ] {
            let uids = unfinished.map(|uids| Vec::from_iter(uids.split_whitespace().map(String::from)));
            let [own, other] = ["a", "b"].map(|name| name.parse().unwrap());
            let gates = Vec::from_iter(has_gates.then_some(&other));
            let found = is_ready(side, record(words).as_ref(), uids.as_deref(), &own, &gates);
            assert_eq!(found, expected, "{side:?} {words:?} {unfinished:?} {has_gates}");
        }
    }
}
