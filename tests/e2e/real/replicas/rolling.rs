//! A rolling restart behind a load balancer.

use std::cell::Cell;

use futures_util::future::join_all;
use serde_json::json;

use crate::support::{
    fleet::Fleet,
    gate::config,
    haproxy::Haproxy,
    http::End,
    kube::{Site, named, version},
    until,
};

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and HAProxy; run scripts/test"]
async fn a_rolling_restart_fails_no_request_and_loses_no_event() {
    let Site { a, configmaps, .. } = Site::new().await;
    let mut replicas = Fleet::new(config("kubernetes", &[&a.url])).await.start::<3>().await;
    let haproxy = Haproxy::before(&replicas).await;
    let client = haproxy.client.token("alice-token");
    let (shared, is_over, written) = (client.sharing().await, Cell::new(false), Cell::new(0));
    let first = client.send("POST", &configmaps, named("first")).await.ok();
    let writers = join_all([shared.clone(), shared, client.http1(), client.clone()].map(async |client| {
        while !is_over.get() {
            client.send("POST", &configmaps, json!({"metadata": {"generateName": "x"}})).await.ok();
            written.set(written.get() + 1);
            tokio::time::sleep(std::time::Duration::from_millis(30)).await;
        }
    }));
    let (seen, watches) = (Cell::new(0), Cell::new(0));
    let watcher = async {
        let mut from = version(&first).to_owned();
        loop {
            let mut watch = client.open(&format!("{configmaps}?watch=1&resourceVersion={from}")).await;
            watches.set(watches.get() + 1);
            let end = loop {
                match watch.event().await {
                    Ok(event) => from = version(&event["object"]).into(),
                    Err(end) => break end,
                }
                seen.set(seen.get() + 1);
            };
            assert_eq!(end, End::Clean);
        }
    };
    let roll = async {
        for replica in &mut replicas {
            replica.stop().await;
            replica.start_again().await;
            until("it to get requests again", async || {
                replica.metric("shardgate_requests_total").await > 0.0
            })
            .await;
        }
        is_over.set(true);
    };
    let all = async {
        tokio::join!(writers, roll);
        until("every event", async || seen.get() == written.get()).await;
    };
    tokio::select! {
        () = all => {}
        () = watcher => {}
    }
    assert!(watches.get() > 1);
    println!("{} writes and {} watches, none failed", written.get(), watches.get());
}
