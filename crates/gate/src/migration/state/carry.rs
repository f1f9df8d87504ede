//! The part of a migration's record by which open watches go on. `migration::carry` acts on it.
//!
//! A carried watch's client still holds the origin's version of each object, so its updates conflict until the mover has
//! put that object again. If the mover falls silent before it is done, every client must list again.

use std::{sync::Arc, time::Duration};

use api::{Handover, RewriteState};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Floor, KeptFence, Migration, Refusal};
use crate::migration::clock;

/// How long the gate waits for the mover's next report.
const REPORT_TIMEOUT: Duration = Duration::from_secs(12);
/// How long a forced relist fences the cluster. No API server remembers a version for so long.
const RELIST_FENCE: Duration = Duration::from_secs(3600);
/// The length of the longest `resource/namespace`.
const MAX_SCOPE_BYTES: usize = 63 + 1 + 63;

/// Its serde form is part of the stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase", deny_unknown_fields)]
pub(crate) enum Carry {
    /// The close, or the abort, has left the watches open on the origin.
    Kept,
    /// The watches go on at the destination, where the mover is putting every key again.
    Rewriting {
        handover: Arc<Handover>,
        relists_at: Timestamp,
    },
    Done,
}

impl Migration {
    pub(crate) fn keeps_watches(&self) -> bool {
        self.carry == Some(Carry::Kept)
    }

    /// When every client must list again, if the mover is still putting keys again.
    pub(crate) fn relists_at(&self) -> Option<Timestamp> {
        match self.carry {
            Some(Carry::Rewriting { relists_at, .. }) => Some(relists_at),
            _ => None,
        }
    }

    /// The `carry` after a finish with this `handover`.
    pub(super) fn carry_by(
        &self,
        handover: &Handover,
        floor: Option<&Floor>,
        now: Timestamp,
    ) -> Result<Carry, Refusal> {
        let Handover { origin_revision, destination_revision, changes_after, changes } = handover;
        let is_scope = |scope: &String| {
            scope.len() <= MAX_SCOPE_BYTES
                && scope.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-/".contains(&byte))
        };
        let problem = if !self.keeps_watches() {
            "needs a start with keepWatches".into()
        } else if self.destination.as_ref().is_none_or(|destination| *destination == self.origin) {
            "needs a destination other than the origin".into()
        } else if !floor
            .is_some_and(|floor| (*origin_revision..*destination_revision).contains(&floor.revision))
        {
            "needs a floor that is at least its originRevision, and below its destinationRevision".into()
        } else if changes_after > origin_revision {
            "cannot have changesAfter above its originRevision".into()
        } else if changes.len() > Handover::MAX_CHANGES || !changes.keys().all(is_scope) {
            format!(
                "has at most {} changes, each named as resource or resource/namespace",
                Handover::MAX_CHANGES
            )
        } else {
            return Ok(Carry::Rewriting {
                handover: handover.clone().into(),
                relists_at: clock::end_of(now, REPORT_TIMEOUT),
            });
        };
        Err(Refusal::Invalid(format!("a handover {problem}")))
    }

    /// The record after the mover's report.
    pub(super) fn rewritten(self, state: RewriteState, now: Timestamp) -> Result<Self, Refusal> {
        let carry = match (&self.carry, state) {
            (Some(Carry::Rewriting { handover, .. }), RewriteState::Running) => Carry::Rewriting {
                handover: handover.clone(),
                relists_at: clock::end_of(now, REPORT_TIMEOUT),
            },
            (Some(Carry::Rewriting { .. } | Carry::Done), RewriteState::Done) => Carry::Done,
            (Some(Carry::Rewriting { .. }), RewriteState::Failed) => {
                return Ok(Self { carry: None, kept_fence: self.fence_for_unfinished_rewrite(now), ..self });
            }
            _ => {
                return Err(Refusal::Conflict(format!(
                    "the gate awaits no rewrite of cluster \"{}\": either that is done, or its clients list again",
                    self.cluster
                )));
            }
        };
        Ok(Self { carry: Some(carry), ..self })
    }

    /// The fence that is due if the rewrite is given up now, or a new migration replaces it.
    pub(super) fn fence_for_unfinished_rewrite(&self, now: Timestamp) -> Option<KeptFence> {
        self.relists_at().map(|_| KeptFence {
            since: now,
            length: Some(RELIST_FENCE),
            revision: 0,
            forced: true,
        })
    }
}
