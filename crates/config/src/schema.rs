//! The config file as it is written. `docs/reference/configuration.md` explains each key.

use std::{
    net::{IpAddr, SocketAddr},
    num::NonZeroU16,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Deserializer};
use wire::{ClusterName, ShardKind, ShardName, WorkspacePath};

use crate::{
    DEFAULT_ADMIN_ADDRESS, MigrationSettings, Wildcards,
    limits::{Limits, ShutdownSettings},
};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct File {
    #[serde(rename = "version")]
    _version: crate::Version1,
    pub(super) workers: Option<NonZeroU16>,
    pub(super) listen: Listen,
    #[serde(default, deserialize_with = "or_default")]
    pub(super) admin: Admin,
    #[serde(default, deserialize_with = "or_default")]
    pub(super) authentication: Authentication,
    pub(super) shards: Vec<Shard>,
    #[serde(default, deserialize_with = "or_default")]
    pub(super) clusters: Vec<Cluster>,
    pub(super) default_cluster: Option<ClusterName>,
    #[serde(default, deserialize_with = "or_default")]
    pub(super) migration: MigrationSettings,
    #[serde(default, deserialize_with = "or_default")]
    pub(super) faults: Faults,
    #[serde(default, deserialize_with = "or_default")]
    pub(super) state: State,
    pub(super) kcp: Option<Kcp>,
    #[serde(default, deserialize_with = "or_default")]
    pub(super) limits: Limits,
    #[serde(default, deserialize_with = "or_default")]
    pub(super) shutdown: ShutdownSettings,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Kcp {
    pub(super) kubeconfig: PathBuf,
    pub(super) identity_hash: Option<String>,
    pub(super) shard: Option<ShardName>,
    #[serde(default, with = "wire::duration::optional")]
    pub(super) hold: Option<Duration>,
    pub(super) wildcards: Option<Wildcards>,
    #[serde(default, deserialize_with = "or_default")]
    pub(super) gates: Vec<KcpGate>,
    #[serde(default, deserialize_with = "or_default")]
    pub(super) shards_without_gate: Vec<ShardName>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct KcpGate {
    pub(super) shard: ShardName,
    pub(super) url: String,
    pub(super) ca_file: Option<PathBuf>,
    pub(super) server_name: Option<String>,
    pub(super) etcd: Option<Etcd>,
    pub(super) admin: Option<KcpGateAdmin>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct KcpGateAdmin {
    pub(super) url: String,
    pub(super) token_file: PathBuf,
    pub(super) ca_file: Option<PathBuf>,
}

/// Reads null as the default, because a section whose every line is commented out is null.
fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(section: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(section)?.unwrap_or_default())
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Address(pub(super) SocketAddr);

/// Only `admin.address` may be left out.
impl Default for Address {
    fn default() -> Self {
        Self(DEFAULT_ADMIN_ADDRESS)
    }
}

impl TryFrom<String> for Address {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let hint = "give an IP address and a port, such as 127.0.0.1:8443 or 0.0.0.0:8443";
        text.parse().map(Self).map_err(|_| format!("{text:?} is not an address to listen on; {hint}"))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Listen {
    pub(super) address: Address,
    pub(super) cert_file: Option<PathBuf>,
    pub(super) key_file: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Admin {
    pub(super) address: Address,
    pub(super) cert_file: Option<PathBuf>,
    pub(super) key_file: Option<PathBuf>,
    pub(super) token_file: Option<PathBuf>,
    pub(super) read_token_file: Option<PathBuf>,
    #[serde(rename = "clientCAFile")]
    pub(super) client_ca_file: Option<PathBuf>,
    #[serde(deserialize_with = "or_default")]
    pub(super) operators: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    pub(super) viewers: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Authentication {
    #[serde(rename = "clientCAFile")]
    pub(super) client_ca_file: Option<PathBuf>,
    pub(super) request_header: Option<RequestHeader>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct RequestHeader {
    #[serde(rename = "clientCAFile")]
    pub(super) client_ca_file: PathBuf,
    #[serde(default)]
    pub(super) allowed_names: Vec<String>,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Shard {
    pub(super) name: ShardName,
    #[serde(default)]
    pub(super) kind: ShardKind,
    pub(super) url: Option<String>,
    pub(super) urls: Option<Vec<String>>,
    pub(super) ca_file: Option<PathBuf>,
    pub(super) server_name: Option<String>,
    pub(super) proxy_client: Option<KeyPair>,
    pub(super) lookup_kubeconfig: Option<PathBuf>,
    pub(super) etcd: Option<Etcd>,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Etcd {
    pub(super) endpoints: Vec<String>,
    pub(super) prefix: Option<String>,
    pub(super) ca_file: Option<PathBuf>,
    pub(super) cert_file: Option<PathBuf>,
    pub(super) key_file: Option<PathBuf>,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct KeyPair {
    pub(super) cert_file: PathBuf,
    pub(super) key_file: PathBuf,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Cluster {
    pub(super) name: ClusterName,
    pub(super) shard: Option<ShardName>,
    #[serde(default)]
    pub(super) paths: Vec<WorkspacePath>,
    #[serde(default, deserialize_with = "or_default")]
    pub(super) hosts: Vec<Host>,
    pub(super) listen: Option<Address>,
    pub(super) cert_file: Option<PathBuf>,
    pub(super) key_file: Option<PathBuf>,
    #[serde(rename = "clientCAFile")]
    pub(super) client_ca_file: Option<PathBuf>,
    pub(super) request_header: Option<RequestHeader>,
}

/// A DNS name or an IP address, as `wire::host::normalized` spells it.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Host(pub(super) String);

impl TryFrom<String> for Host {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let host = wire::host::normalized(&text);
        let is_valid = host.parse::<IpAddr>().is_ok() || host.split('.').all(wire::is_dns_label);
        is_valid.then(|| Self(host.into())).ok_or_else(|| {
            format!("{text:?} is not a host; give a DNS name or an IP address, without a scheme, a port or a wildcard")
        })
    }
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Faults {
    pub(super) enabled: bool,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct State {
    pub(super) dir: Option<PathBuf>,
    /// `Some` even if the section is null, so that an empty section does not turn a replica into a standalone gate.
    #[serde(deserialize_with = "present")]
    pub(super) kubernetes: Option<Kubernetes>,
}

fn present<'de, D: Deserializer<'de>>(section: D) -> Result<Option<Kubernetes>, D::Error> {
    or_default(section).map(Some)
}

impl State {
    pub(super) fn dir(&self) -> &Path {
        self.dir.as_deref().unwrap_or(Path::new("state"))
    }
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Kubernetes {
    pub(super) kubeconfig: Option<PathBuf>,
    pub(super) namespace: Option<String>,
    pub(super) name: Option<String>,
    pub(super) replica: Option<String>,
    pub(super) advertise: Option<String>,
    #[serde(rename = "peerCAFile")]
    pub(super) peer_ca_file: Option<PathBuf>,
    pub(super) peer_server_name: Option<String>,
    #[serde(with = "wire::duration::optional")]
    pub(super) keep_ended: Option<Duration>,
    pub(super) out_of_touch_timeout: Option<TimeOrOff>,
}

/// A duration, or `None` for `off`.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct TimeOrOff(pub(super) Option<Duration>);

impl<'de> Deserialize<'de> for TimeOrOff {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match serde_json::Value::deserialize(deserializer)? {
            // YAML 1.1, and so Helm, reads a bare `off` as false.
            serde_json::Value::Bool(false) => Ok(Self(None)),
            serde_json::Value::String(text) if text == "off" => Ok(Self(None)),
            other => wire::duration::parse(other.as_str().unwrap_or(&other.to_string()))
                .map(|time| Self(Some(time)))
                .map_err(|cause| serde::de::Error::custom(format!("{cause}, or `off`"))),
        }
    }
}
