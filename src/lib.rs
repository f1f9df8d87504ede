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

mod admin;
mod api;
mod batch;
mod buffered;
mod classify;
pub mod cli;
mod config;
mod demo;
mod descriptors;
mod duration;
mod fault;
mod feed;
mod files;
mod gate;
mod identity;
mod kcp;
mod limits;
mod message;
mod migration;
mod observe;
mod peers;
mod record;
mod rehearsal;
mod reload;
mod replica;
mod secret;
mod server;
mod state;
mod store;
mod sync;
mod throttle;
mod timer;
mod tls;
mod traffic;
mod upstream;

pub use config::Config;
pub use gate::Gate;
