//! The config file as it was last accepted, from which each certificate, CA or token can be reloaded separately.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use transport::{
    files::ContentHash,
    http::tls::{Authorities, KeyPair, ServerIdentity, ServerTls},
    secret::Token,
};
use wire::{ClusterName, ShardName};

use crate::{
    ADMIN_TOKEN_FILE, AdminCertificates, ClientTls, ClientTrust, Config, Document, PeerTrust, ShardConfig,
    admin, authentication, kcp, replicas,
    resolve::{self, Key},
    schema,
    tenant::{self, Tenant},
};

/// Files that are reloaded together. A bad file in one group does not block the other groups.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum FileGroup {
    Listen,
    Authentication,
    Admin,
    AdminCa,
    AdminToken,
    ReadToken,
    PeerCa,
    /// A cluster's own certificate and CAs.
    Cluster(ClusterName),
    ShardCa(ShardName),
    ProxyClient(ShardName),
    /// The CAs of `kcp.gates`, and the `proxyClient` that is presented to them.
    KcpGates,
}

/// A parsed config file, and the hashes of the files that it names.
pub struct ConfigFile {
    document: Document,
    file: schema::File,
    /// Each group's hash, taken before its files were read so that no change goes unnoticed.
    pub hashes: HashMap<FileGroup, ContentHash>,
}

#[derive(Clone)]
pub struct Listeners {
    pub clients: ClientTls,
    pub admin: AdminTls,
}

#[derive(Clone)]
pub struct AdminTls {
    pub pair: Option<KeyPair>,
    /// The CAs named in the handshake, by which clients choose their certificate.
    pub client_authorities: Option<Authorities>,
}

impl AdminTls {
    pub fn tls(&self) -> Option<ServerTls> {
        Some(ServerTls::new(ServerIdentity::new(
            self.pair.clone()?,
            self.client_authorities.clone().map(|named| vec![named]),
        )))
    }
}

impl ConfigFile {
    pub(crate) fn load(path: &Path) -> anyhow::Result<Config> {
        let document = Document::read(path)?;
        let mut this = Self { file: document.parse_version_1()?, document, hashes: HashMap::new() };
        this.hashes = this.parts().map(|(part, files)| (part, ContentHash::of(&files))).collect();
        let (config, listeners) = resolve::resolve(&this.root(), &this.file)?;
        Ok(Config { config_file: Some((this, listeners)), ..config })
    }

    pub fn path(&self) -> &Path {
        &self.document.path
    }

    fn root(&self) -> Key<'_> {
        Key::root(&self.document)
    }

    fn token_file(&self) -> PathBuf {
        self.file.admin.token_file.clone().unwrap_or_else(|| self.file.state.dir().join(ADMIN_TOKEN_FILE))
    }

    /// Hashes the admin token's file again, so that a token which the gate has just generated is not seen as a change.
    pub fn note_generated_token(&mut self) {
        self.hashes
            .insert(FileGroup::AdminToken, ContentHash::of(&[self.document.path_to(&self.token_file())]));
    }

    pub fn parts(&self) -> impl Iterator<Item = (FileGroup, Vec<PathBuf>)> {
        let schema::File { listen, admin, authentication, shards, clusters, state, kcp, .. } = &self.file;
        let front_proxy =
            authentication.request_header.as_ref().map(|section| section.client_ca_file.clone());
        let peers = state
            .kubernetes
            .as_ref()
            .and_then(|section| section.peer_ca_file.clone().or(admin.cert_file.clone()));
        let own = [
            (FileGroup::Listen, [listen.cert_file.clone(), listen.key_file.clone()]),
            (FileGroup::Authentication, [authentication.client_ca_file.clone(), front_proxy]),
            (FileGroup::Admin, [admin.cert_file.clone(), admin.key_file.clone()]),
            (FileGroup::AdminToken, [Some(self.token_file()), None]),
            (FileGroup::AdminCa, [admin.client_ca_file.clone(), None]),
            (FileGroup::ReadToken, [admin.read_token_file.clone(), None]),
            (FileGroup::PeerCa, [peers, None]),
        ];
        let of_shards = shards.iter().flat_map(|schema::Shard { name, ca_file, proxy_client, .. }| {
            let pair = proxy_client.clone().map(|pair| [Some(pair.cert_file), Some(pair.key_file)]);
            [
                (FileGroup::ShardCa(name.clone()), [ca_file.clone(), None]),
                (FileGroup::ProxyClient(name.clone()), pair.unwrap_or_default()),
            ]
        });
        let of_gates = kcp.iter().filter(|kcp| !kcp.gates.is_empty()).map(|kcp| {
            let pair = shards
                .iter()
                .flat_map(|shard| shard.proxy_client.clone())
                .flat_map(|pair| [Some(pair.cert_file), Some(pair.key_file)]);
            (
                FileGroup::KcpGates,
                Vec::from_iter(kcp.gates.iter().map(|gate| gate.ca_file.clone()).chain(pair)),
            )
        });
        let of_clusters = clusters.iter().filter(|cluster| cluster.files().next().is_some()).map(|cluster| {
            (FileGroup::Cluster(cluster.name.clone()), Vec::from_iter(cluster.files().cloned().map(Some)))
        });
        let all = own
            .into_iter()
            .chain(of_shards)
            .map(|(part, files)| (part, files.to_vec()))
            .chain(of_gates)
            .chain(of_clusters);
        all.map(|(part, files)| {
            (part, files.iter().flatten().map(|file| self.document.path_to(file)).collect())
        })
    }

    pub fn listen_pair(&self) -> anyhow::Result<Option<KeyPair>> {
        resolve::listen_pair(&self.root(), &self.file)
    }

    pub fn admin_pair(&self) -> anyhow::Result<Option<KeyPair>> {
        resolve::admin_pair(&self.root(), &self.file)
    }

    pub fn admin_certificates(&self) -> anyhow::Result<AdminCertificates> {
        admin::certificates(&self.root(), &self.file.admin)
    }

    pub fn read_token(&self, admin_token: &Token) -> anyhow::Result<Option<Token>> {
        admin::read_token(&self.root(), &self.file.admin, Some(admin_token))
    }

    pub fn trust(&self) -> anyhow::Result<ClientTrust> {
        authentication::gate_wide(&self.root(), &self.file)
    }

    pub fn tenant(&self, name: &ClusterName) -> anyhow::Result<Option<Tenant>> {
        let index = self.file.clusters.iter().position(|cluster| cluster.name == *name);
        index.map(|index| tenant::read(&self.root(), &self.file, index)).transpose()
    }

    pub fn admin_token(&self) -> anyhow::Result<Token> {
        self.root().child("admin.tokenFile").read(&self.token_file(), Token::read)
    }

    pub fn peer_trust(&self) -> anyhow::Result<Option<PeerTrust>> {
        let section = self.file.state.kubernetes.as_ref();
        section.map(|section| replicas::trust(&self.root(), &self.file, section)).transpose()
    }

    pub fn kcp_gates(&self) -> anyhow::Result<Vec<ShardConfig>> {
        kcp::gates(&self.root(), &self.file)
    }

    /// Reads a shard's files again, and returns the shard with its index in the config. Without `with_proxy_client`,
    /// only the CA is read.
    pub fn shard(
        &self,
        name: &ShardName,
        with_proxy_client: bool,
    ) -> anyhow::Result<Option<(usize, ShardConfig)>> {
        let Some(index) = self.file.shards.iter().position(|entry| entry.name == *name) else {
            return Ok(None);
        };
        let mut entry = self.file.shards[index].clone();
        entry.proxy_client.take_if(|_| !with_proxy_client);
        let shard = super::shard::resolve(&self.root().child("shards").item(index), &entry, false)?;
        Ok(Some((index, shard)))
    }

    /// Finds this config's shard `index` in `earlier`, and returns its index there if its entry is unchanged.
    pub fn same_shard(&self, index: usize, earlier: &Self) -> Option<usize> {
        earlier.file.shards.iter().position(|entry| *entry == self.file.shards[index])
    }

    /// Whether both configs name the same `lookupKubeconfig` files.
    pub fn has_same_lookups(&self, earlier: &Self) -> bool {
        let lookups = |of: &Self| {
            Vec::from_iter(of.file.shards.iter().filter_map(|shard| shard.lookup_kubeconfig.clone()))
        };
        lookups(self) == lookups(earlier)
    }

    /// Refuses a change that only a restart can make.
    pub fn check_reloadable(&self, earlier: &Self) -> anyhow::Result<()> {
        let new = &self.file;
        let old = &earlier.file;
        let followed = |file: &schema::File| {
            file.kcp.as_ref().map(|kcp| (kcp.kubeconfig.clone(), kcp.identity_hash.clone()))
        };
        for (key, is_same) in [
            ("workers", new.workers == old.workers),
            ("listen.address", new.listen.address == old.listen.address),
            ("listen.certFile", new.listen.cert_file.is_some() == old.listen.cert_file.is_some()),
            ("admin.address", new.admin.address == old.admin.address),
            ("admin.certFile", new.admin.cert_file.is_some() == old.admin.cert_file.is_some()),
            ("faults", new.faults == old.faults),
            ("state", new.state == old.state),
            ("kcp", followed(new) == followed(old)),
            ("limits", new.limits == old.limits),
            ("shutdown", new.shutdown == old.shutdown),
        ] {
            self.root()
                .child(key)
                .ensure(is_same, "this change needs a restart; put it back to reload the rest")?;
        }
        Ok(())
    }
}
