//! `shardgate test`: runs a client behind a private gate, plays a scenario, and judges what the gate saw.
//!
//! `scenario` reads what to play, `player` plays it, with `process` for the programs and `cluster` for what
//! goes past the gate. `judge` turns the recording into findings, and `report` shows the `Outcome`.

mod cluster;
pub(crate) mod judge;
mod outcome;
mod player;
mod process;
pub(crate) mod report;
pub(crate) mod scenario;
mod timeline;

pub(crate) use cluster::Cluster;
pub(crate) use outcome::{Outcome, Verdict};
pub(crate) use player::{RunContext, play};

/// Whoever follows a run as it goes.
pub(crate) trait RunObserver: Send + Sync {
    /// Something has happened.
    fn say(&self, line: &str);
    /// How things stand, several times a second.
    fn status(&self, line: String);
    /// A line from a program that the run has started.
    fn output(&self, bytes: &[u8]);
}
