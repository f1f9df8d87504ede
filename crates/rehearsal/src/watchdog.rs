//! Kills child processes and removes folders if this process dies without cleaning up, as after SIGKILL.

use std::{
    ffi::OsStr,
    os::unix::process::CommandExt,
    path::Path,
    process::{Child, Command, Stdio},
};

use anyhow::Context;
use rustix::process::Pid;
use tempfile::TempDir;

/// A shell that waits on a pipe from this process, and runs a command when the pipe closes. Dropping it ends the shell
/// first, so that the command runs only if this process has died.
pub(super) struct Watchdog(Child);

impl Watchdog {
    pub(super) fn of_process_group(id: Pid) -> anyhow::Result<Self> {
        Self::start(r#"kill -s KILL -- "-$1""#, id.as_raw_nonzero().to_string().as_ref())
    }

    fn start(command: &str, argument: &OsStr) -> anyhow::Result<Self> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &format!("read -r _; {command}"), "shardgate-watchdog"]).arg(argument);
        // Its own process group lets the shell survive a signal to this process's group.
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
        shell.spawn().map(Self).context("cannot start /bin/sh")
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// A private folder that is removed however this process ends.
pub(super) struct ScratchDir {
    dir: TempDir,
    _watchdog: Watchdog,
}

impl ScratchDir {
    pub(super) fn new(prefix: &str) -> anyhow::Result<Self> {
        Self::under(&std::env::temp_dir(), prefix)
    }

    /// A folder for Unix sockets, whose paths may have only about a hundred bytes.
    pub(super) fn for_sockets() -> anyhow::Result<Self> {
        let usual = std::path::absolute(std::env::temp_dir())?;
        Self::under(if usual.as_os_str().len() < 64 { &usual } else { Path::new("/tmp") }, "shardgate-")
    }

    fn under(parent: &Path, prefix: &str) -> anyhow::Result<Self> {
        let mut builder = tempfile::Builder::new();
        builder.prefix(prefix).permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        let dir = builder.tempdir_in(parent).context("cannot make a temporary folder")?;
        // Remove twice, because programs may still write there while their own watchdogs kill them.
        let remove = r#"command -p rm -rf -- "$1"; command -p sleep 1; command -p rm -rf -- "$1""#;
        Ok(Self { _watchdog: Watchdog::start(remove, dir.path().as_os_str())?, dir })
    }

    pub(super) fn path(&self) -> &Path {
        self.dir.path()
    }
}
