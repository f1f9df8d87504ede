//! Moves between control planes as people host them: on a shared etcd, on kine, with other flags, and far apart.

mod benchmark;
mod failover;
mod flags;
mod kine;
mod raise;
mod shared_etcd;

use std::time::Duration;

use serde_json::Value;

use super::{CONFIGMAPS, Mover, Pair, Writers, carry::Informer, report};
use crate::support::{etcd::Etcd, kube::ApiServer};

const WRITERS: (usize, Duration) = (2, Duration::from_millis(100));

async fn new_server(flags: &str) -> ApiServer {
    ApiServer::start_with(Etcd::start().await, flags).await
}

impl Pair {
    /// Changes a key of a shard's `etcd` in the config that the mover reads.
    fn set_etcd(&mut self, shard: usize, key: &str, value: Value) {
        self.config["shards"][shard]["etcd"][key] = value;
        std::fs::write(self.gate.path("gate.json"), self.config.to_string()).unwrap();
    }

    /// Moves the cluster to `b` under writers and a watch, none of which may notice. Returns the report.
    async fn move_unnoticed(&self, meanwhile: impl AsyncFnOnce(&mut Mover)) -> Value {
        let writers = Writers::default();
        let mut informer =
            Informer::start(&self.alice, &format!("{CONFIGMAPS}?"), "&allowWatchBookmarks=true").await;
        let moved = writers.around(&self.alice, WRITERS, async {
            let mut mover = Mover::start(&self.gate, "--to b --max-pause 30s");
            meanwhile(&mut mover).await;
            report(mover.end().await)
        });
        let moved = moved.await;
        writers.assert_none_failed();
        writers.assert_none_lost(&self.b.root).await;
        informer.catch_up(&self.alice).await;
        moved
    }
}
