//! `/v1/replicas`, and `/v1/peer`, which replicas call on each other.

use api::{ReplicaList, ReplicaStatus};
use axum::{
    Json,
    body::Body,
    extract::{
        Path, Query, State,
        rejection::{PathRejection, QueryRejection},
    },
    http::StatusCode,
};
use config::check_replica_name;
use futures_util::future::join_all;
use tracing::warn;
use transport::kube_client::ApiError;
use wire::Status;

use super::{
    Admin, AdminState,
    input::{bad_request, read_flag, read_json},
    json::{DumpQuestion, RemoveParameters},
};
use crate::{
    migration::{Handed, Question, SeenGaps},
    replicas::{
        Replica,
        peers::{Presence, shows_life},
        roster::Member,
    },
};

/// List the registered replicas, and probe each.
#[utoipa::path(get, path = "/v1/replicas", operation_id = "listReplicas", security(("token" = [])), responses(
    (status = 200, description = "By name. Empty on a gate with a state folder", body = ReplicaList),
    (status = 401, description = "The admin token is missing or wrong", body = Status),
))]
pub(super) async fn list(State(admin): AdminState) -> Json<ReplicaList> {
    Json(ReplicaList { items: describe_all(&admin).await })
}

/// Remove a replica that is gone for good, so that migrations stop waiting for it.
///
/// Removing a replica that is only frozen or cut off can lose writes afterwards.
#[utoipa::path(delete, path = "/v1/replicas/{name}", operation_id = "removeReplica", security(("token" = [])),
    params(("name" = String, Path, description = "The replica's name"), RemoveParameters),
    responses(
        (status = 200, description = "The replica as it was", body = ReplicaStatus),
        (status = 404, description = "No such replica is registered", body = Status),
        (status = 409, description = "It still answers", body = Status),
        (status = "4XX", description = "A bad token (401) or request (400)", body = Status),
        (status = 503, description = "The store cannot be reached", body = Status),
    )
)]
pub(super) async fn remove(
    State(admin): AdminState,
    name: Result<Path<String>, PathRejection>,
    query: Result<Query<RemoveParameters>, QueryRejection>,
) -> Result<Json<ReplicaStatus>, Status> {
    let Path(name) = name.map_err(|error| bad_request(error.body_text()))?;
    let force = read_flag("force", query.map_err(|error| bad_request(error.body_text()))?.0.force)
        .map_err(bad_request)?;
    check_replica_name(&name).map_err(bad_request)?;
    let replica = admin.replica.as_ref().ok_or_else(no_replicas_error)?;
    let unknown = || {
        Status::new(
            StatusCode::NOT_FOUND,
            format!("no replica \"{name}\" is registered; see `shardgate replica list`"),
        )
    };
    let mut member = replica.roster().get(&name).await.map_err(store_error)?.ok_or_else(unknown)?;
    let described = describe(replica, &member, &admin.coordinator.topology()).await;
    if described.reachable && !force {
        let message = format!(
            "replica \"{name}\" still answers at {}, so it may be forwarding; stop it, and it leaves by itself",
            described.advertise
        );
        return Err(Status::new(StatusCode::CONFLICT, message));
    }
    // Unless forced, delete only if the registration is unchanged, because a change shows that the replica is alive.
    if force {
        member.metadata.resource_version = None;
    }
    replica.roster().objects.delete(&member.metadata).await.map_err(store_error)?;
    warn!(replica = name, forced = force, "replica removed");
    Ok(Json(described))
}

/// Between replicas: which process answers at this address.
#[utoipa::path(get, path = "/v1/peer", operation_id = "getPeer", security(("token" = [])), responses(
    (status = 200, description = "This replica", body = Presence),
    (status = "4XX", description = "A bad token (401), or a gate with a state folder (404)", body = Status),
))]
pub(super) async fn presence(State(admin): AdminState) -> Result<Json<Presence>, Status> {
    let instance = admin.replica.as_ref().ok_or_else(no_replicas_error)?.instance().into();
    Ok(Json(Presence {
        instance,
        active_faults: admin.active_faults().len(),
        gaps: admin.admission.gaps.seen(&admin.coordinator.snapshot()),
    }))
}

/// Between replicas: whether this replica has handed a resourceVersion to a client.
#[utoipa::path(post, path = "/v1/peer/handed", operation_id = "askPeer", security(("token" = [])),
    request_body = Question,
    responses(
        (status = 200, description = "The answer", body = Handed),
        (status = "4XX", description = "A bad token (401) or request (400, 413, 422)", body = Status),
    )
)]
pub(super) async fn handed(State(admin): AdminState, body: Body) -> Result<Json<Handed>, Status> {
    Ok(Json(admin.setup().fence.answer(&read_json(body).await?)))
}

/// Between replicas: whether the dump of one of kcp's migrations may have passed through this replica.
#[utoipa::path(post, path = "/v1/peer/dumped", operation_id = "askPeerAboutDump", security(("token" = [])),
    request_body = DumpQuestion,
    responses(
        (status = 200, description = "The answer", body = bool),
        (status = "4XX", description = "A bad token (401) or request (400, 413, 422)", body = Status),
    )
)]
pub(super) async fn dumped(State(admin): AdminState, body: Body) -> Result<Json<bool>, Status> {
    let DumpQuestion { uid } = read_json(body).await?;
    Ok(Json(admin.follower.as_ref().is_none_or(|follower| follower.departures.may_have_seen_dump(&uid))))
}

fn no_replicas_error() -> Status {
    Status::new(StatusCode::NOT_FOUND, "this gate has a state folder, and so no replicas")
}

/// Probes and describes every replica. If the store cannot be listed, uses the replicas that the watch last showed.
pub(super) async fn describe_all(admin: &Admin) -> Vec<ReplicaStatus> {
    let Some(replica) = &admin.replica else { return Vec::new() };
    let listed = tokio::time::timeout(super::READ_TIMEOUT, replica.roster().list()).await;
    let members = listed.ok().and_then(Result::ok).unwrap_or_else(|| replica.roster().members());
    let topology = admin.coordinator.topology();
    join_all(members.iter().map(|member| describe(replica, member, &topology))).await
}

/// Probes the other replicas for a start. Returns the coverage gaps that they have seen, and warnings about replicas
/// that do not answer or have another config.
pub(super) async fn probe_peers(admin: &Admin) -> (Vec<SeenGaps>, Vec<String>) {
    let mut seen = Vec::new();
    let mut warnings = Vec::new();
    let Some(replica) = &admin.replica else { return (seen, warnings) };
    let others = replica.peers.others();
    let topology = admin.coordinator.topology();
    for (member, probe) in others.iter().zip(join_all(others.iter().map(|m| replica.peers.presence(m))).await)
    {
        let name = &member.name;
        if member.registration.topology != topology {
            warnings.push(format!("replica \"{name}\" has other shards or clusters in its config"));
        }
        match probe {
            Ok(presence) => seen.push(presence.gaps),
            Err(error) => warnings.push(format!(
                "replica \"{name}\" cannot be asked about versions, so clients may list again and again while the \
                 fence stands: {error}"
            )),
        }
    }
    (seen, warnings)
}

async fn describe(replica: &Replica, member: &Member, topology: &str) -> ReplicaStatus {
    let registration = member.registration.clone();
    // Probe this replica too, to show whether the others can reach its advertised address.
    let probe = replica.peers.presence(member).await;
    let is_self = registration.instance == replica.instance();
    ReplicaStatus {
        name: member.name.clone(),
        is_self,
        reachable: is_self || shows_life(&probe),
        active_faults: probe.as_ref().map_or(0, |presence| presence.active_faults),
        problem: probe.err().map(|error| error.to_string()),
        routes_alike: registration.topology == topology,
        advertise: registration.advertise,
        version: registration.version,
        started_at: registration.started_at,
        acknowledged: registration.acknowledged,
        draining: registration.draining.into_iter().collect(),
    }
}

fn store_error(error: ApiError) -> Status {
    match error.is_conflict() {
        true => Status::new(StatusCode::CONFLICT, "the replica's registration has just changed; look again"),
        false => Status::new(StatusCode::SERVICE_UNAVAILABLE, error),
    }
}
