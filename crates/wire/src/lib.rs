//! What Kubernetes and kcp put on the wire. No I/O.

mod address;
mod continuation;
pub mod duration;
pub mod event;
mod failure;
pub mod framing;
pub mod gzip;
pub mod headers;
pub mod host;
pub mod lock;
mod members;
mod names;
#[cfg(any(test, feature = "properties"))]
pub mod properties;
mod protobuf;
pub mod query;
mod request_info;
mod response;
pub mod scan;
pub mod seal;
mod shard_kind;
pub mod splitter;
mod status;
pub mod text;
mod token;
pub mod watch;
pub mod websocket;

pub use address::{Address, BadAddress, Classified, Scope};
pub use continuation::Continuation;
pub use failure::TOO_LARGE;
pub use names::{ClusterName, FaultName, ResourceVersion, ShardName, WorkspacePath, is_dns_label};
pub use protobuf::comparable_content;
pub use request_info::{RequestInfo, Verb, is_events};
pub use response::{failure_response, status_response};
pub use shard_kind::ShardKind;
pub use status::Status;
pub use token::TokenSubject;
