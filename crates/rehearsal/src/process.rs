//! The programs that a run starts. Each has its own process group, which is killed when its `ProcessGroup` is dropped.

use std::{
    ffi::{OsStr, OsString},
    path::PathBuf,
    process::{ExitStatus, Stdio},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, kill_process_group, test_kill_process_group, waitid,
};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader},
    process::{Child, Command},
    time::{sleep, timeout},
};
use tokio_util::task::TaskTracker;
use transport::http::proxy;

use crate::watchdog::Watchdog;

/// The time between SIGTERM and SIGKILL.
const STOP_GRACE: Duration = Duration::from_secs(5);
/// How long to wait for the last output. A process that has left the group could keep the pipe open for ever.
const OUTPUT_GRACE: Duration = Duration::from_millis(500);
const MAX_LINE_BYTES: u64 = 64 << 10;
/// Variables removed from a program's environment, because clients prefer them to a kubeconfig. A CI job in a Pod has
/// the first two.
const CLUSTER_ENV_VARS: [&str; 3] =
    ["KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT", "KUBERNETES_MASTER"];

/// Receives each line of a program's output.
pub(super) type Output = Arc<dyn Fn(&[u8]) + Send + Sync>;

pub(super) struct ProcessGroup {
    leader: Child,
    /// `None` once the group has been killed, because the system may then reuse the id.
    id: Option<Pid>,
    relays: TaskTracker,
    watchdog: Option<Watchdog>,
}

impl ProcessGroup {
    pub(super) fn start(
        arguments: &[impl AsRef<OsStr>],
        environment: &[(impl AsRef<OsStr>, OsString)],
        output: &Output,
    ) -> anyhow::Result<Self> {
        let (program, arguments) = arguments.split_first().context("there is no program to run")?;
        let mut command = Command::new(program);
        command.args(arguments).process_group(0);
        CLUSTER_ENV_VARS.iter().for_each(|name| _ = command.env_remove(name));
        // Go never sends loopback through a proxy, but other clients do, and the gate is on loopback.
        let no_proxy = match proxy::variable("NO_PROXY").unwrap_or_default() {
            all if all == "*" => all,
            others => format!("127.0.0.1,localhost,{others}").trim_end_matches(',').into(),
        };
        command.env("NO_PROXY", &no_proxy).env("no_proxy", &no_proxy);
        command.envs(environment.iter().map(|(name, value)| (name.as_ref(), value)));
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut leader =
            command.spawn().with_context(|| format!("cannot start {}", program.as_ref().display()))?;
        let relays = TaskTracker::new();
        leader.stdout.take().map(|pipe| relays.spawn(relay(pipe, output.clone())));
        leader.stderr.take().map(|pipe| relays.spawn(relay(pipe, output.clone())));
        relays.close();
        let mut group = Self { id: pid_of(&leader), leader, relays, watchdog: None };
        group.watchdog = group.id.map(Watchdog::of_process_group).transpose()?;
        Ok(group)
    }

    /// `None` once the program has exited.
    pub(super) fn pid(&self) -> Option<u32> {
        self.leader.id()
    }

    /// Waits for the program itself to exit. Its children may keep running.
    pub(super) async fn exit(&mut self) -> anyhow::Result<ExitStatus> {
        self.leader.wait().await.context("cannot wait for a program")
    }

    /// Waits up to `OUTPUT_GRACE` for the rest of the output to be relayed.
    pub(super) async fn flush(&self) {
        let _ = timeout(OUTPUT_GRACE, self.relays.wait()).await;
    }

    /// Sends SIGTERM to the whole group, and SIGKILL to whatever is left after `STOP_GRACE`.
    pub(super) async fn stop(mut self) {
        self.signal(Signal::TERM);
        // A suspended process handles SIGTERM only once it continues.
        self.signal(Signal::CONT);
        let all_gone = async {
            let _ = self.leader.wait().await;
            while self.id.is_some_and(|id| test_kill_process_group(id).is_ok()) {
                sleep(Duration::from_millis(20)).await;
            }
        };
        let _ = timeout(STOP_GRACE, all_gone).await;
        self.kill();
        let _ = timeout(OUTPUT_GRACE, async { tokio::join!(self.leader.wait(), self.relays.wait()) }).await;
    }

    fn signal(&self, signal: Signal) {
        // The error is ignored: sending fails only if the group is gone.
        self.id.iter().for_each(|id| _ = kill_process_group(*id, signal));
    }

    fn kill(&mut self) {
        self.signal(Signal::KILL);
        self.id = None;
        self.watchdog = None;
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        self.kill();
        // Wait for the exit: a dying program could write into a folder that is removed next. Tokio reaps it later.
        if let Some(leader) = pid_of(&self.leader) {
            let _ = self.leader.start_kill();
            let _ = waitid(WaitId::Pid(leader), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
        }
    }
}

/// Finds a program in `KUBEBUILDER_ASSETS`, or else on `PATH`.
pub(super) fn locate(name: &str) -> Option<PathBuf> {
    let lists = ["KUBEBUILDER_ASSETS", "PATH"].map(std::env::var_os);
    let dirs =
        lists.iter().flatten().flat_map(std::env::split_paths).filter(|dir| !dir.as_os_str().is_empty());
    dirs.map(|dir| dir.join(name)).find(|path| path.is_file())
}

/// `None` once the child has been reaped.
fn pid_of(child: &Child) -> Option<Pid> {
    Pid::from_raw(child.id()?.try_into().ok()?)
}

async fn relay(pipe: impl AsyncRead + Unpin, output: Output) {
    let mut pipe = BufReader::new(pipe);
    let mut line = Vec::new();
    while (&mut pipe).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await.is_ok_and(|read| read > 0) {
        output(&line);
        line.clear();
        // Yield now and then, so that a program that writes without pause cannot starve the gate.
        tokio::task::consume_budget().await;
    }
}
