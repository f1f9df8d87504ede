//! The shards and clusters that the config declares.

use std::{collections::BTreeMap, net::SocketAddr};

use transport::secret::{hex, sha256};
use wire::{ClusterName, ShardKind, ShardName, WorkspacePath};

/// A shard's position in the config.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ShardId(pub usize);

#[derive(Clone, Debug)]
pub struct DeclaredCluster {
    pub shard: ShardId,
    pub paths: Vec<WorkspacePath>,
}

/// The declared shards and clusters. There is at least one shard, and every `ShardId` is a valid index.
#[derive(Clone, Debug)]
pub struct Topology {
    pub shards: Vec<(ShardName, ShardKind)>,
    pub clusters: BTreeMap<ClusterName, DeclaredCluster>,
    /// The cluster of requests that name none.
    pub default_cluster: Option<ClusterName>,
    /// Whether a shard is asked about the workspace paths that are not declared.
    pub has_lookup: bool,
    /// The cluster of requests that name one of these hosts, and no cluster.
    pub hosts: BTreeMap<String, ClusterName>,
    /// The clusters that have an address of their own.
    pub listeners: BTreeMap<ClusterName, SocketAddr>,
}

impl Topology {
    /// If the first shard is a plain API server and no cluster is declared, adds the cluster `default` on that shard.
    pub fn new(
        shards: Vec<(ShardName, ShardKind)>,
        mut clusters: BTreeMap<ClusterName, DeclaredCluster>,
        default_cluster: Option<ClusterName>,
    ) -> Self {
        let is_plain = matches!(shards.first(), Some((_, ShardKind::Kubernetes)));
        if is_plain && clusters.is_empty() {
            clusters.insert(ClusterName::DEFAULT, DeclaredCluster { shard: ShardId(0), paths: Vec::new() });
        }
        let implied = (is_plain && clusters.contains_key("default")).then_some(ClusterName::DEFAULT);
        Self {
            shards,
            clusters,
            default_cluster: default_cluster.or(implied),
            has_lookup: false,
            hosts: BTreeMap::new(),
            listeners: BTreeMap::new(),
        }
    }

    pub fn shard_id(&self, name: &ShardName) -> Option<ShardId> {
        self.shards.iter().position(|(candidate, _)| candidate == name).map(ShardId)
    }

    pub fn shard_name(&self, id: ShardId) -> &ShardName {
        &self.shards[id.0].0
    }

    /// A short hash that is equal for two configs with the same routing.
    pub fn fingerprint(&self) -> String {
        let shards: BTreeMap<_, _> = self.shards.iter().cloned().collect();
        let clusters = self.clusters.iter().map(|(name, c)| (name, self.shard_name(c.shard), &c.paths));
        let catch_all = self.catch_all().map(|id| self.shard_name(id));
        let all = (shards, catch_all, Vec::from_iter(clusters), &self.default_cluster, self.has_lookup);
        let mut json = serde_json::to_vec(&all).unwrap_or_default();
        json.extend(self.hosts.iter().flat_map(|(host, cluster)| format!("{host}={cluster},").into_bytes()));
        hex(&sha256(&json)[..8])
    }

    pub fn shard_names(&self) -> String {
        self.shards.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", ")
    }

    /// The shard that gets all undeclared clusters: the first, if it is kcp. Only kcp can tell such clusters apart.
    pub fn catch_all(&self) -> Option<ShardId> {
        matches!(self.shards.first(), Some((_, ShardKind::Kcp))).then_some(ShardId(0))
    }

    /// Whether a request without a `/clusters/<x>` prefix goes to a shard that finds the cluster from the token.
    pub fn routes_by_token(&self) -> bool {
        self.default_cluster.is_none() && self.catch_all().is_some()
    }
}
