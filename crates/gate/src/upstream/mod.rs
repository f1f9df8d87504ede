//! The shards that the gate forwards to: their endpoints and seals, and which of their connections may carry whose request.

mod auth;
mod endpoints;
mod probe;
mod revision;
mod seal;
mod shard;
mod tokens;

use std::sync::Arc;

pub(crate) use auth::{AuthMethod, CredentialHeaders, Fingerprint};
pub(crate) use endpoints::{Delivery, EndpointReport, HasOtherEndpoints, Load};
pub(crate) use probe::Asker;
pub(crate) use seal::{SealAnswer, Unservable};
pub(crate) use shard::{AnswerTimeout, Shard};

/// Every shard, in the order of the config.
pub(crate) type Shards = Arc<[Arc<Shard>]>;
