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
pub mod cli;
mod config;
mod gate;
mod http;
mod kube_client;
mod kubernetes;
mod layers;
mod migration;
mod rehearsal;
mod server;
mod upstream;
mod util;

pub use config::Config;
pub use gate::Gate;
pub use layers::migration::embed;
