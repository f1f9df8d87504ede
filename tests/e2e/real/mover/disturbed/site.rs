//! Two shards behind a gate or its replicas, and the faults that can hit them.

use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::super::{Mover, config_for, write_kubeconfig};
use crate::support::{
    etcd::Etcd,
    fleet::{Fleet, Replica},
    gate::Gate,
    http::Client,
    kube::ApiServer,
    link::{Line, Link},
    process::{Daemon, signal},
    until,
};

pub(super) const SHARDS: [&str; 2] = ["a", "b"];

pub(super) struct Site {
    pub(super) servers: [ApiServer; 2],
    /// One gate with a state folder, or two replicas. The mover calls the first.
    pub(super) gates: Vec<Gate>,
    store: Option<ApiServer>,
    config: Value,
    /// From the mover to each etcd, from the mover and the gates to each API server, and from each replica to the store.
    etcd_links: [Link; 2],
    api_links: [Link; 2],
    store_links: Vec<Link>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Harm {
    Killed,
    Frozen,
    CutOff,
}

impl Site {
    pub(super) async fn start(has_replicas: bool) -> Self {
        let new = async || ApiServer::start_with(Etcd::start().await, "").await;
        let servers = [ApiServer::start().await, new().await];
        let etcd_links =
            [Link::to(&servers[0].etcd.client.url).await, Link::to(&servers[1].etcd.client.url).await];
        let api_links = [Link::to(&servers[0].url).await, Link::to(&servers[1].url).await];
        let mut config = config_for(&servers.each_ref());
        for index in 0..2 {
            config["shards"][index]["etcd"]["endpoints"] = json!([etcd_links[index].url]);
            config["shards"][index]["url"] = json!(api_links[index].url);
        }
        let store = if has_replicas { Some(new().await) } else { None };
        let (gates, store_links): (Vec<_>, _) = match &store {
            Some(store) => {
                let replicas = Fleet::on(store, config.clone()).await.start::<2>().await;
                replicas.into_iter().map(|Replica { gate, link, .. }| (gate, link)).unzip()
            }
            None => (vec![Gate::start(&config).await], Vec::new()),
        };
        for index in 0..2 {
            write_kubeconfig(
                gates[0].dir.path(),
                index,
                &servers[index].grant_to_mover().await.at(&api_links[index].url),
            );
        }
        Self { servers, gates, store, config, etcd_links, api_links, store_links }
    }

    /// Makes the config say that the cluster is on this shard.
    pub(super) fn configure_route(&mut self, shard: usize) {
        self.config["clusters"][0]["shard"] = SHARDS[shard].into();
        std::fs::write(self.gates[0].path("gate.json"), self.config.to_string()).unwrap();
    }

    /// Harms one part for a while, and says which and how.
    pub(super) async fn disturb(&mut self, mover: &Mover, origin: usize, random: &mut Rng) -> String {
        let harm = *random.choice(&[Harm::Killed, Harm::Frozen, Harm::CutOff]).unwrap();
        // The longer times outlast the locks and the deadline, and the longest a replica's `outOfTouchTimeout`.
        let most_ms = *random.choice(&[500, 500, 3000, 3000, 9000, 9000, 20_000]).unwrap();
        let time = Duration::from_millis(random.u64(most_ms / 2..most_ms));
        let line = if random.bool() { Line::Cut } else { Line::Stalled };
        let shard = random.usize(..2);
        let side = if shard == origin { "origin" } else { "destination" };
        let cut = async |links: &[Link]| {
            links.iter().for_each(|link| link.set(line));
            sleep(time).await;
            links.iter().for_each(|link| link.set(Line::Open));
        };
        let freeze = async |pid| {
            signal(pid, "STOP");
            sleep(time).await;
            signal(pid, "CONT");
        };
        let harm_server = async |daemon: &Daemon, links: &[Link]| match harm {
            Harm::Killed => {
                signal(daemon.pid(), "KILL");
                sleep(time.min(Duration::from_secs(3))).await;
                daemon.restart();
            }
            Harm::Frozen => freeze(daemon.pid()).await,
            Harm::CutOff => cut(links).await,
        };
        let part = match (random.u8(..5), &self.store) {
            (0, _) => {
                harm_server(&self.servers[shard].etcd.daemon, &self.etcd_links[shard..=shard]).await;
                format!("the {side}'s etcd")
            }
            (1, _) => {
                harm_server(&self.servers[shard].daemon, &self.api_links[shard..=shard]).await;
                format!("the {side}'s API server")
            }
            (2, Some(store)) => {
                harm_server(&store.daemon, &self.store_links).await;
                "the store".into()
            }
            (3, store) => {
                let index = random.usize(..self.gates.len());
                match harm {
                    Harm::Killed => {
                        self.gates[index].kill().await;
                        sleep(time.min(Duration::from_secs(3))).await;
                        self.gates[index].start_again().await;
                    }
                    Harm::Frozen => freeze(self.gates[index].process.child.id().unwrap()).await,
                    Harm::CutOff => cut(self.store_links.get(index..=index).unwrap_or(&self.api_links)).await,
                }
                if store.is_some() { "a replica" } else { "the gate" }.into()
            }
            _ => {
                let pid = mover.0.child.id().expect("the mover has not been waited for");
                match harm {
                    Harm::Killed => signal(pid, "KILL"),
                    Harm::Frozen => freeze(pid).await,
                    Harm::CutOff => cut(&self.etcd_links).await,
                }
                "the mover".into()
            }
        };
        format!("{part}: {harm:?}")
    }

    pub(super) async fn until_healthy(&self) {
        let servers = self.servers.iter().chain(&self.store).map(|server| &server.root);
        let all: Vec<&Client> = servers.chain(self.gates.iter().map(|gate| &gate.admin)).collect();
        for client in all {
            until(&client.url, async || {
                let is_ready =
                    client.try_send("GET", "/readyz", "").await.is_some_and(|reply| reply.code == 200);
                sleep(Duration::from_millis(if is_ready { 0 } else { 250 })).await;
                is_ready
            })
            .await;
        }
    }
}
