//! Verifies, while the cluster is still open, that the destination holds the copy and can serve it.

use std::time::Duration;

use anyhow::{bail, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep};
use transport::kube_client::ApiError;

use crate::{
    MAX_LISTED_KEYS,
    api_server::{ApiServer, LISTS_AT_ONCE, name_of},
    compare::{Change, ChangeKind, Size, compare},
    keys,
    storage::Storage,
    writer::Writer,
};

/// How long the destination may take to serve the custom resources that were just copied.
const SERVING_TIMEOUT: Duration = Duration::from_secs(20);
const SERVING_INTERVAL: Duration = Duration::from_millis(250);

/// The origin's objects, and the keys among them that the destination's API server has changed.
pub(super) struct Verified {
    pub(super) size: Size,
    pub(super) changed_by_destination: Vec<String>,
}

/// Compares every key and value with the origin's at the given revision. Keys that the destination's own API server has
/// changed are copied again and reported. Any other difference is an error.
pub(super) async fn keys_are_equal(
    origin: (&Storage, i64),
    (destination, floor): (&Storage, i64),
    writer: &mut Writer<'_>,
) -> anyhow::Result<Verified> {
    let mut changed_by_destination = Vec::new();
    let size = compare(origin, (destination, floor), async |changes: Vec<Change>, _| {
        for Change { key, kind } in &changes {
            let is_maintained = match kind {
                // A leased key may expire on the destination just before it does on the origin.
                ChangeKind::Touch { .. } | ChangeKind::Put { lease: 1.., .. } => continue,
                ChangeKind::Put { value, .. } => keys::is_maintained(key, value),
                ChangeKind::Delete { is_maintained } => *is_maintained,
            };
            ensure!(
                is_maintained,
                "the key {} has changed on shard \"{}\" since it was copied; stop whatever writes to that shard, such \
                 as a controller manager that is connected to it",
                destination.show(key),
                destination.shard
            );
            if changed_by_destination.len() < MAX_LISTED_KEYS && !keys::is_event(key) {
                changed_by_destination.push(destination.show(key));
            }
        }
        writer.apply(changes).await
    });
    Ok(Verified { size: size.await?, changed_by_destination })
}

/// Lists every resource through one API server of the destination, which proves that the server can decrypt and decode
/// the copy, and brings its watch caches above the floor. Only warns about a resource that the origin cannot list either.
pub(super) async fn every_resource_lists(
    origin: &ApiServer,
    destination: &ApiServer,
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
            Err(error) if error.code == Some(500) && !error.to_string().contains("conversion webhook") => {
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
    }
}

/// Returns the resources that have objects on the origin, and that the destination does not serve.
async fn list_every_resource(
    origin: &ApiServer,
    destination: &ApiServer,
    warnings: &mut Vec<String>,
) -> Result<Vec<String>, ApiError> {
    let (wanted, served) = tokio::try_join!(origin.stored_resources(), destination.stored_resources())?;
    let mut unserved = Vec::new();
    for resource in
        wanted.iter().filter(|wanted| !served.iter().any(|served| name_of(served) == name_of(wanted)))
    {
        if !origin.peek(resource).await?.is_empty() {
            unserved.push(name_of(resource));
        }
    }
    if !unserved.is_empty() {
        return Ok(unserved);
    }
    let list = async |resource| match destination.list_all(resource).await {
        Err(error) if error.code == Some(500) => match origin.list_all(resource).await {
            Err(too) if too.code == Some(500) => {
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
