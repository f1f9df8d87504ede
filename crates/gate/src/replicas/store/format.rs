//! The state as GateState objects. The serde forms here are a stored format.
//!
//! Every change is a compare-and-swap of one object, the head, so all replicas see changes in one order. The head holds
//! only recent changes, to stay small. Older records are spread over page objects by a hash of the cluster's name.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
use wire::{ClusterName, WorkspacePath};

use crate::migration::{
    SizeBudget,
    state::{Carry, Migration, Refusal, State},
};

/// Formats 2 and 3 added optional fields to a record: 2 `floor` and `deadline`, and 3 `reach`, `keptFence` and `carry`.
const LATEST_FORMAT: u64 = 3;
pub(super) const PAGES: usize = 32;
/// etcd limits an object to 1.5 MiB. The head can reach its own limit plus one batch plus one record.
const MAX_PAGE_BYTES: usize = 1 << 20;
const MAX_HEAD_BYTES: usize = 640 << 10;
const MAX_BATCH_BYTES: usize = 256 << 10;

/// The spec of the head object: the state's revision, and the changes that are not yet in the pages.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Head {
    format: u64,
    pub(super) revision: u64,
    pub(super) folded: Folded,
    /// The latest change of each cluster that has changed since the last fold.
    pub(super) changes: BTreeMap<ClusterName, Change>,
}

/// How much of the state the pages hold: every change up to `revision`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Folded {
    pub(super) revision: u64,
    /// The least revision that each page must have. 0 means that the page is empty, whether or not its object exists.
    pub(super) pages: [u64; PAGES],
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Change {
    revision: u64,
    /// `None` if the cluster's record was deleted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) record: Option<Arc<Migration>>,
}

/// The spec of a page object: the records, as of `revision`, of the clusters that hash to this page.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Page {
    format: u64,
    pub(super) revision: u64,
    pub(super) records: Vec<Arc<Migration>>,
}

pub(super) fn decode<T: DeserializeOwned>(spec: &Value) -> anyhow::Result<T> {
    let format = spec["format"].as_u64().context("it is damaged: it has no format")?;
    ensure!(
        (1..=LATEST_FORMAT).contains(&format),
        "it has format {format} and this release reads up to {LATEST_FORMAT}; run the release that wrote it"
    );
    T::deserialize(spec).context("it is damaged")
}

/// The index of a cluster's page. The hash, FNV-1a, is part of the stored format.
pub(super) fn page_of(cluster: &ClusterName) -> usize {
    let step = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    cluster.as_str().bytes().fold(0x811c_9dc5, step) as usize % PAGES
}

impl Page {
    pub(super) fn of(state: &State, index: usize) -> Self {
        let records = state.migrations.values().filter(|record| page_of(&record.cluster) == index);
        Self { format: LATEST_FORMAT, revision: state.revision, records: records.cloned().collect() }
    }
}

impl Default for Head {
    fn default() -> Self {
        Self { format: LATEST_FORMAT, revision: 0, folded: Folded::default(), changes: BTreeMap::new() }
    }
}

impl Head {
    /// A key that orders the versions of the head. It grows with every change and every fold.
    pub(super) fn position(&self) -> (u64, u64) {
        (self.revision, self.folded.revision)
    }

    pub(super) fn is_full(&self) -> bool {
        let bytes =
            self.changes.values().map(|change| 100 + change.record.as_deref().map_or(0, max_json_bytes));
        bytes.sum::<usize>() > MAX_HEAD_BYTES
    }

    pub(super) fn with(mut self, after: &State, changed: &[ClusterName]) -> Self {
        self.revision = after.revision;
        for cluster in changed {
            let record = after.migrations.get(cluster).cloned();
            self.changes.insert(cluster.clone(), Change { revision: after.revision, record });
        }
        self.format = LATEST_FORMAT;
        self
    }

    /// This head without the changes that the pages now hold.
    pub(super) fn trimmed(mut self, folded: &Folded) -> Self {
        if folded.revision > self.folded.revision {
            self.changes.retain(|_, change| change.revision > folded.revision);
            self.folded = folded.clone();
        }
        self
    }

    /// Whether this head continues the history of `known`, as far as its unfolded changes show. A head that was
    /// restored from a backup and has moved on since lacks the changes that were lost.
    pub(super) fn descends_from(&self, known: &State) -> bool {
        known.migrations.changed_after(self.folded.revision).all(|record| {
            self.changes
                .get(&record.cluster)
                .is_some_and(|change| may_follow(change.record.as_ref(), record, known))
        })
    }

    /// Applies this head's changes to `state`, which must be no older than the last fold.
    pub(super) fn applied_to(&self, mut state: State) -> State {
        for (cluster, change) in &self.changes {
            match &change.record {
                Some(record) => state.migrations.insert(record.clone()),
                None => state.migrations.remove(cluster),
            };
        }
        State { revision: self.revision, ..state }
    }
}

/// Like `Head::descends_from`, for a whole state.
pub(super) fn descends(state: &State, known: &State) -> bool {
    known.migrations.values().all(|record| may_follow(state.migrations.get(&record.cluster), record, known))
}

fn may_follow(now: Option<&Arc<Migration>>, earlier: &Arc<Migration>, known: &State) -> bool {
    now.map_or(!earlier.has_changed_shard() && earlier.floor.is_none(), |now| {
        now == earlier || now.revision > known.revision
    })
}

/// An upper bound on the size of the record's JSON. The bound does not grow from phase to phase, so a migration that
/// fitted when it started can also end, unless its finish adds a floor or a handover.
fn max_json_bytes(record: &Migration) -> usize {
    let shards = [Some(&record.origin), record.destination.as_ref()];
    let names = shards.into_iter().flatten().map(|shard| shard.as_str().len()).sum::<usize>();
    let list_bytes =
        |paths: &[WorkspacePath]| paths.iter().map(|path| path.as_str().len() + 3).sum::<usize>();
    let paths =
        list_bytes(&record.paths) + record.reach.as_ref().map_or(0, |reach| 60 + list_bytes(&reach.paths));
    let kcp = record.kcp.as_ref().map_or(0, |kcp| 240 + 340 * (kcp.claims.len() + kcp.finished.len()));
    let floor = record.floor.as_ref().map_or(0, |floor| {
        90 + floor
            .exempt_groups
            .iter()
            .chain(&floor.exempt_resources)
            .map(|name| name.len() + 3)
            .sum::<usize>()
    });
    let deadline = record.deadline.map_or(0, |_| 80);
    let carry = match &record.carry {
        Some(Carry::Rewriting { handover, .. }) => {
            250 + handover.changes.keys().map(|scope| scope.len() + 24).sum::<usize>()
        }
        Some(_) => 20,
        None => 0,
    };
    380 + record.cluster.as_str().len()
        + 2 * record.owner.as_str().len()
        + names
        + paths
        + kcp
        + floor
        + deadline
        + carry
        + record.kept_fence.map_or(0, |_| 180)
}

/// How full each page is in a state.
#[derive(Default)]
pub(crate) struct PageSizes {
    state: State,
    pages: [usize; PAGES],
}

impl PageSizes {
    /// The budget of a batch on `later`, which must descend from the state of the last call.
    pub(crate) fn budget_in(&mut self, later: &State) -> PageBudget {
        for (old, new) in later.differences(&self.state) {
            new.inspect(|record| self.pages[page_of(&record.cluster)] += max_json_bytes(record));
            old.inspect(|record| self.pages[page_of(&record.cluster)] -= max_json_bytes(record));
        }
        self.state = later.clone();
        PageBudget { pages: self.pages, batch: 0 }
    }
}

/// Refuses a record that would overfill its page, and ends a batch before it overfills the head.
pub(crate) struct PageBudget {
    pages: [usize; PAGES],
    batch: usize,
}

impl SizeBudget for PageBudget {
    fn is_batch_full(&self) -> bool {
        self.batch > MAX_BATCH_BYTES
    }

    fn take(&mut self, before: Option<&Migration>, after: &Migration) -> Result<(), Refusal> {
        let page = &mut self.pages[page_of(&after.cluster)];
        let needed = *page - before.map_or(0, max_json_bytes) + max_json_bytes(after);
        if needed > MAX_PAGE_BYTES.max(*page) {
            return Err(Refusal::Invalid(format!(
                "the store has no room for the record of cluster \"{}\"; declare paths in the config instead, \
                 or divide the clusters among several gates",
                after.cluster
            )));
        }
        *page = needed;
        self.batch += max_json_bytes(after);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use api::{Handover, Phase};
    use jiff::Timestamp;

    use super::*;
    use crate::migration::state::{Floor, Following, KeptFence, Reach};

    fn record(cluster: &str, paths: usize) -> Migration {
        Migration {
            cluster: cluster.parse().unwrap(),
            phase: Phase::Completed,
            owner: "\"".repeat(253).try_into().unwrap(),
            origin: "a".parse().unwrap(),
            destination: None,
            paths: vec![vec!["a".repeat(62); 16].join(":").parse().unwrap(); paths],
            hold: Some(Duration::from_nanos(u64::MAX)),
            fence: Some(Duration::from_nanos(u64::MAX)),
            revision: u64::MAX,
            started_at: Timestamp::MAX,
            ended_at: Some(Timestamp::MAX),
            has_moved: true,
            kcp: None,
            deadline: None,
            floor: None,
            kept_fence: None,
            reach: None,
            carry: None,
        }
    }

    #[test]
    fn a_weight_is_no_less_than_the_json() {
        let shard = Some("s".repeat(63).parse().unwrap());
        let uid = "u".repeat(36);
        let claim = serde_json::json!({&uid: {"name": "n".repeat(253), "isDeleted": false}});
        let claims = serde_json::from_value(claim).unwrap();
        let kcp = Following {
            claims,
            finished: vec![],
            origin: shard.clone(),
            destination: shard,
            seen: Some(u64::MAX),
        };
        let floor = Some(Floor {
            revision: u64::MAX,
            exempt_groups: vec!["g".repeat(253); 3],
            exempt_resources: vec!["r".repeat(253)],
        });
        let deadline = Some(Duration::from_nanos(u64::MAX));
        let kept_fence =
            Some(KeptFence { since: Timestamp::MAX, length: deadline, revision: u64::MAX, forced: true });
        let floored = Migration { floor, deadline, kept_fence, ..record("c", 0) };
        let reach = Some(Reach { paths: record("c", 9).paths, by_lookup: false, is_default: false });
        let followed = Migration { kcp: Some(kcp), ..record("c", 0) };
        let changes = (0..9).map(|n| (format!("{n:127}"), u64::MAX)).collect();
        let handover = Handover {
            origin_revision: u64::MAX,
            destination_revision: u64::MAX,
            changes_after: u64::MAX,
            changes,
        };
        let carry = Some(Carry::Rewriting { handover: handover.into(), relists_at: Timestamp::MAX });
        let carried = Migration { carry, ..record("c", 0) };
        for record in [
            record("c", 0),
            record("c", 64),
            carried,
            followed,
            floored,
            Migration { reach, ..record("c", 0) },
        ] {
            assert!(max_json_bytes(&record) >= serde_json::to_vec(&record).unwrap().len(), "{record:?}");
        }
    }

    #[test]
    fn a_full_page_refuses_only_what_would_grow_it() {
        let mut size_budget = PageSizes::default().budget_in(&State::default());
        let heavy = record("c", 64);
        let taken = (0..100).take_while(|_| size_budget.take(None, &heavy).is_ok()).count();
        assert_eq!((taken, size_budget.is_batch_full()), (16, true));
        assert_eq!(size_budget.take(Some(&heavy), &heavy), Ok(()));
        assert_eq!(size_budget.take(None, &record("d", 64)), Ok(()));
    }

    #[test]
    fn page_sizes_follow_changes_and_deletions() {
        let mut state = State::default();
        let mut sizes = PageSizes::default();
        for number in 0..200 {
            state.change_for_test(&format!("c{}", number % 70), number % 3 == 0);
            state.migrations.remove(&format!("c{}", number * 7 % 300).parse().unwrap());
            let mut searched = [0; PAGES];
            for record in state.migrations.values() {
                searched[page_of(&record.cluster)] += max_json_bytes(record);
            }
            assert_eq!(sizes.budget_in(&state).pages, searched);
        }
    }

    #[test]
    fn the_hash_is_that_of_the_stored_pages() {
        // The published FNV-1a values, 0xe40c292c and 0xbf9cf968.
        assert_eq!(["a", "foobar"].map(|name| page_of(&name.parse().unwrap())), [0x0c, 0x08]);
    }

    #[test]
    fn a_later_format_is_named_as_such() {
        let error = decode::<Head>(&serde_json::json!({"format": 4, "other": true})).unwrap_err();
        assert!(error.to_string().contains("format 4"), "{error}");
    }
}
