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
    let first = survey.route(&seal.cluster).ok().filter(|route| *route != shard).unwrap_or(&seal.destination);
    // The gate's route is out of date if it has lost its state, so follow the seals from there.
    let next = |name: &&ShardName| {
        let onward =
            survey.shard(name).ok()?.seal.as_ref().filter(|onward| onward.cluster_uid == seal.cluster_uid)?;
        Some(&onward.destination).filter(|next| *next != shard)
    };
    std::iter::successors(Some(first), next).take(survey.status.shards.len()).last().unwrap_or(first)
}

async fn examine(config: &StorageConfig, survey: &Survey, name: &ShardName, seal: &Seal) -> Successor {
    let lost = |problem: &dyn std::fmt::Display| Successor::Lost(format!("shard \"{name}\" {problem}"));
    let Ok(status) = survey.shard(name) else { return lost(&"is not in the gate's config") };
    if let Some(problem) = &status.problem {
        return lost(problem);
    }
    if survey.has_problem(&seal.cluster, RouteProblemKind::BelowFloor) {
        return lost(&"is below the cluster's floor");
    }
    let examined = async {
        let end = MoveEnd::open(config, status).await?;
        Ok(if let Some(onward) = StoredSeal::read(&end.storage).await?.permanent() {
            lost(onward)
        } else if end.cluster_uid != seal.cluster_uid {
            lost(&"holds another cluster")
        } else if end.storage.etcd.revision().await?
            < survey.floor(&seal.cluster).max(seal.least_whole_revision())
        {
            lost(&"is below the cluster's floor")
        } else {
            Successor::Serves(end.into())
        })
    };
    examined.await.unwrap_or_else(Successor::Unknown)
}
