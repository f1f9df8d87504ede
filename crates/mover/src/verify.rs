//! Verifies that a shard can decrypt and decode a copy, by reading all of it through the API.

use std::time::Duration;

use anyhow::bail;
use futures_util::{StreamExt, TryStreamExt, stream};
use kube::discovery::ApiResource;
use tokio::time::{Instant, sleep};
use transport::kube_client::ApiError;

use crate::{
    api_server::{ApiServer, LISTS_AT_ONCE, name_of},
    end::MoveEnd,
    keys,
};

/// How long the destination may take to serve the custom resources that were just copied.
const SERVING_TIMEOUT: Duration = Duration::from_secs(20);
const SERVING_INTERVAL: Duration = Duration::from_millis(250);

/// Lists every resource through one API server of the destination, which proves that the server can decrypt and decode
/// the copy, and brings its watch caches above the floor. Only warns about an object that the origin cannot read either.
pub(super) async fn every_resource_lists(
    origin: &MoveEnd,
    destination: &ApiServer,
    mut catch_up: impl AsyncFnMut() -> anyhow::Result<()>,
    warnings: &mut Vec<String>,
) -> anyhow::Result<()> {
    let deadline = Instant::now() + SERVING_TIMEOUT;
    loop {
        let is_last_try = Instant::now() > deadline;
        match list_every_resource(origin, destination, warnings).await {
            Ok(unserved) if unserved.is_empty() => return Ok(()),
            Ok(unserved) if is_last_try => bail!(
                "shard \"{}\" does not serve {}, of which the cluster has objects; give its API server the origin's \
                 --runtime-config and --feature-gates",
                destination.shard,
                unserved.join(", ")
            ),
            Err(error) if error.code == Some(500) && !needs_webhook(&error) => {
                bail!(
                    "{error}. If the origin encrypts that resource, the destination needs the same keys in its \
                 --encryption-provider-config, and the same etcd prefix"
                )
            }
            Err(error) if is_last_try || !matches!(error.code, Some(404 | 410 | 429 | 503 | 504)) => {
                bail!(error)
            }
            _ => sleep(SERVING_INTERVAL).await,
        }
        // The origin may have got a definition since the last changes were copied.
        catch_up().await?;
    }
}

/// Returns the resources that have objects on the origin, and that the destination does not serve.
async fn list_every_resource(
    origin: &MoveEnd,
    destination: &ApiServer,
    warnings: &mut Vec<String>,
) -> Result<Vec<String>, ApiError> {
    let (wanted, served) = tokio::try_join!(origin.api.stored_resources(), destination.stored_resources())?;
    let mut unserved = Vec::new();
    for resource in
        wanted.iter().filter(|wanted| !served.iter().any(|served| name_of(served) == name_of(wanted)))
    {
        if !origin.api.peek(resource).await?.is_empty() {
            unserved.push(name_of(resource));
        }
    }
    if !unserved.is_empty() {
        return Ok(unserved);
    }
    let list = async |resource| match destination.list_all(resource).await {
        Err(error) if error.code == Some(500) => match origin.api.list_all(resource).await {
            Err(too) if too.code == Some(500) => {
                each_object_reads(origin, destination, resource, error).await?;
                Ok(Some(format!("{} can be listed on neither shard: {too}", name_of(resource))))
            }
            _ => Err(error),
        },
        listed => listed.map(|()| None),
    };
    let broken: Vec<_> =
        stream::iter(&served).map(list).buffer_unordered(LISTS_AT_ONCE).try_collect().await?;
    warnings
        .extend(Vec::from_iter(broken.into_iter().flatten().filter(|warning| !warnings.contains(warning))));
    Ok(unserved)
}

/// For a resource that neither shard can list: fails if the destination cannot read an object that the origin can.
/// `list_error` is returned if the objects' keys cannot be found.
async fn each_object_reads(
    origin: &MoveEnd,
    destination: &ApiServer,
    resource: &ApiResource,
    list_error: ApiError,
) -> Result<(), ApiError> {
    let Some(names) = names_of(origin, resource).await.ok().filter(|names| !names.is_empty()) else {
        return Err(list_error);
    };
    // Without its conversion webhook no object can be read, and each attempt may last until a timeout.
    let most = if needs_webhook(&list_error) { LISTS_AT_ONCE } else { usize::MAX };
    let read = async |name| match destination.read(resource, name).await {
        Err(ours) if ours.code == Some(500) => match origin.api.read(resource, name).await {
            Err(theirs) if theirs.is_not_found() || needs_webhook(&theirs) == needs_webhook(&ours) => Ok(()),
            _ => Err(ours),
        },
        Err(error) if error.is_not_found() => Ok(()),
        read => read,
    };
    stream::iter(names.iter().take(most))
        .map(Ok)
        .try_for_each_concurrent(LISTS_AT_ONCE, |name| read(name))
        .await
}

/// The names of a resource's objects, each as `namespace/name` if it has a namespace.
async fn names_of(shard: &MoveEnd, resource: &ApiResource) -> anyhow::Result<Vec<String>> {
    let mut names = Vec::new();
    for prefix in keys::prefixes_of(&resource.group, &resource.plural) {
        let mut scan = shard.storage.scan(&keys::under(&prefix), None);
        while let Some(stored) = scan.next().await? {
            names.push(
                String::from_utf8_lossy(&stored.key[shard.storage.prefix.len() + prefix.len()..]).into(),
            );
        }
        if !names.is_empty() {
            break;
        }
    }
    Ok(names)
}

fn needs_webhook(error: &ApiError) -> bool {
    error.cause.as_deref().is_some_and(|cause| cause.contains("conversion webhook"))
}
