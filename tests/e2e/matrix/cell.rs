//! One row of the matrix: every client, twice over, goes through one move. One copy is behind a gate
//! with the fence, and the other behind a gate with `fence: 0s`.

use std::{
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{
    client::{Library, Running},
    relay::Relay,
};
use crate::support::{
    gate::{Gate, config},
    kube::{ApiServer, named, version},
    until,
};

/// A cache that is still wrong after this long is called stale.
pub(super) const OBSERVED_FOR: Duration = Duration::from_secs(12);
/// More revisions than a row's copying and Leases use up.
const GAP: u64 = 300;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Window {
    Short,
    Long,
    /// The clients are stopped, their watches time out, and they go on after the move.
    Paused,
    /// The control: as `Paused`, but nothing moves, and the API server itself expires the next watch.
    NoMove,
}

/// The destination's counter, against the clients' old versions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Counter {
    Behind,
    Ahead,
    /// Behind when the data is copied, and past them when the clients come back.
    Passing,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Row {
    pub(super) window: Window,
    pub(super) counter: Counter,
    /// Whether all clients have one credential, which a busy watcher and writer use too.
    pub(super) is_shared: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Outcome {
    /// After this many seconds.
    Right(f64),
    /// Right but for the deleted object.
    KeepsDeleted(f64),
    Stale,
    Exited,
}

pub(super) struct Results {
    /// By library: with the fence, and without.
    pub(super) outcomes: Vec<[Outcome; 2]>,
    /// A message for each failed check, other than those of the outcomes.
    pub(super) faults: Vec<String>,
}

struct Stage<'a> {
    origin: &'a ApiServer,
    destination: &'a ApiServer,
    relays: [Arc<Relay>; 2],
    /// With the fence, and without.
    gates: [Gate; 2],
    /// Each library with the fence, then each without.
    clients: Vec<Running>,
}

async fn put(server: &ApiServer, namespace: &str, name: &str, value: &str) {
    let client = server.root.header("content-type", "application/apply-patch+yaml");
    let object =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"v": value}});
    client
        .send(
            "PATCH",
            &format!("/api/v1/namespaces/{namespace}/configmaps/{name}?fieldManager=matrix"),
            object,
        )
        .await
        .ok();
}

pub(super) async fn play(
    id: usize,
    row: Row,
    libraries: &[Library],
    [origin, destination]: [&ApiServer; 2],
) -> Results {
    origin.etcd.advance_to(destination.etcd.tick().await + GAP).await;
    let mut stage = Stage::set(id, row, libraries, origin, destination).await;
    let reopened = match row.window {
        Window::NoMove => stage.expire_in_place().await,
        _ => stage.move_cluster(row).await,
    };
    let mut outcomes = stage.observe(reopened).await;
    let unfenced = outcomes.split_off(libraries.len());
    let mut faults = Vec::new();
    if row.window != Window::NoMove {
        stage.clients.truncate(libraries.len());
        faults = stage.check_afterwards().await;
    }
    for (client, outcome) in stage.clients.iter().zip(&outcomes) {
        if matches!(outcome, Outcome::Stale | Outcome::Exited) {
            faults.push(format!("{} said:\n{}", client.library.name, client.process.output()));
        }
    }
    Results { outcomes: outcomes.into_iter().zip(unfenced).map(Into::into).collect(), faults }
}

impl<'a> Stage<'a> {
    /// Returns once every client is watching, and has had an event.
    async fn set(
        id: usize,
        row: Row,
        libraries: &[Library],
        origin: &'a ApiServer,
        destination: &'a ApiServer,
    ) -> Self {
        let relays = [Relay::start(&origin.url).await, Relay::start(&destination.url).await];
        let mut config = config("kubernetes", &[]);
        config["shards"] = json!(
            [0, 1].map(|n| json!({"name": (["a", "b"][n]), "kind": "kubernetes", "url": relays[n].url}))
        );
        config["authentication"] = Value::Null;
        let fenced = Gate::start(&config).await;
        config["migration"] = json!({"fence": "0s"});
        let mut stage = Self {
            origin,
            destination,
            relays,
            gates: [fenced, Gate::start(&config).await],
            clients: Vec::new(),
        };
        for (side, gate) in stage.gates.iter().enumerate() {
            for (number, library) in libraries.iter().enumerate() {
                let namespace = format!("m{id}-{side}-{number}");
                tokio::join!(origin.create_namespace(&namespace), destination.create_namespace(&namespace));
                join_all(["kept", "changed", "deleted"].map(|name| put(origin, &namespace, name, "0"))).await;
                let token = format!("client{}-token", if row.is_shared { 0 } else { number });
                stage.clients.push(Running::start(*library, &gate.client.token(&token), namespace));
            }
        }
        for value in ["0", "1"] {
            for client in &mut stage.clients {
                put(origin, &client.namespace, "changed", value).await;
                until(&format!("{} to sync", client.library.name), async || {
                    assert!(!client.has_exited(), "{}", client.process.output());
                    client.cache() == json!({"kept": "0", "changed": value, "deleted": "0"})
                })
                .await;
            }
        }
        let watches = async |gate: &Gate| gate.metric("shardgate_open_watches").await as usize;
        for gate in &stage.gates {
            until("every watch", async || watches(gate).await == libraries.len()).await;
        }
        // client-go treats a watch that ends within a second as a failure.
        sleep(Duration::from_millis(1100)).await;
        stage
    }

    async fn pause(&self) {
        self.clients.iter().for_each(|client| client.process.signal("STOP"));
        self.relays[0].end_watches();
        // A tunnel stays until its client closes too.
        let tunnels = self.clients.iter().filter(|client| client.library.tunnels).count() / 2;
        for gate in &self.gates {
            until("the watches to end", async || {
                gate.metric("shardgate_open_watches").await as usize <= tunnels
            })
            .await;
        }
    }

    fn resume(&self) -> Instant {
        let now = Instant::now();
        self.clients.iter().for_each(|client| client.process.signal("CONT"));
        now
    }

    /// Makes the changes that each client's cache must show in the end.
    async fn change(&self, server: &ApiServer) {
        for Running { namespace, .. } in &self.clients {
            tokio::join!(put(server, namespace, "changed", "2"), put(server, namespace, "added", "2"));
        }
    }

    async fn expire_in_place(&self) -> Instant {
        self.pause().await;
        self.change(self.origin).await;
        for Running { namespace, .. } in &self.clients {
            self.origin
                .root
                .send("DELETE", &format!("/api/v1/namespaces/{namespace}/configmaps/deleted"), "")
                .await
                .ok();
        }
        self.relays[0].expires_watches.store(true, Ordering::Relaxed);
        self.resume()
    }

    /// Returns when the clients could first reach the destination.
    async fn move_cluster(&self, row: Row) -> Instant {
        let (from, to) = (&self.origin.etcd, &self.destination.etcd);
        let old_versions_end = from.tick().await;
        if row.counter == Counter::Ahead {
            to.advance_to(old_versions_end + GAP).await;
        }
        // Nothing writes ConfigMaps now, so they are copied first, and the short window stays short. `deleted`
        // stands for an object that was deleted at the origin just before the copy.
        for Running { namespace, .. } in &self.clients {
            for name in ["kept", "changed"] {
                to.copy_from(from, &format!("/registry/configmaps/{namespace}/{name}")).await;
            }
        }
        self.change(self.destination).await;
        let began_at = self.clients.iter().map(|client| &client.namespace).next().unwrap();
        let first = self.origin.root.get(&format!("/api/v1/namespaces/{began_at}")).await.ok();
        let old_versions_begin: u64 = version(&first).parse().unwrap();
        assert_eq!(
            to.tick().await < old_versions_begin,
            row.counter != Counter::Ahead,
            "the counters are as the row says"
        );
        if row.counter == Counter::Passing {
            to.advance_to(if row.is_shared { old_versions_begin } else { old_versions_end }).await;
        }

        if row.window == Window::Paused {
            self.pause().await;
        }
        join_all(self.gates.iter().map(|gate| gate.close_for("team", "b"))).await;
        let window = sleep(if row.window == Window::Long {
            Duration::from_secs(5)
        } else {
            Duration::from_millis(200)
        });
        let leases = format!("/registry/leases/{}", began_at.trim_end_matches("0-0"));
        tokio::join!(window, to.copy_from(from, &leases));
        join_all(self.gates.iter().map(|gate| gate.finish("team"))).await;
        if row.is_shared {
            self.keep_busy(began_at, old_versions_end).await;
        }
        if row.window == Window::Paused { self.resume() } else { Instant::now() }
    }

    /// With the paused clients' credential, writes and watches ConfigMaps at each version that those clients may hold.
    async fn keep_busy(&self, name: &str, until_version: u64) {
        let namespace = format!("busy-{name}");
        self.destination.create_namespace(&namespace).await;
        let busy = self.gates[0].client.token("client0-token").sharing().await;
        let path = format!("/api/v1/namespaces/{namespace}/configmaps");
        let mut watch = busy.open(&format!("{path}?watch=true")).await;
        for number in 0.. {
            busy.send("POST", &path, named(&format!("n{number}"))).await.ok();
            let event = watch.event().await.unwrap();
            let written = version(&event["object"]);
            busy.open(&format!(
                "{path}?watch=true&fieldSelector=metadata.name=n{number}&resourceVersion={written}"
            ))
            .await;
            if written.parse::<u64>().unwrap() > until_version {
                break;
            }
        }
        // A refused watch is answered with 200 too. Every other client is paused, so only these can have been refused.
        assert_eq!(self.gates[0].metric(r#"decision="fenced""#).await, 0.0, "a busy watch was refused");
    }

    async fn observe(&mut self, since: Instant) -> Vec<Outcome> {
        let mut outcomes = vec![Outcome::Stale; self.clients.len()];
        let right = json!({"kept": "0", "changed": "2", "added": "2"});
        let keeps_deleted = json!({"kept": "0", "changed": "2", "added": "2", "deleted": "0"});
        loop {
            let mut is_settled = true;
            for (client, outcome) in self.clients.iter_mut().zip(&mut outcomes) {
                let (cache, seconds) = (client.cache(), since.elapsed().as_secs_f64());
                *outcome = match *outcome {
                    _ if client.has_exited() => Outcome::Exited,
                    earlier @ Outcome::Right(_) if cache == right => earlier,
                    _ if cache == right => Outcome::Right(seconds),
                    earlier @ Outcome::KeepsDeleted(_) if cache == keeps_deleted => earlier,
                    _ if cache == keeps_deleted => Outcome::KeepsDeleted(seconds),
                    _ => Outcome::Stale,
                };
                is_settled &= match outcome {
                    Outcome::KeepsDeleted(_) => client.library.keeps_deleted,
                    other => *other != Outcome::Stale,
                };
            }
            if is_settled || since.elapsed() > OBSERVED_FOR {
                return outcomes;
            }
            sleep(Duration::from_millis(50)).await;
        }
    }

    /// With the fence, each client has relisted, does not loop, and resumes an ordinary watch without a list.
    async fn check_afterwards(&mut self) -> Vec<String> {
        let (relay, mut faults) = (&self.relays[1], Vec::new());
        self.change_and_wait("3").await;
        sleep(Duration::from_millis(1100)).await;
        let before: Vec<_> = self.clients.iter().map(|client| relay.asked(&client.namespace)).collect();
        relay.end_watches();
        self.change_and_wait("4").await;
        let requests = self.gates[0].logged("request");
        for (client, before) in self.clients.iter().zip(before) {
            let (name, after) = (client.library.name, relay.asked(&client.namespace));
            let expired = requests
                .iter()
                .filter(|r| r["namespace"] == client.namespace && r["decision"] == "fenced")
                .count();
            if before.lists != 1 || expired > 3 {
                faults.push(format!(
                    "{name} should list once; it asked {before:?}, and was expired {expired} times"
                ));
            }
            if after.resumes == before.resumes {
                faults.push(format!("{name} did not resume after its watch ended in the ordinary way"));
            }
            let relisted = after.lists - before.lists;
            if relisted > 0 {
                faults.push(format!(
                    "{name} listed {relisted} times after its watch ended in the ordinary way"
                ));
            }
        }
        faults
    }

    /// Changes a ConfigMap of each client, and waits until the client sees it. Skips stale clients, which fail anyway.
    async fn change_and_wait(&self, value: &str) {
        let current = self.clients.iter().filter(|client| client.cache()["added"] == "2");
        join_all(current.map(async |client| {
            put(self.destination, &client.namespace, "changed", value).await;
            until(&format!("{} to see a later change", client.library.name), async || {
                client.cache()["changed"] == value
            })
            .await;
        }))
        .await;
    }
}
