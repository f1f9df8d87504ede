//! Closing, reopening and moving clusters.
//!
//! `coordinator` changes the state, and `barrier` and `drain` make a start wait for writes. For each request, `admission`
//! applies `lookup`, `gate`, `bypass` and `fence`, and `layer` carries the outcome out, through `hold` and `stream`.

mod admission;
mod barrier;
mod batch;
mod bypass;
mod cache;
mod caller;
mod commit;
mod coordinator;

mod fence;
mod gaps;
pub(crate) mod gate;

pub(crate) mod kcp;

mod lookup;

pub(crate) mod peers;
mod publish;
pub(crate) mod replica;

mod setup;
pub(crate) mod state;
pub(crate) mod store;

pub(crate) mod traffic;

pub(crate) use admission::{Admission, AdmissionOutcome, Admitted, Route};
pub use caller::Caller;
pub(crate) use caller::Requester;
pub(crate) use coordinator::{AppliedState, ChangeError, Coordinator, LiveCounts};
pub(crate) use fence::{Handed, Question};
pub(crate) use lookup::Lookup;
pub(crate) use setup::{ActiveState, Setup};
