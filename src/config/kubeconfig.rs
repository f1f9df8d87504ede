//! `serve --kubeconfig`: a gate around any cluster, with nothing to configure.
//!
//! The gate calls the cluster with the kubeconfig's credential. So that it lends that to nobody else, it
//! listens on loopback only and demands the token in a second kubeconfig, which it writes.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use serde_json::{Value, json};

use super::Config;
use crate::{
    Gate, files,
    identity::Authentication,
    migration::Settings,
    secret::Token,
    server::Endpoint,
    state::{ShardKind, Topology},
    store::Store,
    tls::{self, KeyPair, issue::Issued},
    upstream::{Access, Lent, Shard},
};

pub(crate) struct Options {
    pub(crate) kubeconfig: PathBuf,
    pub(crate) context: Option<String>,
    pub(crate) listen: SocketAddr,
    pub(crate) admin: SocketAddr,
    pub(crate) state_dir: PathBuf,
}

/// Starts the gate, and returns it with the path of the kubeconfig that leads through it.
pub(crate) async fn start(options: Options) -> anyhow::Result<(Gate, PathBuf)> {
    let Options { kubeconfig, context, listen, admin, state_dir: dir } = options;
    for (flag, address) in [("--listen", listen), ("--admin", admin)] {
        ensure!(
            address.ip().is_loopback(),
            "{flag} {address} is not loopback, and a gate that lends a kubeconfig's credential serves only \
             this host; use 127.0.0.1, or --config"
        );
    }
    let written = dir.join("kubeconfig");
    ensure!(
        kubeconfig.canonicalize().ok().is_none_or(|given| written.canonicalize().ok() != Some(given)),
        "{} is where the gate writes its own kubeconfig; give the cluster's, or another --state-dir",
        kubeconfig.display()
    );
    let token_file = dir.join("client.token");
    ensure!(
        token_file.exists() || !written.exists(),
        "{} exists, and no gate wrote it; choose another --state-dir",
        written.display()
    );
    let cluster =
        read(&kubeconfig, context).await.with_context(|| format!("cannot use {}", kubeconfig.display()))?;
    let namespace = cluster.default_namespace.clone();
    let lent = Lent::new(cluster).await.with_context(|| format!("cannot use {}", kubeconfig.display()))?;

    let store = Store::open(&dir)?;
    let (authority, pair) = certificates(&dir, listen)?;
    let token = Token::read_or_generate(&token_file)?;
    let (name, kind) = ("default".parse()?, ShardKind::Kubernetes);
    let shard = Shard::new(name, kind, lent.origin(), Access::Lend(Box::new(lent)));
    let config = Config {
        workers: None,
        listen: Endpoint { address: listen, tls: Some(tls::server_config(pair, &[])?) },
        admin: Endpoint { address: admin, tls: None },
        admin_token: None,
        authentication: Authentication::Lend(token.clone()),
        topology: Topology::new(vec![(shard.name.clone(), kind)], [].into(), None),
        shards: vec![shard],
        migration: Settings::default(),
        faults: true,
        state_dir: dir,
    };
    let gate = Gate::start_in(config, store)?;
    let server =
        json!({"server": gate.url(), "certificate-authority-data": BASE64_STANDARD.encode(authority)});
    write(&written, server, json!({"token": token.expose()}), &namespace)?;
    Ok((gate, written))
}

async fn read(path: &Path, context: Option<String>) -> anyhow::Result<kube::Config> {
    let file = Kubeconfig::read_from(path).map_err(|error| match error {
        // The parser's message quotes the file, credentials and all.
        KubeconfigError::Parse(error) => {
            anyhow!("it is not a valid kubeconfig; see line {}", error.location().map_or(1, |at| at.line()))
        }
        other => anyhow!("{other}"),
    })?;
    let name = context.or(file.current_context.clone()).unwrap_or_default();
    let chosen =
        file.contexts.iter().find(|context| context.name == name).and_then(|named| named.context.as_ref());
    let chosen = chosen.with_context(|| {
        let known: Vec<_> = file.contexts.iter().map(|context| context.name.as_str()).collect();
        format!("it has no context {name:?}; choose one of {known:?} with --context")
    })?;
    let cluster =
        file.clusters.iter().find(|named| named.name == chosen.cluster).and_then(|c| c.cluster.as_ref());
    ensure!(
        cluster.is_none_or(|cluster| cluster.proxy_url.as_deref().unwrap_or_default().is_empty()),
        "its cluster has a proxy-url, and the gate only connects directly"
    );
    let options = KubeConfigOptions { context: Some(name), ..KubeConfigOptions::default() };
    kube::Config::from_custom_kubeconfig(file, &options).await.map_err(|error| anyhow!("{error}"))
}

/// The CA's PEM and a fresh serving certificate. The CA is kept, so that running clients outlive a restart.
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
pub(crate) fn write(path: &Path, cluster: Value, user: Value, namespace: &str) -> anyhow::Result<()> {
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
