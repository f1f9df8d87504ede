//! The gate: a reverse proxy that can close a cluster, and its admin API.
//!
//! Programs use it through the crate `shardgate`. ARCHITECTURE.md says which module does what.

pub(crate) mod activity;
pub mod admin;
pub(crate) mod feed;
pub(crate) mod gate;
pub(crate) mod kcp;
pub mod layers;
pub mod log_queue;
pub mod migration;
pub(crate) mod replicas;
pub mod respond;
pub mod server;
pub(crate) mod upstream;

pub use gate::Gate;
#[cfg(feature = "kubeconfig")]
pub use gate::kubeconfig;
pub use layers::migration::embed;
