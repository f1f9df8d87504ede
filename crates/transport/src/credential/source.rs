//! Where a credential is loaded and reloaded from: a kubeconfig, or the Pod's service account.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, ensure};
use tokio::task::spawn_blocking;
use wire::WorkspacePath;

use super::KubeconfigCredential;
use crate::{
    http::proxy::Proxy,
    kubeconfig::{KubeconfigSource, Profile},
};

#[derive(Clone)]
pub struct CredentialSource {
    /// `None` is the Pod's service account.
    source: Option<KubeconfigSource>,
    server: Server,
}

/// The URL to call.
#[derive(Clone)]
enum Server {
    AsGiven,
    WithoutClusterPrefix,
    /// Another URL, and perhaps the one address of its host to connect to.
    Other(String, Option<IpAddr>),
}

impl CredentialSource {
    pub fn new(source: Option<KubeconfigSource>) -> Self {
        Self { source, server: Server::AsGiven }
    }

    /// Leaves out the `/clusters/<x>` that the server's URL may end in.
    pub(crate) fn without_cluster_prefix(self) -> Self {
        Self { server: Server::WithoutClusterPrefix, ..self }
    }

    /// Calls `url` instead of the kubeconfig's server, with the same CA and user.
    pub(crate) fn at(self, url: &str, address: Option<IpAddr>) -> Self {
        Self { server: Server::Other(url.into(), address), ..self }
    }

    /// Reads the credential, and runs its plugin if it has one.
    pub async fn load(self) -> anyhow::Result<KubeconfigCredential> {
        // Read only once here, because a kubeconfig may be a pipe.
        let profile = self.read().await?;
        self.log_in(profile).await
    }

    /// Like `load`, but strips a `/clusters/<x>` suffix from the server's URL, and returns that workspace separately.
    pub async fn load_apart_from_workspace(
        mut self,
    ) -> anyhow::Result<(KubeconfigCredential, Option<WorkspacePath>)> {
        let mut profile = self.read().await?;
        let path = &mut profile.server.base_path;
        let split =
            path.split_once("/clusters/").and_then(|(root, rest)| Some((root.len(), rest.parse().ok()?)));
        if let Some((root_len, _)) = split {
            path.truncate(root_len);
            self = self.without_cluster_prefix();
        }
        Ok((self.log_in(profile).await?, split.map(|(_, workspace)| workspace)))
    }

    async fn log_in(mut self, profile: Profile) -> anyhow::Result<KubeconfigCredential> {
        let error_context = match &mut self.source {
            Some(source) => {
                // Pin the context, so that a later `kubectl config use-context` cannot change the gate's cluster.
                source.context = Some(profile.context.clone());
                source.error_context()
            }
            None => "cannot use the Pod's service account".into(),
        };
        KubeconfigCredential::new(self, profile).await.context(error_context)
    }

    pub(super) async fn read(&self) -> anyhow::Result<Profile> {
        let source = self.source.clone();
        let read = move || match source {
            Some(source) => source.read(),
            None => Profile::in_cluster().context("cannot use the Pod's service account"),
        };
        let mut profile = spawn_blocking(read).await??;
        match &self.server {
            Server::AsGiven => {}
            Server::WithoutClusterPrefix => {
                let path = &mut profile.server.base_path;
                path.truncate(path.find("/clusters/").unwrap_or(path.len()));
            }
            Server::Other(url, address) => {
                profile.server = url.parse()?;
                if let Some(address) = address {
                    profile.tls.server_name.get_or_insert_with(|| profile.server.host().into());
                    profile.server.authority =
                        SocketAddr::new(*address, profile.server.port()).to_string().parse()?;
                }
                let is_private = profile.server.is_tls() || !matches!(profile.proxy, Proxy::At(_));
                ensure!(
                    is_private,
                    "{url} is plain HTTP, so the kubeconfig's proxy-url would see its credential"
                );
            }
        }
        Ok(profile)
    }
}
