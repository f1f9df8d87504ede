//! The shards and clusters that the config declares.

use std::collections::BTreeMap;

use crate::{
    kubernetes::{ClusterName, ShardKind, ShardName, WorkspacePath},
    util::secret::{hex, sha256},
};

/// A shard's position in the config.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ShardId(pub(crate) usize);

#[derive(Clone, Debug)]
pub(crate) struct DeclaredCluster {
    pub(crate) shard: ShardId,
    pub(crate) paths: Vec<WorkspacePath>,
}

/// The declared shards and clusters. There is at least one shard, and every `ShardId` is a valid index.
#[derive(Clone, Debug)]
pub(crate) struct Topology {
    pub(crate) shards: Vec<(ShardName, ShardKind)>,
    pub(crate) clusters: BTreeMap<ClusterName, DeclaredCluster>,
    /// The cluster of requests that name none.
    pub(crate) default_cluster: Option<ClusterName>,
    /// Whether a shard is asked about the workspace paths that are not declared.
    pub(crate) has_lookup: bool,
}

impl Topology {
    /// If the first shard is a plain API server and no cluster is declared, adds the cluster `default` on that shard.
    pub(crate) fn new(
        shards: Vec<(ShardName, ShardKind)>,
        mut clusters: BTreeMap<ClusterName, DeclaredCluster>,
        default_cluster: Option<ClusterName>,
    ) -> Self {
        let is_plain = matches!(shards.first(), Some((_, ShardKind::Kubernetes)));
        if is_plain && clusters.is_empty() {
            clusters.insert(ClusterName::DEFAULT, DeclaredCluster { shard: ShardId(0), paths: Vec::new() });
        }
        let implied = (is_plain && clusters.contains_key("default")).then_some(ClusterName::DEFAULT);
        Self { shards, clusters, default_cluster: default_cluster.or(implied), has_lookup: false }
    }

    pub(crate) fn shard_id(&self, name: &ShardName) -> Option<ShardId> {
        self.shards.iter().position(|(candidate, _)| candidate == name).map(ShardId)
    }

    pub(crate) fn shard_name(&self, id: ShardId) -> &ShardName {
        &self.shards[id.0].0
    }

    /// A short hash that is equal for two configs that route alike.
    pub(crate) fn fingerprint(&self) -> String {
        let shards: BTreeMap<_, _> = self.shards.iter().cloned().collect();
        let clusters = self.clusters.iter().map(|(name, c)| (name, self.shard_name(c.shard), &c.paths));
        let catch_all = self.catch_all().map(|id| self.shard_name(id));
        let all = (shards, catch_all, Vec::from_iter(clusters), &self.default_cluster, self.has_lookup);
        hex(&sha256(&serde_json::to_vec(&all).unwrap_or_default())[..8])
    }

    /// The shards' names, separated by commas, for messages.
    pub(crate) fn shard_names(&self) -> String {
        self.shards.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", ")
    }

    /// The shard that gets all undeclared clusters: the first, if it is kcp. Only kcp can tell such clusters apart.
    pub(crate) fn catch_all(&self) -> Option<ShardId> {
        matches!(self.shards.first(), Some((_, ShardKind::Kcp))).then_some(ShardId(0))
    }

    /// Whether a request without a `/clusters/<x>` prefix goes to a shard that finds the cluster from the token.
    pub(crate) fn routes_by_token(&self) -> bool {
        self.default_cluster.is_none() && self.catch_all().is_some()
    }

    /// Shards `a` and `b`, and on `a` the cluster `team`, also known as `root:org:team`.
    #[cfg(test)]
    pub(crate) fn example(kind: ShardKind) -> Self {
        let team = DeclaredCluster { shard: ShardId(0), paths: vec!["root:org:team".parse().unwrap()] };
        let shards = ["a", "b"].map(|name| (name.parse().unwrap(), kind)).into();
        Self::new(shards, [("team".parse().unwrap(), team)].into(), None)
    }
}
