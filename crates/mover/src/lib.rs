//! `shardgate move` and `shardgate raise`: copy a plain API server's keys to another's etcd, so that no version goes back.
//!
//! The mover is a separate process that reads and writes both etcds, and drives the gate through the admin API. `check`
//! changes nothing. `steps` then does the move, with `raise`, `compare`, `writer`, `follow` and `verify`. `keys` knows
//! what an API server's keys mean. On kcp, the module `kcp` does the move instead.
//!
//! The mover can be stopped anywhere, because:
//! - It changes none of the origin's objects, and the gate routes to the origin until one stored change, the finish.
//! - It closes the cluster with a deadline, so the gate reopens the cluster if the mover dies.
//! - Each write is conditional on its lock, and the finish on the revision of its own close.

mod api_server;
mod check;
mod clients;
mod compare;
mod etcd;
mod follow;
mod gate;
pub mod kcp;
mod keys;
mod raise;
mod steps;
mod storage;
mod unknown_writes;
mod verify;
mod writer;

use std::time::Duration;

use anyhow::{anyhow, ensure};
use api::{Client, MigrationReport};
use api_server::ApiServer;
use config::StorageConfig;
use futures_util::future::LocalBoxFuture;
use gate::{GateCalls, Whereabouts};
pub use raise::{Raised, raise};
use serde::Serialize;
use steps::Move;
use storage::Storage;
use tokio_util::sync::CancellationToken;
use wire::{ClusterName, ShardName};

/// How many keys a report lists of each kind.
const MAX_LISTED_KEYS: usize = 100;

pub struct MoveRequest {
    pub cluster: ClusterName,
    pub destination: ShardName,
    pub dry_run: bool,
    pub overwrite: bool,
    pub max_pause: Duration,
}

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
    pub(crate) copy_ms: u64,
    /// From before the call that closed the cluster until the gate had confirmed the finish.
    pub pause_ms: u64,
    pub floor: Option<u64>,
    pub exempt_groups: Vec<String>,
    /// Keys that the destination's API server changed during the copy.
    pub changed_by_destination: Vec<String>,
    /// Keys that were written on the origin after the finish, and that the destination therefore lacks.
    pub late_writes: Vec<String>,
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
            copy_ms: 0,
            pause_ms: 0,
            floor,
            exempt_groups: Vec::new(),
            changed_by_destination: Vec::new(),
            late_writes: Vec::new(),
            client_warnings: Vec::new(),
            report: None,
            warnings: Vec::new(),
        }
    }
}

/// The origin or the destination.
struct MoveEnd {
    storage: Storage,
    api: ApiServer,
}

impl MoveEnd {
    async fn open(config: &StorageConfig, name: &ShardName) -> anyhow::Result<Self> {
        Ok(Self { api: ApiServer::open(config, name)?, storage: Storage::open(config, name).await? })
    }
}

/// Moves a cluster. If `stop` is cancelled before the finish, it leaves the cluster open on its origin.
pub fn run<'a>(
    request: &'a MoveRequest,
    config: &'a StorageConfig,
    client: &'a Client,
    notify: Notify<'a>,
    stop: &'a CancellationToken,
) -> LocalBoxFuture<'a, anyhow::Result<MoveReport>> {
    Box::pin(async move {
        let gate = GateCalls::new(client, request);
        let mut warnings = Vec::new();
        let arrived =
            |floor| MoveReport::new(MoveOutcome::AlreadyThere, request, &request.destination, floor);
        let from = match unless_stopped(stop, gate.locate(&mut warnings)).await? {
            Whereabouts::Arrived(floor) => {
                // Best effort: the move is complete even if the note stays.
                let _ = unless_stopped(stop, remove_note(request, config, floor)).await;
                return Ok(arrived(floor));
            }
            Whereabouts::On(shard) => shard,
        };
        notify(Notice::Step(format!("checking shards {from} and {}", request.destination)));
        let checks = async {
            let destination = MoveEnd::open(config, &request.destination).await?;
            let origin = MoveEnd::open(config, &from).await?;
            let urls = gate.check(&from).await?;
            let checked = check::check(request, &origin, &destination, urls, &mut warnings).await?;
            Ok((origin, destination, checked))
        };
        let checked = unless_stopped(stop, checks).await;
        warnings.iter().for_each(|warning| notify(Notice::Warning(warning.clone())));
        let (origin, destination, checked) = checked?;
        let mut report = MoveReport {
            objects: checked.size.objects,
            bytes: checked.size.bytes,
            gap: checked.gap,
            client_warnings: clients::warn(client, &request.cluster, notify, stop).await,
            ..MoveReport::new(MoveOutcome::Planned, request, &from, Some(checked.floor.unsigned_abs()))
        };
        if request.dry_run {
            return Ok(MoveReport {
                exempt_groups: origin.api.aggregated_groups().await?,
                warnings,
                ..report
            });
        }

        // The origin's lock keeps out another move of this cluster, and the destination's another move onto that shard.
        let purpose = format!("shardgate move {} --to {}", request.cluster, request.destination);
        let origin_lock = unless_stopped(stop, origin.storage.lock(&purpose)).await?;
        let destination_lock = match unless_stopped(stop, destination.storage.lock(&purpose)).await {
            Ok(lock) => lock,
            Err(error) => {
                origin_lock.release().await;
                return Err(error);
            }
        };
        let moved = async {
            // Locate the cluster again, because another run may have held the locks since the checks.
            let again = async {
                gate.abort_earlier_run().await?;
                gate.locate(&mut Vec::new()).await
            };
            match unless_stopped(stop, again).await? {
                Whereabouts::Arrived(floor) => return Ok(arrived(floor)),
                Whereabouts::On(now) => {
                    ensure!(now == from, "the cluster has moved to shard \"{now}\" meanwhile")
                }
            }
            Move {
                request,
                checked: &checked,
                gate: &gate,
                origin: &origin,
                destination: &destination,
                origin_lock: &origin_lock,
                destination_lock: &destination_lock,
                notify,
            }
            .run(&mut report, stop)
            .await?;
            report.warnings.iter().for_each(|warning| notify(Notice::Warning(warning.clone())));
            warnings.append(&mut report.warnings);
            Ok(MoveReport { outcome: MoveOutcome::Moved, warnings, ..report })
        };
        let moved = moved.await;
        tokio::join!(origin_lock.release(), destination_lock.release());
        let mut moved = moved?;
        if moved.outcome == MoveOutcome::Moved {
            moved.report = clients::report(client, &request.cluster, notify, stop).await;
        }
        Ok(moved)
    })
}

/// Removes the `Unfinished` note of a run killed just after its finish, which would let a later move skip `--overwrite`.
async fn remove_note(
    request: &MoveRequest,
    config: &StorageConfig,
    floor: Option<u64>,
) -> anyhow::Result<()> {
    let storage = Storage::open(config, &request.destination).await?;
    let is_left = storage.unfinished().await?.is_some_and(|note| Some(note.floor.unsigned_abs()) == floor);
    if is_left && !request.dry_run {
        let lock = storage.lock("shardgate move, tidying up").await?;
        storage.set_unfinished(&lock, None).await?;
        lock.release().await;
    }
    Ok(())
}

async fn unless_stopped<T>(
    stop: &CancellationToken,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    stop.run_until_cancelled(Box::pin(work)).await.unwrap_or_else(|| Err(anyhow!("the move was interrupted")))
}
