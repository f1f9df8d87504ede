//! The mover's calls to the gate's admin API.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, bail, ensure};
use api::{
    CallError, Client, EndOptions, Expected, FinishRequest, FloorOptions, GateStatus, Handover,
    MigrationStatus, Owner, Phase, RewriteRequest, RewriteState, RouteProblemKind, ShardStatus, StartRequest,
};
use tokio::time::{Instant, sleep, timeout};
use wire::{ClusterName, ShardName};

/// Requests are held for this much longer than the pause may last, so that an abort releases them and none gets a 503.
const HOLD_MARGIN: Duration = Duration::from_secs(5);
/// How long to keep asking an unresponsive gate how the migration ended, since the gate may be restarting.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(10);
const SETTLE_INTERVAL: Duration = Duration::from_millis(100);
/// How long to wait for an abort before reading the record. The answer waits for every replica, and the record does not.
const ABORT_TIMEOUT: Duration = Duration::from_secs(2);
/// Above the time for which the gate waits for its store and for another replica.
const QUESTION_TIMEOUT: Duration = Duration::from_secs(4);

/// The running gate's shards, routes and migrations. The mover's copy of the config may be out of date.
pub(super) struct Survey {
    pub(super) status: GateStatus,
    records: BTreeMap<ClusterName, MigrationStatus>,
}

impl Survey {
    pub(super) async fn take(client: &Client) -> anyhow::Result<Self> {
        let status = client.status().await?;
        let migrations = client.migrations().await?;
        ensure!(
            migrations.warnings.is_empty(),
            "the gate may be out of date: {}",
            migrations.warnings.join("; ")
        );
        let records = migrations.items.into_iter().map(|record| (record.cluster.clone(), record)).collect();
        Ok(Self { status, records })
    }

    pub(super) fn record(&self, cluster: &ClusterName) -> Option<&MigrationStatus> {
        self.records.get(cluster)
    }

    /// The latest migrations that have taken a cluster from `shard`.
    pub(super) fn moves_from(&self, shard: &ShardName) -> impl Iterator<Item = &MigrationStatus> {
        self.records.values().filter(move |record| record.origin == *shard && record.route != *shard)
    }

    /// The cluster's floor, or 0.
    pub(super) fn floor(&self, cluster: &ClusterName) -> i64 {
        self.record(cluster).and_then(|record| record.floor).map_or(0, u64::cast_signed)
    }

    pub(super) fn has_problem(&self, cluster: &ClusterName, kind: RouteProblemKind) -> bool {
        self.status.routes.iter().any(|problem| problem.cluster == *cluster && problem.kind == kind)
    }

    pub(super) fn shard(&self, name: &ShardName) -> anyhow::Result<&ShardStatus> {
        let shard = self.status.shards.iter().find(|shard| shard.name == *name);
        shard.with_context(|| format!("the gate has no shard \"{name}\"; reload its config with SIGHUP"))
    }

    /// The shard that serves the cluster.
    pub(super) fn route(&self, cluster: &ClusterName) -> anyhow::Result<&ShardName> {
        let declared = self.status.shards.iter().find(|shard| shard.clusters.contains(cluster)).with_context(|| {
            format!(
                "the gate has no cluster \"{cluster}\" on a shard of `kind: kubernetes`; declare it under `clusters`, and \
                 reload the gate's config with SIGHUP. On kcp, give --kubeconfig"
            )
        })?;
        // The records were read last.
        Ok(self.record(cluster).map_or(&declared.name, |record| &record.route))
    }

    /// A cluster other than `except` that the shard serves, or is about to.
    pub(super) fn other_cluster_on(&self, shard: &ShardName, except: &ClusterName) -> Option<&ClusterName> {
        let served = self.shard(shard).into_iter().flat_map(|shard| &shard.clusters);
        let incoming =
            self.records.values().filter(|r| r.phase.is_closed() && r.destination.as_ref() == Some(shard));
        served.chain(incoming.map(|record| &record.cluster)).find(|other| *other != except)
    }

    /// Fails if anyone but a mover has closed the cluster.
    pub(super) fn ensure_not_held(&self, cluster: &ClusterName) -> anyhow::Result<()> {
        match self.record(cluster).filter(|record| record.phase.is_closed() && !record.is_a_movers()) {
            Some(held) => bail!(
                "cluster \"{cluster}\" is being migrated by owner {:?}; finish or abort that first",
                held.owner
            ),
            None => Ok(()),
        }
    }

    /// Refuses a move that does not fit the gate's routes, or that a replica would hold up.
    pub(super) fn ensure_movable(
        &self,
        cluster: &ClusterName,
        [origin, destination]: [&ShardName; 2],
    ) -> anyhow::Result<()> {
        self.ensure_not_held(cluster)?;
        if let Some(other) = self.other_cluster_on(destination, cluster) {
            bail!(
                "shard \"{destination}\" serves cluster \"{other}\", whose objects the move would replace; choose another \
                 shard, or move that cluster off it first"
            );
        }
        if let Some(other) = self.other_cluster_on(origin, cluster) {
            bail!(
                "shard \"{origin}\" also serves its data as cluster \"{other}\", which the move would seal out; remove that \
                 cluster from the config, or make its name one of the `paths` of \"{cluster}\""
            );
        }
        let silent = Vec::from_iter(
            self.status.replicas.iter().filter(|replica| !replica.reachable).map(|r| &*r.name),
        );
        ensure!(
            silent.is_empty(),
            "the close would wait for replicas that do not answer ({}); restart them, or use `shardgate replica remove`",
            silent.join(", ")
        );
        Ok(())
    }
}

/// One run's migration of one cluster.
pub(super) struct GateCalls<'a> {
    pub(super) client: &'a Client,
    cluster: &'a ClusterName,
    pub(super) owner: Owner,
}

/// How a run's migration has ended, after a failure during or after the close.
pub(super) enum Settled {
    Finished,
    /// The cluster is open on its origin.
    Aborted,
    /// Why the gate could not say.
    Unknown(String),
}

impl<'a> GateCalls<'a> {
    pub(super) fn new(client: &'a Client, cluster: &'a ClusterName) -> Self {
        Self { client, cluster, owner: Owner::mover(fastrand::u32(..)) }
    }

    /// Aborts a migration that an earlier run has left closed. Call it under the locks and before the first write, so that
    /// such a run cannot finish onto a destination that this one is changing.
    pub(super) async fn abort_earlier_run(&self) -> anyhow::Result<()> {
        let Some(left) =
            self.record().await?.filter(|record| record.phase.is_closed() && record.is_a_movers())
        else {
            return Ok(());
        };
        match self.abort(left.owner).await {
            // The earlier run has finished after all, which the caller's next survey shows.
            Err(CallError::Refused(status)) if status.code == 409 => Ok(()),
            result => Ok(result.map(drop)?),
        }
    }

    /// Checks that the cluster is open and on `origin`. Returns a precondition that fails `close` if that changes.
    pub(super) async fn expect_open_on(&self, origin: &ShardName) -> anyhow::Result<Expected> {
        let Some(record) = self.record().await? else { return Ok(Expected::NoMigration) };
        ensure!(
            !record.phase.is_closed() && record.route == *origin,
            "owner {:?} has migrated cluster \"{}\" meanwhile",
            record.owner,
            record.cluster
        );
        Ok(Expected::Revision(record.revision))
    }

    /// Closes the cluster for at most `max_pause`, and returns once it has drained.
    pub(super) async fn close(
        &self,
        destination: &ShardName,
        max_pause: Duration,
        keep_watches: bool,
        expected: Expected,
    ) -> Result<MigrationStatus, CallError> {
        let start = StartRequest {
            owner: Some(self.owner.clone()),
            destination: Some(destination.clone()),
            hold: Some((max_pause + HOLD_MARGIN).min(wire::duration::MAX)),
            deadline: Some(max_pause),
            keep_watches,
            ..StartRequest::default()
        };
        self.client.start(&self.cluster.clone().into(), &start, expected).await
    }

    pub(super) async fn finish(
        &self,
        closed: &MigrationStatus,
        floor: &FloorOptions,
        handover: Option<Handover>,
    ) -> anyhow::Result<MigrationStatus> {
        let options = EndOptions {
            owner: Some(self.owner.as_str().into()),
            force: false,
            if_match: Some(closed.revision),
        };
        Ok(self
            .client
            .finish(&closed.cluster.clone().into(), &options, floor, &FinishRequest { handover })
            .await?)
    }

    pub(super) async fn report_rewrite(&self, state: RewriteState) -> Result<MigrationStatus, CallError> {
        let request = RewriteRequest { owner: Some(self.owner.clone()), state };
        self.client.report_rewrite(&self.cluster.clone().into(), &request).await
    }

    /// Reports the end of the rewrite, and repeats that while the gate or its store is away.
    pub(super) async fn report_last(&self, state: RewriteState) -> anyhow::Result<()> {
        let report = async {
            loop {
                match self.report_rewrite(state).await {
                    Ok(_) => return Ok(()),
                    Err(CallError::Refused(status)) if status.code < 500 => bail!(CallError::Refused(status)),
                    Err(_) => sleep(SETTLE_INTERVAL).await,
                }
            }
        };
        timeout(SETTLE_TIMEOUT, report).await.ok().context("the gate does not take the report")?
    }

    /// Ends this run's migration after a failure. `finishing` is its closed record, if the finish has been sent.
    pub(super) async fn settle(&self, finishing: Option<&MigrationStatus>) -> Settled {
        let deadline = Instant::now() + SETTLE_TIMEOUT;
        loop {
            let aborted = match timeout(ABORT_TIMEOUT, self.abort(self.owner.as_str().into())).await {
                Ok(Ok(_)) => return Settled::Aborted,
                Ok(Err(error)) => Some(error),
                Err(_) => None,
            };
            let is_not_ours =
                matches!(&aborted, Some(CallError::Refused(status)) if [404, 409].contains(&status.code));
            let problem = match timeout(QUESTION_TIMEOUT, self.record()).await {
                Err(_) => "the gate does not answer".into(),
                Ok(Err(error)) => error.to_string(),
                Ok(Ok(Some(record)))
                    if record.owner == self.owner.as_str() && record.phase == Phase::Aborted =>
                {
                    return Settled::Aborted;
                }
                Ok(Ok(Some(record)))
                    if finishing.is_some_and(|closed| closed.destination.as_ref() == Some(&record.route)) =>
                {
                    return Settled::Finished;
                }
                Ok(Ok(Some(record))) if !record.warnings.is_empty() => record.warnings.join("; "),
                // Another migration has replaced this one, or the close never arrived.
                Ok(Ok(record)) if is_not_ours => match finishing {
                    Some(closed) if record.is_none_or(|record| record.revision <= closed.revision) => {
                        return Settled::Unknown("the gate has lost its state".into());
                    }
                    _ => return Settled::Aborted,
                },
                Ok(Ok(_)) => {
                    aborted.map_or("its store has not taken the abort".into(), |error| error.to_string())
                }
            };
            if Instant::now() > deadline {
                return Settled::Unknown(problem);
            }
            sleep(SETTLE_INTERVAL).await;
        }
    }

    /// Names the replicas that do not answer, or have not acknowledged the latest change. Empty if there are none.
    pub(super) async fn late_replicas(&self) -> Vec<String> {
        let Ok(Ok(replicas)) = timeout(QUESTION_TIMEOUT, self.client.replicas()).await else {
            return Vec::new();
        };
        let latest = replicas.items.iter().map(|replica| replica.acknowledged).max();
        let late = replicas
            .items
            .into_iter()
            .filter(|replica| !replica.reachable || Some(replica.acknowledged) < latest);
        late.map(|replica| replica.name).collect()
    }

    async fn abort(&self, owner: String) -> Result<MigrationStatus, CallError> {
        let options = EndOptions { owner: Some(owner), ..EndOptions::default() };
        self.client.abort(&self.cluster.clone().into(), &options).await
    }

    async fn record(&self) -> Result<Option<MigrationStatus>, CallError> {
        match self.client.migration(&self.cluster.clone().into()).await {
            Err(CallError::Refused(status)) if status.code == 404 => Ok(None),
            result => result.map(Some),
        }
    }
}
