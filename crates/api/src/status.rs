//! The JSON of `/v1/status` and `/v1/replicas`.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use wire::{ClusterName, ShardKind, ShardName};

/// The gate and its shards.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct GateStatus {
    pub version: String,
    pub shards: Vec<ShardStatus>,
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
    /// Why files on disk are not in force.
    pub reload_problems: Vec<String>,
}

/// This replica, and the store that it shares with the others.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct StoreStatus {
    pub replica: String,
    /// Of the state that it serves.
    pub revision: u64,
    /// That state is at most this old. In good health it swings between 0 and 5.
    pub behind_seconds: f64,
    pub tasks: Vec<TaskStatus>,
}

/// Something that a replica does in the background.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct TaskStatus {
    pub name: String,
    /// Why its last attempt failed, if it has not recovered since.
    pub problem: Option<String>,
    /// Attempts that have failed since the gate started.
    pub failures: u64,
}

/// A registered replica.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReplicaStatus {
    pub name: String,
    /// Whether it is the one that was asked.
    pub is_self: bool,
    /// Where the others call it.
    pub advertise: String,
    pub version: String,
    #[schema(value_type = String, format = DateTime)]
    pub started_at: Timestamp,
    /// The revision that it has last said it serves.
    pub acknowledged: u64,
    /// Closed clusters that still have earlier writes on it.
    #[schema(value_type = Vec<String>)]
    pub draining: Vec<ClusterName>,
    /// Whether it answers at all. One that does not may still be forwarding.
    pub reachable: bool,
    /// Why a probe of its advertised address, made for this request, failed.
    pub problem: Option<String>,
    /// Whether its config has the same shard names and clusters as that of the one that was asked.
    pub routes_alike: bool,
}

impl ReplicaStatus {
    /// What is wrong with it, if anything.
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
    /// Whether it has listed kcp's migrations since the gate started.
    pub synced: bool,
    /// It is at most this far behind. In good health that swings between 0 and 5.
    pub behind_seconds: f64,
    /// Why its last attempt failed, if it has not caught up since.
    pub problem: Option<String>,
    /// Attempts that have failed since the gate started.
    pub failures: u64,
    /// LogicalClusterMigrations that it knows.
    pub objects: usize,
    /// Clusters that stay closed because their LogicalClusterMigration was deleted on the way.
    #[schema(value_type = Vec<String>)]
    pub abandoned_clusters: Vec<ClusterName>,
    /// The config's `kcp.shard`.
    pub shard: String,
    /// The config's `kcp.hold`.
    #[serde(with = "wire::duration")]
    #[schema(value_type = String, example = "8s")]
    pub hold: Duration,
    /// What a move has shown to be wrong with the setup.
    pub warnings: Vec<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct ShardStatus {
    #[schema(value_type = String)]
    pub name: ShardName,
    pub kind: ShardKind,
    /// The first of its URLs.
    pub url: String,
    /// Whether any of its endpoints answered a probe made for this request.
    pub healthy: bool,
    /// What is wrong with an unhealthy shard.
    pub problem: Option<String>,
    /// Open connections to it.
    pub connections: usize,
    /// The clusters that a plain API server serves now. Empty for a kcp shard.
    #[schema(value_type = Vec<String>)]
    pub clusters: Vec<ClusterName>,
    pub endpoints: Vec<EndpointStatus>,
}

/// One API server of a shard.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct EndpointStatus {
    pub url: String,
    /// The IP address, if the URL's name has several.
    pub address: Option<String>,
    /// Whether it answered a probe made for this request.
    pub healthy: bool,
    pub problem: Option<String>,
    pub connections: usize,
}
