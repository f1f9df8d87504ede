//! `shardgate move` on kcp, which copies the cluster itself.
//!
//! The mover does what kcp leaves out: `check` refuses a migration that could never end, or whose `encryption` would
//! lose data. The destination's revision is raised, and the origin's gate is drained first.
//! Then it creates the LogicalClusterMigration, and `progress` follows it.

mod calls;
mod check;
mod encryption;
mod progress;

use std::time::Duration;

use anyhow::{Context, ensure};
use api::{CallError, Client, EndOptions, Expected, MigrationReport, MigrationStatus, Owner, StartRequest};
use calls::Kcp;
use check::{CheckedKcpMove, Found};
use config::StorageConfig;
use futures_util::future::LocalBoxFuture;
use serde::Serialize;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use transport::kubeconfig::KubeconfigSource;
use wire::{ClusterName, ShardName, WorkspacePath};

use crate::{
    Failed, MoveOutcome, Notice, Notify, clients,
    raise::{MIN_MARGIN, raise_to},
    unknown_writes, unless_stopped,
};

/// The gate reopens the cluster if kcp has not begun this long after the close, as when the mover has been killed.
const DEADLINE: Duration = Duration::from_secs(20);
/// How many times the destination is raised, if the origin's revision keeps overtaking it.
const MAX_RAISES: usize = 6;

pub struct KcpMoveRequest {
    pub workspace: WorkspacePath,
    pub destination: ShardName,
    pub dry_run: bool,
    /// The operator's word that the destination can decrypt what the origin has encrypted.
    pub destination_can_decrypt: bool,
    /// The kubeconfig for kcp's front-proxy.
    pub kubeconfig: KubeconfigSource,
    /// The admin API of the origin's gate, and its config.
    pub gate: Option<Client>,
    pub config: Option<StorageConfig>,
}

/// The result of a move. Its JSON is what `-o json` prints: fields may be added, and none may change.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct KcpMoveReport {
    pub outcome: MoveOutcome,
    pub cluster: ClusterName,
    pub origin: String,
    pub destination: ShardName,
    /// The name of the LogicalClusterMigration.
    pub migration: Option<String>,
    pub objects: u64,
    /// By how many revisions the destination is raised.
    pub gap: i64,
    /// From before the cluster was closed until kcp had completed the migration.
    pub pause_ms: u64,
    /// What the move will or may do to the cluster's clients.
    pub(crate) client_warnings: Vec<String>,
    /// The report of the origin's gate, after a completed move.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub report: Option<MigrationReport>,
    pub(crate) warnings: Vec<String>,
}

/// Moves a workspace, or follows the move that an earlier run began. Once the LogicalClusterMigration exists, `stop`
/// ends only the waiting, and kcp goes on.
pub fn run<'a>(
    request: &'a KcpMoveRequest,
    notify: Notify<'a>,
    stop: &'a CancellationToken,
) -> LocalBoxFuture<'a, anyhow::Result<KcpMoveReport>> {
    Box::pin(async move {
        let kcp = Kcp::open(&request.kubeconfig)?;
        let mut warnings = Vec::new();
        notify(Notice::Step(format!(
            "checking workspace {} and shard {}",
            request.workspace, request.destination
        )));
        let checked = unless_stopped(stop, check::check(request, &kcp, &mut warnings)).await;
        warnings.iter().for_each(|warning| notify(Notice::Warning(warning.clone())));
        let (cluster, found) = checked?;
        let mut report = KcpMoveReport {
            outcome: MoveOutcome::Planned,
            cluster: cluster.clone(),
            origin: String::new(),
            destination: request.destination.clone(),
            migration: None,
            objects: 0,
            gap: 0,
            pause_ms: 0,
            client_warnings: Vec::new(),
            report: None,
            warnings,
        };
        if let (Found::Ready(_), Some(gate)) = (&found, &request.gate) {
            report.client_warnings =
                clients::warn(gate, &cluster, (api::MoveKind::Other, None), notify, stop).await;
        }
        let (migration, closed_at, origin_revision) = match found {
            Found::Arrived => {
                read_back(request, &mut report, notify, stop).await?;
                return Ok(KcpMoveReport {
                    outcome: MoveOutcome::AlreadyThere,
                    origin: request.destination.to_string(),
                    ..report
                });
            }
            Found::UnderWay(migration) if request.dry_run => {
                return Ok(KcpMoveReport {
                    origin: migration.status.origin_shard,
                    migration: migration.metadata.name,
                    ..report
                });
            }
            Found::Ready(checked) if request.dry_run => {
                return Ok(KcpMoveReport { origin: checked.origin, gap: checked.gap, ..report });
            }
            Found::UnderWay(migration) => {
                let began = migration.metadata.creation_timestamp.as_ref().and_then(|at| {
                    Instant::now().checked_sub(std::time::SystemTime::from(at.0).elapsed().ok()?)
                });
                (*migration, began.unwrap_or_else(Instant::now), None)
            }
            Found::Ready(checked) => {
                report.gap = checked.gap;
                if let Some(gate) = &request.gate {
                    unless_stopped(stop, unknown_writes::wait_out(gate, &cluster, notify, async || Ok(())))
                        .await?;
                }
                let origin_revision =
                    unless_stopped(stop, raise(&kcp, &cluster, &checked, notify)).await.map_err(Failed)?;
                let closed_at = Instant::now();
                (
                    begin(request, &kcp, &cluster, &checked, notify, stop).await.map_err(Failed)?,
                    closed_at,
                    Some(origin_revision),
                )
            }
        };
        let followed = stop.run_until_cancelled(progress::follow(&kcp, migration, notify)).await;
        let completed = followed
            .context("interrupted. kcp goes on with the move; run the command again to follow it")
            .flatten()
            .map_err(Failed)?;
        report.pause_ms = closed_at.elapsed().as_millis() as u64;
        if let (Some(before), Some(Ok(after))) =
            (origin_revision, stop.run_until_cancelled(kcp.revision(&cluster)).await)
            && after < before
        {
            let warning = check::behind(&request.destination, after, before);
            notify(Notice::Warning(warning.clone()));
            report.warnings.push(warning);
        }
        read_back(request, &mut report, notify, stop).await?;
        if let Some(gate) = &request.gate {
            report.report = clients::report(gate, &cluster, notify, stop).await;
        }
        let migration = completed.metadata.name;
        let status = completed.status;
        Ok(KcpMoveReport {
            outcome: MoveOutcome::Moved,
            origin: status.origin_shard,
            migration,
            objects: status.entries_copied,
            ..report
        })
    })
}

async fn read_back(
    request: &KcpMoveRequest,
    report: &mut KcpMoveReport,
    notify: Notify<'_>,
    stop: &CancellationToken,
) -> Result<(), Failed> {
    notify(Notice::Step(format!(
        "reading cluster {} back from shard {}",
        report.cluster, request.destination
    )));
    if let Some(warning) =
        unless_stopped(stop, encryption::read_back(request, &report.cluster)).await.map_err(Failed)?
    {
        notify(Notice::Warning(warning.clone()));
        report.warnings.push(warning);
    }
    Ok(())
}

/// Raises the destination above the origin, if its etcd is known. Returns the origin's revision.
async fn raise(
    kcp: &Kcp,
    cluster: &ClusterName,
    checked: &CheckedKcpMove,
    notify: Notify<'_>,
) -> anyhow::Result<i64> {
    let mut origin = kcp.revision(cluster).await?;
    let Some(storage) = &checked.storage else { return Ok(origin) };
    for _ in 0..MAX_RAISES {
        if storage.etcd.revision().await? >= origin + MIN_MARGIN / 2 {
            break;
        }
        notify(Notice::Step(format!("raising shard {} above revision {origin}", storage.shard)));
        let purpose = format!("shardgate move {cluster} --to {}", storage.shard);
        let work = async |lock: &_| raise_to(storage, lock, origin + MIN_MARGIN, notify).await;
        storage.locked(&purpose, &CancellationToken::new(), work).await?;
        origin = kcp.revision(cluster).await?;
    }
    Ok(origin)
}

/// Drains the origin's gate, because kcp cancels in-flight writes, and then creates the LogicalClusterMigration.
async fn begin(
    request: &KcpMoveRequest,
    kcp: &Kcp,
    cluster: &ClusterName,
    checked: &CheckedKcpMove,
    notify: Notify<'_>,
    stop: &CancellationToken,
) -> anyhow::Result<calls::KcpMigration> {
    let Some(gate) = &request.gate else { return kcp.create_migration(cluster, &request.destination).await };
    notify(Notice::Step(format!("closing cluster {cluster} at the gate of shard {}", checked.origin)));
    let path = WorkspacePath::from(cluster.clone());
    let expected = match gate.migration(&path).await {
        Err(CallError::Refused(status)) if status.code == 404 => Expected::NoMigration,
        latest => Expected::Revision(ensure_open(latest?)?.revision),
    };
    // Start as the owner `kcp`, so that the gate's kcp follower reopens the cluster even if this process dies.
    let start = StartRequest {
        owner: Some(Owner::kcp()),
        hold: checked.hold,
        deadline: Some(DEADLINE),
        ..StartRequest::default()
    };
    let closed =
        gate.start(&path, &start, expected).await.context("the origin's gate did not close the cluster")?;
    let created = async {
        ensure!(!stop.is_cancelled(), "the move was interrupted");
        unknown_writes::ensure_none(gate, cluster).await?;
        kcp.create_migration(cluster, &request.destination).await
    };
    let created = created.await;
    if created.is_err() {
        // If the abort fails, the deadline reopens the cluster. If kcp has the object after all, the follower closes it.
        let options = EndOptions { owner: Some(closed.owner), force: false, if_match: Some(closed.revision) };
        let _ = gate.abort(&path, &options).await;
    }
    created
}

fn ensure_open(record: MigrationStatus) -> anyhow::Result<MigrationStatus> {
    ensure!(
        !record.phase.is_closed(),
        "the gate has closed cluster \"{}\" for a migration of owner {:?}; wait until that has ended",
        record.cluster,
        record.owner
    );
    Ok(record)
}
