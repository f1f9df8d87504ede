//! The page of one replica tells of the others.

use serde_json::json;

use super::fleet;
use crate::support::browser::Browser;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs kube-apiserver, etcd and Chromium; run scripts/test"]
async fn the_page_shows_another_replicas_migration_its_faults_and_its_death() {
    let (mut fleet, _mocks) = fleet(json!({})).await;
    fleet.config["faults"] = json!({"enabled": true});
    let mut replicas = fleet.start::<2>().await;
    let id = replicas[1].close_for("team", "b").await["id"].as_str().unwrap().to_owned();
    let mut tab = Browser::on_page(&replicas[0], &format!("#cluster=team&id={id}")).await;
    tab.until_it_shows("#report", &format!("Migration {id} Migrating")).await;
    tab.until_it_shows("#replicas", "r0 (this)").await;
    replicas[1].finish("team").await;
    replicas[1].fault("respond: {code: 429}").await;
    tab.until_it_shows("#cluster", "Cluster team Fenced Shard b").await;
    tab.until_title_is("Active: faults on r1").await;
    replicas[1].gate.kill().await;
    tab.until_title_is("Unhealthy: replica r1").await;
}
