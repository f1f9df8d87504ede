//! What each migration did, and who started and ended it.
//!
//! Each process notes its own part in memory, and a background task merges that into the `archive`, so no request or
//! state change waits for the history. Reading merges the archive with every replica's memory, so all answer alike.

mod archive;
mod entry;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use api::{AFTERMATH, Phase, Requests};
pub(crate) use archive::Archive;
pub(crate) use entry::{Entry, Watcher, merged};
use entry::{MAX_ENTRIES, name_bytes, resource_bytes};
use jiff::Timestamp;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, timeout},
};
use tracing::warn;
use transport::{sync::lock, throttle::LogThrottle};
use wire::{ClusterName, duration::ms_between};

use super::clients::Watch;
use crate::{
    migration::{
        Observer,
        state::{Migration, State},
        traffic::TrackedRequest,
    },
    respond::Decision,
};

/// Once the watchers of all migrations take this much memory, no new watchers are noted.
const MAX_WATCHER_BYTES: usize = 4 << 20;
const SAVE_INTERVAL: Duration = Duration::from_secs(1);
/// A shared store gets mere changes of counts or watchers less often, because etcd keeps each version for minutes.
const SHARED_DETAIL_INTERVAL: Duration = Duration::from_secs(15);
const SAVE_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct History {
    archive: Archive,
    /// This process's random key in `Entry::requests`.
    process: String,
    recent: Mutex<Recent>,
    save_now: Notify,
    /// The version of `recent` that the last save tried to store, and the outcome.
    saved: watch::Sender<(u64, Result<(), String>)>,
}

/// The migrations that are under way, ended within `AFTERMATH`, or are not saved yet.
#[derive(Default)]
struct Recent {
    /// Keyed by cluster and start time.
    entries: BTreeMap<(ClusterName, Timestamp), Entry>,
    watcher_bytes: usize,
    /// Grows with each change, to show what is still unsaved.
    version: u64,
    /// The `version` of the last `add`. Such a change is saved without waiting for `SHARED_DETAIL_INTERVAL`.
    phase_version: u64,
}

impl History {
    pub(crate) fn new(archive: Archive) -> Self {
        Self {
            archive,
            process: format!("{:08x}", fastrand::u32(..)),
            recent: Mutex::default(),
            save_now: Notify::new(),
            saved: watch::Sender::new((0, Ok(()))),
        }
    }

    /// Counts a request that the migration has held, refused or expired.
    pub(super) fn count(&self, record: &Migration, decision: Decision) {
        if is_past(record.ended_at, Timestamp::now()) {
            return;
        }
        let recent = &mut *lock(&self.recent);
        let Some(entry) = recent.entries.get_mut(&key_of(record)) else { return };
        let Requests { held, refused, expired, .. } = entry.requests.entry(self.process.clone()).or_default();
        match decision {
            Decision::Held => *held += 1,
            Decision::Refused => *refused += 1,
            Decision::Expired | Decision::Fenced => *expired += 1,
            _ => return,
        }
        recent.version += 1;
    }

    /// Notes an accepted watch under each recent migration of its cluster that had ended by revision `admitted_at`.
    /// Unknown clients are noted too, because they may have watched through another replica before the migration.
    pub(super) fn note_return(&self, cluster: ClusterName, admitted_at: u64, watch: &Watch, now: Timestamp) {
        let recent = &mut *lock(&self.recent);
        let all = recent.entries.range((cluster.clone(), Timestamp::MIN)..=(cluster, Timestamp::MAX));
        let ended = all.filter(|(_, entry)| entry.revision <= admitted_at && !is_past(entry.ended_at, now));
        for (key, ended_at) in
            Vec::from_iter(ended.filter_map(|(key, entry)| Some((key.clone(), entry.ended_at?))))
        {
            recent.note_watch(&key, watch, Some(ms_between(ended_at, now)));
        }
    }

    /// This process's entries: those of one cluster with their watchers, or those of all clusters without watchers.
    pub(crate) fn in_memory(&self, cluster: Option<&ClusterName>) -> Vec<Entry> {
        let entries = &lock(&self.recent).entries;
        let wanted = entries.values().filter(|entry| cluster.is_none_or(|cluster| entry.cluster == *cluster));
        wanted.map(|entry| if cluster.is_some() { entry.clone() } else { entry.without_watchers() }).collect()
    }

    pub(crate) async fn stored(&self) -> anyhow::Result<Vec<Entry>> {
        self.archive.load().await
    }

    /// Waits up to `SAVE_TIMEOUT` until everything noted so far is stored. The error is a warning for the operator.
    pub(crate) async fn save(&self) -> Result<(), String> {
        let wanted = lock(&self.recent).version;
        let mut saved = self.saved.subscribe();
        self.save_now.notify_one();
        let outcome = match timeout(SAVE_TIMEOUT, saved.wait_for(|(version, _)| *version >= wanted)).await {
            Ok(Ok(saved)) => saved.1.clone(),
            _ => Err(format!("no answer within {SAVE_TIMEOUT:?}")),
        };
        outcome.map_err(|cause| format!("the history is not saved yet: {cause}"))
    }

    /// The background task that saves the history. It never returns.
    pub(crate) async fn keep_saved(self: Arc<Self>) {
        let log_throttle = LogThrottle::default();
        let mut stored_version = 0;
        let mut last_attempt = Instant::now();
        loop {
            let is_urgent = timeout(SAVE_INTERVAL, self.save_now.notified()).await.is_ok();
            let may_save_details = is_urgent
                || !matches!(self.archive, Archive::Shared(_))
                || last_attempt.elapsed() > SHARED_DETAIL_INTERVAL;
            let (version, entries) = {
                let recent = &mut *lock(&self.recent);
                if recent.version == stored_version {
                    recent.forget_past();
                    continue;
                }
                if !may_save_details && recent.phase_version <= self.saved.borrow().0 {
                    continue;
                }
                (recent.version, recent.entries.values().cloned().collect())
            };
            let outcome = self.archive.add(entries).await.map_err(|cause| format!("{cause:#}"));
            last_attempt = Instant::now();
            match &outcome {
                Ok(()) => stored_version = version,
                Err(problem) if log_throttle.is_due() => warn!(problem, "cannot save the history"),
                Err(_) => {}
            }
            self.saved.send_modify(|saved| *saved = (version, outcome));
        }
    }
}

impl Observer for History {
    /// Adds the state's records, which the archive may lack after a crash.
    fn note_start(&self, state: &State) {
        let mut latest = Vec::from_iter(state.migrations.values());
        latest.sort_unstable_by_key(|record| std::cmp::Reverse(record.started_at));
        let recent = &mut *lock(&self.recent);
        latest.into_iter().take(MAX_ENTRIES).for_each(|record| recent.add(Entry::of(record)));
    }

    fn note_change(&self, record: &Migration, open: &[&TrackedRequest]) {
        let mut entry = Entry::of(record);
        entry.drained_at = (record.phase == Phase::Migrating).then(Timestamp::now);
        let recent = &mut *lock(&self.recent);
        recent.add(entry);
        let key = key_of(record);
        open.iter()
            .filter_map(|request| Watch::of(request))
            .for_each(|watch| recent.note_watch(&key, watch, None));
    }

    fn note_carried(&self, record: &Migration, request: &TrackedRequest) {
        let Some((watch, ended_at)) = Watch::of(request).zip(record.ended_at) else { return };
        let key = key_of(record);
        let recent = &mut *lock(&self.recent);
        // The shard may have accepted the watch only after the close.
        recent.note_watch(&key, watch, None);
        recent.note_watch(&key, watch, Some(ms_between(ended_at, Timestamp::now())));
        let Some(entry) = recent.entries.get_mut(&key) else { return };
        entry.requests.entry(self.process.clone()).or_default().carried += 1;
        if entry
            .watchers
            .get_mut(&watch.client.name)
            .is_some_and(|watcher| watcher.carried.insert(watch.resource.clone()))
        {
            recent.watcher_bytes += resource_bytes(&watch.resource);
        }
        recent.version += 1;
    }

    fn note_order(&self, record: &Migration, started_by: Option<&str>, ended_by: Option<&str>, forced: bool) {
        let mut entry = Entry::of(record);
        entry.started_by = started_by.map(Into::into);
        entry.ended_by = ended_by.map(Into::into);
        entry.forced = forced && ended_by.is_some();
        lock(&self.recent).add(entry);
    }
}

fn key_of(record: &Migration) -> (ClusterName, Timestamp) {
    (record.cluster.clone(), record.started_at)
}

/// Whether the migration ended more than `AFTERMATH` ago.
fn is_past(ended_at: Option<Timestamp>, now: Timestamp) -> bool {
    ended_at.is_some_and(|ended_at| now.duration_since(ended_at) > AFTERMATH)
}

impl Recent {
    fn add(&mut self, entry: Entry) {
        let key = (entry.cluster.clone(), entry.started_at);
        match self.entries.get_mut(&key) {
            Some(known) => known.merge(entry),
            None => drop(self.entries.insert(key, entry)),
        }
        if self.entries.len() > MAX_ENTRIES {
            let oldest = self.entries.keys().min_by_key(|(_, started_at)| started_at).cloned();
            self.watcher_bytes -=
                oldest.and_then(|key| self.entries.remove(&key)).map_or(0, |oldest| oldest.watcher_bytes());
        }
        self.version += 1;
        self.phase_version = self.version;
    }

    /// Notes a watch that began `after_ms` after the reopening or, with `None`, one that was open at the close.
    fn note_watch(
        &mut self,
        key: &(ClusterName, Timestamp),
        Watch { client, resource }: &Watch,
        after_ms: Option<u64>,
    ) {
        let Some(entry) = self.entries.get_mut(key) else { return };
        let known = entry.watchers.get(&client.name);
        let is_from_before = known.is_some_and(|watcher| watcher.before.contains(resource));
        if after_ms
            .map_or(is_from_before, |_| known.is_some_and(|watcher| watcher.after.contains_key(resource)))
        {
            return;
        }
        // A returning watcher is noted even over the limit, or a flood of new clients would make it seem missing.
        if self.watcher_bytes > MAX_WATCHER_BYTES && !is_from_before {
            self.version += u64::from(!std::mem::replace(&mut entry.lacks_watchers, true));
            return;
        }
        self.watcher_bytes +=
            resource_bytes(resource) + known.map_or_else(|| name_bytes(&client.name), |_| 0);
        let watcher = entry.watchers.entry(client.name.clone()).or_default();
        match after_ms {
            Some(ms) => drop(watcher.after.insert(resource.clone(), ms)),
            None => drop(watcher.before.insert(resource.clone())),
        }
        self.version += 1;
    }

    fn forget_past(&mut self) {
        let now = Timestamp::now();
        let past = self.entries.extract_if(.., |_, entry| is_past(entry.ended_at, now));
        self.watcher_bytes -= past.map(|(_, entry)| entry.watcher_bytes()).sum::<usize>();
    }
}
