//! The page's first view: the closed clusters, a page of all clusters, and the latest migrations.

use api::{ClusterList, ClusterQuery};
use jiff::Timestamp;
use maud::{Markup, html};
use wire::duration::{format_ms, ms_between};

use super::{
    Address,
    parts::{List, badge, facts, link, some_of, text, warnings},
};
use crate::admin::{Admin, clusters, history};

const CLUSTERS_IN_PAGE: usize = 20;

pub(super) async fn render(admin: &Admin, address: &Address) -> Markup {
    // This also brings a replica's state up to date.
    let history = history::items(admin, None).await;
    let Address { find, shard, after, .. } = address.clone();
    let clusters =
        clusters::page(admin, &ClusterQuery { find, shard, after, limit: Some(CLUSTERS_IN_PAGE) }).await;
    let snapshot = admin.coordinator.snapshot();
    let now = Timestamp::now();
    let records = snapshot.state.migrations.values();
    let fenced = records.filter(|record| record.fenced_until(&snapshot.setup.settings, now).is_some());
    let closed = Vec::from_iter(snapshot.state.closed());
    let open = admin.coordinator.traffic.live_totals();
    let counts = [
        ("Closed clusters", closed.len()),
        ("Fenced clusters", fenced.count()),
        ("Held requests", open.held),
        ("Open watches", open.watches),
    ];
    let closed_rows = closed.iter().map(|record| {
        let cells = [
            link(&Address::of_migration(&record.cluster, &record.id()), &record.cluster),
            badge(record.phase),
            text(record.owner.as_str()),
            text(format_ms(ms_between(record.started_at, now))),
        ];
        (&record.cluster, cells)
    });
    html! {
        (warnings(&history.warnings))
        section #counts { (facts(counts.map(|(name, count)| (name, text(count))))) }
        @if !closed.is_empty() {
            section #closed {
                h2 { "Closed now" }
                (List { name: "closed", short: 3, address }.table(["Cluster", "Phase", "Owner", "Closed for"], closed_rows))
            }
        }
        section #clusters { (cluster_list(&clusters, address)) }
        section #history { h2 { "Latest migrations" } (List { name: "history", short: 10, address }.migrations(&history.items)) }
    }
}

fn cluster_list(list: &ClusterList, address: &Address) -> Markup {
    let find = address.find.trim();
    let rows = list.items.iter().map(|cluster| {
        let latest = cluster.migration.as_ref().map(|id| link(&Address::of_migration(&cluster.name, id), id));
        // Only kcp has told of this cluster, so its view must ask for the same path.
        let is_looked_up = find.contains(':') && cluster.paths.is_empty();
        let view = Address {
            cluster: if is_looked_up { find.to_lowercase() } else { cluster.name.to_string() },
            ..Address::default()
        };
        let cells = [
            link(&view, &cluster.name),
            text(&cluster.shard),
            badge(cluster.state),
            some_of(&cluster.paths),
            some_of(&cluster.hosts),
            latest.unwrap_or_else(|| text("-")),
        ];
        (&cluster.name, cells)
    });
    let page_after = |after: &str| Address { after: after.into(), ..address.clone() };
    html! {
        h2 {
            (list.total) @if list.total == 1 { " cluster" } @else { " clusters" }
            @if !address.shard.is_empty() { " on shard " (address.shard) }
            @if !find.is_empty() { " with " code { (find) } }
        }
        (List { name: "clusters", short: CLUSTERS_IN_PAGE, address }.table(["Cluster", "Shard", "State", "Paths", "Hosts", "Latest migration"], rows))
        nav #pages {
            @if !address.after.is_empty() { span #first { (link(&page_after(""), "First page")) } }
            @if let Some(next) = &list.next { span #next { (link(&page_after(next.as_str()), "Next page")) } }
        }
        @if let Some(shard) = &list.default_shard {
            p #others .muted {
                "Any cluster that is not declared, and has not moved, goes to shard " (shard) ". "
                @if list.total == 0 && !find.is_empty() {
                    (link(&Address { cluster: find.to_lowercase(), ..Address::default() }, "Look for clients of that name"))
                }
            }
        }
    }
}
