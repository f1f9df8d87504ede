//! The course of `shardgate move`: complete the last move, lock, check, move, and look for late writes.

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use api::{Client, MoveKind, RouteProblemKind};
use config::StorageConfig;
use futures_util::future::LocalBoxFuture;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use wire::ShardName;

use crate::{
    Failed, MoveOutcome, MoveReport, MoveRequest, Notice, Notify,
    check::{CheckedMove, check},
    clients,
    end::MoveEnd,
    etcd::Lock,
    gate::{GateCalls, Survey},
    left_behind::{LastMove, late_writes},
    steps::Move,
    unless_stopped,
};

/// How long a write that had passed admission before the seal is given to commit, before the mover looks for it.
const AFTERMATH: Duration = Duration::from_secs(3);

/// Moves a cluster. If `stop` is cancelled before the finish, it leaves the cluster open on its origin.
pub fn run<'a>(
    request: &'a MoveRequest,
    config: &'a StorageConfig,
    client: &'a Client,
    notify: Notify<'a>,
    stop: &'a CancellationToken,
) -> LocalBoxFuture<'a, anyhow::Result<MoveReport>> {
    let run = Run { request, config, client, gate: GateCalls::new(client, &request.cluster), notify, stop };
    Box::pin(async move {
        let mut report = match run.try_to_move().await? {
            Some(report) => report,
            // An earlier run finished while this one waited for the locks.
            None => run.try_to_move().await?.context("the cluster has been moved meanwhile")?,
        };
        if report.outcome != MoveOutcome::Planned
            && let Ok(status) = unless_stopped(stop, async { Ok(client.status().await?) }).await
        {
            let mut problems = status.routes.iter().filter(|problem| problem.cluster == request.cluster);
            report.is_config_out_of_date =
                problems.any(|problem| problem.kind == RouteProblemKind::ConfigOutOfDate);
        }
        if report.outcome == MoveOutcome::Moved {
            report.report = clients::report(client, &request.cluster, notify, stop).await;
        }
        Ok(report)
    })
}

struct Run<'a> {
    request: &'a MoveRequest,
    config: &'a StorageConfig,
    client: &'a Client,
    gate: GateCalls<'a>,
    notify: Notify<'a>,
    stop: &'a CancellationToken,
}

impl Run<'_> {
    /// `None` if the cluster's route changed before this run had the locks.
    async fn try_to_move(&self) -> anyhow::Result<Option<MoveReport>> {
        let Self { request, config, client, stop, .. } = *self;
        let survey = unless_stopped(stop, Survey::take(client)).await?;
        let from = survey.route(&request.cluster)?;
        let last_move = LastMove { request, config, client, survey: &survey, present: from, stop };
        if *from == request.destination {
            return self.arrived(&last_move).await.map(Some);
        }
        survey.ensure_movable(&request.cluster, [from, &request.destination])?;
        (self.notify)(Notice::Step(format!("checking shards {from} and {}", request.destination)));
        let ends = unless_stopped(stop, self.open(&survey, from)).await?;
        let [origin, destination] = ends.each_ref();
        let mut report = MoveReport::new(MoveOutcome::Planned, request, from, None);
        self.complete_before_moving(&last_move, &mut report).await?;
        if request.dry_run {
            self.check([origin, destination], &survey, &mut report).await?;
            report.exempt_groups = origin.api.aggregated_groups().await?;
            return Ok(Some(report));
        }
        // The origin's lock keeps out another move of this cluster, and the destination's another move onto that shard.
        let purpose = format!("shardgate move {} --to {}", request.cluster, request.destination);
        let work = async |locks: [&Lock; 2]| self.move_locked([origin, destination], locks, report).await;
        origin.storage.locked_with(&destination.storage, &purpose, stop, work).await
    }

    async fn open(&self, survey: &Survey, from: &ShardName) -> anyhow::Result<[MoveEnd; 2]> {
        let to = &self.request.destination;
        let destination = MoveEnd::connect(self.config, to).await?;
        let origin = MoveEnd::connect(self.config, from).await?;
        ensure!(
            !destination.1.etcd.is_kine,
            "shard \"{to}\" is on kine, which cannot be a move's destination: it cannot make a write depend on a lock, so a mover \
             that wakes from a freeze could overwrite live data. Move to a shard on etcd"
        );
        tokio::try_join!(origin.1.etcd.ensure_usable(), destination.1.etcd.ensure_usable())?;
        ensure!(
            !origin.1.etcd.is_same_as(&destination.1.etcd).await?,
            "shards \"{from}\" and \"{to}\" {}; the destination needs an etcd of its own",
            match origin.1.prefix == destination.1.prefix {
                true => "are on the same data, with one etcd and one prefix",
                false => "have the same etcd, so one's revision cannot be raised above the other's",
            }
        );
        let origin = MoveEnd::identify(origin, survey.shard(from)?);
        Ok(tokio::try_join!(origin, MoveEnd::identify(destination, survey.shard(to)?))?.into())
    }

    /// The repeat of a move that has finished.
    async fn arrived(&self, last_move: &LastMove<'_>) -> anyhow::Result<MoveReport> {
        let MoveRequest { cluster, destination, .. } = self.request;
        let survey = last_move.survey;
        let problems = survey.status.routes.iter().filter(|problem| problem.cluster == *cluster);
        for problem in problems {
            ensure!(
                !matches!(problem.kind, RouteProblemKind::Sealed | RouteProblemKind::BelowFloor),
                "{}",
                problem.message
            );
        }
        let floor = survey.record(cluster).and_then(|record| record.floor);
        let mut report = MoveReport::new(MoveOutcome::AlreadyThere, self.request, destination, floor);
        if let Some(origin) = last_move.origin().await {
            let late = self.complete(last_move, &origin, &mut report).await?;
            report.note_late_writes(&origin, late);
        }
        Ok(report)
    }

    /// Seals the last move's origin if that is still due, since this move replaces the record of that. Also names the late
    /// writes there, which a move back destroys.
    async fn complete_before_moving(
        &self,
        last_move: &LastMove<'_>,
        report: &mut MoveReport,
    ) -> anyhow::Result<()> {
        let Some(origin) = last_move.origin().await else { return Ok(()) };
        if last_move.survey.shard(&origin)?.seal.is_some() && origin != self.request.destination {
            return Ok(());
        }
        let late = self.complete(last_move, &origin, report).await?.join(", ");
        if !late.is_empty() {
            self.warn(report, format!("shard \"{origin}\" took writes past the gate after the last move's copy, which the cluster lacks: {late}"));
        }
        Ok(())
    }

    /// Returns the late writes on the last move's `origin`. That shard may be gone only if it was sealed.
    async fn complete(
        &self,
        last_move: &LastMove<'_>,
        origin: &ShardName,
        report: &mut MoveReport,
    ) -> anyhow::Result<Vec<String>> {
        let error = match last_move.complete(origin).await {
            Ok(late) => return Ok(late),
            Err(error) => error,
        };
        if last_move.survey.shard(origin)?.seal.is_none() && !last_move.is_known_complete().await {
            let cause = anyhow!(
                "the cluster has left shard \"{origin}\", which cannot be sealed for good: {error:#}. If that shard is gone, remove it \
                 from the gate's config"
            );
            return Err(Failed(cause).into());
        }
        self.warn(report, format!("shard \"{origin}\" could not be checked for late writes: {error:#}"));
        Ok(Vec::new())
    }

    async fn check(
        &self,
        ends: [&MoveEnd; 2],
        survey: &Survey,
        report: &mut MoveReport,
    ) -> anyhow::Result<CheckedMove> {
        let mut warnings = Vec::new();
        let checked = check(self.request, ends, (self.client, survey), self.notify, &mut warnings);
        let checked = unless_stopped(self.stop, checked).await;
        warnings.into_iter().for_each(|warning| self.warn(report, warning));
        let checked = checked?;
        report.objects = checked.size.objects;
        report.bytes = checked.size.bytes;
        report.gap = checked.gap;
        report.gap_back = checked.gap_back;
        report.exempt_resources = checked.left_behind.clone();
        report.floor = Some(checked.floor.unsigned_abs());
        report.carries_watches = checked.carries;
        let planned =
            (if checked.carries { MoveKind::Carry } else { MoveKind::Relist }, Some(self.request.max_pause));
        report.client_warnings =
            clients::warn(self.client, &self.request.cluster, planned, self.notify, self.stop).await;
        Ok(checked)
    }

    async fn move_locked(
        &self,
        [origin, destination]: [&MoveEnd; 2],
        [origin_lock, destination_lock]: [&Lock; 2],
        mut report: MoveReport,
    ) -> anyhow::Result<Option<MoveReport>> {
        let Self { request, notify, stop, .. } = *self;
        let from = &origin.storage.shard;
        // Another run may have held the locks since the first survey.
        let survey = async {
            self.gate.abort_earlier_run().await?;
            Survey::take(self.client).await
        };
        let survey = unless_stopped(stop, survey).await?;
        if survey.route(&request.cluster)? != from {
            return Ok(None);
        }
        survey.ensure_movable(&request.cluster, [from, &request.destination])?;
        let checked = self.check([origin, destination], &survey, &mut report).await?;

        let shown = report.warnings.len();
        let steps = Move {
            request,
            checked: &checked,
            gate: &self.gate,
            origin,
            destination,
            origin_lock,
            destination_lock,
            notify,
        };
        let seal = steps.run(&mut report, stop).await.map_err(Failed)?;
        report.warnings[shown..].iter().for_each(|warning| notify(Notice::Warning(warning.clone())));
        report.outcome = MoveOutcome::Moved;

        notify(Notice::Step(format!("watching shard {from} for late writes")));
        let late = async {
            sleep(AFTERMATH.saturating_sub(Duration::from_millis(report.rewrite_ms))).await;
            late_writes(&origin.storage, &seal, &destination.storage).await
        };
        let late = unless_stopped(stop, late).await.map_err(|error| {
            Failed(anyhow!("the cluster has moved, but shard \"{from}\" could not be checked for late writes: {error:#}. Run the command again"))
        })?;
        report.note_late_writes(from, late);
        Ok(Some(report))
    }

    fn warn(&self, report: &mut MoveReport, warning: String) {
        (self.notify)(Notice::Warning(warning.clone()));
        report.warnings.push(warning);
    }
}

impl MoveReport {
    fn note_late_writes(&mut self, shard: &ShardName, late: Vec<String>) {
        self.late_writes_on = (!late.is_empty()).then(|| shard.clone());
        self.late_writes = late;
    }
}
