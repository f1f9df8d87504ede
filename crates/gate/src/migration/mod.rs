//! Closing, reopening and moving clusters. This module decides; `layers::migration` carries the decisions out.
//!
//! The `coordinator` holds the `state`. `commit` stores each change in the `store`, `publish` makes it active, and
//! `barrier` makes a start wait for the writes in `traffic`. For each request, `admission` applies `lookup`, `closed`,
//! `bypass`, `fence` or `floor`, and `sealed`. `pace` spreads the load of a reopening, and `write` tracks unanswered writes.
//! `carry` lets open watches go on across a move.
//!
//! This module reaches `crate::replicas` only through [`Replicas`], and the history only through [`Observer`].

mod admission;
pub mod barrier;
mod batch;
mod bypass;
mod cache;
mod caller;
pub(crate) mod carry;
mod clock;
pub(crate) mod closed;
mod commit;
mod coordinator;
mod deadline;
pub(crate) mod ending;
mod error;
mod fence;
pub(crate) mod floor;
mod gaps;
mod kcp_setup;
mod lookup;
pub(crate) mod pace;
pub(crate) mod publish;
mod replicas;
pub(crate) mod sealed;
mod setup;
pub mod state;
pub(crate) mod store;
pub(crate) mod traffic;
pub(crate) mod wildcards;
mod write;

pub(crate) use admission::{Admission, AdmissionOutcome, AdmissionRequest, Admitted, Route};
pub use caller::Caller;
pub(crate) use caller::Requester;
pub(crate) use commit::Actor;
pub(crate) use coordinator::{AppliedState, Coordinator, Observer};
pub(crate) use error::ChangeError;
pub(crate) use fence::{Handed, Question};
pub(crate) use gaps::SeenGaps;
pub(crate) use kcp_setup::KcpSetup;
pub(crate) use lookup::Lookup;
pub(crate) use replicas::{BarrierCondition, Replicas, SizeBudget};
pub(crate) use setup::{ActiveState, Setup};
pub(crate) use write::{Acknowledgement, AdmittedWrite};
