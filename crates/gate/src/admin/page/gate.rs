//! The page's section on the gate itself: shards, replicas, the follower and faults.

use api::{FollowerStatus, GateStatus, listed};
use axum::{Json, extract::State, response::Response};
use maud::{Markup, html};
use wire::{Status, duration::format_ms};

use super::{health, respond, table, text, warnings};
use crate::{
    admin::{AdminState, operations},
    layers::fault::{self, Faults},
};

/// The part of `/ui` about shards, replicas, the follower and faults. The markup may change.
#[utoipa::path(get, path = "/v1/ui/gate", operation_id = "getPageOnGate", security(("token" = [])), responses(
    (status = 200, description = "A part of the page", body = String, content_type = "text/html"),
    (status = 401, description = "The token is missing or wrong", body = Status),
))]
pub(in crate::admin) async fn section(State(admin): AdminState) -> Response {
    let Json(status) = operations::status(State(admin.clone())).await;
    respond(html! {
        section #shards { h2 { "Shards" } (shards(&status)) (warnings(&Vec::from_iter(status.routes.iter().map(|problem| problem.message.clone())))) (warnings(&status.reload_problems)) }
        @if !status.replicas.is_empty() { section #replicas { h2 { "Replicas" } (replicas(&status)) } }
        @if let Some(status) = &status.follower { section #follower { h2 { "Follower of kcp" } (follower(status)) } }
        @if let Some(registry) = &admin.faults { section #faults { h2 { "Active faults" } (faults(registry)) } }
        footer .muted {
            "shardgate " (status.version)
            @if let Some(store) = &status.store { ", replica " (store.replica) ". Open requests and faults are this replica's own" }
            "."
        }
    })
}

fn shards(status: &GateStatus) -> Markup {
    let shards = status.shards.iter().map(|shard| (shard, shard.kind.to_string()));
    let all = shards.chain(status.gates.iter().map(|gate| (gate, "gate".into())));
    let endpoints = all.flat_map(|(shard, kind)| {
        shard.endpoints.iter().map(move |endpoint| (shard, kind.clone(), endpoint))
    });
    let mut endpoints = Vec::from_iter(endpoints);
    endpoints.sort_by_key(|(.., endpoint)| endpoint.healthy);
    let rows = endpoints.into_iter().map(|(shard, kind, endpoint)| {
        let place = html! { (endpoint.url) @if let Some(address) = &endpoint.address { " (" (address) ")" } };
        let clusters =
            html! { (listed(&shard.clusters)) @if let Some(seal) = &shard.seal { " (it " (seal) ")" } };
        [
            text(&shard.name),
            text(kind),
            place,
            clusters,
            text(endpoint.connections),
            health(endpoint.problem.as_deref()),
        ]
    });
    table(["Shard", "Kind", "Endpoint", "Clusters", "Connections", "Health"], rows)
}

fn replicas(status: &GateStatus) -> Markup {
    let rows = status.replicas.iter().map(|replica| {
        let name = html! { (replica.name) @if replica.is_self { " (this)" } };
        [
            name,
            text(&replica.advertise),
            text(&replica.version),
            text(replica.acknowledged),
            text(listed(&replica.draining)),
            health(replica.trouble()),
        ]
    });
    html! {
        (table(["Replica", "Address", "Version", "Revision", "Draining", "Health"], rows))
        @for task in status.store.iter().flat_map(|store| &store.tasks) {
            @if let Some(problem) = &task.problem { p .warning { "The store's task " (task.name) " fails: " (problem) } }
        }
    }
}

fn follower(status: &FollowerStatus) -> Markup {
    let problem = status.problem.as_deref().or((!status.synced).then_some("has not reached kcp yet"));
    let behind = format_ms((status.behind_seconds * 1000.0) as u64);
    let row = [
        text(&status.shard),
        text(status.objects),
        text(behind),
        text(listed(&status.abandoned_clusters)),
        health(problem),
    ];
    html! {
        (table(["Shard", "Migrations known", "Behind by at most", "Abandoned clusters", "Health"], [row].into_iter()))
        (warnings(&status.warnings))
    }
}

fn faults(registry: &Faults) -> Markup {
    let all = registry.all();
    let active =
        Vec::from_iter(all.iter().filter(|fault| matches!(fault.state(), fault::FaultState::Active)));
    let rows = active.iter().map(|fault| {
        let (action, matcher) = fault.spec.describe();
        let (_, injected) = fault.counts();
        [
            text(&fault.name),
            text(action),
            text(matcher),
            text(injected),
            text(format_ms(fault.time_left().as_millis() as u64)),
        ]
    });
    table(["Name", "Action", "Match", "Injected", "Time left"], rows)
}
