//! The page's parts about the gate itself: its health at the top, and shards, replicas, the follower and faults below.

use std::sync::Arc;

use api::{FollowerStatus, GateStatus, RouteProblemKind, ShardStatus, listed};
use axum::{Json, extract::State, response::Response};
use itertools::Itertools;
use maud::{Markup, html};
use wire::{Status, duration::format_ms};

use super::{
    Address,
    parts::{List, facts, link, prose, some_of, text, warnings},
    respond,
};
use crate::{
    admin::{AdminState, operations},
    layers::fault::Fault,
};

/// The parts of `/ui` about health, shards, replicas, the follower and faults. The markup may change.
#[utoipa::path(get, path = "/v1/ui/gate", operation_id = "getPageOnGate", security(("token" = [])),
    params(Address),
    responses(
        (status = 200, description = "Parts of the page", body = String, content_type = "text/html"),
        (status = "4XX", description = "A bad token (401) or request (400)", body = Status),
    )
)]
pub(in crate::admin) async fn parts(State(admin): AdminState, address: Address) -> Response {
    let Json(status) = operations::status(State(admin.clone())).await;
    let faults = admin.active_faults();
    let address = &address;
    respond(html! {
        (health(&status, &faults, address))
        div #details {
            section #shards { h2 { "Shards" } (shards(&status, address)) }
            @if !status.replicas.is_empty() { section #replicas { h2 { "Replicas" } (replicas(&status, address)) } }
            @if let Some(status) = &status.follower { section #follower { h2 { "Follower of kcp" } (follower(status)) } }
            @if !faults.is_empty() { section #faults { h2 { "Active faults" } (fault_list(&faults, address)) } }
            footer #version .muted {
                "shardgate " (status.version)
                @if let Some(store) = &status.store { ", replica " (store.replica) ". Counts of open requests are this replica's own" }
                "."
            }
        }
    })
}

/// The banner. The script puts its `data-title` in the tab's title.
fn health(status: &GateStatus, faults: &[Arc<Fault>], address: &Address) -> Markup {
    let problems = status.problems();
    let own = faults.iter().map(|fault| {
        let (action, matcher) = fault.spec.describe();
        (
            format!("fault {}", fault.name),
            format!("fault \"{}\" is active: {action}, for {matcher}", fault.name),
        )
    });
    let others = status.replicas.iter().filter(|replica| !replica.is_self && replica.active_faults > 0).map(
        |replica| {
            let name = &replica.name;
            (
                format!("faults on {name}"),
                format!("active faults on replica \"{name}\": {}", replica.active_faults),
            )
        },
    );
    let (fault_names, fault_lines): (Vec<_>, Vec<_>) = own.chain(others).unzip();
    let unhealthy = Vec::from_iter(problems.iter().map(|problem| &problem.part).unique());
    let title = [
        (!unhealthy.is_empty()).then(|| format!("Unhealthy: {}", listed(&unhealthy))),
        (!fault_names.is_empty()).then(|| format!("Active: {}", listed(&fault_names))),
    ];
    let title = title.into_iter().flatten().reduce(|all, more| format!("{all}. {more}"));
    let tone = match (problems.is_empty(), fault_lines.is_empty()) {
        (false, _) => "failing",
        (true, false) => "faulty",
        (true, true) => "healthy",
    };
    let lines = |name, all: Vec<&String>| {
        let list = List { name, short: 4, address };
        html! { @for line in all.iter().take(list.shown()) { p #(list.row_id(line)) { (prose(line)) } } (list.footer(all.len())) }
    };
    html! {
        div #health .(tone) data-title=(title.as_deref().unwrap_or("Healthy")) {
            h2 { (title.as_deref().unwrap_or("Healthy")) }
            (lines("problems", problems.iter().map(|problem| &problem.message).collect()))
            (lines("active", fault_lines.iter().collect()))
        }
    }
}

fn shards(status: &GateStatus, address: &Address) -> Markup {
    let shards = status.shards.iter().map(|shard| (shard, false));
    let all = shards.chain(status.gates.iter().map(|gate| (gate, true)));
    let endpoints =
        all.flat_map(|(shard, is_gate)| shard.endpoints.iter().map(move |each| (shard, is_gate, each)));
    let rows =
        endpoints.sorted_by_key(|(.., endpoint)| endpoint.healthy).map(|(shard, is_gate, endpoint)| {
            let cells = [
                if is_gate { text(&shard.name) } else { link_to_clusters(shard) },
                if is_gate { text("gate") } else { text(shard.kind) },
                text(endpoint.place()),
                text(endpoint.connections),
                match &shard.seal {
                    Some(seal) if endpoint.healthy => prose(&format!("it {seal}")),
                    _ => verdict(endpoint.problem.as_deref()),
                },
            ];
            ((&shard.name, is_gate, endpoint.place()), cells)
        });
    let advice =
        Vec::from_iter(status.routes.iter().filter(|route| route.kind == RouteProblemKind::ConfigOutOfDate));
    let advice_list = List { name: "advice", short: 4, address };
    html! {
        (List { name: "shards", short: 20, address }.table(["Shard", "Kind", "Endpoint", "Connections", "Health"], rows))
        (warnings(advice.iter().take(advice_list.shown()).map(|route| &route.message)))
        (advice_list.footer(advice.len()))
    }
}

fn link_to_clusters(shard: &ShardStatus) -> Markup {
    link(&Address { shard: shard.name.to_string(), ..Address::default() }, &shard.name)
}

fn replicas(status: &GateStatus, address: &Address) -> Markup {
    let rows = status.replicas.iter().map(|replica| {
        let cells = [
            html! { (replica.name) @if replica.is_self { " (this)" } },
            text(&replica.advertise),
            text(&replica.version),
            text(replica.acknowledged),
            some_of(&replica.draining),
            verdict(replica.trouble()),
        ];
        (&replica.name, cells)
    });
    let columns = ["Replica", "Address", "Version", "Revision", "Draining", "Health"];
    List { name: "replicas", short: 20, address }.table(columns, rows)
}

fn follower(status: &FollowerStatus) -> Markup {
    let all = [
        ("Shard", text(&status.shard)),
        ("Migrations known", text(status.objects)),
        ("Behind by at most", text(format_ms((status.behind_seconds * 1000.0) as u64))),
        ("Health", verdict(status.trouble().as_deref())),
    ];
    html! { (facts(all)) (warnings(&status.warnings)) }
}

fn fault_list(faults: &[Arc<Fault>], address: &Address) -> Markup {
    let rows = faults.iter().map(|fault| {
        let (action, matcher) = fault.spec.describe();
        let (_, injected) = fault.counts();
        let time_left = format_ms(fault.time_left().as_millis() as u64);
        (
            fault.name.to_string(),
            [text(&fault.name), text(action), text(matcher), text(injected), text(time_left)],
        )
    });
    List { name: "faults", short: 20, address }
        .table(["Name", "Action", "Match", "Injected", "Time left"], rows)
}

/// `ok`, or the problem in the colour of an error.
fn verdict(problem: Option<&str>) -> Markup {
    html! { span class=(if problem.is_some() { "bad" } else { "good" }) { (prose(problem.unwrap_or("ok"))) } }
}
