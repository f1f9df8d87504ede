//! The versions that the gate has returned to callers, within a fixed amount of memory.
//!
//! Forgetting a version costs its client a relist. Forgetting a list's version before its watch arrives would make the
//! client loop, so each source has its own share of memory: no number of watches or writes evicts a list's version.

use std::{
    collections::HashSet,
    hash::{BuildHasher, Hash, RandomState},
    sync::Mutex,
};

use transport::sync::lock;

/// Separate locks, so that threads seldom contend. With 14, the default budget divides into whole hash tables.
const PARTITIONS: usize = 14;
/// An 8-byte hash, and the hash table's control byte.
const BYTES_PER_BUCKET: usize = 9;

/// The kind of response that a version was read from.
#[derive(Clone, Copy, Debug)]
pub(super) enum VersionSource {
    List,
    Watch,
    Object,
}

/// A set that keeps at least its newest `capacity` members, and at most twice as many.
struct GenerationalSet {
    capacity: usize,
    young: HashSet<u64>,
    old: HashSet<u64>,
}

impl GenerationalSet {
    fn within(bytes: usize) -> Mutex<Self> {
        // A `HashSet` has a power of two of buckets, and grows when seven eighths are used.
        let buckets = 1usize << (bytes / 2 / BYTES_PER_BUCKET).max(8).ilog2();
        Mutex::new(Self { capacity: buckets / 8 * 7, young: HashSet::new(), old: HashSet::new() })
    }

    fn insert(&mut self, hash: u64) {
        if self.young.len() == self.capacity {
            std::mem::swap(&mut self.young, &mut self.old);
            self.young.clear();
        }
        self.young.insert(hash);
    }
}

/// The remembered versions, as 64-bit hashes under a secret key, so that a caller cannot craft a collision.
pub(super) struct VersionMemory {
    hasher: RandomState,
    /// Indexed by partition, then by `VersionSource`.
    sets: [[Mutex<GenerationalSet>; 3]; PARTITIONS],
}

impl VersionMemory {
    /// Uses at most `bytes`, and allocates only as it fills.
    pub(super) fn within(bytes: usize) -> Self {
        let partition = || [2, 4, 4].map(|share| GenerationalSet::within(bytes / PARTITIONS / share));
        Self { hasher: RandomState::new(), sets: std::array::from_fn(|_| partition()) }
    }

    pub(super) fn insert(&self, source: VersionSource, key: impl Hash) {
        let hash = self.hasher.hash_one(key);
        lock(self.set(source, hash)).insert(hash);
    }

    pub(super) fn contains(&self, source: VersionSource, key: impl Hash) -> bool {
        let hash = self.hasher.hash_one(key);
        let set = lock(self.set(source, hash));
        set.young.contains(&hash) || set.old.contains(&hash)
    }

    fn set(&self, source: VersionSource, hash: u64) -> &Mutex<GenerationalSet> {
        &self.sets[(hash % PARTITIONS as u64) as usize][source as usize]
    }

    /// The bytes that the hash tables have allocated.
    pub(super) fn bytes(&self) -> usize {
        let slots = self.sets.iter().flatten().map(lock).map(|set| set.young.capacity() + set.old.capacity());
        slots.sum::<usize>() * 8 / 7 * BYTES_PER_BUCKET
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUDGET: usize = 1 << 20;

    #[test]
    fn watches_and_writes_never_evict_a_list() {
        let memory = VersionMemory::within(BUDGET);
        memory.insert(VersionSource::List, "yet to be watched");
        for version in 0..100_000 {
            memory.insert(VersionSource::Watch, version);
            memory.insert(VersionSource::Object, version);
        }
        assert!(memory.contains(VersionSource::List, "yet to be watched"));
        assert!(!memory.contains(VersionSource::Watch, 0) && !memory.contains(VersionSource::Object, 0));
    }

    #[test]
    fn a_full_memory_stays_within_its_budget_and_keeps_the_newest() {
        let memory = VersionMemory::within(BUDGET);
        assert_eq!(memory.bytes(), 0);
        for version in 0..150_000 {
            [VersionSource::List, VersionSource::Watch, VersionSource::Object]
                .into_iter()
                .for_each(|source| memory.insert(source, version));
        }
        assert!((BUDGET * 9 / 10..=BUDGET).contains(&memory.bytes()), "{} bytes", memory.bytes());
        assert!((130_000..150_000).all(|version| memory.contains(VersionSource::List, version)));
    }
}
