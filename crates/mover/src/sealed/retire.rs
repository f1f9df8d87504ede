//! `shardgate retire`: deletes a sealed copy, and keeps its seal.

use anyhow::{Context, bail, ensure};
use api::Client;
use config::StorageConfig;
use futures_util::{StreamExt, TryStreamExt, future::LocalBoxFuture, stream};
use serde::Serialize;
use tokio_util::sync::CancellationToken;
use wire::{
    ClusterName, ShardName,
    seal::{Seal, SealState},
};

use super::{Successor, examine, successor_of};
use crate::{
    Failed, Notice, Notify,
    check::movers_role,
    compare::BATCH_KEYS,
    end::MoveEnd,
    etcd::{Lock, Write},
    gate::Survey,
    keys,
    left_behind::late_writes,
    seal::StoredSeal,
    unless_stopped,
};

/// The result of `shardgate retire`. Its JSON is what `-o json` prints.
#[derive(Serialize)]
#[serde(rename_all = "camelCase", tag = "outcome")]
pub struct Retired {
    pub shard: ShardName,
    pub cluster: ClusterName,
    /// The shard that serves the cluster.
    pub destination: ShardName,
    pub deleted: usize,
    /// The writes that only the deleted copy had.
    pub late_writes: Vec<String>,
}

pub fn retire<'a>(
    shard: &'a ShardName,
    config: &'a StorageConfig,
    client: &'a Client,
    notify: Notify<'a>,
    stop: &'a CancellationToken,
) -> LocalBoxFuture<'a, anyhow::Result<Retired>> {
    Box::pin(async move {
        let survey = unless_stopped(stop, Survey::take(client)).await?;
        let copy = unless_stopped(stop, MoveEnd::open(config, survey.shard(shard)?)).await?;
        let (_, successor) = unless_stopped(stop, check(config, &survey, &copy)).await?;
        let purpose = format!("shardgate retire {shard}");
        let work = async |lock: &Lock| {
            // A move may have held the locks since the first check.
            let (seal, serving) = check(config, &Survey::take(client).await?, &copy).await?;
            let destination = serving.storage.shard.clone();
            ensure!(
                destination == successor.storage.shard,
                "the cluster has moved to shard \"{destination}\" meanwhile"
            );
            let late_writes = match seal.state == SealState::Moved && seal.destination == destination {
                true => late_writes(&copy.storage, &seal, &serving.storage).await?,
                false => Vec::new(),
            };
            let cluster = seal.cluster.clone();
            let deleted = delete(&copy, seal, lock, notify).await.map_err(Failed)?;
            Ok(Retired { shard: shard.clone(), cluster, destination, deleted, late_writes })
        };
        let work = async |[lock, _]: [&Lock; 2]| unless_stopped(stop, work(lock)).await;
        copy.storage.locked_with(&successor.storage, &purpose, stop, work).await
    })
}

/// Returns the copy's permanent seal, and the shard that serves its cluster.
async fn check(config: &StorageConfig, survey: &Survey, copy: &MoveEnd) -> anyhow::Result<(Seal, MoveEnd)> {
    let shard = &copy.storage.shard;
    let seal = StoredSeal::read(&copy.storage).await?.permanent().cloned().with_context(|| {
        format!("shard \"{shard}\" has no permanent seal, so its data may be in use. If a move from it has finished, run that again")
    })?;
    let cluster = &seal.cluster;
    ensure!(
        survey.route(cluster)? != shard,
        "the gate routes cluster \"{cluster}\" to shard \"{shard}\". {}",
        seal.mend(cluster, shard)
    );
    let is_closed = survey.record(cluster).is_some_and(|record| record.phase.is_closed());
    ensure!(!is_closed, "cluster \"{cluster}\" is being migrated; wait until that has ended");
    let problem = match examine(config, survey, successor_of(survey, shard, &seal), &seal).await {
        Successor::Serves(end) => return Ok((seal, *end)),
        Successor::Lost(problem) => problem,
        Successor::Unknown(error) => format!("{error:#}"),
    };
    bail!("shard \"{shard}\" may hold the last good copy of cluster \"{cluster}\", because {problem}")
}

/// Leaves what a new server has, and the mover's role, so that another cluster can move here. Returns the number deleted.
async fn delete(copy: &MoveEnd, seal: Seal, lock: &Lock, notify: Notify<'_>) -> anyhow::Result<usize> {
    let storage = &copy.storage;
    let kept = movers_role(&copy.api).await?;
    // First, so that `unseal` refuses a copy that is partly deleted.
    StoredSeal::read(storage).await?.put(lock, Seal { state: SealState::Retired, ..seal }).await?;
    storage.set_unfinished(lock, None).await?;
    let mut scan = storage.scan(&Default::default(), None);
    let mut batch = Vec::new();
    let mut deleted = 0;
    while let Some(stored) = scan.next().await? {
        let key = &stored.key[storage.prefix.len()..];
        if keys::is_event(key) || !(keys::is_default(key, &stored.value) || kept.contains(key)) {
            batch.push(Write::Delete { key: storage.absolute(key) });
        }
        if batch.len() == BATCH_KEYS || scan.peek().await?.is_none() {
            deleted += batch.len();
            let deletes = stream::iter(batch.drain(..)).map(|delete| lock.write(delete));
            deletes.buffer_unordered(storage.etcd.writes_at_once()).try_for_each(async |_| Ok(())).await?;
            notify(Notice::Count(format!("deleting: {deleted} objects")));
        }
    }
    Ok(deleted)
}
