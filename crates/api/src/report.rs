//! The JSON of the history and of a migration's report, and their wording in the terminal and on the page.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use wire::{ClusterName, ShardName, duration::format_ms, text::printable};

use crate::{ClientName, Phase};

/// For this long after a reopening, returning watchers and expired requests are counted for the migration.
pub const AFTERMATH: SignedDuration = SignedDuration::from_mins(10);

/// What a migration has done to requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Requests {
    /// Requests that had to wait for the cluster to reopen.
    pub held: u64,
    /// Requests that got 503, at once or after being held.
    pub refused: u64,
    /// Requests that got 410 from the closed cluster, or from the floor or the fence soon after the reopening.
    pub expired: u64,
    /// Watches that were open at the close, and went on after the reopening.
    #[serde(default)]
    pub carried: u64,
}

impl Requests {
    pub fn combined(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            held: combine(self.held, other.held),
            refused: combine(self.refused, other.refused),
            expired: combine(self.expired, other.expired),
            carried: combine(self.carried, other.carried),
        }
    }
}

/// A present or earlier migration.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct HistoryItem {
    /// Names the migration for good, on every replica.
    pub id: String,
    #[schema(value_type = String)]
    pub cluster: ClusterName,
    pub phase: Phase,
    /// The owner that the caller gave, which is not authenticated.
    pub owner: String,
    #[schema(value_type = String)]
    pub origin: ShardName,
    /// Null for a migration in place.
    #[schema(value_type = Option<String>)]
    pub destination: Option<ShardName>,
    #[schema(value_type = String, format = DateTime)]
    pub started_at: Timestamp,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub ended_at: Option<Timestamp>,
    /// The authenticated identity that started the migration, such as `user:ann`, `admin-token` or `the follower`. Null
    /// if unknown.
    pub started_by: Option<String>,
    /// The identity that ended the migration, or `its deadline`.
    pub ended_by: Option<String>,
    /// Whether the migration was ended with `force`.
    pub forced: bool,
    /// Whether the history lacks the migration's end, as after a crash. `phase` is then the last one known, and the
    /// times run until the cluster's next migration.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_end_unknown: bool,
    /// How long the cluster was closed, or has been so far.
    pub pause_ms: u64,
    /// The part of the pause in each phase. Null if the phase was not reached, or its time is unknown.
    pub draining_ms: Option<u64>,
    pub migrating_ms: Option<u64>,
    pub requests: Requests,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct HistoryList {
    /// The latest first.
    pub items: Vec<HistoryItem>,
    /// Why the list may be incomplete.
    pub warnings: Vec<String>,
}

/// What a migration did.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct MigrationReport {
    #[serde(flatten)]
    pub migration: HistoryItem,
    /// The clients that were watching when the cluster closed, slowest to return first. On the gate to which kcp has
    /// moved the cluster, also the watchers that have arrived there.
    pub watchers: Vec<WatcherReport>,
    /// The shard at whose gate the watchers return. Set if kcp has moved the cluster and that gate could not be asked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub watchers_return_at: Option<ShardName>,
    /// Why the report may be incomplete.
    pub warnings: Vec<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct WatcherReport {
    #[serde(flatten)]
    pub name: ClientName,
    /// The resources that the client was watching.
    pub resources: Vec<String>,
    /// The resources whose watch went on without an end.
    pub carried: Vec<String>,
    /// The resources that the client has not watched since the reopening.
    pub missing: Vec<String>,
    /// For each resource that the client has watched again, the time from the reopening until it did.
    pub watched_after_ms: BTreeMap<String, u64>,
    /// The time from the reopening until the client had watched every resource again. Null while any is missing.
    pub back_after_ms: Option<u64>,
}

impl HistoryItem {
    /// The columns of a table of migrations, in the terminal and on the page.
    pub const COLUMNS: [&str; 9] =
        ["Cluster", "Started", "Phase", "Shards", "Pause", "Owner", "Started by", "Ended by", "ID"];

    pub fn cells(&self) -> [String; 9] {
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
            self.id.clone(),
        ]
    }
}

impl MigrationReport {
    pub fn sort_slowest_first(&mut self) {
        self.watchers.sort_by_key(|watcher| std::cmp::Reverse(watcher.back_after_ms.unwrap_or(u64::MAX)));
    }

    /// Merges in the watchers that the destination's gate has seen return.
    ///
    /// Each gate hashes credentials with its own admin token, so the hashes may differ. A client is therefore matched
    /// by user and program alone, unless several clients at either gate share both, as the Pods of a service account
    /// do.
    pub fn add_arrivals(&mut self, arrivals: &[WatcherReport]) {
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
        self.sort_slowest_first();
    }

    pub fn outcome_of(&self, watcher: &WatcherReport) -> String {
        let is_over =
            self.migration.ended_at.is_some_and(|ended| Timestamp::now().duration_since(ended) > AFTERMATH);
        let not_back = match (watcher.back_after_ms, &self.watchers_return_at) {
            (Some(ms), _) => return watcher.way_back(ms),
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
    pub fn is_carried(&self) -> bool {
        self.carried.len() == self.resources.len()
    }

    fn way_back(&self, ms: u64) -> String {
        let relisted =
            Vec::from_iter(self.resources.iter().filter(|resource| !self.carried.contains(resource)));
        match (relisted.is_empty(), self.carried.is_empty()) {
            (true, _) => format!("carried, within {}", format_ms(ms)),
            (false, true) => format!("back after {}", format_ms(ms)),
            (false, false) => format!("back after {}; all carried but {}", format_ms(ms), listed(&relisted)),
        }
    }

    /// Records resources that the client has watched since the reopening, keeping the earliest time for each.
    pub fn note_watches(&mut self, watches: impl IntoIterator<Item = (String, u64)>) {
        for (resource, ms) in watches {
            self.watched_after_ms.entry(resource).and_modify(|known| *known = ms.min(*known)).or_insert(ms);
        }
        let time = |resource: &String| self.watched_after_ms.get(resource).copied();
        self.missing = self.resources.iter().filter(|resource| time(resource).is_none()).cloned().collect();
        self.back_after_ms = self.resources.iter().filter_map(time).max().filter(|_| self.missing.is_empty());
    }
}

/// A few of the items, for a table's cell.
pub fn listed(items: &[impl ToString]) -> String {
    const SHOWN: usize = 3;
    let shown = Vec::from_iter(items.iter().take(SHOWN).map(ToString::to_string)).join(", ");
    match items.len() {
        0 => "-".into(),
        1..=SHOWN => shown,
        more => format!("{shown} and {} more", more - SHOWN),
    }
}
