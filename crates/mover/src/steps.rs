//! The steps of a move while the cluster is still open: raise, copy and verify. Both shards are locked.

use std::time::Duration;

use anyhow::{bail, ensure};
use futures_util::{FutureExt, TryFutureExt};
use tokio::time::Instant;
use wire::{
    duration,
    seal::{Seal, SealState},
};

use crate::{
    MoveReport, MoveRequest, Notice, Notify, carry,
    changes::ChangeLog,
    check::CheckedMove,
    compare::{Size, compare},
    drift::DriftGuard,
    end::MoveEnd,
    enforcement,
    etcd::{Compacted, Lock},
    follow::ChangeCopier,
    gate::GateCalls,
    raise::raise_to,
    rewrite::Urgency,
    seal::{self, StoredSeal},
    storage::{Closed, Unfinished},
    unknown_writes, verify,
    writer::Writer,
};

/// How many times the copy may restart, because the margin ran out or the origin was compacted.
const MAX_ROUNDS: usize = 6;
/// The cluster is closed once catching up takes less than `CAUGHT_UP`, or has `MAX_SETBACKS` times not become a tenth quicker.
const CAUGHT_UP: Duration = Duration::from_millis(25);
const MAX_SETBACKS: usize = 3;

#[derive(Debug, thiserror::Error)]
#[error("the origin's revision has come too close to the floor")]
pub(super) struct MarginUsedUp;

pub(super) struct Move<'a> {
    pub(super) request: &'a MoveRequest,
    pub(super) checked: &'a CheckedMove,
    pub(super) gate: &'a GateCalls<'a>,
    pub(super) origin: &'a MoveEnd,
    pub(super) destination: &'a MoveEnd,
    pub(super) origin_lock: &'a Lock,
    pub(super) destination_lock: &'a Lock,
    pub(super) notify: Notify<'a>,
}

/// A destination that holds a verified copy, and is only a moment behind the origin.
pub(super) struct Ready<'a> {
    pub(super) copier: ChangeCopier<'a>,
    pub(super) drift: DriftGuard<'a>,
    pub(super) floor: i64,
    /// The seal that marks the destination's copy as incomplete, if it was a sealed copy.
    pub(super) destination_seal: Option<Seal>,
    /// How fast the origin's revision has risen during the copy.
    pub(super) revisions_per_second: u32,
}

impl<'a> Move<'a> {
    /// Raises, copies and verifies.
    pub(super) async fn prepare(
        &self,
        writer: &mut Writer<'a>,
        report: &mut MoveReport,
    ) -> anyhow::Result<Ready<'a>> {
        let origin = &self.origin.storage;
        let destination = &self.destination.storage;
        // The origin holds live data, so clear any note by which an earlier move onto it marked that data as a copy.
        origin.set_unfinished(self.origin_lock, None).await?;
        writer.changed_rules = enforcement::rules_in_use(origin).await?;
        let unfinished = destination.unfinished().await?;
        let unfinished =
            unfinished.filter(|note| note.is_of(&self.request.cluster, &self.origin.cluster_uid));
        let mut floor = unfinished.as_ref().map_or(0, |note| note.floor);
        let destination_seal = self.tidy_seals(unfinished.and_then(|note| note.own_seal)).await?;
        let mut margin = self.checked.margin;
        for round in 1..=MAX_ROUNDS {
            let revision = origin.etcd.revision().await?;
            if revision + margin / 2 > floor {
                (self.notify)(Notice::Step(format!(
                    "raising shard {} above revision {revision}",
                    destination.shard
                )));
                floor = self.raise(margin).await?;
            }
            self.set_note(floor, &destination_seal, None).await?;
            match self.copy_and_verify(floor, margin, writer, report).await {
                Ok(ready) => return Ok(Ready { destination_seal, ..ready }),
                Err(error) if error.is::<MarginUsedUp>() => {
                    (self.notify)(Notice::Step("the margin has run out, so every key is put again".into()));
                    margin *= 4;
                }
                Err(error) if error.is::<Compacted>() && round < MAX_ROUNDS => {
                    (self.notify)(Notice::Step(
                        "some changes were compacted or missed, so all keys are compared again".into(),
                    ));
                }
                Err(error) => return Err(error),
            }
        }
        bail!("in {MAX_ROUNDS} rounds, the copy could not keep up with the origin's writes")
    }

    /// Lifts the seal that a dead mover has left on the origin, and marks a sealed copy on the destination as incomplete.
    /// `noted` is the destination's seal by its note, which that mover may have lifted. Returns the destination's seal.
    async fn tidy_seals(&self, noted: Option<Seal>) -> anyhow::Result<Option<Seal>> {
        let mut on_origin = StoredSeal::read(&self.origin.storage).await?;
        if on_origin.seal.as_ref().is_some_and(|seal| !seal.is_permanent()) {
            on_origin.lift(self.origin_lock).await?;
            seal::confirm(self.origin, false).await?;
        }
        let mut on_destination = StoredSeal::read(&self.destination.storage).await?;
        if let Some(seal) = on_destination.seal.clone().or(noted) {
            on_destination.put(self.destination_lock, Seal { state: SealState::Incomplete, ..seal }).await?;
        }
        Ok(on_destination.seal)
    }

    pub(super) async fn set_note(
        &self,
        floor: i64,
        own_seal: &Option<Seal>,
        closed: Option<Closed>,
    ) -> anyhow::Result<()> {
        let cluster = self.request.cluster.clone();
        let cluster_uid = self.origin.cluster_uid.clone();
        let note = Unfinished {
            version: Unfinished::VERSION,
            cluster,
            cluster_uid,
            floor,
            own_seal: own_seal.clone(),
            closed,
        };
        self.destination.storage.set_unfinished(self.destination_lock, Some(&note)).await
    }

    /// Raises the destination until it is about `margin` above the origin, which goes on rising. Returns the floor.
    async fn raise(&self, margin: i64) -> anyhow::Result<i64> {
        let mut floor = 0;
        for _ in 0..MAX_ROUNDS {
            let target = self.origin.storage.etcd.revision().await? + margin;
            if floor > 0 && floor >= target - margin / 4 {
                break;
            }
            floor = raise_to(&self.destination.storage, self.destination_lock, target, self.notify).await?;
        }
        Ok(floor)
    }

    async fn copy_and_verify(
        &self,
        floor: i64,
        margin: i64,
        writer: &mut Writer<'a>,
        report: &mut MoveReport,
    ) -> anyhow::Result<Ready<'a>> {
        let origin = &self.origin.storage;
        let destination = &self.destination.storage;
        writer.log = None;
        let expected = self.checked.size.objects;
        (self.notify)(Notice::Step(format!("copying {expected} objects to shard {}", destination.shard)));
        let began = Instant::now();
        let revision = origin.etcd.revision().await?;
        let mut urgency = Urgency::default();
        let copy = compare(
            (origin, revision),
            (destination, floor),
            Some(&mut urgency),
            async |changes, Size { objects, .. }| {
                writer.apply(changes).await?;
                (self.notify)(Notice::Count(format!("copying: {objects} of {expected} objects")));
                Ok(())
            },
        );
        let copy = copy.map_ok(|_| began.elapsed());
        let (copy_time, ()) = tokio::try_join!(copy, self.confirm_watches(revision).map(Ok))?;
        report.copy_ms += copy_time.as_millis() as u64;

        let log = ChangeLog::after(revision, carry::plurals(&self.checked.resources));
        let mut copier =
            ChangeCopier::after((origin, self.origin_lock), (revision, began), log, urgency).await?;
        // The remaining margin must cover the writes up to the close, and the reads that are still in flight then.
        let ensure_margin = |copier: &ChangeCopier<'_>| {
            ensure!(copier.position() + margin / 4 <= floor, MarginUsedUp);
            Ok(())
        };
        copier.catch_up(writer).await?;
        ensure_margin(&copier)?;
        (self.notify)(Notice::Step(format!("verifying that shard {} serves the copy", destination.shard)));
        self.confirm_rules(writer).await?;
        // Check each server, because each has its own encryption keys and watch caches.
        for server in &self.destination.servers {
            let catch_up = async || copier.catch_up(writer).await.map(drop);
            verify::every_resource_lists(self.origin, server, catch_up, &mut report.warnings).await?;
        }
        copier.catch_up(writer).await?;
        ensure_margin(&copier)?;
        let (drift, size) =
            DriftGuard::verify((origin, copier.position()), (destination, floor), writer).await?;
        report.objects = size.objects;
        report.bytes = size.bytes;
        let revisions_per_second =
            ((copier.position() - revision) as f64 / began.elapsed().as_secs_f64()).ceil() as u32;
        let mut ready = Ready { copier, drift, floor, destination_seal: None, revisions_per_second };
        let mut keep_up = async || {
            ready.copier.catch_up(writer).await?;
            self.bring_into_force(&mut ready, writer).await?;
            ensure_margin(&ready.copier)
        };
        unknown_writes::wait_out(self.gate.client, &self.request.cluster, self.notify, &mut keep_up).await?;
        let mut quickest = Duration::MAX;
        let mut setbacks = 0;
        while quickest >= CAUGHT_UP && setbacks < MAX_SETBACKS {
            let began = Instant::now();
            keep_up().await?;
            let took = began.elapsed();
            setbacks += usize::from(took.mul_f64(1.1) > quickest);
            quickest = quickest.min(took);
        }
        ensure!(
            quickest < self.request.max_pause.max(CAUGHT_UP),
            "catching up with the origin takes {} at best, which is over --max-pause. The cluster's writes may come faster than \
             the link carries them; move at a quieter time, or over a faster link",
            duration::format_ms(quickest.as_millis() as u64)
        );
        Ok(ready)
    }

    /// Puts right what others have changed on the destination, and waits until it enforces the rules that it has got.
    pub(super) async fn bring_into_force(
        &self,
        ready: &mut Ready<'a>,
        writer: &mut Writer<'a>,
    ) -> anyhow::Result<()> {
        for _ in 0..MAX_ROUNDS {
            ready.drift.put_right(ready.copier.position(), writer).await?;
            if writer.changed_rules.is_empty() {
                return Ok(());
            }
            self.confirm_rules(writer).await?;
        }
        bail!(
            "something keeps changing roles or admission rules on shard \"{}\"; stop it",
            self.destination.storage.shard
        )
    }

    async fn confirm_rules(&self, writer: &mut Writer<'a>) -> anyhow::Result<()> {
        let changed = std::mem::take(&mut writer.changed_rules);
        enforcement::confirm(changed, self.origin, self.destination, self.destination_lock).await
    }
}
