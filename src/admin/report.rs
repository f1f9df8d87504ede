//! A migration's entry in the history, as the admin API gives it. Fields may be added, and none may change.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    kubernetes::{ClusterName, ShardName},
    migration::{
        clients::ClientName,
        history::{AFTERMATH, Entry, Requests, Watcher},
        state::Phase,
    },
    util::{
        duration::{format_ms, ms_between},
        text::printable,
    },
};

/// A present or earlier migration.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct HistoryItem {
    #[schema(value_type = String)]
    pub(crate) cluster: ClusterName,
    pub(crate) phase: Phase,
    /// What the caller called itself.
    pub(crate) owner: String,
    #[schema(value_type = String)]
    pub(crate) origin: ShardName,
    /// Null for a migration in place.
    #[schema(value_type = Option<String>)]
    pub(crate) destination: Option<ShardName>,
    #[schema(value_type = String, format = DateTime)]
    pub(crate) started_at: Timestamp,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub(crate) ended_at: Option<Timestamp>,
    /// The authenticated identity that began it, such as `user:ann`, `admin-token` or `the follower`. Null if unknown.
    pub(crate) started_by: Option<String>,
    /// The same for its end, which may also be `its deadline`.
    pub(crate) ended_by: Option<String>,
    /// Whether it was ended with `force`.
    pub(crate) forced: bool,
    /// Whether the history lacks the migration's end, as after a crash. `phase` is then the last one known, and the times
    /// run until the cluster's next migration.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_end_unknown: bool,
    /// How long the cluster was closed, or has been so far.
    pub(crate) pause_ms: u64,
    /// The part of the pause in each phase. Null if the phase was not reached, or its time is unknown.
    pub(crate) draining_ms: Option<u64>,
    pub(crate) migrating_ms: Option<u64>,
    pub(crate) requests: Requests,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct HistoryList {
    /// The latest first.
    pub(crate) items: Vec<HistoryItem>,
    /// Why it may be incomplete.
    pub(crate) warnings: Vec<String>,
}

/// What a migration did.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct MigrationReport {
    #[serde(flatten)]
    pub(crate) migration: HistoryItem,
    /// The clients that were watching when the cluster closed, the slowest first. On the gate to which kcp has moved the
    /// cluster, also those that have arrived.
    pub(crate) watchers: Vec<WatcherReport>,
    /// Set if kcp has moved the cluster away, and this gate could not ask who is back: the shard at whose gate they return.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub(crate) watchers_return_at: Option<ShardName>,
    /// Why it may be incomplete.
    pub(crate) warnings: Vec<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct WatcherReport {
    #[serde(flatten)]
    pub(crate) name: ClientName,
    /// What it was watching.
    pub(crate) resources: Vec<String>,
    /// Those that it has not watched since the reopening.
    pub(crate) missing: Vec<String>,
    /// For each resource that it has watched since the reopening, how soon it did.
    pub(crate) watched_after_ms: BTreeMap<String, u64>,
    /// From the reopening until it had watched each resource again. Null while any is missing.
    pub(crate) back_after_ms: Option<u64>,
}

impl HistoryItem {
    pub(super) fn of(entry: &Entry, now: Timestamp) -> Self {
        let since_start = |time| ms_between(entry.started_at, time);
        let pause_ms = since_start(entry.ended_at.or(entry.next_started_at).unwrap_or(now));
        let drained_ms = entry.drained_at.map(|time| since_start(time).min(pause_ms));
        let never_drained =
            matches!(entry.phase, Phase::Draining | Phase::Aborted) && entry.started_by.is_some();
        Self {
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

    /// The columns of a table of migrations, in the terminal and on the page.
    pub(crate) const COLUMNS: [&str; 8] =
        ["Cluster", "Started", "Phase", "Shards", "Pause", "Owner", "Started by", "Ended by"];

    pub(crate) fn cells(&self) -> [String; 8] {
        let ended_by = match (&self.ended_by, self.ended_at) {
            (Some(identity), _) if self.forced => format!("{identity}, by force"),
            (Some(identity), _) => identity.clone(),
            (None, Some(_)) => "unknown".into(),
            (None, None) => "-".into(),
        };
        let unless_unknown = |text| if self.is_end_unknown { "unknown".into() } else { text };
        [
            self.cluster.to_string(),
            format!("{:.0}", self.started_at),
            unless_unknown(self.phase.to_string()),
            self.destination
                .as_ref()
                .map_or_else(|| format!("on {}", self.origin), |to| format!("{} to {to}", self.origin)),
            unless_unknown(format_ms(self.pause_ms)),
            printable(self.owner.as_bytes(), usize::MAX),
            self.started_by.clone().unwrap_or_else(|| "unknown".into()),
            unless_unknown(ended_by),
        ]
    }
}

impl MigrationReport {
    /// `kcp_shard` is kcp's name for this gate's shard, if the gate follows kcp.
    pub(super) fn of(
        entry: Entry,
        kcp_shard: Option<&ShardName>,
        mut warnings: Vec<String>,
        now: Timestamp,
    ) -> Self {
        let migration = HistoryItem::of(&entry, now);
        let moved_to = entry.destination.filter(|to| *to != entry.origin && entry.phase == Phase::Completed);
        let has_arrived = kcp_shard.is_some() && kcp_shard == moved_to.as_ref();
        let watchers =
            entry.watchers.into_iter().filter(|(_, watcher)| has_arrived || !watcher.before.is_empty());
        let mut watchers = Vec::from_iter(watchers.map(|(name, watcher)| WatcherReport::of(name, watcher)));
        sort_slowest_first(&mut watchers);
        if entry.started_by.is_none() {
            warnings.push(
                "the gate has no record of this migration's start, so counts and watchers may be missing"
                    .into(),
            );
        }
        if entry.lacks_watchers {
            warnings.push("watchers may be missing, because the history has had no room for all".into());
        }
        let watchers_return_at = moved_to.filter(|_| kcp_shard == Some(&entry.origin));
        Self { migration, watchers, watchers_return_at, warnings }
    }

    /// Takes in the watchers of the destination's gate.
    ///
    /// Each gate keys its hashes of credentials with its own admin token. So a client is also known by its user and
    /// program alone, unless those would fit several clients at either gate, such as the Pods of one service account.
    pub(super) fn add_arrivals(&mut self, arrivals: &[WatcherReport]) {
        let without_hash = |name: &ClientName| ClientName { credential: String::new(), ..name.clone() };
        let count_namesakes = |watchers: &[WatcherReport]| {
            let mut counts = BTreeMap::<_, usize>::new();
            watchers.iter().for_each(|watcher| *counts.entry(without_hash(&watcher.name)).or_default() += 1);
            counts
        };
        let namesakes = [count_namesakes(&self.watchers), count_namesakes(arrivals)];
        let is_unique = |name: &ClientName| {
            name.user.is_some() && namesakes.iter().all(|counts| counts.get(&without_hash(name)) <= Some(&1))
        };
        let known_as = |name: &ClientName| if is_unique(name) { without_hash(name) } else { name.clone() };
        let mut by_name =
            BTreeMap::from_iter(self.watchers.iter_mut().map(|watcher| (known_as(&watcher.name), watcher)));
        for arrival in arrivals {
            if let Some(watcher) = by_name.get_mut(&known_as(&arrival.name)) {
                watcher.note_watches(arrival.watched_after_ms.clone());
            }
        }
        if self.watchers.iter().any(|watcher| watcher.back_after_ms.is_none() && !is_unique(&watcher.name)) {
            self.warnings.push(
                "a watcher that only its credential tells apart is seen to return only if both gates have the same admin token".into(),
            );
        }
        self.watchers_return_at = None;
        sort_slowest_first(&mut self.watchers);
    }

    /// A watcher's outcome in words.
    pub(crate) fn outcome_of(&self, watcher: &WatcherReport) -> String {
        let is_over =
            self.migration.ended_at.is_some_and(|ended| Timestamp::now().duration_since(ended) > AFTERMATH);
        let not_back = match (watcher.back_after_ms, &self.watchers_return_at) {
            (Some(ms), _) => return format!("back after {}", format_ms(ms)),
            (None, Some(shard)) => return format!("not back here; see the gate of shard {shard}"),
            (None, None) if is_over => format!("not back within {AFTERMATH:#}"),
            (None, None) => "not yet back".into(),
        };
        match watcher.missing.len() == watcher.resources.len() {
            true => not_back,
            false => format!("{not_back} for {}", listed(&watcher.missing)),
        }
    }
}

impl WatcherReport {
    fn of(name: ClientName, Watcher { before, after }: Watcher) -> Self {
        let resources = if before.is_empty() { after.keys().cloned().collect() } else { before };
        let resources = resources.into_iter().map(Into::into).collect();
        let (missing, watched_after_ms, back_after_ms) = Default::default();
        let mut report = Self { name, resources, missing, watched_after_ms, back_after_ms };
        report.note_watches(after.into_iter().map(|(resource, ms)| (resource.into(), ms)));
        report
    }

    /// Notes resources that it has watched since the reopening. Of two times for one resource, the earlier counts.
    fn note_watches(&mut self, watches: impl IntoIterator<Item = (String, u64)>) {
        for (resource, ms) in watches {
            self.watched_after_ms.entry(resource).and_modify(|known| *known = ms.min(*known)).or_insert(ms);
        }
        let time = |resource: &String| self.watched_after_ms.get(resource).copied();
        self.missing = self.resources.iter().filter(|resource| time(resource).is_none()).cloned().collect();
        self.back_after_ms = self.resources.iter().filter_map(time).max().filter(|_| self.missing.is_empty());
    }
}

fn sort_slowest_first(watchers: &mut [WatcherReport]) {
    watchers.sort_by_key(|watcher| std::cmp::Reverse(watcher.back_after_ms.unwrap_or(u64::MAX)));
}

/// A few of the items, for a table's cell.
pub(crate) fn listed(items: &[impl ToString]) -> String {
    const SHOWN: usize = 3;
    let shown = Vec::from_iter(items.iter().take(SHOWN).map(ToString::to_string)).join(", ");
    match items.len() {
        0 => "-".into(),
        1..=SHOWN => shown,
        more => format!("{shown} and {} more", more - SHOWN),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// A watcher of pods and nodes, with the times at which it has watched resources again.
    fn watcher(user: Option<&str>, credential: &str, again: Value) -> WatcherReport {
        let name = json!({"user": user, "credential": credential, "userAgent": "operator/1"});
        let watcher = json!({"before": ["nodes", "pods"], "after": again});
        WatcherReport::of(serde_json::from_value(name).unwrap(), serde_json::from_value(watcher).unwrap())
    }

    #[test]
    fn an_arrival_counts_only_for_the_client_that_it_must_be() {
        let migration = json!({
            "cluster": "team", "phase": "Completed", "owner": "kcp", "origin": "a", "startedAt": Timestamp::UNIX_EPOCH,
            "forced": false, "pauseMs": 0, "requests": Requests::default(), "watchers": [], "warnings": [],
        });
        let mut report: MigrationReport = serde_json::from_value(migration).unwrap();
        let (ann, account, both) = (Some("ann"), Some("account"), || json!({"nodes": 1, "pods": 2}));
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
