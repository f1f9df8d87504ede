//! The `kcp` section of the config.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use serde::Deserialize;
use transport::{
    http::{
        connect::{Connector, Origin},
        tls::{self, Authorities},
    },
    kubeconfig::KubeconfigSource,
    secret::Token,
};
use wire::{ShardKind, ShardName};

use crate::{ShardConfig, resolve::Key, schema, shard, storage};

pub struct KcpSettings {
    pub kubeconfig: KubeconfigSource,
    /// The kubeconfig's server, when the gate started.
    pub server: String,
    pub identity_hash: Option<String>,
    /// kcp's name for the gate's own shard.
    pub shard: ShardName,
    pub hold: Duration,
    pub wildcards: Wildcards,
    /// The other shards' gates, each configured like a shard and named after its shard.
    pub gates: Vec<ShardConfig>,
    pub shards_without_gate: Vec<ShardName>,
    pub gate_admins: BTreeMap<ShardName, GateAdmin>,
}

/// The admin API of another shard's gate.
#[derive(Clone)]
pub struct GateAdmin {
    origin: Origin,
    token_file: PathBuf,
    ca_file: Option<PathBuf>,
}

impl GateAdmin {
    /// Reads the token and the CA. Only reports call this API, so the files are read each time and need no reload.
    pub fn read_files(&self) -> anyhow::Result<(Connector, Token)> {
        let tls = || tls::client_config(self.ca_file.as_deref().map(Authorities::read).transpose()?, None);
        Ok((Connector::new(self.origin.clone(), None, tls)?, Token::read(&self.token_file)?))
    }
}

/// What happens to wildcard lists and watches after a move from or to the gate's shard.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Wildcards {
    #[default]
    Relist,
    Leave,
}

pub(super) fn resolve(root: &Key<'_>, file: &schema::File) -> anyhow::Result<Option<KcpSettings>> {
    let Some(kcp @ schema::Kcp { kubeconfig, identity_hash, .. }) = &file.kcp else { return Ok(None) };
    let key = root.child("kcp");
    key.ensure(
        file.shards.len() == 1,
        "kcp moves the route, so a gate that follows it has exactly one shard",
    )?;
    let is_hash =
        identity_hash.iter().all(|hash| !hash.is_empty() && hash.bytes().all(|b| b.is_ascii_hexdigit()));
    key.child("identityHash")
        .ensure(is_hash, "give status.identityHash of root's APIExport migration.kcp.io")?;
    let kubeconfig = key.child("kubeconfig").read(kubeconfig, KubeconfigSource::checked)?;
    let shard = kcp.shard.as_ref().unwrap_or(&file.shards[0].name);
    for (index, name) in kcp.shards_without_gate.iter().enumerate() {
        let has_gate = kcp.gates.iter().any(|gate| gate.shard == *name);
        key.child("shardsWithoutGate")
            .item(index)
            .ensure(!has_gate, "this shard has a gate under kcp.gates")?;
    }
    Ok(Some(KcpSettings {
        server: kubeconfig.server().unwrap_or_default(),
        kubeconfig,
        identity_hash: identity_hash.clone(),
        shard: shard.clone(),
        hold: kcp.hold.unwrap_or_default(),
        wildcards: kcp.wildcards.unwrap_or_default(),
        gates: gates(root, file)?,
        shards_without_gate: kcp.shards_without_gate.clone(),
        gate_admins: gate_admins(&key.child("gates"), &kcp.gates, shard)?,
    }))
}

fn gate_admins(
    list: &Key<'_>,
    gates: &[schema::KcpGate],
    own: &ShardName,
) -> anyhow::Result<BTreeMap<ShardName, GateAdmin>> {
    let mut admins = BTreeMap::new();
    for (index, gate) in gates.iter().enumerate().filter(|(_, gate)| gate.shard != *own) {
        let Some(schema::KcpGateAdmin { url, token_file, ca_file }) = &gate.admin else { continue };
        let key = list.item(index).child("admin");
        let admin = GateAdmin {
            origin: url.parse().map_err(|cause| key.child("url").error(cause))?,
            token_file: key.path_to(token_file),
            ca_file: ca_file.as_ref().or(gate.ca_file.as_ref()).map(|file| key.path_to(file)),
        };
        key.child("caFile")
            .ensure(admin.origin.is_tls() || ca_file.is_none(), "a caFile needs an https URL")?;
        admin.read_files().map_err(|cause| key.error(format!("{cause:#}")))?;
        admins.insert(gate.shard.clone(), admin);
    }
    Ok(admins)
}

/// Resolves `kcp.gates`, without the gate's own shard, so that all gates can share one list.
pub(super) fn gates(root: &Key<'_>, file: &schema::File) -> anyhow::Result<Vec<ShardConfig>> {
    let (Some(kcp), [own]) = (&file.kcp, file.shards.as_slice()) else { return Ok(Vec::new()) };
    let mut gates = Vec::new();
    for (index, gate) in kcp.gates.iter().enumerate() {
        let key = root.child("kcp.gates").item(index);
        let is_new = kcp.gates[..index].iter().all(|earlier| earlier.shard != gate.shard);
        key.child("shard")
            .ensure(is_new, format_args!("two gates are given for shard \"{}\"", gate.shard))?;
        gate.etcd.as_ref().map(|etcd| storage::endpoints(&key.child("etcd"), etcd)).transpose()?;
        if gate.shard == *kcp.shard.as_ref().unwrap_or(&own.name) {
            continue;
        }
        let as_shard = schema::Shard {
            name: gate.shard.clone(),
            kind: ShardKind::Kcp,
            url: Some(gate.url.clone()),
            urls: None,
            ca_file: gate.ca_file.clone(),
            server_name: gate.server_name.clone(),
            proxy_client: own.proxy_client.clone(),
            lookup_kubeconfig: None,
            etcd: None,
        };
        gates.push(shard::resolve(&key, &as_shard, false)?);
    }
    Ok(gates)
}
