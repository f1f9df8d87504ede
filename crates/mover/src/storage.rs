//! One shard's part of its etcd, and the mover's own keys there.

use std::{cell::Cell, ops::Range};

use bytes::Bytes;
use config::{EtcdAccess, StorageConfig};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use wire::{ClusterName, ShardName, seal::Seal};

use crate::{
    etcd::{Etcd, Lock, Scan, Write},
    keys, unless_stopped,
};

pub(super) struct Storage {
    pub(super) shard: ShardName,
    pub(super) etcd: Etcd,
    /// The API server's `--etcd-prefix`, normalized to begin and end with a slash.
    pub(super) prefix: String,
    /// Set on a move's origin if either shard keeps Events in another etcd.
    pub(super) leaves_events: Cell<bool>,
    /// The key outside the prefix under which an earlier release has left its note, if it has.
    old_note: Option<Bytes>,
}

/// The note that a move keeps in the destination's etcd until the origin is sealed for good, so that a second run can
/// resume the copy, or set that seal. Its JSON is a stored format.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Unfinished {
    pub(super) version: u32,
    pub(super) cluster: ClusterName,
    /// The UID of the namespace `kube-system`, which tells apart clusters of the same name behind different gates.
    pub(super) cluster_uid: String,
    pub(super) floor: i64,
    /// The destination's own seal, which is lifted just before the finish. Added in version 2, like `closed`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) own_seal: Option<Seal>,
    /// Set just before the finish.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) closed: Option<Closed>,
}

/// The seal that is due on the origin if the move has finished.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Closed {
    pub(super) origin: ShardName,
    /// The owner of that move's migration.
    pub(super) owner: String,
    pub(super) seal: Seal,
}

impl Unfinished {
    pub(super) const VERSION: u32 = 2;

    pub(super) fn is_of(&self, cluster: &ClusterName, cluster_uid: &str) -> bool {
        self.cluster == *cluster && self.cluster_uid == cluster_uid
    }
}

impl Storage {
    pub(super) async fn open(config: &StorageConfig, shard: &ShardName) -> anyhow::Result<Self> {
        Self::connect(shard, config.etcd(shard)?).await
    }

    pub(super) async fn connect(shard: &ShardName, access: EtcdAccess) -> anyhow::Result<Self> {
        let EtcdAccess { endpoints, prefix } = access;
        let etcd = Etcd::connect(format!("the etcd of shard \"{shard}\""), endpoints, prefix.clone()).await?;
        let old_note =
            etcd.get_if_permitted(format!("shardgate/move{prefix}").into()).await?.map(|stored| stored.key);
        if let Some(key) = &old_note {
            etcd.ensure_deletable(key).await?;
        }
        Ok(Self { shard: shard.clone(), etcd, prefix, leaves_events: Cell::new(false), old_note })
    }

    /// Whether a move from this shard leaves the key behind. `key` is without the prefix.
    pub(super) fn leaves(&self, key: &[u8]) -> bool {
        self.leaves_events.get() && keys::is_event(key)
    }

    pub(super) fn absolute(&self, key: &[u8]) -> Bytes {
        [self.prefix.as_bytes(), key].concat().into()
    }

    /// Strips the shard's prefix from a key. `None` if the key is not under that prefix.
    pub(super) fn relative<'a>(&self, key: &'a [u8]) -> Option<&'a [u8]> {
        key.strip_prefix(self.prefix.as_bytes())
    }

    /// A key as `etcdctl` takes it, on one line.
    pub(super) fn show(&self, key: &[u8]) -> String {
        String::from_utf8_lossy(&self.absolute(key)).escape_debug().to_string()
    }

    /// Reads a range of relative keys. An empty end stands for the end of the shard's keys.
    pub(super) fn scan(&self, keys: &Range<String>, revision: Option<i64>) -> Scan<'_> {
        let end = match keys.end.as_str() {
            "" => keys::after_all_under(&self.prefix).into(),
            end => self.absolute(end.as_bytes()),
        };
        Scan::new(&self.etcd, self.absolute(keys.start.as_bytes())..end, revision)
    }

    pub(super) async fn has_keys_under(&self, prefix: &str) -> anyhow::Result<bool> {
        Ok(self.scan(&keys::under(prefix), None).next().await?.is_some())
    }

    /// Runs `work` under the shard's lock.
    pub(super) async fn locked<T>(
        &self,
        purpose: &str,
        stop: &CancellationToken,
        work: impl AsyncFnOnce(&Lock) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let lock = unless_stopped(stop, Lock::acquire(&self.etcd, purpose)).await?;
        let result = Box::pin(work(&lock)).await;
        lock.release().await;
        result
    }

    /// Runs `work` under the locks of this shard and then of `other`.
    pub(super) async fn locked_with<T>(
        &self,
        other: &Self,
        purpose: &str,
        stop: &CancellationToken,
        work: impl AsyncFnOnce([&Lock; 2]) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let inner = async |first: &Lock| {
            other.locked(purpose, stop, async |second| work([first, second]).await).await
        };
        self.locked(purpose, stop, inner).await
    }

    /// Reads the note. One that is malformed or of another version counts as none, so the move needs `--overwrite`.
    pub(super) async fn unfinished(&self) -> anyhow::Result<Option<Unfinished>> {
        let stored = self.etcd.get(self.etcd.own_key("move")).await?;
        let stored = match &self.old_note {
            Some(key) if stored.is_none() => self.etcd.get(key.clone()).await?,
            _ => stored,
        };
        let note = stored.and_then(|stored| serde_json::from_slice::<Unfinished>(&stored.value).ok());
        Ok(note.filter(|note| (1..=Unfinished::VERSION).contains(&note.version)))
    }

    pub(super) async fn set_unfinished(&self, lock: &Lock, note: Option<&Unfinished>) -> anyhow::Result<()> {
        let key = self.etcd.own_key("move");
        let write = match note {
            Some(note) => Write::Put { key, value: serde_json::to_vec(note)?.into(), lease: 0 },
            None => Write::Delete { key },
        };
        let old = self.old_note.clone().map(|key| Write::Delete { key });
        lock.write_all([write].into_iter().chain(old).collect()).await.map(drop)
    }
}
