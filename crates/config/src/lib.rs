//! Turns config files into a checked [`Config`]. Nothing here opens a connection or starts a task.
//!
//! `schema` is the file's shape, `document` parses it and finds the line of an error, and `resolve` checks it and reads
//! the files that it names, with `tenant` for a cluster's own hosts and certificates. `file` keeps the parsed file for reloads.

mod admin;
mod authentication;
mod document;
mod file;
mod kcp;
mod limits;
mod migration;
mod replicas;
mod resolve;
mod schema;
mod shard;
mod storage;
mod tenant;
mod topology;

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    path::{Path, PathBuf},
};

pub use admin::AdminCertificates;
pub use authentication::{Authentication, ClientTrust, Trust};
pub use document::{Document, Version1};
pub use file::{ConfigFile, FileGroup, Listeners};
pub use kcp::{GateAdmin, KcpSettings, Wildcards};
pub use limits::{Limits, ShutdownSettings};
pub use migration::{KCP_BYPASS_GROUP, MigrationSettings, WatchExpiry};
pub use replicas::{PeerTrust, ReplicaSettings, check_replica_name};
pub use storage::{EtcdAccess, StorageConfig};
pub use tenant::ClientTls;
pub use topology::{DeclaredCluster, ShardId, Topology};
use transport::{
    http::{
        connect::{Connector, Origin},
        tls::ServerTls,
    },
    kubeconfig::KubeconfigSource,
    secret::Token,
};
use wire::{ShardKind, ShardName};

/// The admin token's file in the state folder, used unless the config sets `admin.tokenFile`.
pub const ADMIN_TOKEN_FILE: &str = "admin.token";
pub const DEFAULT_ADMIN_ADDRESS: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 9443);

/// A gate's configuration.
pub struct Config {
    /// The number of worker threads. `None` means one per CPU.
    pub workers: Option<usize>,
    pub listen: ListenerConfig,
    pub admin: ListenerConfig,
    /// `None` means that the gate generates a token.
    pub admin_token: Option<Token>,
    pub read_token: Option<Token>,
    pub admin_certificates: AdminCertificates,
    pub authentication: Authentication,
    /// In the same order as `topology.shards`.
    pub shards: Vec<ShardConfig>,
    pub topology: Topology,
    pub migration: MigrationSettings,
    pub faults: bool,
    /// The kubeconfigs of the shards that are asked to resolve workspace paths.
    pub lookups: Vec<KubeconfigSource>,
    pub kcp: Option<KcpSettings>,
    /// `None` unless the gate runs as replicas.
    pub replica: Option<ReplicaSettings>,
    /// The state folder. Replicas do not use it.
    pub state_dir: PathBuf,
    pub limits: Limits,
    pub stopping: ShutdownSettings,
    /// What a reload needs. `None` if the config is not from a file.
    pub config_file: Option<(ConfigFile, Listeners)>,
}

impl Config {
    /// Reads a YAML or JSON config and the certificates and tokens that it names. Changes nothing.
    pub fn load(path: impl AsRef<Path>) -> anyhow::Result<Self> {
        ConfigFile::load(path.as_ref())
    }
}

#[derive(Clone)]
pub struct ListenerConfig {
    pub address: SocketAddr,
    pub tls: Option<ServerTls>,
}

/// An entry of `shards`, or of `kcp.gates`.
#[derive(Clone)]
pub struct ShardConfig {
    pub name: ShardName,
    pub kind: ShardKind,
    /// One for each URL, and at least one. All have the same base path.
    pub servers: Vec<ServerConfig>,
    /// A plain API server's `lookupKubeconfig`, which need not exist on the gate's host.
    pub kubeconfig: Option<KubeconfigSource>,
}

impl ShardConfig {
    pub fn origins(&self) -> Vec<Origin> {
        self.servers.iter().map(|server| server.plain.origin.clone()).collect()
    }
}

/// How to connect to one URL of a shard.
#[derive(Clone)]
pub struct ServerConfig {
    /// Presents no certificate.
    pub plain: Connector,
    /// Presents `proxyClient`, so that the shard trusts the `X-Remote-*` headers.
    pub asserting: Option<Connector>,
}

/// How a command on the gate's host reaches its admin API.
pub struct AdminAccess {
    pub url: String,
    /// `None` sends no token.
    pub token_file: Option<PathBuf>,
    /// The files of a client certificate and of its key.
    pub client_pair: Option<(PathBuf, PathBuf)>,
    /// The admin listener's own certificate, which a client can trust without a CA.
    pub certificate: Option<PathBuf>,
}

impl AdminAccess {
    /// Opens no file but the config, so that a user who may not read the gate's keys can still run commands.
    pub fn from_config(path: &Path) -> anyhow::Result<Self> {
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
            token_file: Some(
                document.path_to(&admin.token_file.unwrap_or_else(|| state.dir().join(ADMIN_TOKEN_FILE))),
            ),
            client_pair: None,
            certificate: admin.cert_file.map(|file| document.path_to(&file)),
        })
    }
}
