//! The command line.

mod certs;
mod check;
mod clients;
mod clusters;
mod command_flags;
mod demo;
mod explore;
mod fault;
mod gate_flags;
mod history;
mod logs;
mod migration;
mod mover;
mod output;
mod replica;
mod reports;
mod sandbox;
mod scenario;
mod sealed;
mod serve;
mod status;
mod test;

use std::{ffi::OsString, net::SocketAddr, path::PathBuf, process::ExitCode};

use clap::{CommandFactory, Parser};
use gate::server::build_runtime;
use rehearsal::Verdict;
use tokio::runtime::{Builder, Runtime};

/// Where `serve --kubeconfig` keeps its files, and so where the other commands look first.
const DEFAULT_STATE_DIR: &str = ".shardgate";

/// `build.rs` finds the commit.
const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (", env!("BUILT_FROM"), ")");

/// A reverse proxy that understands the Kubernetes API, and moves logical clusters between shards.
#[derive(Parser)]
#[command(name = "shardgate", version = VERSION, after_help = "New here? Run `shardgate demo`.")]
enum Command {
    /// Run the gate
    Serve(serve::Args),
    /// Run a client through failures, and report how it copes
    Test(Box<test::Args>),
    /// Find a controller's bugs, by disturbing it at each moment that may matter
    Explore(Box<explore::Args>),
    /// Run a disposable cluster on loopback, and print its kubeconfig
    Sandbox(sandbox::Without),
    /// List and print the scenarios of `test`
    #[command(subcommand)]
    Scenario(scenario::Command),
    /// List the clusters, each with its shard and state
    Clusters(clusters::Args),
    /// List who uses a cluster, and what a move will do to each
    Clients(clients::Args),
    /// Move a live cluster to another API server or kcp shard, with its data
    Move(mover::MoveArgs),
    /// Take a cluster back to the sealed copy that a move left, when its destination is lost
    Unseal(sealed::UnsealArgs),
    /// Delete the sealed copy that a move left
    Retire(sealed::RetireArgs),
    /// Raise the revision of a shard's etcd, for a copy by hand or after a restore
    Raise(mover::RaiseArgs),
    /// Close and reopen clusters by hand, and see what migrations did
    #[command(subcommand)]
    Migration(migration::Command),
    /// Make requests and watches fail
    #[command(subcommand)]
    Fault(fault::Command),
    /// List and remove the replicas of a gate
    #[command(subcommand)]
    Replica(replica::Command),
    /// Show a running gate's shards and closed clusters
    Status(status::Args),
    /// Check a config and the files that it names
    Check(check::Args),
    /// Make certificates for a trial
    Certs(certs::Args),
    /// Watch a move between two in-memory shards, then try the gate yourself
    Demo {
        /// Stop after the move
        #[arg(long)]
        exit: bool,
    },
    /// Print a shell's completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// What `--operator` runs in COMMAND's network namespace
    #[command(hide = true)]
    PodInit {
        inward: PathBuf,
        outward: PathBuf,
        forwarded: Vec<SocketAddr>,
        #[arg(last = true)]
        command: Vec<OsString>,
    },
}

/// Runs the command in the process's arguments. The exit status is 0 for success, 1 for failure and 2 for bad usage.
/// `test` and `explore` exit with 1 for findings, and with 2 if they could not run. `move` exits with 3 for late writes.
pub fn main() -> ExitCode {
    match run(Command::parse()) {
        Ok(code) => code,
        // A closed pipe is not a failure: the reader, such as `head`, has seen enough.
        Err(error) if error.is::<output::StdoutClosed>() => ExitCode::SUCCESS,
        Err(error) => {
            output::note(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    let result = match command {
        Command::Test(args) => return Ok(exit_code(test::run(&args))),
        Command::Explore(args) => return Ok(exit_code(explore::run(&args))),
        Command::Sandbox(without) => runtime()?.block_on(sandbox::run(&without)),
        Command::PodInit { inward, outward, forwarded, command } => {
            return runtime()?.block_on(rehearsal::run_in_pod(&inward, &outward, &forwarded, &command));
        }
        Command::Scenario(command) => scenario::run(command),
        Command::Serve(args) => serve::run(args),
        Command::Migration(command) => runtime()?.block_on(migration::run(command)),
        Command::Clusters(args) => runtime()?.block_on(clusters::run(args)),
        Command::Clients(args) => runtime()?.block_on(clients::run(&args)),
        Command::Move(args) => return runtime()?.block_on(mover::run_move(args)),
        Command::Unseal(args) => return runtime()?.block_on(sealed::unseal(args)),
        Command::Retire(args) => return runtime()?.block_on(sealed::retire(args)),
        Command::Raise(args) => return runtime()?.block_on(mover::run_raise(args)),
        Command::Fault(command) => runtime()?.block_on(fault::run(command)),
        Command::Replica(command) => runtime()?.block_on(replica::run(command)),
        Command::Status(args) => runtime()?.block_on(status::run(&args)),
        Command::Check(args) => check::run(&args),
        Command::Certs(args) => certs::run(args),
        Command::Demo { exit } => threaded_runtime(2)?.block_on(async {
            let stop = serve::stop_signal()?;
            tokio::select! {
                result = demo::run(exit, output::print) => result,
                _ = stop => Ok(()),
            }
        }),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "shardgate", &mut script);
            output::print(String::from_utf8_lossy(&script).trim_end())
        }
    };
    result.map(|()| ExitCode::SUCCESS)
}

fn exit_code(verdict: anyhow::Result<Verdict>) -> ExitCode {
    let verdict = verdict.unwrap_or_else(|error| {
        output::note(format_args!("error: {error:#}"));
        Verdict::CouldNotRun
    });
    ExitCode::from(verdict as u8)
}

fn runtime() -> std::io::Result<Runtime> {
    build_runtime(&mut Builder::new_current_thread())
}

fn threaded_runtime(threads: usize) -> std::io::Result<Runtime> {
    build_runtime(Builder::new_multi_thread().worker_threads(threads))
}
