//! The events that a controller received and the writes that it made, by the step of the workload.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fmt,
    time::Duration,
};

use compact_str::CompactString;
use serde::{Deserialize, Serialize};
use wire::{Verb, event::EventType};

use crate::layers::record::{Target, clipped, slashed};

/// The most events, and the most writes, that one run keeps.
const MAX_ENTRIES: usize = 20_000;
/// The most entries in `locks`, and in `listed_at_any_version`.
const MAX_NAMES: usize = 2000;

#[derive(Clone, Default)]
pub(crate) struct Transcript {
    pub(crate) entries: Vec<TranscriptEntry>,
    /// How many events and how many writes there have been, kept or not.
    counts: [usize; 2],
    /// The newest resourceVersion that has passed the gate.
    pub(super) version: u64,
    /// The resourceVersions that the controller's writes in `entries` produced.
    own_versions: HashSet<u64>,
    /// What `version` was at the end of each step that is over. Step 0 is the controller's start.
    versions_after: Vec<u64>,
    /// The leader election locks that the controller has written.
    pub(crate) locks: BTreeSet<Target>,
    /// The resources that the controller has listed at resourceVersion 0, which permits a stale answer, or by a streaming
    /// list, in whose place it lists so on a server that has none.
    pub(crate) listed_at_any_version: BTreeSet<CompactString>,
    pub(crate) has_refused_streaming_list: bool,
    /// The resources that the controller has watched, each with the step in which it first did.
    pub(crate) watched: HashMap<CompactString, usize>,
    /// The fields that each change touched, by the resourceVersion that it led to. It is filled in after the run.
    pub(crate) changed_fields: HashMap<u64, String>,
}

#[derive(Clone)]
pub(crate) struct TranscriptEntry {
    pub(crate) at: Duration,
    pub(crate) step: usize,
    /// Without selectors and User-Agent.
    pub(crate) object: Target,
    pub(crate) change: Change,
    /// The object's resourceVersion after the change, if it is known.
    pub(crate) version: Option<u64>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Change {
    Event(EventType),
    /// A write that changed its object. `seen` is the newest version that the controller could know when it wrote.
    Write {
        verb: Verb,
        has_precondition: bool,
        seen: u64,
    },
    /// A write that the server or the gate refused.
    Refused {
        verb: Verb,
        code: u16,
    },
}

/// Identifies a write across runs: the `nth` in its step that fits the other fields and changes something.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct WriteId {
    pub(crate) verb: Verb,
    pub(crate) resource: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(crate) subresource: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(crate) namespace: String,
    /// `None` fits every name, for objects whose names differ from run to run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) name: Option<String>,
    /// Counts from 1.
    pub(crate) nth: usize,
}

impl WriteId {
    pub(super) fn fits(&self, verb: Verb, object: &Target) -> bool {
        verb == self.verb
            && object.resource == self.resource
            && object.subresource == self.subresource
            && object.namespace == self.namespace
            && self.name.as_ref().is_none_or(|name| object.name == name)
    }
}

impl fmt::Display for WriteId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = [&self.resource, &self.namespace, self.name.as_deref().unwrap_or("*"), &self.subresource];
        let path = slashed(path);
        write!(f, "{} of {}", self.verb.as_str(), clipped(&path))?;
        if self.nth > 1 { write!(f, " (number {})", self.nth) } else { Ok(()) }
    }
}

impl TranscriptEntry {
    /// `None` unless the entry is a write that changed its object.
    pub(crate) fn verb(&self) -> Option<Verb> {
        if let Change::Write { verb, .. } = self.change { Some(verb) } else { None }
    }

    pub(crate) fn is_deletion(&self) -> bool {
        self.verb().is_some_and(Verb::is_deletion)
    }

    pub(crate) fn is_event(&self) -> bool {
        matches!(self.change, Change::Event(_))
    }
}

impl fmt::Display for TranscriptEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Target { resource, namespace, name, subresource, .. } = &self.object;
        let path = [resource, namespace, name, subresource].map(CompactString::as_str);
        let path = slashed(path);
        match self.change {
            Change::Event(kind) => write!(f, "{} {path}", kind.as_str()),
            Change::Write { verb, .. } => write!(f, "{} {path}", verb.as_str()),
            Change::Refused { verb, code } => write!(f, "{} {path}, refused with {code}", verb.as_str()),
        }
    }
}

impl Transcript {
    pub(crate) fn step(&self) -> usize {
        self.versions_after.len()
    }

    pub(crate) fn end_step(&mut self) {
        self.versions_after.push(self.version);
    }

    /// The newest version at the end of a step, or now if that step is not over.
    pub(crate) fn version_after(&self, step: usize) -> u64 {
        self.versions_after.get(step).copied().unwrap_or(self.version)
    }

    pub(crate) fn is_incomplete(&self) -> bool {
        self.counts.iter().any(|count| *count > MAX_ENTRIES)
    }

    pub(crate) fn in_step(&self, step: usize) -> &[TranscriptEntry] {
        let start = |step| self.entries.partition_point(|entry| entry.step < step);
        &self.entries[start(step)..start(step + 1)]
    }

    /// Whether `entry` is an event for another writer's change, not the echo of a write in this transcript.
    pub(crate) fn is_news(&self, entry: &TranscriptEntry) -> bool {
        entry.is_event() && entry.version.is_none_or(|version| !self.own_versions.contains(&version))
    }

    /// The writes of a step that fit `write`, whatever its `nth`.
    pub(crate) fn fitting<'a>(
        &'a self,
        step: usize,
        write: &'a WriteId,
    ) -> impl Iterator<Item = &'a TranscriptEntry> {
        self.in_step(step)
            .iter()
            .filter(|entry| entry.verb().is_some_and(|verb| write.fits(verb, &entry.object)))
    }

    pub(crate) fn find<'a>(&'a self, step: usize, write: &'a WriteId) -> Option<&'a TranscriptEntry> {
        self.fitting(step, write).nth(write.nth.checked_sub(1)?)
    }

    pub(crate) fn push(&mut self, at: Duration, object: Target, change: Change, version: Option<u64>) {
        self.note_version(version);
        if self.locks.contains(&object) {
            return;
        }
        let entry = TranscriptEntry { at, step: self.step(), object, change, version };
        let count = &mut self.counts[usize::from(entry.verb().is_some())];
        *count += 1;
        if *count <= MAX_ENTRIES {
            self.own_versions.extend(version.filter(|_| !entry.is_event()));
            self.entries.push(entry);
        }
    }

    pub(super) fn note_version(&mut self, version: Option<u64>) {
        self.version = self.version.max(version.unwrap_or(0));
    }

    pub(super) fn note_watch(&mut self, resource: &str) {
        if self.watched.len() < MAX_NAMES {
            let step = self.step();
            self.watched.entry(resource.into()).or_insert(step);
        }
    }

    pub(super) fn note_lock(&mut self, lock: Target) {
        self.locks.extend((self.locks.len() < MAX_NAMES).then_some(lock));
    }

    pub(super) fn note_list_at_any_version(&mut self, resource: &str) {
        let known = &mut self.listed_at_any_version;
        known.extend((known.len() < MAX_NAMES).then(|| resource.into()));
    }
}
