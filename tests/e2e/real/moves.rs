//! Repeated moves between real API servers lose no acknowledged write.

use std::cell::Cell;

use futures_util::future::join_all;
use serde_json::json;

use crate::support::{
    kube::{Site, named},
    until,
};

const WRITERS: usize = 16;
const MOVES: usize = 100;

/// Each write adds a key of its own to its writer's ConfigMap, so no later write can hide a lost one.
#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_hundred_moves_lose_no_write_and_fail_none() {
    let site = Site::with(json!({"hold": "50s"})).await;
    let (acknowledged, is_over) = (Cell::new(0), Cell::new(false));
    let shared = site.alice.sharing().await;
    for writer in 0..WRITERS {
        shared.send("POST", &site.configmaps, named(&format!("w{writer}"))).await.ok();
    }
    let writers = join_all((0..WRITERS).map(async |writer| {
        let client = if writer % 4 == 0 { site.alice.http1() } else { shared.clone() };
        let client = client.header("content-type", "application/merge-patch+json");
        let mut count = 0;
        while !is_over.get() {
            client
                .send(
                    "PATCH",
                    &format!("{}/w{writer}", site.configmaps),
                    json!({"data": {format!("k{count}"): ""}}),
                )
                .await
                .ok();
            acknowledged.set(acknowledged.get() + 1);
            count += 1;
        }
        count
    }));
    let mover = async {
        let prefix = format!("/registry/configmaps/{}/", site.namespace);
        for (from, to, name) in [(site.a, site.b, "b"), (site.b, site.a, "a")].into_iter().cycle().take(MOVES)
        {
            let before = acknowledged.get();
            until("writes between moves", async || acknowledged.get() >= before + WRITERS).await;
            site.gate.close_for("team", name).await;
            to.etcd.copy_from(&from.etcd, &prefix).await;
            site.gate.finish("team").await;
        }
        is_over.set(true);
    };
    let (counts, ()) = tokio::join!(writers, mover);

    for (writer, count) in counts.into_iter().enumerate() {
        let object = site.a.root.get(&format!("{}/w{writer}", site.configmaps)).await.ok();
        let lost: Vec<_> = (0..count).filter(|key| object["data"].get(format!("k{key}")).is_none()).collect();
        assert!(lost.is_empty(), "writer {writer} lost {lost:?} of {count} writes");
    }
    let held = site.gate.metric(r#"decision="held""#).await;
    assert!(held >= MOVES as f64, "only {held} writes met a closed gate");
    println!("{MOVES} moves: {} writes acknowledged, {held} of them held, none lost", acknowledged.get());
}
