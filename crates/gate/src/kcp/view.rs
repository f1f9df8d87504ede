//! The LogicalClusterMigration objects as this replica's feed has seen them.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use jiff::Timestamp;
use wire::ClusterName;

use crate::migration::state::{FeedPosition, Migration, Observed};

#[derive(Default)]
pub(super) struct View {
    /// The objects by cluster, and then by UID.
    by_cluster: HashMap<ClusterName, BTreeMap<String, Observed>>,
    cluster_by_uid: HashMap<String, ClusterName>,
    /// The feed's position: the objects are at least this new.
    pub(super) feed_position: Option<FeedPosition>,
}

impl View {
    pub(super) fn len(&self) -> usize {
        self.cluster_by_uid.len()
    }

    pub(super) fn clusters(&self) -> impl Iterator<Item = &ClusterName> {
        self.by_cluster.keys()
    }

    pub(super) fn uids(&self) -> impl Iterator<Item = &String> {
        self.cluster_by_uid.keys()
    }

    pub(super) fn has(&self, uid: &str) -> bool {
        self.cluster_by_uid.contains_key(uid)
    }

    pub(super) fn of(&self, cluster: &ClusterName) -> impl Iterator<Item = &Observed> {
        self.by_cluster.get(cluster).into_iter().flat_map(BTreeMap::values)
    }

    /// Whether `record` must be kept, because without it a completed object might reopen and fence the cluster a second
    /// time. A feed that lags cannot rule that out.
    pub(super) fn needs(&self, record: &Migration, fence: Duration, now: Timestamp) -> bool {
        self.feed_position.is_none_or(|feed_position| feed_position.may_be_behind(record))
            || self.of(&record.cluster).any(|object| object.progress.needs_fence(fence, now))
    }

    pub(super) fn insert(&mut self, cluster: ClusterName, observed: Observed) {
        self.cluster_by_uid.insert(observed.uid.clone(), cluster.clone());
        self.by_cluster.entry(cluster).or_default().insert(observed.uid.clone(), observed);
    }

    /// Returns the cluster that the removed object named.
    pub(super) fn remove(&mut self, uid: &str) -> Option<ClusterName> {
        let cluster = self.cluster_by_uid.remove(uid)?;
        let others = self.by_cluster.get_mut(&cluster)?;
        others.remove(uid);
        if others.is_empty() {
            self.by_cluster.remove(&cluster);
        }
        Some(cluster)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_view_without_the_object_frees_a_record_only_once_it_has_caught_up() {
        let record = json!({
            "cluster": "team", "phase": "Completed", "owner": "kcp", "origin": "a", "paths": [], "hold": null, "fence": null,
            "revision": 3, "startedAt": Timestamp::UNIX_EPOCH, "kcp": {"claims": {}, "finished": ["uid"], "seen": 70},
        });
        let record = serde_json::from_value(record).unwrap();
        for (feed_position, is_needed) in
            [(None, true), (Some((69, 2)), true), (Some((70, 2)), false), (Some((1, 3)), false)]
        {
            let feed_position = feed_position
                .map(|(version, later_than)| FeedPosition { version: Some(version), later_than });
            let view = View { feed_position, ..View::default() };
            assert_eq!(view.needs(&record, Duration::ZERO, Timestamp::now()), is_needed, "{feed_position:?}");
        }
    }
}
