//! `/v1/faults`.

use std::sync::Arc;

use axum::{
    Json,
    body::Body,
    extract::{FromRequestParts, Path, State},
    http::{StatusCode, request::Parts},
};
use wire::{FaultName, Status};

use super::{
    Admin, AdminState,
    input::{bad_request, read_json},
    json::{FaultList, FaultStatus},
};
use crate::layers::fault::{Fault, FaultRefusal, Faults, Spec};

/// List the faults, oldest first.
#[utoipa::path(get, path = "/v1/faults", operation_id = "listFaults", security(("token" = [])), responses(
    (status = 200, description = "With those that ran out in the last ten minutes", body = FaultList),
    (status = "4XX", description = "A bad token (401), or faults are not enabled (403)", body = Status),
))]
pub(super) async fn list(Enabled(faults): Enabled) -> Json<FaultList> {
    view_all(&faults.all())
}

/// End and remove every fault.
#[utoipa::path(delete, path = "/v1/faults", operation_id = "clearFaults", security(("token" = [])), responses(
    (status = 200, description = "The faults that were removed", body = FaultList),
    (status = "4XX", description = "A bad token (401), or faults are not enabled (403)", body = Status),
))]
pub(super) async fn clear(Enabled(faults): Enabled) -> Json<FaultList> {
    view_all(&faults.remove(|_| true))
}

/// Read a fault and its counts.
#[utoipa::path(get, path = "/v1/faults/{name}", operation_id = "getFault", security(("token" = [])),
    params(("name" = String, Path)),
    responses(
        (status = 200, description = "The fault", body = FaultStatus),
        (status = 404, description = "There is no such fault", body = Status),
        (status = "4XX", description = "A bad token (401) or name (400), or faults are not enabled (403)", body = Status),
    )
)]
pub(super) async fn get(Enabled(faults): Enabled, Name(name): Name) -> Result<Json<FaultStatus>, Status> {
    faults.get(&name).map(|fault| Json(view(&fault))).ok_or_else(|| missing(&name))
}

/// Add a fault.
///
/// Replaces a fault of the same name. The new fault has fresh counts and a fresh lifetime, and is the youngest.
#[utoipa::path(put, path = "/v1/faults/{name}", operation_id = "addFault", security(("token" = [])),
    params(("name" = String, Path)),
    request_body(content = Spec),
    responses(
        (status = 200, description = "The fault is in force", body = FaultStatus),
        (status = 422, description = "The fault cannot work", body = Status),
        (status = 409, description = "The gate has as many faults as it takes", body = Status),
        (status = "4XX", description = "A bad token (401) or request (400, 413), or faults are not enabled (403)", body = Status),
    )
)]
pub(super) async fn add(
    State(admin): AdminState,
    Enabled(faults): Enabled,
    Name(name): Name,
    body: Body,
) -> Result<Json<FaultStatus>, Status> {
    let spec: Spec = read_json(body).await?;
    match faults.add(name, spec, &admin.coordinator.snapshot()) {
        Ok(fault) => Ok(Json(view(&fault))),
        Err(refusal @ FaultRefusal::Invalid(_)) => {
            Err(Status::new(StatusCode::UNPROCESSABLE_ENTITY, refusal))
        }
        Err(refusal @ FaultRefusal::Full) => Err(Status::new(StatusCode::CONFLICT, refusal)),
    }
}

/// End and remove a fault.
#[utoipa::path(delete, path = "/v1/faults/{name}", operation_id = "removeFault", security(("token" = [])),
    params(("name" = String, Path)),
    responses(
        (status = 200, description = "The fault, with its last counts", body = FaultStatus),
        (status = 404, description = "There is no such fault", body = Status),
        (status = "4XX", description = "A bad token (401) or name (400), or faults are not enabled (403)", body = Status),
    )
)]
pub(super) async fn remove(Enabled(faults): Enabled, Name(name): Name) -> Result<Json<FaultStatus>, Status> {
    faults
        .remove(|fault| fault.name == name)
        .pop()
        .map(|fault| Json(view(&fault)))
        .ok_or_else(|| missing(&name))
}

/// Extracts the fault registry, or answers 403 if faults are not enabled.
pub(super) struct Enabled(Arc<Faults>);

impl FromRequestParts<Arc<Admin>> for Enabled {
    type Rejection = Status;

    async fn from_request_parts(_: &mut Parts, admin: &Arc<Admin>) -> Result<Self, Status> {
        let message =
            "faults are not enabled on this gate; set `faults: {enabled: true}` in its config and restart it";
        admin.faults.clone().map(Self).ok_or_else(|| Status::new(StatusCode::FORBIDDEN, message))
    }
}

/// Extracts the fault's name from the path.
pub(super) struct Name(FaultName);

impl<S: Send + Sync> FromRequestParts<S> for Name {
    type Rejection = Status;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Status> {
        let path = Path::<String>::from_request_parts(parts, state).await;
        path.map_err(|error| bad_request(error.body_text()))?.parse().map(Self).map_err(bad_request)
    }
}

fn missing(name: &FaultName) -> Status {
    Status::new(StatusCode::NOT_FOUND, format!("there is no fault \"{name}\""))
}

fn view_all(faults: &[Arc<Fault>]) -> Json<FaultList> {
    Json(FaultList { items: faults.iter().map(|fault| view(fault)).collect() })
}

fn view(fault: &Fault) -> FaultStatus {
    let (matched, injected) = fault.counts();
    FaultStatus {
        action: fault.action_key.into(),
        state: fault.state(),
        matched,
        injected,
        added_at: fault.added_at,
        seconds_left: fault.time_left().as_secs_f64().ceil() as u64,
        spec: fault.spec.clone(),
    }
}
