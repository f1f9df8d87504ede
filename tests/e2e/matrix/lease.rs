//! How long a cluster can be closed before controller-runtime loses its Lease.

use std::time::Duration;

use futures_util::future::join_all;

use super::client::{Library, Running};
use crate::support::{kube::Site, until};

async fn keeps_its_lease(library: Library, window: Duration) -> bool {
    let site = Site::new().await;
    let mut manager = Running::start(library, &site.alice, site.namespace.clone());
    manager.process.line_with(r#"{"leader":true}"#).await;
    site.gate.close_for("team", "b").await;
    let prefix = format!("/registry/leases/{}/", site.namespace);
    tokio::join!(tokio::time::sleep(window), site.b.etcd.copy_from(&site.a.etcd, &prefix));
    let lease = format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases/matrix", site.namespace);
    let read = async || site.b.root.get(&lease).await.ok()["spec"].take();
    let copied = read().await;
    site.gate.finish("team").await;
    until("a renewal or an exit", async || {
        manager.has_exited() || read().await["renewTime"] != copied["renewTime"]
    })
    .await;
    let now = read().await;
    !manager.has_exited()
        && ["holderIdentity", "acquireTime", "leaseTransitions"].iter().all(|key| now[key] == copied[key])
}

#[tokio::test]
#[ignore = "needs real API servers and client libraries; run scripts/matrix"]
async fn controller_runtime_keeps_its_lease_through_a_short_move_only() {
    let library = Library::named("controller-runtime");
    let kept =
        join_all([5, 8, 13].map(|seconds| keeps_its_lease(library, Duration::from_secs(seconds)))).await;
    assert_eq!(kept, [true, true, false]);
}
