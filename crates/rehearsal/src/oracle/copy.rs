//! The objects in a `Mirror`, and the watch that keeps one collection of them up to date.

use std::{
    collections::{HashMap, HashSet},
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::StreamExt;
use kube::{
    Api,
    api::DynamicObject,
    runtime::watcher::{self, Event},
};
use serde_json::Value;
use tokio::time::{Instant, sleep};
use transport::sync::lock;
use wire::lock as leader_lock;

use super::{Changes, ClusterState, Ignored, Key, SecretValues, compare::changed_fields, normalize};

/// The most objects that a run may see, deleted ones included, and the most bytes of them at once.
pub(super) const MAX_OBJECTS: usize = 100_000;
pub(super) const MAX_BYTES: usize = 256 << 20;
/// The most changes whose fields are kept, and the most fields that are named for each.
const MAX_CHANGES: usize = 20_000;
const MAX_FIELDS: usize = 6;
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// A server refuses lists of a new resource for a moment, so the first list is retried this long before it has failed.
const FIRST_LIST_GRACE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Copy {
    pub(super) objects: ClusterState,
    bytes: usize,
    pub(super) is_full: bool,
    pub(super) changed_at: HashMap<Key, Instant>,
    /// The most recently modified object, with a field that changed.
    pub(super) last_modified: Option<(Key, String)>,
    /// The fields that each change has touched, by the resourceVersion that it led to.
    pub(super) changed_fields: HashMap<u64, String>,
    pub(super) changes: Changes,
    pub(super) secrets: SecretValues,
    /// The ConfigMaps and Endpoints that are locks, and therefore not among `objects`.
    pub(super) locks: HashSet<Key>,
    /// Each watch's state. A watch has no entry until its first list has ended.
    pub(super) watches: HashMap<Key, WatchState>,
}

#[derive(PartialEq)]
pub(super) enum WatchState {
    Listed,
    /// The list or the watch has failed with this error, and is being retried.
    Failing(String),
    Forbidden(String),
    NotServed,
}

/// Keeps the copy of one collection up to date.
pub(super) async fn follow(
    api: Api<DynamicObject>,
    collection: Key,
    ignore: Arc<[Ignored]>,
    copy: Arc<Mutex<Copy>>,
) {
    let key_of = |object: &DynamicObject| Key {
        namespace: object.metadata.namespace.as_deref().unwrap_or_default().into(),
        name: object.metadata.name.as_deref().unwrap_or_default().into(),
        ..collection.clone()
    };
    let is_ignored = ignore.iter().any(|ignored| ignored.is_all_of(&collection.resource));
    let store = |object: DynamicObject, is_change| {
        if collection.resource == "secrets" {
            lock(&copy).secrets.add(&object.data);
        }
        if !is_ignored {
            let key = key_of(&object);
            let version = object.metadata.resource_version.as_ref().and_then(|version| version.parse().ok());
            let object = normalize::stored(&collection.resource, object, &ignore);
            lock(&copy).put(key, object, version, is_change);
        }
    };
    let began = Instant::now();
    let mut has_listed = false;
    // After a failure it lists again, because a watch that has resumed gives no sign that it has caught up.
    loop {
        let mut events = pin!(watcher::watcher(api.clone(), watcher::Config::default()));
        let mut listed = HashSet::new();
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(object)) => {
                    listed.insert(key_of(&object));
                    store(object, has_listed);
                }
                Ok(Event::Apply(object)) => store(object, true),
                Ok(Event::Delete(object)) => lock(&copy).remove(&key_of(&object)),
                Ok(Event::InitDone) => {
                    has_listed = true;
                    lock(&copy).end_list(&collection, &listed, WatchState::Listed);
                }
                Err(error) => match state_after(&error) {
                    WatchState::Failing(_) if !has_listed && began.elapsed() < FIRST_LIST_GRACE => break,
                    failing @ WatchState::Failing(_) => {
                        lock(&copy).watches.insert(collection.clone(), failing);
                        break;
                    }
                    lasting => return lock(&copy).end_list(&collection, &HashSet::new(), lasting),
                },
            }
        }
        sleep(RETRY_PAUSE).await;
    }
}

fn state_after(error: &watcher::Error) -> WatchState {
    use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
    let status = match error {
        InitialListFailed(kube::Error::Api(status))
        | WatchStartFailed(kube::Error::Api(status))
        | WatchFailed(kube::Error::Api(status))
        | WatchError(status) => status,
        // A parser's message could quote a Secret.
        _ => return WatchState::Failing("there is no usable answer".into()),
    };
    let cause = format!("{} {}", status.code, wire::text::cause(status.message.as_bytes()));
    match status.code {
        403 => WatchState::Forbidden(cause),
        404 | 405 => WatchState::NotServed,
        _ => WatchState::Failing(cause),
    }
}

impl Copy {
    /// `is_change` is false for the first list, which only shows what was there before.
    fn put(&mut self, key: Key, mut object: Value, version: Option<u64>, is_change: bool) {
        let before: Value = self.objects.get(&key).and_then(|old| old.parse().ok()).unwrap_or_default();
        normalize::mark_past_conditions(&before, &mut object);
        let text: Arc<str> = object.to_string().into();
        // An object can turn into a lock, when its first leader writes to it.
        if leader_lock::is_lock(&key.resource, text.as_bytes()) {
            self.bytes -= self.objects.remove(&key).map_or(0, |old| old.len());
            self.locks.extend((self.locks.len() < MAX_OBJECTS).then_some(key));
            return;
        }
        self.is_full |= self.bytes > MAX_BYTES || self.objects.len().max(self.changes.len()) >= MAX_OBJECTS;
        if self.is_full || self.objects.get(&key) == Some(&text) {
            return;
        }
        self.changes.saw(&key, &object["metadata"]);
        self.bytes += text.len();
        if let Some(old) = self.objects.insert(key.clone(), text) {
            self.bytes -= old.len();
            self.note_fields(&key, &changed_fields(&before, &object), version);
        }
        if is_change {
            self.changed_at.insert(key, Instant::now());
        }
    }

    fn note_fields(&mut self, key: &Key, fields: &[String], version: Option<u64>) {
        self.last_modified = fields.first().map(|first| (key.clone(), first.clone()));
        if fields.iter().any(|field| field.starts_with("/spec")) {
            self.changes.saw_new_spec(key);
        }
        let (named, rest) = fields.split_at(fields.len().min(MAX_FIELDS));
        let more = if rest.is_empty() { String::new() } else { format!(", and {} more", rest.len()) };
        let version = version.filter(|_| self.changed_fields.len() < MAX_CHANGES);
        self.changed_fields.extend(version.map(|version| (version, named.join(", ") + &more)));
    }

    fn remove(&mut self, key: &Key) {
        if let Some(old) = self.objects.remove(key) {
            self.bytes -= old.len();
            self.changes.saw_deletion(key);
            self.changed_at.insert(key.clone(), Instant::now());
        }
    }

    /// Removes the objects of `collection` that a list has not shown.
    fn end_list(&mut self, collection: &Key, listed: &HashSet<Key>, state: WatchState) {
        let known = self.objects.range(collection..).map(|(key, _)| key).take_while(|key| {
            key.collection() == collection.collection()
                && [&*key.namespace, ""].contains(&&*collection.namespace)
        });
        Vec::from_iter(known.filter(|key| !listed.contains(key)).cloned())
            .iter()
            .for_each(|key| self.remove(key));
        self.watches.insert(collection.clone(), state);
    }
}
