//! What the gate knows about clusters: the config's topology, the migrations, and the snapshot of both
//! that requests read. Plain data and pure functions.

mod carry;
mod following;
mod migration;
mod paths;
mod reach;
mod records;
mod snapshot;

mod transition;

pub(crate) use carry::Carry;
pub(crate) use following::{FeedPosition, Following, KcpProgress, Observed, ObservedCluster};
pub(crate) use migration::{Floor, KeptFence, Migration, migration_id};
pub(crate) use reach::{Reach, ReachFile};
pub(crate) use records::{Records, State};
pub(crate) use snapshot::{Location, Snapshot};
pub use transition::{Action, Command, FinishOptions, StartOptions};
pub(crate) use transition::{Precondition, Refusal};

/// Shards `a` and `b`, and on `a` the cluster `team`, also known as `root:org:team`.
#[cfg(test)]
pub(crate) fn example_topology(kind: wire::ShardKind) -> config::Topology {
    use config::{DeclaredCluster, ShardId, Topology};

    let team = DeclaredCluster { shard: ShardId(0), paths: vec!["root:org:team".parse().unwrap()] };
    let shards = ["a", "b"].map(|name| (name.parse().unwrap(), kind)).into();
    Topology::new(shards, [("team".parse().unwrap(), team)].into(), None)
}
