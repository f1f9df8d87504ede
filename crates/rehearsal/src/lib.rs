//! `shardgate test`: runs a client behind a private gate, plays a scenario, and judges what the gate saw.
//!
//! `scenario` and `workload` load the user's files, and `player` runs them on a `stage`: one `cluster` or more, of
//! which the first may be a `sandbox`. `layers::record` records the requests, and `judge` turns them into findings.
//! With a workload, `oracle` also compares the state with runs without faults. `report` renders the `Outcome`.
//!
//! `shardgate explore` needs no scenario: `explore` derives each `plan` from runs without faults, and `player` runs it.
//! It needs no workload either, if `sample` makes some.
//!
//! COMMAND, in these modules, is the client under test. With an `operator`, it runs as that operator's Pod would.

mod cluster;
pub mod explore;
mod jobs;
pub(crate) mod judge;
pub mod layers;
mod manifest;
mod operator;
mod oracle;
mod outcome;
mod plan;
mod player;
mod process;
mod quantity;
pub mod report;
mod sample;
mod sandbox;
pub mod scenario;
mod stage;
mod starvation;
mod timeline;
mod tunnel;
mod watchdog;
mod workload;

use std::{ffi::OsString, sync::Arc, time::Duration};

pub use cluster::{Cluster, ObjectName};
use layers::record::Exchange;
pub use operator::{Operator, run_in_pod};
pub use outcome::{Outcome, Verdict};
pub use plan::{Plan, PlanKind};
pub use player::play_all;
pub use sample::Samples;
pub use sandbox::{Programs, Sandbox};
pub use stage::FIRST_CLUSTER;
use tokio_util::sync::CancellationToken;
pub use workload::{Needs, Workload};

/// The settings that all the runs of one command share.
#[derive(Clone)]
pub struct RunContext {
    pub first: FirstCluster,
    /// The clusters from `--cluster`.
    pub others: Vec<Arc<Cluster>>,
    pub command: Vec<OsString>,
    /// `--once`: COMMAND is meant to exit, and is restarted for each phase of a scenario.
    pub is_once: bool,
    /// How long COMMAND may take to win its leader election and open a watch.
    pub start_within: Duration,
    pub workload: Option<Arc<Workload>>,
    /// From `--operator`: what each sandbox installs. COMMAND then stands in for its Pod.
    pub operator: Option<Arc<Operator>>,
    /// `--report-log`: whether COMMAND's output around a plan's moment is kept.
    pub keeps_output: bool,
    pub observer: Arc<dyn RunObserver>,
    pub interrupted: CancellationToken,
}

/// The cluster that COMMAND's `KUBECONFIG` points to, through the gate.
#[derive(Clone)]
pub enum FirstCluster {
    Existing(Arc<Cluster>),
    /// A new sandbox for each run.
    Sandbox(Arc<Programs>),
}

impl RunContext {
    /// The clusters' names as users write them, in the order of `Stage::clusters`.
    fn cluster_names(&self) -> Vec<&str> {
        [FIRST_CLUSTER].into_iter().chain(self.others.iter().map(|cluster| cluster.name.as_str())).collect()
    }

    fn output(&self) -> process::Output {
        let observer = self.observer.clone();
        Arc::new(move |line| observer.output(line))
    }
}

/// Receives the progress of a run, to show it to the user.
pub trait RunObserver: Send + Sync {
    /// Reports an event, such as the start of a step.
    fn say(&self, line: &str);
    /// Replaces the status line. It is called several times a second.
    fn status(&self, line: String);
    /// Passes on a line of output from a program that the run has started.
    fn output(&self, bytes: &[u8]);
    /// Whether `output` writes to a file instead of the terminal.
    fn has_log(&self) -> bool;
    /// Passes on each request of the named run once, in batches.
    fn requests(&self, run: &str, exchanges: &[Exchange]);
}
