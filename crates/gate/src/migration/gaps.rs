//! Ways in which a closed cluster's data might still be reachable. Starting a migration warns of them.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use quick_cache::sync::Cache;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use wire::{RequestInfo, Scope, ShardKind, WorkspacePath};

use super::state::{Migration, Snapshot};

/// How many undeclared workspace paths are remembered, and for how long.
const MAX_UNKNOWN_PATHS: usize = 256;
const UNKNOWN_PATH_MEMORY: Duration = Duration::from_secs(3600);
/// How many paths or clusters one warning lists.
const MAX_LISTED: usize = 10;

/// What one process has seen that a start should warn of.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct SeenGaps {
    /// Some of the workspace paths that the process could not resolve.
    #[schema(value_type = Vec<String>)]
    unknown_paths: Vec<WorkspacePath>,
    /// Whether clients have asked for resources without naming a cluster.
    saw_unnamed: bool,
}

/// Remembers the requests that were forwarded without a known cluster, which a migration would not stop.
pub(crate) struct CoverageGaps {
    unknown_paths: Cache<WorkspacePath, Instant>,
    saw_unnamed: AtomicBool,
}

impl Default for CoverageGaps {
    fn default() -> Self {
        Self { unknown_paths: Cache::new(MAX_UNKNOWN_PATHS), saw_unnamed: AtomicBool::new(false) }
    }
}

impl CoverageGaps {
    pub(super) fn note(&self, scope: &Scope, info: &RequestInfo) {
        let is_fresh =
            |path| self.unknown_paths.get(path).is_some_and(|seen| seen.elapsed() < UNKNOWN_PATH_MEMORY / 60);
        match scope {
            Scope::Cluster(path) if !is_fresh(path) => {
                self.unknown_paths.insert(path.clone(), Instant::now())
            }
            Scope::Unnamed if !info.resource.is_empty() => self.saw_unnamed.store(true, Relaxed),
            _ => {}
        }
    }

    /// What this process has noted, for the warnings of a start on this or another replica.
    pub(crate) fn seen(&self, snapshot: &Snapshot) -> SeenGaps {
        let recent = self.unknown_paths.iter().filter(|(_, seen)| seen.elapsed() < UNKNOWN_PATH_MEMORY);
        let unknown = recent
            .map(|(path, _)| path)
            .filter(|path| !snapshot.topology.has_lookup && snapshot.resolve(path).is_none());
        let unknown_paths = unknown.take(MAX_LISTED + 1).collect();
        let saw_unnamed = self.saw_unnamed.load(Relaxed);
        SeenGaps { unknown_paths, saw_unnamed }
    }

    /// The warnings for the start of `migration`. `seen` is what the other replicas have noted.
    pub(crate) fn warnings(
        &self,
        snapshot: &Snapshot,
        migration: &Migration,
        mut seen: Vec<SeenGaps>,
    ) -> Vec<String> {
        seen.push(self.seen(snapshot));
        let unknown: BTreeSet<_> = seen.iter().flat_map(|seen| &seen.unknown_paths).collect();
        let unknown = unknown.into_iter().filter(|path| snapshot.resolve(path).is_none());
        let mut warnings = Vec::from_iter(listed(unknown).map(|paths| {
            format!(
                "clients have used workspace paths that the gate cannot resolve ({paths}); any that names this \
                 cluster is still open, so repeat the start with it in `paths`"
            )
        }));
        if seen.iter().any(|seen| seen.saw_unnamed) {
            warnings.push(
                "clients have asked for resources without naming a cluster, which no migration stops on a kcp \
                 shard; if the shard is a plain API server, set `kind: kubernetes` in the config"
                    .into(),
            );
        }
        let topology = &snapshot.topology;
        let ends = topology.shards.iter().filter(|(name, kind)| {
            *kind == ShardKind::Kubernetes
                && (*name == migration.origin || Some(name) == migration.destination.as_ref())
        });
        for (shard, _) in ends {
            let others = topology.clusters.keys().filter(|other| **other != migration.cluster);
            warnings.extend(listed(others.filter(|other| snapshot.route(other) == topology.shard_id(shard))).map(|others| {
                format!("shard \"{shard}\" is a plain API server, so its data is also reachable as cluster {others}")
            }));
        }
        warnings
    }
}

fn listed(items: impl Iterator<Item = impl ToString>) -> Option<String> {
    let mut items: Vec<String> = items.take(MAX_LISTED + 1).map(|item| item.to_string()).collect();
    if let Some(one_too_many) = items.get_mut(MAX_LISTED) {
        *one_too_many = "and more".into();
    }
    (!items.is_empty()).then(|| items.join(", "))
}
