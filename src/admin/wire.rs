//! The JSON of the admin API. Fields may be added, and none may change.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{
    config::ShardKind,
    kubernetes::{ClusterName, ShardName, WorkspacePath},
    layers::fault::{Spec, State},
    migration::{
        clients::summary::ClientSummary,
        state::{Owner, Phase},
    },
};

/// How to start a migration.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct StartRequest {
    /// Who holds the migration. Default: `admin`.
    #[schema(value_type = Option<String>)]
    pub(crate) owner: Option<Owner>,
    /// The shard that serves the cluster after `finish`. Default: the one that serves it now.
    #[schema(value_type = Option<String>)]
    pub(crate) destination: Option<ShardName>,
    /// Workspace paths by which clients reach the cluster, beside those in the config.
    #[schema(value_type = Option<Vec<String>>)]
    pub(crate) paths: Option<Vec<WorkspacePath>>,
    /// How long a request waits for the cluster to reopen before it gets 503. Default: the config's.
    #[serde(with = "crate::util::duration::optional")]
    #[schema(value_type = Option<String>, example = "10s")]
    pub(crate) hold: Option<Duration>,
    /// How long the fence stands after reopening. Default: the config's.
    #[serde(with = "crate::util::duration::optional")]
    #[schema(value_type = Option<String>, example = "1h")]
    pub(crate) fence: Option<Duration>,
    /// The migration aborts itself if it has not ended this long after it started. Default: never.
    #[serde(with = "crate::util::duration::optional", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>, example = "5s")]
    pub(crate) deadline: Option<Duration>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct EndParameters {
    /// The migration's owner. Default: `admin`.
    #[param(value_type = Option<String>)]
    pub(super) owner: Option<Owner>,
    /// `true` ends another owner's migration.
    #[param(value_type = Option<bool>)]
    pub(super) force: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct FinishParameters {
    /// The migration's owner. Default: `admin`.
    #[param(value_type = Option<String>)]
    pub(super) owner: Option<Owner>,
    /// `true` ends another owner's migration.
    #[param(value_type = Option<bool>)]
    pub(super) force: Option<String>,
    /// A number that is at least the origin's last revision, and below every copied key's. Default: use the fence.
    #[param(value_type = Option<u64>)]
    pub(super) floor: Option<String>,
    /// API groups to which the floor does not apply, separated by commas.
    pub(super) exempt_groups: Option<String>,
}

/// A cluster's latest migration.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Migration {
    #[schema(value_type = String)]
    pub(crate) cluster: ClusterName,
    pub(crate) phase: Phase,
    pub(crate) owner: String,
    #[schema(value_type = String)]
    pub(crate) origin: ShardName,
    /// Null for a migration in place.
    #[schema(value_type = Option<String>)]
    pub(crate) destination: Option<ShardName>,
    /// The shard that serves the cluster now.
    #[schema(value_type = String)]
    pub(crate) route: ShardName,
    #[schema(value_type = Vec<String>)]
    pub(crate) paths: Vec<WorkspacePath>,
    /// How long requests wait while the cluster is closed.
    pub(crate) hold: String,
    /// How long the fence stands after it reopens.
    pub(crate) fence: String,
    /// The ETag, without its quotes.
    pub(crate) revision: u64,
    #[schema(value_type = String, format = DateTime)]
    pub(crate) started_at: Timestamp,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub(crate) ended_at: Option<Timestamp>,
    /// Null unless the fence stands now.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub(crate) fenced_until: Option<Timestamp>,
    /// When the migration aborts itself, if it has a deadline and has not ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>, format = DateTime)]
    pub(crate) aborts_at: Option<Timestamp>,
    /// Lists and watches from this resourceVersion or below are expired.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) floor: Option<u64>,
    /// API groups to which the floor does not apply.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) exempt_groups: Vec<String>,
    /// Ordinary writes that the shard has not answered yet. A drain waits for them.
    pub(crate) outstanding_writes: usize,
    /// Requests that wait for the cluster to reopen.
    pub(crate) held_requests: usize,
    /// Watches that are open on the cluster now.
    pub(crate) open_watches: usize,
    /// Other streams that are open on it now, such as tunnels and logs.
    pub(crate) open_streams: usize,
    /// The LogicalClusterMigrations that keep the cluster closed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) kcp_migrations: Vec<String>,
    /// After a start: how many writes have ended without an answer in the last 60 s, and might still commit.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(crate) unknown_writes: usize,
    /// After a start or finish: what the operator should know. On a read: that it may be out of date.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) warnings: Vec<String>,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct MigrationList {
    pub(crate) items: Vec<Migration>,
    /// That it may be out of date, on a replica that cannot read the store.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) warnings: Vec<String>,
}

/// A fault as it was added, and what it has done.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Fault {
    /// The key of its action.
    pub(crate) action: String,
    pub(crate) state: State,
    /// Requests, watches or events that fitted it, and that no older fault took.
    pub(crate) matched: u64,
    /// How often it has acted.
    pub(crate) injected: u64,
    #[schema(value_type = String, format = DateTime)]
    pub(crate) added_at: Timestamp,
    /// Until it ends by itself, rounded up.
    pub(crate) seconds_left: u64,
    #[serde(flatten)]
    pub(crate) spec: Spec,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct FaultList {
    pub(crate) items: Vec<Fault>,
}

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

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct RemoveParameters {
    /// `true` removes a replica that still answers.
    #[param(value_type = Option<bool>)]
    pub(super) force: Option<String>,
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

/// What one replica asks another about.
#[derive(Default, Serialize, Deserialize, ToSchema)]
pub(super) struct ClusterQuestion {
    #[schema(value_type = Option<String>)]
    pub(super) cluster: Option<ClusterName>,
}

impl ClusterQuestion {
    pub(super) fn about(cluster: Option<&ClusterName>) -> bytes::Bytes {
        serde_json::json!(Self { cluster: cluster.cloned() }).to_string().into()
    }
}

/// Who has used a cluster in the last hour, or is watching it.
#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct ClientList {
    #[schema(value_type = String)]
    pub(crate) cluster: ClusterName,
    pub(crate) items: Vec<ClientSummary>,
    /// Why it may be incomplete.
    pub(crate) warnings: Vec<String>,
}

/// Names a LogicalClusterMigration.
#[derive(Default, Deserialize, ToSchema)]
pub(super) struct DumpQuestion {
    pub(super) uid: String,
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
