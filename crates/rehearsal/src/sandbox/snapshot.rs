//! The contents of a sandbox's etcd at one moment, and the way back to them. That is far quicker than a new API server.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::Cluster;

/// What the API server writes about itself, all the time.
const UNTOUCHED: [&str; 2] = ["/registry/masterleases/", "/registry/leases/kube-system/apiserver-"];
/// The built-in resources about which no built-in controller remembers anything, once their objects are gone.
const FORGETTABLE: [&str; 4] = ["configmaps", "secrets", "leases", "events"];
/// A cluster is at rest if nothing has changed for this long.
const REST: Duration = Duration::from_millis(300);
const MAX_ROUNDS: usize = 20;

/// Keys, values and revisions are as etcd's JSON gateway has them: in base64, and as strings.
pub(super) struct Snapshot(BTreeMap<String, Stored>);

#[derive(Deserialize, PartialEq)]
struct Stored {
    key: String,
    #[serde(default)]
    value: String,
    /// A revision at which the key had this value.
    mod_revision: String,
    create_revision: String,
}

/// What a restore has undone.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Undone {
    Nothing,
    /// Only objects that were created since, of which the controller manager remembers nothing.
    Forgettable,
    More,
}

impl Snapshot {
    /// Waits until the cluster is at rest. `etcd` is a client of its JSON gateway.
    pub(super) async fn take(etcd: &Cluster) -> anyhow::Result<Self> {
        let mut keys = read(etcd, false).await?;
        for _ in 0..MAX_ROUNDS {
            sleep(REST).await;
            if std::mem::replace(&mut keys, read(etcd, false).await?) == keys {
                return read(etcd, true).await.map(Self);
            }
        }
        bail!("the sandbox does not come to rest")
    }

    /// Undoes every change, in one transaction.
    pub(super) async fn restore(&mut self, etcd: &Cluster) -> anyhow::Result<Undone> {
        let present = read(etcd, false).await?;
        let added = Vec::from_iter(present.keys().filter(|key| !self.0.contains_key(*key)));
        let is_changed =
            |old: &&mut Stored| present.get(&old.key).is_none_or(|now| now.mod_revision != old.mod_revision);
        let changed = Vec::from_iter(self.0.values_mut().filter(is_changed));
        if added.is_empty() && changed.is_empty() {
            return Ok(Undone::Nothing);
        }
        let deletes = added.iter().map(|key| json!({"request_delete_range": {"key": key}}));
        let puts = changed.iter().map(|old| json!({"request_put": {"key": old.key, "value": old.value}}));
        let done =
            etcd.create("/v3/kv/txn", &json!({"success": Vec::from_iter(deletes.chain(puts))})).await?;
        let revision = done["header"]["revision"].as_str().unwrap_or_default();
        // The garbage collector remembers the UID of an owner that was deleted.
        let was_never_deleted = |old: &Stored| {
            present.get(&old.key).is_some_and(|now| now.create_revision == old.create_revision)
        };
        let is_forgettable = added.into_iter().all(|key| is_forgettable(key))
            && changed.iter().all(|old| was_never_deleted(old) && is_forgettable(&old.key));
        for old in changed {
            old.mod_revision = revision.into();
            old.create_revision = present.get(&old.key).map_or(revision, |now| &now.create_revision).into();
        }
        Ok(if is_forgettable { Undone::Forgettable } else { Undone::More })
    }

    /// Restores until that finds nothing to undo, since a write may have been under way.
    pub(super) async fn restore_for_good(&mut self, etcd: &Cluster) -> anyhow::Result<()> {
        for _ in 0..MAX_ROUNDS {
            if self.restore(etcd).await? == Undone::Nothing {
                return Ok(());
            }
            sleep(REST).await;
        }
        bail!("the sandbox keeps changing")
    }
}

async fn read(etcd: &Cluster, with_values: bool) -> anyhow::Result<BTreeMap<String, Stored>> {
    let [start, end] = ["/registry/", "/registry0"].map(|key| BASE64_STANDARD.encode(key));
    let mut range: Value = etcd
        .create("/v3/kv/range", &json!({"key": start, "range_end": end, "keys_only": !with_values}))
        .await?;
    let mut all: Vec<Stored> = serde_json::from_value(range["kvs"].take())?;
    ensure!(!all.is_empty(), "etcd has no key");
    all.retain(|stored| !UNTOUCHED.iter().any(|prefix| decoded(&stored.key).starts_with(prefix)));
    Ok(all.into_iter().map(|stored| (stored.key.clone(), stored)).collect())
}

fn decoded(key: &str) -> String {
    String::from_utf8_lossy(&BASE64_STANDARD.decode(key).unwrap_or_default()).into()
}

fn is_forgettable(key: &str) -> bool {
    let key = decoded(key);
    let first = key.split('/').nth(2).unwrap_or_default();
    // A custom resource's keys begin with its group.
    FORGETTABLE.contains(&first) || (first.contains('.') && !first.starts_with("apiextensions."))
}
