//! The `kcp` section of the config.

use std::time::Duration;

use serde::Deserialize;

use super::{KubeconfigSource, ShardConfig, ShardKind, resolve::Key, schema, shard, storage};
use crate::kubernetes::ShardName;

pub(crate) struct KcpSettings {
    pub(crate) kubeconfig: KubeconfigSource,
    /// The kubeconfig's server, when the gate started.
    pub(crate) server: String,
    pub(crate) identity_hash: Option<String>,
    /// kcp's name for the gate's own shard.
    pub(crate) shard: ShardName,
    pub(crate) hold: Duration,
    pub(crate) wildcards: Wildcards,
    /// The gates of the other shards. Each is reached as a shard is, and has its shard's name.
    pub(crate) gates: Vec<ShardConfig>,
}

/// What happens to wildcard lists and watches after a move from or to the gate's shard.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Wildcards {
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
    Ok(Some(KcpSettings {
        server: kubeconfig.server().unwrap_or_default(),
        kubeconfig,
        identity_hash: identity_hash.clone(),
        shard: kcp.shard.as_ref().unwrap_or(&file.shards[0].name).clone(),
        hold: kcp.hold.unwrap_or_default(),
        wildcards: kcp.wildcards.unwrap_or_default(),
        gates: gates(root, file)?,
    }))
}

/// Leaves out the entry of the gate's own shard, so that all gates can have the same list.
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
