//! `serve --kubeconfig`: a gate around any cluster, with nothing to configure.
//!
//! The gate calls the cluster with the kubeconfig's credential. So that nobody else can use that credential, the gate
//! listens on loopback only and demands a token, which it writes into a second kubeconfig.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::ensure;
use base64::{Engine, prelude::BASE64_STANDARD};
use config::{Authentication, Config, DeclaredCluster, ListenerConfig, MigrationSettings, ShardId, Topology};
use serde_json::{Value, json};
use transport::{
    credential::{CredentialSource, KubeconfigCredential},
    files,
    http::tls::{self, KeyPair, ServerIdentity, ServerTls, issue::Issued},
    kubeconfig::KubeconfigSource,
    secret::Token,
};
use wire::{ClusterName, ShardKind, WorkspacePath};

use super::Gate;
use crate::{layers::extra::ExtraLayers, migration::store::Folder, server::Workers, upstream::Shard};

/// The file in the state folder with the token that clients must send. It is generated unless it exists.
pub const TOKEN_FILE: &str = "client.token";

pub struct Options {
    pub source: KubeconfigSource,
    /// The credential of `source`, if already loaded. Loading it again might prompt for another login.
    pub credential: Option<KubeconfigCredential>,
    /// If set, `credential` points at kcp's base URL, and the written kubeconfig points at this workspace.
    pub workspace: Option<WorkspacePath>,
    pub listen: SocketAddr,
    pub admin: SocketAddr,
    pub state_dir: PathBuf,
    pub workers: Workers,
}

/// Starts the gate, and returns it with the path of the kubeconfig that it wrote. `extra_layers` gets the gate's URL.
pub async fn start(
    options: Options,
    extra_layers: impl FnOnce(&str) -> ExtraLayers,
) -> anyhow::Result<(Gate, PathBuf)> {
    let Options { source, credential, workspace, listen, admin, state_dir: dir, workers } = options;
    for (flag, address) in [("--listen", listen), ("--admin", admin)] {
        ensure!(
            address.ip().is_loopback(),
            "{flag} {address} is not loopback, and a gate that lends a kubeconfig's credential serves only \
             this host; use 127.0.0.1, or --config"
        );
    }
    let written = dir.join("kubeconfig");
    let is_written =
        |file: &PathBuf| file.canonicalize().is_ok_and(|given| written.canonicalize().ok() == Some(given));
    ensure!(
        !source.files.iter().any(is_written),
        "{} is where the gate writes its own kubeconfig; give the cluster's, or another --state-dir",
        written.display()
    );
    let token_file = dir.join(TOKEN_FILE);
    ensure!(
        token_file.exists() || !written.exists(),
        "{} exists, and no gate wrote it; choose another --state-dir",
        written.display()
    );
    let credential = match credential {
        Some(credential) => credential,
        None => CredentialSource::new(Some(source)).load().await?,
    };
    let namespace = credential.namespace();
    let mut shard = Shard::with_credential(credential);
    if workspace.is_some() {
        shard.kind = ShardKind::Kcp;
    }
    let declared = workspace.iter().map(|path| {
        let paths = Vec::from_iter(path.as_name().is_none().then(|| path.clone()));
        (cluster_name(Some(path)), DeclaredCluster { shard: ShardId(0), paths })
    });

    let folder = Folder::open(&dir)?;
    let (authority, pair) = certificates(&dir, listen)?;
    let token = Token::read_or_generate(&token_file)?;
    let config = Config {
        workers: None,
        listen: ListenerConfig {
            address: listen,
            tls: Some(ServerTls::new(ServerIdentity::new(pair, None))),
        },
        admin: ListenerConfig { address: admin, tls: None },
        admin_token: None,
        read_token: None,
        admin_certificates: Default::default(),
        authentication: Authentication::GateToken(token.clone()),
        topology: Topology::new(vec![(shard.name.clone(), shard.kind)], declared.collect(), None),
        shards: Vec::new(),
        migration: MigrationSettings::default(),
        faults: true,
        lookups: Vec::new(),
        kcp: None,
        replica: None,
        state_dir: dir,
        limits: Default::default(),
        stopping: Default::default(),
        config_file: None,
    };
    let gate = Gate::start_in(config, folder, [Arc::new(shard)].into(), workers, extra_layers)?;
    let url = gate.url.clone() + &workspace.map(|path| format!("/clusters/{path}")).unwrap_or_default();
    let server = json!({"server": url, "certificate-authority-data": BASE64_STANDARD.encode(authority)});
    write(&written, server, json!({"token": token.expose()}), &namespace)?;
    Ok((gate, written))
}

/// The name under which the gate serves the kubeconfig's cluster.
pub fn cluster_name(workspace: Option<&WorkspacePath>) -> ClusterName {
    workspace.and_then(WorkspacePath::as_name).unwrap_or(ClusterName::DEFAULT)
}

/// Returns the CA's PEM and a new serving certificate. The CA is reused, so clients still trust a restarted gate.
fn certificates(dir: &Path, listen: SocketAddr) -> anyhow::Result<(String, KeyPair)> {
    if !dir.join("gate-ca.crt").exists() {
        Issued::authority("shardgate")?.write(dir, "gate-ca")?;
    }
    let authority = Issued::read(dir, "gate-ca")?;
    authority
        .server("shardgate server", vec!["localhost".into(), listen.ip().to_string()])?
        .write(dir, "gate")?;
    let pair = KeyPair::read(tls::read_certificates(&dir.join("gate.crt"))?, &dir.join("gate.key"))?;
    Ok((authority.certificate, pair))
}

/// Writes a kubeconfig with one context.
pub fn write(path: &Path, cluster: Value, user: Value, namespace: &str) -> anyhow::Result<()> {
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "shardgate",
        "clusters": [{"name": "shardgate", "cluster": cluster}],
        "users": [{"name": "shardgate", "user": user}],
        "contexts": [{
            "name": "shardgate",
            "context": {"cluster": "shardgate", "user": "shardgate", "namespace": namespace},
        }],
    });
    files::replace(path, format!("{kubeconfig:#}\n").as_bytes())
}
