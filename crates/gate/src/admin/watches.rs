//! The calls by which a mover prepares a cluster's watches for a handover, and reports the rewrite that follows it.

use api::{ConfirmRequest, ConfirmedWatches, MigrationStatus, RewriteRequest};
use axum::{Json, body::Body, extract::State, response::Response};
use futures_util::future::OptionFuture;
use serde_json::json;
use wire::Status;

use super::{
    AdminState,
    input::{bad_request, read_json},
    json::ConfirmQuestion,
    migrations::{Target, respond},
};
use crate::migration::{carry::confirm_watches, state::Action};

/// Prove that a cluster's open watches have had every event up to a revision.
///
/// It takes up to 10 s, and disturbs no watch. A later finish then carries those of unchanged resources at once.
#[utoipa::path(post, path = "/v1/clusters/{cluster}/watches/confirm", operation_id = "confirmWatches", security(("token" = [])),
    params(("cluster" = String, Path, description = "A cluster's name, or a workspace path that the gate can resolve")),
    request_body = ConfirmRequest,
    responses(
        (status = 200, description = "Over the replicas that have answered", body = ConfirmedWatches),
        (status = "4XX", description = "A bad token (401), request (400, 413, 422) or workspace path (404)", body = Status),
    )
)]
pub(super) async fn confirm(
    State(admin): AdminState,
    target: Target,
    body: Body,
) -> Result<Json<ConfirmedWatches>, Status> {
    let ConfirmRequest { revision } = read_json(body).await?;
    let cluster = target.name(&admin)?;
    let question = json!(ConfirmQuestion { cluster: Some(cluster.clone()), revision }).to_string();
    let peers = admin
        .replica
        .as_ref()
        .map(|replica| replica.peers.have_each_work("/v1/peer/watches/confirm", question.into()));
    let (own, others) =
        tokio::join!(confirm_watches(&admin.coordinator, &cluster, revision), OptionFuture::from(peers));
    Ok(Json(others.into_iter().flatten().fold(own, |sum, more: ConfirmedWatches| ConfirmedWatches {
        open: sum.open.saturating_add(more.open),
        confirmed: sum.confirmed.saturating_add(more.confirmed),
    })))
}

/// Between replicas: confirm the watches of this replica alone.
#[utoipa::path(post, path = "/v1/peer/watches/confirm", operation_id = "askPeerToConfirmWatches", security(("token" = [])),
    request_body = ConfirmQuestion,
    responses(
        (status = 200, description = "The answer", body = ConfirmedWatches),
        (status = "4XX", description = "A bad token (401) or request (400, 413, 422)", body = Status),
    )
)]
pub(super) async fn confirm_own(
    State(admin): AdminState,
    body: Body,
) -> Result<Json<ConfirmedWatches>, Status> {
    let ConfirmQuestion { cluster, revision } = read_json(body).await?;
    let cluster = cluster.ok_or_else(|| bad_request("name the cluster"))?;
    Ok(Json(confirm_watches(&admin.coordinator, &cluster, revision).await))
}

/// Report the rewrite that follows a finish with a handover.
///
/// After `Failed`, or 12 s without a report before `Done`, every client of the cluster must list again.
#[utoipa::path(post, path = "/v1/migrations/{cluster}/rewrite", operation_id = "reportRewrite", security(("token" = [])),
    params(("cluster" = String, Path, description = "A cluster's name, or a workspace path that the gate can resolve")),
    request_body = RewriteRequest,
    responses(
        (status = 200, description = "The report is stored", body = MigrationStatus, headers(("ETag" = String))),
        (status = 409, description = "The migration is another owner's, or awaits no rewrite", body = Status),
        (status = "4XX", description = "A bad token (401), request (400, 413, 422) or cluster (404)", body = Status),
        (status = 500, description = "The change could not be stored", body = Status),
        (status = 503, description = "The replicas' store did not answer; repeat the call", body = Status),
    )
)]
pub(super) async fn report_rewrite(
    State(admin): AdminState,
    target: Target,
    body: Body,
) -> Result<Response, Status> {
    let RewriteRequest { owner, state } = read_json(body).await?;
    let record = target.execute(&admin, owner, Action::Rewrite(state)).await?;
    Ok(respond(&admin, &record, Vec::new()))
}
