//! What Kubernetes and kcp put on the wire. No I/O, and no import from the rest of the crate.

mod address;
mod continuation;
pub(crate) mod event;
mod failure;
pub(crate) mod gzip;
pub(crate) mod headers;
pub(crate) mod lock;
mod members;
mod names;
#[cfg(any(test, fuzz_crate))]
pub(crate) mod properties;
mod protobuf;
pub(crate) mod query;
mod request_info;
pub(crate) mod scan;
mod shard_kind;
pub(crate) mod splitter;
mod status;
mod token;
pub(crate) mod watch;
pub(crate) mod websocket;

pub(crate) use address::{Address, BadAddress, Classified, Scope};
pub(crate) use continuation::Continuation;
pub(crate) use failure::TOO_LARGE;
pub(crate) use names::{ClusterName, FaultName, ResourceVersion, ShardName, WorkspacePath};
pub(crate) use protobuf::comparable_content;
pub(crate) use request_info::{RequestInfo, Verb, is_events};
pub(crate) use shard_kind::ShardKind;
pub(crate) use status::Status;
pub(crate) use token::TokenSubject;
