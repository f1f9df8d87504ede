//! The history of migrations and the report of one, over all replicas.

use api::{HistoryItem, HistoryList, MigrationReport};
use axum::{
    Json,
    body::Body,
    extract::{Query, State, rejection::QueryRejection},
};
use jiff::Timestamp;
use serde::Deserialize;
use utoipa::IntoParams;
use wire::{ClusterName, Status};

use super::{
    Admin, AdminState, READ_TIMEOUT, arrivals,
    input::{bad_request, read_json},
    json::ClusterQuestion,
    migrations::Target,
    report::{history_item, migration_report},
};
use crate::{
    activity::history::{Entry, merged},
    migration::state::Refusal,
};

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct ReportParameters {
    /// 1 is the migration before the latest, and so on. Default: 0.
    earlier: Option<usize>,
    /// The migration's `id`, in place of `earlier`.
    id: Option<String>,
}

/// One of a cluster's migrations.
pub(super) enum Which {
    /// Counted back from the latest.
    Earlier(usize),
    Id(String),
}

/// What all replicas know of one cluster's migrations, latest first.
pub(super) struct ClusterHistory {
    cluster: ClusterName,
    entries: Vec<Entry>,
    warnings: Vec<String>,
}

/// List the latest migrations of all clusters, with who began and ended each.
#[utoipa::path(get, path = "/v1/history", operation_id = "listHistory", security(("token" = [])), responses(
    (status = 200, description = "At most 500", body = HistoryList),
    (status = 401, description = "The admin token is missing or wrong", body = Status),
))]
pub(super) async fn list(State(admin): AdminState) -> Json<HistoryList> {
    Json(items(&admin, None).await)
}

/// List the latest migrations of one cluster.
#[utoipa::path(get, path = "/v1/clusters/{cluster}/history", operation_id = "listClusterHistory", security(("token" = [])),
    params(("cluster" = String, Path, description = "A cluster's name, or a workspace path that the gate can resolve")),
    responses(
        (status = 200, description = "Those that the history still has", body = HistoryList),
        (status = "4XX", description = "A bad token (401), name (400) or workspace path (404)", body = Status),
    )
)]
pub(super) async fn of_cluster(
    State(admin): AdminState,
    target: Target,
) -> Result<Json<HistoryList>, Status> {
    Ok(Json(items(&admin, Some(&target.name(&admin)?)).await))
}

/// Say what a cluster's latest migration, or an earlier one, did to requests and watchers.
#[utoipa::path(get, path = "/v1/clusters/{cluster}/report", operation_id = "getReport", security(("token" = [])),
    params(
        ("cluster" = String, Path, description = "A cluster's name, or a workspace path that the gate can resolve"),
        ReportParameters,
    ),
    responses(
        (status = 200, description = "Over all replicas, also while the migration runs", body = MigrationReport),
        (status = 404, description = "The history has no such migration", body = Status),
        (status = "4XX", description = "A bad token (401) or request (400)", body = Status),
    )
)]
pub(super) async fn report(
    State(admin): AdminState,
    target: Target,
    query: Result<Query<ReportParameters>, QueryRejection>,
) -> Result<Json<MigrationReport>, Status> {
    let Query(ReportParameters { earlier, id }) = query.map_err(|error| bad_request(error.body_text()))?;
    let which = match (earlier, id) {
        (Some(_), Some(_)) => return Err(bad_request("give `earlier` or `id`, not both")),
        (None, Some(id)) => Which::Id(id),
        (earlier, None) => Which::Earlier(earlier.unwrap_or(0)),
    };
    let history = ClusterHistory::read(&admin, &target.name(&admin)?).await;
    Ok(Json(history.report(&admin, &which).await?))
}

/// Between replicas: the history entries that this replica has in memory.
#[utoipa::path(post, path = "/v1/peer/history", operation_id = "askPeerAboutHistory", security(("token" = [])),
    request_body = ClusterQuestion,
    responses(
        (status = 200, description = "Entries in the stored format", body = Vec<Object>),
        (status = "4XX", description = "A bad token (401) or request (400, 413, 422)", body = Status),
    )
)]
pub(super) async fn own(State(admin): AdminState, body: Body) -> Result<Json<Vec<Entry>>, Status> {
    let ClusterQuestion { cluster } = read_json(body).await?;
    Ok(Json(admin.activity.history.in_memory(cluster.as_ref())))
}

pub(super) async fn items(admin: &Admin, cluster: Option<&ClusterName>) -> HistoryList {
    let (entries, warnings) = entries(admin, cluster).await;
    let now = Timestamp::now();
    HistoryList { items: entries.iter().map(|entry| history_item(entry, now)).collect(), warnings }
}

impl ClusterHistory {
    pub(super) async fn read(admin: &Admin, cluster: &ClusterName) -> Self {
        let (entries, warnings) = entries(admin, Some(cluster)).await;
        Self { cluster: cluster.clone(), entries, warnings }
    }

    pub(super) fn items(&self) -> Vec<HistoryItem> {
        let now = Timestamp::now();
        self.entries.iter().map(|entry| history_item(entry, now)).collect()
    }

    pub(super) async fn report(self, admin: &Admin, which: &Which) -> Result<MigrationReport, Refusal> {
        let Self { cluster, entries, warnings } = self;
        let message = match (which, entries.len()) {
            (Which::Id(id), _) => format!("the history has no migration {id:?} of cluster \"{cluster}\""),
            (_, 0) => format!("the history has no migration of cluster \"{cluster}\""),
            (_, count) => {
                format!("for cluster \"{cluster}\", the history goes back only to `earlier` {}", count - 1)
            }
        };
        let entry = match which {
            Which::Earlier(count) => entries.into_iter().nth(*count),
            Which::Id(id) => entries.into_iter().find(|entry| entry.id().eq_ignore_ascii_case(id.trim())),
        };
        let Some(entry) = entry else {
            return Err(Refusal::NotFound([vec![message], warnings].concat().join("; ")));
        };
        let setup = admin.setup();
        let kcp = setup.kcp.as_ref();
        let mut report = migration_report(entry, kcp.map(|kcp| &kcp.shard), warnings, Timestamp::now());
        if let Some((shard, gate)) =
            report.watchers_return_at.as_ref().and_then(|shard| kcp?.gate_admins.get_key_value(shard))
        {
            arrivals::add(&mut report, shard, gate).await;
        }
        Ok(report)
    }
}

/// Merges the stored history with each replica's entries in memory. Also returns warnings about missing parts.
async fn entries(admin: &Admin, cluster: Option<&ClusterName>) -> (Vec<Entry>, Vec<String>) {
    let history = &admin.activity.history;
    let (mut warnings, stored, (of_peers, silent)) = tokio::join!(
        admin.catch_up(),
        tokio::time::timeout(READ_TIMEOUT, history.stored()),
        admin.ask_peers::<Vec<Entry>>("/v1/peer/history", cluster),
    );
    let stored = stored
        .unwrap_or_else(|_| Err(anyhow::anyhow!("no answer within {READ_TIMEOUT:?}")))
        .unwrap_or_else(|cause| {
            warnings.push(format!(
                "earlier migrations are missing, because the history cannot be read: {cause:#}"
            ));
            Vec::new()
        });
    warnings.extend(silent);
    // Add the cluster's latest migration from the state, because the history may have dropped its entry.
    let record = cluster
        .and_then(|cluster| Some(Entry::of(admin.coordinator.snapshot().state.migrations.get(cluster)?)));
    let parts = stored
        .into_iter()
        .chain(of_peers.into_iter().flatten())
        .chain(history.in_memory(cluster))
        .chain(record);
    (merged(parts.filter(|entry| cluster.is_none_or(|cluster| entry.cluster == *cluster))), warnings)
}
