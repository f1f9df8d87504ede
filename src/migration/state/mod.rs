//! What the gate knows about clusters: the config's topology, the migrations, and the snapshot of both
//! that requests read. Plain data and pure functions.

mod following;
mod migration;
mod paths;
mod reach;
mod snapshot;

mod transition;

pub(crate) use following::{FeedPosition, Following, KcpProgress, Observed, ObservedCluster};
pub(crate) use migration::{Floor, Migration, State};

pub(crate) use reach::{Reach, ReachFile};
pub(crate) use snapshot::{Location, Snapshot};
pub(crate) use transition::{Action, Command, Precondition, Refusal, StartOptions};
