//! What pacing gains, beside no pacing in the same run. See `docs/figures.md`.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use serde_json::json;
use tokio::time::sleep;

use super::{CONFIGMAPS, failures_of_900_held_writes, gate_before};
use crate::support::{
    gate::Gate,
    http::{Client, Stream},
    kube::{ApiServer, named, version},
};

const INFORMERS: usize = 5000;
const LISTED: &str = "/api/v1/namespaces/listed/configmaps";

/// Lists and then watches. After a 429 it waits a second, as client-go does.
async fn relist(client: &Client, refusals: &Cell<usize>) -> Stream {
    for _ in 0..600 {
        let list = client.get(LISTED).await;
        if list.code == 200 {
            let watch = format!("{LISTED}?watch=1&resourceVersion={}", version(&list.json()));
            if let Ok(watch) = client.try_open(&watch).await {
                return watch;
            }
        }
        refusals.set(refusals.get() + 1);
        sleep(Duration::from_secs(1)).await;
    }
    panic!("an informer never came back");
}

/// A writer that shares the informers' user, as a controller's does. Prints its latency until all are back.
async fn storm(gate: &Gate, label: &str) {
    let alice = gate.client.token("alice-token");
    let connections = join_all((0..INFORMERS / 500).map(|_| alice.sharing())).await;
    let refusals = Cell::new(0);
    // On a thread of its own, so that the informers' work does not count as its latency.
    let (stop, writer) = (tokio_util::sync::CancellationToken::new(), alice.clone());
    let stopped = stop.clone();
    gate.reopen("team").await;
    let writing = tokio::task::spawn_blocking(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let (writer, mut times, mut refused) = (writer.sharing().await, Vec::new(), 0);
            while !stopped.is_cancelled() {
                let (began, name) = (Instant::now(), format!("w{:x}", fastrand::u64(..)));
                while writer.send("POST", CONFIGMAPS, named(&name)).await.code == 429 {
                    refused += 1;
                    sleep(Duration::from_secs(1)).await;
                }
                times.push(began.elapsed());
                sleep(Duration::from_millis(10)).await;
            }
            (times, refused)
        })
    });
    let began = Instant::now();
    let _watches = join_all((0..INFORMERS).map(|number| relist(&connections[number / 500], &refusals))).await;
    let back_after = began.elapsed();
    stop.cancel();
    let (mut times, refused) = writing.await.unwrap();
    times.sort();
    let at = |share: f64| times[((times.len() - 1) as f64 * share).ceil() as usize];
    println!(
        "{label}: all back after {back_after:.1?}, with {} refusals; {} writes, {refused} refused, p50 {:.0?}, p99 {:.0?}",
        refusals.get(),
        times.len(),
        at(0.5),
        at(0.99)
    );
}

#[tokio::test]
#[ignore = "a benchmark; see docs/figures.md"]
async fn a_reopening_with_and_without_pacing() {
    let server = ApiServer::start().await;
    server.create_namespace("listed").await;
    for number in 0..20 {
        let object = json!({"metadata": {"name": format!("c{number}")}, "data": {"k": "x".repeat(1000)}});
        server.root.send("POST", LISTED, object).await.ok();
    }
    for round in 0..3 {
        for (label, migration) in [("paced", json!({})), ("unpaced", json!({"releaseConcurrency": 0}))] {
            let gate = gate_before(&server, migration).await;
            let failed = failures_of_900_held_writes(&gate, &format!("{label}-{round}")).await;
            println!("{label}: {failed} of 900 held writes failed");
            storm(&gate, label).await;
        }
    }
}
