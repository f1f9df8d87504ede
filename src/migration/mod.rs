//! Closing, reopening and moving clusters.
//!
//! `coordinator` changes the state, and `barrier` and `drain` make a start wait for writes. For each request, `admission`
//! applies `lookup`, `gate`, `bypass` and `fence`, and `layer` carries the outcome out, through `hold` and `stream`.

mod admission;
mod answers;
mod barrier;
mod batch;
mod bypass;
mod commit;
mod coordinator;
mod drain;
mod fence;
mod gaps;
mod gate;
mod hold;
pub(crate) mod kcp;
mod layer;
mod lookup;
#[cfg(test)]
mod model;
pub(crate) mod peers;
mod publish;
pub(crate) mod replica;
mod settings;
mod setup;
pub(crate) mod state;
pub(crate) mod store;
mod stream;
pub(crate) mod traffic;

pub(crate) use admission::Admission;
pub(crate) use coordinator::{ChangeError, Coordinator, LiveCounts, Progress};
pub(crate) use drain::Postponement;
pub(crate) use fence::{Handed, Question};
pub(crate) use layer::MigrationGate;
pub(crate) use lookup::Lookup;
use settings::WatchExpiry;
pub(crate) use settings::{KCP_BYPASS_GROUP, Settings};
pub(crate) use setup::{InForce, Setup};
