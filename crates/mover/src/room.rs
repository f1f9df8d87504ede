//! Whether an etcd has room for what the mover will put.

use crate::{compare::Size, etcd::Room, storage::Storage};

/// The space that a revision takes in etcd, in addition to its key and value.
pub(super) const BYTES_PER_REVISION: u64 = 100;
/// etcd's database may leave up to a page unused after each value.
const PAGE_BYTES: u64 = 4096;

/// Returns the problem if `to_put` and `gap` more revisions may not fit. Adds to `warnings` if the quota is unknown.
pub(super) async fn problem(
    storage: &Storage,
    to_put: Size,
    gap: i64,
    warnings: &mut Vec<String>,
) -> Option<String> {
    let unused = to_put.bytes.min(to_put.objects * PAGE_BYTES);
    let needed = to_put.bytes + unused + (to_put.objects + gap.unsigned_abs()) * BYTES_PER_REVISION;
    let shard = &storage.shard;
    let mib = |bytes: u64| format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20));
    let Some(Room { free, .. }) = storage.etcd.room().await else {
        warnings.push(format!(
            "the etcd of shard \"{shard}\" does not show its quota at /metrics; this may need {}",
            mib(needed)
        ));
        return None;
    };
    (free < needed).then(|| {
        format!(
            "the etcd of shard \"{shard}\" has room for {}, and this may need {}; raise its --quota-backend-bytes, or \
             compact it",
            mib(free),
            mib(needed)
        )
    })
}
