//! Finds a credential and its files, in a kubeconfig or in the Pod's service account.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use kube::config::{KubeConfigOptions, Kubeconfig};

use super::KubeconfigCredential;
use crate::{config::KubeconfigSource, util::secret::Token};

const SERVICE_ACCOUNT_DIR: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// Where a credential comes from, and can be read again.
#[derive(Clone)]
pub(crate) struct CredentialSource {
    /// `None` is the Pod's service account.
    source: Option<KubeconfigSource>,
    server: Server,
}

/// The URL to call.
#[derive(Clone)]
enum Server {
    AsGiven,
    WithoutClusterPrefix,
    Other(String),
}

/// A kubeconfig's context and content. `None` for a Pod's service account.
pub(super) struct KubeconfigContent(Option<(String, Kubeconfig)>);

impl CredentialSource {
    pub(crate) fn new(source: Option<KubeconfigSource>) -> Self {
        Self { source, server: Server::AsGiven }
    }

    /// Leaves out the `/clusters/<x>` that the server's URL may end in.
    pub(crate) fn without_cluster_prefix(self) -> Self {
        Self { server: Server::WithoutClusterPrefix, ..self }
    }

    /// Calls `url` instead of the kubeconfig's server, with the same CA and user.
    pub(crate) fn at(self, url: &str) -> Self {
        Self { server: Server::Other(url.into()), ..self }
    }

    /// The kubeconfig's context, once the credential has been loaded.
    pub(super) fn context(&self) -> &str {
        self.source.as_ref().and_then(|source| source.context.as_deref()).unwrap_or_default()
    }

    pub(crate) async fn load(mut self) -> anyhow::Result<KubeconfigCredential> {
        // Read only once here, because a kubeconfig may be a pipe.
        let content = self.read()?;
        let context = content.0.as_ref().map(|(context, _)| context.clone()).unwrap_or_default();
        let error_context = match &mut self.source {
            Some(source) => {
                // Pin the context, so that a later `kubectl config use-context` cannot change the gate's cluster.
                source.context = Some(context);
                source.error_context()
            }
            None => "cannot use the Pod's service account".into(),
        };
        KubeconfigCredential::new(self, content).await.context(error_context)
    }

    pub(super) fn read(&self) -> anyhow::Result<KubeconfigContent> {
        self.source.as_ref().map(KubeconfigSource::read).transpose().map(KubeconfigContent)
    }

    /// The files to watch for a change of the credential.
    pub(super) fn files(&self, content: &KubeconfigContent) -> Vec<PathBuf> {
        let Some((source, (_, file))) = self.source.as_ref().zip(content.0.as_ref()) else {
            return ["ca.crt", "token"].map(|name| Path::new(SERVICE_ACCOUNT_DIR).join(name)).into();
        };
        let Kubeconfig { clusters, auth_infos, .. } = file.clone();
        let authorities = clusters.into_iter().filter_map(|named| named.cluster?.certificate_authority);
        let users = auth_infos.into_iter().filter_map(|named| named.auth_info);
        let credentials =
            users.flat_map(|user| [user.client_certificate, user.client_key, user.token_file]).flatten();
        source.files.iter().cloned().chain(authorities.chain(credentials).map(Into::into)).collect()
    }

    pub(super) async fn config(&self, content: KubeconfigContent) -> anyhow::Result<kube::Config> {
        let Some((context, file)) = content.0 else {
            return kube::Config::incluster()
                .map_err(|error| anyhow!("{error}; outside a Pod, name a kubeconfig"));
        };
        let options = KubeConfigOptions { context: Some(context), ..KubeConfigOptions::default() };
        let mut config =
            kube::Config::from_custom_kubeconfig(file, &options).await.map_err(|error| anyhow!("{error}"))?;
        config.cluster_url = match &self.server {
            Server::AsGiven => config.cluster_url,
            Server::WithoutClusterPrefix => {
                config.cluster_url.to_string().split("/clusters/").next().unwrap_or_default().parse()?
            }
            Server::Other(url) => url.parse()?,
        };
        // Read the token here: kube would keep a final newline in it, and notice a new token only after a minute.
        if let Some(file) = config.auth_info.token_file.take().filter(|_| config.auth_info.token.is_none()) {
            config.auth_info.token = Some(Token::read(file.as_ref())?.expose().into());
        }
        Ok(config)
    }
}
