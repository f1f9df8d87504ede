//! One request and its answer, as plain data. Times count from the start of the run.

use std::{sync::Arc, time::Duration};

use compact_str::CompactString;
use gate::respond::Decision;
use wire::{FaultName, Verb, is_events};

const MAX_TEXT_BYTES: usize = 200;

/// Truncates an untrusted string, and replaces the characters that are unsafe on a terminal.
pub(crate) fn clipped(text: &str) -> CompactString {
    let end = text.floor_char_boundary(MAX_TEXT_BYTES);
    let is_unsafe = |c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}');
    let shown = text[..end].chars().map(|c| if is_unsafe(c) { char::REPLACEMENT_CHARACTER } else { c });
    shown.chain((end < text.len()).then_some('…')).collect()
}

/// Such as `pods/default/web/status`, without the parts that are empty.
pub(crate) fn slashed<const N: usize>(parts: [&str; N]) -> String {
    Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("/")
}

/// What a request is about, and who sends it. All the lists and watches of one informer have the same target.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Target {
    /// The name from `--cluster`. Empty for the first cluster.
    pub(crate) cluster: CompactString,
    /// On kcp, the workspace in the path, or `*`. Empty if it is the kubeconfig's own.
    pub(crate) workspace: CompactString,
    /// Such as `deployments.apps`. Empty for a non-resource request.
    pub(crate) resource: CompactString,
    /// For a non-resource request, this holds the path.
    pub(crate) subresource: CompactString,
    pub(crate) namespace: CompactString,
    pub(crate) name: CompactString,
    pub(crate) selectors: CompactString,
    pub(crate) user_agent: CompactString,
}

impl Target {
    /// A key shared by the objects of one resource in one namespace.
    pub(crate) fn collection(&self) -> [&str; 4] {
        [&self.cluster, &self.workspace, &self.resource, &self.namespace].map(CompactString::as_str)
    }
}

/// A summary of the body and query of a create, update or patch.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Write {
    /// Whether the body has a resourceVersion or a JSON patch `test`. `None` if the gate cannot read the body.
    pub(crate) has_precondition: Option<bool>,
    pub(crate) is_forced: bool,
    pub(crate) is_dry_run: bool,
    pub(crate) generates_name: bool,
    /// A hash of the body that ignores the annotations and every occurrence of the object's name.
    pub(crate) fingerprint: u64,
}

/// A fault that acted on the request.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Mark {
    pub(crate) fault: FaultName,
    pub(crate) action: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum End {
    /// The server or the gate finished the response.
    Complete,
    /// The server or the gate broke off the response.
    Broken,
    /// The client cancelled the request or disconnected.
    Left,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Exchange {
    /// A sequence number from 1, in the order of `began`.
    pub(crate) id: u64,
    pub(crate) verb: Verb,
    pub(crate) target: Target,
    /// The resourceVersion that a list or watch resumes from.
    pub(crate) version: Option<CompactString>,
    /// A hash of a later page's continue token.
    pub(crate) page: Option<u64>,
    /// Whether this is a watch that begins with the whole state, and so also counts as a list.
    pub(crate) is_streaming_list: bool,
    pub(crate) write: Option<Write>,
    /// Whether the request is known to be for a leader election lock.
    pub(crate) is_lock: bool,
    /// Whether the request stores nothing even as a write: a dry run, a review, a token request, or an exec.
    pub(crate) stores_nothing: bool,

    pub(crate) began: Duration,
    /// When the response headers came, and the status code. Code 0 means that a fault withheld the response.
    pub(crate) answer: Option<(Duration, u16)>,
    /// When a watch got an `ERROR` event, and its code.
    pub(crate) error: Option<(Duration, u16)>,
    pub(crate) end: Option<(Duration, End)>,

    pub(crate) decision: Decision,
    pub(crate) marks: Vec<Mark>,
    /// The shard's status code, if a fault replaced or withheld the response.
    pub(crate) lost: Option<u16>,
    pub(crate) retry_after: Option<Duration>,
    /// The server's message for a 403 or a 5xx. It may quote an object, so no report shows it unchecked.
    pub(crate) cause: Option<Arc<str>>,
    /// Whether a 504 says that the version is too large.
    pub(crate) is_too_large: bool,
    /// The number of change events that a watch has received, without bookmarks.
    pub(crate) events: u64,
    pub(crate) last_version: Option<CompactString>,
}

impl Exchange {
    pub(crate) fn code(&self) -> Option<u16> {
        self.answer.map(|(_, code)| code)
    }

    pub(crate) fn ended(&self) -> Option<Duration> {
        self.end.map(|(at, _)| at)
    }

    pub(crate) fn ended_as(&self, how: End) -> bool {
        self.end.is_some_and(|(_, end)| end == how)
    }

    pub(crate) fn is_accepted(&self) -> bool {
        matches!(self.code(), Some(101 | 200..300))
    }

    /// Whether the request was accepted, and so far has had no `ERROR` event and no broken stream.
    pub(crate) fn is_served(&self) -> bool {
        self.is_accepted() && self.error.is_none() && !self.ended_as(End::Broken)
    }

    /// When and with what code the client was told of a failure, by HTTP or by an event.
    pub(crate) fn failure(&self) -> Option<(Duration, u16)> {
        self.error.or(self.answer.filter(|(_, code)| *code >= 400))
    }

    /// Whether a fault or a migration interfered with the request.
    pub(crate) fn is_disturbed(&self) -> bool {
        !self.marks.is_empty()
            || matches!(self.decision, Decision::Expired | Decision::Fenced | Decision::Refused)
    }

    /// Whether the request is a write that is part of a controller's work, unlike a write to an Event or a lock.
    pub(crate) fn is_work(&self) -> bool {
        let resource = &self.target.resource;
        self.verb.is_write()
            && !(resource.is_empty() || is_events(resource))
            && !(self.is_lock || self.stores_nothing)
    }

    pub(crate) fn is_list_or_watch(&self) -> bool {
        matches!(self.verb, Verb::List | Verb::Watch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_cut_short_and_cannot_steer_a_terminal() {
        assert_eq!(clipped("a\u{1b}[2J\n<b>"), "a\u{fffd}[2J\u{fffd}<b>");
        assert_eq!(clipped(&"é".repeat(MAX_TEXT_BYTES)), format!("{}…", "é".repeat(MAX_TEXT_BYTES / 2)));
    }
}
