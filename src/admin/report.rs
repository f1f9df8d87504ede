//! A migration's entry in the history, as the admin API gives it. Fields may be added, and none may change.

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
    /// Whether it has ended unrecorded, as under an earlier release. `phase` is then the last that is known, and the times run until
    /// the cluster's next migration.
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
    /// Set if kcp has moved the cluster away: the shard at whose gate its watchers return.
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
        watchers.sort_by_key(|watcher| std::cmp::Reverse(watcher.back_after_ms.unwrap_or(u64::MAX)));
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
        let times: Option<Vec<u64>> = resources.iter().map(|resource| after.get(resource).copied()).collect();
        Self {
            name,
            missing: resources
                .iter()
                .filter(|resource| !after.contains_key(*resource))
                .map(ToString::to_string)
                .collect(),
            resources: resources.into_iter().map(Into::into).collect(),
            back_after_ms: times.and_then(|times| times.into_iter().max()),
        }
    }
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
