//! Counts how often each object was deleted and recreated: `needless-change`.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use serde_json::Value;

use super::{Footprint, Key, normalize};

/// The most UIDs, and the most of COMMAND's deletions, that are remembered.
const MAX_GONE: usize = 100_000;
/// How many owners of owners are followed. Owners may form a cycle.
const MAX_OWNERS: usize = 10;

/// The deletions and recreations of every object that a run has seen.
#[derive(Clone, Default)]
pub(crate) struct Changes {
    objects: BTreeMap<Key, Lives>,
    gone: HashSet<String>,
    names: HashMap<String, Key>,
    /// What COMMAND has asked to delete. A key without a name stands for a collection.
    asked_to_delete: HashSet<Key>,
    /// While set, new objects count neither as recreated nor, later, as deleted: with a stale cache, a correct
    /// controller may create one too.
    pub(crate) excuses_new_objects: bool,
}

#[derive(Clone, Default)]
struct Lives {
    /// The UID of the object that has the name now, and whether its deletion will count.
    current: Option<(String, bool)>,
    deleted: u32,
    made_anew: u32,
    new_specs: u32,
    has_generated_name: bool,
    /// The UID of its last controller, or else of its first owner.
    owner: Option<String>,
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
        if self.names.len() < MAX_GONE {
            self.names.insert(uid.into(), key.clone());
        }
        let lives = self.objects.entry(key.clone()).or_default();
        let owners = metadata["ownerReferences"].as_array().into_iter().flatten();
        let owner = owners.min_by_key(|owner| owner["controller"] != true);
        lives.owner = owner.and_then(|owner| owner["uid"].as_str()).map(Into::into);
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

    pub(super) fn saw_new_spec(&mut self, key: &Key) {
        self.objects.get_mut(key).into_iter().for_each(|lives| lives.new_specs += 1);
    }

    pub(crate) fn note_request_to_delete(&mut self, key: Key) {
        if self.asked_to_delete.len() < MAX_GONE {
            self.asked_to_delete.insert(key);
        }
    }

    /// Forgets the changes so far that exceed the references' until the same point. They cannot be a later fault's doing.
    pub(crate) fn forgive(&mut self, references: [&Self; 2]) {
        for (key, lives) in &mut self.objects {
            lives.deleted = lives.deleted.min(most(references, key, |lives| lives.deleted));
            lives.made_anew = lives.made_anew.min(most(references, key, |lives| lives.made_anew));
            lives.new_specs = lives.new_specs.min(most(references, key, |lives| lives.new_specs));
        }
    }

    /// How an object was deleted or recreated more often than in the references: a verb, its count, and theirs.
    fn excess(&self, references: [&Self; 2], key: &Key) -> Option<(&'static str, u32, u32)> {
        let lives = self.objects.get(key)?;
        let counts = [
            ("deleted", lives.deleted, most(references, key, |lives| lives.deleted)),
            ("made anew", lives.made_anew, most(references, key, |lives| lives.made_anew)),
        ];
        counts.into_iter().find(|(_, count, usual)| count > usual)
    }

    /// Whether an object's excess is the work of Kubernetes alone. The StatefulSet controller, the only one that reuses
    /// names, can race the garbage collector and make a Pod once more. Whatever that Pod owns then follows.
    fn is_own_doing_of_kubernetes<'a>(&'a self, references: [&Self; 2], mut key: &'a Key) -> bool {
        for _ in 0..MAX_OWNERS {
            let collection = Key { name: "".into(), ..key.clone() };
            let was_asked = self.asked_to_delete.contains(key) || self.asked_to_delete.contains(&collection);
            let owner = self.objects[key].owner.as_ref().and_then(|uid| self.names.get(uid));
            let Some(owner) = owner.filter(|_| !was_asked) else { return false };
            if self.excess(references, owner).is_none() {
                return owner.resource == "statefulsets.apps"
                    && self.objects[owner].new_specs <= most(references, owner, |lives| lives.new_specs);
            }
            key = owner;
        }
        false
    }

    fn note_gone(&mut self, uid: String) {
        if self.gone.len() < MAX_GONE {
            self.gone.insert(uid);
        }
    }
}

fn most(references: [&Changes; 2], key: &Key, count: fn(&Lives) -> u32) -> u32 {
    references.into_iter().filter_map(|reference| reference.objects.get(key)).map(count).max().unwrap_or(0)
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
        let (what, count, usual) = run.excess([first, second], key)?;
        if run.is_own_doing_of_kubernetes([first, second], key) {
            return None;
        }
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
