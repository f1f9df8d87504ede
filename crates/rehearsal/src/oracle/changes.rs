//! Counts how often each object was deleted and recreated: `needless-change`.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde_json::Value;

use super::{Footprint, Key, normalize};

/// The most UIDs of deleted objects that are remembered.
const MAX_GONE: usize = 100_000;

/// The deletions and recreations of every object that a run has seen.
#[derive(Clone, Default)]
pub(crate) struct Changes {
    objects: BTreeMap<Key, Lives>,
    gone: HashSet<String>,
    /// While set, new objects count neither as recreated nor, later, as deleted.
    pub(super) excuses_new_objects: bool,
}

#[derive(Clone, Default)]
struct Lives {
    /// The UID of the object that has the name now, and whether its deletion will count.
    current: Option<(String, bool)>,
    deleted: u32,
    made_anew: u32,
    has_generated_name: bool,
}

impl Changes {
    pub(super) fn len(&self) -> usize {
        self.objects.len()
    }

    pub(super) fn saw(&mut self, key: &Key, metadata: &Value) {
        let uid = metadata["uid"].as_str().unwrap_or_default();
        match self.objects.get(key).and_then(|lives| lives.current.as_ref()) {
            Some((known, _)) if known == uid => return,
            // A new UID without a delete event: the mirror has relisted, and missed the deletion.
            Some(_) => self.saw_deletion(key),
            None => {}
        }
        // A correct controller with a stale cache can create a child for a deleted owner. That child is garbage at
        // once, and so are its own children.
        let is_gone = |owner: &Value| owner["uid"].as_str().is_some_and(|uid| self.gone.contains(uid));
        let is_garbage = metadata["ownerReferences"]
            .as_array()
            .is_some_and(|all| !all.is_empty() && all.iter().all(is_gone));
        if is_garbage {
            self.note_gone(uid.into());
        }
        let lives = self.objects.entry(key.clone()).or_default();
        let counts = !is_garbage && !self.excuses_new_objects;
        lives.made_anew += u32::from(lives.deleted > 0 && counts);
        lives.current = Some((uid.into(), counts));
        lives.has_generated_name = normalize::name_prefix(metadata).is_some();
    }

    pub(super) fn saw_deletion(&mut self, key: &Key) {
        let Some(lives) = self.objects.get_mut(key) else { return };
        let Some((uid, counts)) = lives.current.take() else { return };
        lives.deleted += u32::from(counts);
        self.note_gone(uid);
    }

    fn note_gone(&mut self, uid: String) {
        if self.gone.len() < MAX_GONE {
            self.gone.insert(uid);
        }
    }
}

/// The objects that `run` deleted or recreated more often than either reference run did, each with a message.
pub(crate) fn needless(
    [first, second]: [&Changes; 2],
    run: &Changes,
    scope: &Footprint,
) -> Vec<(Key, String)> {
    // Where each reference run has names that the other lacks, the controller generates random names itself.
    let only_in = |one: &Changes, other: &Changes| -> BTreeSet<Key> {
        let keys = one
            .objects
            .iter()
            .filter(|(key, lives)| !lives.has_generated_name && !other.objects.contains_key(key));
        keys.map(|(key, _)| key.collection()).collect()
    };
    let randomly_named = &only_in(first, second) & &only_in(second, first);
    let found = run.objects.iter().filter_map(|(key, lives)| {
        let usual = [first, second].map(|reference| reference.objects.get(key));
        let is_random = usual.iter().all(Option::is_none) && randomly_named.contains(&key.collection());
        // Endpoints have no owner reference, but are created and deleted with their Service.
        let follows_service = key.resource == "endpoints"
            && run.objects.contains_key(&Key { resource: "services".into(), ..key.clone() });
        if lives.has_generated_name
            || follows_service
            || is_random
            || normalize::is_revision(&key.resource)
            || !scope.contains(key)
        {
            return None;
        }
        let most = |count: fn(&Lives) -> u32| usual.into_iter().flatten().map(count).max().unwrap_or(0);
        let counts = [
            ("deleted", lives.deleted, most(|lives| lives.deleted)),
            ("made anew", lives.made_anew, most(|lives| lives.made_anew)),
        ];
        let (what, count, usual) = counts.into_iter().find(|(_, count, usual)| count > usual)?;
        Some((key.clone(), format!("{key} was {what} {}, and without faults {}", times(count), times(usual))))
    });
    found.collect()
}

fn times(count: u32) -> String {
    match count {
        0 => "never".into(),
        1 => "once".into(),
        _ => format!("{count} times"),
    }
}
