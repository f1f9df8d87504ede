//! The page of a gate that follows kcp.

use super::{CLOSED, Following};
use crate::support::{browser::Browser, kube::ApiServer};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs kube-apiserver, etcd and Chromium; run scripts/test"]
async fn the_page_shows_an_abandoned_cluster_first_and_then_where_kcp_has_moved_it() {
    let server = ApiServer::shared(0).await;
    let site =
        Following::with("paged", server, &server.root, |config| config["kcp"]["shard"] = "alpha".into())
            .await;
    let mut tab = Browser::on_page(&site.gate, "#find=paged").await;
    site.create("a").await;
    site.set_phase("a", "Migrating").await;
    site.until_it_is(CLOSED).await;
    site.delete("a").await;
    tab.until_title_is("Unhealthy: the follower").await;
    tab.until_it_shows("#health", "because the LogicalClusterMigration was deleted").await;
    site.create("a").await;
    site.set_phase("a", "Completed").await;
    tab.until_it_shows("#clusters", "paged beta Away").await;
    tab.until_it_shows("#follower", "Shard alpha").await;
}
