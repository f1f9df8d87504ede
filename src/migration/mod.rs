//! Closing, reopening and moving clusters. This module decides; `layers::migration` carries the decisions out.
//!
//! `coordinator` owns the `state`, which `store` persists, and `barrier` makes a start wait for the writes in
//! `traffic`. For each request, `admission` applies `lookup`, `gate`, `bypass`, and `fence` or `floor`. `pace`
//! spreads the load of a reopening, and `write` decides what a write's answer means. `replica` and `peers`
//! let several processes act as one gate, and `kcp` follows kcp's own migrations. `clients` knows who uses a
//! cluster, and `history` what each migration did to them.

mod admission;
mod barrier;
mod batch;
mod bypass;
mod cache;
mod caller;
pub(crate) mod clients;
mod commit;
mod coordinator;
mod deadline;
mod fence;
pub(crate) mod floor;
mod gaps;
pub(crate) mod gate;
pub(crate) mod history;
pub(crate) mod kcp;
mod lookup;
pub(crate) mod pace;
pub(crate) mod peers;
mod publish;
pub(crate) mod replica;
mod setup;
pub(crate) mod state;
pub(crate) mod store;
pub(crate) mod traffic;
mod write;

pub(crate) use admission::{Admission, AdmissionOutcome, Admitted, Route};
pub use caller::Caller;
pub(crate) use caller::Requester;
pub(crate) use commit::Actor;
pub(crate) use coordinator::{AppliedState, ChangeError, Coordinator, LiveCounts};
pub(crate) use fence::{Handed, Question};
pub(crate) use lookup::Lookup;
pub(crate) use setup::{ActiveState, Setup};
pub(crate) use write::AdmittedWrite;
