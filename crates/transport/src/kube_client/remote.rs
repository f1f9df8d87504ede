//! An API server that shardgate calls for its own purposes, with the credential of a kubeconfig or of its Pod.

use std::net::IpAddr;

use anyhow::anyhow;
use http::header::USER_AGENT;
use tokio::sync::OnceCell;

use crate::{
    credential::{CredentialSource, KubeconfigCredential},
    http::{OWN_USER_AGENT, Request, Response},
    kubeconfig::KubeconfigSource,
    pool::ConnectionClass,
};

/// The credential is loaded at the first call, and again at each later call until loading succeeds.
pub struct Remote {
    provider: CredentialSource,
    credential: OnceCell<KubeconfigCredential>,
    /// The prefix of every request's path.
    prefix: String,
}

impl Remote {
    /// Without a `kubeconfig`, it uses the Pod's service account.
    pub fn new(kubeconfig: Option<KubeconfigSource>) -> Self {
        Self {
            provider: CredentialSource::new(kubeconfig),
            credential: OnceCell::new(),
            prefix: String::new(),
        }
    }

    /// Uses an already loaded credential, and prepends `prefix` to every path.
    pub fn loaded(credential: KubeconfigCredential, prefix: String) -> Self {
        Self { credential: credential.into(), prefix, ..Self::new(None) }
    }

    /// Leaves out the `/clusters/<x>` that the server's URL may end in.
    pub fn without_cluster_prefix(self) -> Self {
        Self { provider: self.provider.without_cluster_prefix(), ..self }
    }

    /// Calls `url` instead of the kubeconfig's server, with the same CA and user. `address` picks one of its host's.
    pub fn at(self, url: &str, address: Option<IpAddr>) -> Self {
        Self { provider: self.provider.at(url, address), ..self }
    }

    async fn credential(&self) -> anyhow::Result<&KubeconfigCredential> {
        self.credential.get_or_try_init(|| Box::pin(self.provider.clone().load())).await
    }

    /// The credential's default namespace.
    pub async fn namespace(&self) -> anyhow::Result<String> {
        Ok(self.credential().await?.namespace())
    }

    pub async fn send(&self, mut request: Request) -> anyhow::Result<Response> {
        let credential = self.credential().await?;
        request.headers_mut().insert(USER_AGENT, OWN_USER_AGENT);
        if !self.prefix.is_empty() {
            *request.uri_mut() = format!("{}{}", self.prefix, request.uri()).parse()?;
        }
        let sent = Box::pin(credential.send(&mut request, ConnectionClass::Shared)).await;
        sent.map_err(|error| anyhow!("{} {error}", credential.origin()))
    }
}
