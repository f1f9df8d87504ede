//! Findings: the kinds of mistake that a client can make, with advice and evidence.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

use crate::layers::record::Exchange;

/// The most findings kept of each kind.
const MAX_FINDINGS: usize = 50;
/// A finding keeps this many exchanges from each end of its evidence.
const EVIDENCE_HALF: usize = 5;

/// The rule that a client has broken.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Kind {
    HotLoop,
    IgnoredRetryAfter,
    StaleResume,
    NeverRecovered,
    LeakedWatch,
    DuplicateCreate,
    BlindWrite,
    ExpectationFailed,
    CheckFailed,
    ClientExited,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Kind {
    /// The usual cause, and how to fix it.
    pub(crate) fn advice(self) -> &'static str {
        match self {
            Self::HotLoop => {
                "A list-and-watch loop usually reconnects without a pause; back off after every failure and every \
                 short watch, or use the library's informer."
            }
            Self::IgnoredRetryAfter => {
                "The retry usually has a pause of its own choosing; wait at least as long as the Retry-After \
                 header says."
            }
            Self::StaleResume => {
                "The client usually handles only the ERROR event and takes an HTTP 410 or a too-large 504 for a \
                 passing failure; on any of them, drop the version and the continue token, and list afresh."
            }
            Self::NeverRecovered => {
                "An error from a cache sync, list or watch usually ended the task that ran it; retry it for ever \
                 with a capped backoff, or exit so that the process is restarted."
            }
            Self::LeakedWatch => {
                "A watch is usually replaced without being stopped; stop it or cancel its context on every path, \
                 also after an ERROR event."
            }
            Self::DuplicateCreate => {
                "A create with a generated name is usually repeated although it may have committed; derive the \
                 name from its owner and accept AlreadyExists, or list for the object before trying again."
            }
            Self::BlindWrite => {
                "The conflict is usually taken for an obstacle, though it says that someone else has written; read \
                 the object again, decide again, and send the new resourceVersion."
            }
            Self::ExpectationFailed => {
                "The client usually filtered out the change, as a predicate on `generation` does with a status, or \
                 is stuck on an earlier failure; see where its requests stop."
            }
            Self::CheckFailed => {
                "The client's cache is usually stale, because it trusts a silent watch or missed an event; give \
                 each watch a deadline of its own, and resync now and then."
            }
            Self::ClientExited => {
                "An API error is usually treated as fatal, or a request without a timeout cost a Lease; handle the \
                 error, or set `restart: onFailure` if a restart is the client's way to recover."
            }
        }
    }
}

/// One mistake of the client, with the requests that show it.
#[derive(Clone, Debug)]
pub(crate) struct Finding {
    pub(crate) kind: Kind,
    /// Empty if the finding is not about a resource.
    pub(crate) resource: String,
    pub(crate) message: String,
    /// The finding's time on the timeline.
    pub(crate) at: Duration,
    pub(crate) evidence: Vec<Exchange>,
}

impl Finding {
    /// Takes the finding's resource and time from the first exchange of `evidence`.
    pub(super) fn new(kind: Kind, message: String, evidence: &[&Exchange]) -> Self {
        let is_kept = |index: usize| index < EVIDENCE_HALF || index + EVIDENCE_HALF >= evidence.len();
        Self {
            kind,
            resource: evidence.first().map(|first| first.target.resource.to_string()).unwrap_or_default(),
            message,
            at: evidence.first().map(|first| first.began).unwrap_or_default(),
            evidence: evidence
                .iter()
                .enumerate()
                .filter(|(index, _)| is_kept(*index))
                .map(|(_, e)| (*e).clone())
                .collect(),
        }
    }
}

/// The first finding of each kind for each resource, and every step that ran out of time.
#[derive(Default)]
pub(crate) struct Findings(pub(crate) Vec<Finding>);

impl Extend<Finding> for Findings {
    fn extend<I: IntoIterator<Item = Finding>>(&mut self, findings: I) {
        for new in findings {
            let is_of_step = matches!(new.kind, Kind::ExpectationFailed | Kind::CheckFailed);
            let same_kind = || self.0.iter().filter(|old| old.kind == new.kind);
            let is_known =
                same_kind().any(|old| old.resource == new.resource && (!is_of_step || old.at == new.at));
            // The limit is per kind, so that a flood of an allowed kind cannot hide another kind.
            if !is_known && same_kind().count() < MAX_FINDINGS {
                self.0.push(new);
            }
        }
    }
}
