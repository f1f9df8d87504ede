//! Turns an entry of the history into the admin API's JSON.

use api::{ClientName, HistoryItem, MigrationReport, Phase, WatcherReport};
use jiff::Timestamp;
use wire::{ShardName, duration::ms_between};

use crate::activity::history::{Entry, Watcher};

pub(super) fn history_item(entry: &Entry, now: Timestamp) -> HistoryItem {
    let since_start = |time| ms_between(entry.started_at, time);
    let pause_ms = since_start(entry.ended_at.or(entry.next_started_at).unwrap_or(now));
    let drained_ms = entry.drained_at.map(|time| since_start(time).min(pause_ms));
    let never_drained = matches!(entry.phase, Phase::Draining | Phase::Aborted) && entry.started_by.is_some();
    HistoryItem {
        id: entry.id(),
        cluster: entry.cluster.clone(),
        phase: entry.phase,
        owner: entry.owner.as_str().into(),
        origin: entry.origin.clone(),
        destination: entry.destination.clone(),
        started_at: entry.started_at,
        ended_at: entry.ended_at,
        started_by: entry.started_by.clone(),
        ended_by: entry.ended_by.clone(),
        forced: entry.forced,
        is_end_unknown: entry.ended_at.is_none() && entry.next_started_at.is_some(),
        pause_ms,
        draining_ms: drained_ms.or(never_drained.then_some(pause_ms)),
        migrating_ms: drained_ms.map(|drained_ms| pause_ms - drained_ms),
        requests: entry.total_requests(),
    }
}

/// `kcp_shard` is kcp's name for this gate's shard, if the gate follows kcp.
pub(super) fn migration_report(
    entry: Entry,
    kcp_shard: Option<&ShardName>,
    mut warnings: Vec<String>,
    now: Timestamp,
) -> MigrationReport {
    let migration = history_item(&entry, now);
    let moved_to = entry.destination.filter(|to| *to != entry.origin && entry.phase == Phase::Completed);
    let has_arrived = kcp_shard.is_some() && kcp_shard == moved_to.as_ref();
    let watchers =
        entry.watchers.into_iter().filter(|(_, watcher)| has_arrived || !watcher.before.is_empty());
    let watchers = watchers.map(|(name, watcher)| watcher_report(name, watcher)).collect();
    if entry.started_by.is_none() {
        warnings.push(
            "the gate has no record of this migration's start, so counts and watchers may be missing".into(),
        );
    }
    if entry.lacks_watchers {
        warnings.push("watchers may be missing, because the history has had no room for all".into());
    }
    let watchers_return_at = moved_to.filter(|_| kcp_shard == Some(&entry.origin));
    let mut report = MigrationReport { migration, watchers, watchers_return_at, warnings };
    report.sort_slowest_first();
    report
}

fn watcher_report(name: ClientName, Watcher { before, after, carried }: Watcher) -> WatcherReport {
    let resources = if before.is_empty() { after.keys().cloned().collect() } else { before };
    let mut report = WatcherReport {
        name,
        carried: carried.intersection(&resources).map(ToString::to_string).collect(),
        resources: resources.into_iter().map(Into::into).collect(),
        missing: Vec::new(),
        watched_after_ms: Default::default(),
        back_after_ms: None,
    };
    report.note_watches(after.into_iter().map(|(resource, ms)| (resource.into(), ms)));
    report
}

#[cfg(test)]
mod tests {
    use api::Requests;
    use serde_json::{Value, json};

    use super::*;

    /// A watcher of pods and nodes, with the times at which it has watched resources again.
    fn watcher(user: Option<&str>, credential: &str, again: Value) -> WatcherReport {
        let name = json!({"user": user, "credential": credential, "userAgent": "operator/1"});
        let watcher = json!({"before": ["nodes", "pods"], "after": again});
        watcher_report(serde_json::from_value(name).unwrap(), serde_json::from_value(watcher).unwrap())
    }

    #[test]
    fn an_arrival_counts_only_for_the_client_that_it_must_be() {
        let migration = json!({
            "id": "", "cluster": "team", "phase": "Completed", "owner": "kcp", "origin": "a", "startedAt": Timestamp::UNIX_EPOCH,
            "forced": false, "pauseMs": 0, "requests": Requests::default(), "watchers": [], "warnings": [],
        });
        let mut report: MigrationReport = serde_json::from_value(migration).unwrap();
        let ann = Some("ann");
        let account = Some("account");
        let both = || json!({"nodes": 1, "pods": 2});
        report.watchers = vec![
            watcher(ann, "ann", json!({"pods": 5})),
            watcher(Some("bo"), "bo", json!({})),
            watcher(account, "first pod", json!({})),
            watcher(account, "second pod", json!({})),
            watcher(None, "first token", json!({})),
            watcher(None, "second token", json!({})),
            watcher(Some("scaled"), "only pod", json!({})),
        ];
        report.add_arrivals(&[
            watcher(ann, "another hash", json!({"nodes": 30, "pods": 90, "secrets": 5000})),
            watcher(Some("bo"), "another hash", json!({"pods": 1})),
            watcher(account, "first pod", both()),
            watcher(account, "another hash", both()),
            watcher(None, "first token", both()),
            watcher(None, "another hash", both()),
            watcher(Some("scaled"), "new pod", json!({"pods": 1})),
            watcher(Some("scaled"), "another new pod", json!({"nodes": 1})),
            watcher(Some("newcomer"), "newcomer", both()),
        ]);
        let outcomes = report
            .watchers
            .iter()
            .map(|watcher| format!("{}: {}", watcher.name.credential, report.outcome_of(watcher)));
        assert_eq!(
            Vec::from_iter(outcomes),
            [
                "bo: not yet back for nodes",
                "second pod: not yet back",
                "second token: not yet back",
                "only pod: not yet back",
                "ann: back after 30 ms",
                "first pod: back after 2 ms",
                "first token: back after 2 ms",
            ]
        );
        assert!(report.warnings[0].contains("the same admin token"));
    }
}
