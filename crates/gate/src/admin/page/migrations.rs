//! The page's section on clusters: those that are closed or fenced, the history, and one cluster in detail.

use std::{cmp::Reverse, sync::Arc};

use api::{ClientList, HistoryItem, HistoryList, MigrationReport, Phase, listed};
use axum::{
    extract::{Query, State, rejection::QueryRejection},
    response::Response,
};
use jiff::Timestamp;
use maud::{Markup, html};
use serde::Deserialize;
use utoipa::IntoParams;
use wire::{
    ClusterName, Status,
    duration::{format_ms, ms_between},
};

use super::{MAX_ROWS, respond, table, text, timeline::timeline, warnings};
use crate::{
    admin::{Admin, AdminState, clients, history, input::bad_request},
    migration::state::Migration,
};

#[derive(Default, Deserialize, IntoParams)]
#[serde(default)]
#[into_params(parameter_in = Query)]
pub(in crate::admin) struct Choice {
    /// Shows only the clusters whose names contain this string.
    find: String,
    /// The cluster to show in detail. Default: the one that `find` names, or else the one that last began to migrate.
    cluster: String,
    /// Which of the cluster's migrations to show, counted back from the latest.
    earlier: usize,
}

/// The part of `/ui` about migrations and clients. The markup may change.
#[utoipa::path(get, path = "/v1/ui/migrations", operation_id = "getPageOnMigrations", security(("token" = [])),
    params(Choice),
    responses(
        (status = 200, description = "A part of the page", body = String, content_type = "text/html"),
        (status = "4XX", description = "A bad token (401) or request (400)", body = Status),
    )
)]
pub(in crate::admin) async fn section(
    State(admin): AdminState,
    query: Result<Query<Choice>, QueryRejection>,
) -> Result<Response, Status> {
    let Query(Choice { find, cluster, earlier }) = query.map_err(|error| bad_request(error.body_text()))?;
    let find = find.trim().to_lowercase();
    let mut history = history::items(&admin, None).await;
    let snapshot = admin.coordinator.snapshot();
    let now = Timestamp::now();
    let open = admin.coordinator.traffic.live_totals();
    let resolve =
        |text: &str| snapshot.resolve(&text.parse().ok()?).filter(|name| snapshot.route(name).is_some());
    let named = resolve(&find);
    let is_wanted = |name: &ClusterName| name.as_str().contains(&find) || Some(name) == named.as_ref();
    history.items.retain(|item| is_wanted(&item.cluster));

    let records = snapshot.state.migrations.values().filter(|record| is_wanted(&record.cluster));
    let fenced_until = |record: &Migration| record.fenced_until(&snapshot.setup.settings, now);
    let closed = latest_first(records.clone().filter(|record| record.phase.is_closed()));
    let fenced = latest_first(records.filter(|record| fenced_until(record).is_some()));
    let latest =
        closed.first().map(|record| &record.cluster).or(history.items.first().map(|item| &item.cluster));
    // On kcp any word resolves to a cluster, so a search term that matches other names must not count as one.
    let is_known = |name: &&ClusterName| {
        latest.is_none()
            || snapshot.topology.clusters.contains_key(*name)
            || snapshot.state.migrations.contains_key(*name)
    };
    let chosen = resolve(&cluster).or_else(|| {
        named
            .as_ref()
            .filter(is_known)
            .or(latest)
            .or(snapshot.topology.default_cluster.as_ref().filter(|name| is_wanted(name)))
            .cloned()
    });

    let closed_rows = closed.iter().map(|record| {
        let closed_for = format_ms(ms_between(record.started_at, now));
        [link(&record.cluster, 0), phase_badge(record.phase), text(record.owner.as_str()), text(closed_for)]
    });
    let fenced_rows = fenced.iter().map(|record| {
        let until = fenced_until(record).map(|until| format!("{until:.0}")).unwrap_or_default();
        let floor = record.floor.as_ref().map_or("-".into(), |floor| floor.revision.to_string());
        [link(&record.cluster, 0), text(record.route()), text(until), text(floor)]
    });
    let counts = [
        ("Closed clusters", closed.len()),
        ("Fenced clusters", fenced.len()),
        ("Held requests", open.held),
        ("Open watches", open.watches),
    ];
    let detail = match chosen {
        _ if !cluster.is_empty() && resolve(&cluster).is_none() => {
            html! { section { "The gate serves no cluster " (cluster) "." } }
        }
        Some(cluster) => detail(&admin, cluster, earlier).await,
        None => html! {},
    };
    Ok(respond(html! {
        dl #counts .tiles { @for (name, count) in counts { div { dt { (name) } dd { (count) } } } }
        (detail)
        div .beside {
            section #closed { h2 { "Closed" } (table(["Cluster", "Phase", "Owner", "Closed for"], closed_rows)) }
            section #fenced { h2 { "Fenced" } (table(["Cluster", "Shard", "Until", "Floor"], fenced_rows)) }
        }
        section #history { h2 { "History" } (history_table(&history)) }
    }))
}

/// Puts the `MAX_ROWS` latest migrations first, in order. The others stay unsorted, because no table shows them.
fn latest_first<'a>(records: impl Iterator<Item = &'a Arc<Migration>>) -> Vec<&'a Arc<Migration>> {
    let mut records = Vec::from_iter(records);
    let age = |record: &&Arc<Migration>| Reverse((record.started_at, record.revision));
    if records.len() > MAX_ROWS {
        records.select_nth_unstable_by_key(MAX_ROWS, age);
    }
    let shown = records.len().min(MAX_ROWS);
    records[..shown].sort_by_key(age);
    records
}

fn link(cluster: &ClusterName, earlier: usize) -> Markup {
    html! { a href={ "#cluster=" (cluster) "&earlier=" (earlier) } { (cluster) } }
}

fn phase_badge(phase: Phase) -> Markup {
    html! { span class={ "badge " (phase.to_string().to_lowercase()) } { (phase) } }
}

fn badge(item: &HistoryItem) -> Markup {
    if item.is_end_unknown { text("unknown") } else { phase_badge(item.phase) }
}

fn history_table(HistoryList { items, warnings: problems }: &HistoryList) -> Markup {
    let rows = items.iter().enumerate().map(|(index, item)| {
        let mut cells = item.cells().map(text);
        let earlier = items[..index].iter().filter(|later| later.cluster == item.cluster).count();
        cells[0] = link(&item.cluster, earlier);
        cells[2] = badge(item);
        cells
    });
    html! { (warnings(problems)) (table(HistoryItem::COLUMNS, rows)) }
}

async fn detail(admin: &Admin, cluster: ClusterName, earlier: usize) -> Markup {
    let (report, clients) = tokio::join!(
        history::report_of(admin, &cluster, earlier),
        clients::on_all_replicas(admin, cluster.clone(), Default::default())
    );
    html! {
        section #report {
            h2 { "Cluster " (cluster) " " @if let Ok(report) = &report { (badge(&report.migration)) } }
            @match &report {
                Ok(report) => (migration(report)),
                Err(reason) => p .muted { "No report: " (reason) "." },
            }
        }
        section #clients { h2 { "Clients of " (cluster) } (clients_table(&clients)) }
    }
}

fn migration(report: &MigrationReport) -> Markup {
    let requests = report.migration.requests;
    let cells = report.migration.cells();
    let facts =
        HistoryItem::COLUMNS.into_iter().zip(cells).filter(|(name, _)| !["Cluster", "Phase"].contains(name));
    let counts = [
        ("Held", requests.held),
        ("Refused", requests.refused),
        ("Expired", requests.expired),
        ("Watches carried", requests.carried),
    ];
    html! {
        dl .facts {
            @for (name, value) in facts.chain(counts.map(|(name, count)| (name, count.to_string()))) { div { dt { (name) } dd { (value) } } }
        }
        (warnings(&report.warnings))
        (timeline(report))
    }
}

fn clients_table(ClientList { items, warnings: problems, .. }: &ClientList) -> Markup {
    let rows = items.iter().map(|client| {
        let effects = html! { @if client.warnings.is_empty() { span .muted { "Nothing known" } } (warnings(&client.warnings)) };
        [text(client.name.caller()), html! { span title=(client.name.user_agent) { (client.name.program()) } }, text(client.open_watches), text(client.writes), text(listed(&client.leases)), effects]
    });
    html! { (warnings(problems)) (table(["Client", "User-Agent", "Watches", "Writes", "Leases", "Risks"], rows)) }
}
