//! A migration's report as a timeline: a lane for each phase, and one for each watcher.

use api::MigrationReport;
use maud::{Markup, html};
use wire::duration::format_ms;

use super::parts::List;

/// One bar. `from` and `to` are milliseconds after the cluster closed, and a bar without `to` runs off the chart.
struct Lane {
    name: String,
    class: &'static str,
    from: u64,
    to: Option<u64>,
    outcome: String,
}

pub(super) fn timeline(report: &MigrationReport, watchers: List<'_>) -> Markup {
    let migration = &report.migration;
    let phase = |name: &str, class, from, ms: u64| Lane {
        name: name.into(),
        class,
        from,
        to: Some(from + ms),
        outcome: format_ms(ms),
    };
    let mut lanes = match migration.draining_ms {
        Some(ms) => vec![phase("Draining", "draining", 0, ms)],
        None => vec![phase("Closed", "migrating", 0, migration.pause_ms)],
    };
    lanes.extend(
        migration.migrating_ms.map(|ms| phase("Migrating", "migrating", migration.pause_ms - ms, ms)),
    );
    lanes.extend(report.watchers.iter().take(watchers.shown()).map(|watcher| Lane {
        name: watcher.name.to_string(),
        class: if watcher.back_after_ms.is_some() { "completed" } else { "missing" },
        from: 0,
        to: watcher.back_after_ms.map(|ms| migration.pause_ms.saturating_add(ms)),
        outcome: report.outcome_of(watcher),
    }));
    let last = lanes.iter().filter_map(|lane| lane.to).max().unwrap_or(0).max(1);
    // Leave room for the bars that have no end, once the cluster has reopened.
    let is_waiting = migration.ended_at.is_some() && lanes.iter().any(|lane| lane.to.is_none());
    let span = if is_waiting { last.saturating_add(last / 4) } else { last };
    let percent = |ms: u64| format!("{:.2}%", 100.0 * ms as f64 / span as f64);
    html! {
        div #timeline {
            @for Lane { name, class, from, to, outcome } in &lanes {
                div .lane {
                    span { (name) }
                    svg aria-hidden="true" {
                        rect class=(class) x=(percent(*from)) width=(percent((to.unwrap_or(span) - from).max(span / 200))) y="4" height="14" rx="2" {}
                        @if migration.ended_at.is_some() { line x1=(percent(migration.pause_ms)) x2=(percent(migration.pause_ms)) y2="100%" {} }
                    }
                    span class=[to.is_none().then_some("bad")] { (outcome) }
                }
            }
            p .muted {
                "From the close to " (format_ms(span)) " later."
                @if migration.ended_at.is_some() { " The line marks the reopening, from which a watcher's time counts." }
            }
            (watchers.footer(report.watchers.len()))
        }
    }
}
