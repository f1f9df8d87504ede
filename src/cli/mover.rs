//! `shardgate move` and `shardgate raise`.

use std::{
    num::NonZeroU32,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::Context;
use api::MigrationReport;
use config::StorageConfig;
use indicatif::HumanBytes;
use mover::{Failed, MoveOutcome, MoveReport, MoveRequest, Notice, RaiseRequest, Raised, kcp, time_to_raise};
use serde_json::json;
use tokio_util::sync::CancellationToken;
use transport::kubeconfig::KubeconfigSource;
use wire::{ShardName, WorkspacePath, duration};

use super::{
    gate_flags::GateFlags,
    history::describe_report,
    output::{self, Format, Progress},
    serve::stop_signal,
};

/// How many watchers the report at the end of a move lists.
const MAX_WATCHERS: usize = 20;
/// The exit status of a move after which the origin has writes that the destination lacks.
const LATE_WRITES: u8 = 3;
const CONFIG_HELP: &str = "The gate's config, with `etcd` and `lookupKubeconfig` for both shards. On kcp: the config of the origin's gate";

#[derive(clap::Args)]
#[command(mut_arg("config", |config| config.required_unless_present("kubeconfig").help(CONFIG_HELP)))]
pub(super) struct MoveArgs {
    /// The cluster's name, or its workspace path
    cluster: WorkspacePath,
    /// The shard to move it to
    #[arg(long, visible_alias = "destination", value_name = "SHARD")]
    to: ShardName,
    /// Have kcp do the move, through the front-proxy that this kubeconfig names
    #[arg(long, value_name = "FILE", conflicts_with_all = ["overwrite", "max_pause", "allow_direct_clients", "relist"])]
    kubeconfig: Option<PathBuf>,
    /// On kcp: state that the destination can decrypt all that the origin has encrypted
    #[arg(long, requires = "kubeconfig")]
    destination_can_decrypt: bool,
    /// Check both shards and print the plan, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Replace or delete the objects that the destination holds
    #[arg(long)]
    overwrite: bool,
    /// Move even if some clients reach the origin past the gate. Their writes then fail
    #[arg(long)]
    allow_direct_clients: bool,
    /// End every watch, so that each client lists again, instead of putting each key a second time
    #[arg(long)]
    relist: bool,
    /// Abort if the cluster would be closed for longer than this
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = parse_pause)]
    max_pause: Duration,
    #[command(flatten)]
    remote: GateFlags,
}

#[derive(clap::Args)]
pub(super) struct RaiseArgs {
    /// The shard whose etcd is raised
    shard: ShardName,
    /// A revision, or another shard, which it is then raised a little above
    #[arg(long, value_name = "SHARD|REVISION", required_unless_present = "rewrite")]
    above: Option<String>,
    /// Then put every key again, so that each object's own resourceVersion rises too
    #[arg(long)]
    rewrite: bool,
    /// Add at most this many revisions a second [default: as many as etcd takes without queueing]
    #[arg(long, value_name = "PER_SECOND")]
    rate: Option<NonZeroU32>,
    /// The gate's config, with `etcd` for each shard that is named
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// How to print the result
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

fn parse_pause(text: &str) -> Result<Duration, String> {
    Some(duration::parse(text)?)
        .filter(|pause| !pause.is_zero())
        .ok_or_else(|| "give a time above zero".into())
}

pub(super) fn show(progress: &Progress, notice: Notice) {
    match notice {
        Notice::Step(step) => progress.update(step),
        Notice::Count(count) => progress.show(count),
        Notice::Warning(warning) => progress.above(|| output::note(format_args!("warning: {warning}"))),
    }
}

/// Runs one of the mover's commands, which Ctrl-C stops. With `-o json`, an error is printed as JSON too.
pub(super) async fn run_reported(
    format: Format,
    command: impl AsyncFnOnce(&CancellationToken) -> anyhow::Result<ExitCode>,
) -> anyhow::Result<ExitCode> {
    let stop = CancellationToken::new();
    let signal = stop_signal()?;
    let guard = stop.clone().drop_guard();
    tokio::spawn(async move {
        signal.await;
        drop(guard);
    });
    command(&stop).await.inspect_err(|error| report_error(format, error))
}

fn report_error(format: Format, error: &anyhow::Error) {
    if matches!(format, Format::Json) && !error.is::<output::StdoutClosed>() {
        let outcome = if error.is::<Failed>() { "Failed" } else { "Refused" };
        // The error is on standard error in any case.
        let _ = output::print(&format!("{:#}", json!({"outcome": outcome, "cause": format!("{error:#}")})));
    }
}

pub(super) async fn run_move(args: MoveArgs) -> anyhow::Result<ExitCode> {
    run_reported(args.remote.output, async |stop| match &args.kubeconfig {
        Some(kubeconfig) => move_on_kcp(&args, kubeconfig, stop).await.map(|()| ExitCode::SUCCESS),
        None => move_plain(&args, stop).await,
    })
    .await
}

async fn move_on_kcp(args: &MoveArgs, kubeconfig: &Path, stop: &CancellationToken) -> anyhow::Result<()> {
    let remote = &args.remote;
    let request = kcp::KcpMoveRequest {
        workspace: args.cluster.clone(),
        destination: args.to.clone(),
        dry_run: args.dry_run,
        destination_can_decrypt: args.destination_can_decrypt,
        kubeconfig: KubeconfigSource::checked(kubeconfig)?.with_environment(),
        gate: remote.is_named().then(|| remote.client()).transpose()?,
        config: remote.config.as_deref().map(StorageConfig::load).transpose()?,
    };
    let report = {
        let progress = Progress::new();
        kcp::run(&request, &|notice| show(&progress, notice), stop).await?
    };
    remote
        .output
        .show(&report, |report| describe_on_kcp(report) + &describe_aftermath(report.report.as_ref()))
}

async fn move_plain(args: &MoveArgs, stop: &CancellationToken) -> anyhow::Result<ExitCode> {
    let MoveArgs {
        ref cluster, ref remote, dry_run, overwrite, allow_direct_clients, relist, max_pause, ..
    } = *args;
    let config = StorageConfig::load(remote.config.as_deref().context("give --config")?)?;
    let mut declared = config.topology.clusters.iter();
    let by_path =
        declared.find(|(_, declared)| declared.paths.contains(cluster)).map(|(name, _)| name.clone());
    let name = by_path.or_else(|| cluster.as_name());
    let cluster = name.with_context(|| format!("no cluster in the config has the path \"{cluster}\""))?;
    let request = MoveRequest {
        cluster,
        destination: args.to.clone(),
        dry_run,
        overwrite,
        allow_direct_clients,
        relist,
        max_pause,
    };
    let report = {
        let progress = Progress::new();
        mover::run(&request, &config, &remote.client()?, &|notice| show(&progress, notice), stop).await?
    };
    let shown = remote.output.show(&report, |report| {
        describe(report) + &describe_aftermath(report.report.as_ref()) + &describe_config(report)
    });
    // Check this before returning `shown`, whose error for a closed pipe would count as success.
    let Some(origin) = &report.late_writes_on else { return shown.map(|()| ExitCode::SUCCESS) };
    output::note(format_args!(
        "error: the cluster has moved, but shard \"{origin}\" took writes past the gate that shard \"{}\" lacks, to {}. Make \
         those changes again if they matter; `shardgate retire {origin}` ends this error",
        report.destination,
        report.late_writes.join(", ")
    ));
    Ok(ExitCode::from(LATE_WRITES))
}

fn describe_config(report: &MoveReport) -> String {
    let MoveReport { cluster, destination, .. } = report;
    match report.is_config_out_of_date {
        true => format!(
            "\n\nNow set `shard: {destination}` for cluster {cluster} under `clusters` in the gate's config, and reload it."
        ),
        false => String::new(),
    }
}

fn describe_aftermath(report: Option<&MigrationReport>) -> String {
    let Some(report) = report else { return String::new() };
    output::warn(&report.warnings);
    format!("\n\n{}", describe_report(report, MAX_WATCHERS))
}

fn describe(report: &MoveReport) -> String {
    let MoveReport { cluster, origin, destination, objects, gap, pause_ms, .. } = report;
    let bytes = HumanBytes(report.bytes);
    let floor = report.floor.unwrap_or_default();
    let listed = |title: &str, items: &[String]| match items {
        [] => String::new(),
        _ => format!("\n{title}:\n  {}", items.join("\n  ")),
    };
    let exempt = listed("Aggregated APIs, to which the floor does not apply", &report.exempt_groups)
        + &listed("Resources in an etcd of their own, which stay behind", &report.exempt_resources);
    let way_back = match report.gap_back {
        Some(gap) => format!(
            "A move back would raise shard {origin} by about {gap} revisions, which takes about {}, and by one more for each later \
             write to the etcd of shard {destination}.",
            time_to_raise(gap)
        ),
        None => format!(
            "No move leads back to kine. `shardgate unseal {origin}` would return to the copy, without later changes."
        ),
    };
    match report.outcome {
        MoveOutcome::AlreadyThere => format!("Cluster {cluster} is already on shard {destination}."),
        MoveOutcome::Planned => format!(
            "Cluster {cluster} can move from shard {origin} to shard {destination}. Nothing was changed. A move would:\n  \
             1. Raise shard {destination} by {gap} revisions, to a floor of about {floor}.\n  \
             2. Copy and verify {objects} objects, {bytes}, and remove any others from shard {destination}.\n  \
             3. Hold the cluster's requests, seal shard {origin}, copy the last changes, and reopen it on shard {destination}.\n  \
             4. {}\n{way_back}{exempt}",
            match report.carries_watches {
                true =>
                    "Carry the open watches over, and put every key again, so that their clients learn the new versions.",
                false => "End every watch, so that each client lists again.",
            }
        ),
        MoveOutcome::Moved => format!(
            "Moved cluster {cluster} from shard {origin} to shard {destination}: {objects} objects, {bytes}, with a pause \
             of {pause_ms} ms. Its floor is {floor}. Shard {origin} is sealed, and keeps its old copy until `shardgate retire {origin}`.{exempt}{}",
            listed(
                "Keys that the destination's API server changed during the copy",
                &report.changed_by_destination
            )
        ),
    }
}

fn describe_on_kcp(report: &kcp::KcpMoveReport) -> String {
    let kcp::KcpMoveReport { cluster, origin, destination, objects, gap, pause_ms, .. } = report;
    match (report.outcome, &report.migration) {
        (MoveOutcome::AlreadyThere, _) => format!("Cluster {cluster} is already on shard {destination}."),
        (MoveOutcome::Planned, Some(name)) => {
            format!("LogicalClusterMigration {name} is moving cluster {cluster} to shard {destination}.")
        }
        (MoveOutcome::Planned, None) => format!(
            "Cluster {cluster} can move from shard {origin} to shard {destination}. Nothing was changed. A move would raise shard \
             {destination} by {gap} revisions, and have kcp copy the cluster while it is closed."
        ),
        (MoveOutcome::Moved, _) => format!(
            "Moved cluster {cluster} from shard {origin} to shard {destination}: {objects} objects, with a pause of {pause_ms} ms."
        ),
    }
}

pub(super) async fn run_raise(args: RaiseArgs) -> anyhow::Result<ExitCode> {
    let RaiseArgs { shard, above, rewrite, rate, config, output } = args;
    run_reported(output, async |stop| {
        let config = StorageConfig::load(&config)?;
        let raised = {
            let progress = Progress::new();
            mover::raise(
                &RaiseRequest { shard, above, rewrite, rate },
                &config,
                &|notice| show(&progress, notice),
                stop,
            )
            .await?
        };
        output.show(&raised, describe_raised).map(|()| ExitCode::SUCCESS)
    })
    .await
}

fn describe_raised(Raised { shard, floor, rewritten }: &Raised) -> String {
    match rewritten {
        Some(keys) => format!(
            "Shard {shard} has had {keys} keys put again, above revision {floor}. Finish with --floor {floor}."
        ),
        None => {
            format!("Shard {shard} is at revision {floor}. After a copy to it, finish with --floor {floor}.")
        }
    }
}
