//! The steps of the stack. Each is a `FooLayer` and its service `Foo<S>`, and `gate::stack` puts them in order.
//!
//! A layer leaves what it has learned in the request's extensions. When it refuses a request, that is a response and
//! never an error.

pub(crate) mod audit_id;
mod buffered;
pub(crate) mod classify;
pub(crate) mod fault;
pub(crate) mod forward;
pub(crate) mod identity;
pub(crate) mod migration;
pub(crate) mod observe;
pub(crate) mod record;
