//! Formats the history of migrations, and the report of one migration, as text.

use api::{HistoryItem, HistoryList, MigrationReport};
use wire::{WorkspacePath, duration::format_ms};

use super::output;

pub(super) fn describe_history(list: &HistoryList, cluster: Option<&WorkspacePath>) -> String {
    let header = HistoryItem::COLUMNS.map(str::to_uppercase);
    match list.items.as_slice() {
        [] => cluster.map_or("The history has no migrations.".into(), |cluster| {
            format!("The history has no migration of cluster {cluster}.")
        }),
        items => output::table(header.each_ref().map(String::as_str), items.iter().map(HistoryItem::cells)),
    }
}

/// The report lists only the `max_watchers` slowest watchers.
pub(super) fn describe_report(report: &MigrationReport, max_watchers: usize) -> String {
    let MigrationReport { migration, watchers, .. } = report;
    let [cluster, started, phase, shards, pause, owner, started_by, ended_by, id] = migration.cells();
    let phases = [("Draining", migration.draining_ms), ("Migrating", migration.migrating_ms)];
    let phases = Vec::from_iter(
        phases.into_iter().filter_map(|(name, ms)| Some(format!("{name} {}", format_ms(ms?)))),
    );
    let requests = migration.requests;
    let back = watchers.iter().filter(|watcher| watcher.back_after_ms.is_some()).count();
    let carried = match requests.carried {
        0 => String::new(),
        watches => {
            let whole = watchers.iter().filter(|watcher| watcher.is_carried()).count();
            format!(", {whole} of them without listing again ({watches} watches carried)")
        }
    };
    let ended =
        migration.ended_at.map(|ended| format!("\nEnded:     {ended:.0} by {ended_by}")).unwrap_or_default();
    let so_far = if migration.phase.is_closed() && !migration.is_end_unknown { " so far" } else { "" };
    let mut text = format!(
        "Migration: cluster {cluster}, {shards}, {phase}\n\
         ID:        {id}\n\
         Owner:     {owner}\n\
         Started:   {started} by {started_by}{ended}\n\
         Pause:     {pause}{so_far}{}\n\
         Requests:  {} held, {} refused, {} expired\n\
         Watchers:  {back} of {} back{carried}",
        if phases.is_empty() { String::new() } else { format!(" ({})", phases.join(", ")) },
        requests.held,
        requests.refused,
        requests.expired,
        watchers.len(),
    );
    if !watchers.is_empty() {
        let rows = watchers.iter().take(max_watchers).map(|watcher| {
            [
                watcher.name.caller(),
                watcher.name.program(),
                match watcher.resources.as_slice() {
                    [only] => only.clone(),
                    several => format!("{} resources", several.len()),
                },
                report.outcome_of(watcher),
            ]
        });
        text += &format!(
            "\n\n{}",
            output::table(["CLIENT", "USER-AGENT", "WATCHED", "AFTER THE REOPENING"], rows)
        );
    }
    if watchers.len() > max_watchers {
        text += &format!(
            "\nAnd {} more; `shardgate migration report {cluster} --id {id}` lists all.",
            watchers.len() - max_watchers
        );
    }
    text
}
