//! The `authentication` section: whose certificates the gate accepts.

use std::{collections::HashMap, path::Path, sync::Arc};

use transport::{http::tls::Authorities, secret::Token};
use wire::ClusterName;

use crate::{resolve::Key, schema};

/// How callers authenticate to the gate.
pub enum Authentication {
    /// With their own token or certificate, as they would to an API server.
    Relay(Trust),
    /// With this token only. The gate then forwards their requests with its own credential.
    GateToken(Token),
}

impl Authentication {
    pub fn has_gate_wide_ca(&self) -> bool {
        matches!(self, Self::Relay(trust) if trust.others.authorities().is_some())
    }
}

/// Whose certificates count in which cluster.
#[derive(Default)]
pub struct Trust {
    /// The CAs of the clusters that have their own. No other CA counts in them.
    pub by_cluster: HashMap<ClusterName, Arc<ClientTrust>>,
    pub others: Arc<ClientTrust>,
}

/// The CAs for the client certificates of users and of a front proxy.
#[derive(Default)]
pub struct ClientTrust {
    pub users: Option<Authorities>,
    pub front_proxy: Option<FrontProxy>,
}

/// The `requestHeader` section: a proxy in front of the gate that may name the user in request headers.
pub struct FrontProxy {
    pub authorities: Authorities,
    /// The common names that the proxy's certificate may have. Empty allows any.
    pub allowed_names: Vec<String>,
}

impl ClientTrust {
    /// `None` if no certificate counts.
    pub(super) fn authorities(&self) -> Option<Vec<Authorities>> {
        let all = Vec::from_iter(
            self.users.iter().chain(self.front_proxy.iter().map(|proxy| &proxy.authorities)).cloned(),
        );
        Some(all).filter(|all| !all.is_empty())
    }
}

/// Reads the keys `clientCAFile` and `requestHeader` under `key`.
pub(super) fn trust(
    key: &Key<'_>,
    users: Option<&Path>,
    request_header: Option<&schema::RequestHeader>,
) -> anyhow::Result<ClientTrust> {
    let users = users.map(|file| key.child("clientCAFile").read(file, Authorities::read)).transpose()?;
    let Some(schema::RequestHeader { client_ca_file, allowed_names }) = request_header else {
        return Ok(ClientTrust { users, front_proxy: None });
    };
    let authorities = key.child("requestHeader.clientCAFile").read(client_ca_file, Authorities::read)?;
    let is_shared = users.as_ref().is_some_and(|users| users.overlaps(&authorities));
    key.child("requestHeader").ensure(!is_shared || !allowed_names.is_empty(), {
        "users' certificates come from this CA too, so any user could pose as another; set allowedNames"
    })?;
    Ok(ClientTrust {
        users,
        front_proxy: Some(FrontProxy { authorities, allowed_names: allowed_names.clone() }),
    })
}

pub(super) fn gate_wide(root: &Key<'_>, file: &schema::File) -> anyhow::Result<ClientTrust> {
    let schema::Authentication { client_ca_file, request_header } = &file.authentication;
    trust(&root.child("authentication"), client_ca_file.as_deref(), request_header.as_ref())
}
