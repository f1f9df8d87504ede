//! `shardgate test`: runs a client behind a private gate, plays a scenario, and judges what the gate saw.
//!
//! `scenario` loads a scenario, and `player` runs it, with `process` for child processes and `cluster` for calls that
//! bypass the gate. `layers::record` records the requests, `judge` turns them into findings, and `report` renders the
//! `Outcome` with its `timeline`. COMMAND, in these modules, is the client under test.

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

/// Receives the progress of a run, to show it to the user.
pub(crate) trait RunObserver: Send + Sync {
    /// Reports an event, such as the start of a step.
    fn say(&self, line: &str);
    /// Replaces the status line. It is called several times a second.
    fn status(&self, line: String);
    /// Passes on a line of output from a program that the run has started.
    fn output(&self, bytes: &[u8]);
}
