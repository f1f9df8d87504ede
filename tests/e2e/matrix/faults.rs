//! Real client-go informers under a fault.

use serde_json::{Value, json};
use tokio::process::Command;

use super::client::launcher;
use crate::support::{kube::Site, process::run};

#[tokio::test]
#[ignore = "needs real API servers and client libraries; run scripts/matrix"]
async fn one_informer_fails_to_sync_while_discovery_and_another_work() {
    let site = Site::with_faults().await;
    let files = site.kubectl(&site.alice);
    let sync = async |timeout: &str, watch_list: bool| {
        let mut command = Command::new(launcher("sync"));
        command.arg(timeout).env("KUBECONFIG", &files.kubeconfig).env("NAMESPACE", &site.namespace);
        command.env("KUBE_FEATURE_WatchListClient", watch_list.to_string());
        serde_json::from_str::<Value>(&run(&mut command).await.ok()).unwrap()
    };
    site.gate
        .run("fault add outage --verb list,watch --resource configmaps --respond 503 --for 3m")
        .await
        .ok();
    let failed = json!({"discovery": true, "configmaps": false, "leases": true});
    assert_eq!(tokio::join!(sync("4s", true), sync("4s", false)), (failed.clone(), failed));

    site.gate.run("fault remove outage").await.ok();
    assert_eq!(sync("30s", true).await, json!({"discovery": true, "configmaps": true, "leases": true}));
}
