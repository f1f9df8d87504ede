//! Resolves workspace paths to cluster names, from the paths that have been declared.
//!
//! kcp walks a path one segment at a time, so a cluster has as many spellings as it has ancestors:
//! `root:org:team` and `<name of org>:team`. The index walks the same way, and so also knows every
//! spelling that follows from the declared ones.

use std::{collections::HashMap, sync::Arc};

use compact_str::CompactString;
use wire::{ClusterName, WorkspacePath};

use super::records::SharedMap;

/// The index is rebuilt once as many keys have changed as it was built with, and at least this many.
const MIN_CHANGED: usize = 4096;

/// A declaration that a path names a cluster.
pub(super) type Claim<'a> = (&'a WorkspacePath, &'a ClusterName);

/// Both maps are keyed by the path with its longest known prefix replaced by that cluster's name.
#[derive(Clone, Debug, Default)]
pub(super) struct PathIndex {
    built: Arc<HashMap<CompactString, Node>>,
    /// The nodes that have changed since the last rebuild. Each overrides the same key in `built`.
    changed: SharedMap<CompactString, Node>,
    /// Whether the declarations form a cycle. Such an index never settles, so every change rebuilds it.
    has_cycle: bool,
}

#[derive(Clone, Debug, Default)]
struct Node {
    cluster: Option<ClusterName>,
    claims: usize,
    /// Whether the claims name different clusters.
    is_contested: bool,
    /// Whether a longer path leads through this node, so that the longer path's key depends on `cluster`.
    has_children: bool,
}

/// The change cannot be made in place, so the index must be rebuilt.
pub(super) struct NeedsRebuild;

impl PathIndex {
    /// If two clusters declare the same path, the later declaration wins.
    pub(super) fn new(declared: &[Claim<'_>]) -> Self {
        // A key depends on the keys of its ancestors, so each round settles at least one more level of the tree.
        const MAX_ROUNDS: usize = 32;
        let mut index = Self::default();
        for _ in 0..MAX_ROUNDS {
            let mut nodes = HashMap::<_, Node>::with_capacity(declared.len());
            for &(path, name) in declared {
                let key =
                    index.key(path, |parent| nodes.entry(parent.clone()).or_default().has_children = true);
                let node = nodes.entry(key).or_default();
                node.is_contested |= node.cluster.replace(name.clone()).is_some_and(|other| other != *name);
                node.claims += 1;
            }
            let is_settled = nodes.iter().all(|(key, node)| node.cluster.as_ref() == index.cluster(key))
                && index.built.iter().all(|(key, node)| node.cluster.is_none() || nodes.contains_key(key));
            index = Self { built: nodes.into(), changed: SharedMap::new(), has_cycle: !is_settled };
            if is_settled {
                break;
            }
        }
        index
    }

    pub(super) fn add(&mut self, (path, name): Claim<'_>) -> Result<(), NeedsRebuild> {
        let mut parents = Vec::new();
        let key = self.key(path, |parent| parents.push(parent.clone()));
        for parent in parents {
            self.change(parent)?.has_children = true;
        }
        let node = self.change(key)?;
        if node.cluster.as_ref().map_or(node.has_children, |other| other != name) {
            return Err(NeedsRebuild);
        }
        node.cluster = Some(name.clone());
        node.claims += 1;
        Ok(())
    }

    /// `path` must have been claimed.
    pub(super) fn remove(&mut self, path: &WorkspacePath) -> Result<(), NeedsRebuild> {
        let node = self.change(self.key(path, |_| ()))?;
        node.claims = node.claims.checked_sub(1).ok_or(NeedsRebuild)?;
        if node.is_contested || node.has_children {
            return Err(NeedsRebuild);
        }
        node.cluster.take_if(|_| node.claims == 0);
        Ok(())
    }

    /// Handles a claim whose priority has changed, which matters only if several clusters claim the path.
    pub(super) fn rerank(&mut self, path: &WorkspacePath) -> Result<(), NeedsRebuild> {
        if self.change(self.key(path, |_| ()))?.is_contested { Err(NeedsRebuild) } else { Ok(()) }
    }

    fn change(&mut self, key: CompactString) -> Result<&mut Node, NeedsRebuild> {
        // A key stays in `changed` when its last claim is removed, so a rebuild must come in time.
        if self.has_cycle || self.changed.len() >= self.built.len().max(MIN_CHANGED) {
            return Err(NeedsRebuild);
        }
        let built = self.built.get(&key);
        Ok(self.changed.get_or_insert_cow(key, || built.cloned().unwrap_or_default()))
    }

    pub(super) fn resolve(&self, path: &WorkspacePath) -> Option<ClusterName> {
        let path = path.with_home_resolved();
        path.as_name().or_else(|| self.cluster(&self.key(&path, |_| ())).cloned())
    }

    fn cluster(&self, key: &str) -> Option<&ClusterName> {
        self.changed.get(key).or_else(|| self.built.get(key))?.cluster.as_ref()
    }

    /// `on_parent` is called with the key of each of the path's ancestors.
    fn key(&self, path: &WorkspacePath, mut on_parent: impl FnMut(&CompactString)) -> CompactString {
        let mut key = CompactString::default();
        for segment in path.with_home_resolved().as_str().split(':') {
            if !key.is_empty() {
                on_parent(&key);
                if let Some(parent) = self.cluster(&key) {
                    key = parent.as_str().into();
                }
                key.push(':');
            }
            key.push_str(segment);
        }
        key
    }

    #[cfg(test)]
    pub(super) fn clusters(&self) -> HashMap<&CompactString, &ClusterName> {
        self.built
            .keys()
            .chain(self.changed.into_iter().map(|(key, _)| key))
            .filter_map(|key| Some((key, self.cluster(key)?)))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_in_place_gives_the_same_index_as_a_rebuild() {
        let mut random = fastrand::Rng::with_seed(17);
        let mut in_place = 0;
        for _ in 0..400 {
            let mut claims = Vec::<(WorkspacePath, ClusterName)>::new();
            let mut index = PathIndex::default();
            for _ in 0..12 {
                let outcome = if claims.is_empty() || random.u8(..3) > 0 {
                    let segments =
                        Vec::from_iter((0..random.u8(1..4)).map(|_| ["a", "b"][random.usize(..2)]));
                    let path =
                        format!("{}:{}", ["root", "root", "c0", "c1"][random.usize(..4)], segments.join(":"));
                    let claim = (path.parse().unwrap(), format!("c{}", random.u8(..6)).parse().unwrap());
                    claims.insert(random.usize(..=claims.len()), Clone::clone(&claim));
                    index.add((&claim.0, &claim.1))
                } else {
                    index.remove(&claims.remove(random.usize(..claims.len())).0)
                };
                let rebuilt = PathIndex::new(&Vec::from_iter(claims.iter().map(|(path, name)| (path, name))));
                if outcome.is_ok() {
                    assert_eq!(index.clusters(), rebuilt.clusters(), "{claims:?}");
                    in_place += 1;
                } else {
                    index = rebuilt;
                }
            }
        }
        assert!(in_place > 2400, "only {in_place} of 4800 changes were made in place");
    }

    #[test]
    fn a_new_workspace_changes_only_the_keys_on_its_path() {
        let claim =
            |n| (format!("root:org{}:w{n}", n % 10).parse().unwrap(), format!("c{n}").parse().unwrap());
        let claims: Vec<(WorkspacePath, ClusterName)> = (0..=1000).map(claim).collect();
        let ((path, name), earlier) = claims.split_last().unwrap();
        let mut index = PathIndex::new(&Vec::from_iter(earlier.iter().map(|(path, name)| (path, name))));
        assert!(index.add((path, name)).is_ok() && index.rerank(path).is_ok());
        assert_eq!((index.resolve(path).as_ref(), index.changed.len()), (Some(name), 3));
    }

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
