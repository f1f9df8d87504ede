//! Tells whether a change left its object's `generation` alone, which the event itself does not say.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use transport::http::{MAX_BODY_BYTES, read_body};
use wire::event::{Event, EventType, ObjectMeta};

use super::past_lister::PastLister;

/// The most objects remembered for one watch. Each forgotten object costs one more request to the shard.
const MAX_OBJECTS: usize = 2048;
const PAST_LIST_TIMEOUT: Duration = Duration::from_secs(5);
const METADATA_ONLY: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";

/// The last `generation` that one watch has seen for each object.
pub(super) struct Generations {
    /// Keyed by a hash of the object's UID, namespace and name.
    seen: HashMap<u64, i64>,
    hasher: RandomState,
    /// Fetches the earlier generation of an object that is not in `seen`, such as one listed before the watch began.
    past_lister: PastLister,
}

impl Generations {
    pub(super) fn new(past_lister: PastLister) -> Self {
        Self {
            seen: HashMap::new(),
            hasher: RandomState::new(),
            past_lister: past_lister.accepting(METADATA_ONLY),
        }
    }

    fn key(&self, object: &ObjectMeta) -> u64 {
        self.hasher.hash_one((&object.uid, &object.namespace, &object.name))
    }

    pub(super) fn note(&mut self, event: &Event) {
        let key = self.key(&event.object);
        if event.kind == EventType::Deleted {
            self.seen.remove(&key);
        } else if event.object.generation != 0 {
            if self.seen.len() >= MAX_OBJECTS && !self.seen.contains_key(&key) {
                self.seen.clear();
            }
            self.seen.insert(key, event.object.generation);
        }
    }

    /// Whether a change kept the object's generation, or `false` if unknown. Call before `note` for the same event.
    pub(super) async fn is_unchanged(&self, object: &ObjectMeta) -> bool {
        if object.name.is_empty() {
            return false;
        }
        // A generation that is absent (0) or still 1 has never changed.
        if object.generation <= 1 {
            return true;
        }
        let before = match self.seen.get(&self.key(object)) {
            Some(generation) => Some(*generation),
            None => tokio::time::timeout(PAST_LIST_TIMEOUT, self.ask(object)).await.ok().flatten(),
        };
        before == Some(object.generation)
    }

    /// Asks the shard for the object's generation just before this change.
    async fn ask(&self, object: &ObjectMeta) -> Option<i64> {
        #[derive(Deserialize)]
        struct List {
            items: Vec<Item>,
        }
        #[derive(Deserialize)]
        struct Item {
            metadata: ObjectMeta,
        }
        let mut selector = format!("metadata.name={}", object.name);
        if !object.namespace.is_empty() {
            selector = format!("{selector},metadata.namespace={}", object.namespace);
        }
        let query = format!("fieldSelector={}", utf8_percent_encode(&selector, NON_ALPHANUMERIC));
        let response = self.past_lister.list(object.version()?.number()?.checked_sub(1)?, &query).await?;
        let list: List =
            serde_json::from_slice(&read_body(response.into_body(), MAX_BODY_BYTES).await.ok()?).ok()?;
        list.items.iter().find(|item| item.metadata.uid == object.uid).map(|item| item.metadata.generation)
    }
}
