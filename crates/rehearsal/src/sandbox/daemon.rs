//! One program of a sandbox. Its output is kept only to explain its failure.

use std::{
    collections::VecDeque,
    ffi::OsString,
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::anyhow;
use tokio::time::{Instant, sleep};
use transport::sync::lock;
use wire::duration;

use crate::{
    layers::record::clipped,
    process::{Output, ProcessGroup},
    starvation::time_starved,
};

const KEPT_LINES: usize = 5;
const POLL: Duration = Duration::from_millis(50);
/// Far above the usual few seconds, for a machine that starts many sandboxes at once.
const START_TIMEOUT: Duration = Duration::from_secs(180);
/// The most that waiting for a CPU adds to `START_TIMEOUT`.
const MAX_STARVED: Duration = Duration::from_secs(420);

pub(super) struct Daemon {
    name: String,
    group: ProcessGroup,
    last_lines: Arc<Mutex<VecDeque<String>>>,
}

impl Daemon {
    pub(super) fn start(command: &[OsString], environment: &[(&str, OsString)]) -> anyhow::Result<Self> {
        let last_lines = Arc::<Mutex<VecDeque<String>>>::default();
        let lines = last_lines.clone();
        let output: Output = Arc::new(move |line| {
            let mut lines = lock(&lines);
            lines.push_back(String::from_utf8_lossy(line).trim_end().into());
            if lines.len() > KEPT_LINES {
                lines.pop_front();
            }
        });
        let name = Path::new(&command[0]).file_name().unwrap_or_default().display().to_string();
        Ok(Self { name, group: ProcessGroup::start(command, environment, &output)?, last_lines })
    }

    /// Polls `is_ready` until it is true. Fails if the program exits, or has had `START_TIMEOUT` of its own.
    pub(super) async fn until(&mut self, is_ready: impl AsyncFn() -> bool) -> anyhow::Result<()> {
        let ready = async {
            while !is_ready().await {
                sleep(POLL).await;
            }
        };
        let pid = self.group.pid();
        let began = Instant::now();
        let too_late = async {
            sleep(START_TIMEOUT).await;
            sleep(pid.map(time_starved).unwrap_or_default().min(MAX_STARVED)).await;
        };
        tokio::select! {
            () = ready => return Ok(()),
            failure = self.failure() => return Err(failure),
            () = too_late => {}
        }
        let waited = Duration::from_secs(began.elapsed().as_secs());
        Err(self.explain(&format!("is not ready after {}", duration::format(waited))))
    }

    /// Completes when the program has ended.
    pub(super) async fn failure(&mut self) -> anyhow::Error {
        let status = self.group.exit().await;
        self.group.flush().await;
        status.map_or_else(|error| error, |status| self.explain(&format!("ended with {status}")))
    }

    fn explain(&self, what: &str) -> anyhow::Error {
        // Keep each line's end: the cause comes after the timestamp and the source location.
        let tail = |line: &String| clipped(&line[line.ceil_char_boundary(line.len().saturating_sub(200))..]);
        let lines: String =
            lock(&self.last_lines).iter().map(|line| format!("\n    {}", tail(line))).collect();
        anyhow!("the sandbox's {} {what}. It last wrote:{lines}", self.name)
    }
}
