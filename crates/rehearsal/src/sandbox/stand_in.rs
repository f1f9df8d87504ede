//! Stands in for a scheduler, a kubelet and a storage driver. It runs no container and stores no data.
//!
//! It polls its caches of Pods, PVCs and PVs ten times a second, and makes the change that each needs next. A failed
//! change is retried at the next poll.

use std::{fmt::Debug, future::ready, sync::Arc, time::Duration};

use futures_util::{StreamExt, future::join_all};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, Pod};
use kube::{
    Api,
    runtime::{WatchStreamExt, reflector, watcher},
};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::{pods, volumes};
use crate::Cluster;

const INTERVAL: Duration = Duration::from_millis(100);

/// Creates the node and the default storage class, and starts the stand-in.
pub(super) async fn start(cluster: Arc<Cluster>, minor: u32) -> anyhow::Result<AbortOnDropHandle<()>> {
    cluster.create("/api/v1/nodes", &pods::node(minor)).await?;
    let class = json!({
        "metadata": {"name": "standard", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}},
        "provisioner": volumes::PROVISIONER,
        "allowVolumeExpansion": true,
    });
    cluster.create("/apis/storage.k8s.io/v1/storageclasses", &class).await?;
    Ok(AbortOnDropHandle::new(tokio::spawn(run(cluster))))
}

async fn run(cluster: Arc<Cluster>) {
    let client = cluster.client();
    let (pods, _watch) = cache::<Pod>(&client);
    let (claims, _watch) = cache::<PersistentVolumeClaim>(&client);
    let (volumes, _watch) = cache::<PersistentVolume>(&client);
    loop {
        sleep(INTERVAL).await;
        let all_pods = pods.state();
        let all_claims = claims.state();
        let all_volumes = volumes.state();
        tokio::join!(
            join_all(all_pods.iter().map(|pod| pods::advance(&cluster, pod, &claims))),
            join_all(all_claims.iter().map(|claim| volumes::advance_claim(&cluster, claim))),
            join_all(all_volumes.iter().map(|volume| volumes::reclaim(&cluster, volume, &claims))),
        );
    }
}

/// A cache of all objects of one kind, and the task that fills it.
fn cache<K>(client: &kube::Client) -> (reflector::Store<K>, AbortOnDropHandle<()>)
where
    K: kube::Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
{
    let (store, writer) = reflector::store();
    let events = watcher(Api::<K>::all(client.clone()), watcher::Config::default()).default_backoff();
    (store, AbortOnDropHandle::new(tokio::spawn(events.reflect(writer).for_each(|_| ready(())))))
}
