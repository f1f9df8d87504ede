//! Starting a migration is a barrier: the cluster is ready to copy only once every earlier write, on any replica, has
//! its answer. Ending a migration likewise waits for every replica.

use std::{pin::pin, sync::Arc, time::Duration};

use api::Phase;
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::{
    BarrierCondition, ChangeError, Coordinator,
    state::{Action, Command, Migration, Refusal},
    traffic::{EndReason, RequestKind, TrackedRequest},
};

/// How long a write may still take to upload its body after the cluster has closed.
const UPLOAD_GRACE: Duration = Duration::from_secs(5);
const STORE_RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How long to let the watch of the replicas catch up, after a list has failed or contradicted that watch.
const ROSTER_RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// Moves a published `Draining` record to `Migrating` once all writes are done, unless the record changes first.
/// Every replica runs this, so the drain completes whichever of them survives.
pub(super) async fn drain(
    coordinator: Arc<Coordinator>,
    draining: Arc<Migration>,
    writes: Vec<Arc<TrackedRequest>>,
) {
    let coordinator = &coordinator;
    let cluster = &draining.cluster;
    let drain = async {
        let mut finished = pin!(join_all(writes.iter().map(|write| write.finished())));
        if timeout(UPLOAD_GRACE, &mut finished).await.is_err() {
            writes.iter().for_each(|write| write.end(EndReason::Changed));
            finished.await;
        }
        coordinator.progress.send_if_modified(|progress| {
            let is_this = progress.draining.get(cluster) == Some(&draining.revision);
            is_this && progress.draining.remove(cluster).is_some()
        });
        until_all_have(coordinator, BarrierCondition { revision: draining.revision, drained: Some(cluster) })
            .await;
        until_vanished_have_stopped(coordinator).await;
        execute_on(coordinator, &draining, Action::Drained, "the gate").await;
    };
    while_current(coordinator, &draining, drain).await;
}

/// Executes `action` for the gate itself, provided that `record` is unchanged. Retries while the store fails.
pub(super) async fn execute_on(
    coordinator: &Arc<Coordinator>,
    record: &Migration,
    action: Action,
    from: &str,
) {
    let command = Command::if_unchanged(record, action);
    while !matches!(
        coordinator.execute(command.clone(), from.into()).await,
        Ok(_) | Err(ChangeError::Refused(_))
    ) {
        sleep(STORE_RETRY_INTERVAL).await;
    }
}

/// Runs `work` until it is done, `record` is replaced, or the gate stops.
pub(super) async fn while_current(
    coordinator: &Coordinator,
    record: &Migration,
    work: impl Future<Output = ()>,
) {
    tokio::select! {
        biased;
        _ = next_record(coordinator, record) => {}
        () = coordinator.stopped.cancelled() => {}
        () = work => {}
    }
}

async fn until_all_have(coordinator: &Coordinator, awaited: BarrierCondition<'_>) {
    let Some(replicas) = coordinator.replicas.as_ref() else { return };
    while !replicas.wait_until_all_meet(awaited, &|| coordinator.revision()).await {
        sleep(ROSTER_RETRY_INTERVAL).await;
    }
}

/// Waits until replicas whose registration has vanished have stopped taking writes. Call it after `until_all_have`: by
/// then the watch has shown this replica's own acknowledgement, and so every replica that joined or vanished earlier.
async fn until_vanished_have_stopped(coordinator: &Coordinator) {
    let Some(replicas) = coordinator.replicas.as_ref() else { return };
    while let left @ (1..) = replicas.until_vanished_stop().as_millis() as u64 {
        sleep(Duration::from_millis(left)).await;
    }
}

/// Waits until `record` is replaced or removed, and returns the cluster's new record.
async fn next_record(coordinator: &Coordinator, record: &Migration) -> Option<Arc<Migration>> {
    let mut published = coordinator.progress.subscribe();
    loop {
        match coordinator.snapshot().state.migrations.get(&record.cluster) {
            Some(same) if same.revision == record.revision => {}
            next => return next.cloned(),
        }
        let _ = published.changed().await;
    }
}

/// Waits until a migration that has been started is `Migrating`.
pub async fn drained(
    coordinator: &Coordinator,
    started: &Arc<Migration>,
    limit: Duration,
) -> Result<Arc<Migration>, ChangeError> {
    let cluster = started.cluster.clone();
    let mut current = started.clone();
    let settled = async {
        while current.phase == Phase::Draining {
            let next = next_record(coordinator, &current).await;
            let same = next.filter(|next| next.phase.is_closed() && next.started_at == started.started_at);
            current = same.ok_or_else(|| {
                Refusal::Conflict(format!(
                    "cluster \"{cluster}\" was reopened while it drained; do not copy it"
                ))
            })?;
        }
        Ok::<_, Refusal>(())
    };
    // Without replicas, report a failed save at once: its cause, such as a full disk, is unlikely to pass.
    let mut refusals = coordinator.store_refused.subscribe();
    let is_drained = || !coordinator.progress.borrow().draining.contains_key(&cluster);
    let not_stored = async {
        while refusals.changed().await.is_ok() && !is_drained() {}
        refusals.borrow().clone()
    };
    let settled = tokio::select! {
        biased;
        settled = timeout(limit, settled) => settled,
        cause = not_stored, if coordinator.replicas.as_ref().is_none() => return Err(ChangeError::DrainNotStored { cluster: started.cluster.clone(), cause }),
    };
    if let Ok(settled) = settled {
        settled?;
        // kcp may end this migration without a finish, so the wait that a finish would make happens here.
        if coordinator.snapshot().setup.kcp.is_some() {
            reads_stopped(coordinator, &current, limit).await?;
        }
        return Ok(current);
    }
    let awaited = BarrierCondition { revision: current.revision, drained: Some(&cluster) };
    if let Some(replicas) = coordinator.replicas.as_ref() {
        return Err(ChangeError::DrainUnacknowledged {
            replicas: replicas.laggards(awaited),
            cluster,
            limit,
        });
    }
    let snapshot = coordinator.snapshot();
    let writes = coordinator
        .traffic
        .find(|e| e.kind == RequestKind::Write && snapshot.may_reach(&e.scope, &cluster))
        .len();
    Err(ChangeError::StillDraining { cluster, writes, limit })
}

/// Waits until no replica forwards reads to the origin, which a replica does while it sees `Draining` with a hold.
pub(crate) async fn reads_stopped(
    coordinator: &Coordinator,
    record: &Migration,
    limit: Duration,
) -> Result<(), ChangeError> {
    let Some(replicas) = coordinator.replicas.as_ref() else { return Ok(()) };
    let any_holds =
        || !coordinator.snapshot().setup.settings.hold.is_zero() || replicas.any_holds_by_default();
    if !record.phase.is_closed() || !record.hold.map_or_else(any_holds, |hold| !hold.is_zero()) {
        return Ok(());
    }
    // Refuse the finish now. Otherwise the drain might end first, and the finish would succeed without this wait.
    if record.phase == Phase::Draining {
        return Err(Refusal::still_draining(&record.cluster).into());
    }
    let awaited = BarrierCondition { revision: record.revision, drained: None };
    let stopped = async {
        until_all_have(coordinator, awaited).await;
        until_vanished_have_stopped(coordinator).await;
    };
    timeout(limit, stopped).await.map_err(|_| ChangeError::StillReading {
        cluster: record.cluster.clone(),
        replicas: replicas.laggards(awaited),
        limit,
    })
}

/// Waits until every replica has acknowledged that the migration has ended.
pub(crate) async fn reopened(
    coordinator: &Coordinator,
    ended: &Migration,
    limit: Duration,
) -> Result<(), ChangeError> {
    let awaited = BarrierCondition { revision: ended.revision, drained: None };
    timeout(limit, until_all_have(coordinator, awaited)).await.map_err(|_| ChangeError::EndUnacknowledged {
        cluster: ended.cluster.clone(),
        phase: ended.phase,
        replicas: coordinator
            .replicas
            .as_ref()
            .map(|replicas| replicas.laggards(awaited))
            .unwrap_or_default(),
        limit,
    })
}
