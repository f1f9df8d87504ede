//! A migration's phase and owner, and the JSON of `/v1/migrations`.

use std::{fmt, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::kubernetes::{ClusterName, ShardName, WorkspacePath};

/// Where a migration stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub(crate) enum Phase {
    /// Closed, and writes admitted earlier still await their answers.
    Draining,
    /// Closed. The data may be copied.
    Migrating,
    /// Open again, on the destination.
    Completed,
    /// Open again, on the origin.
    Aborted,
}

impl Phase {
    pub(crate) const ALL: [Self; 4] = [Self::Draining, Self::Migrating, Self::Completed, Self::Aborted];

    pub(crate) fn is_closed(self) -> bool {
        matches!(self, Self::Draining | Self::Migrating)
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// Who holds a migration. Chosen by the caller: it keeps colleagues and programs apart, and is no credential.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Owner(String);

impl Owner {
    /// The owner of the migrations that the kcp follower starts.
    pub(crate) fn kcp() -> Self {
        Self("kcp".into())
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}

impl Default for Owner {
    fn default() -> Self {
        Self("admin".into())
    }
}

impl TryFrom<String> for Owner {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        if name.is_empty() {
            return Ok(Self::default());
        }
        let is_valid = name.len() <= 253 && !name.contains(char::is_control);
        is_valid
            .then_some(Self(name))
            .ok_or("an owner is at most 253 bytes of text without control characters")
    }
}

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

/// A cluster's latest migration.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = Migration)]
pub(crate) struct MigrationStatus {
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
    pub(crate) items: Vec<MigrationStatus>,
    /// That it may be out of date, on a replica that cannot read the store.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) warnings: Vec<String>,
}

/// A cluster's writes that have no answer, and might still commit.
#[derive(Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct UnknownWrites {
    /// How many have timed out or lost their connection in the last 60 s.
    pub(crate) count: usize,
    /// Until none can commit any more, and every replica that has vanished has stopped taking writes.
    pub(crate) seconds_left: f64,
    /// Replicas that did not answer, and whose writes are therefore not counted.
    pub(crate) silent_replicas: usize,
}

impl UnknownWrites {
    /// The writes of two replicas together.
    pub(crate) fn and(self, other: Self) -> Self {
        Self {
            count: self.count.saturating_add(other.count),
            seconds_left: self.seconds_left.max(other.seconds_left),
            ..self
        }
    }
}
