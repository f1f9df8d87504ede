//! The history's entry for one migration. The serde forms here are a stored format.
//!
//! Each replica knows a part: the commands that it took, the requests that it refused and the watches that it served.
//! Merging is commutative and idempotent, so replicas can save and compare their parts at any time.

use std::collections::{BTreeMap, BTreeSet};

use api::{ClientName, Owner, Phase, Requests};
use compact_str::CompactString;
use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use wire::{ClusterName, ShardName};

use crate::migration::state::{Migration, migration_id};

pub(super) const MAX_ENTRIES: usize = 500;
/// Size limits for all entries without their watchers, and for all watchers. The sum is well below etcd's object limit.
const MAX_ENTRY_BYTES: usize = 512 << 10;
const MAX_WATCHER_BYTES: usize = 256 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Entry {
    pub(crate) cluster: ClusterName,
    pub(crate) started_at: Timestamp,
    /// The revision of the migration record from which `phase` to `ended_at` were copied.
    pub(super) revision: u64,
    pub(crate) phase: Phase,
    pub(crate) owner: Owner,
    pub(crate) origin: ShardName,
    pub(crate) destination: Option<ShardName>,
    pub(crate) ended_at: Option<Timestamp>,
    pub(crate) drained_at: Option<Timestamp>,
    pub(crate) started_by: Option<String>,
    pub(crate) ended_by: Option<String>,
    pub(crate) forced: bool,
    /// Counts of requests, keyed by the random name of the process that counted them.
    pub(super) requests: BTreeMap<String, Requests>,
    #[serde(serialize_with = "as_pairs", deserialize_with = "from_pairs")]
    pub(crate) watchers: BTreeMap<ClientName, Watcher>,
    /// Whether watchers were left out for lack of room.
    pub(crate) lacks_watchers: bool,
    /// When the cluster's next migration began. `merged` fills it in.
    #[serde(skip)]
    pub(crate) next_started_at: Option<Timestamp>,
}

/// Writes the map as a list of pairs, because a JSON key must be a string.
fn as_pairs<S: Serializer>(
    watchers: &BTreeMap<ClientName, Watcher>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(watchers)
}

fn from_pairs<'de, D: Deserializer<'de>>(pairs: D) -> Result<BTreeMap<ClientName, Watcher>, D::Error> {
    Vec::deserialize(pairs).map(BTreeMap::from_iter::<Vec<_>>)
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Watcher {
    /// The resources that the client was watching when the cluster closed.
    pub(crate) before: BTreeSet<CompactString>,
    /// For each resource, the milliseconds from the reopening to the client's first watch of it.
    pub(crate) after: BTreeMap<CompactString, u64>,
    /// The resources whose watch went on. Added in format 2, like `Requests::carried`.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) carried: BTreeSet<CompactString>,
}

impl Entry {
    pub(crate) fn of(record: &Migration) -> Self {
        let (origin, destination) = record.shards();
        Self {
            cluster: record.cluster.clone(),
            started_at: record.started_at,
            revision: record.revision,
            phase: record.phase,
            owner: record.owner.clone(),
            origin,
            destination,
            ended_at: record.ended_at,
            drained_at: None,
            started_by: None,
            ended_by: None,
            forced: false,
            requests: BTreeMap::new(),
            watchers: BTreeMap::new(),
            lacks_watchers: false,
            next_started_at: None,
        }
    }

    pub(crate) fn id(&self) -> String {
        migration_id(&self.cluster, self.started_at)
    }

    pub(super) fn without_watchers(&self) -> Self {
        Self {
            cluster: self.cluster.clone(),
            owner: self.owner.clone(),
            origin: self.origin.clone(),
            destination: self.destination.clone(),
            started_by: self.started_by.clone(),
            ended_by: self.ended_by.clone(),
            requests: self.requests.clone(),
            watchers: BTreeMap::new(),
            ..*self
        }
    }

    pub(crate) fn total_requests(&self) -> Requests {
        self.requests.values().fold(Requests::default(), |sum, more| sum.combined(*more, u64::saturating_add))
    }

    pub(super) fn merge(&mut self, mut other: Self) {
        if other.revision > self.revision {
            std::mem::swap(self, &mut other);
        }
        self.drained_at = self.drained_at.into_iter().chain(other.drained_at).min();
        self.started_by = self.started_by.take().max(other.started_by);
        self.ended_by = self.ended_by.take().max(other.ended_by);
        self.forced |= other.forced;
        self.lacks_watchers |= other.lacks_watchers;
        for (process, counted) in other.requests {
            let known = self.requests.entry(process).or_default();
            *known = known.combined(counted, u64::max);
        }
        for (name, Watcher { before, after, carried }) in other.watchers {
            let known = self.watchers.entry(name).or_default();
            known.before.extend(before);
            known.carried.extend(carried);
            for (resource, ms) in after {
                known.after.entry(resource).and_modify(|known| *known = ms.min(*known)).or_insert(ms);
            }
        }
    }

    pub(super) fn watcher_bytes(&self) -> usize {
        self.watchers.iter().map(|(name, watcher)| name_bytes(name) + watcher.resource_bytes()).sum()
    }

    /// Estimates the size of the entry's JSON, without the watchers.
    fn own_bytes(&self) -> usize {
        let texts = [self.started_by.as_deref(), self.ended_by.as_deref(), Some(self.owner.as_str())];
        600 + texts.into_iter().flatten().map(|text| 2 * text.len()).sum::<usize>()
            + 100 * self.requests.len()
    }
}

/// Estimates the size of a watcher's JSON, without its resources.
pub(super) fn name_bytes(name: &ClientName) -> usize {
    115 + name.text_bytes()
}

pub(super) fn resource_bytes(resource: &str) -> usize {
    10 + resource.len()
}

impl Watcher {
    fn resource_bytes(&self) -> usize {
        self.before
            .iter()
            .chain(self.after.keys())
            .chain(&self.carried)
            .map(|resource| resource_bytes(resource))
            .sum()
    }
}

/// Merges the parts into one entry for each migration, latest first, up to the history's limits.
pub(crate) fn merged(parts: impl IntoIterator<Item = Entry>) -> Vec<Entry> {
    let mut all = BTreeMap::<_, Entry>::new();
    for part in parts {
        let key = (part.started_at, part.cluster.clone());
        match all.get_mut(&key) {
            Some(known) => known.merge(part),
            None => drop(all.insert(key, part)),
        }
    }
    let mut bytes = 0;
    let fitting = all.into_values().rev().take(MAX_ENTRIES).take_while(|entry| {
        bytes += entry.own_bytes();
        bytes <= MAX_ENTRY_BYTES
    });
    let mut later = BTreeMap::new();
    fitting
        .map(|entry| Entry {
            next_started_at: later.insert(entry.cluster.clone(), entry.started_at),
            ..entry
        })
        .collect()
}

/// Drops the watchers that do not fit the stored history. Clients that were watching when the cluster closed get room
/// before clients that arrived later. Within each group, the first of `entries` gets room first.
pub(super) fn fit_watchers(entries: &mut [Entry]) {
    let mut used = 0;
    for is_from_before in [true, false] {
        for Entry { watchers, lacks_watchers, owner, .. } in entries.iter_mut() {
            // At the destination of a move by kcp, later arrivals are the returning watchers, so reports list them too.
            let are_reported = is_from_before || *owner == Owner::kcp();
            watchers.retain(|name, watcher| {
                if watcher.before.is_empty() == is_from_before {
                    return true;
                }
                used += name_bytes(name) + watcher.resource_bytes();
                *lacks_watchers |= are_reported && used > MAX_WATCHER_BYTES;
                used <= MAX_WATCHER_BYTES
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn entry(second: i64, fields: serde_json::Value) -> Entry {
        let mut entry = json!({
            "cluster": "team", "startedAt": Timestamp::from_second(second).unwrap(), "revision": 1, "phase": "Draining",
            "owner": "admin", "origin": "a", "forced": false, "requests": {}, "watchers": [], "lacksWatchers": false,
        });
        entry.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        serde_json::from_value(entry).unwrap()
    }

    #[test]
    fn parts_merge_alike_in_any_order_and_when_repeated() {
        let name = json!({"credential": "c", "userAgent": "kubectl"});
        let held = |held| json!({"held": held, "refused": 0, "expired": 0});
        let mut parts = vec![
            entry(1, json!({"startedBy": "user:ann", "requests": {"p": held(1)}})),
            entry(
                1,
                json!({"requests": {"p": held(3)}, "watchers": [[name, {"before": ["pods"], "after": {"pods": 90}}]]}),
            ),
            entry(
                1,
                json!({"revision": 3, "phase": "Completed", "endedBy": "user:bo", "requests": {"q": held(4)}}),
            ),
            entry(
                1,
                json!({"revision": 2, "phase": "Migrating", "watchers": [[name, {"before": [], "after": {"pods": 20}}]]}),
            ),
        ];
        let expected = entry(
            1,
            json!({
                "revision": 3, "phase": "Completed", "startedBy": "user:ann", "endedBy": "user:bo",
                "requests": {"p": held(3), "q": held(4)}, "watchers": [[name, {"before": ["pods"], "after": {"pods": 20}}]],
            }),
        );
        parts.extend(parts.clone());
        for seed in 0..50 {
            fastrand::Rng::with_seed(seed).shuffle(&mut parts);
            assert_eq!(merged(parts.clone()), std::slice::from_ref(&expected));
        }
        assert_eq!(expected.total_requests().held, 7);
    }

    #[test]
    fn newcomers_push_out_no_watcher_from_before() {
        let watcher = |credential: String, before: &[&str]| json!([{"credential": credential, "userAgent": ""}, {"before": before, "after": {"pods": 1}}]);
        let mut crowd = Vec::from_iter((0..3000).map(|n| watcher(n.to_string(), &[])));
        crowd.push(watcher("z".into(), &["pods"]));
        let mut by_kcp = [entry(1, json!({"owner": "kcp", "watchers": crowd}))];
        fit_watchers(&mut by_kcp);
        assert!(by_kcp[0].lacks_watchers);
        let mut entries = merged([
            entry(1, json!({"watchers": [watcher("z".into(), &["pods"])]})),
            entry(2, json!({"watchers": crowd})),
        ]);
        fit_watchers(&mut entries);
        for entry in &entries {
            assert!(
                !entry.lacks_watchers
                    && entry.watchers.len() < 3000
                    && entry.watchers.keys().any(|name| name.credential == "z")
            );
        }
    }

    #[test]
    fn the_latest_entries_are_kept_and_even_the_largest_fit_an_object() {
        let plain = merged((0..600).map(|second| entry(second, json!({}))));
        assert_eq!((plain.len(), plain[0].started_at.as_second()), (MAX_ENTRIES, 599));

        // A quotation mark takes two bytes in JSON.
        let text = "\"".repeat(200);
        let name = "n".repeat(63);
        let watcher = json!([{"user": text, "credential": "c", "userAgent": text}, {"before": [text], "after": {&text: 600_000}}]);
        let counted = (0..20).map(|process| {
            (format!("{process:08}"), json!({"held": 1 << 30, "refused": 1 << 30, "expired": 1 << 30}))
        });
        let time = Timestamp::MAX;
        let requests = serde_json::Map::from_iter(counted);
        let fields = json!({
            "cluster": name, "origin": name, "destination": name, "owner": text, "startedBy": text, "endedBy": text,
            "endedAt": time, "drainedAt": time, "requests": requests, "watchers": [watcher],
        });
        let many = Vec::from_iter(
            (0..150).map(|n| json!([{"credential": n.to_string(), "userAgent": text}, watcher[1]])),
        );
        let crowded = (600..610).map(|second| entry(second, json!({"watchers": many})));
        let mut large = merged((0..600).map(|second| entry(second, fields.clone())).chain(crowded));
        fit_watchers(&mut large);
        assert!(!large[0].lacks_watchers && large[9].lacks_watchers && large[9].watchers.is_empty());
        assert!(
            large.iter().any(|entry| entry.lacks_watchers && !entry.watchers.is_empty()),
            "it keeps as many as fit"
        );
        assert!(serde_json::to_vec(&large).unwrap().len() < 1 << 20);
    }
}
