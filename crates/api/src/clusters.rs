//! The JSON of `/v1/clusters`.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use wire::{ClusterName, ShardName, WorkspacePath};

/// The largest `limit`.
pub const MAX_CLUSTERS_IN_PAGE: usize = 10_000;

/// Which clusters to list.
#[derive(Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ClusterQuery {
    /// Any part of a cluster's name, workspace path or host, in either case.
    pub find: String,
    /// Only the clusters on this shard.
    pub shard: String,
    /// Only the clusters whose names sort after this one. Give the `next` of the previous page.
    pub after: String,
    /// The most clusters in the answer, up to 10,000. Default: 500.
    pub limit: Option<usize>,
}

/// A page of the clusters that the config declares, or that have had a migration.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterList {
    /// By name.
    pub items: Vec<ClusterSummary>,
    /// How many clusters match, on all pages.
    pub total: usize,
    /// The `after` of the next page. Null on the last.
    #[schema(value_type = Option<String>)]
    pub next: Option<ClusterName>,
    /// The kcp shard that gets every cluster which the gate does not know. Null before plain API servers.
    #[schema(value_type = Option<String>)]
    pub default_shard: Option<ShardName>,
    /// Why the list may be out of date.
    pub warnings: Vec<String>,
}

/// Where a cluster lives.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct ClusterSummary {
    #[schema(value_type = String)]
    pub name: ClusterName,
    /// The shard that has the cluster now. In the state `Away`, this is kcp's name for it.
    #[schema(value_type = String)]
    pub shard: ShardName,
    pub state: ClusterState,
    #[schema(value_type = Vec<String>)]
    pub paths: Vec<WorkspacePath>,
    pub hosts: Vec<String>,
    /// The `id` of its latest migration.
    pub migration: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub enum ClusterState {
    Open,
    /// Open, and older resourceVersions are expired for a while.
    Fenced,
    /// Closed, and writes admitted earlier still await their answers.
    Draining,
    /// Closed.
    Migrating,
    /// Not served, because its shard is sealed.
    Sealed,
    /// kcp has moved it to a shard behind another gate.
    Away,
}

impl fmt::Display for ClusterState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
