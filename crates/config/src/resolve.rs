//! Checks what the schema cannot, and reads the files that the config names.

use std::{
    collections::{BTreeMap, HashMap},
    fmt::Display,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use transport::{
    http::tls::{self, KeyPair},
    kubeconfig::KubeconfigSource,
    secret::Token,
};
use wire::ShardKind;

use crate::{
    ADMIN_TOKEN_FILE, Authentication, ClientTls, Config, DeclaredCluster, Document, ListenerConfig,
    Listeners, ShardId, Topology, admin, authentication, file::AdminTls, kcp, replicas, schema, shard,
    tenant,
};

pub(super) fn resolve(root: &Key<'_>, file: &schema::File) -> anyhow::Result<(Config, Listeners)> {
    let lookups = lookups(root, file)?;
    let kcp = kcp::resolve(root, file)?;
    let topology = Topology { has_lookup: !lookups.is_empty(), ..topology(root, file)? };
    tenant::check_isolation(root, file, &topology)?;
    let trust = authentication::gate_wide(root, file)?;
    let asserts = tenant::shards_with_certificates(file, &topology);
    let listen = &file.listen;
    let admin = &file.admin;
    root.child("authentication").ensure(trust.authorities().is_none() || listen.cert_file.is_some(), {
        "client certificates need TLS; give `listen` a certFile and a keyFile"
    })?;
    root.child("admin.address")
        .ensure(admin.address.0.port() == 0 || admin.address.0 != listen.address.0, {
            "the same as listen.address; give the admin API its own port"
        })?;
    for (index, group) in file.migration.bypass_groups.iter().enumerate() {
        let is_a_group = !group.is_empty() && group != "system:unauthenticated";
        root.child("migration.bypassGroups")
            .item(index)
            .ensure(is_a_group, "name a group of authenticated users")?;
    }
    for (key, duration) in file.limits.durations() {
        root.child("limits").child(key).ensure(!duration.is_zero(), "give a time above zero")?;
    }
    root.child("shutdown.timeout").ensure(file.shutdown.timeout.as_secs() > 0, "give at least 1s")?;
    root.child("shutdown.delay")
        .ensure(file.shutdown.delay.is_none_or(|delay| delay <= file.shutdown.timeout / 2), {
            "shutdown.timeout includes it, and must be at least twice as long"
        })?;
    let admin_certificates = admin::certificates(root, admin)?;
    let tenants = file.clusters.iter().enumerate().filter(|(_, cluster)| cluster.is_tenant());
    let tenants =
        tenants.map(|(index, cluster)| Ok((cluster.name.clone(), tenant::read(root, file, index)?)));
    let listeners = Listeners {
        clients: ClientTls {
            pair: listen_pair(root, file)?,
            trust: trust.into(),
            tenants: tenants.collect::<anyhow::Result<_>>()?,
        },
        admin: AdminTls {
            pair: admin_pair(root, file)?,
            client_authorities: admin_certificates.authorities.clone(),
        },
    };
    let admin_token = admin
        .token_file
        .as_deref()
        .map(|file| root.child("admin.tokenFile").read(file, Token::read))
        .transpose()?;
    let generated = || Token::read(&root.document.path_to(&file.state.dir().join(ADMIN_TOKEN_FILE))).ok();
    let read_token = match admin.read_token_file {
        Some(_) => admin::read_token(root, admin, admin_token.clone().or_else(generated).as_ref())?,
        None => None,
    };
    let shards = file.shards.iter().enumerate();
    let config = Config {
        workers: file.workers.map(|workers| workers.get().into()),
        listen: ListenerConfig { address: listen.address.0, tls: listeners.clients.tls() },
        admin: ListenerConfig { address: admin.address.0, tls: listeners.admin.tls() },
        admin_token,
        read_token,
        admin_certificates,
        authentication: Authentication::Relay(listeners.clients.trust()),
        shards: shards
            .map(|(i, entry)| shard::resolve(&root.child("shards").item(i), entry, asserts[i]))
            .collect::<Result<_, _>>()?,
        topology,
        replica: replicas::resolve(root, file)?,
        state_dir: root.document.path_to(file.state.dir()),
        migration: file.migration.clone(),
        faults: file.faults.enabled,

        lookups,
        kcp,
        limits: file.limits,
        stopping: file.shutdown,
        config_file: None,
    };
    Ok((config, listeners))
}

/// A key of the config, such as `shards[0].url`, for errors that name it and its line.
pub(super) struct Key<'a> {
    document: &'a Document,
    name: String,
}

impl<'a> Key<'a> {
    pub(super) fn root(document: &'a Document) -> Self {
        Self { document, name: String::new() }
    }

    pub(super) fn child(&self, name: &str) -> Self {
        Self { document: self.document, name: format!("{}.{name}", self.name).trim_start_matches('.').into() }
    }

    pub(super) fn item(&self, index: usize) -> Self {
        Self { document: self.document, name: format!("{}[{index}]", self.name) }
    }

    pub(super) fn error(&self, cause: impl Display) -> anyhow::Error {
        self.document.error(&self.name, cause)
    }

    pub(super) fn ensure(&self, holds: bool, cause: impl Display) -> anyhow::Result<()> {
        if holds { Ok(()) } else { Err(self.error(cause)) }
    }

    pub(super) fn path_to(&self, file: &Path) -> PathBuf {
        self.document.path_to(file)
    }

    /// Reads the file that this key names, and reports a failure at this key.
    pub(super) fn read<T>(
        &self,
        file: &Path,
        read: impl FnOnce(&Path) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        read(&self.path_to(file)).map_err(|cause| self.error(cause))
    }

    pub(super) fn key_pair(&self, cert_file: &Path, key_file: &Path) -> anyhow::Result<KeyPair> {
        let chain = self.child("certFile").read(cert_file, tls::read_certificates)?;
        self.child("keyFile").read(key_file, |key_file| KeyPair::read(chain, key_file))
    }
}

pub(super) fn listen_pair(root: &Key<'_>, file: &schema::File) -> anyhow::Result<Option<KeyPair>> {
    let schema::Listen { address, cert_file, key_file } = &file.listen;
    serving_pair(&root.child("listen"), address.0, (cert_file, key_file))
}

pub(super) fn admin_pair(root: &Key<'_>, file: &schema::File) -> anyhow::Result<Option<KeyPair>> {
    let schema::Admin { address, cert_file, key_file, .. } = &file.admin;
    serving_pair(&root.child("admin"), address.0, (cert_file, key_file))
}

fn serving_pair(
    key: &Key<'_>,
    address: SocketAddr,
    files: (&Option<PathBuf>, &Option<PathBuf>),
) -> anyhow::Result<Option<KeyPair>> {
    let pair = optional_pair(key, files)?;
    let fix = "add certFile and keyFile (`shardgate certs` makes some), or listen on 127.0.0.1";
    key.child("address").ensure(
        pair.is_some() || address.ip().is_loopback(),
        format_args!("{address} is not loopback, so it needs TLS; {fix}"),
    )?;
    Ok(pair)
}

pub(super) fn optional_pair(
    key: &Key<'_>,
    files: (&Option<PathBuf>, &Option<PathBuf>),
) -> anyhow::Result<Option<KeyPair>> {
    match files {
        (Some(cert_file), Some(key_file)) => key.key_pair(cert_file, key_file).map(Some),
        (None, None) => Ok(None),
        (Some(_), None) => Err(key.child("certFile").error("a certFile needs a keyFile")),
        (None, Some(_)) => Err(key.child("keyFile").error("a keyFile needs a certFile")),
    }
}

fn lookups(root: &Key<'_>, file: &schema::File) -> anyhow::Result<Vec<KubeconfigSource>> {
    let mut sources = Vec::new();
    for (index, shard) in file.shards.iter().enumerate() {
        // A plain API server has no workspace paths to look up.
        let Some(kubeconfig) = shard.lookup_kubeconfig.as_ref().filter(|_| shard.kind == ShardKind::Kcp)
        else {
            continue;
        };
        let key = root.child("shards").item(index).child("lookupKubeconfig");

        sources.push(key.read(kubeconfig, KubeconfigSource::checked)?);
    }
    Ok(sources)
}

pub(super) fn topology(root: &Key<'_>, file: &schema::File) -> anyhow::Result<Topology> {
    root.child("shards").ensure(!file.shards.is_empty(), "declare at least one shard")?;
    let mut shards = Vec::new();
    for (index, schema::Shard { name, kind, .. }) in file.shards.iter().enumerate() {
        let is_new = shards.iter().all(|(other, _)| other != name);
        root.child("shards")
            .item(index)
            .child("name")
            .ensure(is_new, format_args!("two shards are named \"{name}\""))?;
        shards.push((name.clone(), *kind));
    }
    let known = Topology::new(shards.clone(), BTreeMap::new(), None);
    let mut clusters = BTreeMap::new();
    let mut owners = HashMap::new();
    for (index, schema::Cluster { name, shard, paths, .. }) in file.clusters.iter().enumerate() {
        let key = root.child("clusters").item(index);
        let only_shard = (shards.len() == 1).then_some(ShardId(0));
        let shard = shard.as_ref().map_or(only_shard, |shard| known.shard_id(shard));
        let shard =
            shard.ok_or_else(|| key.child("shard").error(format!("name one of {}", known.shard_names())))?;
        for (index, path) in paths.iter().enumerate() {
            let path = path.with_home_resolved();
            let owner = path.as_name().or_else(|| owners.insert(path, name.clone()));
            if let Some(owner) = owner.filter(|owner| owner != name) {
                return Err(key
                    .child("paths")
                    .item(index)
                    .error(format!("this already names cluster \"{owner}\"")));
            }
        }
        let is_new = clusters.insert(name.clone(), DeclaredCluster { shard, paths: paths.clone() }).is_none();
        key.child("name").ensure(is_new, format_args!("two clusters are named \"{name}\""))?;
    }
    let mut topology = Topology::new(shards, clusters, file.default_cluster.clone());
    tenant::add_places(root, file, &mut topology)?;
    if let Some(name) = &file.default_cluster {
        let key = root.child("defaultCluster");
        key.ensure(topology.shards.iter().any(|(_, kind)| *kind == ShardKind::Kubernetes), {
            "only for shards of `kind: kubernetes`; on kcp a request without a cluster has a meaning of its own"
        })?;
        key.ensure(
            topology.clusters.contains_key(name),
            format_args!("declare \"{name}\" under `clusters`"),
        )?;
    }
    Ok(topology)
}
