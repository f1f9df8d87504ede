//! The checks of both shards before a move. They leave no change. Except in a dry run, they are made under the locks.

mod data;
mod direct;
mod fit;
mod flags;
mod trial;

use anyhow::bail;
use api::Client;
pub(crate) use data::{movers_role, stores_gate};
use futures_util::future::try_join_all;
use kube::discovery::ApiResource;
use tokio::time::Instant;
use trial::Samples;

use crate::{
    MoveRequest, Notify,
    api_server::ApiServer,
    compare::{Change, ChangeKind, Size, compare},
    end::{MoveEnd, is_stopped},
    gate::Survey,
    raise::{MIN_MARGIN, ensure_in_reach},
    room,
    seal::{self, StoredSeal},
    storage_migration,
};

/// Cautious estimates for the margin: objects copied and verified per second, and seconds for all other steps.
const OBJECTS_PER_SECOND: f64 = 1000.0;
const OTHER_SECONDS: f64 = 30.0;

pub(super) struct CheckedMove {
    pub(super) size: Size,
    /// How many revisions the origin may still add before the close.
    pub(super) margin: i64,
    /// The floor if the move began now. `gap` is how many revisions the destination is below it.
    pub(super) floor: i64,
    pub(super) gap: i64,
    /// The gap of a move back right afterwards. `None` if the origin cannot be a destination.
    pub(super) gap_back: Option<i64>,
    /// The resources that are not copied, because they are in another etcd.
    pub(super) left_behind: Vec<String>,
    /// Whether watches go on, which takes a second put of every key.
    pub(super) carries: bool,
    pub(super) resources: Vec<ApiResource>,
}

/// Fails with every problem that it finds, and adds to `warnings` even then.
pub(super) async fn check(
    request: &MoveRequest,
    [origin, destination]: [&MoveEnd; 2],
    (gate, survey): (&Client, &Survey),
    notify: Notify<'_>,
    warnings: &mut Vec<String>,
) -> anyhow::Result<CheckedMove> {
    let from = &origin.storage;
    let to = &destination.storage;
    let began = Instant::now();
    let first_revision = from.etcd.revision().await?;
    let (origin_seal, destination_seal) = tokio::try_join!(StoredSeal::read(from), StoredSeal::read(to))?;
    data::ensure_current(request, survey, from, [origin_seal.permanent(), destination_seal.permanent()])
        .await?;
    let leases = direct::Leases::list(&origin.api).await?;

    let clients = gate.clients(&request.cluster.clone().into()).await?;
    let mut problems = fit::problems(origin, destination, &clients, warnings).await?;
    let left_behind = fit::left_behind([origin, destination], &mut problems).await?;
    from.leaves_events.set(!left_behind.is_empty());
    let metrics = tokio::try_join!(
        origin.api.metrics(),
        try_join_all(destination.servers.iter().map(ApiServer::metrics))
    );
    let metrics = metrics.inspect_err(|error| {
        let cause = error.cause.as_deref().unwrap_or_default().escape_debug();
        warnings.push(format!(
            "the shards' flags could not all be compared ({cause}); let each lookupKubeconfig get /metrics"
        ));
    });
    let metrics = metrics.ok();
    // The origin's, beside each of the destination's servers'.
    let metrics =
        Vec::from_iter(metrics.iter().flat_map(|(ours, all)| all.iter().map(move |theirs| [ours, theirs])));
    problems.extend(flags::problems([origin, destination], &metrics, warnings).await?);
    for shard in [origin, destination] {
        problems.extend(
            shard.on_each_server(seal::ensure_confirmable).await.err().map(|error| error.to_string()),
        );
        problems.extend(stores_gate(shard, &survey.status).await?);
        for endpoint in &shard.unhealthy {
            if !is_stopped(endpoint).await {
                problems.push(format!(
                    "the API server at {} is unhealthy, so the mover cannot confirm what it enforces; wait for it, or stop it",
                    endpoint.url
                ));
            }
        }
    }
    problems.extend(storage_migration::ensure_none(from).await.err().map(|error| error.to_string()));
    if !request.overwrite {
        problems.extend(
            data::in_the_way(request, survey, origin, destination, destination_seal.permanent()).await?,
        );
    }

    let unfinished = to.unfinished().await?.filter(|note| note.is_of(&request.cluster, &origin.cluster_uid));
    let mut to_put = Size::default();
    let mut samples = Samples::default();
    let kept_floor = unfinished.map(|note| note.floor).filter(|floor| *floor > first_revision);
    let size = compare(
        (from, first_revision),
        (to, kept_floor.unwrap_or(i64::MAX)),
        None,
        async |changes: Vec<Change>, _| {
            for change in &changes {
                if let ChangeKind::Put { value, .. } = &change.kind {
                    to_put.add(change.bytes());
                    samples.note(change, value);
                }
            }
            Ok(())
        },
    );
    let size = size.await?;
    problems.extend(samples.too_large(origin, destination).await?);

    let (revision, destination_revision) = tokio::try_join!(from.etcd.revision(), to.etcd.revision())?;
    let rate = (revision - first_revision) as f64 / began.elapsed().as_secs_f64().max(1.0);
    let margin = MIN_MARGIN + (rate * (OTHER_SECONDS + size.objects as f64 / OBJECTS_PER_SECOND)) as i64;
    let gap = (revision + margin - destination_revision).max(0);
    match ensure_in_reach(to, gap, revision + margin) {
        Ok(()) => problems.extend(room::problem(to, to_put, gap, warnings).await),
        Err(problem) => problems.push(problem.to_string()),
    }
    let mut carries = !request.relist;
    let twice = Size { objects: to_put.objects + size.objects, bytes: to_put.bytes + size.bytes };
    if carries
        && problems.is_empty()
        && let Some(problem) = room::problem(to, twice, gap, &mut Vec::new()).await
    {
        warnings.push(format!(
            "every client will list again, because watches go on only if each key is put twice: {problem}"
        ));
        carries = false;
    }

    if !request.allow_direct_clients {
        let pods = direct::pods(&origin.api, (&survey.status, survey.shard(&from.shard)?), &clients).await?;
        let leases = direct::leases(leases, &origin.api, gate, &request.cluster, notify).await?;
        problems.extend(pods.into_iter().chain(leases).map(|problem| {
            format!("{problem}. After a move their writes would fail; send them through the gate, or use --allow-direct-clients")
        }));
    }
    let resources = origin.api.stored_resources().await?;
    // This check writes, so it runs only on a destination that the move would overwrite.
    if problems.is_empty() {
        problems
            .extend(samples.unreadable([origin, destination], metrics.first().copied(), &resources).await?);
    }
    match problems.as_slice() {
        [] => {
            let floor = destination_revision + gap;
            let puts = size.objects.cast_signed() * if carries { 2 } else { 1 };
            let gap_back = (!from.etcd.is_kine).then_some(floor + puts + margin - revision);
            Ok(CheckedMove { size, margin, floor, gap, gap_back, left_behind, carries, resources })
        }
        [problem] => bail!("{problem}"),
        _ => {
            bail!("the cluster cannot be moved, for {} reasons:\n- {}", problems.len(), problems.join("\n- "))
        }
    }
}
