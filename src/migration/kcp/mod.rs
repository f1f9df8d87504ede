//! The follower, which closes, reopens and fences clusters as kcp's LogicalClusterMigration objects say.
//!
//! `object` parses one object, `view` holds all that have been seen, and `follower` makes the state match them. The
//! decision itself is in `state::following`.

mod follower;
mod object;
mod view;

pub(crate) use follower::Follower;
