//! The layer that writes down what a client asked and what it got, for a rehearsal to judge. It is absent
//! from the stack of any other gate.
//!
//! Nothing that it keeps holds a credential or a body.

mod exchange;
mod layer;
mod log;
mod write;

pub(crate) use exchange::{End, Exchange, Mark, Target, Write, printable};
pub(crate) use layer::RecordLayer;
pub(crate) use log::Log;
