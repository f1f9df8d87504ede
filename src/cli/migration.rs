//! `shardgate migration`: starts, ends, lists, reports on and waits for the migrations of a running gate.

use std::{convert::Infallible, time::Duration};

use anyhow::{anyhow, bail};
use api::{CallError, Client, EndOptions, FloorOptions, MigrationStatus, Owner, Phase, StartRequest};
use jiff::Timestamp;
use tokio::time::{sleep, timeout};
use wire::{ShardName, WorkspacePath, duration, text::printable};

use super::{
    gate_flags::GateFlags,
    history::{describe_history, describe_report},
    output::{self, Progress, warn},
};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Close a cluster, and wait until its data can be copied
    Start(Start),
    /// Reopen a cluster on its destination
    Finish {
        #[command(flatten)]
        floor: FloorOptions,
        #[command(flatten)]
        end: End,
    },
    /// Reopen a cluster on its origin
    Abort(End),
    /// Show each cluster's latest migration
    List(GateFlags),
    /// Show what a cluster's latest migration did to requests and watchers
    Report {
        /// The cluster's name, or a workspace path that the gate can resolve
        cluster: WorkspacePath,
        /// Take the migration that many before the latest
        #[arg(long, value_name = "N", default_value_t = 0)]
        earlier: usize,
        /// Take the migration with this ID, as `history` lists it
        #[arg(long, conflicts_with = "earlier")]
        id: Option<String>,
        #[command(flatten)]
        remote: GateFlags,
    },
    /// List earlier migrations, with who began and ended each
    History {
        /// Only those of this cluster
        cluster: Option<WorkspacePath>,
        #[command(flatten)]
        remote: GateFlags,
    },
    /// Wait until a cluster's migration has ended, or is in some phase
    Wait(Wait),
}

#[derive(clap::Args)]
pub(super) struct Start {
    /// The cluster's name, or a workspace path that the gate can resolve
    cluster: WorkspacePath,
    /// The shard to move it to [default: it stays]
    #[arg(long, visible_alias = "to", value_name = "SHARD")]
    destination: Option<ShardName>,
    /// Who holds the migration [default: admin]
    #[arg(long, value_parser = |name: &str| Owner::try_from(name.to_owned()))]
    owner: Option<Owner>,
    /// A workspace path by which clients reach the cluster; may be repeated
    #[arg(long = "path", alias = "paths", value_name = "PATH", value_delimiter = ',')]
    paths: Vec<WorkspacePath>,
    /// Make requests wait this long for the cluster to reopen, instead of failing [default: the config's]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    hold: Option<Duration>,
    /// Expire older resourceVersions for this long after reopening [default: the config's]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    fence: Option<Duration>,
    /// Abort the migration if it has not ended after this long [default: never]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    deadline: Option<Duration>,
    /// Only if the cluster's latest migration has this revision
    #[arg(long, value_name = "REVISION")]
    if_match: Option<u64>,
    #[command(flatten)]
    remote: GateFlags,
}

#[derive(clap::Args)]
pub(super) struct End {
    /// The cluster's name, or a workspace path that the gate can resolve
    cluster: WorkspacePath,
    #[command(flatten)]
    options: EndOptions,
    #[command(flatten)]
    remote: GateFlags,
}

#[derive(clap::Args)]
pub(super) struct Wait {
    /// The cluster's name, or a workspace path that the gate can resolve
    cluster: WorkspacePath,
    /// The phase to wait for [default: Completed or Aborted]
    #[arg(long = "for", visible_alias = "phase", value_name = "PHASE", value_parser = parse_phase)]
    phase: Option<Phase>,
    /// Fail after this long, such as 5m [default: no limit]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    timeout: Option<Duration>,
    #[command(flatten)]
    remote: GateFlags,
}

fn parse_phase(text: &str) -> Result<Phase, String> {
    let known = Phase::ALL.into_iter().find(|phase| phase.to_string().eq_ignore_ascii_case(text));
    known.ok_or_else(|| format!("the phases are {:?}", Phase::ALL))
}

pub(super) async fn run(command: Command) -> anyhow::Result<()> {
    let (migration, remote) = match command {
        Command::Start(Start {
            cluster,
            destination,
            owner,
            paths,
            hold,
            fence,
            deadline,
            if_match,
            remote,
        }) => {
            let client = remote.client()?;
            let request = StartRequest {
                owner,
                destination,
                paths: Some(paths),
                hold,
                fence,
                deadline,
                keep_watches: false,
            };
            tokio::select! {
                started = client.start(&cluster, &request, if_match.into()) => (started?, remote),
                never = report_drain(&client, &cluster) => match never {},
            }
        }
        Command::Finish { end: End { cluster, options, remote }, floor } => {
            (remote.client()?.finish(&cluster, &options, &floor, &Default::default()).await?, remote)
        }
        Command::Abort(End { cluster, options, remote }) => {
            (remote.client()?.abort(&cluster, &options).await?, remote)
        }
        Command::Wait(Wait { cluster, phase, timeout, remote }) => {
            (wait(&remote.client()?, &cluster, phase, timeout).await?, remote)
        }
        Command::Report { cluster, earlier, id, remote } => {
            let client = remote.client()?;
            let report = match id {
                Some(id) => client.report_by_id(&cluster, &id).await?,
                None => client.report(&cluster, earlier).await?,
            };
            warn(&report.warnings);
            return remote.output.show(&report, |report| describe_report(report, usize::MAX));
        }
        Command::History { cluster, remote } => {
            let history = remote.client()?.history(cluster.as_ref()).await?;
            warn(&history.warnings);
            return remote.output.show(&history, |history| describe_history(history, cluster.as_ref()));
        }
        Command::List(remote) => {
            let list = remote.client()?.migrations().await?;
            warn(&list.warnings);
            return remote.output.show(&list, |list| match list.items.as_slice() {
                [] => "No migrations. Start one with `shardgate migration start CLUSTER`.".into(),
                items => table(items),
            });
        }
    };
    warn(&migration.warnings);
    remote.output.show(&migration, |migration| table(std::slice::from_ref(migration)))
}

/// Shows the number of outstanding writes during a drain. It prints nothing if `start` returns before the first poll.
async fn report_drain(client: &Client, cluster: &WorkspacePath) -> Infallible {
    let progress = Progress::new();
    loop {
        sleep(POLL_INTERVAL).await;
        progress.update(match client.migration(cluster).await {
            Ok(found) if found.phase.is_closed() => {
                format!("draining {cluster}: outstanding writes: {}", found.outstanding_writes)
            }
            _ => format!("closing {cluster}"),
        });
    }
}

async fn wait(
    client: &Client,
    cluster: &WorkspacePath,
    wanted: Option<Phase>,
    limit: Option<Duration>,
) -> anyhow::Result<MigrationStatus> {
    let goal = wanted.map_or("Completed or Aborted".into(), |phase| phase.to_string());
    let awaits_start = wanted.is_some_and(Phase::is_closed);
    let progress = Progress::new();
    let mut seen = None;
    let poll = async {
        loop {
            let state = match client.migration(cluster).await {
                Ok(found) if wanted.map_or(!found.phase.is_closed(), |phase| phase == found.phase) => {
                    return Ok(found);
                }
                // The Draining phase can begin and end between two polls.
                Ok(found) if wanted == Some(Phase::Draining) && found.phase.is_closed() => return Ok(found),
                Ok(found) if !awaits_start && !found.phase.is_closed() => {
                    bail!("the migration of {cluster} ended as {}, not {goal}", found.phase)
                }
                Ok(found) => format!("is {} (owner {:?})", found.phase, found.owner),
                Err(CallError::Refused(status)) if status.code == 404 && awaits_start => {
                    "has no migration".into()
                }
                // A gate that has answered before may be restarting.
                Err(CallError::Unreachable(_)) if seen.is_some() => {
                    "is behind a gate that does not answer".into()
                }
                Err(error) => return Err(error.into()),
            };
            progress.update(format!("{cluster} {state}; waiting for {goal}"));
            seen = Some(state);
            sleep(POLL_INTERVAL).await;
        }
    };
    let Some(limit) = limit else { return poll.await };
    let result = timeout(limit, poll).await;
    let state = seen.unwrap_or_else(|| "could not be read".into());
    result.map_err(|_| anyhow!("after {}, {cluster} {state}, not {goal}", duration::format(limit)))?
}

fn table(migrations: &[MigrationStatus]) -> String {
    let header = [
        "CLUSTER",
        "PHASE",
        "OWNER",
        "ORIGIN",
        "DESTINATION",
        "ROUTE",
        "WRITES",
        "HELD",
        "CLOSED FOR",
        "FENCED UNTIL",
        "FLOOR",
    ];
    let rows = migrations.iter().map(|migration| {
        let closed_for =
            migration.ended_at.unwrap_or_else(Timestamp::now).duration_since(migration.started_at);
        [
            migration.cluster.to_string(),
            migration.phase.to_string(),
            printable(migration.owner.as_bytes(), usize::MAX),
            migration.origin.to_string(),
            migration.destination.as_ref().map_or("-".into(), ToString::to_string),
            migration.route.to_string(),
            migration.outstanding_writes.to_string(),
            migration.held_requests.to_string(),
            match closed_for.as_secs() {
                ..60 => format!("{:.1}s", closed_for.as_secs_f64().max(0.0)),
                seconds => duration::format(Duration::from_secs(seconds.unsigned_abs())),
            },
            migration.fenced_until.map_or("-".into(), |until| format!("{until:.0}")),
            migration.floor.map_or("-".into(), |floor| floor.to_string()),
        ]
    });
    output::table(header, rows)
}
