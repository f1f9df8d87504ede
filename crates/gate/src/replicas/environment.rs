//! A replica's name, address and owner: from the config, or else from the Pod's environment.

use std::net::{IpAddr, SocketAddr};

use anyhow::Context;
use config::{ReplicaSettings, check_replica_name};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The configured name, else the Pod's name, else the hostname and the admin port, so that replicas on one host differ.
pub(super) fn replica_name(settings: &ReplicaSettings, admin: SocketAddr) -> anyhow::Result<String> {
    let name = settings.replica.clone().or_else(|| variable("SHARDGATE_POD_NAME")).unwrap_or_else(|| {
        format!("{}-{}", rustix::system::uname().nodename().to_string_lossy().to_lowercase(), admin.port())
    });
    check_replica_name(&name).context("set state.kubernetes.replica")?;
    Ok(name)
}

pub(super) fn advertised(
    settings: &ReplicaSettings,
    admin: SocketAddr,
    is_tls: bool,
) -> anyhow::Result<String> {
    match &settings.advertise {
        Some(origin) => Ok(origin.to_string()),
        None => Ok(format!("{}://{}", if is_tls { "https" } else { "http" }, own_address(admin)?)),
    }
}

/// The admin listener's address, with the Pod's IP address in place of a wildcard.
pub(super) fn own_address(mut admin: SocketAddr) -> anyhow::Result<SocketAddr> {
    if admin.ip().is_unspecified() {
        let ip = variable("SHARDGATE_POD_IP").with_context(|| {
            format!("other replicas cannot call {admin}; set state.kubernetes.advertise, or SHARDGATE_POD_IP")
        })?;
        admin.set_ip(ip.parse::<IpAddr>().context("SHARDGATE_POD_IP is not an IP address")?);
    }
    Ok(admin)
}

/// This Pod as the registration's owner, so that Kubernetes deletes the registration with the Pod.
pub(super) fn pod() -> Option<OwnerReference> {
    Some(OwnerReference {
        api_version: "v1".into(),
        kind: "Pod".into(),
        name: variable("SHARDGATE_POD_NAME")?,
        uid: variable("SHARDGATE_POD_UID")?,
        ..OwnerReference::default()
    })
}
