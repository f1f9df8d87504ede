//! After a reopening, held requests and relists reach the shard a few at a time.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;
use tokio::time::sleep;

use crate::support::{
    gate::{Gate, config},
    http::Client,
    mock::{JSON, Mock},
    until,
};

const PODS: &str = "/clusters/team/api/v1/pods";
const LEASE: &str = "/clusters/team/apis/coordination.k8s.io/v1/namespaces/default/leases/leader";

async fn closed(concurrency: u16) -> (Mock, Gate, Client) {
    let mock = Mock::start("a").await;
    let mut config = config("kcp", &[&mock.url]);
    config["migration"] = json!({"hold": "5m", "releaseConcurrency": concurrency, "bypassGroups": []});
    let gate = Gate::start(&config).await;
    gate.close("team").await;
    let client = gate.client.token("t").header("manual", "1").sharing().await;
    (mock, gate, client)
}

async fn until_metric(gate: &Gate, name: &str, count: usize) {
    until(&format!("{count} {name}"), async || gate.metric(name).await == count as f64).await;
}

#[tokio::test]
async fn held_writes_are_released_in_order_of_arrival_with_leases_first() {
    let (mock, gate, client) = closed(1).await;
    let mut targets = Vec::from_iter((0..20).map(|number| format!("{PODS}/{number}")));
    targets.push(LEASE.into());
    let mut replies = Vec::new();
    for target in targets.clone() {
        let client = client.clone();
        replies.push(tokio::spawn(async move { client.send("PUT", &target, "{}").await.ok() }));
        until_metric(&gate, "held_requests", replies.len()).await;
    }
    gate.finish("team").await;
    targets.rotate_right(1);
    for target in targets {
        let call = mock.next_call().await;
        assert_eq!(call.request.uri().path(), target);
        call.answer(200, "{}");
    }
    join_all(replies).await.into_iter().for_each(|reply| drop(reply.unwrap()));
}

#[tokio::test]
async fn a_429_halves_the_concurrency() {
    let (mock, gate, client) = closed(8).await;
    tokio::join!(join_all((0..20).map(|_| client.send("POST", PODS, "{}"))), async {
        until_metric(&gate, "held_requests", 20).await;
        gate.finish("team").await;
        let first = join_all((0..8).map(|_| mock.next_call())).await;
        assert_eq!(gate.metric("paced_requests").await, 12.0);
        let mut first = first.into_iter();
        first.next().unwrap().answer(429, "{}");
        sleep(Duration::from_millis(200)).await;
        first.for_each(|call| call.answer(200, "{}"));
        let second = join_all((0..4).map(|_| mock.next_call())).await;
        sleep(Duration::from_millis(200)).await;
        assert_eq!(gate.metric("paced_requests").await, 8.0);
        second.into_iter().for_each(|call| call.answer(200, "{}"));
        for _ in 0..8 {
            mock.next_call().await.answer(200, "{}");
        }
    });
}

#[tokio::test]
async fn relists_wait_for_each_other_and_hold_up_nothing_else() {
    let (mock, gate, client) = closed(4).await;
    gate.finish("team").await;
    let streamed = format!("{PODS}?watch=1&sendInitialEvents=true");
    let (_watch, feed) = mock.open(&client, &streamed, JSON).await;
    let (lists, ()) = tokio::join!(join_all((0..3).map(|_| client.get(PODS))), async {
        until_metric(&gate, "paced_requests", 3).await;
        let plain = gate.client.token("t");
        plain.send("PUT", LEASE, "{}").await.ok();
        plain.get(&format!("{PODS}/one")).await.ok();
        plain.get("/clusters/other/api/v1/pods").await.ok();
        feed.send("{\"annotations\":{\"k8s.io/initial-events-end\":\"true\"}}\n").await;
        // The first is never answered in time, and loses its turn by itself.
        let slow = mock.next_call().await;
        assert_eq!(gate.metric("paced_requests").await, 2.0);
        mock.next_call().await.answer(200, "{}");
        mock.next_call().await.answer(200, "{}");
        slow.answer(200, "{}");
    });
    lists.iter().for_each(|list| drop(list.ok()));
}

#[tokio::test]
async fn a_request_that_waits_for_its_turn_does_not_pass_a_cluster_that_has_closed_again() {
    let (mock, gate, client) = closed(1).await;
    let (replies, ()) = tokio::join!(join_all((0..2).map(|_| client.send("POST", PODS, "{}"))), async {
        until_metric(&gate, "held_requests", 2).await;
        gate.finish("team").await;
        let first = mock.next_call().await;
        tokio::join!(gate.close("team"), async {
            until_metric(&gate, r#"phase="Draining""#, 1).await;
            first.answer(200, "{}");
        });
        until_metric(&gate, "held_requests", 1).await;
        assert!(mock.calls_so_far().await.is_empty());
        gate.abort("team").await;
        mock.next_call().await.answer(200, "{}");
    });
    replies.iter().for_each(|reply| drop(reply.ok()));
}
