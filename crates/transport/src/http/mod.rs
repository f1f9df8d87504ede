//! HTTP types and plumbing: requests and bodies, connecting, proxies and TLS.

mod body;
pub mod coalesce;
pub mod connect;
pub mod proxy;
pub mod tls;

pub use axum::body::Body;
pub use body::{BodyObserver, DISCARD_TIMEOUT, MAX_BODY_BYTES, discard, observe_body, read_body};

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
pub type Request = http::Request<Body>;
pub type Response = http::Response<Body>;

/// Go's limit on the size of headers. hyper's defaults would refuse large tokens and long lists of impersonated groups.
pub const MAX_HEADER_BYTES: usize = 1 << 20;
pub const MAX_HEADERS: usize = 4096;

pub const OWN_USER_AGENT: http::HeaderValue =
    http::HeaderValue::from_static(concat!("shardgate/", env!("CARGO_PKG_VERSION")));
