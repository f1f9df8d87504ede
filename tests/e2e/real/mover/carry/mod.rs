//! Open watches go on across real moves.

mod benchmark;
mod kinds;
mod seeded;

use std::collections::BTreeMap;

use serde_json::Value;

use super::number;
use crate::support::{
    http::{Client, Stream},
    until,
};

/// A JSON watch, and the cache that a client would build from it.
pub(super) struct Informer {
    target: String,
    stream: Stream,
    /// Each object's version, by its namespace and name.
    cache: BTreeMap<String, u64>,
    /// The highest version so far.
    version: u64,
    /// Whether the first events have passed, which come in no order.
    is_ordered: bool,
}

fn key_of(object: &Value) -> String {
    let part = |name| object["metadata"][name].as_str().unwrap_or_default();
    format!("{}/{}", part("namespace"), part("name"))
}

/// The versions in a list, and the list's own. `target` has a query.
async fn list(client: &Client, target: &str) -> (BTreeMap<String, u64>, u64) {
    let list = client.get(target).await.ok();
    (
        list["items"].as_array().unwrap().iter().map(|item| (key_of(item), number(item))).collect(),
        number(&list),
    )
}

/// A server answers 429 until its cache of a custom resource is ready.
async fn open(client: &Client, target: &str) -> Stream {
    let mut opened = Err(None);
    until(target, async || {
        opened = client.try_open(target).await;
        !matches!(opened, Err(Some(429)))
    })
    .await;
    opened.unwrap()
}

impl Informer {
    /// Lists `target`, which has a query, and watches from there with `more` parameters.
    pub(super) async fn start(client: &Client, target: &str, more: &str) -> Self {
        let (cache, version) = list(client, target).await;
        let stream = open(client, &format!("{target}&watch=1&resourceVersion={version}{more}")).await;
        Self { target: target.into(), stream, cache, version, is_ordered: true }
    }

    /// Starts a watch that begins with every object.
    async fn start_without_list(client: &Client, target: &str, more: &str) -> Self {
        let stream = client.open(&format!("{target}&watch=1{more}")).await;
        Self { target: target.into(), stream, cache: BTreeMap::new(), version: 0, is_ordered: false }
    }

    /// Applies the next event and returns it, or `None` for a 410. Versions must rise, and the watch must not just end.
    async fn next(&mut self) -> Option<Value> {
        let event = self.stream.event().await.unwrap_or_else(|end| panic!("{} ended: {end:?}", self.target));
        self.apply(event)
    }

    fn apply(&mut self, event: Value) -> Option<Value> {
        let object = &event["object"];
        if event["type"] == "ERROR" {
            assert_eq!(object["code"], 410, "{event}");
            return None;
        }
        let version = number(object);
        self.is_ordered |= event["type"] != "ADDED";
        let least = self.version + u64::from(event["type"] != "BOOKMARK");
        assert!(
            !self.is_ordered || version >= least,
            "{} went back from {}: {event}",
            self.target,
            self.version
        );
        self.version = self.version.max(version);
        match event["type"].as_str().unwrap() {
            "BOOKMARK" => {}
            "DELETED" => drop(self.cache.remove(&key_of(object))),
            _ => drop(self.cache.insert(key_of(object), version)),
        }
        Some(event)
    }

    /// Reads until the cache equals a fresh list.
    pub(super) async fn catch_up(&mut self, client: &Client) {
        let mut fresh = list(client, &self.target).await;
        while self.cache != fresh.0 {
            assert!(self.next().await.is_some(), "{} was expired", self.target);
            if self.version > fresh.1 {
                fresh = list(client, &self.target).await;
            }
        }
    }
}
