//! `/v1/migrations`.

use std::{collections::HashMap, sync::Arc};

use api::{FinishRequest, MigrationList, MigrationStatus, Owner, StartRequest};
use axum::{
    Json,
    body::Body,
    extract::{FromRequestParts, Path, Query, State, rejection::QueryRejection},
    http::{
        Method, StatusCode,
        header::{ETAG, IF_MATCH, IF_NONE_MATCH},
        request::Parts,
    },
    response::{IntoResponse, Response},
};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use wire::{ClusterName, Status, WorkspacePath, duration, headers};

use super::{
    Admin, AdminState, destination,
    input::{bad_request, read_flag, read_floor, read_json},
    json::{EndParameters, FinishParameters},
    replicas, unknown_writes,
};
use crate::migration::{
    Actor, ChangeError, barrier,
    state::{Action, Command, FinishOptions, Migration, Precondition, Refusal, StartOptions},
    traffic::LiveCounts,
};

/// List every cluster's latest migration.
#[utoipa::path(get, path = "/v1/migrations", operation_id = "listMigrations", security(("token" = [])), responses(
    (status = 200, description = "By cluster name", body = MigrationList),
    (status = 401, description = "The admin token is missing or wrong", body = Status),
))]
pub(super) async fn list(State(admin): AdminState) -> Json<MigrationList> {
    let warnings = admin.catch_up().await;
    let snapshot = admin.coordinator.snapshot();
    let counts = admin.coordinator.live_counts();
    Json(MigrationList {
        items: snapshot.state.migrations.values().map(|record| view(&admin, record, &counts)).collect(),
        warnings,
    })
}

/// Read a cluster's latest migration.
#[utoipa::path(get, path = "/v1/migrations/{cluster}", operation_id = "getMigration", security(("token" = [])),
    params(("cluster" = String, Path, description = "A cluster's name, or a workspace path that the gate can resolve")),
    responses(
        (status = 200, description = "The migration", body = MigrationStatus, headers(("ETag" = String))),
        (status = 404, description = "The cluster has had no migration", body = Status),
        (status = "4XX", description = "A bad token (401) or name (400)", body = Status),
    )
)]
pub(super) async fn get(State(admin): AdminState, target: Target) -> Result<Response, Status> {
    let warnings = admin.catch_up().await;
    let snapshot = admin.coordinator.snapshot();
    Ok(respond(&admin, snapshot.migration(&target.cluster)?, warnings))
}

/// Close a cluster.
///
/// Returns once every write admitted earlier has its answer, so that the data may be copied. Repeating the call is harmless.
#[utoipa::path(put, path = "/v1/migrations/{cluster}", operation_id = "startMigration", security(("token" = [])),
    params(
        ("cluster" = String, Path, description = "A cluster's name, or a workspace path that the gate can resolve"),
        ("If-Match" = Option<String>, Header, description = "Only if the latest migration has this ETag"),
        ("If-None-Match" = Option<String>, Header, description = "`*`: only if the cluster has no migration"),
    ),
    request_body(content = Option<StartRequest>),
    responses(
        (status = 200, description = "The cluster is Migrating", body = MigrationStatus, headers(("ETag" = String))),
        (status = 504, description = "It is still Draining after drainTimeout, and stays closed", body = Status),
        (status = 409, description = "Another owner or destination holds the cluster", body = Status),
        (status = 412, description = "If-Match does not match", body = Status),
        (status = "4XX", description = "A bad token (401), request (400, 413, 422) or cluster (404)", body = Status),
        (status = 500, description = "The change could not be stored", body = Status),
        (status = 503, description = "The replicas' store did not answer; repeat the call", body = Status),
    )
)]
pub(super) async fn start(
    State(admin): AdminState,
    target: Target,
    parts: Parts,
    body: Body,
) -> Result<Response, Status> {
    // Ignoring `?owner=` would start the migration under another owner than the caller meant.
    if parts.uri.query().is_some_and(|query| !query.is_empty()) {
        return Err(bad_request("a start takes no query; put owner and destination in the JSON body"));
    }
    let StartRequest { owner, destination, paths, hold, fence, deadline, keep_watches } =
        read_json(body).await?;
    if deadline.is_some_and(|deadline| deadline.is_zero()) {
        return Err(Status::new(
            StatusCode::UNPROCESSABLE_ENTITY,
            "deadline: give a time above zero, or leave it out",
        ));
    }
    let options = StartOptions {
        destination,
        paths: paths.unwrap_or_default(),
        hold,
        fence,
        deadline,
        keeps_watches: keep_watches,
    };
    let started = target.execute(&admin, owner, Action::Start(options)).await?;
    let drained = barrier::drained(&admin.coordinator, &started, admin.setup().settings.drain_timeout);
    let active = admin.coordinator.snapshot();
    let (migration, (seen, mut warnings), about_destination, unsaved) = tokio::join!(
        drained,
        replicas::probe_peers(&admin),
        destination::warnings(&active, &started),
        save_history(&admin, Some(&started))
    );
    let migration = migration?;
    warnings.extend(about_destination.into_iter().chain(unsaved));
    warnings.extend(admin.admission.gaps.warnings(&admin.coordinator.snapshot(), &migration, seen));
    let unknown_writes = unknown_writes::on_all_replicas(&admin, &migration.cluster).await;
    warnings.extend(unknown_writes::warnings(unknown_writes));
    let view = view(&admin, &migration, &admin.coordinator.live_counts());
    let view = MigrationStatus { warnings, unknown_writes: unknown_writes.count, ..view };
    Ok(([(ETAG, migration.etag())], Json(view)).into_response())
}

/// Reopen a cluster on its destination.
#[utoipa::path(post, path = "/v1/migrations/{cluster}/finish", operation_id = "finishMigration", security(("token" = [])),
    params(
        ("cluster" = String, Path, description = "A cluster's name, or a workspace path that the gate can resolve"),
        ("If-Match" = Option<String>, Header, description = "Only if the migration has this ETag"),
        FinishParameters,
    ),
    request_body(content = Option<FinishRequest>),
    responses(
        (status = 200, description = "The cluster is open", body = MigrationStatus, headers(("ETag" = String))),
        (status = 504, description = "A replica has not acknowledged the change or, with a hold, the end of the drain", body = Status),
        (status = 409, description = "The migration is another owner's, in another phase or past its deadline", body = Status),
        (status = 412, description = "If-Match does not match", body = Status),
        (status = "4XX", description = "A bad token (401), request (400, 413, 422) or cluster (404)", body = Status),
        (status = 500, description = "The change could not be stored", body = Status),
        (status = 503, description = "The replicas' store did not answer; repeat the call", body = Status),
    )
)]
pub(super) async fn finish(
    State(admin): AdminState,
    target: Target,
    query: Result<Query<FinishParameters>, QueryRejection>,
    body: Body,
) -> Result<Response, Status> {
    let FinishParameters { owner, force, floor, exempt_groups, exempt_resources, keep_fence } =
        read_query(query).map_err(bad_request)?;
    let FinishRequest { handover } = read_body_beside_query(body, &["handover"]).await?;
    let force = read_flag("force", force).map_err(bad_request)?;
    let keeps_fence = read_flag("keepFence", keep_fence).map_err(bad_request)?;
    let floor = read_floor(floor, exempt_groups, exempt_resources).map_err(bad_request)?;
    admin.coordinator.refresh().await.map_err(|cause| ChangeError::Unavailable(format!("{cause:#}")))?;
    let before = admin.coordinator.snapshot();
    let earlier = before.migration(&target.cluster).ok();
    if let Some(closed) = earlier {
        barrier::reads_stopped(&admin.coordinator, closed, before.setup.settings.drain_timeout).await?;
    }
    let ended = target
        .execute(&admin, owner, Action::Finish(FinishOptions { force, floor, keeps_fence, handover }))
        .await?;
    let reopened = barrier::reopened(&admin.coordinator, &ended, admin.setup().settings.drain_timeout);
    let (reopened, mut warnings, unsaved) =
        tokio::join!(reopened, destination::warnings(&before, &ended), save_history(&admin, earlier));
    reopened?;
    warnings.extend(unsaved);
    warnings.extend(earlier.and_then(|earlier| destination::dropped_floor(earlier, &ended)));
    Ok(respond(&admin, &ended, warnings))
}

/// Reopen a cluster on its origin.
#[utoipa::path(delete, path = "/v1/migrations/{cluster}", operation_id = "abortMigration", security(("token" = [])),
    params(
        ("cluster" = String, Path, description = "A cluster's name, or a workspace path that the gate can resolve"),
        ("If-Match" = Option<String>, Header, description = "Only if the migration has this ETag"),
        EndParameters,
    ),
    responses(
        (status = 200, description = "The cluster is open", body = MigrationStatus, headers(("ETag" = String))),
        (status = 504, description = "The change is stored, but a replica has not acknowledged it", body = Status),
        (status = 409, description = "The migration is another owner's, or has completed", body = Status),
        (status = 412, description = "If-Match does not match", body = Status),
        (status = "4XX", description = "A bad token (401), request (400) or cluster (404)", body = Status),
        (status = 500, description = "The change could not be stored", body = Status),
        (status = 503, description = "The replicas' store did not answer; repeat the call", body = Status),
    )
)]
pub(super) async fn abort(
    State(admin): AdminState,
    target: Target,
    query: Result<Query<EndParameters>, QueryRejection>,
    body: Body,
) -> Result<Response, Status> {
    let EndParameters { owner, force } = read_query(query).map_err(bad_request)?;
    read_body_beside_query::<serde_json::Value>(body, &[]).await?;
    let force = read_flag("force", force).map_err(bad_request)?;
    let ended = target.execute(&admin, owner, Action::Abort { force }).await?;
    let reopened = barrier::reopened(&admin.coordinator, &ended, admin.setup().settings.drain_timeout);
    let (reopened, unsaved) = tokio::join!(reopened, save_history(&admin, None));
    reopened?;
    Ok(respond(&admin, &ended, Vec::from_iter(unsaved)))
}

/// Waits until the history has stored who made the call, and returns a warning if that fails. A migration with a
/// deadline has no time to spare, so its history is left to the background task.
async fn save_history(admin: &Admin, closed: Option<&Arc<Migration>>) -> Option<String> {
    match closed.and_then(|closed| closed.deadline) {
        Some(_) => None,
        None => admin.activity.history.save().await.err(),
    }
}

fn read_query<T>(query: Result<Query<T>, QueryRejection>) -> Result<T, String> {
    query.map(|Query(parameters)| parameters).map_err(|error| error.body_text())
}

/// The body of a call that has its other parameters in the query.
async fn read_body_beside_query<T: DeserializeOwned>(body: Body, fields: &[&str]) -> Result<T, Status> {
    let body: serde_json::Map<_, _> = read_json(body).await?;
    if let Some(other) = body.keys().find(|key| !fields.contains(&key.as_str())) {
        return Err(bad_request(format!(
            "this call takes no {other:?} in a body; put owner and force in the query"
        )));
    }
    serde_path_to_error::deserialize(body)
        .map_err(|error| Status::new(StatusCode::UNPROCESSABLE_ENTITY, error))
}

/// Extracts what every call about one cluster carries: the cluster, `If-Match`, and the caller.
pub(super) struct Target {
    pub(super) cluster: WorkspacePath,
    precondition: Precondition,
    actor: Actor,
}

impl FromRequestParts<Arc<Admin>> for Target {
    type Rejection = Status;

    async fn from_request_parts(parts: &mut Parts, admin: &Arc<Admin>) -> Result<Self, Status> {
        let path = Path::<String>::from_request_parts(parts, admin).await;
        let cluster = path.map_err(|error| bad_request(error.body_text()))?.parse().map_err(bad_request)?;
        let cluster = admin
            .coordinator
            .snapshot()
            .look_up(&cluster, parts.method == Method::PUT)
            .await
            .unwrap_or(cluster);
        let precondition = match parts.headers.contains_key(IF_MATCH) {
            true => Precondition::ETags(headers::items(&parts.headers, &IF_MATCH).map(Into::into).collect()),
            false if parts.headers.get(IF_NONE_MATCH).is_some_and(|tags| tags == "*") => Precondition::Absent,
            false => Precondition::None,
        };
        let actor = parts
            .extensions
            .remove()
            .ok_or_else(|| Status::new(StatusCode::UNAUTHORIZED, "the caller is unknown"))?;
        Ok(Self { cluster, precondition, actor })
    }
}

impl Target {
    pub(super) fn name(&self, admin: &Admin) -> Result<ClusterName, Refusal> {
        let path = &self.cluster;
        let unknown = || Refusal::NotFound(format!("the gate cannot tell which cluster \"{path}\" names"));
        admin.coordinator.snapshot().resolve(path).ok_or_else(unknown)
    }

    pub(super) async fn execute(
        self,
        admin: &Admin,
        owner: Option<Owner>,
        action: Action,
    ) -> Result<Arc<Migration>, Status> {
        let Self { cluster, precondition, actor } = self;
        let command = Command { cluster, owner: owner.unwrap_or_default(), precondition, action };
        Ok(admin.coordinator.execute(command, actor).await?)
    }
}

impl From<ChangeError> for Status {
    fn from(error: ChangeError) -> Self {
        match error {
            ChangeError::Refused(refusal) => refusal.into(),
            ChangeError::Failed(_) | ChangeError::DrainNotStored { .. } => {
                Self::new(StatusCode::INTERNAL_SERVER_ERROR, error)
            }
            ChangeError::Unavailable(_) | ChangeError::Unconfirmed(_) => {
                Self::new(StatusCode::SERVICE_UNAVAILABLE, error)
            }
            ChangeError::StillDraining { .. }
            | ChangeError::StillReading { .. }
            | ChangeError::DrainUnacknowledged { .. }
            | ChangeError::EndUnacknowledged { .. } => Self::new(StatusCode::GATEWAY_TIMEOUT, error),
        }
    }
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        let code = match refusal {
            Refusal::Invalid(_) => StatusCode::UNPROCESSABLE_ENTITY,
            Refusal::NotFound(_) => StatusCode::NOT_FOUND,
            Refusal::Conflict(_) => StatusCode::CONFLICT,
            Refusal::PreconditionFailed(_) => StatusCode::PRECONDITION_FAILED,
        };
        Self::new(code, refusal)
    }
}

pub(super) fn respond(admin: &Admin, record: &Migration, warnings: Vec<String>) -> Response {
    let view = MigrationStatus { warnings, ..view(admin, record, &admin.coordinator.live_counts()) };
    ([(ETAG, record.etag())], Json(view)).into_response()
}

fn view(admin: &Admin, record: &Migration, counts: &HashMap<ClusterName, LiveCounts>) -> MigrationStatus {
    let counts = counts.get(&record.cluster).copied().unwrap_or_default();
    let setup = admin.setup();
    let settings = &setup.settings;
    let (origin, destination) = record.shards();
    MigrationStatus {
        id: record.id(),
        cluster: record.cluster.clone(),
        phase: record.phase,
        owner: record.owner.as_str().into(),
        origin,
        destination,
        route: record.route().clone(),
        paths: record.paths.clone(),
        revision: record.revision,
        started_at: record.started_at,
        ended_at: record.ended_at,
        hold: duration::format(record.hold_under(settings)),
        fence: duration::format(record.fence_under(settings)),
        fenced_until: record.fenced_until(settings, Timestamp::now()),
        aborts_at: record.aborts_at(),
        relists_at: record.relists_at(),
        floor: record.floor.as_ref().map(|floor| floor.revision),
        exempt_groups: record.floor.iter().flat_map(|floor| floor.exempt_groups.clone()).collect(),
        exempt_resources: record.floor.iter().flat_map(|floor| floor.exempt_resources.clone()).collect(),
        outstanding_writes: counts.writes,
        held_requests: counts.held,
        open_watches: counts.watches,
        open_streams: counts.streams,
        kcp_migrations: record
            .kcp
            .iter()
            .flat_map(|kcp| kcp.claims.values())
            .map(|c| c.name.clone())
            .collect(),
        unknown_writes: 0,
        warnings: Vec::new(),
    }
}
