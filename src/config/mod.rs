//! Everything that a gate needs to start, checked and with its files read.
//!
//! `schema` is the file's shape, `document` parses it and knows its lines, `resolve` checks it, and `recipe`
//! keeps it for reloads. `kubeconfig` makes the same from a kubeconfig instead.

mod document;
pub(crate) mod kubeconfig;
pub(crate) mod limits;
mod recipe;
mod replicas;
mod resolve;
mod schema;

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    path::{Path, PathBuf},
    sync::Arc,
};

pub(crate) use document::Document;
use limits::{Limits, Stopping};
pub(crate) use recipe::{Listening, Part, Recipe};

use crate::{
    layers::{identity::Authentication, record::Log},
    migration::{Settings, kcp, replica, state::Topology},
    server::Endpoint,
    upstream::{Remote, Shard},
    util::{secret::Token, sync::Swap},
};

/// In the state folder, unless the config names another file.
pub(crate) const ADMIN_TOKEN_FILE: &str = "admin.token";
pub(crate) const DEFAULT_ADMIN_ADDRESS: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 9443);

/// A gate's configuration.
pub struct Config {
    /// `None` is every CPU.
    pub(crate) workers: Option<usize>,
    pub(crate) listen: Endpoint,
    pub(crate) admin: Endpoint,
    /// `None` is one that the gate generates.
    pub(crate) admin_token: Option<Token>,
    pub(crate) authentication: Swap<Authentication>,
    /// In the order of `topology`.
    pub(crate) shards: Vec<Shard>,
    pub(crate) topology: Topology,
    pub(crate) migration: Settings,
    /// Whether faults are enabled.
    pub(crate) faults: bool,
    /// Where a rehearsal has the requests written down.
    pub(crate) log: Option<Arc<Log>>,
    /// Where workspace paths are resolved.
    pub(crate) lookups: Vec<Remote>,
    pub(crate) kcp: Option<kcp::Settings>,
    /// `None` for a gate of one process.
    pub(crate) replica: Option<replica::Settings>,
    /// Of a gate of one process.
    pub(crate) state_dir: PathBuf,
    pub(crate) limits: Limits,
    pub(crate) stopping: Stopping,
    /// `None` if it is not from a file.
    pub(crate) recipe: Option<(Recipe, Listening)>,
}

impl Config {
    /// Reads a YAML or JSON config and the certificates and tokens that it names. Changes nothing.
    ///
    /// # Errors
    ///
    /// The message names the file, line and key at fault.
    pub fn load(path: impl AsRef<Path>) -> anyhow::Result<Self> {
        Recipe::load(path.as_ref())
    }
}

/// How a command on the gate's host reaches its admin API.
pub(crate) struct AdminAccess {
    pub(crate) url: String,
    pub(crate) token_file: PathBuf,
    /// The listener's own certificate, which a client can trust as it is.
    pub(crate) certificate: Option<PathBuf>,
}

impl AdminAccess {
    /// Opens no file but the config, so that it works without the right to read the gate's keys.
    pub(crate) fn from_config(path: &Path) -> anyhow::Result<Self> {
        let document = Document::read(path)?;
        let schema::File { admin, state, .. } = document.parse_version_1()?;
        let mut address = admin.address.0;
        if address.ip().is_unspecified() {
            address.set_ip(if address.is_ipv4() {
                Ipv4Addr::LOCALHOST.into()
            } else {
                Ipv6Addr::LOCALHOST.into()
            });
        }
        Ok(Self {
            url: format!("{}://{address}", if admin.cert_file.is_some() { "https" } else { "http" }),
            token_file: document
                .path_to(&admin.token_file.unwrap_or_else(|| state.dir().join(ADMIN_TOKEN_FILE))),
            certificate: admin.cert_file.map(|file| document.path_to(&file)),
        })
    }
}
