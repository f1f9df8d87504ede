//! A migration's phase and owner, and the JSON of `/v1/migrations`.

use std::{fmt, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use wire::{ClusterName, ShardName, WorkspacePath};

const MOVER_PREFIX: &str = "shardgate move ";

/// Where a migration stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub enum Phase {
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
    pub const ALL: [Self; 4] = [Self::Draining, Self::Migrating, Self::Completed, Self::Aborted];

    pub fn is_closed(self) -> bool {
        matches!(self, Self::Draining | Self::Migrating)
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// Who holds a migration. The caller chooses the name to keep colleagues and programs apart, so it is no credential.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Owner(String);

impl Owner {
    /// The owner of the migrations that the kcp follower starts.
    pub fn kcp() -> Self {
        Self("kcp".into())
    }

    /// The owner for one run of the mover. `run` is random, so that a run that resumes after a freeze cannot end a later
    /// run's migration.
    pub fn mover(run: u32) -> Self {
        Self(format!("{MOVER_PREFIX}{run:08x}"))
    }

    pub fn is_a_movers(name: &str) -> bool {
        name.starts_with(MOVER_PREFIX)
    }

    pub fn as_str(&self) -> &str {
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
pub struct StartRequest {
    /// Who holds the migration. Default: `admin`.
    #[schema(value_type = Option<String>)]
    pub owner: Option<Owner>,
    /// The shard that serves the cluster after `finish`. Default: the one that serves it now.
    #[schema(value_type = Option<String>)]
    pub destination: Option<ShardName>,
    /// Workspace paths by which clients reach the cluster, beside those in the config.
    #[schema(value_type = Option<Vec<String>>)]
    pub paths: Option<Vec<WorkspacePath>>,
    /// How long a request waits for the cluster to reopen before it gets 503. Default: the config's.
    #[serde(with = "wire::duration::optional")]
    #[schema(value_type = Option<String>, example = "10s")]
    pub hold: Option<Duration>,
    /// How long the fence stands after reopening. Default: the config's.
    #[serde(with = "wire::duration::optional")]
    #[schema(value_type = Option<String>, example = "1h")]
    pub fence: Option<Duration>,
    /// The migration aborts itself if it has not ended this long after it started. Default: never.
    #[serde(with = "wire::duration::optional", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>, example = "5s")]
    pub deadline: Option<Duration>,
    /// Leaves watches open, for a finish with a `handover` or for an abort. The origin's data must not be replaced.
    #[serde(rename = "keepWatches", skip_serializing_if = "std::ops::Not::not")]
    pub keep_watches: bool,
}

/// A cluster's latest migration.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = Migration)]
pub struct MigrationStatus {
    /// Names the migration for good, on every replica.
    pub id: String,
    #[schema(value_type = String)]
    pub cluster: ClusterName,
    pub phase: Phase,
    pub owner: String,
    #[schema(value_type = String)]
    pub origin: ShardName,
    /// Null for a migration in place.
    #[schema(value_type = Option<String>)]
    pub destination: Option<ShardName>,
    /// The shard that serves the cluster now.
    #[schema(value_type = String)]
    pub route: ShardName,
    #[schema(value_type = Vec<String>)]
    pub paths: Vec<WorkspacePath>,
    /// How long requests wait while the cluster is closed.
    pub hold: String,
    /// How long the fence stands after the cluster reopens.
    pub fence: String,
    /// The ETag, without its quotes.
    pub revision: u64,
    #[schema(value_type = String, format = DateTime)]
    pub started_at: Timestamp,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub ended_at: Option<Timestamp>,
    /// Null unless the fence stands now.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub fenced_until: Option<Timestamp>,
    /// When the migration aborts itself, if it has a deadline and has not ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>, format = DateTime)]
    pub aborts_at: Option<Timestamp>,
    /// While a mover puts every key again: when all clients must list again, unless the mover reports first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>, format = DateTime)]
    pub relists_at: Option<Timestamp>,
    /// Lists and watches from this resourceVersion or below are expired.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub floor: Option<u64>,
    /// API groups to which the floor does not apply.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub exempt_groups: Vec<String>,
    /// Resources to which the fence applies in place of the floor.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub exempt_resources: Vec<String>,
    /// Ordinary writes that the shard has not answered yet. A drain waits for them.
    pub outstanding_writes: usize,
    /// Requests that wait for the cluster to reopen.
    pub held_requests: usize,
    /// Watches that are open on the cluster now.
    pub open_watches: usize,
    /// Other streams that are open on the cluster now, such as tunnels and logs.
    pub open_streams: usize,
    /// The LogicalClusterMigrations that keep the cluster closed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kcp_migrations: Vec<String>,
    /// After a start: how many writes have ended without an answer in the last 60 s, and might still commit.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub unknown_writes: usize,
    /// After a start or finish: what the operator should know. On a read: a warning if the data may be out of date.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

impl MigrationStatus {
    pub fn is_a_movers(&self) -> bool {
        Owner::is_a_movers(&self.owner)
    }
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct MigrationList {
    pub items: Vec<MigrationStatus>,
    /// A warning if the list may be out of date, because the replica cannot read the store.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

/// A cluster's writes that have no answer, and might still commit.
#[derive(Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct UnknownWrites {
    /// The writes that have timed out or lost their connection in the last 60 s.
    pub count: usize,
    /// Seconds until none of the writes can commit, and every replica that has vanished has stopped serving.
    pub seconds_left: f64,
    /// Replicas that did not answer, and whose writes are therefore not counted.
    pub silent_replicas: usize,
}

impl UnknownWrites {
    /// Adds another replica's writes. Keeps only the `silent_replicas` of `self`.
    pub fn and(self, other: Self) -> Self {
        Self {
            count: self.count.saturating_add(other.count),
            seconds_left: self.seconds_left.max(other.seconds_left),
            ..self
        }
    }
}
