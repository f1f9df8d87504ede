//! Status, probes, metrics and the OpenAPI document.

use std::sync::Arc;

use api::{EndpointStatus, FollowerStatus, GateStatus, Phase, ShardStatus, StoreStatus, TaskStatus};
use axum::{
    Json,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
};
use futures_util::future::join_all;
use itertools::Itertools;
use wire::{ClusterName, ShardKind, Status, seal::Seal};

use super::{Admin, AdminState, places, replicas};
use crate::{
    layers::observe::{Gauges, ReplicaGauges},
    migration::BarrierCondition,
    upstream::{EndpointReport, SealAnswer},
};

/// Probe every shard, and say what is closed.
#[utoipa::path(get, path = "/v1/status", security(("token" = [])), responses(
    (status = 200, description = "Also when shards are unhealthy", body = GateStatus),
    (status = 401, description = "The admin token is missing or wrong", body = Status),
))]
pub(super) async fn status(State(admin): AdminState) -> Json<GateStatus> {
    let setup = admin.setup();
    let all = setup.shards.iter().chain(setup.kcp.iter().flat_map(|kcp| kcp.gates.iter()));
    let probes = join_all(all.clone().map(|shard| shard.probe_each()));
    let places = async {
        let seals = join_all(setup.shards.iter().map(|shard| shard.seal_now()));
        let (seals, _) = tokio::join!(seals, admin.catch_up());
        let snapshot = admin.coordinator.snapshot();
        // After a reload meanwhile, `seals` would not line up with the shards.
        let is_same_config = Arc::ptr_eq(&snapshot.setup, &setup);
        let routes = if is_same_config { places::problems(&snapshot, &seals).await } else { Vec::new() };
        (snapshot, seals, routes)
    };
    let (probes, replicas, (snapshot, seals, routes)) =
        tokio::join!(probes, replicas::describe_all(&admin), places);
    let mut seals = seals.into_iter();
    let open = admin.coordinator.traffic.live_totals();
    let clusters_by_shard = snapshot.topology.clusters.keys().into_group_map_by(|name| snapshot.route(name));
    let mut shards = all.zip(probes).map(|(shard, endpoints)| {
        let id = snapshot.topology.shard_id(&shard.name).filter(|_| shard.kind == ShardKind::Kubernetes);
        let clusters = id.and_then(|id| clusters_by_shard.get(&Some(id))).into_iter().flatten();
        let healthy = endpoints.iter().any(|endpoint| endpoint.is_healthy);
        ShardStatus {
            name: shard.name.clone(),
            kind: shard.kind,
            url: shard.origins[0].to_string(),
            healthy,
            problem: endpoints.iter().find_map(|endpoint| endpoint.problem.clone()).filter(|_| !healthy),
            seal: match seals.next() {
                Some(SealAnswer::Sealed(seal)) => Some(Seal::clone(&seal)),
                _ => None,
            },
            connections: endpoints.iter().map(|endpoint| endpoint.connections).sum(),
            clusters: clusters.copied().cloned().collect(),
            endpoints: endpoints.into_iter().map(describe_endpoint).collect(),
        }
    });
    let closed = snapshot.state.closed();
    Json(GateStatus {
        version: env!("CARGO_PKG_VERSION").into(),
        listen: admin.listen,
        cluster_addresses: snapshot.topology.listeners.clone(),
        routes,
        shards: shards.by_ref().take(setup.shards.len()).collect(),
        gates: shards.collect(),
        fenced_clusters: fenced_clusters(&admin),
        follower: follower(&admin),
        replicas,
        store: store(&admin),
        reload_problems: admin.reload_problems(),
        held_requests: open.held,
        closed_clusters: closed.map(|migration| migration.cluster.clone()).collect(),
        open_watches: open.watches,
        open_streams: open.streams,
        faults: admin
            .faults
            .as_ref()
            .map(|faults| faults.all().iter().filter(|f| !f.ended.is_cancelled()).count()),
    })
}

fn describe_endpoint(report: EndpointReport) -> EndpointStatus {
    let EndpointReport { url, address, is_healthy, problem, connections, .. } = report;
    EndpointStatus {
        url,
        address: address.map(|ip| ip.to_string()),
        healthy: is_healthy,
        problem,
        connections,
    }
}

/// Whether the process runs.
#[utoipa::path(get, path = "/livez", responses((status = 200, description = "It does", body = String)))]
pub(super) async fn livez() -> &'static str {
    "ok"
}

/// Whether the gate takes requests.
///
/// Shard health does not count: a gate that left its Service over one bad shard would cut off the healthy shards too.
#[utoipa::path(get, path = "/readyz", responses(
    (status = 200, description = "It does", body = String),
    (status = 503, description = "It is shutting down, or is a replica that is out of touch with its store", body = Status),
))]
pub(super) async fn readyz(State(admin): AdminState) -> Result<&'static str, Status> {
    let problem = match (admin.stopping.is_cancelled(), admin.coordinator.contact_period()) {
        (true, _) => "the gate is shutting down",
        (false, None) => "this replica is out of touch with its store",
        (false, Some(_)) => return Ok("ok"),
    };
    Err(Status::new(StatusCode::SERVICE_UNAVAILABLE, problem))
}

/// The same as `/livez`.
#[utoipa::path(get, path = "/healthz", responses((status = 200, description = "The process runs", body = String)))]
pub(super) async fn healthz() -> &'static str {
    livez().await
}

/// Prometheus metrics.
#[utoipa::path(get, path = "/metrics", responses(
    (status = 200, description = "OpenMetrics text", body = String, content_type = "application/openmetrics-text"),
))]
pub(super) async fn metrics(State(admin): AdminState) -> impl IntoResponse {
    let snapshot = admin.coordinator.snapshot();
    let open = admin.coordinator.traffic.live_totals();
    let phases = Vec::from_iter(snapshot.state.migrations.values().map(|migration| migration.phase));
    let in_phase = |phase| phases.iter().filter(|other| **other == phase).count();
    let page = admin.metrics.render(Gauges {
        open_watches: open.watches,
        open_streams: open.streams,
        outstanding_writes: open.writes,
        held_requests: open.held,
        paced_requests: snapshot.setup.pacers.iter().map(|pacer| pacer.waiting()).sum(),
        fenced_clusters: fenced_clusters(&admin).len(),
        buffer_memory_bytes: admin.limiter.budget.used(),
        connections: admin.limiter.connections(),
        reload_problems: admin.reload_problems().len(),
        tasks: admin.workers.tasks(),
        limits_reached: admin.limits_reached.counts(),
        follower: follower(&admin),
        replica: admin.replica.as_ref().zip(store(&admin)).map(|(replica, store)| ReplicaGauges {
            registered: replica.roster().members().len(),
            behind: replica
                .roster()
                .laggards(BarrierCondition { revision: store.revision, drained: None })
                .len(),
            with_other_topology: replica.roster().with_other_topology(&admin.coordinator.topology()).len(),
            store_behind_seconds: store.behind_seconds,
            store_failures: store.tasks.iter().map(|task| task.failures).sum(),
        }),
        faults: admin.faults.as_ref().map(|faults| (faults.injected.clone(), faults.active())),
        fence_memory_bytes: admin.setup().fence.memory_bytes(),
        migrations: Phase::ALL.map(|phase| (phase.to_string(), in_phase(phase))).into(),
        shards: snapshot
            .setup
            .shards
            .iter()
            .map(|shard| (shard.name.to_string(), shard.endpoints()))
            .collect(),
    });
    ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], page)
}

/// This document.
#[utoipa::path(get, path = "/openapi.json", responses((status = 200, description = "OpenAPI 3.1", body = Object)))]
pub(super) async fn openapi() -> impl IntoResponse {
    Json(super::document())
}

fn follower(admin: &Admin) -> Option<FollowerStatus> {
    let follower = admin.follower.as_ref()?;
    let snapshot = admin.coordinator.snapshot();
    let abandoned = snapshot
        .state
        .closed()
        .filter(|record| record.kcp.iter().flat_map(|kcp| kcp.claims.values()).any(|claim| claim.is_deleted));
    let report = follower.health.report();
    let kcp = snapshot.setup.kcp.as_ref()?;
    Some(FollowerStatus {
        shard: kcp.shard.to_string(),
        hold: kcp.hold,
        warnings: follower.warnings(),
        synced: report.has_synced(),
        behind_seconds: seconds(follower.health.behind()),
        problem: report.problem,
        failures: report.failures,
        objects: follower.objects(),
        abandoned_clusters: abandoned.map(|record| record.cluster.clone()).collect(),
    })
}

fn store(admin: &Admin) -> Option<StoreStatus> {
    let replica = admin.replica.as_ref()?;
    let tasks = replica.tasks.iter().map(|(name, health)| {
        let report = health.report();
        TaskStatus { name: (*name).into(), problem: report.problem, failures: report.failures }
    });
    Some(StoreStatus {
        replica: replica.name().into(),
        object: replica.state_object(),
        revision: admin.coordinator.revision(),
        behind_seconds: seconds(replica.tasks[0].1.behind()),
        tasks: tasks.collect(),
    })
}

fn seconds(duration: std::time::Duration) -> f64 {
    duration.as_millis() as f64 / 1000.0
}

fn fenced_clusters(admin: &Admin) -> Vec<ClusterName> {
    let snapshot = admin.coordinator.snapshot();
    let now = jiff::Timestamp::now();
    let fenced = snapshot
        .state
        .migrations
        .values()
        .filter(|m| m.fenced_until(&snapshot.setup.settings, now).is_some());
    fenced.map(|migration| migration.cluster.clone()).collect()
}
