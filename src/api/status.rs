//! The JSON of `/v1/status` and `/v1/replicas`.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::kubernetes::{ClusterName, ShardKind, ShardName};

/// The gate and its shards.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct GateStatus {
    pub(crate) version: String,
    pub(crate) shards: Vec<ShardStatus>,
    #[schema(value_type = Vec<String>)]
    pub(crate) closed_clusters: Vec<ClusterName>,
    #[schema(value_type = Vec<String>)]
    pub(crate) fenced_clusters: Vec<ClusterName>,
    pub(crate) held_requests: usize,
    pub(crate) open_watches: usize,
    pub(crate) open_streams: usize,
    /// Faults that have not ended. Null unless faults are enabled.
    pub(crate) faults: Option<usize>,
    /// Null unless the gate follows kcp.
    pub(crate) follower: Option<FollowerStatus>,
    /// Empty on a gate with a state folder.
    pub(crate) replicas: Vec<ReplicaStatus>,
    /// Null on a gate with a state folder.
    pub(crate) store: Option<StoreStatus>,
    /// The gates under `kcp.gates`, each by the name of its shard.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) gates: Vec<ShardStatus>,
    /// Why files on disk are not in force.
    pub(crate) reload_problems: Vec<String>,
}

/// This replica, and the store that it shares with the others.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct StoreStatus {
    pub(crate) replica: String,
    /// Of the state that it serves.
    pub(crate) revision: u64,
    /// That state is at most this old. In good health it swings between 0 and 5.
    pub(crate) behind_seconds: f64,
    pub(crate) tasks: Vec<TaskStatus>,
}

/// Something that a replica does in the background.
#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct TaskStatus {
    pub(crate) name: String,
    /// Why its last attempt failed, if it has not recovered since.
    pub(crate) problem: Option<String>,
    /// Attempts that have failed since the gate started.
    pub(crate) failures: u64,
}

/// A registered replica.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ReplicaStatus {
    pub(crate) name: String,
    /// Whether it is the one that was asked.
    pub(crate) is_self: bool,
    /// Where the others call it.
    pub(crate) advertise: String,
    pub(crate) version: String,
    #[schema(value_type = String, format = DateTime)]
    pub(crate) started_at: Timestamp,
    /// The revision that it has last said it serves.
    pub(crate) acknowledged: u64,
    /// Closed clusters that still have earlier writes on it.
    #[schema(value_type = Vec<String>)]
    pub(crate) draining: Vec<ClusterName>,
    /// Whether it answers at all. One that does not may still be forwarding.
    pub(crate) reachable: bool,
    /// Why a probe of its advertised address, made for this request, failed.
    pub(crate) problem: Option<String>,
    /// Whether its config has the same shard names and clusters as that of the one that was asked.
    pub(crate) routes_alike: bool,
}

impl ReplicaStatus {
    /// What is wrong with it, if anything.
    pub(crate) fn trouble(&self) -> Option<&str> {
        self.problem
            .as_deref()
            .or((!self.routes_alike).then_some("has other shards or clusters in its config"))
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct ReplicaList {
    pub(crate) items: Vec<ReplicaStatus>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct FollowerStatus {
    /// Whether it has listed kcp's migrations since the gate started.
    pub(crate) synced: bool,
    /// It is at most this far behind. In good health that swings between 0 and 5.
    pub(crate) behind_seconds: f64,
    /// Why its last attempt failed, if it has not caught up since.
    pub(crate) problem: Option<String>,
    /// Attempts that have failed since the gate started.
    pub(crate) failures: u64,
    /// LogicalClusterMigrations that it knows.
    pub(crate) objects: usize,
    /// Clusters that stay closed because their LogicalClusterMigration was deleted on the way.
    #[schema(value_type = Vec<String>)]
    pub(crate) abandoned_clusters: Vec<ClusterName>,
    /// The config's `kcp.shard`.
    pub(crate) shard: String,
    /// The config's `kcp.hold`.
    #[serde(with = "crate::util::duration")]
    #[schema(value_type = String, example = "8s")]
    pub(crate) hold: Duration,
    /// What a move has shown to be wrong with the setup.
    pub(crate) warnings: Vec<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct ShardStatus {
    #[schema(value_type = String)]
    pub(crate) name: ShardName,
    pub(crate) kind: ShardKind,
    /// The first of its URLs.
    pub(crate) url: String,
    /// Whether any of its endpoints answered a probe made for this request.
    pub(crate) healthy: bool,
    /// What is wrong with an unhealthy shard.
    pub(crate) problem: Option<String>,
    /// Open connections to it.
    pub(crate) connections: usize,
    /// The clusters that a plain API server serves now. Empty for a kcp shard.
    #[schema(value_type = Vec<String>)]
    pub(crate) clusters: Vec<ClusterName>,
    pub(crate) endpoints: Vec<EndpointStatus>,
}

/// One API server of a shard.
#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct EndpointStatus {
    pub(crate) url: String,
    /// The IP address, if the URL's name has several.
    pub(crate) address: Option<String>,
    /// Whether it answered a probe made for this request.
    pub(crate) healthy: bool,
    pub(crate) problem: Option<String>,
    pub(crate) connections: usize,
}
