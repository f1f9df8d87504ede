//! What the gate does beside kcp.
//!
//! The `follower` closes, reopens and fences clusters as kcp's LogicalClusterMigration objects say. `object` parses one,
//! and `view` holds all that have been seen. The decision itself is in `migration::state::following`. `dump` makes kcp's
//! copy wait for the drain, and `departures` notices a copy that did not wait. `relists` ends wildcard watches after a move.

mod departures;
mod dump;
mod follower;
mod object;
mod relists;
mod view;

pub(crate) use dump::{DumpBarrier, MoveSide};
pub(crate) use follower::Follower;
