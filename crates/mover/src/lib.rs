//! `shardgate move`, `raise`, `unseal` and `retire`: copy a plain API server's keys to another's etcd, so that no version
//! goes back, and look after the copy that stays behind.
//!
//! The mover is a separate process that reads and writes both etcds, and drives the gate through the admin API. `check`
//! changes nothing. `steps` copies, with `raise`, `compare`, `writer` and `follow`, and makes sure of the destination, with
//! `verify`, `drift` and `enforcement`. `switch` closes the cluster, sets the `seal` and finishes. `carry` lets watches go
//! on, with `changes` and `rewrite`. `left_behind` and `sealed` deal with the origin afterwards.
//! `keys` knows what an API server's keys mean. On kcp, the module `kcp` does the
//! move instead.
//!
//! The mover can be stopped anywhere, because:
//! - It changes none of the origin's objects, and the gate routes to the origin until one stored change, the finish.
//! - It closes the cluster with a deadline, and seals the origin on a lease, so both end if the mover dies.
//! - Each write is conditional on its lock, and the finish on the revision of its own close.
//! - Before the finish it notes the permanent seal on the destination, for the next run to set.
//! - After the finish it reports to the gate until every key is put again. If it stops, the gate has clients list again.

mod api_server;
mod carry;
mod changes;
mod check;
mod clients;
mod compare;
mod drift;
mod end;
mod enforcement;
mod etcd;
mod follow;
mod gate;
pub mod kcp;
mod keys;
mod left_behind;
mod metrics;
mod raise;
mod rewrite;
mod room;
mod run;
mod seal;
pub mod sealed;
mod steps;
mod storage;
mod storage_migration;
mod switch;
mod unknown_writes;
mod verify;
mod writer;

use std::time::Duration;

use anyhow::anyhow;
use api::MigrationReport;
pub use raise::{RaiseRequest, Raised, raise, time_to_raise};
pub use run::run;
use serde::Serialize;
use tokio_util::sync::CancellationToken;
use wire::{ClusterName, ShardName};

/// How many keys a report lists of each kind.
const MAX_LISTED_KEYS: usize = 100;

pub struct MoveRequest {
    pub cluster: ClusterName,
    pub destination: ShardName,
    pub dry_run: bool,
    pub overwrite: bool,
    pub allow_direct_clients: bool,
    /// Ends every watch, instead of carrying it.
    pub relist: bool,
    pub max_pause: Duration,
}

/// The error of a command that had begun to change something. After any other error, nothing has changed.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Failed(pub anyhow::Error);

/// A progress message for the operator.
pub enum Notice {
    /// A step begins.
    Step(String),
    /// Progress within a step, which may be reported many times.
    Count(String),
    Warning(String),
}

pub(crate) type Notify<'a> = &'a dyn Fn(Notice);

#[derive(Clone, Copy, PartialEq, Serialize)]
pub enum MoveOutcome {
    /// A dry run.
    Planned,
    Moved,
    AlreadyThere,
}

/// The result of a move. Its JSON is what `-o json` prints: fields may be added, and none may change.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MoveReport {
    pub outcome: MoveOutcome,
    pub cluster: ClusterName,
    pub origin: ShardName,
    pub destination: ShardName,
    pub objects: u64,
    pub bytes: u64,
    /// How many revisions the destination was below the floor.
    pub gap: i64,
    /// By about how many revisions a move back would have to raise the origin. `None` if that is kine, which no move fills.
    pub gap_back: Option<i64>,
    pub(crate) copy_ms: u64,
    /// From before the call that closed the cluster until the gate had confirmed the finish.
    pub pause_ms: u64,
    /// Whether open watches go on. If not, each client lists again.
    pub carries_watches: bool,
    /// How many keys were put again for the carried watches, and how long that took.
    pub(crate) rewritten: usize,
    pub(crate) rewrite_ms: u64,
    pub floor: Option<u64>,
    pub exempt_groups: Vec<String>,
    /// The resources that stay behind in an etcd of their own.
    pub exempt_resources: Vec<String>,
    /// Keys that the destination's API server changed during the copy.
    pub changed_by_destination: Vec<String>,
    /// Keys that were written on the origin after the copy, and that the destination therefore lacks.
    pub late_writes: Vec<String>,
    /// The shard on which `late_writes` were found.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub late_writes_on: Option<ShardName>,
    /// Whether the gate's `clusters[].shard` still names another shard than the destination.
    pub is_config_out_of_date: bool,
    /// What the move will or may do to the cluster's clients.
    pub(crate) client_warnings: Vec<String>,
    /// The gate's report, after a completed move.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub report: Option<MigrationReport>,
    pub(crate) warnings: Vec<String>,
}

impl MoveReport {
    fn new(outcome: MoveOutcome, request: &MoveRequest, origin: &ShardName, floor: Option<u64>) -> Self {
        Self {
            outcome,
            cluster: request.cluster.clone(),
            origin: origin.clone(),
            destination: request.destination.clone(),
            objects: 0,
            bytes: 0,
            gap: 0,
            gap_back: None,
            copy_ms: 0,
            pause_ms: 0,
            carries_watches: false,
            rewritten: 0,
            rewrite_ms: 0,
            floor,
            exempt_groups: Vec::new(),
            exempt_resources: Vec::new(),
            changed_by_destination: Vec::new(),
            late_writes: Vec::new(),
            late_writes_on: None,
            is_config_out_of_date: false,
            client_warnings: Vec::new(),
            report: None,
            warnings: Vec::new(),
        }
    }
}

async fn unless_stopped<T>(
    stop: &CancellationToken,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    stop.run_until_cancelled(Box::pin(work))
        .await
        .unwrap_or_else(|| Err(anyhow!("the command was interrupted")))
}
