//! Finds a StorageVersionMigration that has not finished.
//!
//! Such a migration skips every object whose version is above the one at which it began. So after a copy or a rewrite it
//! would report success, and leave objects under an old encryption key or in an old version.

use anyhow::ensure;
use memchr::memmem;

use crate::{keys, storage::Storage};

/// The resource of Kubernetes itself, and that of kube-storage-version-migrator.
pub(super) const PREFIXES: [&str; 2] =
    ["storageversionmigrations/", "migration.k8s.io/storageversionmigrations/"];

/// Reads etcd, because `raise --rewrite` runs while the API servers are stopped.
pub(super) async fn ensure_none(storage: &Storage) -> anyhow::Result<()> {
    let each = PREFIXES.map(async |prefix| {
        let mut scan = storage.scan(&keys::under(prefix), None);
        while let Some(stored) = scan.next().await? {
            // These conditions are added only at the end. An encrypted value shows neither.
            let has_ended = ["Succeeded", "Failed"].iter().any(|end| memmem::find(&stored.value, end.as_bytes()).is_some());
            let name = String::from_utf8_lossy(&stored.key[storage.prefix.len() + prefix.len()..]);
            ensure!(
                has_ended,
                "the StorageVersionMigration {name:?} on shard \"{}\" is not known to have finished, and would skip objects that \
                 get a new version; wait for it, or delete it and create it again afterwards",
                storage.shard
            );
        }
        Ok(())
    });
    futures_util::future::try_join_all(each).await.map(drop)
}
