//! The keys of the config that the mover's commands use. A serving gate checks their form, and needs none of their
//! files.

use std::path::{Path, PathBuf};

use transport::{
    http::{
        connect::{Connector, Origin},
        tls::{self, Authorities},
    },
    kubeconfig::KubeconfigSource,
};
use wire::{ShardKind, ShardName};

use crate::{
    Document, Topology,
    resolve::{self, Key},
    schema,
};

/// How to reach the etcd behind a shard.
pub struct EtcdAccess {
    pub endpoints: Vec<Connector>,
    /// The API server's `--etcd-prefix`, normalized to begin and end with a slash.
    pub prefix: String,
}

/// A gate's config, as the mover reads it. Only the files of the shards in question are opened, so the mover needs no
/// access to the gate's own private keys.
pub struct StorageConfig {
    document: Document,
    file: schema::File,
    pub topology: Topology,
}

impl StorageConfig {
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let document = Document::read(path)?;
        let file: schema::File = document.parse_version_1()?;
        let topology = resolve::topology(&Key::root(&document), &file)?;
        Ok(Self { document, file, topology })
    }

    fn shard(&self, name: &ShardName) -> anyhow::Result<(Key<'_>, &schema::Shard)> {
        let shards = Key::root(&self.document).child("shards");
        let missing =
            || shards.error(format!("there is no shard \"{name}\", only {}", self.topology.shard_names()));
        let index = self.topology.shard_id(name).ok_or_else(missing)?.0;
        let key = shards.item(index);
        let shard = &self.file.shards[index];
        key.ensure(shard.kind == ShardKind::Kubernetes, {
            "this command needs a shard of `kind: kubernetes`; on kcp, use `shardgate move` with --kubeconfig"
        })?;
        Ok((key, shard))
    }

    pub fn etcd(&self, name: &ShardName) -> anyhow::Result<EtcdAccess> {
        let (key, shard) = self.shard(name)?;
        let missing =
            || key.error("give this shard `etcd: {endpoints: [...]}`, as in its API server's --etcd-servers");
        access(&key.child("etcd"), shard.etcd.as_ref().ok_or_else(missing)?)
    }

    /// The etcd of a kcp shard, if `kcp.gates` names it.
    pub fn kcp_etcd(&self, name: &ShardName) -> anyhow::Result<Option<EtcdAccess>> {
        let gate = self
            .file
            .kcp
            .iter()
            .flat_map(|kcp| kcp.gates.iter().enumerate())
            .find(|(_, gate)| gate.shard == *name);
        let Some((index, schema::KcpGate { etcd: Some(etcd), .. })) = gate else { return Ok(None) };
        access(&Key::root(&self.document).child("kcp.gates").item(index).child("etcd"), etcd).map(Some)
    }

    pub fn kubeconfig(&self, name: &ShardName) -> anyhow::Result<KubeconfigSource> {
        let (key, shard) = self.shard(name)?;
        let missing = || {
            key.error(
                "give this shard a `lookupKubeconfig`, for its API server and a user who may get and list everything",
            )
        };
        let file = shard.lookup_kubeconfig.as_ref().ok_or_else(missing)?;
        key.child("lookupKubeconfig").read(file, KubeconfigSource::checked)
    }
}

fn access(key: &Key<'_>, etcd: &schema::Etcd) -> anyhow::Result<EtcdAccess> {
    let origins = endpoints(key, etcd)?;
    let trusted =
        etcd.ca_file.as_deref().map(|file| key.child("caFile").read(file, Authorities::read)).transpose()?;
    let files = etcd.cert_file.as_deref().zip(etcd.key_file.as_deref());
    let pair = files.map(|(cert_file, key_file)| key.key_pair(cert_file, key_file)).transpose()?;
    let connector = |(origin, socket): (Origin, Option<PathBuf>)| {
        let tls = || tls::client_config(trusted.clone(), pair.clone());
        let connector = Connector::new(origin, None, tls).map_err(|cause| key.error(cause))?;
        anyhow::Ok(match socket {
            Some(path) => connector.over_socket(path),
            None => connector,
        })
    };
    let endpoints = origins.into_iter().map(connector).collect::<Result<_, _>>()?;
    Ok(EtcdAccess { endpoints, prefix: normalized(etcd.prefix.as_deref().unwrap_or("/registry")) })
}

/// Checks a shard's `etcd` section without opening a file.
pub(super) fn check(key: &Key<'_>, shard: &schema::Shard) -> anyhow::Result<()> {
    let Some(etcd) = &shard.etcd else { return Ok(()) };
    let key = key.child("etcd");
    key.ensure(
        shard.kind == ShardKind::Kubernetes,
        "only for a shard of `kind: kubernetes`; a kcp shard's goes under `kcp.gates`",
    )?;
    endpoints(&key, etcd).map(drop)
}

/// Each endpoint's URL, and its Unix socket if it has one. On a socket, the server's name is `localhost`.
pub(super) fn endpoints(
    key: &Key<'_>,
    etcd: &schema::Etcd,
) -> anyhow::Result<Vec<(Origin, Option<PathBuf>)>> {
    key.child("endpoints")
        .ensure(!etcd.endpoints.is_empty(), "give at least one URL, such as https://host:2379")?;
    key.ensure(
        etcd.cert_file.is_some() == etcd.key_file.is_some(),
        "give both certFile and keyFile, or neither",
    )?;
    let parse = |(index, url): (usize, &String)| {
        let key = key.child("endpoints").item(index);
        let (url, socket) = match url.split_once("://") {
            Some(("unix", path)) => ("http://localhost", Some(key.path_to(path.as_ref()))),
            Some(("unixs", path)) => ("https://localhost", Some(key.path_to(path.as_ref()))),
            _ => (url.as_str(), None),
        };
        let origin: Origin = url
            .parse()
            .map_err(|cause: anyhow::Error| key.error(cause.to_string().replace(":6443", ":2379")))?;
        key.ensure(!origin.has_base_path(), "an endpoint has no path; the keys' prefix goes under `prefix`")?;
        key.ensure(origin.is_tls() || (etcd.ca_file.is_none() && etcd.cert_file.is_none()), {
            "caFile and certFile need an https or unixs URL"
        })?;
        Ok((origin, socket))
    };
    etcd.endpoints.iter().enumerate().map(parse).collect()
}

/// The API server reads `--etcd-prefix` as a path, so its outer slashes make no difference.
fn normalized(prefix: &str) -> String {
    prefix.split('/').filter(|part| !part.is_empty()).fold("/".into(), |path, part| format!("{path}{part}/"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_prefix_is_read_as_the_api_server_reads_it() {
        for (prefix, expected) in [
            ("/registry", "/registry/"),
            ("registry/", "/registry/"),
            ("//a//b", "/a/b/"),
            ("/", "/"),
            ("", "/"),
        ] {
            assert_eq!(super::normalized(prefix), expected);
        }
    }
}
