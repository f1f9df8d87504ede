//! A copy of every object in a run's clusters, kept by watches that bypass the gate.

use std::{
    cell::Cell,
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{bail, ensure};
use kube::Api;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;
use transport::sync::lock;
use wire::{duration, is_events, lock as leader_lock};

use super::{
    Changes, ClusterState, Footprint, Ignored, Key, SecretValues,
    copy::{Copy, MAX_BYTES, MAX_OBJECTS, WatchState, follow},
};
use crate::{Cluster, cluster::Resource};

const LIST_TIMEOUT: Duration = Duration::from_secs(60);
/// The resources whose objects add other resources.
const DEFINITIONS: [&str; 2] =
    ["customresourcedefinitions.apiextensions.k8s.io", "apiservices.apiregistration.k8s.io"];
/// How long after a change of those discovery may still be out of date.
const DISCOVERY_DELAY: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(20);

pub(crate) struct Mirror {
    clusters: Vec<Arc<Cluster>>,
    ignore: Arc<[Ignored]>,
    copy: Arc<Mutex<Copy>>,
    /// One watch for each resource, and for each namespace too if the user may not list the resource cluster-wide.
    watches: Mutex<HashMap<Key, AbortOnDropHandle<()>>>,
    updated_at: Cell<Option<Instant>>,
}

impl Mirror {
    pub(crate) fn new(clusters: &[Arc<Cluster>], ignore: &[Ignored]) -> Self {
        Self {
            clusters: clusters.into(),
            ignore: ignore.into(),
            copy: Arc::default(),
            watches: Mutex::default(),
            updated_at: Cell::default(),
        }
    }

    /// Starts a watch for each newly served resource, and returns once every watch has listed or failed.
    pub(crate) async fn update(&self, scope: &Footprint) -> anyhow::Result<()> {
        self.updated_at.set(Some(Instant::now()));
        for cluster in &self.clusters {
            let served = cluster.discover().await?;
            let client = cluster.client();
            let mut names = HashSet::new();
            // The stored version can be read while a conversion webhook is down.
            let versions = served.iter().filter(|resource| resource.is_stored).chain(served.iter());
            let wanted = Vec::from_iter(
                versions.filter(|resource| names.insert(&resource.name) && self.is_wanted(resource)),
            );
            let key = |resource: &Resource, namespace: &str| Key {
                namespace: namespace.into(),
                ..Key::of(cluster, resource, None, "")
            };
            wanted.iter().for_each(|resource| self.watch(&client, resource, key(resource, "")));
            self.until_listed().await?;
            for resource in wanted.into_iter().filter(|resource| resource.is_namespaced) {
                if matches!(lock(&self.copy).watches.get(&key(resource, "")), Some(WatchState::Forbidden(_)))
                {
                    scope
                        .namespaces(&cluster.name)
                        .for_each(|each| self.watch(&client, resource, key(resource, each)));
                }
            }
            self.until_listed().await?;
        }
        Ok(())
    }

    /// Whether a resource may have come to be served since the last `update`. Without the right to watch CRDs and
    /// APIServices, the answer means nothing.
    pub(crate) fn may_lack_resources(&self) -> bool {
        let is_definition = |resource: &str| DEFINITIONS.contains(&resource);
        let Some(updated_at) = self.updated_at.get() else { return true };
        let copy = lock(&self.copy);
        let mut changes = copy.changed_at.iter().filter(|(object, _)| is_definition(&object.resource));
        changes.any(|(_, at)| *at + DISCOVERY_DELAY > updated_at)
            || self.ignore.iter().any(|ignored| DEFINITIONS.iter().any(|resource| ignored.is_for(resource)))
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

    pub(crate) fn with_changes(&self, change: impl FnOnce(&mut Changes)) {
        change(&mut lock(&self.copy).changes);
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
        lock(&self.copy).last_modified.clone().filter(|(key, _)| key == object).map(|(_, field)| field)
    }

    /// The fields that each change has touched, by the resourceVersion that it led to.
    pub(crate) fn take_changed_fields(&self) -> HashMap<u64, String> {
        std::mem::take(&mut lock(&self.copy).changed_fields)
    }

    /// Says why the copy of this resource, in this namespace, is not up to date. `None` if it is, or is ignored.
    pub(crate) fn blind_spot(&self, written: &Key) -> Option<BlindSpot> {
        let copy = lock(&self.copy);
        let state = copy.watches.get(written).or(copy.watches.get(&written.collection()))?;
        let is_ignored = self.ignore.iter().any(|ignored| ignored.is_all_of(&written.resource));
        let (WatchState::Forbidden(cause) | WatchState::Failing(cause)) = state else { return None };
        (!is_ignored).then(|| BlindSpot {
            message: format!(
                "{written} is written to, and cannot be compared, because listing and watching it fails: {cause}. To do \
                 without, name it under the workload's `ignore`"
            ),
            may_pass: matches!(state, WatchState::Failing(_)),
        })
    }
}

pub(crate) struct BlindSpot {
    pub(crate) message: String,
    pub(crate) may_pass: bool,
}
