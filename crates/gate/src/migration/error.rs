//! The errors of a command, worded for the operator who gave it.

use std::time::Duration;

use api::Phase;
use wire::{ClusterName, duration};

use super::state::Refusal;

/// Why a command failed, or why waiting for its effect timed out.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ChangeError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("the change could not be stored, and is not in force: {0}")]
    Failed(String),
    #[error("the stored state could not be read, so nothing was changed: {0}")]
    Unavailable(String),
    #[error("the change may or may not have been stored, so repeat the call: {0}")]
    Unconfirmed(String),
    #[error(
        "after {}, cluster \"{cluster}\" is still Draining, with {writes} writes outstanding. It stays closed; \
         do not copy it yet. Repeat the start to go on waiting, or abort",
        duration::format(*limit)
    )]
    StillDraining { cluster: ClusterName, writes: usize, limit: Duration },
    #[error(
        "after {}, cluster \"{cluster}\" is still Draining, because {}. Do not copy it yet. Repeat the start to go \
         on waiting, or abort; `shardgate replica list` shows each replica",
        duration::format(*limit), blame(replicas)
    )]
    DrainUnacknowledged { cluster: ClusterName, replicas: Vec<String>, limit: Duration },
    #[error(
        "the migration of cluster \"{cluster}\" is {phase}, but after {} {}. Repeat the call to go on waiting; \
         `shardgate replica list` shows each replica",
        duration::format(*limit), blame(replicas)
    )]
    EndUnacknowledged { cluster: ClusterName, phase: Phase, replicas: Vec<String>, limit: Duration },
    #[error(
        "cluster \"{cluster}\" is still closed, because after {} {}, and a replica that takes it for Draining passes reads \
         to the origin. Repeat the call to go on waiting, or abort; `shardgate replica list` shows each replica",
        duration::format(*limit), blame(replicas)
    )]
    StillReading { cluster: ClusterName, replicas: Vec<String>, limit: Duration },
    #[error(
        "cluster \"{cluster}\" has drained, but that could not be stored: {cause}. It stays closed; mend that, and repeat \
         the start"
    )]
    DrainNotStored { cluster: ClusterName, cause: String },
}

fn blame(replicas: &[String]) -> String {
    match replicas {
        [] => "the store has not confirmed that every replica has acknowledged it, or one has just vanished"
            .into(),
        some => format!("these replicas have not acknowledged it: {}", some.join(", ")),
    }
}
