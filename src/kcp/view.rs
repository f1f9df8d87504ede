//! The objects as one feed has seen them.

use std::collections::{BTreeMap, HashMap};

use crate::{api::ClusterName, state::Observed};

#[derive(Default)]
pub(super) struct View {
    /// And then by UID.
    by_cluster: HashMap<ClusterName, BTreeMap<String, Observed>>,
    /// The cluster of each UID.
    homes: HashMap<String, ClusterName>,
}

impl View {
    pub(super) fn len(&self) -> usize {
        self.homes.len()
    }

    pub(super) fn clusters(&self) -> impl Iterator<Item = &ClusterName> {
        self.by_cluster.keys()
    }

    pub(super) fn of(&self, cluster: &ClusterName) -> impl Iterator<Item = &Observed> {
        self.by_cluster.get(cluster).into_iter().flat_map(BTreeMap::values)
    }

    pub(super) fn insert(&mut self, cluster: ClusterName, observed: Observed) {
        self.homes.insert(observed.uid.clone(), cluster.clone());
        self.by_cluster.entry(cluster).or_default().insert(observed.uid.clone(), observed);
    }

    /// Returns the cluster that it named.
    pub(super) fn remove(&mut self, uid: &str) -> Option<ClusterName> {
        let cluster = self.homes.remove(uid)?;
        let others = self.by_cluster.get_mut(&cluster)?;
        others.remove(uid);
        if others.is_empty() {
            self.by_cluster.remove(&cluster);
        }
        Some(cluster)
    }
}
