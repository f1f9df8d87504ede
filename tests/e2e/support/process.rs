//! Child processes that do not outlive the tests.

use std::{
    fs::File,
    io::Write,
    net::TcpListener,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::{
        LazyLock,
        atomic::{AtomicU32, Ordering},
    },
};

use super::soon;

/// A program that has run to its end.
#[derive(Debug)]
pub(crate) struct Finished {
    pub(crate) code: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Finished {
    /// Its output, given that it succeeded.
    #[track_caller]
    pub(crate) fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self.stdout
    }

    /// Its error, given that it failed without crashing.
    #[track_caller]
    pub(crate) fn error(self) -> String {
        assert_eq!(self.code, Some(1), "{self:#?}");
        self.stderr
    }
}

pub(crate) async fn run(command: &mut tokio::process::Command) -> Finished {
    let output =
        soon("a command to end", command.stdin(Stdio::null()).kill_on_drop(true).output()).await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Finished { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

/// A program that runs beside a test, with all its output in a file.
pub(crate) struct Background {
    pub(crate) child: tokio::process::Child,
    log: PathBuf,
}

impl Background {
    pub(crate) fn start(command: &mut tokio::process::Command, log: PathBuf) -> Self {
        let file = File::create(&log).unwrap();
        command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file).kill_on_drop(true);
        Self { child: command.spawn().unwrap(), log }
    }

    pub(crate) fn output(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap()
    }

    /// The first whole line that contains `part`.
    pub(crate) async fn line_with(&mut self, part: &str) -> String {
        let mut found = None;
        super::until(part, async || {
            let exit = self.child.try_wait().unwrap();
            let output = self.output();
            found = output
                .split_inclusive('\n')
                .find(|l| l.contains(part) && l.ends_with('\n'))
                .map(String::from);
            assert!(found.is_some() || exit.is_none(), "it ended ({exit:?}) without {part:?}:\n{output}");
            found.is_some()
        })
        .await;
        found.unwrap()
    }

    pub(crate) fn signal(&self, name: &str) {
        signal(self.child.id().unwrap(), name);
    }

    pub(crate) async fn exit_code(&mut self) -> Option<i32> {
        soon("a process to exit", self.child.wait()).await.unwrap().code()
    }
}

pub(crate) fn signal(pid: u32, name: &str) {
    assert!(Command::new("sh").args(["-c", &format!("kill -s {name} {pid}")]).status().unwrap().success());
}

/// A server that several tests share. Statics are never dropped, so a shell kills it and removes its
/// folder when a pipe from this process closes. The folder's file `pid` has the server's id.
pub(crate) struct Daemon {
    shell: Child,
    dir: PathBuf,
}

impl Daemon {
    pub(crate) fn start(program: &Path, arguments: &str, dir: &Path) -> Self {
        let script = r#"dir=$1; shift; again=1
            while [ -n "$again" ]; do "$@" >"$dir/log" 2>&1 & echo $! >"$dir/pid"; read -r again; kill -9 $!; wait; done
            rm -rf "$dir""#;
        let mut shell = Command::new("sh");
        shell.args(["-c", script, "sh"]).arg(dir).arg(program).args(arguments.split_whitespace());
        // scripts/test raises GOGC, which would spoil the test of etcd's memory.
        if program.ends_with("etcd") {
            shell.env_remove("GOGC");
        }
        let shell = shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        Self { shell, dir: dir.into() }
    }

    pub(crate) fn pid(&self) -> u32 {
        std::fs::read_to_string(self.dir.join("pid")).unwrap().trim().parse().unwrap()
    }

    /// Kills the server, and starts it again on the same folder.
    pub(crate) fn restart(&self) {
        writeln!(self.shell.stdin.as_ref().unwrap(), "again").unwrap();
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // `wait` first closes the shell's standard input, which makes the shell kill the server.
        self.shell.wait().unwrap();
    }
}

/// A port below the range that the system gives to outgoing connections, which could otherwise take it first. Ports are
/// taken in turn, so that two tests never get one that neither has bound yet.
pub(crate) fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| fastrand::u32(..20_000).into());
    let next = || 12_000 + (NEXT.fetch_add(1, Ordering::Relaxed) % 20_000) as u16;
    std::iter::repeat_with(next)
        .take(1000)
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}
