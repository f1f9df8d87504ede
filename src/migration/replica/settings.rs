//! The `state.kubernetes` section of the config, and what a Pod's environment adds to it.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, ensure};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use crate::{
    migration::peers::Trust,
    upstream::{Origin, Remote},
};

pub(crate) struct Settings {
    pub(crate) remote: Remote,
    /// The name that the replicas of one gate share.
    pub(crate) gate: String,
    pub(crate) namespace: Option<String>,
    pub(crate) replica: Option<String>,
    pub(crate) advertise: Option<Origin>,
    pub(crate) trust: Trust,
    pub(crate) keep_ended: Duration,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_label(text: &str) -> bool {
    let is_plain = text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
    (1..=63).contains(&text.len()) && is_plain && !text.starts_with('-') && !text.ends_with('-')
}

/// Also for a namespace.
pub(crate) fn check_gate_name(name: &str) -> anyhow::Result<()> {
    ensure!(is_label(name), "{name:?} is not up to 63 lower-case letters, digits and inner hyphens");
    Ok(())
}

pub(crate) fn check_replica_name(name: &str) -> anyhow::Result<()> {
    ensure!(
        name.len() <= 189 && name.split('.').all(is_label),
        "{name:.200?} is not a replica's name; use lower-case letters, digits, and inner hyphens and dots"
    );
    Ok(())
}

impl Settings {
    /// With the port, so that replicas on one host differ.
    pub(super) fn replica_name(&self, admin: SocketAddr) -> anyhow::Result<String> {
        let name = self.replica.clone().or_else(|| variable("SHARDGATE_POD_NAME")).unwrap_or_else(|| {
            format!(
                "{}-{}",
                rustix::system::uname().nodename().to_string_lossy().to_lowercase(),
                admin.port()
            )
        });
        check_replica_name(&name).context("set state.kubernetes.replica")?;
        Ok(name)
    }

    pub(super) fn advertised(&self, mut admin: SocketAddr, is_tls: bool) -> anyhow::Result<String> {
        if let Some(origin) = &self.advertise {
            return Ok(origin.to_string());
        }
        if admin.ip().is_unspecified() {
            let ip = variable("SHARDGATE_POD_IP").with_context(|| {
                format!(
                    "other replicas cannot call {admin}; set state.kubernetes.advertise, or SHARDGATE_POD_IP"
                )
            })?;
            admin.set_ip(ip.parse::<IpAddr>().context("SHARDGATE_POD_IP is not an IP address")?);
        }
        Ok(format!("{}://{admin}", if is_tls { "https" } else { "http" }))
    }
}

/// The Pod with which the registration is to go.
pub(super) fn pod() -> Option<OwnerReference> {
    Some(OwnerReference {
        api_version: "v1".into(),
        kind: "Pod".into(),
        name: variable("SHARDGATE_POD_NAME")?,
        uid: variable("SHARDGATE_POD_UID")?,
        ..OwnerReference::default()
    })
}
