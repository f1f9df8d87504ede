//! The mover's calls to the gate's admin API.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, bail, ensure};
use api::{
    CallError, Client, EndOptions, Expected, FloorOptions, MigrationStatus, Owner, Phase, StartRequest,
};
use tokio::time::{Instant, sleep, timeout};
use wire::{ClusterName, ShardName};

use crate::MoveRequest;

/// Each run appends a random suffix, so that a run that resumes after a freeze cannot end a later run's migration.
const OWNER_PREFIX: &str = "shardgate move ";
/// Requests are held for this much longer than the pause may last, so that an abort releases them and none gets a 503.
const HOLD_MARGIN: Duration = Duration::from_secs(5);
/// How long to keep asking an unresponsive gate how the migration ended, since the gate may be restarting.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(10);
const SETTLE_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct GateCalls<'a> {
    pub(super) client: &'a Client,
    request: &'a MoveRequest,
    owner: String,
}

/// Where the gate routes the cluster.
pub(super) enum Whereabouts {
    /// On the destination, with its floor.
    Arrived(Option<u64>),
    On(ShardName),
}

impl<'a> GateCalls<'a> {
    pub(super) fn new(client: &'a Client, request: &'a MoveRequest) -> Self {
        Self { client, request, owner: format!("{OWNER_PREFIX}{:08x}", fastrand::u32(..)) }
    }

    /// Finds the cluster, and refuses a move that does not fit the gate's routes. It adds to `warnings`.
    ///
    /// The routes are the running gate's, because the mover's copy of the config may be out of date.
    pub(super) async fn locate(&self, warnings: &mut Vec<String>) -> anyhow::Result<Whereabouts> {
        let MoveRequest { cluster, destination, .. } = self.request;
        let status = self.client.status().await?;
        let migrations = self.client.migrations().await?;
        ensure!(
            migrations.warnings.is_empty(),
            "the gate may be out of date: {}",
            migrations.warnings.join("; ")
        );
        let record_of =
            |cluster: &ClusterName| migrations.items.iter().find(|record| record.cluster == *cluster);
        let routes =
            status.shards.iter().flat_map(|shard| shard.clusters.iter().map(|name| (name, &shard.name)));
        let routes = BTreeMap::from_iter(routes);
        let origin = *routes.get(cluster).with_context(|| {
            format!(
                "the gate has no cluster \"{cluster}\" on a shard of `kind: kubernetes`; declare it under `clusters`, and \
                 reload the gate's config with SIGHUP. On kcp, give --kubeconfig"
            )
        })?;
        if origin == destination {
            return Ok(Whereabouts::Arrived(record_of(cluster).and_then(|record| record.floor)));
        }
        if let Some(held) =
            record_of(cluster).filter(|record| record.phase.is_closed() && !is_a_movers(record))
        {
            bail!(
                "cluster \"{cluster}\" is being migrated by owner {:?}; finish or abort that first",
                held.owner
            );
        }
        for (other, route) in routes.into_iter().filter(|(other, _)| *other != cluster) {
            let incoming = record_of(other)
                .filter(|record| record.phase.is_closed())
                .and_then(|r| r.destination.as_ref());
            ensure!(
                route != destination && incoming != Some(destination),
                "shard \"{destination}\" serves cluster \"{other}\", whose objects the move would replace; choose another \
                 shard, or move that cluster off it first"
            );
            if route == origin {
                warnings.push(format!(
                    "shard \"{origin}\" also serves its data as cluster \"{other}\", which stays open and does not move"
                ));
            }
        }
        Ok(Whereabouts::On(origin.clone()))
    }

    /// Checks that the gate can reach both shards, and that its replicas answer. Returns each shard's healthy URLs.
    pub(super) async fn check(&self, origin: &ShardName) -> anyhow::Result<[Vec<String>; 2]> {
        let status = self.client.status().await?;
        let url_of = |name: &ShardName| {
            let shard = status.shards.iter().find(|shard| shard.name == *name);
            let shard = shard.with_context(|| {
                format!("the gate has no shard \"{name}\"; reload its config with SIGHUP")
            })?;
            if let Some(problem) = &shard.problem {
                bail!(
                    "shard \"{name}\" is down: at {}, it {problem}; start it, or check its `url`",
                    shard.url
                );
            }
            let healthy = shard.endpoints.iter().filter(|endpoint| endpoint.healthy);
            let mut urls = Vec::from_iter(healthy.map(|endpoint| endpoint.url.clone()));
            urls.dedup();
            Ok(urls)
        };
        let urls = [url_of(origin)?, url_of(&self.request.destination)?];
        let silent =
            Vec::from_iter(status.replicas.iter().filter(|replica| !replica.reachable).map(|r| &*r.name));
        ensure!(
            silent.is_empty(),
            "the close would wait for replicas that do not answer ({}); restart them, or use `shardgate replica remove`",
            silent.join(", ")
        );
        Ok(urls)
    }

    /// Aborts a migration that an earlier run has left closed. Call it under the locks and before the first write, so that
    /// such a run cannot finish onto a destination that this one is changing.
    pub(super) async fn abort_earlier_run(&self) -> anyhow::Result<()> {
        let Some(left) =
            self.record().await?.filter(|record| record.phase.is_closed() && is_a_movers(record))
        else {
            return Ok(());
        };
        match self.abort(left.owner).await {
            // The earlier run has finished after all, which the caller's next `locate` shows.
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

    /// Closes the cluster, and returns once it has drained.
    pub(super) async fn close(&self, expected: Expected) -> anyhow::Result<MigrationStatus> {
        let MoveRequest { cluster, destination, max_pause, .. } = self.request;
        let start = StartRequest {
            owner: Some(Owner::try_from(self.owner.clone()).map_err(anyhow::Error::msg)?),
            destination: Some(destination.clone()),
            hold: Some((*max_pause + HOLD_MARGIN).min(wire::duration::MAX)),
            deadline: Some(*max_pause),
            ..StartRequest::default()
        };
        Ok(self.client.start(&cluster.clone().into(), &start, expected).await?)
    }

    pub(super) async fn finish(
        &self,
        closed: &MigrationStatus,
        floor: &FloorOptions,
    ) -> anyhow::Result<MigrationStatus> {
        let options =
            EndOptions { owner: Some(self.owner.clone()), force: false, if_match: Some(closed.revision) };
        Ok(self.client.finish(&closed.cluster.clone().into(), &options, floor).await?)
    }

    /// Ends this run's migration after a failure during or after the close. Returns the migration if it has completed,
    /// as it may have if the answer to the finish was lost.
    pub(super) async fn settle(&self) -> anyhow::Result<Option<MigrationStatus>> {
        let deadline = Instant::now() + SETTLE_TIMEOUT;
        let settled = async {
            loop {
                let ended = match self.abort(self.owner.clone()).await {
                    Err(CallError::Refused(status)) if [404, 409].contains(&status.code) => {
                        self.record().await
                    }
                    aborted => aborted.map(Some),
                };
                match ended {
                    Ok(record) => {
                        return Ok(record.filter(|r| r.owner == self.owner && r.phase == Phase::Completed));
                    }
                    Err(error) if Instant::now() + 2 * SETTLE_INTERVAL > deadline => return Err(error.into()),
                    Err(_) => sleep(SETTLE_INTERVAL).await,
                }
            }
        };
        timeout(SETTLE_TIMEOUT, settled).await.context("the gate does not answer")?
    }

    async fn abort(&self, owner: String) -> Result<MigrationStatus, CallError> {
        let options = EndOptions { owner: Some(owner), ..EndOptions::default() };
        self.client.abort(&self.request.cluster.clone().into(), &options).await
    }

    async fn record(&self) -> Result<Option<MigrationStatus>, CallError> {
        match self.client.migration(&self.request.cluster.clone().into()).await {
            Err(CallError::Refused(status)) if status.code == 404 => Ok(None),
            result => result.map(Some),
        }
    }
}

fn is_a_movers(record: &MigrationStatus) -> bool {
    record.owner.starts_with(OWNER_PREFIX)
}
