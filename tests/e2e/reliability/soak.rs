//! A long run on real API servers. `scripts/soak` starts it.

use std::{cell::Cell, time::Duration};

use futures_util::future::join_all;
use serde_json::json;
use tokio::time::{Instant, interval, sleep};

use crate::support::{
    http::Client,
    kube::{Site, named, version},
};

const WATCHES: usize = 5000;
/// How many of the watches are on the cluster that moves.
const MOVING: usize = 1000;
const OBJECTS: usize = 100;
const MOVE_INTERVAL: Duration = Duration::from_secs(10);

/// Lists and watches one object for ever.
async fn inform(client: &Client, target: String, events: &Cell<u64>) {
    loop {
        sleep(Duration::from_millis(fastrand::u64(..4000))).await;
        let listed = client.get(&target).await;
        if listed.code != 200 {
            continue;
        }
        let (list, seconds) = (listed.json(), fastrand::u32(120..600));
        let target = format!("{target}&watch=1&timeoutSeconds={seconds}&resourceVersion={}", version(&list));
        let Ok(mut watch) = client.try_open(&target).await else { continue };
        while watch.event().await.is_ok_and(|event| event["type"] != "ERROR") {
            events.set(events.get() + 1);
        }
    }
}

#[tokio::test]
#[ignore = "takes twenty minutes; run scripts/soak"]
async fn memory_tasks_and_descriptors_stay_flat() {
    let minutes: u64 = std::env::var("SOAK_MINUTES").map_or(20, |text| text.parse().unwrap());
    let site = Site::with(json!({"hold": "30s"})).await;
    for index in 0..OBJECTS {
        site.a.root.send("POST", &site.configmaps, named(&format!("o{index}"))).await.ok();
    }
    let [events, writes, visits] = [(); 3].map(|()| Cell::new(0));
    let connections = join_all((0..WATCHES / 50).map(|_| site.alice.sharing())).await;
    let informers = join_all((0..WATCHES).map(|index| {
        let cluster = if index < MOVING { "team" } else { "other" };
        let target = format!(
            "/clusters/{cluster}{}?fieldSelector=metadata.name=o{}",
            site.configmaps,
            index % OBJECTS
        );
        inform(&connections[index % connections.len()], target, &events)
    }));
    let writer = async {
        let (client, mut tick) = (site.alice.sharing().await, interval(Duration::from_millis(200)));
        loop {
            tick.tick().await;
            let object = format!("{}/o{}", site.configmaps, fastrand::usize(..OBJECTS));
            client
                .merge_patch(&object, json!({"data": {"n": writes.replace(writes.get() + 1).to_string()}}))
                .await;
        }
    };
    // New connections of each kind, which leave in the middle of a watch.
    let churn = async {
        for client in [site.alice.clone(), site.alice.http1(), site.gate.client.http1()].iter().cycle() {
            drop(
                client
                    .try_open(&format!(
                        "/clusters/other{}?watch=1&fieldSelector=metadata.name=o0",
                        site.configmaps
                    ))
                    .await,
            );
            visits.set(visits.get() + 1);
            sleep(Duration::from_millis(100)).await;
        }
    };
    let (mut samples, end) = (Vec::new(), Instant::now() + Duration::from_secs(60 * minutes));
    let mover = async {
        let (mut tick, prefix) =
            (interval(MOVE_INTERVAL), format!("/registry/configmaps/{}/", site.namespace));
        tick.tick().await;
        for (from, to, name) in [(site.a, site.b, "b"), (site.b, site.a, "a")].into_iter().cycle() {
            if tick.tick().await > end {
                break;
            }
            let gate = &site.gate;
            let [tasks, watches] =
                [gate.metric("shardgate_tasks").await, gate.metric("shardgate_open_watches").await];
            samples.push([gate.memory_kib("VmRSS") as f64, tasks, gate.descriptors() as f64, watches]);
            println!("KiB, tasks, descriptors, watches: {:?}", samples.last().unwrap());
            gate.close_for("team", name).await;
            to.etcd.copy_from(&from.etcd, &prefix).await;
            gate.finish("team").await;
        }
    };
    tokio::select! {
        () = mover => {}
        _ = async { tokio::join!(informers, writer, churn) } => unreachable!(),
    }

    println!(
        "{} moves, {} writes, {} events, {} short visits",
        samples.len(),
        writes.get(),
        events.get(),
        visits.get()
    );
    assert!(writes.get() > 0 && events.get() > 0 && visits.get() > 0, "a part of the load never ran");
    let second_half = &samples[samples.len() / 2..];
    let (earlier, later) = second_half.split_at(second_half.len() / 2);
    for (column, name) in ["KiB of memory", "tasks", "descriptors", "open watches"].into_iter().enumerate() {
        let [earlier, later] =
            [earlier, later].map(|part| part.iter().map(|row| row[column]).sum::<f64>() / part.len() as f64);
        println!("{name}: {earlier:.0} in the third quarter, {later:.0} in the fourth");
        assert!(later < earlier * 1.05, "{name} keep growing");
        assert!(name != "open watches" || later > 0.95 * WATCHES as f64, "the load was not kept up");
    }
}
