//! Which of its shard's events a watch has had, and what it must do before it leaves that shard. Pure.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;
use wire::{RequestInfo, event::EventType, is_events, query, scan::SeenEvent};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Progress {
    pub(super) stage: Stage,
    /// The highest version of a change that the watch has had.
    last_change: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Stage {
    /// A streaming list, whose first events come in no order and end with a bookmark.
    Listing,
    /// The same without that bookmark. All events so far were `ADDED`, so there may be more of the first ones to come.
    Adding(Digest),
    /// The watch has had every event up to `position`.
    At { position: u64, ahead: Option<Span> },
    /// The watch has failed, has had an event that the gate cannot read, or can never be proven.
    Lost,
}

/// What another watch of the same objects has shown: up to the revision `through`, there is no event after `last_change`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Span {
    pub(super) last_change: u64,
    pub(super) through: u64,
}

/// Stands for a set of objects, by their versions.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Digest(u64);

impl Digest {
    pub(super) fn add(&mut self, version: u64) {
        self.0 = self.0.wrapping_add(FixedState::default().hash_one(version));
    }
}

/// What a watch does next, on its way to another shard.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Step {
    /// Forward the origin's next event.
    Read,
    /// Get a proof. The origin's next event may be one that was not copied, so it is not read.
    Prove,
    ReadAndProve,
    Switch,
    Expire,
}

impl Progress {
    /// `query` is the request's.
    pub(super) fn of(info: &RequestInfo, query: &str) -> Self {
        let stage = match &info.resource_version {
            // Events have no watch cache, and so no bookmarks. They also expire on each shard by themselves.
            _ if is_events(&info.qualified_resource()) => Stage::Lost,
            Some(version) if !info.begins_with_state => version.number().map_or(Stage::Lost, Stage::at),
            _ if query::is_set(query, "sendInitialEvents") && query::is_set(query, "allowWatchBookmarks") => {
                Stage::Listing
            }
            _ => Stage::Adding(Digest::default()),
        };
        Self { stage, last_change: 0 }
    }

    pub(super) fn at(position: u64) -> Self {
        Self { stage: Stage::at(position), last_change: 0 }
    }

    pub(super) fn position(&self) -> Option<u64> {
        if let Stage::At { position, .. } = self.stage { Some(position) } else { None }
    }

    pub(super) fn note(&mut self, event: &SeenEvent) {
        let version = event.version.as_ref().and_then(|version| version.number());
        let Some(version) = version.filter(|_| event.kind != Some(EventType::Error)) else {
            return self.stage = Stage::Lost;
        };
        if event.kind != Some(EventType::Bookmark) {
            self.last_change = self.last_change.max(version);
        }
        match (&mut self.stage, event.kind) {
            (Stage::At { position, ahead }, _) => {
                *position = version.max(*position);
                if let Some(span) = ahead.take() {
                    self.learn(span);
                }
            }
            (Stage::Adding(digest), Some(EventType::Added)) => digest.add(version),
            (Stage::Listing, Some(EventType::Bookmark)) | (Stage::Adding(_), Some(_)) => {
                self.stage = Stage::at(version)
            }
            (Stage::Listing, Some(_)) => {}
            _ => self.stage = Stage::Lost,
        }
    }

    /// `span` must have begun at or before the watch's position.
    pub(super) fn learn(&mut self, span: Span) {
        match &mut self.stage {
            Stage::At { position, .. } if *position >= span.last_change => {
                *position = span.through.max(*position)
            }
            Stage::At { ahead, .. } => *ahead = Some(span),
            _ => {}
        }
    }

    /// Takes in a list of the same objects at `revision`. A watch that has had just those versions is at that revision.
    pub(super) fn compare(&mut self, listed: Digest, revision: u64) {
        if self.stage == Stage::Adding(listed) {
            self.stage = Stage::at(revision);
        }
    }

    /// The watch must have every event up to `goal`, and no change after `copied`.
    pub(super) fn step(&self, goal: u64, copied: u64) -> Step {
        match self.stage {
            _ if self.last_change > copied => Step::Expire,
            Stage::Lost => Step::Expire,
            Stage::Adding(_) => Step::ReadAndProve,
            Stage::At { position, .. } if position >= goal => Step::Switch,
            Stage::Listing | Stage::At { ahead: Some(_), .. } => Step::Read,
            Stage::At { ahead: None, .. } => Step::Prove,
        }
    }
}

impl Stage {
    fn at(position: u64) -> Self {
        Self::At { position, ahead: None }
    }
}

#[cfg(test)]
mod tests {
    use http::{HeaderMap, Method};
    use wire::{Address, ResourceVersion};

    use super::{Step::*, *};

    /// Each word is an event with its version, `span:LAST:THROUGH`, or `list:REVISION:VERSIONS`.
    fn after(query: &str, story: &str) -> Progress {
        let uri = format!("/api/v1/pods?watch=1&{query}").parse().unwrap();
        let (_, info) = Address::parse(&Method::GET, &uri, &HeaderMap::new(), false).unwrap();
        let mut progress = Progress::of(&info, query);
        for word in story.split_whitespace() {
            let (name, rest) = word.split_once(':').unwrap();
            let numbers = Vec::from_iter(rest.split(':').filter_map(|number| number.parse().ok()));
            match name {
                "span" => progress.learn(Span { last_change: numbers[0], through: numbers[1] }),
                "list" => {
                    let mut listed = Digest::default();
                    numbers[1..].iter().for_each(|version| listed.add(*version));
                    progress.compare(listed, numbers[0]);
                }
                _ => {
                    let kind = serde_json::from_value(name.into()).ok();
                    progress.note(&SeenEvent { kind, version: ResourceVersion::specific(rest) });
                }
            }
        }
        progress
    }

    #[test]
    fn a_watch_switches_only_once_it_has_had_the_last_change_and_no_later_one() {
        let from_5 = "resourceVersion=5";
        let streaming = "sendInitialEvents=true&allowWatchBookmarks=true&resourceVersion=5";
        for (query, story, expected) in [
            (from_5, "", Prove),
            ("resourceVersion=20", "", Switch),
            ("resourceVersion=x", "", Expire),
            (from_5, "MODIFIED:19", Prove),
            (from_5, "DELETED:20", Switch),
            (from_5, "BOOKMARK:31", Switch),
            (from_5, "DELETED:31", Expire),
            (from_5, "ADDED:20 ERROR:", Expire),
            (from_5, "ADDED: ADDED:20", Expire),
            (from_5, "span:0:25", Switch),
            (from_5, "span:12:25", Read),
            (from_5, "span:12:25 ADDED:11", Read),
            (from_5, "span:12:25 ADDED:11 DELETED:12", Switch),
            (from_5, "span:12:15 DELETED:12", Prove),
            (streaming, "ADDED:20", Read),
            (streaming, "ADDED:20 list:25:20", Read),
            (streaming, "ADDED:9 ADDED:3 BOOKMARK:10", Prove),
            (streaming, "ADDED:9 BOOKMARK:20", Switch),
            ("", "ADDED:20", ReadAndProve),
            ("", "ADDED:20 span:0:25", ReadAndProve),
            ("", "ADDED:20 list:25:3:20", ReadAndProve),
            ("", "ADDED:20 ADDED:3 list:25:20", ReadAndProve),
            ("", "ADDED:20 ADDED:3 list:25:3:20", Switch),
            ("resourceVersion=0", "list:25", Switch),
            ("", "ADDED:9 MODIFIED:20", Switch),
            ("", "ADDED:9 UNKNOWN:20", Expire),
        ] {
            assert_eq!(after(query, story).step(20, 30), expected, "{query}: {story}");
        }
    }
}
