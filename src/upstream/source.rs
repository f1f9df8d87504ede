//! A server that the gate calls with a kubeconfig's credential.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use http::{HeaderValue, Uri, header::USER_AGENT};
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use tokio::sync::OnceCell;

use super::{Access, Lane, Lent, Shard};
use crate::{
    config::limits::Limits,
    http::{Request, Response},
    layers::identity::Caller,
    migration::state::ShardKind,
    util::secret::Token,
};

pub(crate) const OWN_USER_AGENT: HeaderValue =
    HeaderValue::from_static(concat!("shardgate/", env!("CARGO_PKG_VERSION")));

const SERVICE_ACCOUNT_DIR: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// Kubeconfigs, merged as kubectl merges them, and the context to use if not the current one.
#[derive(Clone)]
pub(crate) struct Source {
    pub(crate) files: Vec<PathBuf>,
    pub(crate) context: Option<String>,
}

pub(crate) struct Loaded {
    pub(crate) context: String,
    pub(crate) namespace: String,
    pub(crate) shard: Shard,
}

/// Where a credential comes from, and can be read again.
#[derive(Clone)]
pub(super) struct Provider {
    /// `None` is the Pod's service account.
    source: Option<Source>,
    /// Makes the URL to call of the one in the kubeconfig.
    server: fn(&Uri) -> anyhow::Result<Uri>,
}

/// A kubeconfig's context and content. `None` for a Pod's service account.
pub(super) struct Reading(Option<(String, Kubeconfig)>);

impl Provider {
    fn of(source: Option<Source>) -> Self {
        Self { source, server: |server| Ok(server.clone()) }
    }

    async fn load(mut self) -> anyhow::Result<Loaded> {
        // Once only, since a kubeconfig may be a pipe.
        let reading = self.read()?;
        let context = reading.0.as_ref().map(|(context, _)| context.clone()).unwrap_or_default();
        let blame = match &mut self.source {
            Some(source) => {
                // For good, so that a later `kubectl config use-context` does not turn the gate to another cluster.
                source.context = Some(context.clone());
                unusable(&source.files)
            }
            None => "cannot use the Pod's service account".into(),
        };
        let lent = Lent::new(self, reading).await.context(blame)?;
        let (namespace, origin) = (lent.namespace(), lent.origin());
        let shard = Shard::new(
            "default".parse()?,
            ShardKind::Kubernetes,
            origin,
            Access::Lend(lent.into()),
            Limits::default(),
        );
        Ok(Loaded { context, namespace, shard })
    }

    pub(super) fn read(&self) -> anyhow::Result<Reading> {
        self.source.as_ref().map(Source::read).transpose().map(Reading)
    }

    /// Those that the credential is made of.
    pub(super) fn files(&self, reading: &Reading) -> Vec<PathBuf> {
        let Some((source, (_, file))) = self.source.as_ref().zip(reading.0.as_ref()) else {
            return ["ca.crt", "token"].map(|name| Path::new(SERVICE_ACCOUNT_DIR).join(name)).into();
        };
        let Kubeconfig { clusters, auth_infos, .. } = file.clone();
        let authorities = clusters.into_iter().filter_map(|named| named.cluster?.certificate_authority);
        let users = auth_infos.into_iter().filter_map(|named| named.auth_info);
        let credentials =
            users.flat_map(|user| [user.client_certificate, user.client_key, user.token_file]).flatten();
        source.files.iter().cloned().chain(authorities.chain(credentials).map(Into::into)).collect()
    }

    pub(super) async fn config(&self, reading: Reading) -> anyhow::Result<kube::Config> {
        let Some((context, file)) = reading.0 else {
            return kube::Config::incluster()
                .map_err(|error| anyhow!("{error}; outside a Pod, name a kubeconfig"));
        };
        let options = KubeConfigOptions { context: Some(context), ..KubeConfigOptions::default() };
        let mut config =
            kube::Config::from_custom_kubeconfig(file, &options).await.map_err(|error| anyhow!("{error}"))?;
        config.cluster_url = (self.server)(&config.cluster_url)?;
        // kube would take a final newline for part of the token, and notice a new one only after a minute.
        if let Some(file) = config.auth_info.token_file.take().filter(|_| config.auth_info.token.is_none()) {
            config.auth_info.token = Some(Token::read(file.as_ref())?.expose().into());
        }
        Ok(config)
    }
}

impl Source {
    pub(crate) async fn load(&self) -> anyhow::Result<Loaded> {
        Provider::of(Some(self.clone())).load().await
    }

    /// The context's name, and the merged files. It contacts and runs nothing.
    fn read(&self) -> anyhow::Result<(String, Kubeconfig)> {
        let mut merged = Kubeconfig::default();
        for file in self.files.chunks(1) {
            merged =
                read(&file[0]).and_then(|next| Ok(merged.merge(next)?)).with_context(|| unusable(file))?;
        }
        let name = self.context.clone().or(merged.current_context.clone()).unwrap_or_default();
        check_context(&merged, &name).with_context(|| unusable(&self.files))?;
        Ok((name, merged))
    }
}

fn unusable(files: &[PathBuf]) -> String {
    format!(
        "cannot use {}",
        files.iter().map(|file| file.display().to_string()).collect::<Vec<_>>().join(":")
    )
}

fn read(path: &Path) -> anyhow::Result<Kubeconfig> {
    Kubeconfig::read_from(path).map_err(|error| match error {
        // The parser's message quotes the file, credentials and all.
        KubeconfigError::Parse(error) => {
            anyhow!("it is not a valid kubeconfig; see line {}", error.location().map_or(1, |at| at.line()))
        }
        other => anyhow!("{other}"),
    })
}

fn check_context(file: &Kubeconfig, name: &str) -> anyhow::Result<()> {
    let chosen =
        file.contexts.iter().find(|context| context.name == name).and_then(|named| named.context.as_ref());
    let chosen = chosen.with_context(|| {
        let known: Vec<_> = file.contexts.iter().map(|context| context.name.as_str()).collect();
        format!(
            "it has no context {name:?}; choose one of {known:?} with --context, or as its current-context"
        )
    })?;
    let cluster =
        file.clusters.iter().find(|named| named.name == chosen.cluster).and_then(|c| c.cluster.as_ref());
    ensure!(
        cluster.is_none_or(|cluster| cluster.proxy_url.as_deref().unwrap_or_default().is_empty()),
        "its cluster has a proxy-url, and the gate only connects directly"
    );
    Ok(())
}

/// For the gate's own calls. Its credential is loaded at the first, and at each later one until that works.
pub(crate) struct Remote {
    provider: Provider,
    loaded: OnceCell<Loaded>,
}

impl Remote {
    pub(crate) fn new(file: &Path) -> anyhow::Result<Self> {
        let source = Source { files: vec![file.into()], context: None };
        source.read()?;
        Ok(Self { provider: Provider::of(Some(source)), loaded: OnceCell::new() })
    }

    pub(crate) fn of_pod() -> Self {
        Self { provider: Provider::of(None), loaded: OnceCell::new() }
    }

    /// Leaves out the `/clusters/<x>` that the server's URL may end in.
    pub(crate) fn above_clusters(mut self) -> Self {
        self.provider.server =
            |server| Ok(server.to_string().split("/clusters/").next().unwrap_or_default().parse()?);
        self
    }

    async fn loaded(&self) -> anyhow::Result<&Loaded> {
        self.loaded.get_or_try_init(|| Box::pin(self.provider.clone().load())).await
    }

    /// The credential's default.
    pub(crate) async fn namespace(&self) -> anyhow::Result<String> {
        Ok(self.loaded().await?.namespace.clone())
    }

    pub(crate) async fn send(&self, mut request: Request) -> anyhow::Result<Response> {
        let shard = &self.loaded().await?.shard;
        request.headers_mut().insert(USER_AGENT, OWN_USER_AGENT);
        shard
            .forward(&mut request, Caller::Borrower, Lane::Shared)
            .await
            .map_err(|error| anyhow!("{} {error}", shard.origin))
    }
}
