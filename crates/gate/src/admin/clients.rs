//! A cluster's clients, over all replicas.

use api::{ClientList, MoveKind};
use axum::{
    Json,
    body::Body,
    extract::{Query, State, rejection::QueryRejection},
};
use wire::{ClusterName, Scope, ShardKind, Status};

use super::{
    Admin, AdminState,
    input::{bad_request, read_json},
    json::{ClientParameters, ClusterQuestion},
    migrations::Target,
};
use crate::{
    activity::clients::summary::{PlannedMove, Sightings, summarize},
    migration::state::Refusal,
};

/// List a cluster's recent clients, and what a move will do to each.
#[utoipa::path(get, path = "/v1/clusters/{cluster}/clients", operation_id = "listClients", security(("token" = [])),
    params(("cluster" = String, Path, description = "A cluster's name, or a workspace path that the gate can resolve"), ClientParameters),
    responses(
        (status = 200, description = "Over all replicas. Clients with warnings come first", body = ClientList),
        (status = "4XX", description = "A bad token (401), name or parameter (400) or cluster (404)", body = Status),
    )
)]
pub(super) async fn list(
    State(admin): AdminState,
    target: Target,
    query: Result<Query<ClientParameters>, QueryRejection>,
) -> Result<Json<ClientList>, Status> {
    let Query(parameters) = query.map_err(|error| bad_request(error.body_text()))?;
    let cluster = target.name(&admin)?;
    // Without this check, a mistyped name would look like a cluster that nobody uses.
    if let Err(not_served) = admin.coordinator.snapshot().locate(&Scope::Cluster(cluster.clone().into())) {
        return Err(Refusal::NotFound(not_served.to_string()).into());
    }
    Ok(Json(on_all_replicas(&admin, cluster, parameters).await))
}

/// Between replicas: list the clients of a cluster that this replica has seen.
#[utoipa::path(post, path = "/v1/peer/clients", operation_id = "askPeerAboutClients", security(("token" = [])),
    request_body = ClusterQuestion,
    responses(
        (status = 200, description = "The answer", body = Sightings),
        (status = "4XX", description = "A bad token (401) or request (400, 413, 422)", body = Status),
    )
)]
pub(super) async fn own(State(admin): AdminState, body: Body) -> Result<Json<Sightings>, Status> {
    let ClusterQuestion { cluster } = read_json(body).await?;
    Ok(Json(
        admin
            .activity
            .clients
            .of_cluster(&admin.coordinator, &cluster.ok_or_else(|| bad_request("name the cluster"))?),
    ))
}

pub(super) async fn on_all_replicas(
    admin: &Admin,
    cluster: ClusterName,
    parameters: ClientParameters,
) -> ClientList {
    let active = admin.coordinator.snapshot();
    let is_plain = active
        .route(&cluster)
        .is_some_and(|shard| active.setup.shards[shard.0].kind == ShardKind::Kubernetes);
    let kind = parameters.kind.unwrap_or(if is_plain { MoveKind::Carry } else { MoveKind::Other });
    let max_pause = parameters.max_pause.or((kind != MoveKind::Other).then_some(api::DEFAULT_MAX_PAUSE));
    let planned = PlannedMove { kind, max_pause, watch_expiry: active.setup.settings.watch_expiry };
    let (mut seen, mut warnings) = admin.ask_peers::<Sightings>("/v1/peer/clients", Some(&cluster)).await;
    seen.push(admin.activity.clients.of_cluster(&admin.coordinator, &cluster));
    let omitted: usize = seen.iter().map(|seen| seen.omitted).sum();
    warnings.extend(
        (omitted > 0)
            .then(|| format!("the cluster has too many clients to list, so up to {omitted} are left out")),
    );
    ClientList {
        cluster,
        items: summarize(&seen, planned),
        leases: seen.iter().flat_map(|seen| seen.leases.clone()).collect(),
        pod_hosts: seen.iter().flat_map(|seen| seen.pod_hosts.clone()).collect(),
        warnings,
    }
}
