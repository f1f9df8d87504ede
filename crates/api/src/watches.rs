//! The JSON by which a mover has the gate carry a cluster's open watches to the destination.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Owner;

/// Where watches leave the origin and join the destination. Also part of the state's stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Handover {
    /// The destination has every change up to this revision of the origin.
    pub origin_revision: u64,
    /// The destination's revision after the last of those changes.
    pub destination_revision: u64,
    /// `changes` covers the origin's revisions after this one.
    pub changes_after: u64,
    /// The revision of the last change of each `resource` or `resource/namespace`. A resource is a plural without a group.
    pub changes: BTreeMap<String, u64>,
}

impl Handover {
    pub const MAX_CHANGES: usize = 200;

    /// A revision after which the origin has no event for a watch of `resource`, in all namespaces if `namespace` is empty.
    pub fn last_change(&self, resource: &str, namespace: &str) -> u64 {
        let is_watched = |scope: &str| match scope.split_once('/') {
            Some((changed, within)) => changed == resource && (namespace.is_empty() || within == namespace),
            None => scope == resource,
        };
        let changes = self.changes.iter().filter(|(scope, _)| is_watched(scope));
        changes.map(|(_, revision)| *revision).fold(self.changes_after, u64::max)
    }
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct FinishRequest {
    /// Carries the watches that a start with `keepWatches` has left open. The caller must then put every key again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub handover: Option<Handover>,
}

/// How far a mover is with putting every key again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub enum RewriteState {
    #[default]
    Running,
    Done,
    /// Every client must list again.
    Failed,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RewriteRequest {
    /// The migration's owner. Default: `admin`.
    #[schema(value_type = Option<String>)]
    pub owner: Option<Owner>,
    pub state: RewriteState,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ConfirmRequest {
    /// A revision that the watch caches of the cluster's shard have reached.
    pub revision: u64,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
pub struct ConfirmedWatches {
    pub open: usize,
    /// The watches that are known to have had every event up to the revision.
    pub confirmed: usize,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_watch_waits_only_for_changes_that_it_may_see() {
        let changes = [("pods/a", 12), ("pods/b", 15), ("nodes", 13), ("podtemplates/a", 19)];
        let changes = changes.map(|(scope, revision)| (scope.into(), revision)).into();
        let handover = Handover { origin_revision: 20, destination_revision: 99, changes_after: 10, changes };
        for (resource, namespace, expected) in
            [("pods", "", 15), ("pods", "a", 12), ("pods", "c", 10), ("nodes", "a", 13), ("secrets", "", 10)]
        {
            assert_eq!(handover.last_change(resource, namespace), expected, "{resource} {namespace}");
        }
    }
}
