//! The `authentication` section: whose certificates the gate accepts.

use std::path::Path;

use transport::{http::tls::Authorities, secret::Token};

use crate::{resolve::Key, schema};

/// How callers authenticate to the gate.
pub enum Authentication {
    /// With their own token or certificate, as they would to an API server.
    Relay(ClientTrust),
    /// With this token only. The gate then forwards their requests with its own credential.
    GateToken(Token),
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

pub(super) fn trust(
    key: &Key<'_>,
    section: &schema::Authentication,
) -> anyhow::Result<(ClientTrust, Vec<Authorities>)> {
    let mut all = Vec::new();
    let mut read = |name: &str, file: &Path| {
        let authorities = key.child(name).read(file, Authorities::read)?;
        all.push(authorities.clone());
        anyhow::Ok(authorities)
    };
    let mut trust = ClientTrust::default();
    if let Some(file) = &section.client_ca_file {
        trust.users = Some(read("clientCAFile", file)?);
    }
    if let Some(schema::RequestHeader { client_ca_file, allowed_names }) = &section.request_header {
        let authorities = read("requestHeader.clientCAFile", client_ca_file)?;
        trust.front_proxy = Some(FrontProxy { authorities, allowed_names: allowed_names.clone() });
        let is_shared = matches!(all.as_slice(), [users, proxies] if users.overlaps(proxies));
        key.child("requestHeader").ensure(!is_shared || !allowed_names.is_empty(), {
            "users' certificates come from this CA too, so any user could pose as another; set allowedNames"
        })?;
    }
    Ok((trust, all))
}
