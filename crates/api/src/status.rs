//! The JSON of `/v1/status` and `/v1/replicas`.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use wire::{ClusterName, ShardKind, ShardName, seal::Seal};

/// The gate and its shards.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct GateStatus {
    pub version: String,
    /// The address of the client listener.
    #[schema(value_type = String)]
    pub listen: SocketAddr,
    /// The clusters that have an address of their own.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schema(value_type = BTreeMap<String, String>)]
    pub cluster_addresses: BTreeMap<ClusterName, SocketAddr>,
    pub shards: Vec<ShardStatus>,
    /// What is wrong with the places of clusters.
    pub routes: Vec<RouteProblem>,
    #[schema(value_type = Vec<String>)]
    pub closed_clusters: Vec<ClusterName>,
    #[schema(value_type = Vec<String>)]
    pub fenced_clusters: Vec<ClusterName>,
    pub held_requests: usize,
    pub open_watches: usize,
    pub open_streams: usize,
    /// Faults that have not ended. Null unless faults are enabled.
    pub faults: Option<usize>,
    /// Null unless the gate follows kcp.
    pub follower: Option<FollowerStatus>,
    /// Empty on a gate with a state folder.
    pub replicas: Vec<ReplicaStatus>,
    /// Null on a gate with a state folder.
    pub store: Option<StoreStatus>,
    /// The gates under `kcp.gates`, each by the name of its shard.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gates: Vec<ShardStatus>,
    /// Why changed files could not be reloaded.
    pub reload_problems: Vec<String>,
}

/// Something that an operator should mend about where a cluster is.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct RouteProblem {
    #[schema(value_type = String)]
    pub cluster: ClusterName,
    pub kind: RouteProblemKind,
    /// The cause and the mend.
    pub message: String,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
pub enum RouteProblemKind {
    /// The cluster's shard is sealed, so its requests get 503.
    Sealed,
    /// The revision of the cluster's shard is below the floor, so every watch is expired.
    BelowFloor,
    /// A move has finished, and its origin has no permanent seal.
    OriginNotSealed,
    /// `clusters[].shard` names a shard that the cluster has left.
    ConfigOutOfDate,
}

/// The GateState that holds the replicas' state.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct StateObject {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

/// This replica, and the store that it shares with the others.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct StoreStatus {
    pub replica: String,
    pub object: StateObject,
    /// The revision of the state that this replica serves.
    pub revision: u64,
    /// The most that the replica's state lags the store. A healthy replica swings between 0 and 5.
    pub behind_seconds: f64,
    pub tasks: Vec<TaskStatus>,
}

/// A background task of a replica.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct TaskStatus {
    pub name: String,
    /// Why the task's last attempt failed, if it has not recovered since.
    pub problem: Option<String>,
    /// Attempts that have failed since the gate started.
    pub failures: u64,
}

/// A registered replica.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReplicaStatus {
    pub name: String,
    /// Whether this is the replica that answered the call.
    pub is_self: bool,
    /// The address at which the other replicas call this one.
    pub advertise: String,
    pub version: String,
    #[schema(value_type = String, format = DateTime)]
    pub started_at: Timestamp,
    /// The latest revision that the replica has reported serving.
    pub acknowledged: u64,
    /// Closed clusters for which the replica still has outstanding writes.
    #[schema(value_type = Vec<String>)]
    pub draining: Vec<ClusterName>,
    /// Whether the replica answers at all. An unreachable replica may still be forwarding requests.
    pub reachable: bool,
    /// Why the probe of the advertised address, made for this request, failed.
    pub problem: Option<String>,
    /// Whether the replica's config has the same shard names and clusters as that of the answering replica.
    pub routes_alike: bool,
    /// Faults are each replica's own. 0 if the replica does not answer.
    pub active_faults: usize,
}

impl ReplicaStatus {
    pub fn trouble(&self) -> Option<&str> {
        self.problem
            .as_deref()
            .or((!self.routes_alike).then_some("has other shards or clusters in its config"))
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct ReplicaList {
    pub items: Vec<ReplicaStatus>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct FollowerStatus {
    /// Whether the follower has listed kcp's migrations since the gate started.
    pub synced: bool,
    /// The most that the follower lags kcp. A healthy follower swings between 0 and 5.
    pub behind_seconds: f64,
    /// Why the follower's last attempt failed, if it has not caught up since.
    pub problem: Option<String>,
    /// Attempts that have failed since the gate started.
    pub failures: u64,
    /// The number of LogicalClusterMigrations that the follower knows.
    pub objects: usize,
    /// Clusters that stay closed because their LogicalClusterMigration was deleted during the move.
    #[schema(value_type = Vec<String>)]
    pub abandoned_clusters: Vec<ClusterName>,
    /// The config's `kcp.shard`.
    pub shard: String,
    /// The config's `kcp.hold`.
    #[serde(with = "wire::duration")]
    #[schema(value_type = String, example = "8s")]
    pub hold: Duration,
    /// Problems with the setup that a move has revealed.
    pub warnings: Vec<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct ShardStatus {
    #[schema(value_type = String)]
    pub name: ShardName,
    pub kind: ShardKind,
    /// The first of the shard's URLs.
    pub url: String,
    /// Whether any endpoint answered a probe made for this request.
    pub healthy: bool,
    /// What is wrong with an unhealthy shard.
    pub problem: Option<String>,
    /// The shard's permanent seal, if the gate has seen one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seal: Option<Seal>,
    /// Open connections to the shard.
    pub connections: usize,
    /// The clusters that a plain API server serves now. Empty for a kcp shard.
    #[schema(value_type = Vec<String>)]
    pub clusters: Vec<ClusterName>,
    pub endpoints: Vec<EndpointStatus>,
}

/// One API server of a shard.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct EndpointStatus {
    pub url: String,
    /// The IP address, if the URL's host name has several.
    pub address: Option<String>,
    /// Whether the endpoint answered a probe made for this request.
    pub healthy: bool,
    pub problem: Option<String>,
    pub connections: usize,
}
