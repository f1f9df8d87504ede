//! Moves between real API servers, through three replicas behind a round-robin HAProxy, while the
//! replicas and their store fail in turn.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    time::Duration,
};

use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::client::{Library, Running};
use crate::support::{
    assert_contains,
    fleet::{Fleet, Replica},
    gate::config,
    haproxy::Haproxy,
    http::Client,
    kube::{Site, named, version},
    link::Line,
    until, within,
};

/// Each of the eight troubles meets each of the three replicas.
const MOVES: usize = 8 * 3;
const WRITERS: usize = 6;

/// An informer that opens a new connection for every request, and resumes every second.
#[derive(Default)]
struct Restless {
    cache: RefCell<BTreeMap<String, Value>>,
    /// How often the informer has listed since a watch last brought an event.
    fruitless: Cell<usize>,
    most_fruitless: Cell<usize>,
}

impl Restless {
    async fn run(&self, client: &Client, configmaps: &str) {
        loop {
            let Some(listed) = client.try_send("GET", configmaps, "").await.filter(|reply| reply.code == 200)
            else {
                sleep(Duration::from_millis(20)).await;
                continue;
            };
            let list = listed.json();
            self.fruitless.set(self.fruitless.get() + 1);
            self.most_fruitless.set(self.most_fruitless.get().max(self.fruitless.get()));
            self.cache.borrow_mut().clear();
            list["items"].as_array().unwrap().iter().for_each(|object| self.keep(object));
            let mut from = version(&list).to_owned();
            while self.watch(client, configmaps, &mut from).await.is_some() {}
        }
    }

    fn keep(&self, object: &Value) {
        let name = object["metadata"]["name"].as_str().unwrap();
        self.cache.borrow_mut().insert(name.into(), object["data"]["v"].clone());
    }

    /// `None` if the version has expired.
    async fn watch(&self, client: &Client, configmaps: &str, from: &mut String) -> Option<()> {
        let target = format!("{configmaps}?watch=1&timeoutSeconds=1&resourceVersion={from}");
        let mut stream = match client.try_open(&target).await {
            Ok(stream) => stream,
            Err(Some(410)) => return None,
            Err(_) => {
                sleep(Duration::from_millis(20)).await;
                return Some(());
            }
        };
        while let Ok(event) = stream.event().await {
            if event["type"] == "ERROR" {
                return None;
            }
            self.keep(&event["object"]);
            *from = version(&event["object"]).into();
            self.fruitless.set(0);
        }
        Some(())
    }
}

/// Each write adds a key of its own, so no later write can hide a lost one. Returns those acknowledged.
async fn write(client: Client, object: String, is_over: &Cell<bool>, total: &Cell<usize>) -> Vec<String> {
    let (client, mut acknowledged) =
        (client.header("content-type", "application/merge-patch+json"), Vec::new());
    for key in (0..100_000).map(|count| format!("k{count}")).take_while(|_| !is_over.get()) {
        match client.try_send("PATCH", &object, json!({"data": {&key: ""}})).await {
            Some(reply) if reply.code == 200 => {
                acknowledged.push(key);
                total.set(total.get() + 1);
            }
            _ => sleep(Duration::from_millis(30)).await,
        }
    }
    acknowledged
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Trouble {
    Killed,
    KilledAndRemoved,
    FrozenAtStart,
    FrozenAtFinish,
    JoinsMidMove,
    Restarted,
    OneCutOff,
    AllCutOff,
}

/// Moves the cluster `team` to the shard `to`. The first replica gets the start, the second suffers `trouble`, and the
/// third gets the finish. `copy` runs once the start has returned.
async fn move_despite(
    trouble: Trouble,
    replicas: &mut [Replica; 3],
    to: &str,
    copy: impl Future<Output = ()>,
) {
    let [asked, victim, other] = replicas;
    let start = json!({"destination": to});
    let blames =
        async |name: &str| assert_contains(&asked.try_close("team", start.clone()).await.failure(504), name);
    match trouble {
        Trouble::Killed => {
            victim.gate.kill().await;
            blames(&victim.name).await;
            victim.start_again().await;
        }
        Trouble::KilledAndRemoved => {
            victim.gate.kill().await;
            other.admin.send("DELETE", &format!("/v1/replicas/{}", victim.name), "").await.ok();
        }
        Trouble::FrozenAtStart => {
            victim.process.signal("STOP");
            blames(&victim.name).await;
            victim.process.signal("CONT");
        }
        Trouble::JoinsMidMove => victim.stop().await,
        Trouble::Restarted => {
            tokio::join!(asked.try_close("team", start.clone()), async {
                victim.stop().await;
                victim.start_again().await;
            });
        }
        Trouble::OneCutOff => {
            victim.link.set(Line::Stalled);
            blames(&victim.name).await;
            victim.link.set(Line::Open);
        }
        Trouble::FrozenAtFinish | Trouble::AllCutOff => {}
    }
    asked.patiently("PUT", "team", start).await;
    copy.await;
    let finish = async || other.admin.send("POST", "/v1/migrations/team/finish", "").await;
    match trouble {
        Trouble::KilledAndRemoved | Trouble::JoinsMidMove => {
            victim.start_again().await;
            assert_eq!(victim.code("team").await, 503);
        }
        Trouble::FrozenAtFinish => {
            victim.process.signal("STOP");
            assert_contains(&finish().await.failure(504), &victim.name);
            victim.process.signal("CONT");
        }
        Trouble::AllCutOff => {
            [&asked, &victim, &other].iter().for_each(|replica| replica.link.set(Line::Cut));
            finish().await.failure(503);
            sleep(Duration::from_secs(1)).await;
            assert_eq!(victim.code("team").await, 503);
            [&asked, &victim, &other].iter().for_each(|replica| replica.link.set(Line::Open));
        }
        _ => {}
    }
    other.patiently("POST", "team/finish", json!({})).await;
}

#[tokio::test]
#[ignore = "needs the clients and HAProxy; run scripts/matrix"]
async fn moves_through_failing_replicas_lose_no_write_and_leave_no_client_stale() {
    use Trouble::*;
    let (watched, written) = (Site::new().await, Site::new().await);
    let (a, b) = (watched.a, watched.b);
    let mut config = config("kubernetes", &[&a.url, &b.url]);
    config["migration"] = json!({"drainTimeout": "700ms"});
    config["shutdown"] = json!({"delay": "0s"});
    let mut replicas = Fleet::new(config).await.start::<3>().await;
    let haproxy = Haproxy::before(&replicas).await;
    let client = haproxy.client.token("alice-token");
    for writer in 0..WRITERS {
        a.root.send("POST", &written.configmaps, named(&format!("w{writer}"))).await.ok();
    }
    let informers = ["client-go-protobuf", "client-go-watchlist-json"]
        .map(|name| Running::start(Library::named(name), &client, watched.namespace.clone()));
    let (restless, is_over, total) = (Restless::default(), Cell::new(false), Cell::new(0));
    let shared = client.sharing().await;
    let writers = join_all((0..WRITERS).map(|writer| {
        let client = if writer % 2 == 0 { client.http1() } else { shared.clone() };
        write(client, format!("{}/w{writer}", written.configmaps), &is_over, &total)
    }));

    let mut expected = json!({});
    let mover = async {
        let troubles = [
            Killed,
            KilledAndRemoved,
            FrozenAtStart,
            FrozenAtFinish,
            JoinsMidMove,
            Restarted,
            OneCutOff,
            AllCutOff,
        ];
        let routes = [(a, b, "b"), (b, a, "a")].into_iter().cycle();
        for (round, (trouble, (from, to, name))) in
            troubles.into_iter().cycle().zip(routes).take(MOVES).enumerate()
        {
            let mut add = async |when: &str| {
                let key = format!("{when}-{round}");
                expected[&key] = "1".into();
                let object = json!({"metadata": {"name": key}, "data": {"v": "1"}});
                to.root.send("POST", &watched.configmaps, object).await.ok();
                expected.clone()
            };
            let before = total.get();
            until("writes between moves", async || total.get() >= before + WRITERS).await;
            move_despite(trouble, &mut replicas, name, async {
                // This object is added before the copy, so only a client that lists again can see it.
                add("during").await;
                for site in [&written, &watched] {
                    to.etcd.copy_from(&from.etcd, &format!("/registry/configmaps/{}/", site.namespace)).await;
                }
            })
            .await;
            // Two objects are added in turn. The first may come with the informer's list, so the second comes by a
            // watch.
            for when in ["after", "later"] {
                let expected = add(when).await;
                until(&format!("the informer, after {trouble:?}"), async || {
                    json!(*restless.cache.borrow()) == expected
                })
                .await;
            }
            replicas.rotate_left(1);
        }
        is_over.set(true);
    };
    let restless_client = client.http1();
    let (keys, ()) = tokio::select! {
        done = async { tokio::join!(writers, mover) } => done,
        () = restless.run(&restless_client, &watched.configmaps) => unreachable!(),
    };

    for (writer, keys) in keys.iter().enumerate() {
        let object = a.root.get(&format!("{}/w{writer}", written.configmaps)).await.ok();
        let lost: Vec<_> = keys.iter().filter(|key| object["data"].get(key).is_none()).collect();
        assert!(!keys.is_empty(), "no write of writer {writer} was acknowledged");
        assert!(lost.is_empty(), "writer {writer} lost {lost:?} of {} writes", keys.len());
    }
    let most_lists = restless.most_fruitless.get();
    assert!(most_lists <= 8, "the informer listed {most_lists} times in a row");
    // After so many expired watches, client-go pauses for up to a minute.
    for informer in &informers {
        within(Duration::from_secs(150), informer.library.name, async || informer.cache() == expected).await;
    }
    println!(
        "{MOVES} moves: {} writes acknowledged, none lost; at most {most_lists} lists in a row",
        total.get()
    );
}
