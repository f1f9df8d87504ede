//! A version that one replica has handed out counts on all.

use serde_json::json;
use tempfile::NamedTempFile;

use crate::support::{
    fleet::Fleet,
    gate::config,
    kube::{Site, named, version},
    pki::{SERVERS, USERS},
    until,
};

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn replicas_ask_each_other_before_they_expire_a_version() {
    let Site { a, configmaps, .. } = Site::new().await;
    let replicas = Fleet::new(config("kubernetes", &[&a.url])).await.start::<3>().await;
    let [first, second, third] = replicas.each_ref().map(|replica| replica.client.token("alice-token"));
    let watch_from = |version: &str| format!("{configmaps}?watch=1&resourceVersion={version}");
    let old = first.send("POST", &configmaps, named("one")).await.ok();
    first.send("POST", &configmaps, named("two")).await.ok();
    replicas[0].reopen("team").await;
    second.open(&watch_from(version(&old))).await.assert_expires().await;

    let page = first.get(&format!("{configmaps}?limit=1")).await.ok();
    second
        .get(&format!("{configmaps}?limit=1&continue={}", page["metadata"]["continue"].as_str().unwrap()))
        .await
        .ok();
    let mut watch = third.open(&watch_from(version(&page))).await;
    replicas[2].client.token("bob-token").open(&watch_from(version(&page))).await.assert_expires().await;
    a.root.send("POST", &configmaps, named("three")).await.ok();
    let last = watch.event().await.unwrap()["object"].take();
    drop(watch);

    // The last version of a watch counts on another replica. An object's version does too, but only for that object.
    let mut resumed = first.open(&watch_from(version(&last))).await;
    let four = second.send("POST", &configmaps, named("four")).await.ok();
    assert_eq!(resumed.event().await.unwrap()["object"], four);
    let mut single =
        third.open(&format!("{}&fieldSelector=metadata.name=four", watch_from(version(&four)))).await;
    third.open(&watch_from(version(&four))).await.assert_expires().await;
    a.root.send("DELETE", &format!("{configmaps}/four"), "").await.ok();
    assert_eq!(single.event().await.unwrap()["type"], "DELETED");

    // A version that only a frozen replica knows is expired. One that a running replica knows still passes.
    let from_silent = first.get(&configmaps).await.ok();
    replicas[0].process.signal("STOP");
    third.open(&watch_from(version(&from_silent))).await.assert_expires().await;
    let mut watch = third.open(&watch_from(version(&second.get(&configmaps).await.ok()))).await;
    a.root.send("POST", &configmaps, named("five")).await.ok();
    assert_eq!(watch.event().await.unwrap()["type"], "ADDED");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_replica_takes_a_peer_ca_on_sighup_and_when_its_file_changes() {
    let Site { a, configmaps, .. } = Site::new().await;
    let (mut fleet, peer_ca) =
        (Fleet::new(config("kubernetes", &[&a.url])).await, NamedTempFile::new().unwrap());
    std::fs::write(&peer_ca, SERVERS.pem()).unwrap();
    fleet.config["state"]["kubernetes"]["peerCAFile"] = json!(peer_ca.path());
    let [writer, asker] = fleet.start().await;
    writer.reopen("team").await;
    let is_believed = async || {
        let made = writer
            .client
            .token("alice-token")
            .send("POST", &configmaps, json!({"metadata": {"generateName": "x"}}))
            .await
            .ok();
        let (name, version) = (made["metadata"]["name"].as_str().unwrap(), version(&made));
        let target =
            format!("{configmaps}?watch=1&fieldSelector=metadata.name={name}&resourceVersion={version}");
        let mut watch = asker.client.token("alice-token").open(&target).await;
        a.root.send("DELETE", &format!("{configmaps}/{name}"), "").await.ok();
        let event = watch.event().await.unwrap();
        assert!(event["type"] == "DELETED" || event["object"]["code"] == 410, "{event}");
        event["type"] == "DELETED"
    };
    assert!(is_believed().await);

    // A reload on SIGHUP marks every file as read, so it must also put the changed peer CA in force.
    std::fs::write(&peer_ca, USERS.pem()).unwrap();
    asker.process.signal("HUP");
    until("the peer to be distrusted", async || !is_believed().await).await;
    std::fs::write(&peer_ca, SERVERS.pem()).unwrap();
    until("the peer to be trusted again", is_believed).await;
}
