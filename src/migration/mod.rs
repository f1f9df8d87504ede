//! Closing, reopening and moving clusters.
//!
//! `coordinator` changes the state, and `drain` makes a start a barrier. For each request, `admission`
//! applies `lookup`, `gate`, `bypass` and `fence`, and `layer` carries the outcome out, through `hold` and `stream`.

mod admission;
mod bypass;
mod coordinator;
mod drain;
mod fence;
mod gaps;
mod gate;
mod hold;
mod layer;
mod lookup;
#[cfg(test)]
mod model;
mod settings;
mod stream;

pub(crate) use admission::Admission;
pub(crate) use coordinator::{ChangeError, Coordinator, LiveCounts};
pub(crate) use drain::Postponement;
pub(crate) use layer::MigrationGate;
pub(crate) use lookup::Lookup;
use settings::WatchExpiry;
pub(crate) use settings::{KCP_BYPASS_GROUP, Settings};
