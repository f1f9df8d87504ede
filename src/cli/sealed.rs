//! `shardgate unseal` and `shardgate retire`.

use std::{process::ExitCode, time::Duration};

use anyhow::Context;
use config::StorageConfig;
use mover::sealed::{self, Retired, UnsealOutcome, UnsealRequest, Unsealed};
use wire::{ShardName, duration};

use super::{
    gate_flags::GateFlags,
    mover::{run_reported, show},
    output::Progress,
};

const CONFIG_HELP: &str = "The gate's config, with `etcd` and `lookupKubeconfig` for the shards";

#[derive(clap::Args)]
#[command(mut_arg("config", |config| config.required(true).help(CONFIG_HELP)))]
pub(super) struct UnsealArgs {
    /// The shard that holds the sealed copy
    shard: ShardName,
    /// Go back even though the cluster's present shard is serving, and lose its changes
    #[arg(long)]
    force: bool,
    /// The highest revision that the lost shard can have reached [default: an estimate]
    #[arg(long, value_name = "REVISION", value_parser = clap::value_parser!(i64).range(0..))]
    above: Option<i64>,
    /// Check, say how old the copy is, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    remote: GateFlags,
}

#[derive(clap::Args)]
#[command(mut_arg("config", |config| config.required(true).help(CONFIG_HELP)))]
pub(super) struct RetireArgs {
    /// The shard that holds the sealed copy
    shard: ShardName,
    #[command(flatten)]
    remote: GateFlags,
}

fn load(remote: &GateFlags) -> anyhow::Result<StorageConfig> {
    StorageConfig::load(remote.config.as_deref().context("give --config")?)
}

pub(super) async fn unseal(
    UnsealArgs { shard, force, above, dry_run, remote }: UnsealArgs,
) -> anyhow::Result<ExitCode> {
    let request = UnsealRequest { shard, dry_run, force, above };
    run_reported(remote.output, async |stop| {
        let unsealed = {
            let progress = Progress::new();
            sealed::unseal(
                &request,
                &load(&remote)?,
                &remote.client()?,
                &|notice| show(&progress, notice),
                stop,
            )
            .await?
        };
        remote.output.show(&unsealed, describe_unsealed).map(|()| ExitCode::SUCCESS)
    })
    .await
}

fn describe_unsealed(
    Unsealed { outcome, shard, cluster, copy_from, age_seconds, floor, .. }: &Unsealed,
) -> String {
    let age = duration::format(Duration::from_secs(*age_seconds));
    match (outcome, floor) {
        (UnsealOutcome::Planned, None) => {
            format!("Shard {shard} has the seal of a move that has not finished. Nothing was changed.")
        }
        (UnsealOutcome::Unsealed, None) => {
            format!("Lifted the seal that an unfinished move had left on shard {shard}.")
        }
        (UnsealOutcome::Planned, Some(floor)) => format!(
            "Cluster {cluster} can go back to its copy on shard {shard}, which is from {copy_from:.0}, {age} ago, with a floor of \
             about {floor}. Nothing was changed."
        ),
        (UnsealOutcome::Unsealed, Some(floor)) => format!(
            "Cluster {cluster} is back on shard {shard}, as it was at {copy_from:.0}, {age} ago. Its floor is {floor}. Set \
             `shard: {shard}` for it under `clusters` in the gate's config."
        ),
    }
}

pub(super) async fn retire(RetireArgs { shard, remote }: RetireArgs) -> anyhow::Result<ExitCode> {
    run_reported(remote.output, async |stop| {
        let retired = {
            let progress = Progress::new();
            sealed::retire(
                &shard,
                &load(&remote)?,
                &remote.client()?,
                &|notice| show(&progress, notice),
                stop,
            )
            .await?
        };
        remote.output.show(&retired, describe_retired).map(|()| ExitCode::SUCCESS)
    })
    .await
}

fn describe_retired(Retired { shard, cluster, destination, deleted, late_writes }: &Retired) -> String {
    let late = match late_writes.as_slice() {
        [] => String::new(),
        late => format!("\nWrites that only this copy had:\n  {}", late.join("\n  ")),
    };
    format!(
        "Deleted {deleted} objects from shard {shard}, which stays sealed. Cluster {cluster} is on shard {destination}.{late}"
    )
}
