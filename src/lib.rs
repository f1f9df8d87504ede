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

#![warn(missing_docs)]

#[cfg(feature = "cli")]
pub mod cli;

use std::path::Path;

/// The migration layer, for an API server or a proxy of your own.
///
/// ```
/// use http::{Request, Response, StatusCode};
/// use shardgate::embed::{Caller, MigrationGateLayer, Options};
/// use tower::{ServiceBuilder, ServiceExt};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let mut options = Options::default();
/// options.in_memory = true; // or `state_dir`, to survive a restart
/// options.bypass_groups = vec!["movers".into()];
/// let (layer, migrations) = MigrationGateLayer::new(options).await?;
/// let service = ServiceBuilder::new().layer(layer).service_fn(async |_: Request<String>| {
///     Ok::<_, std::convert::Infallible>(Response::new(String::new()))
/// });
/// let list_as = |group| {
///     let request = Request::get("/clusters/team/api/v1/pods").extension(Caller::new("ann", [group]));
///     service.clone().oneshot(request.body(String::new()).unwrap())
/// };
///
/// migrations.start("team").await?;
/// assert_eq!(list_as("developers").await?.status(), StatusCode::SERVICE_UNAVAILABLE);
/// assert_eq!(list_as("movers").await?.status(), StatusCode::OK);
/// // Copy the cluster's data here, and send its requests to the new place.
/// migrations.finish("team").await?;
/// assert_eq!(list_as("developers").await?.status(), StatusCode::OK);
/// # Ok(()) }
/// ```
///
/// A request belongs to the cluster in its `/clusters/<name>` prefix, or to the cluster `default` if it has none. The
/// layer leaves the path as it is, and does not choose where a request goes. `docs/reference/embedding.md` has the guarantees
/// and their limits, and `examples/embed.rs` is a whole server.
pub mod embed {
    pub use gate::embed::{
        Caller, Error, MigrationGate, MigrationGateLayer, MigrationHandle, Options, ResponseBody, TunnelGuard,
    };
}

/// A gate's configuration.
pub struct Config(config::Config);

impl Config {
    /// Reads a YAML or JSON config and the certificates and tokens that it names. Changes nothing.
    ///
    /// # Errors
    ///
    /// The message names the file, line and key at fault.
    pub fn load(path: impl AsRef<Path>) -> anyhow::Result<Self> {
        config::Config::load(path).map(Self)
    }
}

/// A gate that is serving. Dropping it stops the listeners without waiting for requests, and leaves a replica
/// registered.
pub struct Gate(gate::Gate);

impl Gate {
    /// Opens the state folder, or joins the other replicas, and starts serving on the current Tokio runtime.
    ///
    /// # Errors
    ///
    /// If the state is in use, damaged or out of reach, or an address cannot be bound.
    pub async fn start(config: Config) -> anyhow::Result<Self> {
        gate::Gate::start(config.0, Default::default(), &Default::default()).await.map(Self)
    }

    /// Where clients connect, such as `https://127.0.0.1:8443`.
    pub fn url(&self) -> &str {
        &self.0.url
    }

    /// Where the admin API is served.
    pub fn admin_url(&self) -> &str {
        &self.0.admin_url
    }

    /// Reads the config again, as on SIGHUP. Certificates, CAs and tokens reload without this call when they change.
    ///
    /// # Errors
    ///
    /// If the config is bad, does not fit the state, or needs a restart. Nothing has changed then.
    pub async fn reload(&self) -> anyhow::Result<()> {
        self.0.reload().await
    }

    /// Stops as on SIGTERM, within the config's `shutdown.timeout`: requests may finish, and watches end so that
    /// their clients can resume. A replica then leaves the others.
    ///
    /// When it returns, the ports and the state folder are free for another gate. The one exception is a write to
    /// the folder that hangs for longer than the timeout.
    pub async fn shutdown(self) {
        self.0.shut_down(false).await;
    }
}
