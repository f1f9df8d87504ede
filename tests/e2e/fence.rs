//! The fence, in the situations that a real server does not produce on demand.

use serde_json::json;

use crate::support::{
    http::{Client, End},
    mock::{JSON, Mock},
    until,
};

const PODS: &str = "/clusters/team/api/v1/pods";

async fn may_resume(client: &Client, version: u32) -> bool {
    let reply = client.get(&format!("{PODS}?resourceVersion={version}")).await;
    assert!([200, 410].contains(&reply.code), "{reply:?}");
    reply.code == 200
}

#[tokio::test]
async fn a_list_is_scanned_as_it_streams_and_only_its_own_version_counts() {
    let (mock, gate, client) = Mock::behind_gate().await;
    gate.reopen("team").await;
    let (mut list, feed) = mock.open(&client, PODS, JSON).await;
    let items = r#"{"metadata":{"resourceVersion":"6"}},"#.repeat(30_000);
    // Each chunk reaches the client before the shard sends the next, so none is kept back.
    for chunk in [r#"{"items":["#, &items, &items, r#"{}],"metadata":{"resourceV"#, r#"ersion":"7"#, r#"7""#]
    {
        assert!(!may_resume(&client, 77).await);
        feed.send(chunk.to_owned()).await;
        assert_eq!(list.bytes(chunk.len()).await.unwrap(), chunk);
    }
    assert_eq!(
        [may_resume(&client, 77).await, may_resume(&client, 7).await, may_resume(&client, 6).await],
        [true, false, false]
    );
}

#[tokio::test]
async fn a_response_to_a_request_from_before_the_reopening_does_not_count() {
    let (mock, gate, client) = Mock::behind_gate().await;
    gate.reopen("team").await;
    let (late, feed) = mock.open(&client, PODS, JSON).await;
    gate.reopen("team").await;
    let list = r#"{"metadata":{"resourceVersion":"7"}}"#;
    feed.send(list).await;
    drop(feed);
    assert_eq!(late.rest().await, (list.into(), End::Clean));
    assert!(!may_resume(&client, 7).await);
}

#[tokio::test]
async fn only_a_fenced_cluster_is_asked_for_another_encoding() {
    let (_mock, gate, client) = Mock::behind_gate().await;
    gate.reopen("team").await;
    let client = client.header("accept-encoding", "gzip").header("accept", "application/cbor-seq;q=1, */*");
    let asked = async |target| {
        let echo = client.get(target).await.ok();
        json!([echo["headers"]["accept-encoding"][0], echo["headers"]["accept"][0]])
    };
    assert_eq!(asked(PODS).await, json!(["gzip", "application/json;q=1,*/*"]));
    assert_eq!(asked("/clusters/team/api/v1/pods?watch=1").await, json!([null, "application/json;q=1,*/*"]));
    for untouched in [
        "/clusters/other/api/v1/pods",
        "/clusters/*/api/v1/pods?resourceVersion=5",
        "/clusters/team/openapi/v3",
    ] {
        assert_eq!(asked(untouched).await, json!(["gzip", "application/cbor-seq;q=1, */*"]));
    }
}

#[tokio::test]
async fn the_fence_outlives_a_crash_and_comes_down_in_time() {
    let (_mock, gate, _) = Mock::behind_gate().await;
    gate.reopen("team").await;
    let gate = gate.crash_and_restart().await;
    assert!(!may_resume(&gate.client, 5).await);
    assert_eq!(gate.admin.get("/v1/status").await.ok()["fencedClusters"], json!(["team"]));
    assert_eq!(gate.metric("shardgate_fenced_clusters").await, 1.0);

    gate.run("migration start team --fence 300ms").await.ok();
    assert!(gate.abort("team").await["fence"] == "300ms");
    until("the fence to come down", async || may_resume(&gate.client, 5).await).await;
    assert_eq!(gate.metric("shardgate_fenced_clusters").await, 0.0);
}

#[tokio::test]
async fn a_later_floor_does_not_end_the_fence_of_a_move_without_one() {
    let (mock, gate, client) = Mock::behind_gate().await;
    let finish_with_floor = async |cluster: &str| {
        gate.close(cluster).await;
        gate.admin.send("POST", &format!("/v1/migrations/{cluster}/finish?floor=1200"), "").await.ok();
    };
    gate.reopen("team").await;
    for cluster in ["team", "team", "other"] {
        finish_with_floor(cluster).await;
    }
    let gate = gate.crash_and_restart().await;
    let client = client.at(&gate.client.url);
    assert!(!may_resume(&client, 6000).await);
    client.get("/clusters/other/api/v1/pods?resourceVersion=6000").await.ok();
    let manual = client.header("manual", "1");
    tokio::join!(manual.get(PODS), async {
        mock.next_call().await.answer(200, r#"{"metadata":{"resourceVersion":"1300"}}"#)
    });
    assert!(may_resume(&client, 1300).await);
}
