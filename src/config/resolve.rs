//! Checks what the schema cannot, and reads the files that the config names.

use std::{
    collections::{BTreeMap, HashMap},
    fmt::Display,
    net::SocketAddr,
    path::Path,
};

use super::{Config, Document, replicas, schema};
use crate::{
    identity::{Authentication, FrontProxy, Trust},
    kcp,
    secret::Token,
    server::Endpoint,
    state::{DeclaredCluster, ShardId, ShardKind, Topology},
    tls::{self, Authorities, KeyPair},
    upstream::{Access, Connector, Origin, Pool, Remote, Shard},
};

pub(super) fn resolve(document: &Document, file: schema::File) -> anyhow::Result<Config> {
    let root = Key { document, name: String::new() };
    let (lookups, kcp) = (lookups(&root, &file)?, follower(&root, &file)?);
    let topology = Topology { has_lookup: !lookups.is_empty(), ..topology(&root, &file)? };
    let (trust, client_authorities) = trust(&root.child("authentication"), &file.authentication)?;
    let asserts = !client_authorities.is_empty();
    let (listen, admin) = (&file.listen, &file.admin);
    root.child("authentication").ensure(!asserts || listen.cert_file.is_some(), {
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
    let listen_files = (listen.cert_file.as_deref(), listen.key_file.as_deref());
    let admin_files = (admin.cert_file.as_deref(), admin.key_file.as_deref());
    let shards = file.shards.iter().enumerate();
    Ok(Config {
        workers: file.workers.map(|workers| workers.get().into()),
        listen: endpoint(&root.child("listen"), listen.address.0, listen_files, &client_authorities)?,
        admin: endpoint(&root.child("admin"), admin.address.0, admin_files, &[])?,
        admin_token: admin
            .token_file
            .as_deref()
            .map(|f| root.child("admin.tokenFile").read(f, Token::read))
            .transpose()?,
        authentication: Authentication::Relay(trust),
        shards: shards
            .map(|(i, entry)| shard(&root.child("shards").item(i), entry, asserts))
            .collect::<Result<_, _>>()?,
        topology,
        replica: replicas::resolve(&root, &file)?,
        state_dir: document.path_to(file.state.dir()),
        migration: file.migration,
        faults: file.faults.enabled,
        log: None,
        lookups,
        kcp,
    })
}

/// A place in the file, to blame.
pub(super) struct Key<'a> {
    document: &'a Document,
    name: String,
}

impl Key<'_> {
    pub(super) fn child(&self, name: &str) -> Self {
        Self { document: self.document, name: format!("{}.{name}", self.name).trim_start_matches('.').into() }
    }

    fn item(&self, index: usize) -> Self {
        Self { document: self.document, name: format!("{}[{index}]", self.name) }
    }

    pub(super) fn error(&self, cause: impl Display) -> anyhow::Error {
        self.document.error(&self.name, cause)
    }

    pub(super) fn ensure(&self, holds: bool, cause: impl Display) -> anyhow::Result<()> {
        if holds { Ok(()) } else { Err(self.error(cause)) }
    }

    pub(super) fn read<T>(
        &self,
        file: &Path,
        read: impl FnOnce(&Path) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        read(&self.document.path_to(file)).map_err(|cause| self.error(cause))
    }

    fn key_pair(&self, cert_file: &Path, key_file: &Path) -> anyhow::Result<KeyPair> {
        let chain = self.child("certFile").read(cert_file, tls::read_certificates)?;
        self.child("keyFile").read(key_file, |key_file| KeyPair::read(chain, key_file))
    }
}

fn endpoint(
    key: &Key<'_>,
    address: SocketAddr,
    files: (Option<&Path>, Option<&Path>),
    client_authorities: &[Authorities],
) -> anyhow::Result<Endpoint> {
    let tls = match files {
        (Some(cert_file), Some(key_file)) => {
            Some(tls::server_config(key.key_pair(cert_file, key_file)?, client_authorities)?)
        }
        (None, None) if address.ip().is_loopback() => None,
        (None, None) => {
            let mend = "add certFile and keyFile (`shardgate certs` makes some), or listen on 127.0.0.1";
            return Err(key
                .child("address")
                .error(format!("{address} is not loopback, so it needs TLS; {mend}")));
        }
        (Some(_), None) => return Err(key.child("certFile").error("a certFile needs a keyFile")),
        (None, Some(_)) => return Err(key.child("keyFile").error("a keyFile needs a certFile")),
    };
    Ok(Endpoint { address, tls })
}

fn trust(key: &Key<'_>, section: &schema::Authentication) -> anyhow::Result<(Trust, Vec<Authorities>)> {
    let mut all = Vec::new();
    let mut verifier = |name: &str, file: &Path| {
        let authorities = key.child(name).read(file, Authorities::read)?;
        all.push(authorities.clone());
        authorities.client_verifier()
    };
    let mut trust = Trust::default();
    if let Some(file) = &section.client_ca_file {
        trust.users = Some(verifier("clientCAFile", file)?);
    }
    if let Some(schema::RequestHeader { client_ca_file, allowed_names }) = &section.request_header {
        let verifier = verifier("requestHeader.clientCAFile", client_ca_file)?;
        trust.front_proxy = Some(FrontProxy { verifier, allowed_names: allowed_names.clone() });
        let is_shared = matches!(all.as_slice(), [users, proxies] if users.overlaps(proxies));
        key.child("requestHeader").ensure(!is_shared || !allowed_names.is_empty(), {
            "users' certificates come from this CA too, so any user could pose as another; set allowedNames"
        })?;
    }
    Ok((trust, all))
}

/// `asserts` says whether the gate accepts identities that only `proxyClient` can pass on.
fn shard(key: &Key<'_>, entry: &schema::Shard, asserts: bool) -> anyhow::Result<Shard> {
    let origin: Origin = entry.url.parse().map_err(|cause| key.child("url").error(cause))?;
    key.child("url").ensure(entry.kind == ShardKind::Kubernetes || !origin.has_base_path(), {
        "a kcp shard's URL has no path, because the gate sends /clusters/<name> itself"
    })?;
    key.child("url")
        .ensure(origin.is_tls() || (entry.ca_file.is_none() && entry.proxy_client.is_none()), {
            "caFile and proxyClient need an https URL"
        })?;
    key.child("proxyClient").ensure(!asserts || entry.proxy_client.is_some(), {
        "missing; with `authentication`, the gate needs a certificate from the shard's \
         --requestheader-client-ca-file to say who is calling"
    })?;
    let trusted =
        entry.ca_file.as_deref().map(|file| key.child("caFile").read(file, Authorities::read)).transpose()?;
    let pool = |pair: Option<KeyPair>| {
        let tls = || tls::client_config(trusted.clone(), pair);
        let connector = Connector::new(origin.clone(), entry.server_name.as_deref(), tls);
        connector.map(|connector| Box::new(Pool::new(connector))).map_err(|cause| key.error(cause))
    };
    let asserting = match &entry.proxy_client {
        Some(files) => {
            Some(pool(Some(key.child("proxyClient").key_pair(&files.cert_file, &files.key_file)?))?)
        }
        None => None,
    };
    let access = Access::Relay { plain: pool(None)?, asserting };
    Ok(Shard::new(entry.name.clone(), entry.kind, origin, access))
}

fn lookups(root: &Key<'_>, file: &schema::File) -> anyhow::Result<Vec<Remote>> {
    let mut remotes = Vec::new();
    for (index, shard) in file.shards.iter().enumerate() {
        let Some(kubeconfig) = &shard.lookup_kubeconfig else { continue };
        let key = root.child("shards").item(index).child("lookupKubeconfig");
        key.ensure(shard.kind == ShardKind::Kcp, "only a shard of `kind: kcp` has workspace paths")?;
        remotes.push(key.read(kubeconfig, Remote::new)?.above_clusters());
    }
    Ok(remotes)
}

fn follower(root: &Key<'_>, file: &schema::File) -> anyhow::Result<Option<kcp::Settings>> {
    let Some(schema::Kcp { kubeconfig, identity_hash }) = &file.kcp else { return Ok(None) };
    let key = root.child("kcp");
    key.ensure(
        file.shards.len() == 1,
        "kcp moves the route, so a gate that follows it has exactly one shard",
    )?;
    let is_hash =
        identity_hash.iter().all(|hash| !hash.is_empty() && hash.bytes().all(|b| b.is_ascii_hexdigit()));
    key.child("identityHash")
        .ensure(is_hash, "give status.identityHash of root's APIExport migration.kcp.io")?;
    let remote = key.child("kubeconfig").read(kubeconfig, Remote::new)?;
    Ok(Some(kcp::Settings { remote, identity_hash: identity_hash.clone() }))
}

fn topology(root: &Key<'_>, file: &schema::File) -> anyhow::Result<Topology> {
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
    let (mut clusters, mut owners) = (BTreeMap::new(), HashMap::new());
    for (index, schema::Cluster { name, shard, paths }) in file.clusters.iter().enumerate() {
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
    let topology = Topology::new(shards, clusters, file.default_cluster.clone());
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
