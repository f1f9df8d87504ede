//! shardgate is a reverse proxy that understands the Kubernetes API, and moves logical clusters between
//! shards whose resourceVersions have nothing in common.
//!
//! Most people run the `shardgate` binary. To run a gate inside another program:
//!
//! ```no_run
//! # async fn example() -> anyhow::Result<()> {
//! let gate = shardgate::Gate::start(shardgate::Config::load("gate.yaml")?).await?;
//! println!("clients: {}, operators: {}", gate.url(), gate.admin_url());
//! gate.shutdown().await;
//! # Ok(())
//! # }
//! ```
//!
//! To give an API server or a proxy of your own the gate's migrations, wrap it in the layer in [`embed`].
//!
//! The default feature `cli` adds the command line, the mover, the demo and rehearsals. Without it, enable a version
//! feature of `k8s-openapi` in your own manifest.

#![cfg_attr(
    not(feature = "cli"),
    allow(
        dead_code,
        unused_imports,
        reason = "the lower modules have some items that only the commands use"
    )
)]

mod activity;
mod admin;
mod api;
#[cfg(feature = "cli")]
pub mod cli;
mod config;
#[cfg(feature = "cli")]
mod etcd;
mod gate;
mod http;
mod kcp;
mod kube_client;
mod kubernetes;
mod layers;
mod migration;
#[cfg(feature = "cli")]
mod mover;
#[cfg(feature = "cli")]
mod rehearsal;
mod replicas;
mod server;
mod upstream;
mod util;

pub use config::Config;
pub use gate::Gate;
pub use layers::migration::embed;
