//! The steps of a move that change something: raise, copy, verify, close and finish. Both shards are locked.

use std::time::Duration;

use anyhow::{anyhow, bail, ensure};
use api::{FloorOptions, MigrationStatus};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use wire::duration;

use crate::{
    MoveEnd, MoveReport, MoveRequest, Notice, Notify,
    check::CheckedMove,
    compare::{Size, compare},
    etcd::{Compacted, Lock},
    follow::ChangeCopier,
    gate::GateCalls,
    raise::raise_to,
    storage::Unfinished,
    unknown_writes, verify,
    writer::Writer,
};

/// How many times the copy may restart, because the margin ran out or the origin was compacted.
const MAX_ROUNDS: usize = 6;
/// The cluster is closed once catching up takes less than `CAUGHT_UP`, or after `MAX_CATCH_UPS` tries.
const CAUGHT_UP: Duration = Duration::from_millis(25);
const MAX_CATCH_UPS: usize = 20;
/// Extra time to wait for the answer to a finish. This is safe, because the gate refuses a finish after the deadline.
const FINISH_GRACE: Duration = Duration::from_secs(5);
/// How long the origin is watched for writes after the finish.
const AFTERMATH: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
#[error("the origin's revision has come too close to the floor")]
struct MarginUsedUp;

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
struct Ready<'a> {
    copier: ChangeCopier<'a>,
    floor: i64,
}

impl<'a> Move<'a> {
    /// Runs the move. An error means that the cluster has not moved, unless its message says otherwise.
    pub(super) async fn run(&self, report: &mut MoveReport, stop: &CancellationToken) -> anyhow::Result<()> {
        let origin = &self.origin.storage;
        let destination = &self.destination.storage;
        let mut writer = Writer::new(origin, destination, self.destination_lock);
        let stays = |error: anyhow::Error| {
            anyhow!(
                "{error:#}. The cluster goes on at shard \"{}\"; run the command again to move it",
                origin.shard
            )
        };
        let mut ready =
            super::unless_stopped(stop, self.prepare(&mut writer, report)).await.map_err(stays)?;

        let mut closed_at = None;
        let switched =
            super::unless_stopped(stop, self.switch(&mut ready, &mut writer, &mut closed_at)).await;
        let finished = match switched {
            Ok(finished) => finished,
            Err(error) if closed_at.is_none() => return Err(stays(error)),
            Err(error) => match self.gate.settle().await {
                Ok(Some(finished)) => {
                    report.warnings.push(format!("the finish was stored, but not confirmed: {error:#}"));
                    finished
                }
                Ok(None) => return Err(stays(error)),
                Err(silence) => bail!(
                    "{error:#}. The move has either finished, or is aborted by its deadline, but the gate could not be \
                     asked which: {silence:#}. Run the command again"
                ),
            },
        };
        report.pause_ms = closed_at.map_or(0, |closed_at| closed_at.elapsed().as_millis() as u64);
        report.floor = finished.floor;
        report.exempt_groups = finished.exempt_groups;

        (self.notify)(Notice::Step(format!("finished; watching shard {} for late writes", origin.shard)));
        let aftermath = async {
            let _ = destination.set_unfinished(self.destination_lock, None).await;
            sleep(AFTERMATH).await;
            ready.copier.catch_up(&mut writer).await
        };
        if let Err(error) = super::unless_stopped(stop, aftermath).await {
            report.warnings.push(format!("the origin could not be watched for late writes: {error:#}"));
        }
        report.late_writes = ready.copier.late_writes;
        Ok(())
    }

    /// Raises, copies and verifies, while the cluster is still open.
    async fn prepare(&self, writer: &mut Writer<'a>, report: &mut MoveReport) -> anyhow::Result<Ready<'a>> {
        let origin = &self.origin.storage;
        let destination = &self.destination.storage;
        // The origin holds live data, so clear any note by which an earlier move onto it marked that data as a copy.
        origin.set_unfinished(self.origin_lock, None).await?;
        let cluster = &self.request.cluster;
        let cluster_uid = &self.checked.cluster_uid;
        let unfinished = destination.unfinished().await?.filter(|note| note.is_of(cluster, cluster_uid));
        let mut floor = unfinished.map_or(0, |note| note.floor);
        let mut margin = self.checked.margin;
        for _ in 0..MAX_ROUNDS {
            let revision = origin.etcd.revision().await?;
            if revision + margin / 2 > floor {
                (self.notify)(Notice::Step(format!(
                    "raising shard {} above revision {revision}",
                    destination.shard
                )));
                floor = self.raise(margin).await?;
                let cluster = cluster.clone();
                let cluster_uid = cluster_uid.clone();
                let note = Unfinished { version: Unfinished::VERSION, cluster, cluster_uid, floor };
                destination.set_unfinished(self.destination_lock, Some(&note)).await?;
            }
            match self.copy_and_verify(floor, margin, writer, report).await {
                Ok(copier) => return Ok(Ready { copier, floor }),
                Err(error) if error.is::<MarginUsedUp>() => {
                    (self.notify)(Notice::Step("the margin has run out, so every key is put again".into()));
                    margin *= 4;
                }
                Err(error) if error.is::<Compacted>() => {
                    (self.notify)(Notice::Step(
                        "the origin was compacted, so all keys are compared again".into(),
                    ));
                }
                Err(error) => return Err(error),
            }
        }
        bail!("in {MAX_ROUNDS} rounds, the copy could not keep up with the origin's writes and compactions")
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
    ) -> anyhow::Result<ChangeCopier<'a>> {
        let origin = &self.origin.storage;
        let destination = &self.destination.storage;
        let expected = self.checked.size.objects;
        (self.notify)(Notice::Step(format!("copying {expected} objects to shard {}", destination.shard)));
        let began = Instant::now();
        let revision = origin.etcd.revision().await?;
        let copy =
            compare((origin, revision), (destination, floor), async |changes, Size { objects, .. }| {
                writer.apply(changes).await?;
                (self.notify)(Notice::Count(format!("copying: {objects} of {expected} objects")));
                Ok(())
            });
        copy.await?;
        report.copy_ms += began.elapsed().as_millis() as u64;

        let mut copier = ChangeCopier::after(origin, revision).await?;
        let mut catch_up = async |writer: &mut Writer<'a>| {
            copier.catch_up(writer).await?;
            // The remaining margin must cover the writes up to the close, and the reads that are still in flight then.
            ensure!(copier.position() + margin / 4 <= floor, MarginUsedUp);
            Ok(copier.position())
        };
        catch_up(writer).await?;
        (self.notify)(Notice::Step(format!("verifying that shard {} serves the copy", destination.shard)));
        verify::every_resource_lists(&self.origin.api, &self.destination.api, &mut report.warnings).await?;
        // Check each endpoint, because every API server has its own encryption keys and watch caches.
        for url in self.checked.destination_urls.iter().filter(|_| self.checked.destination_urls.len() > 1) {
            verify::every_resource_lists(
                &self.origin.api,
                &self.destination.api.at(url),
                &mut report.warnings,
            )
            .await?;
        }
        let revision = catch_up(writer).await?;
        let verified = verify::keys_are_equal((origin, revision), (destination, floor), writer).await?;
        report.objects = verified.size.objects;
        report.bytes = verified.size.bytes;
        report.changed_by_destination = verified.changed_by_destination;
        let keep_up = async || catch_up(writer).await.map(drop);
        unknown_writes::wait_out(self.gate.client, &self.request.cluster, self.notify, keep_up).await?;
        for _ in 0..MAX_CATCH_UPS {
            let began = Instant::now();
            catch_up(writer).await?;
            if began.elapsed() < CAUGHT_UP {
                break;
            }
        }
        Ok(copier)
    }

    /// Closes the cluster, applies the last changes and finishes. Sets `closed_at` before asking for the close.
    async fn switch(
        &self,
        Ready { copier, floor }: &mut Ready<'a>,
        writer: &mut Writer<'a>,
        closed_at: &mut Option<Instant>,
    ) -> anyhow::Result<MigrationStatus> {
        let origin = &self.origin.storage.shard;
        (self.notify)(Notice::Step(format!("closing cluster {}", self.request.cluster)));
        let exempt_groups = self.origin.api.aggregated_groups().await?;
        let expected = self.gate.expect_open_on(origin).await?;
        copier.catch_up(writer).await?;
        self.confirm_locks().await?;

        let began = *closed_at.insert(Instant::now());
        let closed = async {
            let closed = self.gate.close(expected).await?;
            ensure!(
                closed.origin == *origin,
                "the gate has cluster \"{}\" on shard \"{}\", and the config on \"{origin}\"; use the gate's own config",
                closed.cluster,
                closed.origin
            );
            tokio::try_join!(
                copier.close(writer),
                unknown_writes::ensure_none(self.gate.client, &closed.cluster)
            )?;
            // Confirm the locks after the close: a run that takes them later finds this migration closed, and aborts it.
            tokio::try_join!(copier.catch_up(writer), self.confirm_locks())?;
            ensure!(
                copier.late_writes.is_empty(),
                "something writes to shard \"{origin}\" past the gate, and changed {} after the close; send it through the \
                 gate, or stop it",
                copier.late_writes.join(", ")
            );
            ensure!(copier.position() <= *floor, MarginUsedUp);
            Ok(closed)
        };
        let max_pause = self.request.max_pause;
        let too_long =
            || anyhow!("the pause would have lasted over --max-pause, {}", duration::format(max_pause));
        let closed = match timeout(max_pause, closed).await {
            Ok(Ok(closed)) => closed,
            // A failure after `max_pause` is most likely caused by the gate's deadline, so it counts as a timeout.
            Ok(Err(error)) if began.elapsed() < max_pause => return Err(error),
            _ => return Err(too_long()),
        };
        let floor = FloorOptions { floor: Some(floor.unsigned_abs()), exempt_groups };
        timeout(max_pause + FINISH_GRACE, self.gate.finish(&closed, &floor)).await.map_err(|_| too_long())?
    }

    async fn confirm_locks(&self) -> anyhow::Result<()> {
        tokio::try_join!(self.origin_lock.confirm(), self.destination_lock.confirm()).map(drop)
    }
}
