//! A copy of every object in a run's clusters, kept by watches that bypass the gate.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{bail, ensure};
use futures_util::StreamExt;
use kube::{
    Api,
    api::DynamicObject,
    runtime::watcher::{self, Event},
};
use serde_json::Value;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;
use transport::sync::lock;
use wire::{duration, is_events, lock as leader_lock};

use super::{
    Changes, ClusterState, Footprint, Ignored, Key, SecretValues, compare::first_difference, normalize,
};
use crate::{Cluster, cluster::Resource};

/// The most objects that a run may see, deleted ones included, and the most bytes of them at once.
const MAX_OBJECTS: usize = 100_000;
const MAX_BYTES: usize = 256 << 20;
const RETRY_PAUSE: Duration = Duration::from_millis(200);
const LIST_TIMEOUT: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(20);

pub(crate) struct Mirror {
    clusters: Vec<Arc<Cluster>>,
    ignore: Arc<[Ignored]>,
    copy: Arc<Mutex<Copy>>,
    /// One watch for each resource, and for each namespace too if the user may not list the resource cluster-wide.
    watches: Mutex<HashMap<Key, AbortOnDropHandle<()>>>,
}

#[derive(Default)]
struct Copy {
    objects: ClusterState,
    bytes: usize,
    is_full: bool,
    changed_at: HashMap<Key, Instant>,
    /// The most recently modified object, with its JSON from before the change.
    last_modified: Option<(Key, Arc<str>)>,
    changes: Changes,
    secrets: SecretValues,
    /// The ConfigMaps and Endpoints that are locks, and therefore not among `objects`.
    locks: HashSet<Key>,
    /// Each watch's state. A watch has no entry until its first list has ended.
    watches: HashMap<Key, WatchState>,
}

#[derive(Clone, Copy, PartialEq)]
enum WatchState {
    Listed,
    Forbidden,
    NotServed,
}

impl Mirror {
    pub(crate) fn new(clusters: &[Arc<Cluster>], ignore: &[Ignored]) -> Self {
        Self {
            clusters: clusters.into(),
            ignore: ignore.into(),
            copy: Arc::default(),
            watches: Mutex::default(),
        }
    }

    /// Starts a watch for each newly served resource, and returns once every watch has listed.
    pub(crate) async fn update(&self, scope: &Footprint) -> anyhow::Result<()> {
        for cluster in &self.clusters {
            let served = cluster.discover().await?;
            let client = cluster.client();
            let mut names = HashSet::new();
            let preferred = served.iter().filter(|resource| names.insert(&resource.name));
            let wanted = Vec::from_iter(preferred.filter(|resource| self.is_wanted(resource)));
            let key = |resource: &Resource, namespace: &str| Key {
                namespace: namespace.into(),
                ..Key::of(cluster, resource, None, "")
            };
            wanted.iter().for_each(|resource| self.watch(&client, resource, key(resource, "")));
            self.until_listed().await?;
            for resource in wanted.into_iter().filter(|resource| resource.is_namespaced) {
                if lock(&self.copy).watches.get(&key(resource, "")) == Some(&WatchState::Forbidden) {
                    scope
                        .namespaces(&cluster.name)
                        .for_each(|each| self.watch(&client, resource, key(resource, each)));
                }
            }
            self.until_listed().await?;
        }
        Ok(())
    }

    /// Secrets are watched even if they are ignored, so that reports can hide their values.
    fn is_wanted(&self, resource: &Resource) -> bool {
        resource.can_be_watched
            && !is_events(&resource.name)
            && !leader_lock::is_lock_resource(&resource.name)
            && (resource.name == "secrets"
                || !self.ignore.iter().any(|ignored| ignored.is_all_of(&resource.name)))
    }

    fn watch(&self, client: &kube::Client, resource: &Resource, collection: Key) {
        let mut watches = lock(&self.watches);
        let mut copy = lock(&self.copy);
        if watches.contains_key(&collection) && copy.watches.get(&collection) != Some(&WatchState::NotServed)
        {
            return;
        }
        copy.watches.remove(&collection);
        let api = match collection.namespace.as_str() {
            "" => Api::all_with(client.clone(), &resource.api),
            namespace => Api::namespaced_with(client.clone(), namespace, &resource.api),
        };
        let task = follow(api, collection.clone(), self.ignore.clone(), self.copy.clone());
        watches.insert(collection, AbortOnDropHandle::new(tokio::spawn(task)));
    }

    async fn until_listed(&self) -> anyhow::Result<()> {
        let deadline = Instant::now() + LIST_TIMEOUT;
        let unlisted = || {
            let watches = lock(&self.watches);
            let copy = lock(&self.copy);
            watches.keys().find(|collection| !copy.watches.contains_key(collection)).cloned()
        };
        while let Some(collection) = unlisted() {
            if Instant::now() >= deadline {
                bail!(
                    "{collection} cannot be listed within {}; name it under `ignore`",
                    duration::format(LIST_TIMEOUT)
                );
            }
            sleep(POLL).await;
        }
        Ok(())
    }

    pub(crate) fn snapshot(&self) -> anyhow::Result<ClusterState> {
        let copy = lock(&self.copy);
        ensure!(
            !copy.is_full,
            "the clusters have over {MAX_OBJECTS} objects or {} MiB; name the largest resources under `ignore`",
            MAX_BYTES >> 20
        );
        Ok(copy.objects.clone())
    }

    pub(crate) fn is_lock(&self, object: &Key) -> bool {
        lock(&self.copy).locks.contains(object)
    }

    pub(crate) fn secrets(&self) -> SecretValues {
        lock(&self.copy).secrets.clone()
    }

    /// Adds another run's Secret values, because reports show that run's state beside this run's.
    pub(crate) fn include_secrets(&self, other: &SecretValues) {
        lock(&self.copy).secrets.include(other);
    }

    /// The names under `ignore` that no cluster serves, as of the last `update`.
    pub(crate) fn ignored_in_vain(&self) -> Vec<&str> {
        let served = Vec::from_iter(self.clusters.iter().map(|cluster| cluster.discovered()));
        let is_served = |ignored: &&Ignored| {
            served.iter().flat_map(|all| all.iter()).any(|each| ignored.is_for(&each.name))
        };
        self.ignore
            .iter()
            .filter(|ignored| !is_served(ignored))
            .map(|ignored| ignored.resource.as_str())
            .collect()
    }

    /// While set, new objects are no `needless-change`: with a stale cache, a correct controller may create one too.
    pub(crate) fn excuse_new_objects(&self, is_excused: bool) {
        lock(&self.copy).changes.excuses_new_objects = is_excused;
    }

    pub(crate) fn changes(&self) -> Changes {
        lock(&self.copy).changes.clone()
    }

    /// The object in `scope` that changed last, and when.
    pub(crate) fn last_change(&self, scope: &Footprint) -> Option<(Key, Instant)> {
        let copy = lock(&self.copy);
        let changes = copy.changed_at.iter().filter(|(object, _)| scope.contains(object));
        changes.max_by_key(|(_, at)| **at).map(|(object, at)| (object.clone(), *at))
    }

    /// The JSON pointer of a field that has just changed in `object`, if that is known.
    pub(crate) fn changed_field(&self, object: &Key) -> Option<String> {
        let copy = lock(&self.copy);
        let (_, old) = copy.last_modified.as_ref().filter(|(key, _)| key == object)?;
        first_difference(&old.parse().ok()?, &copy.objects.get(object)?.parse().ok()?)
    }

    /// The resources in `written` that the kubeconfig's user may not watch, and that are therefore not compared.
    pub(crate) fn unseen<'a>(&self, written: impl Iterator<Item = &'a Key>) -> BTreeSet<Key> {
        let copy = lock(&self.copy);
        let state = |key: &Key| copy.watches.get(key).copied();
        let is_unseen = |object: &&Key| {
            state(&object.collection()) == Some(WatchState::Forbidden)
                && state(&Key { name: "".into(), ..(*object).clone() }) != Some(WatchState::Listed)
        };
        written.filter(is_unseen).map(Key::collection).collect()
    }
}

/// Keeps the copy of one collection up to date.
async fn follow(api: Api<DynamicObject>, collection: Key, ignore: Arc<[Ignored]>, copy: Arc<Mutex<Copy>>) {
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
            let object = normalize::stored(&collection.resource, object, &ignore);
            lock(&copy).put(key, object, is_change);
        }
    };
    let mut events = pin!(watcher::watcher(api, watcher::Config::default()));
    let mut listed = HashSet::new();
    let mut has_listed = false;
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
            Err(error) => match lasting_refusal(&error) {
                Some(state) => return lock(&copy).end_list(&collection, &HashSet::new(), state),
                None => sleep(RETRY_PAUSE).await,
            },
        }
    }
}

fn lasting_refusal(error: &watcher::Error) -> Option<WatchState> {
    use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
    let code = match error {
        InitialListFailed(kube::Error::Api(status))
        | WatchStartFailed(kube::Error::Api(status))
        | WatchFailed(kube::Error::Api(status)) => status.code,
        WatchError(status) => status.code,
        _ => return None,
    };
    match code {
        403 => Some(WatchState::Forbidden),
        404 | 405 => Some(WatchState::NotServed),
        _ => None,
    }
}

impl Copy {
    /// `is_change` is false for the first list, which only shows what was there before.
    fn put(&mut self, key: Key, object: Value, is_change: bool) {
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
            self.last_modified = Some((key.clone(), old));
        }
        if is_change {
            self.changed_at.insert(key, Instant::now());
        }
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
