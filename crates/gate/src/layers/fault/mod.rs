//! Fault injection. Unless faults are enabled, `InjectLayer` is not in the stack.
//!
//! `spec`, `matcher` and `action` define a fault as a user writes it, `describe` summarizes it, and `registry` holds
//! the faults that have been added. `subject` is the request that a fault is matched against.
//!
//! `layer` acts on requests, with `respond`, `shape` and `history`. `watch` acts on open watches, with `generations`.
//! Both read a shard's earlier state through `past_lister`.

pub mod action;
mod describe;
mod generations;
mod history;
mod layer;
mod matcher;
mod past_lister;
mod registry;
mod respond;
mod shape;
mod spec;
mod subject;
mod watch;

pub(crate) use layer::InjectLayer;
pub use matcher::Match;
pub use past_lister::stale_list;
pub use registry::{Fault, FaultState};
pub(crate) use registry::{FaultRefusal, Faults};
pub use respond::{LostResponse, lose_response, respond, substitute};
pub use spec::{Invalid, Spec};
pub use subject::{InjectionListener, Subject};
