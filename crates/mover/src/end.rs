//! One end of a move: a shard's etcd and its API servers, which are checked to belong together.

use std::{io::ErrorKind, net::SocketAddr, time::Duration};

use anyhow::{Context, bail, ensure};
use api::{EndpointStatus, ShardStatus};
use config::StorageConfig;
use futures_util::future::try_join_all;
use memchr::memmem;
use serde_json::Value;
use tokio::{net::TcpStream, time::timeout};
use transport::http::connect::Origin;
use wire::ShardName;

use crate::{api_server::ApiServer, storage::Storage};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct MoveEnd {
    pub(super) storage: Storage,
    /// The server in the shard's `lookupKubeconfig`.
    pub(super) api: ApiServer,
    /// Each API server that the gate has for the shard, and finds healthy. Also `api`, if that has another URL.
    pub(super) servers: Vec<ApiServer>,
    pub(super) unhealthy: Vec<EndpointStatus>,
    /// The UID of the shard's namespace `kube-system`.
    pub(super) cluster_uid: String,
}

impl MoveEnd {
    /// Connects to the shard's etcd, and to nothing else yet.
    pub(super) async fn connect(
        config: &StorageConfig,
        shard: &ShardName,
    ) -> anyhow::Result<(ApiServer, Storage)> {
        Ok((ApiServer::open(config, shard)?, Storage::open(config, shard).await?))
    }

    pub(super) async fn open(config: &StorageConfig, shard: &ShardStatus) -> anyhow::Result<Self> {
        Self::identify(Self::connect(config, &shard.name).await?, shard).await
    }

    /// Checks that the etcd is the one behind the kubeconfig's server, and behind each of the gate's URLs for the shard.
    /// Otherwise the mover could overwrite live data.
    pub(super) async fn identify(
        (api, storage): (ApiServer, Storage),
        status: &ShardStatus,
    ) -> anyhow::Result<Self> {
        let Storage { shard, prefix, .. } = &storage;
        if let Some(problem) = &status.problem {
            bail!("shard \"{shard}\" is down: at {}, it {problem}; start it, or check its `url`", status.url);
        }
        let cluster_uid = uid_if_backed_by(&storage, &api).await?.with_context(|| {
            format!(
                "the etcd of shard \"{shard}\" does not hold under {prefix} what its API server serves. Make `etcd` in the config \
                 match that server's --etcd-servers and --etcd-prefix, and let `lookupKubeconfig` name that server and not the gate"
            )
        })?;
        let mut servers = Vec::new();
        for EndpointStatus { url, address, .. } in status.endpoints.iter().filter(|endpoint| endpoint.healthy)
        {
            let other_server = || {
                format!(
                    "the gate has shard \"{shard}\" at {url}, and its `etcd` and `lookupKubeconfig` must be that server's"
                )
            };
            let server = api.at(url, address.as_deref().map(str::parse).transpose()?);
            let uid = uid_if_backed_by(&storage, &server).await.with_context(other_server)?;
            ensure!(uid.is_some(), "{}, but they are another's; correct them in the config", other_server());
            servers.push(server);
        }
        let own_url = api.kubeconfig.server()?;
        if status.endpoints.iter().all(|endpoint| endpoint.url != own_url.trim_end_matches('/')) {
            servers.push(api.clone());
        }
        let unhealthy = status.endpoints.iter().filter(|endpoint| !endpoint.healthy).cloned().collect();
        Ok(Self { storage, api, servers, unhealthy, cluster_uid })
    }

    /// Runs `check` against all API servers at once.
    pub(super) async fn on_each_server(
        &self,
        check: impl AsyncFn(&ApiServer) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        try_join_all(self.servers.iter().map(|server| check(server))).await.map(drop)
    }

    pub(super) async fn ensure_ready(&self) -> anyhow::Result<()> {
        let ready = self.on_each_server(async |server| Ok(server.ready().await?)).await;
        ready.with_context(|| format!("shard \"{}\" has become unhealthy", self.storage.shard))
    }
}

/// The UID of the server's `kube-system`, if the server keeps its objects in `storage`.
async fn uid_if_backed_by(storage: &Storage, api: &ApiServer) -> anyhow::Result<Option<String>> {
    let before = storage.etcd.revision().await?;
    let list = api.get("/api/v1/namespaces?fieldSelector=metadata.name%3Dkube-system").await?;
    let stored = storage.etcd.get(storage.absolute(b"namespaces/kube-system")).await?;
    let after = storage.etcd.revision().await?;
    let namespace = &list["items"][0];
    let revision = |of: &Value| of["metadata"]["resourceVersion"].as_str()?.parse().ok();
    let uid = namespace["metadata"]["uid"].as_str().unwrap_or_default();
    let is_that_object = stored.is_some_and(|stored| {
        let has_uid =
            stored.value.starts_with(b"k8s:enc:") || memmem::find(&stored.value, uid.as_bytes()).is_some();
        has_uid && revision(namespace) == Some(stored.mod_revision)
    });
    // An etcd restored from this one's snapshot has the same object, but its current revision will have diverged.
    let is_that_revision = revision(&list).is_some_and(|listed: i64| (before..=after).contains(&listed));
    Ok((is_that_object && is_that_revision).then(|| uid.into()))
}

/// The addresses at which the gate reaches an endpoint.
pub(super) async fn addresses_of(endpoint: &EndpointStatus) -> anyhow::Result<Vec<SocketAddr>> {
    let origin: Origin = endpoint.url.parse()?;
    Ok(match &endpoint.address {
        Some(address) => vec![SocketAddr::new(address.parse()?, origin.port())],
        None => origin.addresses().await?,
    })
}

/// Whether nothing listens at an endpoint. A server that starts there later reads any seal before it takes a write.
pub(super) async fn is_stopped(endpoint: &EndpointStatus) -> bool {
    let Ok(addresses) = addresses_of(endpoint).await else { return false };
    let connected = timeout(CONNECT_TIMEOUT, TcpStream::connect(&*addresses)).await;
    matches!(connected, Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused)
}
