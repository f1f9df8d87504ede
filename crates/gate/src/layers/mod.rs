//! The tower layers that a client's request passes, and `forward`, the service beneath them. `gate::stack` puts them in
//! order: `audit_id`, `observe`, `classify`, `identity`, `migration`, `fault`. Others can be added as `extra` layers.
//!
//! A layer leaves what it has learned in the request's extensions. It refuses a request with a response, never with an
//! error.

pub(crate) mod audit_id;
pub mod buffered;
pub(crate) mod classify;
pub mod extra;
pub mod fault;
pub mod forward;
pub(crate) mod identity;
pub(crate) mod migration;
pub(crate) mod observe;
