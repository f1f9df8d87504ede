//! The keys by which an entry of `clusters` has its own hosts, address, serving certificate and CAs.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    path::PathBuf,
    sync::Arc,
};

use transport::http::tls::{KeyPair, ServerIdentity, ServerTls};
use wire::{ClusterName, ShardKind};

use crate::{
    ClientTrust, Topology, Trust, authentication,
    resolve::{self, Key},
    schema,
};

#[derive(Clone)]
pub struct Tenant {
    hosts: Vec<String>,
    /// `None` presents the certificate of `listen`.
    pair: Option<KeyPair>,
    /// `None` takes the gate's `authentication`.
    trust: Option<Arc<ClientTrust>>,
}

/// The certificates and CAs that clients meet.
#[derive(Clone)]
pub struct ClientTls {
    pub pair: Option<KeyPair>,
    pub trust: Arc<ClientTrust>,
    pub tenants: BTreeMap<ClusterName, Tenant>,
}

impl ClientTls {
    pub fn tls(&self) -> Option<ServerTls> {
        let pair = self.pair.as_ref()?;
        // A client may reach a tenant by the prefix `/clusters/`. The handshake then names no CA, so that it gives none away.
        let has_tenants_with_trust = self.tenants.values().any(|tenant| tenant.trust.is_some());
        let authorities = if has_tenants_with_trust { Some(Vec::new()) } else { self.trust.authorities() };
        let mut tls = ServerTls::new(ServerIdentity::new(pair.clone(), authorities));
        for (name, tenant) in &self.tenants {
            let authorities = tenant.trust.as_ref().unwrap_or(&self.trust).authorities();
            let identity = ServerIdentity::new(tenant.pair.as_ref().unwrap_or(pair).clone(), authorities);
            tls.add_tenant(name.as_str(), &tenant.hosts, identity);
        }
        Some(tls)
    }

    pub fn trust(&self) -> Trust {
        let own =
            self.tenants.iter().filter_map(|(name, tenant)| Some((name.clone(), tenant.trust.clone()?)));
        Trust { by_cluster: own.collect(), others: self.trust.clone() }
    }
}

impl schema::Cluster {
    pub(super) fn is_tenant(&self) -> bool {
        !self.hosts.is_empty() || self.listen.is_some() || self.files().next().is_some()
    }

    fn has_trust(&self) -> bool {
        self.client_ca_file.is_some() || self.request_header.is_some()
    }

    pub(super) fn files(&self) -> impl Iterator<Item = &PathBuf> {
        let front_proxy = self.request_header.as_ref().map(|section| &section.client_ca_file);
        [&self.cert_file, &self.key_file, &self.client_ca_file].into_iter().flatten().chain(front_proxy)
    }
}

/// Adds the clusters' hosts and addresses to `topology`.
pub(super) fn add_places(root: &Key<'_>, file: &schema::File, topology: &mut Topology) -> anyhow::Result<()> {
    let mut addresses = HashSet::from([file.listen.address.0, file.admin.address.0]);
    for (index, cluster) in file.clusters.iter().enumerate().filter(|(_, cluster)| cluster.is_tenant()) {
        let key = root.child("clusters").item(index);
        let name = &cluster.name;
        key.ensure(topology.shards[topology.clusters[name].shard.0].1 == ShardKind::Kubernetes, {
            "hosts, an address and certificates are only for a cluster on a shard of `kind: kubernetes`; kcp has one of each"
        })?;
        for (index, host) in cluster.hosts.iter().enumerate() {
            if let Some(other) =
                topology.hosts.insert(host.0.clone(), name.clone()).filter(|other| other != name)
            {
                return Err(key.child("hosts").item(index).error(format!(
                    "this is already a host of cluster \"{other}\"; if both need it, as for Pods, give each cluster a `listen` instead"
                )));
            }
        }
        if let Some(schema::Address(address)) = cluster.listen {
            key.child("listen").ensure(
                address.port() != 0 && addresses.insert(address),
                "give this cluster an address and port of its own",
            )?;
            topology.listeners.insert(name.clone(), address);
        }
    }
    Ok(())
}

pub(super) fn read(root: &Key<'_>, file: &schema::File, index: usize) -> anyhow::Result<Tenant> {
    let key = root.child("clusters").item(index);
    let cluster = &file.clusters[index];
    let is_exposed = cluster.listen.is_some_and(|address| !address.0.ip().is_loopback());
    key.ensure(file.listen.cert_file.is_some() || !(is_exposed || cluster.files().next().is_some()), {
        "this cluster needs TLS; give `listen` a certFile and a keyFile too, for clients that name no cluster's host"
    })?;
    let pair = resolve::optional_pair(&key, (&cluster.cert_file, &cluster.key_file))?;
    key.child("certFile")
        .ensure(pair.is_none() || !cluster.hosts.is_empty() || cluster.listen.is_some(), {
            "no client would get this certificate; give the cluster `hosts` or `listen`"
        })?;
    let trust =
        authentication::trust(&key, cluster.client_ca_file.as_deref(), cluster.request_header.as_ref())?;
    let hosts = cluster.hosts.iter().map(|host| host.0.clone()).collect();
    Ok(Tenant { hosts, pair, trust: cluster.has_trust().then(|| trust.into()) })
}

/// Refuses a gate-wide CA whose users would be admitted to the clusters of several servers. Each server trusts the gate,
/// so none would notice.
pub(super) fn check_isolation(
    root: &Key<'_>,
    file: &schema::File,
    topology: &Topology,
) -> anyhow::Result<()> {
    let shards = topology.clusters.values().map(|cluster| cluster.shard.0);
    let plain =
        BTreeSet::from_iter(shards.filter(|shard| topology.shards[*shard].1 == ShardKind::Kubernetes));
    let schema::Authentication { client_ca_file, request_header } = &file.authentication;
    for (name, is_set) in
        [("clientCAFile", client_ca_file.is_some()), ("requestHeader", request_header.is_some())]
    {
        root.child("authentication").child(name).ensure(!is_set || plain.len() < 2, format_args!(
            "with clusters on several shards, a certificate from this CA would count in all of them; move `{name}` to each \
             entry of `clusters` in which it should count"
        ))?;
    }
    Ok(())
}

/// For each shard, whether clients' certificates may count there, so that it needs a `proxyClient`. A shard on which no
/// cluster is declared may get any.
pub(super) fn shards_with_certificates(file: &schema::File, topology: &Topology) -> Vec<bool> {
    let is_gate_wide =
        file.authentication.client_ca_file.is_some() || file.authentication.request_header.is_some();
    let mut declared = vec![None; file.shards.len()];
    for cluster in &file.clusters {
        *declared[topology.clusters[&cluster.name].shard.0].get_or_insert(false) |= cluster.has_trust();
    }
    let is_in_any = declared.contains(&Some(true));
    declared.into_iter().map(|has_trust| is_gate_wide || has_trust.unwrap_or(is_in_any)).collect()
}
