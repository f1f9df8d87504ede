//! Finds what is wrong with the places of clusters, for `/v1/status`.

use api::{Owner, Phase, RouteProblem, RouteProblemKind};
use futures_util::future::join_all;
use wire::{ClusterName, ShardKind};

use crate::{migration::ActiveState, upstream::SealAnswer};

/// `seals` has each shard's answer, in the order of the config.
pub(super) async fn problems(active: &ActiveState, seals: &[SealAnswer]) -> Vec<RouteProblem> {
    let each = active.topology.clusters.keys().map(|cluster| of_cluster(active, seals, cluster));
    join_all(each).await.into_iter().flatten().collect()
}

async fn of_cluster(active: &ActiveState, seals: &[SealAnswer], cluster: &ClusterName) -> Vec<RouteProblem> {
    let mut problems = Vec::new();
    let mut add = |kind, message| problems.push(RouteProblem { cluster: cluster.clone(), kind, message });
    let Some(route) = active.route(cluster) else { return problems };
    let shard = &active.setup.shards[route.0];
    let name = &shard.name;
    let record = active.state.migrations.get(cluster);
    if let SealAnswer::Sealed(seal) = &seals[route.0] {
        add(
            RouteProblemKind::Sealed,
            format!(
                "cluster \"{cluster}\" is not served: shard \"{name}\" {seal}. {}",
                seal.mend(cluster, name)
            ),
        );
        return problems;
    }
    if let Some(floor) =
        record.and_then(|record| record.floor.as_ref()).filter(|_| shard.kind == ShardKind::Kubernetes)
        && let Some(revision) = shard.revision().await.or_else(|| shard.sampled_revision(floor.revision))
        && let least = least_whole_revision(floor.revision, cluster, seals)
        && revision < least
    {
        add(
            RouteProblemKind::BelowFloor,
            format!(
                "shard \"{name}\" is at revision {revision}, below the floor {least} of cluster \"{cluster}\", so it has lost data. If it was \
             restored, use `shardgate raise --rewrite` as the manual says; `shardgate unseal` goes back to an earlier shard's copy"
            ),
        );
    }
    let moved =
        record.filter(|record| record.phase == Phase::Completed && Owner::is_a_movers(record.owner.as_str()));
    if let Some(origin) = moved.and_then(|record| active.topology.shard_id(&record.origin))
        && matches!(seals[origin.0], SealAnswer::Open)
        && active.topology.clusters.keys().all(|other| active.route(other) != Some(origin))
    {
        add(
            RouteProblemKind::OriginNotSealed,
            format!(
                "cluster \"{cluster}\" has moved, but shard \"{}\" is not sealed for good; run `shardgate move {cluster} --to {name}` again",
                active.topology.shard_name(origin)
            ),
        );
    }
    if active.topology.clusters[cluster].shard != route {
        add(
            RouteProblemKind::ConfigOutOfDate,
            format!(
                "the config is out of date; set `shard: {name}` for cluster \"{cluster}\", in case the gate loses its state"
            ),
        );
    }
    problems
}

/// The floor, or the revision at which the copy was whole if the origin's seal shows that.
fn least_whole_revision(floor: u64, cluster: &ClusterName, seals: &[SealAnswer]) -> u64 {
    let of_this_move = seals.iter().find_map(|answer| match answer {
        SealAnswer::Sealed(seal) if seal.cluster == *cluster && seal.floor.unsigned_abs() == floor => {
            Some(seal)
        }
        _ => None,
    });
    of_this_move.map_or(floor, |seal| seal.least_whole_revision().unsigned_abs())
}
