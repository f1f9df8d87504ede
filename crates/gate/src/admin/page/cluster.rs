//! The page's view of one cluster: where it lives, what one of its migrations did, and who uses it.

use api::{ClientList, ClusterSummary, HistoryItem, MigrationReport};
use jiff::Timestamp;
use maud::{Markup, html};

use super::{
    Address,
    parts::{List, badge, facts, link, outcome, prose, some_of, text, warnings},
    timeline::timeline,
};
use crate::{
    admin::{
        Admin, clients, clusters,
        history::{ClusterHistory, Which},
    },
    migration::ActiveState,
};

pub(super) async fn render(admin: &Admin, address: &Address) -> Markup {
    let not_served =
        || html! { section #cluster { "The gate serves no cluster " code { (address.cluster) } "." } };
    let Some(name) = clusters::resolve(admin, &address.cluster).await else { return not_served() };
    let (history, clients) = tokio::join!(
        ClusterHistory::read(admin, &name),
        clients::on_all_replicas(admin, name.clone(), Default::default())
    );
    let active = admin.coordinator.snapshot();
    let items = history.items();
    let place = match clusters::summary_of(&active, &name) {
        // A path resolves only if the config or kcp knows it.
        Some(summary) => place(&active, &summary, address.cluster.contains(':')),
        None if items.is_empty() => return not_served(),
        None => not_served(),
    };
    let which = if address.id.is_empty() { Which::Earlier(0) } else { Which::Id(address.id.clone()) };
    let report = history.report(admin, &which).await;
    html! {
        (place)
        section #report {
            @match &report {
                Ok(report) => (migration(report, items.first(), address)),
                Err(reason) => p .muted { "No report: " (prose(&reason.to_string())) "." },
            }
        }
        @if !items.is_empty() {
            section #history { h2 { "Migrations" } (List { name: "history", short: 5, address }.migrations(&items)) }
        }
        section #clients { h2 { "Clients now" } (client_list(&clients, address)) }
    }
}

fn place(active: &ActiveState, cluster: &ClusterSummary, has_path: bool) -> Markup {
    let record = active.state.migrations.get(&cluster.name);
    let is_known = has_path || record.is_some() || active.topology.clusters.contains_key(&cluster.name);
    let fenced_until =
        record.and_then(|record| record.fenced_until(&active.setup.settings, Timestamp::now()));
    let optional = [
        ("Paths", Some(some_of(&cluster.paths)).filter(|_| !cluster.paths.is_empty())),
        ("Hosts", Some(some_of(&cluster.hosts)).filter(|_| !cluster.hosts.is_empty())),
        ("Fenced until", fenced_until.map(|until| text(format!("{until:.0}")))),
        ("Floor", record.and_then(|record| record.floor.as_ref()).map(|floor| text(floor.revision))),
    ];
    let present = optional.into_iter().filter_map(|(name, value)| Some((name, value?)));
    html! {
        section #cluster {
            @if is_known {
                h2 { "Cluster " (cluster.name) " " (badge(cluster.state)) }
                (facts([("Shard", text(&cluster.shard))].into_iter().chain(present)))
            } @else {
                h2 { "The gate knows no cluster " code { (cluster.name) } }
                p { "It is not declared, and has not moved. If it exists, its requests go to shard " (cluster.shard) "." }
            }
        }
    }
}

fn migration(report: &MigrationReport, latest: Option<&HistoryItem>, address: &Address) -> Markup {
    let item = &report.migration;
    let cells = HistoryItem::COLUMNS.into_iter().zip(item.cells().map(text));
    let cells = cells.filter(|(name, _)| !["Cluster", "Phase", "ID"].contains(name));
    let back = report.watchers.iter().filter(|watcher| watcher.back_after_ms.is_some()).count();
    let counts = [
        ("Held", text(item.requests.held)),
        ("Refused", text(item.requests.refused)),
        ("Expired", text(item.requests.expired)),
        ("Watches carried", text(item.requests.carried)),
        ("Watchers", text(format!("{back} of {} back", report.watchers.len()))),
    ];
    let own_address = Address::of_migration(&item.cluster, &item.id);
    html! {
        h2 { "Migration " (link(&own_address, &item.id)) " " (outcome(item)) }
        @if let Some(latest) = latest.filter(|latest| latest.id != item.id) {
            p #earlier .warning {
                "This is an earlier migration. " (link(&Address::of_migration(&latest.cluster, &latest.id), "See the latest"))
            }
        }
        (facts(cells.chain(counts)))
        (warnings(&report.warnings))
        (timeline(report, List { name: "watchers", short: 20, address: &Address { all: address.all.clone(), ..own_address } }))
    }
}

fn client_list(ClientList { items, warnings: problems, .. }: &ClientList, address: &Address) -> Markup {
    let rows = items.iter().map(|client| {
        let cells = [
            text(client.name.caller()),
            html! { span title=(client.name.user_agent) { (client.name.program()) } },
            text(client.open_watches),
            text(client.writes),
            some_of(&client.leases),
            html! { @if client.warnings.is_empty() { span .muted { "Nothing known" } } (warnings(&client.warnings)) },
        ];
        (&client.name, cells)
    });
    html! {
        (warnings(problems))
        (List { name: "clients", short: 20, address }.table(["Client", "User-Agent", "Watches", "Writes", "Leases", "Risks in a move"], rows))
    }
}
