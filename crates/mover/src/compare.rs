//! Finds what must change on the destination for it to hold the origin's objects, each above the floor.
//!
//! One comparison serves the first copy, a resumed copy, the recovery from a compaction, and the verification.

use bytes::Bytes;

use crate::{
    etcd::{KeyValue, Scan},
    keys,
    rewrite::Urgency,
    storage::Storage,
};

/// The bounds of a batch of changes, and so of the mover's memory.
pub(super) const BATCH_KEYS: usize = 2048;
const BATCH_BYTES: usize = 4 << 20;

/// Whether a batch is to be sent. Each batch waits for the one before, so those for a distant etcd are larger.
pub(super) fn is_full(keys: usize, bytes: usize, destination: &Storage) -> bool {
    let factor = destination.etcd.distance.div_ceil(8);
    keys >= BATCH_KEYS * factor || bytes >= BATCH_BYTES * factor
}

/// A change that the destination needs. The key is without a prefix.
pub(super) struct Change {
    pub(super) key: Bytes,
    pub(super) kind: ChangeKind,
    /// Whether the destination is known to lack the key.
    pub(super) is_new: bool,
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
        Self { key: Bytes::copy_from_slice(key), kind, is_new: false }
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

/// Walks the keys of two shards side by side, in `keys::copy_order`.
pub(super) struct Pairs<'a> {
    origin: &'a Storage,
    destination: &'a Storage,
    /// The remaining ranges, last first, each with its scan of the origin and of the destination.
    scans: Vec<(Scan<'a>, Scan<'a>)>,
}

/// A key without its prefix, and what each shard has under it.
pub(super) struct Pair {
    pub(super) key: Bytes,
    pub(super) on_origin: Option<KeyValue>,
    pub(super) on_destination: Option<KeyValue>,
}

impl<'a> Pairs<'a> {
    /// The origin is read at `revision` if there is one. The destination is read as it is now.
    pub(super) fn new(origin: &'a Storage, revision: Option<i64>, destination: &'a Storage) -> Self {
        let ranges = keys::copy_order().into_iter().rev();
        let scans =
            ranges.map(|range| (origin.scan(&range, revision), destination.scan(&range, None))).collect();
        Self { origin, destination, scans }
    }

    pub(super) async fn next(&mut self) -> anyhow::Result<Option<Pair>> {
        while let Some((theirs, ours)) = self.scans.last_mut() {
            let (left, right) = tokio::try_join!(theirs.peek(), ours.peek())?;
            let left = left.map(|stored| stored.key.slice(self.origin.prefix.len()..));
            let right = right.map(|stored| stored.key.slice(self.destination.prefix.len()..));
            let Some(key) = left.iter().chain(&right).min().cloned() else {
                self.scans.pop();
                continue;
            };
            let on_origin = if left.as_ref() == Some(&key) { theirs.next().await? } else { None };
            let on_destination = if right.as_ref() == Some(&key) { ours.next().await? } else { None };
            return Ok(Some(Pair { key, on_origin, on_destination }));
        }
        Ok(None)
    }
}

/// Compares the origin at `revision` with the current destination, and passes the changes to `consume` in ordered
/// batches, with the size of the origin's objects so far. Returns the total size. `urgency` learns of each object.
pub(super) async fn compare(
    (origin, revision): (&Storage, i64),
    (destination, floor): (&Storage, i64),
    mut urgency: Option<&mut Urgency>,
    mut consume: impl AsyncFnMut(Vec<Change>, Size) -> anyhow::Result<()>,
) -> anyhow::Result<Size> {
    let mut size = Size::default();
    let mut batch = Vec::new();
    let mut batch_bytes = 0;
    let mut pairs = Pairs::new(origin, Some(revision), destination);
    while let Some(Pair { key, on_origin, on_destination }) = pairs.next().await? {
        if origin.leaves(&key) {
            continue;
        }
        if let Some(stored) = on_origin.as_ref().filter(|_| !keys::is_own(&key)) {
            size.add(stored.key.len() + stored.value.len());
            urgency.iter_mut().for_each(|urgency| urgency.note(&key, stored.mod_revision));
        }
        if let Some(change) = change_of(&key, (on_origin.as_ref(), on_destination.as_ref()), floor) {
            batch_bytes += change.bytes();
            batch.push(change);
        }
        if is_full(batch.len(), batch_bytes, destination) {
            consume(std::mem::take(&mut batch), size).await?;
            batch_bytes = 0;
        }
    }
    consume(batch, size).await.map(|()| size)
}

/// `wanted` is the key on the origin, and `found` on the destination.
pub(super) fn change_of(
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
        (Some(wanted), _) => return Some(Change { is_new: found.is_none(), ..Change::put(key, wanted) }),
        (None, found) => ChangeKind::Delete { is_maintained: keys::is_maintained(key, &found?.value) },
    };
    Some(Change { key: Bytes::copy_from_slice(key), kind, is_new: false })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_left_alone_only_if_it_is_equal_and_above_the_floor() {
        let stored = |value: &'static str, mod_revision, lease| {
            Some(KeyValue { value: value.into(), mod_revision, lease, ..KeyValue::default() })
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
