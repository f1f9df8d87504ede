//! Whether this gate can find the gate of another of kcp's shards, as kcp's copy to that shard will need.

use axum::{
    Json,
    extract::{Path, State},
    http::StatusCode,
};
use wire::{ShardName, Status};

use super::{AdminState, input::bad_request};
use crate::kcp::shards::ADVICE;

/// Find the gate of one of kcp's shards.
#[utoipa::path(get, path = "/v1/gates/{shard}", operation_id = "findGate", security(("token" = [])),
    params(("shard" = String, Path, description = "kcp's name for the shard")),
    responses(
        (status = 200, description = "The gate's URL, or null if the config says that there is none", body = Option<String>),
        (status = 503, description = "It cannot be found, so a copy to that shard would wait", body = Status),
        (status = "4XX", description = "A bad token (401) or name (400), or this gate does not follow kcp (404)", body = Status),
    )
)]
pub(super) async fn find(
    State(admin): AdminState,
    Path(name): Path<String>,
) -> Result<Json<Option<String>>, Status> {
    let name: ShardName = name.parse().map_err(bad_request)?;
    let setup = admin.setup();
    let following = setup.kcp.as_ref().zip(admin.follower.as_ref());
    let (kcp, follower) =
        following.ok_or_else(|| Status::new(StatusCode::NOT_FOUND, "this gate does not follow kcp"))?;
    if kcp.shards_without_gate.contains(&name) {
        return Ok(Json(None));
    }
    let url = match kcp.gate_of(&name) {
        Some(id) => kcp.gates[id.0].origins[0].to_string(),
        None => follower.gates.check(&name, &setup.shards[0]).await.map_err(|error| {
            Status::new(
                StatusCode::SERVICE_UNAVAILABLE,
                format!("the gate of shard \"{name}\" cannot be found: {error:#}. {ADVICE}"),
            )
        })?,
    };
    Ok(Json(Some(url)))
}
