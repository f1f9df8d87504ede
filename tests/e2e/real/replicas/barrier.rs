//! Any replica gives the guarantees of one process.

use std::time::{Duration, Instant};

use axum::body::Body;
use futures_util::future::join_all;
use serde_json::json;

use super::{fleet, impatient};
use crate::support::{assert_contains, gate::Gate, kube::named, link::Line, mock::JSON, until};

const PODS: &str = "/clusters/team/api/v1/pods";

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_change_on_one_replica_is_in_force_on_all_when_the_call_returns() {
    let (fleet, [a, _b]) = fleet(json!({})).await;
    let replicas = fleet.start::<3>().await;
    let (watch, _feed) = a.open(&replicas[2].client, &format!("{PODS}?watch=1"), JSON).await;
    for (round, shard) in ["b", "a"].into_iter().cycle().take(6).enumerate() {
        let [first, second, third] = [0, 1, 2].map(|offset| &replicas[(round + offset) % 3]);
        let started = first.try_close("root:org:team", json!({"owner": "ann", "destination": shard})).await;
        for replica in &replicas {
            assert_eq!((replica.code("team").await, replica.code("other").await), (503, 200));
            let read = replica.admin.get("/v1/migrations/team").await;
            assert_eq!((read.ok(), &read.headers["etag"]), (started.ok(), &started.headers["etag"]));
        }
        assert_contains(&second.try_close("team", json!({})).await.failure(409), "ann");
        let finish = "/v1/migrations/team/finish?owner=ann";
        third.admin.header("if-match", "\"0\"").send("POST", finish, "").await.failure(412);
        let finished = third.admin.send("POST", finish, "").await.ok();
        for replica in &replicas {
            assert_eq!(replica.client.get(PODS).await.ok()["shard"], shard);
        }
        assert_eq!(second.admin.send("POST", finish, "").await.ok(), finished, "a repetition is harmless");
    }
    watch.assert_expires().await;

    replicas[1].client.get("/clusters/root:undeclared/api").await.ok();
    assert_contains(&replicas[0].close("team").await["warnings"].to_string(), "root:undeclared");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn of_racing_starts_one_wins() {
    let (fleet, _mocks) = fleet(json!({})).await;
    let replicas = fleet.start::<3>().await;
    for round in 0..10 {
        // Two races at once: starts for the same cluster, and starts for different clusters that claim the same path.
        let starts = replicas.iter().flat_map(|replica| {
            let (name, path) = (&replica.name, format!("root:p{round}"));
            [
                (format!("c{round}"), json!({"owner": name})),
                (format!("c{round}-{name}"), json!({"paths": [path]})),
            ]
            .map(async |(cluster, body)| replica.try_close(&cluster, body).await.code)
        });
        let codes = join_all(starts).await;
        for kind in 0..2 {
            let mut codes: Vec<_> = codes.iter().skip(kind).step_by(2).copied().collect();
            codes.sort_unstable();
            assert_eq!(codes, [200, 409, 409]);
        }
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_start_waits_for_a_write_on_another_replica_and_outlives_its_own() {
    let (fleet, [a, _b]) = fleet(impatient()).await;
    let [mut asked, busy] = fleet.start().await;
    let writer = busy.client.header("manual", "1");
    let write =
        tokio::spawn(async move { writer.begin("POST", PODS, Body::empty()).await.unwrap().status() });
    let call = a.next_call().await;
    asked.try_close("team", json!({})).await.failure(504);
    until("the write to show", async || {
        asked.admin.get("/v1/replicas").await.ok()["items"][1]["draining"] == json!(["team"])
    })
    .await;
    assert_contains(&asked.try_close("team", json!({})).await.failure(504), "not acknowledged it: r1.");
    asked.patiently("PUT", "other", json!({})).await;
    busy.admin.send("POST", "/v1/migrations/team/finish", "").await.failure(409);

    asked.stop().await;
    call.answer(201, "{}");
    assert_eq!(write.await.unwrap(), 201);
    busy.run("migration wait team --phase Migrating --ca-file ca.crt").await.ok();
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_barrier_waits_for_a_replica_that_its_watch_has_not_shown_yet() {
    // A second gate hides the newcomer from the first replica's watch.
    let filter = crate::support::kube::Site::with_faults().await;
    let (mut fleet, _mocks) = fleet(impatient()).await;
    let files =
        crate::support::kube::Kubectl::new(&fleet.store.root.at(&filter.gate.client.url), &fleet.namespace);
    let direct = fleet.config["state"]["kubernetes"]["kubeconfig"].clone();
    fleet.config["state"]["kubernetes"]["kubeconfig"] = json!(files.kubeconfig);
    let [first] = fleet.start().await;
    filter
        .gate
        .fault("match: {resources: [gatereplicas], names: [shardgate.newcomer]}, dropEvents: {}")
        .await;
    fleet.config["state"]["kubernetes"]["kubeconfig"] = direct;
    let newcomer = fleet.add("newcomer").await;
    newcomer.link.set(Line::Stalled);

    first.try_close("team", json!({})).await.failure(504);
    assert_eq!((newcomer.code("team").await, first.metric("shardgate_replicas ").await), (200, 1.0));
    newcomer.link.set(Line::Open);
    first.patiently("PUT", "team", json!({})).await;
    assert_eq!(newcomer.code("team").await, 503);
}

/// Also the benchmark of a start. It prints its times, and judges none.
#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn fifty_starts_close_every_replica() {
    let (fleet, [a, _b]) = fleet(json!({})).await;
    let (replicas, alone) =
        (fleet.start::<3>().await, Gate::start(&crate::support::gate::config("kcp", &[&a.url])).await);
    let (store, configmaps) =
        (fleet.store.root.sharing().await, format!("/api/v1/namespaces/{}/configmaps", fleet.namespace));
    let mut times: [Vec<Duration>; 3] = Default::default();
    for round in 0..50 {
        let mut time = async |column: usize, work: &mut (dyn Future<Output = _> + Unpin)| {
            let began = Instant::now();
            let _: serde_json::Value = work.await;
            times[column].push(began.elapsed());
        };
        time(0, &mut Box::pin(replicas[round % 3].close("team"))).await;
        assert_eq!(join_all(replicas.iter().map(|replica| replica.code("team"))).await, [503; 3]);
        time(1, &mut Box::pin(alone.close("team"))).await;
        let object = named(&format!("c{round}"));
        time(2, &mut Box::pin(async { store.send("POST", &configmaps, object).await.ok() })).await;
        tokio::join!(replicas[0].finish("team"), alone.finish("team"));
    }
    for (mut times, what) in
        times.into_iter().zip(["start on three replicas", "start with a folder", "one write to the store"])
    {
        times.sort_unstable();
        println!("{what}: median {:.1?}, longest {:.1?}", times[25], times[49]);
    }
}
