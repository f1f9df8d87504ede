//! A cluster's writes whose outcome is unknown, over all replicas.

use api::UnknownWrites;
use axum::{Json, body::Body, extract::State};
use futures_util::future::join_all;
use wire::{ClusterName, Status};

use super::{
    Admin, AdminState,
    input::{bad_request, read_json},
    json::ClusterQuestion,
    migrations::Target,
};

/// Count a cluster's writes that have no answer, and might still commit.
///
/// A copy that begins before `secondsLeft` is 0 can miss them.
#[utoipa::path(get, path = "/v1/clusters/{cluster}/unknown-writes", operation_id = "getUnknownWrites", security(("token" = [])),
    params(("cluster" = String, Path, description = "A cluster's name, or a workspace path that the gate can resolve")),
    responses(
        (status = 200, description = "Over all replicas", body = UnknownWrites),
        (status = "4XX", description = "A bad token (401), name (400) or workspace path (404)", body = Status),
    )
)]
pub(super) async fn get(State(admin): AdminState, target: Target) -> Result<Json<UnknownWrites>, Status> {
    Ok(Json(on_all_replicas(&admin, &target.name(&admin)?).await))
}

/// Between replicas: count the unknown writes of this replica alone.
#[utoipa::path(post, path = "/v1/peer/unknown-writes", operation_id = "askPeerAboutWrites", security(("token" = [])),
    request_body = ClusterQuestion,
    responses(
        (status = 200, description = "The answer", body = UnknownWrites),
        (status = "4XX", description = "A bad token (401) or request (400, 413, 422)", body = Status),
    )
)]
pub(super) async fn own(State(admin): AdminState, body: Body) -> Result<Json<UnknownWrites>, Status> {
    let ClusterQuestion { cluster } = read_json(body).await?;
    Ok(Json(admin.coordinator.unknown_writes(&cluster.ok_or_else(|| bad_request("name the cluster"))?)))
}

pub(super) async fn on_all_replicas(admin: &Admin, cluster: &ClusterName) -> UnknownWrites {
    let question = ClusterQuestion::about(Some(cluster));
    let own = admin.coordinator.unknown_writes(cluster);
    let Some(replica) = &admin.replica else { return own };
    let answers = join_all(replica.peers.ask_each("/v1/peer/unknown-writes", question)).await;
    let silent_replicas = answers.iter().filter(|answer| answer.is_none()).count();
    answers.into_iter().flatten().fold(UnknownWrites { silent_replicas, ..own }, UnknownWrites::and)
}

pub(super) fn warnings(
    UnknownWrites { count, seconds_left, silent_replicas }: UnknownWrites,
) -> impl Iterator<Item = String> {
    let writes = if count == 1 { "1 write has".into() } else { format!("{count} writes have") };
    let known = format!(
        "{writes} timed out or lost the connection to the shard, and may still commit on the origin; a copy that begins \
         in the next {:.0}s can miss that",
        seconds_left.ceil()
    );
    let silent =
        format!("replicas that could not be asked for writes that may still commit: {silent_replicas}");
    [(count, known), (silent_replicas, silent)]
        .into_iter()
        .filter(|(count, _)| *count > 0)
        .map(|(_, warning)| warning)
}
