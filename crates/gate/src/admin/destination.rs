//! Checks a migration's destination at a start or a finish. Problems are only warnings: the operator may know better.

use api::Owner;
use wire::{ShardKind, ShardName};

use crate::{
    migration::{ActiveState, state::Migration},
    upstream::{SealAnswer, Shard},
};

/// Warns if the destination is unhealthy or sealed, or if its resourceVersion is known to be behind the origin's.
pub(super) async fn warnings(active: &ActiveState, migration: &Migration) -> Vec<String> {
    let shard = |name: &ShardName| active.setup.shards.iter().find(|shard| shard.name == *name);
    let destination = migration.destination.as_ref().filter(|name| **name != migration.origin);
    let (Some(origin), Some(destination)) = (shard(&migration.origin), destination.and_then(shard)) else {
        return Vec::new();
    };
    // The mover has no time to spare, and has made these checks.
    if Owner::is_a_movers(migration.owner.as_str()) {
        return Vec::new();
    }
    let (health, behind, seal) = tokio::join!(
        destination.probe(),
        compare_counters(origin, destination, migration),
        destination.seal_now()
    );
    let sealed = match seal {
        SealAnswer::Sealed(seal) => {
            Some(format!("the destination, shard \"{}\", {seal}. No gate serves it", destination.name))
        }
        _ => None,
    };
    let unhealthy =
        health.err().map(|problem| format!("the destination, shard \"{}\", {problem}", destination.name));
    unhealthy.into_iter().chain(behind).chain(sealed).collect()
}

async fn compare_counters(origin: &Shard, destination: &Shard, migration: &Migration) -> Option<String> {
    // A finish with a floor vouches for the destination's version, and the origin's keeps rising afterwards.
    if destination.kind != ShardKind::Kubernetes
        || (migration.floor.is_some() && !migration.phase.is_closed())
    {
        return None;
    }
    let theirs = destination.revision().await?;
    let ours = origin.revision().await?;
    (theirs < ours).then(|| {
        format!(
            "the destination, shard \"{}\", is at resourceVersion {theirs}, behind the origin's {ours}. Controllers that \
             compare versions will ignore its objects; use `shardgate move`, or `shardgate raise` before the copy",
            destination.name
        )
    })
}

/// Warns if a cluster that had a floor is moved to another shard by a finish without a floor.
pub(super) fn dropped_floor(before: &Migration, after: &Migration) -> Option<String> {
    let floor = before.floor.as_ref().filter(|_| after.floor.is_none() && *after.route() != after.origin)?;
    Some(format!(
        "the cluster's versions were above {}, and this finish has no floor. Unless shard \"{}\" was raised before the \
         copy, it is behind, and controllers that compare versions will ignore its objects until they are restarted",
        floor.revision,
        after.route()
    ))
}
