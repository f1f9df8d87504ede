//! The layer with which `shardgate explore` records a controller's events and writes, and disturbs one write.
//!
//! `transcript` is that record. `layer` writes it, acts at a `Breakpoint`, and serves stale lists.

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

/// The write that a plan disturbs, and how.
pub(crate) struct Breakpoint {
    /// The workload's step in which the write comes.
    pub(crate) step: usize,
    pub(crate) write: WriteId,
    pub(crate) action: BreakAction,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum BreakAction {
    /// The write gets this status code, and does not reach the server.
    Refuse(StatusCode),
    /// The write goes to the server once `resumed` is cancelled.
    Pause,
    /// The write commits, and its answer is a timeout.
    LoseAnswer,
    /// The write commits, and gets no answer. Its stream stays open until `resumed` is cancelled.
    Withhold,
}

/// The earlier resourceVersion from which lists at resourceVersion 0 are answered.
#[derive(Clone)]
pub(crate) struct OldState {
    pub(crate) version: u64,
    /// `None` for all resources.
    pub(crate) resource: Option<String>,
}

impl OldState {
    fn is_for(&self, resource: &str) -> bool {
        self.resource.as_ref().is_none_or(|only| only == resource)
    }
}

/// The state that the layer shares with the player of one run.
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
    /// Removed once reached, so that it acts only once.
    breakpoint: Option<Breakpoint>,
    pub(crate) old_state: Option<OldState>,
    /// Whether the server could serve `old_state` to every list that it applied to. `None` if there was no such list.
    pub(crate) has_served_old_state: Option<bool>,
    /// The informers that must relist, and the newest resourceVersion that has expired for them.
    expired: (Vec<Target>, u64),
}

impl State {
    /// Until they relist, these informers get 410 if they resume from any resourceVersion seen so far.
    pub(crate) fn expire(&mut self, informers: Vec<Target>) {
        self.expired = (informers, self.transcript.version);
    }

    /// Whether the breakpoint acts on this write now: before it is forwarded or, with `has_committed`, after.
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
