//! The two ends of a sealed copy: `shardgate unseal` goes back to it, and `shardgate retire` deletes it.

mod retire;
mod unseal;

use api::RouteProblemKind;
use config::StorageConfig;
pub use retire::{Retired, retire};
pub use unseal::{UnsealOutcome, UnsealRequest, Unsealed, unseal};
use wire::{ShardName, seal::Seal};

use crate::{end::MoveEnd, gate::Survey, seal::StoredSeal};

/// How the cluster fares where it has gone.
enum Successor {
    Serves(Box<MoveEnd>),
    /// The string says why the shard cannot serve the cluster.
    Lost(String),
    /// The gate finds the shard healthy, and the mover could not check it.
    Unknown(anyhow::Error),
}

/// The shard that has the cluster which left `shard`. That is the seal's destination, unless the cluster has moved on.
fn successor_of<'a>(survey: &'a Survey, shard: &ShardName, seal: &'a Seal) -> &'a ShardName {
    if let Some(route) = survey.route(&seal.cluster).ok().filter(|route| *route != shard) {
        return route;
    }
    // The gate has lost its state, so follow the seals.
    let next = |name: &&ShardName| {
        let onward =
            survey.shard(name).ok()?.seal.as_ref().filter(|onward| onward.cluster_uid == seal.cluster_uid)?;
        Some(&onward.destination).filter(|next| *next != shard)
    };
    std::iter::successors(Some(&seal.destination), next)
        .take(survey.status.shards.len())
        .last()
        .unwrap_or(&seal.destination)
}

async fn examine(config: &StorageConfig, survey: &Survey, name: &ShardName, seal: &Seal) -> Successor {
    let lost = |problem: &dyn std::fmt::Display| Successor::Lost(format!("shard \"{name}\" {problem}"));
    let Ok(status) = survey.shard(name) else { return lost(&"is not in the gate's config") };
    if let Some(problem) = &status.problem {
        return lost(problem);
    }
    let mut problems = survey.status.routes.iter().filter(|problem| problem.cluster == seal.cluster);
    if problems.any(|problem| problem.kind == RouteProblemKind::BelowFloor) {
        return lost(&"is below the cluster's floor");
    }
    let examined = async {
        let end = MoveEnd::open(config, status).await?;
        let floor = survey.record(&seal.cluster).and_then(|record| record.floor).map_or(0, u64::cast_signed);
        Ok(if let Some(onward) = StoredSeal::read(&end.storage).await?.permanent() {
            lost(onward)
        } else if end.cluster_uid != seal.cluster_uid {
            lost(&"holds another cluster")
        } else if end.storage.etcd.revision().await? < floor.max(seal.floor) {
            lost(&"is below the cluster's floor")
        } else {
            Successor::Serves(end.into())
        })
    };
    examined.await.unwrap_or_else(Successor::Unknown)
}
