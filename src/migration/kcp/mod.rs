//! What the gate does beside kcp.
//!
//! The follower closes, reopens and fences clusters as kcp's LogicalClusterMigration objects say: `object` parses one,
//! `view` holds all that have been seen, and `follower` makes the state match them. The decision itself is in
//! `state::following`. `dump` makes kcp's copy wait for that, and `departures` notices a copy that did not. After a move,
//! `setup` finds the gate to send requests on to, and `wildcards` makes wildcard watchers list again.

mod departures;
mod dump;
mod follower;
mod object;
mod setup;
mod view;
pub(super) mod wildcards;

pub(super) use dump::{DumpBarrier, Role};
pub(crate) use follower::Follower;
pub(crate) use setup::KcpSetup;
