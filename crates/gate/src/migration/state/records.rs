//! Every cluster's record, kept so that a change costs the same among ten records and among a million.

use std::{collections::BTreeMap, sync::Arc};

use immutable_chunkmap::map::Map;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use wire::ClusterName;

use super::Migration;

/// A sorted map whose copies share all but the chunks of 32 entries that one of them has changed.
pub(super) type SharedMap<K, V> = Map<K, V, 32>;

/// Everything that must survive a restart.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct State {
    /// Grows by one with each change.
    pub(crate) revision: u64,
    pub(crate) migrations: Records,
}

/// A cluster's record in an earlier state and in a later one. `None` where it has none.
pub(crate) type Difference<'a> = (Option<&'a Arc<Migration>>, Option<&'a Arc<Migration>>);

impl State {
    pub(crate) fn closed(&self) -> impl Iterator<Item = &Arc<Migration>> {
        self.migrations.closed.into_iter().map(|(_, record)| record)
    }

    /// What has changed since `earlier`, from which this state must descend. Deleted records come first.
    pub(crate) fn differences<'a>(&'a self, earlier: &'a Self) -> Vec<Difference<'a>> {
        let old = &earlier.migrations;
        let new = &self.migrations;
        let changed = new.changed_after(earlier.revision);
        let changed = Vec::from_iter(changed.map(|record| (old.get(&record.cluster), Some(record))));
        let added = changed.iter().filter(|(before, _)| before.is_none()).count();
        // `take` spares the search if nothing was deleted.
        let deleted = old.values().filter(|record| new.get(&record.cluster).is_none());
        let deleted = deleted.take((old.len() + added).saturating_sub(new.len()));
        deleted.map(|record| (Some(record), None)).chain(changed).collect()
    }
}

/// Each cluster's latest migration. It is stored as a map from the cluster's name, and is cheap to clone.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Records {
    by_cluster: SharedMap<ClusterName, Arc<Migration>>,
    /// The name in the key is `None` only in a bound of a range.
    by_revision: SharedMap<(u64, Option<ClusterName>), Arc<Migration>>,
    closed: SharedMap<ClusterName, Arc<Migration>>,
}

fn revision_key(record: &Migration) -> (u64, Option<ClusterName>) {
    (record.revision, Some(record.cluster.clone()))
}

impl Records {
    pub(crate) fn len(&self) -> usize {
        self.by_cluster.len()
    }

    pub(crate) fn get(&self, cluster: &ClusterName) -> Option<&Arc<Migration>> {
        self.by_cluster.get(cluster)
    }

    /// In the order of their clusters' names.
    pub(crate) fn values(&self) -> impl Iterator<Item = &Arc<Migration>> {
        self.by_cluster.into_iter().map(|(_, record)| record)
    }

    pub(crate) fn clusters(&self) -> impl Iterator<Item = &ClusterName> {
        self.by_cluster.into_iter().map(|(cluster, _)| cluster)
    }

    /// Oldest first.
    pub(crate) fn changed_after(&self, revision: u64) -> impl DoubleEndedIterator<Item = &Arc<Migration>> {
        self.by_revision.range((revision.saturating_add(1), None)..).map(|(_, record)| record)
    }

    /// Returns the record that this one replaces.
    pub(crate) fn insert(&mut self, record: Arc<Migration>) -> Option<Arc<Migration>> {
        let earlier = self.remove(&record.cluster);
        if record.phase.is_closed() {
            self.closed.insert_cow(record.cluster.clone(), record.clone());
        }
        self.by_revision.insert_cow(revision_key(&record), record.clone());
        self.by_cluster.insert_cow(record.cluster.clone(), record);
        earlier
    }

    pub(crate) fn remove(&mut self, cluster: &ClusterName) -> Option<Arc<Migration>> {
        let record = self.by_cluster.remove_cow(cluster)?;
        self.by_revision.remove_cow(&revision_key(&record));
        self.closed.remove_cow(cluster);
        Some(record)
    }
}

impl Extend<Arc<Migration>> for Records {
    fn extend<I: IntoIterator<Item = Arc<Migration>>>(&mut self, records: I) {
        records.into_iter().for_each(|record| drop(self.insert(record)));
    }
}

impl FromIterator<Arc<Migration>> for Records {
    fn from_iter<I: IntoIterator<Item = Arc<Migration>>>(records: I) -> Self {
        let mut this = Self::default();
        this.extend(records);
        this
    }
}

impl Serialize for Records {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(&self.by_cluster)
    }
}

impl<'de> Deserialize<'de> for Records {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(BTreeMap::<ClusterName, Arc<Migration>>::deserialize(deserializer)?.into_values().collect())
    }
}

#[cfg(test)]
impl State {
    /// Stores one more change: a start of that cluster's migration, or its abort.
    pub(crate) fn change_for_test(&mut self, cluster: &str, is_closed: bool) {
        let now = jiff::Timestamp::UNIX_EPOCH;
        let record = Migration::draining(
            cluster.parse().unwrap(),
            Default::default(),
            "a".parse().unwrap(),
            None,
            now,
        );
        let record = if is_closed { record } else { record.aborted(now) };
        self.revision += 1;
        self.migrations.insert(Migration { revision: self.revision, ..record }.into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_indexes_agree_with_a_search_of_all_records() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut state = State::default();
        for _ in 0..200 {
            let earlier = state.clone();
            for _ in 0..random.usize(..9) {
                let cluster = format!("c{}", random.usize(..300));
                match random.usize(..4) {
                    0 => drop(state.migrations.remove(&cluster.parse().unwrap())),
                    draw => state.change_for_test(&cluster, draw == 1),
                }
            }
            assert!(state.closed().eq(state.migrations.values().filter(|record| record.phase.is_closed())));
            let mut patched = earlier.migrations.clone();
            for (old, new) in state.differences(&earlier) {
                assert_ne!(old, new);
                match new {
                    Some(new) => assert_eq!(patched.insert(new.clone()).as_ref(), old),
                    None => assert_eq!(patched.remove(&old.unwrap().cluster).as_ref(), old),
                }
            }
            assert_eq!(patched, state.migrations);
        }
    }
}
