//! The follower, which closes, reopens and fences clusters as kcp's LogicalClusterMigration objects say.
//!
//! `object` reads one, `view` holds them all, and `follower` takes the state to where they stand. The decision
//! itself is `state::following`.

mod follower;
mod object;
mod view;

pub(crate) use follower::Follower;
