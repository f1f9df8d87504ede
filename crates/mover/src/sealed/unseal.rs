//! `shardgate unseal`: takes a cluster back to its sealed copy, when the destination is lost.

use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use api::{CallError, Client, Expected, FloorOptions, MigrationStatus};
use config::StorageConfig;
use futures_util::future::LocalBoxFuture;
use jiff::Timestamp;
use serde::Serialize;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use wire::{
    ClusterName, ShardName, duration,
    seal::{Seal, SealState},
};

use super::{Successor, examine, successor_of};
use crate::{
    Failed, Notice, Notify,
    end::MoveEnd,
    etcd::Lock,
    gate::{GateCalls, Survey},
    left_behind::seal_of,
    raise::{MIN_MARGIN, ensure_in_reach, raise_to},
    rewrite::{check_rewrite, rewrite},
    seal::{self, StoredSeal},
    storage::{Closed, Unfinished},
    unless_stopped,
};

/// How long the close may wait for writes that hang on the lost shard.
const MAX_PAUSE: Duration = Duration::from_secs(120);
/// A lost shard's revision is estimated as this far above its revision at the move, and as having risen since at twice the
/// rate of that time, or at the least rate.
const LOST_MARGIN: i64 = 50_000;
const LEAST_REVISIONS_PER_SECOND: i64 = 10;

pub struct UnsealRequest {
    pub shard: ShardName,
    pub dry_run: bool,
    pub force: bool,
    /// The highest revision that the lost shard can have reached. `None` has it estimated.
    pub above: Option<i64>,
}

/// The result of `shardgate unseal`. Its JSON is what `-o json` prints.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Unsealed {
    pub outcome: UnsealOutcome,
    pub shard: ShardName,
    pub cluster: ClusterName,
    /// When the cluster left the shard. Every later change is lost.
    pub copy_from: Timestamp,
    pub age_seconds: u64,
    pub floor: Option<i64>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
pub enum UnsealOutcome {
    /// A dry run.
    Planned,
    Unsealed,
}

pub fn unseal<'a>(
    request: &'a UnsealRequest,
    config: &'a StorageConfig,
    client: &'a Client,
    notify: Notify<'a>,
    stop: &'a CancellationToken,
) -> LocalBoxFuture<'a, anyhow::Result<Unsealed>> {
    Box::pin(async move {
        let open = async { MoveEnd::open(config, Survey::take(client).await?.shard(&request.shard)?).await };
        let copy = unless_stopped(stop, open).await?;
        let unsealing = Unsealing { request, config, client, notify, stop, copy: &copy };
        if request.dry_run {
            return unless_stopped(stop, unsealing.run(None)).await;
        }
        let purpose = format!("shardgate unseal {}", request.shard);
        copy.storage.locked(&purpose, stop, async |lock| unsealing.run(Some(lock)).await).await
    })
}

struct Unsealing<'a> {
    request: &'a UnsealRequest,
    config: &'a StorageConfig,
    client: &'a Client,
    notify: Notify<'a>,
    stop: &'a CancellationToken,
    copy: &'a MoveEnd,
}

impl Unsealing<'_> {
    /// Without the lock, it only checks.
    async fn run(&self, lock: Option<&Lock>) -> anyhow::Result<Unsealed> {
        let shard = &self.request.shard;
        let storage = &self.copy.storage;
        let survey = Survey::take(self.client).await?;
        let mut stored = StoredSeal::read(storage).await?;
        let seal = self.seal(&survey, &stored).await?;
        let cluster = &seal.cluster;
        survey.ensure_not_held(cluster)?;
        let age = Timestamp::now().duration_since(seal.since).as_secs().max(0);
        let mut result = Unsealed {
            outcome: if lock.is_some() { UnsealOutcome::Unsealed } else { UnsealOutcome::Planned },
            shard: shard.clone(),
            cluster: cluster.clone(),
            copy_from: seal.since,
            age_seconds: age.unsigned_abs(),
            floor: None,
            warnings: Vec::new(),
        };
        let gate = GateCalls::new(self.client, cluster);
        if !seal.is_permanent() {
            // The cluster never left, and this is the seal of a mover that has died.
            if let Some(lock) = lock {
                gate.abort_earlier_run().await?;
                gate.expect_open_on(shard).await?;
                stored.lift(lock).await.map_err(Failed)?;
                seal::confirm(self.copy, false).await.map_err(Failed)?;
            }
            return Ok(Unsealed { copy_from: Timestamp::now(), age_seconds: 0, ..result });
        }
        let old = format!(
            "from {:.0}, {} ago",
            seal.since,
            duration::format(Duration::from_secs(age.unsigned_abs()))
        );
        (self.notify)(Notice::Step(format!("the copy of cluster {cluster} on shard {shard} is {old}")));

        let route = survey.route(cluster)?;
        let left = successor_of(&survey, shard, &seal);
        let successor = examine(self.config, &survey, left, &seal).await;
        ensure!(
            self.request.force || matches!(successor, Successor::Lost(_)),
            "shard \"{left}\" is serving, and the copy on shard \"{shard}\" is {old}. To keep the changes since then, use \
             `shardgate move {cluster} --to {shard}`. To lose them, use --force"
        );
        let reached = survey.floor(cluster).max(seal.least_whole_revision());
        let rate = LEAST_REVISIONS_PER_SECOND.max(2 * i64::from(seal.revisions_per_second));
        let target = match (self.request.above, &successor) {
            (_, Successor::Serves(end)) => end.storage.etcd.revision().await? + MIN_MARGIN + 60 * rate,
            (Some(above), _) => above.max(reached).saturating_add(1),
            (None, _) => reached + LOST_MARGIN + age * rate,
        };
        let gap = (target - storage.etcd.revision().await?).max(0);
        ensure_in_reach(storage, gap, target)
            .context("the lost shard's revision is estimated, unless --above gives it")?;
        check_rewrite(storage, gap, self.notify).await?;
        let Some(lock) = lock else { return Ok(Unsealed { floor: Some(target), ..result }) };

        let back = async {
            let floor = unless_stopped(self.stop, self.raise_and_rewrite(lock, target)).await?;
            let exempt_groups = self.copy.api.aggregated_groups().await?;
            // From here on, what the other shard has got since the move counts as its late writes.
            let due = Seal {
                destination: shard.clone(),
                since: Timestamp::now(),
                floor,
                exempt_groups: exempt_groups.clone(),
                copied_revision: seal.destination_revision,
                destination_revision: 0,
                ..seal.clone()
            };
            let closed =
                Some(Closed { origin: left.clone(), owner: gate.owner.as_str().into(), seal: due.clone() });
            let note = Unfinished {
                version: Unfinished::VERSION,
                cluster: cluster.clone(),
                cluster_uid: seal.cluster_uid.clone(),
                floor,
                own_seal: None,
                closed,
            };
            (self.notify)(Notice::Step(format!("routing cluster {cluster} to shard {shard}")));
            gate.abort_earlier_run().await?;
            let closed = self.close(&gate, route).await?;
            // The fence catches a client whose version is above an estimate that was too low.
            let options = FloorOptions {
                floor: Some(floor.unsigned_abs()),
                exempt_groups,
                exempt_resources: seal.exempt_resources.clone(),
                keep_fence: true,
            };
            lock.confirm().await?;
            gate.finish(&closed, &options, None).await?;
            // Last, so that a run which is stopped before this can be repeated.
            storage.set_unfinished(lock, Some(&note)).await?;
            StoredSeal::read(storage).await?.lift(lock).await?;
            seal::confirm(self.copy, false).await?;
            // The gate looks at its shards for this call, and so serves the cluster when the command ends.
            self.client.status().await?;
            anyhow::Ok(due)
        };
        let due = back.await.map_err(|error| {
            Failed(error.context("the way back is not complete, and a later unseal goes on from here"))
        })?;
        result.floor = Some(due.floor);
        let sealed = match &successor {
            Successor::Serves(end) => self.seal_successor(end, due, lock).await,
            Successor::Lost(problem) => Err(anyhow!("{problem}")),
            Successor::Unknown(error) => Err(anyhow!("{error:#}")),
        };
        if let Err(error) = sealed {
            let warning = format!(
                "shard \"{left}\" is not sealed, because {error:#}. If it comes back, run `shardgate move {cluster} --to {shard}` to seal it"
            );
            (self.notify)(Notice::Warning(warning.clone()));
            result.warnings.push(warning);
        }
        Ok(result)
    }

    /// The seal of a copy that is whole. A move that died after its finish has set none, and the gate's record stands in.
    async fn seal(&self, survey: &Survey, stored: &StoredSeal<'_>) -> anyhow::Result<Seal> {
        let shard = &self.request.shard;
        let by_record = survey.moves_from(shard).find_map(|record| seal_of(record, &self.copy.cluster_uid));
        let seal = match (stored.permanent(), by_record) {
            (Some(seal), _) => seal.clone(),
            (None, Some(_)) if self.copy.storage.unfinished().await?.is_some() => {
                bail!("a move onto shard \"{shard}\" has begun to overwrite its copy, which is incomplete")
            }
            (None, Some(seal)) if self.created().await? > seal.since => {
                bail!(
                    "shard \"{shard}\" has been set up anew since cluster \"{}\" left it, and has no copy",
                    seal.cluster
                )
            }
            (None, seal) => {
                seal.or(stored.seal.clone()).with_context(|| format!("shard \"{shard}\" is not sealed"))?
            }
        };
        ensure!(
            matches!(seal.state, SealState::Moved | SealState::Temporary),
            "shard \"{shard}\" {seal}, so it cannot serve the cluster"
        );
        if let Some(other) = survey.other_cluster_on(shard, &seal.cluster) {
            bail!(
                "the gate routes cluster \"{other}\" to shard \"{shard}\"; remove that from the config first"
            );
        }
        Ok(seal)
    }

    /// When the cluster on the shard was created.
    async fn created(&self) -> anyhow::Result<Timestamp> {
        let namespace = self.copy.api.get("/api/v1/namespaces/kube-system").await?;
        Ok(namespace["metadata"]["creationTimestamp"].as_str().unwrap_or_default().parse()?)
    }

    /// Closes the cluster, and goes on waiting while writes hang on the lost shard.
    async fn close(&self, gate: &GateCalls<'_>, route: &ShardName) -> anyhow::Result<MigrationStatus> {
        let began = Instant::now();
        let mut expected = gate.expect_open_on(route).await?;
        loop {
            match gate.close(&self.request.shard, MAX_PAUSE, false, expected).await {
                Err(CallError::Refused(status)) if status.code == 504 && began.elapsed() < MAX_PAUSE => {
                    expected = Expected::Anything
                }
                closed => return Ok(closed?),
            }
        }
    }

    async fn raise_and_rewrite(&self, lock: &Lock, target: i64) -> anyhow::Result<i64> {
        (self.notify)(Notice::Step(format!("raising shard {} to revision {target}", self.request.shard)));
        let floor = raise_to(&self.copy.storage, lock, target, self.notify).await?;
        rewrite(&self.copy.storage, lock, floor, self.notify).await?;
        Ok(floor)
    }

    async fn seal_successor(&self, successor: &MoveEnd, seal: Seal, own_lock: &Lock) -> anyhow::Result<()> {
        let storage = &successor.storage;
        let work = async |lock: &Lock| StoredSeal::read(storage).await?.put(lock, seal).await;
        storage.locked(&format!("shardgate unseal {}", self.request.shard), self.stop, work).await?;
        self.copy.storage.set_unfinished(own_lock, None).await
    }
}
