//! The shard that a cluster has left: its permanent seal, and the writes that it took after the copy.

use anyhow::{Context, bail, ensure};
use api::{Client, MigrationStatus, Phase, RouteProblemKind};
use config::StorageConfig;
use tokio_util::sync::CancellationToken;
use wire::{
    ShardName,
    seal::{Seal, SealState},
};

use crate::{
    MoveRequest,
    check::stores_gate,
    compare::{Pair, Pairs},
    end::MoveEnd,
    etcd::Lock,
    gate::Survey,
    keys,
    seal::{self, StoredSeal},
    storage::Storage,
    unless_stopped,
};

/// How many late writes are named.
const MAX_LATE_WRITES: usize = 10_000;

/// The keys that have changed on a sealed `origin` since the copy, and differ from the destination's.
///
/// It reads only what both shards hold now, so it works after any compaction. A key that the copy put on the destination,
/// and that the origin no longer has, was deleted there.
pub(super) async fn late_writes(
    origin: &Storage,
    seal: &Seal,
    destination: &Storage,
) -> anyhow::Result<Vec<String>> {
    let mut late = Vec::new();
    let mut pairs = Pairs::new(origin, None, destination);
    while late.len() < MAX_LATE_WRITES
        && let Some(Pair { key, on_origin, on_destination }) = pairs.next().await?
    {
        let changed = match on_origin {
            Some(put) => {
                let is_missing = on_destination.is_none_or(|copy| copy.value != put.value);
                Some(put).filter(|put| put.mod_revision > seal.copied_revision && is_missing)
            }
            // A key with a lease expires on the origin first.
            None => on_destination
                .filter(|copy| copy.create_revision <= seal.destination_revision && copy.lease == 0),
        };
        if changed.is_some_and(|stored| !keys::is_busywork(&key, &stored)) {
            late.push(origin.show(&key));
        }
    }
    Ok(late)
}

/// The seal for a move that left no note, as those of earlier releases did. The floor bounds what it copied.
pub(super) fn seal_of(record: &MigrationStatus, cluster_uid: &str) -> Option<Seal> {
    let floor =
        record.floor.filter(|_| record.phase == Phase::Completed && record.is_a_movers())?.cast_signed();
    Some(Seal {
        version: Seal::VERSION,
        state: SealState::Moved,
        cluster: record.cluster.clone(),
        cluster_uid: cluster_uid.into(),
        destination: record.route.clone(),
        since: record.ended_at?,
        floor,
        exempt_groups: record.exempt_groups.clone(),
        exempt_resources: record.exempt_resources.clone(),
        copied_revision: floor,
        destination_revision: floor,
        revisions_per_second: 0,
    })
}

/// What is left to do about the move that brought a cluster to its present shard.
pub(super) struct LastMove<'a> {
    pub(super) request: &'a MoveRequest,
    pub(super) config: &'a StorageConfig,
    pub(super) client: &'a Client,
    pub(super) survey: &'a Survey,
    pub(super) present: &'a ShardName,
    pub(super) stop: &'a CancellationToken,
}

impl LastMove<'_> {
    /// The shard that the cluster came from, if the gate still has it and a mover did the move.
    pub(super) async fn origin(&self) -> Option<ShardName> {
        let cluster = &self.request.cluster;
        let by_record = self
            .survey
            .record(cluster)
            .filter(|record| seal_of(record, "").is_some() && record.origin != *self.present);
        let by_seal =
            self.survey.status.shards.iter().filter_map(|shard| Some((&shard.name, shard.seal.as_ref()?)));
        let by_seal =
            by_seal.filter(|(_, seal)| seal.cluster == *cluster && seal.destination == *self.present);
        let origin = match by_record {
            Some(record) => record.origin.clone(),
            // A later migration, in place or aborted, has replaced the record.
            None => match self.due_seal().await {
                Ok(Some((origin, _))) => origin,
                _ => by_seal.max_by_key(|(_, seal)| seal.since)?.0.clone(),
            },
        };
        let is_free =
            self.survey.shard(&origin).is_ok() && self.survey.other_cluster_on(&origin, cluster).is_none();
        Some(origin).filter(|origin| is_free && origin != self.present)
    }

    /// The origin and the seal in the present shard's note, if the gate has finished that very move.
    async fn due_seal(&self) -> anyhow::Result<Option<(ShardName, Seal)>> {
        let Some(floor) = self.survey.record(&self.request.cluster).and_then(|record| record.floor) else {
            return Ok(None);
        };
        let note = Storage::open(self.config, self.present).await?.unfinished().await?;
        let closed = note.filter(|note| note.floor.unsigned_abs() == floor).and_then(|note| note.closed);
        Ok(closed.map(|closed| (closed.origin, closed.seal)))
    }

    /// Whether the last move has removed its note, which it does after sealing its origin. False if in doubt.
    pub(super) async fn is_known_complete(&self) -> bool {
        !self.survey.has_problem(&self.request.cluster, RouteProblemKind::OriginNotSealed)
            && matches!(self.due_seal().await, Ok(None))
    }

    /// Seals `origin` for good, unless that has been done or this is a dry run. Returns its late writes.
    pub(super) async fn complete(&self, origin: &ShardName) -> anyhow::Result<Vec<String>> {
        let present = unless_stopped(self.stop, Storage::open(self.config, self.present)).await?;
        let left = unless_stopped(self.stop, Storage::open(self.config, origin)).await?;
        let is_done =
            StoredSeal::read(&left).await?.permanent().is_some() && present.unfinished().await?.is_none();
        if !is_done && !self.request.dry_run {
            self.seal(origin, &present).await?;
        }
        let stored = StoredSeal::read(&left).await?;
        match stored
            .permanent()
            .filter(|seal| seal.state == SealState::Moved && seal.destination == *self.present)
        {
            Some(seal) => unless_stopped(self.stop, late_writes(&left, seal, &present)).await,
            None => Ok(Vec::new()),
        }
    }

    async fn seal(&self, origin: &ShardName, present: &Storage) -> anyhow::Result<()> {
        let cluster = &self.request.cluster;
        let purpose = format!("shardgate move {cluster} --to {}", self.present);
        let left = MoveEnd::open(self.config, self.survey.shard(origin)?).await?;
        let here = MoveEnd::open(self.config, self.survey.shard(self.present)?).await?;
        let work = async |[left_lock, present_lock]: [&Lock; 2]| {
            let record = self.client.migration(&cluster.clone().into()).await?;
            ensure!(
                record.route == *self.present && !record.phase.is_closed(),
                "the cluster is being migrated meanwhile"
            );
            let mut stored = StoredSeal::read(&left.storage).await?;
            if stored.permanent().is_none() {
                ensure!(
                    left.cluster_uid == here.cluster_uid,
                    "it holds another cluster now; remove it from this gate's config"
                );
                if let Some(problem) = stores_gate(&left, &self.survey.status).await? {
                    bail!(problem);
                }
                let seal = self
                    .due_seal()
                    .await?
                    .map(|(_, seal)| seal)
                    .or_else(|| seal_of(&record, &here.cluster_uid));
                let mut seal = seal.context("neither the gate nor a note has the move's floor")?;
                if left.storage.unfinished().await?.is_some() {
                    seal.state = SealState::Incomplete;
                }
                stored.put(left_lock, seal).await?;
                seal::confirm(&left, true).await?;
            }
            present.set_unfinished(present_lock, None).await
        };
        left.storage.locked_with(present, &purpose, self.stop, work).await
    }
}
