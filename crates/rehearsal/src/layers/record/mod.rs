//! The layer that records each request and its response, for a rehearsal to judge. Only a rehearsal's gate has it.
//!
//! The recording never contains a credential or a body.

mod exchange;
mod layer;
mod log;
mod write;

pub use exchange::Exchange;
pub(crate) use exchange::{End, Mark, Target, Write, clipped, slashed};
pub(crate) use layer::RecordLayer;
pub(crate) use log::Log;
