//! Resolves workspace paths to cluster names, from the paths that have been declared.
//!
//! kcp walks a path one segment at a time, so a cluster has as many spellings as it has ancestors:
//! `root:org:team` and `<name of org>:team`. The index walks the same way, and so also knows every
//! spelling that follows from the declared ones.

use std::collections::HashMap;

use compact_str::CompactString;

use crate::kubernetes::{ClusterName, WorkspacePath};

#[derive(Debug, Default, PartialEq)]
pub(super) struct PathIndex {
    /// Keyed by the path with its longest known prefix replaced by that cluster's name.
    clusters: HashMap<CompactString, ClusterName>,
}

impl PathIndex {
    /// If two clusters declare the same path, the later declaration wins.
    pub(super) fn new(declared: &[(&WorkspacePath, &ClusterName)]) -> Self {
        // A key depends on the keys of its ancestors, so each round settles at least one more level of the tree.
        // Declarations that form a cycle never settle, hence the limit.
        const MAX_ROUNDS: usize = 32;
        let mut index = Self::default();
        for _ in 0..MAX_ROUNDS {
            let clusters = declared.iter().map(|&(path, name)| (index.key(path), name.clone())).collect();
            let next = Self { clusters };
            if next == index {
                break;
            }
            index = next;
        }
        index
    }

    pub(super) fn resolve(&self, path: &WorkspacePath) -> Option<ClusterName> {
        let path = path.with_home_resolved();
        path.as_name().or_else(|| self.clusters.get(&self.key(&path)).cloned())
    }

    fn key(&self, path: &WorkspacePath) -> CompactString {
        let mut key = CompactString::default();
        for segment in path.with_home_resolved().as_str().split(':') {
            if let Some(parent) = self.clusters.get(&key) {
                key = parent.as_str().into();
            }
            if !key.is_empty() {
                key.push(':');
            }
            key.push_str(segment);
        }
        key
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_that_follows_from_the_declared_ones_resolves() {
        let declared: Vec<(WorkspacePath, ClusterName)> = [
            ("t:sub", "s"),
            ("root:org:team", "t"),
            ("root:org", "o"),
            ("user:alice:ws", "w"),
            ("root:x:y", "y"),
        ]
        .map(|(path, name)| (path.parse().unwrap(), name.parse().unwrap()))
        .into();
        let index = PathIndex::new(&declared.iter().map(|(path, name)| (path, name)).collect::<Vec<_>>());
        for (path, name) in [
            ("t", Some("t")),
            ("root:org:team", Some("t")),
            ("o:team", Some("t")),
            ("root:org:team:sub", Some("s")),
            ("o:team:sub", Some("s")),
            ("v1u4alow0iv9:ws", Some("w")),
            ("user:alice", Some("v1u4alow0iv9")),
            ("root:x:y", Some("y")),
            ("root:x", None),
            ("root:org:other", None),
            ("root:team", None),
        ] {
            let resolved = index.resolve(&path.parse().unwrap());
            assert_eq!(resolved.as_ref().map(ClusterName::as_str), name, "{path}");
        }
    }
}
