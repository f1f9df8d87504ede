//! Finds the gate of a shard that `kcp.gates` does not list, at the `baseURL` of kcp's Shard object.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, anyhow, ensure};
use serde_json::Value;
use tokio::time::timeout;
use transport::{
    http::{MAX_BODY_BYTES, Request, connect::Origin, read_body},
    kube_client::{self, ApiClient, Remote},
    kubeconfig::KubeconfigSource,
    sync::lock,
};
use wire::ShardName;

use super::dump::{ONLY_BYPASS, QUESTION_PATH};
use crate::upstream::{AuthMethod, Shard};

const CALL_TIMEOUT: Duration = Duration::from_secs(5);
pub(crate) const ADVICE: &str =
    "Name it under kcp.gates or, if that shard has no gate, the shard under kcp.shardsWithoutGate";
const SHARDS: &str = "apis/core.kcp.io/v1alpha1/shards";

pub(crate) struct GateFinder {
    client: ApiClient,
    /// The path at which the client lists Shards.
    path: String,
    /// The gate that was found last, so that the pages of one dump share its connection.
    last: Mutex<Option<Arc<Shard>>>,
}

impl GateFinder {
    /// The cache server has every Shard. Otherwise they are in the workspace `root`.
    pub(super) fn new(kubeconfig: KubeconfigSource, server: &str) -> Self {
        let remote = Remote::new(Some(kubeconfig));
        let (remote, path) = match server.contains("/clusters/") && !server.contains("/services/cache/") {
            true => (remote.without_cluster_prefix(), format!("/clusters/root/{SHARDS}")),
            false => (remote, format!("/{SHARDS}")),
        };
        let client =
            ApiClient::new(kube_client::client(remote), "the server of kcp.kubeconfig", CALL_TIMEOUT);
        Self { client, path, last: Mutex::default() }
    }

    /// The gate of the shard `name`. It is verified with the CA of this gate's `own` shard.
    pub(super) async fn find(&self, name: &ShardName, own: &Shard) -> anyhow::Result<Arc<Shard>> {
        let list: Value = self.client.get(&self.path).await?;
        let shard = list["items"]
            .as_array()
            .into_iter()
            .flatten()
            .find(|shard| shard["metadata"]["name"] == name.as_str());
        let url = shard.and_then(|shard| shard["spec"]["baseURL"].as_str());
        let origin: Origin = url.context("kcp has no such Shard, or none with a baseURL")?.parse()?;
        ensure!(origin.is_tls() || !own.origins[0].is_tls(), "its baseURL is plain HTTP");
        let last = lock(&self.last).clone().filter(|last| last.name == *name && last.origins[0] == origin);
        let gate = last.map_or_else(|| own.other_gate(name.clone(), &origin).map(Arc::new), Ok)?;
        *lock(&self.last) = Some(gate.clone());
        Ok(gate)
    }

    /// Checks that a gate which follows kcp answers at the Shard's `baseURL`, and returns that URL.
    pub(crate) async fn check(&self, name: &ShardName, own: &Shard) -> anyhow::Result<String> {
        self.forget();
        let gate = self.find(name, own).await?;
        let url = gate.origins[0].to_string();
        let mut request = Request::default();
        *request.uri_mut() = format!("/clusters/*/{QUESTION_PATH}").parse()?;
        let answer = async {
            read_body(gate.send(request, AuthMethod::Anonymous).await?.into_body(), MAX_BODY_BYTES).await
        };
        let answer = timeout(CALL_TIMEOUT, answer).await.unwrap_or_else(|late| Err(late.into()));
        let answer = answer.map_err(|error| anyhow!("{url} {error}"))?;
        ensure!(String::from_utf8_lossy(&answer).contains(ONLY_BYPASS), "{url} is no gate that follows kcp");
        Ok(url)
    }

    /// Drops the last gate, whose certificates may have been renewed since it was found.
    pub(super) fn forget(&self) {
        lock(&self.last).take();
    }
}
