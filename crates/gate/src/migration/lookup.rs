//! Asks kcp which cluster a workspace path names, where the config has not declared it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow, ensure};
use http::StatusCode;
use serde_json::Value;
use tokio::time::timeout;
use tracing::warn;
use transport::{
    http::{Body, MAX_BODY_BYTES, read_body},
    kube_client::Remote,
    kubeconfig::KubeconfigSource,
    throttle::LogThrottle,
};
use wire::{ClusterName, WorkspacePath};

use super::cache::RateLimitedCache;

const MAX_PATHS: usize = 20_000;
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);
/// Short, because a workspace that is deleted and recreated has a new cluster under the old path.
const ANSWER_LIFETIME: Duration = Duration::from_secs(5);
const FAILURE_LIFETIME: Duration = Duration::from_secs(1);

pub(crate) struct Lookup {
    /// The shards to ask, in the config's order.
    remotes: Vec<Remote>,
    clusters: RateLimitedCache<WorkspacePath, ClusterName>,
    log_throttle: LogThrottle,
}

impl Lookup {
    /// `None` if no shard has a `lookupKubeconfig`.
    pub(crate) fn new(kubeconfigs: Vec<KubeconfigSource>) -> Option<Arc<Self>> {
        let remotes = Vec::from_iter(
            kubeconfigs.into_iter().map(|source| Remote::new(Some(source)).without_cluster_prefix()),
        );
        (!remotes.is_empty()).then(|| {
            Arc::new(Self {
                remotes,
                clusters: RateLimitedCache::new(MAX_PATHS),
                log_throttle: LogThrottle::default(),
            })
        })
    }

    /// The cluster that `path` names. With `since`, a cached name counts only if it was looked up then or later.
    pub(crate) async fn resolve(&self, path: &WorkspacePath, since: Option<Instant>) -> Option<ClusterName> {
        self.clusters.get(path, since, || self.ask_each(path)).await
    }

    async fn ask_each(&self, path: &WorkspacePath) -> (Option<ClusterName>, Duration) {
        for remote in &self.remotes {
            match timeout(LOOKUP_TIMEOUT, ask(remote, path))
                .await
                .unwrap_or_else(|elapsed| Err(elapsed.into()))
            {
                Ok(Some(cluster)) => return (Some(cluster), ANSWER_LIFETIME),
                Err(error) if self.log_throttle.is_due() => {
                    warn!(%path, error = format!("{error:#}"), "cannot resolve a workspace path");
                }
                _ => {}
            }
        }
        (None, FAILURE_LIFETIME)
    }
}

/// Reads the path's LogicalCluster. Every cluster has one, and kcp annotates each object with its cluster's name.
async fn ask(remote: &Remote, path: &WorkspacePath) -> anyhow::Result<Option<ClusterName>> {
    let target = format!("/clusters/{path}/apis/core.kcp.io/v1alpha1/logicalclusters/cluster");
    let response = remote.send(http::Request::get(target).body(Body::empty())?).await?;
    if response.status() == StatusCode::NOT_FOUND {
        return Ok(None);
    }
    ensure!(response.status() == StatusCode::OK, "the shard answered {}", response.status());
    let body = read_body(response.into_body(), MAX_BODY_BYTES).await.map_err(|error| anyhow!(error))?;
    let object: Value = serde_json::from_slice(&body)?;
    let name = object["metadata"]["annotations"]["kcp.io/cluster"].as_str();
    Ok(Some(name.context("the LogicalCluster has no kcp.io/cluster annotation")?.parse()?))
}
