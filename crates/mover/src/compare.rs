//! Finds what must change on the destination for it to hold the origin's objects, each above the floor.
//!
//! One comparison serves the first copy, a resumed copy, the recovery from a compaction, and the verification.

use std::cmp::Ordering;

use bytes::Bytes;

use crate::{etcd::KeyValue, keys, storage::Storage};

/// The bounds of a batch of changes, and so of the mover's memory.
pub(super) const BATCH_KEYS: usize = 2048;
pub(super) const BATCH_BYTES: usize = 4 << 20;

/// A change that the destination needs. The key is without a prefix.
pub(super) struct Change {
    pub(super) key: Bytes,
    pub(super) kind: ChangeKind,
}

pub(super) enum ChangeKind {
    /// `lease` is the ID of a lease in the origin's etcd, or 0.
    Put { value: Bytes, lease: i64 },
    /// `is_maintained` says whether the destination's API server may have made the key by itself.
    Delete { is_maintained: bool },
    /// Gives a new revision to one of the destination's own keys (`keys::is_own`) that is at or below the floor.
    /// Otherwise a watch from that object's version would always get a 410.
    Touch { revision: i64 },
}

impl Change {
    /// Copies the bytes, so that one small change does not keep a whole page of keys in memory.
    pub(super) fn put(key: &[u8], stored: &KeyValue) -> Self {
        let kind = ChangeKind::Put { value: Bytes::copy_from_slice(&stored.value), lease: stored.lease };
        Self { key: Bytes::copy_from_slice(key), kind }
    }

    pub(super) fn bytes(&self) -> usize {
        self.key.len() + if let ChangeKind::Put { value, .. } = &self.kind { value.len() } else { 0 }
    }
}

/// A number of objects, and the bytes of their keys and values.
#[derive(Clone, Copy, Default)]
pub(super) struct Size {
    pub(super) objects: u64,
    pub(super) bytes: u64,
}

impl Size {
    pub(super) fn add(&mut self, bytes: usize) {
        self.objects += 1;
        self.bytes += bytes as u64;
    }
}

/// Compares the origin at `revision` with the current destination, and passes the changes to `consume` in ordered
/// batches, with the size of the origin's objects so far. Returns the total size.
pub(super) async fn compare(
    (origin, revision): (&Storage, i64),
    (destination, floor): (&Storage, i64),
    mut consume: impl AsyncFnMut(Vec<Change>, Size) -> anyhow::Result<()>,
) -> anyhow::Result<Size> {
    let mut size = Size::default();
    let mut batch = Vec::new();
    let mut batch_bytes = 0;
    for range in keys::copy_order() {
        let mut theirs = origin.scan(&range, Some(revision));
        let mut ours = destination.scan(&range, None);
        let mut wanted = theirs.next().await?;
        let mut found = ours.next().await?;
        loop {
            let wanted_key = wanted.as_ref().and_then(|stored| origin.relative(&stored.key));
            let found_key = found.as_ref().and_then(|stored| destination.relative(&stored.key));
            let (key, order) = match (wanted_key, found_key) {
                (None, None) => break,
                (Some(key), None) => (key, Ordering::Less),
                (None, Some(key)) => (key, Ordering::Greater),
                (Some(left), Some(right)) => (left.min(right), left.cmp(right)),
            };
            let pair = (wanted.as_ref().filter(|_| order.is_le()), found.as_ref().filter(|_| order.is_ge()));
            if let Some(stored) = pair.0.filter(|_| !keys::is_own(key)) {
                size.add(stored.key.len() + stored.value.len());
            }
            if let Some(change) = change_of(key, pair, floor) {
                batch_bytes += change.bytes();
                batch.push(change);
            }
            if batch.len() >= BATCH_KEYS || batch_bytes >= BATCH_BYTES {
                consume(std::mem::take(&mut batch), size).await?;
                batch_bytes = 0;
            }
            if order.is_le() {
                wanted = theirs.next().await?;
            }
            if order.is_ge() {
                found = ours.next().await?;
            }
        }
    }
    consume(batch, size).await.map(|()| size)
}

/// `wanted` is the key on the origin, and `found` on the destination.
fn change_of(
    key: &[u8],
    (wanted, found): (Option<&KeyValue>, Option<&KeyValue>),
    floor: i64,
) -> Option<Change> {
    let kind = match (wanted, found) {
        _ if keys::is_own(key) => {
            ChangeKind::Touch { revision: found.filter(|found| found.mod_revision <= floor)?.mod_revision }
        }
        (Some(wanted), Some(found))
            if found.mod_revision > floor
                && found.value == wanted.value
                && (found.lease == 0) == (wanted.lease == 0) =>
        {
            return None;
        }
        (Some(wanted), _) => return Some(Change::put(key, wanted)),
        (None, found) => ChangeKind::Delete { is_maintained: keys::is_maintained(key, &found?.value) },
    };
    Some(Change { key: Bytes::copy_from_slice(key), kind })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_left_alone_only_if_it_is_equal_and_above_the_floor() {
        let stored = |value: &'static str, mod_revision, lease| {
            Some(KeyValue { key: Bytes::new(), value: value.into(), mod_revision, lease })
        };
        for (key, wanted, found, expected) in [
            ("pods/a", stored("x", 5, 0), stored("x", 101, 0), "none"),
            ("pods/a", stored("x", 5, 0), stored("x", 100, 0), "put"),
            ("pods/a", stored("x", 5, 0), stored("y", 101, 0), "put"),
            ("pods/a", stored("x", 5, 0), None, "put"),
            ("pods/a", None, stored("x", 101, 0), "delete"),
            ("events/a", stored("x", 5, 7), stored("x", 101, 8), "none"),
            ("events/a", stored("x", 5, 7), stored("x", 101, 0), "put"),
            ("masterleases/a", stored("x", 5, 0), None, "none"),
            ("masterleases/a", None, stored("y", 101, 0), "none"),
            ("masterleases/a", stored("x", 5, 0), stored("y", 100, 0), "touch"),
        ] {
            let change = change_of(key.as_bytes(), (wanted.as_ref(), found.as_ref()), 100);
            let named = change.map_or("none", |change| match change.kind {
                ChangeKind::Put { .. } => "put",
                ChangeKind::Delete { .. } => "delete",
                ChangeKind::Touch { .. } => "touch",
            });
            assert_eq!(named, expected, "{key} {wanted:?} {found:?}");
        }
    }
}
