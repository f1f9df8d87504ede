//! Decides whether a controller did its job, by comparing a run with two runs that had no faults.
//!
//! `mirror` keeps a copy of the clusters. The rest is pure: `normalize` removes incidental fields, `compare` reports
//! differences where the two reference runs agree, `changes` counts deletions, `replacement` finds Pods on an old
//! configuration, `excuse` drops the differences that a plan itself explains, and `secrets` finds values to hide.

mod changes;
mod compare;
mod copy;
mod excuse;
mod mirror;
mod normalize;
mod replacement;
mod secrets;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

pub(super) use changes::{Changes, needless};
use compact_str::CompactString;
pub(crate) use compare::Difference;
pub(super) use compare::{Comparison, compare};
pub(super) use excuse::Excuse;
pub(super) use mirror::Mirror;
pub(super) use normalize::{Ignored, is_revision};
pub(super) use replacement::unreplaced_pods;
pub(crate) use secrets::SecretValues;

use crate::{
    Cluster,
    cluster::Resource,
    layers::record::{Target, clipped, slashed},
};

/// The most entries in a `Footprint`.
const MAX_SCOPE: usize = 10_000;

/// Names an object in one of a run's clusters.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Key {
    /// Empty for the first cluster.
    pub(crate) cluster: CompactString,
    /// Such as `deployments.apps`.
    pub(crate) resource: CompactString,
    pub(crate) namespace: CompactString,
    pub(crate) name: CompactString,
}

impl Key {
    pub(super) fn of(cluster: &Cluster, resource: &Resource, namespace: Option<&str>, name: &str) -> Self {
        Self {
            cluster: cluster.name.as_str().into(),
            resource: resource.name.as_str().into(),
            namespace: cluster.namespace_of(resource, namespace).into(),
            name: name.into(),
        }
    }

    pub(super) fn of_target(target: &Target) -> Self {
        let Target { cluster, resource, namespace, name, .. } = target.clone();
        Self {
            cluster,
            namespace: if resource == "namespaces" { "".into() } else { namespace },
            resource,
            name,
        }
    }

    /// The key without namespace and name, which stands for all objects of the resource.
    pub(super) fn collection(&self) -> Self {
        Self { cluster: self.cluster.clone(), resource: self.resource.clone(), ..Self::default() }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [&self.resource, &self.namespace, &self.name].map(CompactString::as_str);
        f.write_str(&clipped(&slashed(parts)))?;
        if self.cluster.is_empty() { Ok(()) } else { write!(f, " in cluster {}", self.cluster) }
    }
}

/// The objects that are compared: all in a namespace that was written to, and the cluster-scoped objects that were
/// written. The rest of a shared cluster can then change freely.
#[derive(Clone, Default)]
pub(crate) struct Footprint(BTreeSet<Key>);

impl Footprint {
    /// The default namespace of each cluster, where a `run` step writes unless it names another.
    pub(super) fn of_contexts(clusters: &[Arc<Cluster>]) -> Self {
        let key = |cluster: &Arc<Cluster>| Key {
            cluster: cluster.name.as_str().into(),
            namespace: cluster.namespace.as_str().into(),
            ..Key::default()
        };
        Self(clusters.iter().map(key).collect())
    }

    /// A cluster-scoped `object` without a name, as from a `generateName`, adds its whole resource.
    pub(super) fn add(&mut self, object: Key) {
        if self.0.len() < MAX_SCOPE {
            self.0.insert(Self::entry_for(&object));
        }
    }

    pub(super) fn include(&mut self, other: &Self) {
        other.0.iter().for_each(|entry| self.add(entry.clone()));
    }

    fn contains(&self, object: &Key) -> bool {
        self.0.contains(&Self::entry_for(object))
            || (object.namespace.is_empty() && self.0.contains(&object.collection()))
    }

    fn namespaces<'a>(&'a self, cluster: &'a str) -> impl Iterator<Item = &'a str> {
        let entries =
            self.0.iter().filter(move |entry| entry.cluster == cluster && !entry.namespace.is_empty());
        entries.map(|entry| entry.namespace.as_str())
    }

    fn entry_for(object: &Key) -> Key {
        match object.namespace.as_str() {
            "" => object.clone(),
            _ => Key { resource: "".into(), name: "".into(), ..object.clone() },
        }
    }
}

/// Every object at one moment, as JSON.
pub(crate) type ClusterState = BTreeMap<Key, Arc<str>>;

/// What one run without faults did.
pub(crate) struct Trace {
    /// The states that a run with faults must also reach, in order.
    pub(super) states: Vec<ClusterState>,
    pub(super) changes: Changes,
    /// In `explore`, the changes until the end of each step.
    pub(super) changes_after: Vec<Changes>,
    /// In `explore`, the steps in which COMMAND ran a command in a Pod.
    pub(super) steps_with_exec: Vec<usize>,
    pub(super) has_written: bool,
    /// Whether COMMAND kept failing for lack of its application, which does not run in a sandbox.
    pub(super) has_backed_off: bool,
    pub(super) has_reacted_to_last_step: bool,
    pub(super) scope: Footprint,
    pub(super) secrets: SecretValues,
}

impl Trace {
    /// Whether both runs have the same numbers of objects in each state, and both or neither reacted to the last step.
    pub(super) fn agrees_with(&self, other: &Self) -> bool {
        let mut scope = self.scope.clone();
        scope.include(&other.scope);
        let is_steady = |(one, other)| compare([one, other], one, &scope, &self.secrets).unsteady.is_empty();
        self.has_reacted_to_last_step == other.has_reacted_to_last_step
            && self.states.iter().zip(&other.states).all(is_steady)
    }
}

/// Two runs without faults.
pub(super) type Reference = [Trace; 2];
