//! The end of a move: close the cluster, seal the origin, copy the last changes, and finish. Or else undo that.

use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use api::{FloorOptions, Handover, MigrationStatus};
use jiff::Timestamp;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use wire::{
    duration,
    seal::{Seal, SealState},
};

use crate::{
    MoveReport, Notice,
    etcd::Lease,
    gate::Settled,
    seal::{self, StoredSeal},
    steps::{MarginUsedUp, Move, Ready},
    storage::Closed,
    storage_migration, unknown_writes, unless_stopped,
    writer::Writer,
};

/// Extra time to wait for the answer to a finish. This is safe, because the gate refuses a finish after the deadline.
const FINISH_GRACE: Duration = Duration::from_secs(5);
/// By how much the seal's lease outlasts the deadline.
const LEASE_MARGIN_SECONDS: i64 = 2;
/// How often the last changes are copied, if writes that were admitted before the seal keep committing.
const MAX_LAST_ROUNDS: usize = 4;
const UNDO_TIMEOUT: Duration = Duration::from_secs(5);

/// How far a switch has come, and so what its failure must undo.
#[derive(Default)]
struct Attempt {
    /// Set before the close is asked for.
    closed_at: Option<Instant>,
    /// What the switch is doing, for the error if that takes too long.
    doing: &'static str,
    /// The lease of the origin's temporary seal.
    lease: Option<Lease>,
    /// The closed record, and the origin's permanent seal, from just before the finish is asked for.
    finishing: Option<(MigrationStatus, Seal)>,
    /// Set with `finishing`, if the move carries watches.
    handover: Option<Handover>,
}

impl<'a> Move<'a> {
    /// Runs the move, and returns the origin's permanent seal. An error says where the cluster is.
    pub(super) async fn run(
        &self,
        report: &mut MoveReport,
        stop: &CancellationToken,
    ) -> anyhow::Result<Seal> {
        let origin = &self.origin.storage;
        let destination = &self.destination.storage;
        let mut writer = Writer::new(origin, destination, self.destination_lock);
        let mut ready = unless_stopped(stop, self.prepare(&mut writer, report))
            .await
            .map_err(|error| self.stays(&error))?;

        let mut attempt = Attempt::default();
        match unless_stopped(stop, self.switch(&mut ready, &mut writer, &mut attempt)).await {
            Ok(()) => {}
            Err(error) if attempt.closed_at.is_none() => return Err(self.stays(&error)),
            Err(error) => {
                self.recover(&error, &ready, &mut attempt).await?;
                report.warnings.push(format!("the finish was stored, but not confirmed: {error:#}"));
            }
        }
        let (_, seal) = attempt.finishing.context("the gate has finished a move that was not ready")?;
        report.pause_ms = attempt.closed_at.map_or(0, |closed_at| closed_at.elapsed().as_millis() as u64);
        report.floor = Some(seal.floor.unsigned_abs());
        report.exempt_groups = seal.exempt_groups.clone();
        report.changed_by_destination = Vec::from_iter(ready.drift.changed_by_destination);

        (self.notify)(Notice::Step(format!("finished; sealing shard {} for good", origin.shard)));
        let sealed = async {
            StoredSeal::read(origin).await?.put(self.origin_lock, seal.clone()).await?;
            // If this fails, the next run removes the note.
            let _ = destination.set_unfinished(self.destination_lock, None).await;
            stop.run_until_cancelled(self.enable_proofs(&ready.copier.log)).await;
            anyhow::Ok(())
        };
        let updated = async {
            let began = Instant::now();
            let updated = self.update_caches(attempt.handover.as_ref()?, &ready.copier.urgency, stop).await;
            Some(updated.map(|keys| (keys, began.elapsed())))
        };
        let (sealed, updated) = tokio::join!(sealed, updated);
        match updated {
            Some(Ok((keys, time))) => {
                report.rewritten = keys;
                report.rewrite_ms = time.as_millis() as u64;
            }
            Some(Err(error)) => {
                report.carries_watches = false;
                report.warnings.push(format!(
                    "every client lists again, because the keys could not all be put again: {error:#}"
                ));
            }
            None => {}
        }
        sealed.map_err(|error| {
            anyhow!(
                "the cluster has moved to shard \"{}\", but shard \"{}\" is not sealed for good: {error:#}. Run the command again",
                destination.shard,
                origin.shard
            )
        })?;
        Ok(seal)
    }

    fn stays(&self, error: &anyhow::Error) -> anyhow::Error {
        anyhow!(
            "{error:#}. The cluster goes on at shard \"{}\", and a later move continues this copy",
            self.origin.storage.shard
        )
    }

    async fn switch(
        &self,
        ready: &mut Ready<'a>,
        writer: &mut Writer<'a>,
        attempt: &mut Attempt,
    ) -> anyhow::Result<()> {
        let origin = &self.origin.storage.shard;
        let max_pause = self.request.max_pause;
        (self.notify)(Notice::Step(format!("closing cluster {}", self.request.cluster)));
        let exempt_groups = self.origin.api.aggregated_groups().await?;
        let expected = self.gate.expect_open_on(origin).await?;
        let seals = tokio::try_join!(
            StoredSeal::read(&self.origin.storage),
            StoredSeal::read(&self.destination.storage)
        )?;
        ensure!(seals.0.seal.is_none(), "something else has sealed shard \"{origin}\"");
        self.destination.ensure_ready().await?;
        ready.copier.catch_up(writer).await?;
        tokio::try_join!(self.origin_lock.confirm(), self.destination_lock.confirm())?;

        let began = *attempt.closed_at.insert(Instant::now());
        let closed = timeout(max_pause, async {
            attempt.doing = "waiting for the gate to close the cluster and drain it";
            let closed =
                self.gate.close(&self.request.destination, max_pause, self.checked.carries, expected).await?;
            ensure!(
                closed.origin == *origin,
                "the gate has cluster \"{}\" on shard \"{}\", and the config on \"{origin}\"; use the gate's own config",
                closed.cluster,
                closed.origin
            );
            let copy = self.seal_and_copy(ready, writer, seals, exempt_groups, attempt);
            let (seal, ()) =
                tokio::try_join!(copy, unknown_writes::ensure_none(self.gate.client, &closed.cluster))?;
            Ok((closed, seal))
        });
        let closed = closed.await;
        let too_long = |doing| {
            anyhow!(
                "the pause would have lasted over --max-pause, {}, while {doing}",
                duration::format(max_pause)
            )
        };
        let (closed, seal) = match closed {
            Ok(Ok(closed)) => closed,
            // A failure after `max_pause` is most likely caused by the gate's deadline, so it counts as a timeout.
            Ok(Err(error)) if began.elapsed() < max_pause => return Err(error),
            _ => return Err(too_long(attempt.doing)),
        };
        let floor = FloorOptions {
            floor: Some(seal.floor.unsigned_abs()),
            exempt_groups: seal.exempt_groups.clone(),
            exempt_resources: seal.exempt_resources.clone(),
            keep_fence: false,
        };
        // The destination's later changes reach the watches as events.
        let handover = ready.copier.log.handover(ready.copier.position(), ready.drift.position());
        attempt.handover = self.checked.carries.then_some(handover);
        let (closed, _) = attempt.finishing.insert((closed, seal));
        let finished =
            timeout(max_pause + FINISH_GRACE, self.gate.finish(closed, &floor, attempt.handover.clone()))
                .await;
        finished.map_err(|_| too_long("waiting for the gate to finish"))?.map(drop)
    }

    /// The work between the drain and the finish. Returns the seal that is due on the origin after the finish.
    async fn seal_and_copy(
        &self,
        ready: &mut Ready<'a>,
        writer: &mut Writer<'a>,
        (mut on_origin, mut on_destination): (StoredSeal<'_>, StoredSeal<'_>),
        exempt_groups: Vec<String>,
        attempt: &mut Attempt,
    ) -> anyhow::Result<Seal> {
        let origin = &self.origin.storage;
        let mut seal = Seal {
            version: Seal::VERSION,
            state: SealState::Temporary,
            cluster: self.request.cluster.clone(),
            cluster_uid: self.origin.cluster_uid.clone(),
            destination: self.request.destination.clone(),
            since: Timestamp::now(),
            floor: ready.floor,
            exempt_groups,
            exempt_resources: self.checked.left_behind.clone(),
            copied_revision: 0,
            destination_revision: 0,
            revisions_per_second: ready.revisions_per_second,
        };
        attempt.doing = "confirming the origin's seal";
        // The gate's deadline has begun by now, so this lease outlasts it even if it is never renewed.
        let seconds = self.request.max_pause.as_secs_f64().ceil() as i64 + LEASE_MARGIN_SECONDS;
        let lease = attempt.lease.insert(Lease::grant(&origin.etcd, seconds).await?);
        on_origin.put_temporary(self.origin_lock, seal.clone(), lease).await?;
        seal::confirm(self.origin, true).await?;

        attempt.doing = "copying the last changes";
        let lift = async {
            if on_destination.seal.is_some() {
                on_destination.lift(self.destination_lock).await?;
                seal::confirm(self.destination, false).await?;
            }
            Ok(())
        };
        tokio::try_join!(ready.copier.catch_up(writer), lift)?;
        seal.state = SealState::Moved;
        for round in 1..=MAX_LAST_ROUNDS {
            attempt.doing = "waiting for the destination to be ready";
            writer.release_withheld().await?;
            self.bring_into_force(ready, writer).await?;
            seal.copied_revision = ready.copier.position();
            seal.destination_revision = ready.drift.position();
            let closed = Closed {
                origin: origin.shard.clone(),
                owner: self.gate.owner.as_str().into(),
                seal: seal.clone(),
            };
            // These writes confirm the locks after the close. A run that takes them later aborts this migration.
            tokio::try_join!(
                self.set_note(ready.floor, &ready.destination_seal, Some(closed)),
                on_origin.ensure_unchanged(self.origin_lock),
                storage_migration::ensure_none(origin),
                self.destination.ensure_ready(),
            )?;
            ready.drift.put_right(ready.copier.position(), writer).await?;
            attempt.doing = "copying the last changes";
            if round == MAX_LAST_ROUNDS || !ready.copier.catch_up(writer).await? {
                break;
            }
        }
        ensure!(ready.copier.position() <= ready.floor, MarginUsedUp);
        Ok(seal)
    }

    /// Ends the migration after `error`. Succeeds if it has finished after all. Otherwise the error says whether the
    /// cluster is closed.
    async fn recover(
        &self,
        error: &anyhow::Error,
        ready: &Ready<'a>,
        attempt: &mut Attempt,
    ) -> anyhow::Result<()> {
        // The seals must stay as they are for as long as the finish may have been stored.
        let finishing = attempt.finishing.as_ref().map(|(closed, _)| closed);
        let may_have_finished = finishing.is_some();
        let undo_at_once = async {
            if !may_have_finished {
                self.undo(ready, &mut attempt.lease).await;
            }
        };
        let (settled, ()) = tokio::join!(self.gate.settle(finishing), undo_at_once);
        let origin = &self.origin.storage.shard;
        match settled {
            Settled::Finished => Ok(()),
            Settled::Aborted => {
                if may_have_finished {
                    self.undo(ready, &mut attempt.lease).await;
                }
                match self.gate.late_replicas().await.as_slice() {
                    [] => Err(self.stays(error)),
                    late => Err(self.stays(&anyhow!(
                        "{error:#}. The cluster is open again, except at these replicas, which do not keep up: {}",
                        late.join(", ")
                    ))),
                }
            }
            Settled::Unknown(cause) if may_have_finished => bail!(
                "{error:#}. The gate has been told to finish, and cannot say whether it has stored that: {cause}. If not, the \
                 cluster stays closed until the gate can store the abort. Run the command again"
            ),
            Settled::Unknown(cause) => bail!(
                "{error:#}. The cluster has not moved from shard \"{origin}\", and may be closed there until the gate can store \
                 the abort, which it then does by itself: {cause}"
            ),
        }
    }

    /// Lifts the origin's seal, and seals the destination again. What fails is left to the lease, or to the next run.
    async fn undo(&self, ready: &Ready<'a>, lease: &mut Option<Lease>) {
        let lift = async {
            if let Some(lease) = lease.take() {
                lease.revoke().await;
                let _ = seal::confirm(self.origin, false).await;
            }
        };
        let seal_again = async {
            if let Some(seal) = ready.destination_seal.clone() {
                StoredSeal::read(&self.destination.storage).await?.put(self.destination_lock, seal).await?;
            }
            self.set_note(ready.floor, &ready.destination_seal, None).await
        };
        let _ = timeout(UNDO_TIMEOUT, async { tokio::join!(lift, seal_again) }).await;
    }
}
