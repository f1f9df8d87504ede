//! `shardgate serve`: runs a gate, and turns signals into a reload or a shutdown.

use std::{io, net::SocketAddr, path::PathBuf, thread::available_parallelism};

use anyhow::Context;
use config::{ADMIN_TOKEN_FILE, Config, DEFAULT_ADMIN_ADDRESS};
use futures_util::FutureExt;
use gate::{Gate, kubeconfig, log_queue, server::Workers};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing::{info, level_filters::LevelFilter};
use transport::{descriptors, kubeconfig::KubeconfigSource};

use super::{DEFAULT_STATE_DIR, logs, runtime};

const DISPLACED: &str = "another process has taken this replica's name; give each its own";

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
    descriptors::raise_limit();
    // Catch SIGHUP before reading the config, which takes a while. Not with --kubeconfig: there is nothing to reload,
    // and a gate that uses the user's credential should end with its terminal.
    let runtime = runtime()?;
    let hangup = runtime
        .block_on(async { args.config.is_some().then(|| signal(SignalKind::hangup())).transpose() })?;
    let config = args.config.as_ref().map(Config::load).transpose()?;
    let count = config
        .as_ref()
        .and_then(|config| config.workers)
        .unwrap_or_else(|| available_parallelism().map_or(1, usize::from));
    // With one worker, this thread does everything. With more, it keeps the listeners, the admin API and the state.
    let workers = if count > 1 {
        Workers::start(count).context("cannot start the workers; set fewer in `workers`")?
    } else {
        Workers::default()
    };
    let served = runtime.block_on(async {
        let stop = CancellationToken::new();
        // Catch SIGXFSZ, so that a file size limit fails the write, as a full disk does, and does not kill the gate.
        let _too_large = signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?;
        let guard = stop.clone().drop_guard();
        let mut signalled = tokio::spawn(stop_signal()?.inspect(|_| drop(guard)));
        let gate = match config {
            Some(config) => match Gate::start(config, workers, &stop).await {
                Err(_) if stop.is_cancelled() => return Ok(()),
                started => started?,
            },
            None => {
                let token_file = args.state_dir.join(ADMIN_TOKEN_FILE);
                let Args { context, listen, admin, state_dir, .. } = args;
                let source = KubeconfigSource {
                    files: args.kubeconfig.into_iter().collect(),
                    context,
                    reads_environment: true,
                };
                let options = kubeconfig::Options {
                    source,
                    credential: None,
                    listen,
                    admin,
                    state_dir,
                    workers,
                    workspace: None,
                };
                // Startup must be interruptible, because a credential plugin may wait for a login.
                let Some(started) =
                    stop.run_until_cancelled(kubeconfig::start(options, |_| Default::default())).await
                else {
                    return Ok(());
                };
                let (gate, written) = started?;
                let written = written.display();
                let token_file = token_file.display();
                info!(kubeconfig = %written, admin_token_file = %token_file, "give clients this kubeconfig");
                gate
            }
        };
        info!(url = gate.url, admin = gate.admin_url, version = env!("CARGO_PKG_VERSION"), "serving");
        let reload = async {
            if let Some(mut hangup) = hangup {
                while hangup.recv().await.is_some() {
                    // A failed reload is already logged, and `shardgate status` shows it.
                    let _ = gate.reload().await;
                }
            }
            std::future::pending().await
        };
        let signal = tokio::select! {
            signal = &mut signalled => signal?,
            () = gate.displaced() => anyhow::bail!(DISPLACED),
            never = reload => never,
        };
        info!("stopping");
        gate.shut_down(signal == SignalKind::interrupt()).await;
        Ok(())
    });
    // A name lookup or a credential plugin that hangs must not hold up the exit.
    runtime.shutdown_background();
    log_queue::flush();
    served
}

/// Completes on SIGINT or SIGTERM. Both are caught from this call on.
pub(super) fn stop_signal() -> io::Result<impl Future<Output = SignalKind>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => SignalKind::interrupt(),
            _ = terminate.recv() => SignalKind::terminate(),
        }
    })
}
