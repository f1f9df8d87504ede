//! A server that the gate calls with a kubeconfig's credential.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use http::{HeaderValue, Uri, header::USER_AGENT};
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use tokio::sync::OnceCell;

use super::{Access, Lent, Shard};
use crate::{
    identity::Caller,
    message::{Request, Response},
    state::ShardKind,
};

pub(crate) const OWN_USER_AGENT: HeaderValue =
    HeaderValue::from_static(concat!("shardgate/", env!("CARGO_PKG_VERSION")));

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

impl Loaded {
    async fn new(context: String, config: kube::Config) -> anyhow::Result<Self> {
        let (namespace, lent) = (config.default_namespace.clone(), Lent::new(config).await?);
        let shard =
            Shard::new("default".parse()?, ShardKind::Kubernetes, lent.origin(), Access::Lend(lent.into()));
        Ok(Self { context, namespace, shard })
    }
}

impl Source {
    pub(crate) async fn load(&self) -> anyhow::Result<Loaded> {
        self.load_at(|server| Ok(server.clone())).await
    }

    /// `server` makes the URL to call of the one in the kubeconfig.
    async fn load_at(&self, server: fn(&Uri) -> anyhow::Result<Uri>) -> anyhow::Result<Loaded> {
        let (context, file) = self.read()?;
        let load = async {
            let options =
                KubeConfigOptions { context: Some(context.clone()), ..KubeConfigOptions::default() };
            let mut config = kube::Config::from_custom_kubeconfig(file, &options)
                .await
                .map_err(|error| anyhow!("{error}"))?;
            config.cluster_url = server(&config.cluster_url)?;
            Loaded::new(context, config).await
        };
        load.await.with_context(|| unusable(&self.files))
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
    /// `None` is the Pod's service account.
    source: Option<Source>,
    server: fn(&Uri) -> anyhow::Result<Uri>,
    loaded: OnceCell<Loaded>,
}

impl Remote {
    pub(crate) fn new(file: &Path) -> anyhow::Result<Self> {
        let source = Source { files: vec![file.into()], context: None };
        source.read()?;
        Ok(Self { source: Some(source), ..Self::of_pod() })
    }

    pub(crate) fn of_pod() -> Self {
        Self { source: None, server: |server| Ok(server.clone()), loaded: OnceCell::new() }
    }

    /// Leaves out the `/clusters/<x>` that the server's URL may end in.
    pub(crate) fn above_clusters(self) -> Self {
        let server =
            |server: &Uri| Ok(server.to_string().split("/clusters/").next().unwrap_or_default().parse()?);
        Self { server, ..self }
    }

    async fn load(&self) -> anyhow::Result<Loaded> {
        if let Some(source) = &self.source {
            return source.load_at(self.server).await;
        }
        let config = kube::Config::incluster();
        let config = config
            .map_err(|error| anyhow!("this is no Pod with a service account ({error}); name a kubeconfig"))?;
        Loaded::new(String::new(), config).await
    }

    async fn loaded(&self) -> anyhow::Result<&Loaded> {
        self.loaded.get_or_try_init(|| Box::pin(self.load())).await
    }

    /// The credential's default.
    pub(crate) async fn namespace(&self) -> anyhow::Result<String> {
        Ok(self.loaded().await?.namespace.clone())
    }

    pub(crate) async fn send(&self, mut request: Request) -> anyhow::Result<Response> {
        let shard = &self.loaded().await?.shard;
        request.headers_mut().insert(USER_AGENT, OWN_USER_AGENT);
        shard.forward(request, Caller::Borrower).await.map_err(|error| anyhow!("{} {error}", shard.origin))
    }
}
