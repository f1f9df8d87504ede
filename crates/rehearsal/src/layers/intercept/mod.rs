//! The layer with which `shardgate explore` follows a controller and stops it at one write. Only its gates have it.
//!
//! `transcript` is what the controller saw and did, in order. `layer` keeps it, acts at a `Breakpoint`, and serves old lists.

mod dry_run;
mod layer;
mod transcript;

use std::sync::{Arc, Mutex, MutexGuard};

use http::StatusCode;
pub(crate) use layer::InterceptLayer;
use tokio_util::sync::CancellationToken;
pub(crate) use transcript::{Change, Transcript, TranscriptEntry, WriteId};
use transport::sync::lock;
use wire::Verb;

use super::record::Target;

/// One write, and what happens to it.
pub(crate) struct Breakpoint {
    /// The workload's step in which the write comes.
    pub(crate) step: usize,
    pub(crate) write: WriteId,
    pub(crate) action: BreakAction,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum BreakAction {
    /// The write gets this answer, and does not reach the server.
    Refuse(StatusCode),
    /// The write goes to the server once `resumed` is cancelled.
    Pause,
    /// The write commits, and its answer is a timeout.
    LoseAnswer,
    /// The write commits, and gets no answer. Its stream stays open until `resumed` is cancelled.
    Withhold,
}

/// An earlier state for the lists that accept a state of any age.
#[derive(Clone)]
pub(crate) struct OldState {
    pub(crate) version: u64,
    /// `None` for all resources.
    pub(crate) resource: Option<String>,
}

/// What the layer shares with the player of one run.
#[derive(Default)]
pub(crate) struct Interceptor {
    state: Mutex<State>,
    /// Cancelled when the breakpoint has been reached.
    pub(crate) reached: CancellationToken,
    pub(crate) resumed: CancellationToken,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) transcript: Transcript,
    /// It acts once.
    breakpoint: Option<Breakpoint>,
    pub(crate) old_state: Option<OldState>,
    /// Whether the server could give the old state to every list that asked for it. `None` if none has asked.
    pub(crate) has_served_old_state: Option<bool>,
    /// The informers that must list again, and the newest version from which they cannot resume.
    expired: (Vec<Target>, u64),
}

impl State {
    /// From now on, these informers get 410 if they resume from a version that they have.
    pub(crate) fn expire(&mut self, informers: Vec<Target>) {
        self.expired = (informers, self.transcript.version);
    }

    /// Whether the breakpoint is for this write, and acts at this point: before the server has the write, or after.
    fn is_due(&self, verb: Verb, object: &Target, has_committed: bool) -> bool {
        self.breakpoint.as_ref().is_some_and(|point| {
            has_committed == matches!(point.action, BreakAction::LoseAnswer | BreakAction::Withhold)
                && point.step == self.transcript.step()
                && point.write.fits(verb, object)
                && self.transcript.fitting(point.step, &point.write).count() + usize::from(!has_committed)
                    >= point.write.nth
        })
    }
}

impl Interceptor {
    pub(crate) fn new(breakpoint: Option<Breakpoint>) -> Arc<Self> {
        Arc::new(Self { state: State { breakpoint, ..State::default() }.into(), ..Self::default() })
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}
