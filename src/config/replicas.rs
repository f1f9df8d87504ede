//! Checks the `state.kubernetes` section.

use std::time::Duration;

use rustls::pki_types::ServerName;

use super::{resolve::Key, schema};
use crate::{
    http::tls::Authorities,
    migration::{
        peers::Trust,
        replica::{Settings, check_gate_name, check_replica_name},
    },
    upstream::{Origin, Remote},
};

/// Long enough for a caller to repeat a `finish` whose answer it has lost.
const DEFAULT_KEEP_ENDED: Duration = Duration::from_secs(60);

pub(super) fn resolve(root: &Key<'_>, file: &schema::File) -> anyhow::Result<Option<Settings>> {
    let Some(section) = &file.state.kubernetes else { return Ok(None) };
    let key = root.child("state.kubernetes");
    root.child("state.dir").ensure(file.state.dir.is_none(), "give either dir or kubernetes")?;
    key.ensure(
        file.admin.token_file.is_some(),
        "replicas share one admin token; name it in admin.tokenFile",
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
    Ok(Some(Settings {
        remote: match &section.kubeconfig {
            Some(file) => key.child("kubeconfig").read(file, Remote::new)?,
            None => Remote::of_pod(),
        },
        gate: checked("name", &section.name, check_gate_name)?.unwrap_or_else(|| "shardgate".into()),
        namespace: checked("namespace", &section.namespace, check_gate_name)?,
        replica: checked("replica", &section.replica, check_replica_name)?,
        advertise: advertise.transpose().map_err(|cause| key.child("advertise").error(cause))?,
        trust: trust(root, file, section)?,
        keep_ended: section.keep_ended.unwrap_or(DEFAULT_KEEP_ENDED),
    }))
}

pub(super) fn trust(
    root: &Key<'_>,
    file: &schema::File,
    section: &schema::Kubernetes,
) -> anyhow::Result<Trust> {
    let key = root.child("state.kubernetes");
    let authorities = match (&section.peer_ca_file, &file.admin.cert_file) {
        (Some(file), _) => Some(key.child("peerCAFile").read(file, Authorities::read)?),
        (None, Some(own)) => Some(root.child("admin.certFile").read(own, Authorities::read)?),
        (None, None) => None,
    };
    let server_name = section.peer_server_name.clone();
    let is_host = server_name.as_deref().is_none_or(|name| ServerName::try_from(name).is_ok());
    key.child("peerServerName").ensure(is_host, "not a host name")?;
    Ok(Trust { authorities, server_name })
}
