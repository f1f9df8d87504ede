//! The programs in `tests/clients`. Each keeps a cache of one namespace's ConfigMaps, and prints it.

use std::path::PathBuf;

use serde_json::Value;
use tokio::process::Command;

use crate::support::{http::Client, kube::Kubectl, process::Background};

#[derive(Clone, Copy)]
pub(crate) struct Library {
    pub(crate) name: &'static str,
    /// The longest that the library can wait by its own rules, in seconds, after a short closure and
    /// after a 5 s one.
    pub(super) retry_delay: [f64; 2],
    /// Whether it keeps deleted objects after any relist. The control row shows that this is so.
    pub(super) keeps_deleted: bool,
    /// Whether it watches by WebSocket.
    pub(super) tunnels: bool,
}

const fn library(name: &'static str, retry_delay: [f64; 2]) -> Library {
    Library { name, retry_delay, keeps_deleted: false, tunnels: false }
}

/// The reflector waits up to 1.6 s after an expired watch. On 503 it follows `Retry-After`.
const CLIENT_GO: [f64; 2] = [1.6, 1.0];

const LIBRARIES: [Library; 10] = [
    library("client-go-json", CLIENT_GO),
    library("client-go-protobuf", CLIENT_GO),
    library("client-go-watchlist-json", CLIENT_GO),
    library("client-go-watchlist-protobuf", CLIENT_GO),
    library("controller-runtime", CLIENT_GO),
    library("kube-rs", [1.6, 1.0]),
    // Three times `Retry-After`, then 5 s.
    library("python", [1.0, 5.0]),
    // 1, 1, 2, 3 s.
    Library { keeps_deleted: true, ..library("kopf", [1.0, 3.0]) },
    // The 5 s of the restart handler in the library's example.
    library("javascript", [5.0, 5.0]),
    // It reconnects after 1, 2, 4 s, and lists 1 s after the 410.
    Library { tunnels: true, ..library("fabric8", [2.0, 5.0]) },
];

impl Library {
    /// The libraries that `scripts/matrix` has built and chosen.
    pub(crate) fn chosen() -> Vec<Self> {
        let names = std::env::var("MATRIX_CLIENTS").expect("run scripts/matrix");
        names.split_whitespace().map(Self::named).collect()
    }

    pub(super) fn named(name: &str) -> Self {
        *LIBRARIES.iter().find(|library| library.name == name).expect(name)
    }

    pub(super) fn file(&self, ending: &str) -> PathBuf {
        launcher(&format!("{}{ending}", self.name))
    }
}

/// A file that `scripts/build-clients` has written.
pub(crate) fn launcher(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("MATRIX_DIR").expect("run scripts/matrix")).join(name)
}

pub(super) struct Running {
    pub(super) library: Library,
    pub(super) namespace: String,
    pub(super) process: Background,
    _files: Kubectl,
}

impl Running {
    pub(super) fn start(library: Library, caller: &Client, namespace: String) -> Self {
        let files = Kubectl::new(caller, &namespace);
        let mut command = Command::new(library.file(""));
        command.env("KUBECONFIG", &files.kubeconfig).env("NAMESPACE", &namespace);
        Self {
            library,
            namespace,
            process: Background::start(&mut command, files.path("log")),
            _files: files,
        }
    }

    /// The cache that the client printed last.
    pub(super) fn cache(&self) -> Value {
        let output = self.process.output();
        let mut reports = output.lines().rev().filter(|line| line.starts_with(r#"{"cache""#));
        reports
            .find_map(|line| serde_json::from_str::<Value>(line).ok())
            .map_or(Value::Null, |report| report["cache"].clone())
    }

    pub(super) fn has_exited(&mut self) -> bool {
        self.process.child.try_wait().unwrap().is_some()
    }
}
