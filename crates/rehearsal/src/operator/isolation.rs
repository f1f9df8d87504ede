//! Runs COMMAND in mount and network namespaces of its own, with bubblewrap, as far as this machine allows.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use wire::text::printable;

use super::root::HOST;
use crate::process::locate;

/// A Pod may listen on any port, also as an ordinary user.
const OWN_NETWORK: [&str; 3] = ["--unshare-net", "--cap-add", "CAP_NET_BIND_SERVICE"];
/// The state of a listening socket in /proc/net/tcp.
const LISTENING: &str = "0A";

pub(super) struct Isolation {
    /// `None` if COMMAND cannot have files of its own.
    pub(super) bubblewrap: Option<PathBuf>,
    pub(super) has_own_network: bool,
    /// Why one of the two is missing.
    obstacle: String,
}

impl Isolation {
    pub(super) fn probe() -> Self {
        let Some(program) = locate("bwrap") else {
            let obstacle = "bwrap is not on PATH; on Linux, install the package bubblewrap".into();
            return Self { bubblewrap: None, has_own_network: false, obstacle };
        };
        let refusal = |flags: &[&str]| {
            let mut command = Command::new(&program);
            command.args(["--unshare-uts", "--dev-bind", "/", "/"]).args(flags).args(["/bin/sh", "-c", ":"]);
            match command.stdin(Stdio::null()).output() {
                Ok(output) if output.status.success() => None,
                Ok(output) => Some(printable(output.stderr.trim_ascii(), 300)),
                Err(error) => Some(format!("cannot run {}: {error}", program.display())),
            }
        };
        let obstacle = refusal(&OWN_NETWORK);
        let has_own_files = obstacle.is_none() || refusal(&[]).is_none();
        Self {
            has_own_network: obstacle.is_none(),
            obstacle: obstacle.unwrap_or_default(),
            bubblewrap: has_own_files.then_some(program),
        }
    }

    pub(super) fn warning(&self) -> Option<String> {
        let files = match self.bubblewrap {
            Some(_) => "",
            None => {
                " Its volumes are found only through its arguments, its variables and TMPDIR. It lacks the service \
                 account's folder, so turn its leader election off, or give that a namespace."
            }
        };
        (!self.has_own_network).then(|| {
            format!(
                "warning: COMMAND cannot run in namespaces of its own ({}). It uses this machine's ports, so only one \
                 copy runs at a time.{files}",
                self.obstacle
            )
        })
    }

    /// The words before the program. `mounted` holds the host's folders that keep their places under `root`.
    pub(super) fn prefix(&self, root: &Path, mounted: &[PathBuf], host_name: &str) -> Vec<OsString> {
        let mut words = Vec::from_iter(self.bubblewrap.iter().map(OsString::from));
        words.extend(["--unshare-uts", "--hostname", host_name].map(Into::into));
        words.extend(OWN_NETWORK.iter().filter(|_| self.has_own_network).map(Into::into));
        let binds = [(root, Path::new("/")), (Path::new("/"), Path::new(HOST))];
        for (from, to) in binds.into_iter().chain(mounted.iter().map(|folder| (&**folder, &**folder))) {
            words.extend(["--dev-bind-try".into(), from.into(), to.into()]);
        }
        words.push("--".into());
        words
    }
}

/// The loopback addresses on which something in this network namespace listens.
pub(super) fn listeners() -> BTreeSet<SocketAddr> {
    let tables =
        ["/proc/net/tcp", "/proc/net/tcp6"].map(|file| std::fs::read_to_string(file).unwrap_or_default());
    let bound = tables.iter().flat_map(|table| table.lines()).filter_map(listening_address);
    let reachable = bound.flat_map(|bound| {
        let addresses = [bound.ip().to_canonical(), Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        let count = if bound.ip().is_unspecified() { 3 } else { 1 };
        addresses.into_iter().take(count).map(move |address| SocketAddr::new(address, bound.port()))
    });
    reachable.filter(|address| address.ip().is_loopback()).collect()
}

fn listening_address(line: &str) -> Option<SocketAddr> {
    let [_, local, _, LISTENING, ..] = Vec::from_iter(line.split_whitespace())[..] else { return None };
    let (address, port) = local.split_once(':')?;
    // The kernel prints an address as 32-bit words in the machine's own byte order.
    let word = |at: usize| Some(u32::from_str_radix(address.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let address = match address.len() {
        8 => IpAddr::from(word(0)?),
        _ => IpAddr::from(<[u8; 16]>::try_from([word(0)?, word(8)?, word(16)?, word(24)?].concat()).ok()?),
    };
    Some(SocketAddr::new(address, u16::from_str_radix(port, 16).ok()?))
}
