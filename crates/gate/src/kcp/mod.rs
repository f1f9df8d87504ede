//! Keeps the gate in step with the migrations that kcp itself runs.
//!
//! The `follower` closes, reopens and fences clusters as kcp's LogicalClusterMigration objects say. `object` parses one
//! object, `view` holds them all, and `migration::state::following` decides. `dump` makes kcp's copy wait for the
//! drain, `departures` notices a copy that did not wait, and `relists` ends wildcard watches after a move.

mod departures;
mod dump;
mod follower;
mod object;
mod relists;
pub(crate) mod shards;
mod view;

pub(crate) use dump::{DumpBarrier, MoveSide};
pub(crate) use follower::Follower;
