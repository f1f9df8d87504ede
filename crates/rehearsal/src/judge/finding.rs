//! Findings: the kinds of mistake that a client can make, with advice and evidence.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{layers::record::Exchange, oracle::Difference};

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
    AbandonedWrite,
    EndStateDiffers,
    NeedlessChange,
    StoppedReacting,
    Forbidden,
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
                "No fault had acted on the client, so the cause is elsewhere; see whether the check passes without \
                 shardgate, and whether its `within` is long enough."
            }
            Self::ClientExited => {
                "An API error is usually treated as fatal, or a request without a timeout cost a Lease; handle the \
                 error, or set `restart: onFailure` if a restart is the client's way to recover."
            }
            Self::AbandonedWrite => {
                "The error is usually logged and dropped, and no event comes to prompt another try; return the error \
                 so that the key is queued again with a backoff, however often it fails."
            }
            Self::EndStateDiffers => {
                "The controller usually acts on events instead of on the present state, or takes a write for done or \
                 undone without looking; compare what is with what should be in every reconcile, and retry every \
                 error. If the difference is harmless, name it under the workload's `ignore`."
            }
            Self::NeedlessChange => {
                "A failed read or an empty cache is usually taken for absence, or a failed write is cleaned up by \
                 deleting; wait for caches to sync, and delete only after a fresh read, with a UID precondition."
            }
            Self::StoppedReacting => {
                "A worker or a whole controller usually ended on an error, such as a cache sync that timed out, while \
                 the process and its informers live on; start it again, or exit so that the process is restarted."
            }
            Self::Forbidden => {
                "The controller's role usually lacks this verb or resource; add it, or with kubebuilder add a \
                 `+kubebuilder:rbac` marker and run `make manifests`. If the controller is meant to do without, name the \
                 resource under the workload's `ignore`."
            }
        }
    }
}

/// Advice for a failed `check`, chosen by which requests the faults had acted on and whether COMMAND had exited.
pub(crate) fn advice_for_check(exchanges: &[Exchange], has_ended: bool) -> &'static str {
    let was_disturbed =
        |is_meant: fn(&Exchange) -> bool| exchanges.iter().any(|e| e.is_disturbed() && is_meant(e));
    match (was_disturbed(Exchange::is_list_or_watch), was_disturbed(|e| !e.verb.is_read())) {
        _ if has_ended => {
            "COMMAND had exited with 0 although its work was not done; look for an error that it ignores."
        }
        (true, false) => {
            "Faults had acted on lists or watches, so the client's cache may be stale; list again after every broken \
             watch, give each watch a deadline of its own, and resync now and then."
        }
        (false, true) => {
            "Faults had acted on writes, so one may have been dropped or made twice; retry every failed write, and \
             make the retry safe if the first try has committed."
        }
        (false, false) if !was_disturbed(|_| true) => Kind::CheckFailed.advice(),
        _ => {
            "Faults had acted on the client's requests; see in the evidence which of them it did not repeat."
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
    pub(crate) advice: &'static str,
    /// For `end-state-differs`.
    pub(crate) differences: Vec<Difference>,
}

impl Finding {
    /// Takes the finding's resource and time from the first exchange of `evidence`.
    pub(crate) fn new(kind: Kind, message: String, evidence: &[&Exchange]) -> Self {
        let is_kept = |index: usize| index < EVIDENCE_HALF || index + EVIDENCE_HALF >= evidence.len();
        Self {
            kind,
            resource: evidence.first().map(|first| first.target.resource.to_string()).unwrap_or_default(),
            message,
            advice: kind.advice(),
            differences: Vec::new(),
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

/// The first finding of each kind for each resource, and every step or comparison that ran out of time.
#[derive(Default)]
pub(crate) struct Findings(pub(crate) Vec<Finding>);

impl Extend<Finding> for Findings {
    fn extend<I: IntoIterator<Item = Finding>>(&mut self, findings: I) {
        for new in findings {
            let is_of_step =
                matches!(new.kind, Kind::ExpectationFailed | Kind::CheckFailed | Kind::EndStateDiffers);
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
