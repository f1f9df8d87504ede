//! Clients that create and patch ConfigMaps during a move.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    time::Duration,
};

use serde_json::json;

use super::{
    http::{Client, Reply},
    kube::named,
};

/// Writers that never repeat a write, and what the gate has acknowledged to them.
#[derive(Default)]
pub(crate) struct Writers {
    /// The `/clusters/<x>` of their cluster, if they need one.
    prefix: String,
    /// Each write makes a ConfigMap, or adds a key to one, so that no later write can hide a lost one.
    pub(crate) acknowledged: RefCell<BTreeSet<String>>,
    pub(crate) failures: RefCell<Vec<String>>,
    pub(crate) slowest: Cell<Duration>,
    is_over: Cell<bool>,
}

impl Writers {
    pub(crate) fn in_cluster(cluster: &str) -> Self {
        Self { prefix: format!("/clusters/{cluster}"), ..Self::default() }
    }

    fn configmaps(&self) -> String {
        format!("{}/api/v1/namespaces/default/configmaps", self.prefix)
    }

    /// Runs `work`, and beside it `count` writers that each begin a write every `interval`.
    pub(crate) async fn around<T>(
        &self,
        client: &Client,
        (count, interval): (usize, Duration),
        work: impl Future<Output = T>,
    ) -> T {
        self.is_over.set(false);
        let writers = futures_util::future::join_all((0..count).map(|_| self.write(client, interval)));
        let work = async {
            let result = work.await;
            self.is_over.set(true);
            result
        };
        tokio::join!(writers, work).1
    }

    async fn write(&self, client: &Client, interval: Duration) {
        let (patcher, mut tick) =
            (client.header("content-type", "application/merge-patch+json"), tokio::time::interval(interval));
        tick.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        while !self.is_over.get() {
            let name = format!("w{:016x}", fastrand::u64(..));
            tick.tick().await;
            let mut is_there =
                self.attempt(name.clone(), client.try_send("POST", &self.configmaps(), named(&name))).await;
            for key in 0..9 {
                if is_there && !self.is_over.get() {
                    tick.tick().await;
                    let (path, patch) =
                        (format!("{}/{name}", self.configmaps()), json!({"data": {key.to_string(): ""}}));
                    is_there =
                        self.attempt(format!("{name}/{key}"), patcher.try_send("PATCH", &path, patch)).await;
                }
            }
        }
    }

    async fn attempt(&self, write: String, reply: impl Future<Output = Option<Reply>>) -> bool {
        let began = std::time::Instant::now();
        let reply = reply.await;
        self.slowest.set(self.slowest.get().max(began.elapsed()));
        let is_acknowledged = reply.as_ref().is_some_and(|reply| reply.code < 300);
        match is_acknowledged {
            true => drop(self.acknowledged.borrow_mut().insert(write)),
            false => self.failures.borrow_mut().push(format!("{write}: {reply:?}")),
        }
        is_acknowledged
    }

    /// Asserts that `reader` sees every acknowledged write, and returns their number.
    pub(crate) async fn assert_none_lost(&self, reader: &Client) -> usize {
        let (lost, count) = (self.lost(reader).await, self.acknowledged.borrow().len());
        assert!(count > 0 && lost.is_empty(), "of {count} writes, these are lost: {lost:?}");
        count
    }

    /// The acknowledged writes that `reader` does not see.
    pub(crate) async fn lost(&self, reader: &Client) -> BTreeSet<String> {
        let (list, mut lost) =
            (reader.get(&self.configmaps()).await.ok(), self.acknowledged.borrow().clone());
        for item in list["items"].as_array().unwrap() {
            let name = item["metadata"]["name"].as_str().unwrap();
            lost.remove(name);
            for (key, _) in item["data"].as_object().into_iter().flatten() {
                lost.remove(&format!("{name}/{key}"));
            }
        }
        lost
    }

    #[track_caller]
    pub(crate) fn assert_none_failed(&self) {
        assert_eq!(*self.failures.borrow(), [] as [String; 0]);
    }
}
