//! The follower, which closes, reopens and fences clusters as kcp's LogicalClusterMigration objects say.
//!
//! `object` reads one, `feed` keeps all of them current through any failure, and `follower` takes the state
//! to where they stand. The decision itself is `state::following`.

mod feed;
mod follower;
mod health;
mod object;

pub(crate) use follower::{Settings, spawn};
pub(crate) use health::Health;
