//! Checks the `state.kubernetes` section.

use std::time::Duration;

use anyhow::ensure;
use rustls::pki_types::ServerName;
use transport::{
    http::{connect::Origin, tls::Authorities},
    kubeconfig::KubeconfigSource,
};
use wire::is_dns_label;

use crate::{resolve::Key, schema};

/// Long enough for a caller to repeat a `finish` whose answer it has lost.
const DEFAULT_KEEP_ENDED: Duration = Duration::from_secs(60);
/// Outlasts a leader election in the store's etcd, and is well below the default `migration.drainTimeout`.
const DEFAULT_OUT_OF_TOUCH: Duration = Duration::from_secs(15);

/// The checked `state.kubernetes` section.
pub struct ReplicaSettings {
    /// `None` is the Pod's service account.
    pub kubeconfig: Option<KubeconfigSource>,
    /// The name that the replicas of one gate share.
    pub gate: String,
    pub namespace: Option<String>,
    pub replica: Option<String>,
    /// Where other replicas reach this replica's admin API.
    pub advertise: Option<Origin>,
    pub trust: PeerTrust,
    /// The minimum time for which an ended migration stays readable.
    pub keep_ended: Duration,
    /// After this long without contact with the store, the replica refuses every request. `None` means no limit.
    pub out_of_touch_timeout: Option<Duration>,
}

/// How another replica's certificate is verified, before the admin token is sent to that replica.
#[derive(Clone)]
pub struct PeerTrust {
    pub authorities: Option<Authorities>,
    pub server_name: Option<String>,
}

/// Checks a gate's name or a namespace. Both must be DNS labels.
pub(crate) fn check_gate_name(name: &str) -> anyhow::Result<()> {
    ensure!(is_dns_label(name), "{name:?} is not up to 63 lower-case letters, digits and inner hyphens");
    Ok(())
}

pub fn check_replica_name(name: &str) -> anyhow::Result<()> {
    ensure!(
        name.len() <= 189 && name.split('.').all(is_dns_label),
        "{name:.200?} is not a replica's name; use lower-case letters, digits, and inner hyphens and dots"
    );
    Ok(())
}

pub(super) fn resolve(root: &Key<'_>, file: &schema::File) -> anyhow::Result<Option<ReplicaSettings>> {
    let Some(section) = &file.state.kubernetes else { return Ok(None) };
    let key = root.child("state.kubernetes");
    root.child("state.dir").ensure(file.state.dir.is_none(), "give either dir or kubernetes")?;
    key.ensure(
        file.admin.token_file.is_some(),
        "replicas share one admin token; name it in admin.tokenFile",
    )?;
    let out_of_touch_timeout =
        section.out_of_touch_timeout.map_or(Some(DEFAULT_OUT_OF_TOUCH), |given| given.0);
    key.child("outOfTouchTimeout").ensure(
        out_of_touch_timeout.is_none_or(|timeout| timeout.as_secs() > 0),
        "give at least 1s, or `off`",
    )?;
    let checked = |name, value: &Option<String>, check: fn(&str) -> anyhow::Result<()>| {
        value.as_deref().map_or(Ok(()), check).map_err(|cause| key.child(name).error(cause))?;
        anyhow::Ok(value.clone())
    };
    let scheme = if file.admin.cert_file.is_some() { "https" } else { "http" };
    let advertise = section.advertise.as_ref().map(|address| match address.contains("://") {
        true => address.parse::<Origin>(),
        false => format!("{scheme}://{address}").parse(),
    });
    Ok(Some(ReplicaSettings {
        kubeconfig: section
            .kubeconfig
            .as_ref()
            .map(|file| key.child("kubeconfig").read(file, KubeconfigSource::checked))
            .transpose()?,
        gate: checked("name", &section.name, check_gate_name)?.unwrap_or_else(|| "shardgate".into()),
        namespace: checked("namespace", &section.namespace, check_gate_name)?,
        replica: checked("replica", &section.replica, check_replica_name)?,
        advertise: advertise.transpose().map_err(|cause| key.child("advertise").error(cause))?,
        trust: trust(root, file, section)?,
        keep_ended: section.keep_ended.unwrap_or(DEFAULT_KEEP_ENDED),
        out_of_touch_timeout,
    }))
}

pub(super) fn trust(
    root: &Key<'_>,
    file: &schema::File,
    section: &schema::Kubernetes,
) -> anyhow::Result<PeerTrust> {
    let key = root.child("state.kubernetes");
    let authorities = match (&section.peer_ca_file, &file.admin.cert_file) {
        (Some(file), _) => Some(key.child("peerCAFile").read(file, Authorities::read)?),
        (None, Some(own)) => Some(root.child("admin.certFile").read(own, Authorities::read)?),
        (None, None) => None,
    };
    let server_name = section.peer_server_name.clone();
    let is_host = server_name.as_deref().is_none_or(|name| ServerName::try_from(name).is_ok());
    key.child("peerServerName").ensure(is_host, "not a host name")?;
    Ok(PeerTrust { authorities, server_name })
}
