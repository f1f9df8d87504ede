//! `shardgate serve`.

use std::{io, net::SocketAddr, path::PathBuf};

use futures_util::FutureExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing::{info, level_filters::LevelFilter};

use super::{DEFAULT_STATE_DIR, runtime};
use crate::{
    Config, Gate,
    config::{ADMIN_TOKEN_FILE, DEFAULT_ADMIN_ADDRESS, kubeconfig},
    observe::logs,
    upstream::Source,
};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source").required(true))]
pub(super) struct Args {
    /// Serve the shards in this YAML or JSON config
    #[arg(long, value_name = "FILE", group = "source")]
    config: Option<PathBuf>,
    /// Serve the cluster in this kubeconfig, with its credential, on loopback
    #[arg(long, value_name = "FILE", group = "source")]
    kubeconfig: Option<PathBuf>,
    /// With --kubeconfig: the context [default: its current one]
    #[arg(long, value_name = "NAME", conflicts_with = "config")]
    context: Option<String>,
    /// With --kubeconfig: where clients connect
    #[arg(long, value_name = "ADDR", conflicts_with = "config", default_value = "127.0.0.1:8443")]
    listen: SocketAddr,
    /// With --kubeconfig: where the admin API listens
    #[arg(long, value_name = "ADDR", conflicts_with = "config", default_value_t = DEFAULT_ADMIN_ADDRESS)]
    admin: SocketAddr,
    /// With --kubeconfig: where `kubeconfig`, `admin.token` and the state go
    #[arg(long, value_name = "DIR", conflicts_with = "config", default_value = DEFAULT_STATE_DIR)]
    state_dir: PathBuf,
    /// The form of the log, which goes to standard error
    #[arg(long, value_enum, env = "SHARDGATE_LOG_FORMAT", default_value = "text")]
    log_format: logs::Format,
    /// error, warn, info, or debug for a line about every request
    #[arg(long, value_name = "LEVEL", env = "SHARDGATE_LOG_LEVEL", default_value = "info")]
    log_level: LevelFilter,
}

pub(super) fn run(args: Args) -> anyhow::Result<()> {
    logs::init(args.log_format, args.log_level);
    let config = args.config.as_ref().map(Config::load).transpose()?;
    runtime(config.as_ref().and_then(|config| config.workers))?.block_on(async {
        let (signal, stop) = (stop_signal()?, CancellationToken::new());
        let guard = stop.clone().drop_guard();
        tokio::spawn(signal.map(|()| drop(guard)));
        let gate = match config {
            Some(config) => Gate::start_unless(config, &stop).await?,
            None => {
                let token_file = args.state_dir.join(ADMIN_TOKEN_FILE);
                let Args { context, listen, admin, state_dir, .. } = args;
                let source = Source { files: args.kubeconfig.into_iter().collect(), context };
                let options = kubeconfig::Options { source, listen, admin, state_dir, log: None };
                let (gate, written) = kubeconfig::start(options).await?;
                info!(kubeconfig = %written.display(), admin_token_file = %token_file.display(), "give clients this kubeconfig");
                gate
            }
        };
        info!(url = gate.url(), admin = gate.admin_url(), version = env!("CARGO_PKG_VERSION"), "serving");
        tokio::select! {
            () = stop.cancelled() => {}
            () = gate.displaced() => anyhow::bail!("another process has taken this replica's name; give each its own"),
        }
        info!("stopping");
        gate.shutdown().await;
        Ok(())
    })
}

/// Completes on SIGINT or SIGTERM. Both are caught from this call on.
pub(super) fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
