//! The steps of the stack.

pub(crate) mod buffered;
pub(crate) mod classify;
pub(crate) mod fault;
pub(crate) mod forward;
pub(crate) mod identity;
pub(crate) mod migration;
pub(crate) mod observe;
pub(crate) mod record;
