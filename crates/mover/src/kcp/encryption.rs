//! Whether the destination can decrypt a workspace. kcp copies raw values, and then deletes the origin's.
//!
//! It cannot be tried beforehand: one value that a shard cannot decrypt breaks its watch cache for every tenant. So the
//! shards' encryption configs are compared, by the hashes in their metrics.

use std::time::Duration;

use anyhow::{anyhow, bail, ensure};
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep};
use transport::kube_client::ApiError;
use wire::{ClusterName, ShardName};

use super::{KcpMoveRequest, calls::Kcp};
use crate::api_server::{ApiServer, LISTS_AT_ONCE, name_of};

/// How the metrics show the providers whose values can be decrypted only under the same etcd key.
const KEY_BOUND_PROVIDERS: [&str; 2] = ["k8s:enc:aesgcm:", "k8s:enc:kms:"];
const CATCH_UP_TIME: Duration = Duration::from_secs(5);
const ADVICE: &str = "If the destination has all of the origin's encryption keys and the same etcd prefix, or nothing is \
                      encrypted, say so with --destination-can-decrypt";

/// `shards` are the origin and the destination, each at its own URL.
pub(super) async fn ensure_decryptable(
    request: &KcpMoveRequest,
    origin: &str,
    shards: [&Kcp; 2],
) -> anyhow::Result<()> {
    let destination = &request.destination;
    let metrics_of = async |shard: &Kcp, name: &str| {
        let metrics = shard.metrics().await;
        metrics.map_err(|error| {
            anyhow!("the encryption of shard {name:?} cannot be compared: {error:#}. Let this user get its /metrics. {ADVICE}")
        })
    };
    let metrics = metrics_of(shards[0], origin).await?;
    let ours = metrics.encryption_hashes();
    if ours.is_empty() {
        return Ok(());
    }
    let theirs = metrics_of(shards[1], destination.as_str()).await?;
    ensure!(
        ours.is_subset(&theirs.encryption_hashes()),
        "shard {origin:?} encrypts objects, and shard \"{destination}\" has another --encryption-provider-config or none. kcp would \
         delete the only copy that can be read. {ADVICE}"
    );
    let prefix = |shard: &ShardName| Some(request.config.as_ref()?.kcp_etcd(shard).ok()??.prefix);
    let own_prefix = prefix(&origin.parse()?);
    ensure!(
        !KEY_BOUND_PROVIDERS.iter().any(|provider| metrics.mentions(provider))
            || (own_prefix.is_some() && own_prefix == prefix(destination)),
        "shard {origin:?} binds encrypted objects to their etcd keys, and kcp.gates[].etcd does not show the same prefix for it and \
         for shard \"{destination}\". {ADVICE}"
    );
    Ok(())
}

/// Lists each of the moved workspace's resources, which makes the destination decrypt every object. Returns a warning if
/// some could not be tried.
pub(super) async fn read_back(
    request: &KcpMoveRequest,
    cluster: &ClusterName,
) -> anyhow::Result<Option<String>> {
    let server = request.kubeconfig.server()?;
    let front_proxy = server.split("/clusters/").next().unwrap_or_default().trim_end_matches('/');
    let workspace = ApiServer::new(request.kubeconfig.clone(), &request.destination);
    let workspace = workspace.at(&format!("{front_proxy}/clusters/{cluster}"), None);
    let deadline = Instant::now() + CATCH_UP_TIME;
    let resources = match patiently(deadline, async || workspace.stored_resources().await).await {
        Ok(resources) => resources,
        Err(error) => return Ok(Some(format!("the workspace could not be read back: {error}"))),
    };
    let lists = stream::iter(&resources).map(async |resource| {
        (resource, patiently(deadline, async || workspace.list_all(resource).await).await)
    });
    let lists: Vec<_> = lists.buffered(LISTS_AT_ONCE).collect().await;
    let mut untried = Vec::new();
    for (resource, listed) in lists {
        match listed {
            Err(error) if error.code == Some(500) => bail!(
                "the cluster has moved, but its {} cannot be read: {error}. If the origin encrypted them, add its keys to the \
                 destination's --encryption-provider-config",
                name_of(resource)
            ),
            Err(_) => untried.push(name_of(resource)),
            Ok(()) => {}
        }
    }
    Ok((!untried.is_empty()).then(|| format!("this user could not read back {}", api::listed(&untried))))
}

/// Repeats a call that fails as it does while the front-proxy and the destination catch up with the move.
async fn patiently<T>(deadline: Instant, call: impl AsyncFn() -> Result<T, ApiError>) -> Result<T, ApiError> {
    loop {
        match call().await {
            Err(error) if error.code != Some(500) && Instant::now() < deadline => {
                sleep(CATCH_UP_TIME / 20).await
            }
            result => return result,
        }
    }
}
