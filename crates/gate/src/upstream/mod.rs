//! The shards that the gate forwards to: their endpoints, and which of their connections may carry whose request.

mod auth;
mod endpoints;
mod probe;
mod shard;
mod tokens;

use std::sync::Arc;

pub(crate) use auth::{AuthMethod, CredentialHeaders, Fingerprint};
pub(crate) use endpoints::{Delivery, EndpointReport, HasOtherEndpoints, Load};
pub(crate) use shard::{AnswerTimeout, Shard};

/// Every shard, in the order of the config.
pub(crate) type Shards = Arc<[Arc<Shard>]>;
