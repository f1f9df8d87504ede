//! The tower layers that a client's request passes, and `forward`, the service beneath them. `gate::stack` puts them in
//! order: `audit_id`, `observe`, `classify`, `identity`, `record`, `migration`, `fault`, `kcp_urls`.
//!
//! A layer leaves what it has learned in the request's extensions. It refuses a request with a response, never with an
//! error.

pub(crate) mod audit_id;
mod buffered;
pub(crate) mod classify;
pub(crate) mod fault;
pub(crate) mod forward;
pub(crate) mod identity;
pub(crate) mod intercept;
pub(crate) mod kcp_urls;
pub(crate) mod migration;
pub(crate) mod observe;
pub(crate) mod record;
