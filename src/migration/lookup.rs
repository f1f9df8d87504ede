//! Asks kcp which cluster a workspace path names, where the config has not declared it.

use std::{
    convert::Infallible,
    num::NonZeroU32,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow, ensure};
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use http::StatusCode;
use quick_cache::sync::Cache;
use serde_json::Value;
use tokio::{sync::Mutex, time::timeout};
use tracing::warn;

use crate::{
    api::{ClusterName, WorkspacePath},
    message::{Body, MAX_BODY_BYTES, read_body},
    throttle::Throttle,
    upstream::Remote,
};

const MAX_PATHS: usize = 20_000;
const NEW_PATHS_PER_SECOND: NonZeroU32 = NonZeroU32::new(200).unwrap();
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);
/// Short, because a workspace that is deleted and made again has a new cluster under the old path.
const ANSWER_LIFETIME: Duration = Duration::from_secs(5);
const FAILURE_LIFETIME: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Entry {
    cluster: Option<ClusterName>,
    /// Its lookups are then outside the rate limit, so that made-up paths cannot crowd it out.
    has_resolved: bool,
    /// When the shard was asked, and until when its answer stands.
    validity: Option<(Instant, Instant)>,
}

pub(crate) struct Lookup {
    /// In the order of the shards.
    remotes: Vec<Remote>,
    /// Holding an entry's lock is the right to look that path up.
    known: Cache<WorkspacePath, Arc<Mutex<Entry>>>,
    limiter: DefaultDirectRateLimiter,
    complaints: Throttle,
}

impl Lookup {
    /// `None` without any shard to ask.
    pub(crate) fn new(remotes: Vec<Remote>) -> Option<Self> {
        let limiter = RateLimiter::direct(Quota::per_second(NEW_PATHS_PER_SECOND));
        (!remotes.is_empty()).then(|| Self {
            remotes,
            known: Cache::new(MAX_PATHS),
            limiter,
            complaints: Throttle::default(),
        })
    }

    /// With `since`, only by a question that was put then or later.
    pub(crate) async fn resolve(&self, path: &WorkspacePath, since: Option<Instant>) -> Option<ClusterName> {
        let Ok(entry) = self.known.get_or_insert_with(path, || Ok::<_, Infallible>(Arc::default()));
        let mut entry = entry.lock().await;
        let (now, is_failure) = (Instant::now(), entry.cluster.is_none());
        if entry.validity.is_some_and(|(asked, until)| now < until && (is_failure || since <= Some(asked))) {
            return entry.cluster.clone();
        }
        if !entry.has_resolved && self.limiter.check().is_err() {
            return None;
        }
        let cluster = self.ask_each(path).await;
        let lifetime = if cluster.is_some() { ANSWER_LIFETIME } else { FAILURE_LIFETIME };
        let has_resolved = entry.has_resolved || cluster.is_some();
        *entry = Entry {
            cluster: cluster.clone(),
            has_resolved,
            validity: Some((now, Instant::now() + lifetime)),
        };
        cluster
    }

    async fn ask_each(&self, path: &WorkspacePath) -> Option<ClusterName> {
        for remote in &self.remotes {
            match timeout(LOOKUP_TIMEOUT, ask(remote, path))
                .await
                .unwrap_or_else(|elapsed| Err(elapsed.into()))
            {
                Ok(Some(cluster)) => return Some(cluster),
                Err(error) if self.complaints.is_due() => {
                    warn!(%path, error = format!("{error:#}"), "cannot resolve a workspace path");
                }
                _ => {}
            }
        }
        None
    }
}

/// Every cluster holds one LogicalCluster, and kcp marks each object with its cluster's name.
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
