//! Connections to the servers that the gate calls: pools, shards and their endpoints, and the credential of a kubeconfig.

mod auth;
mod credential;
mod endpoints;
mod pool;
mod probe;
mod replay;
mod shard;
mod tokens;

use std::sync::Arc;

pub(crate) use auth::{AuthMethod, CredentialHeaders, Fingerprint};
pub(crate) use credential::{CredentialSource, KubeconfigCredential};
pub(crate) use endpoints::{Delivery, EndpointReport, HasOtherEndpoints, Load};
use http::HeaderValue;
pub(crate) use pool::{ConnectionClass, Pool, SendError};
pub(crate) use replay::Replay;
pub(crate) use shard::{AnswerTimeout, Shard};

pub(crate) const OWN_USER_AGENT: HeaderValue =
    HeaderValue::from_static(concat!("shardgate/", env!("CARGO_PKG_VERSION")));

/// Every shard, in the order of the config.
pub(crate) type Shards = Arc<[Arc<Shard>]>;
