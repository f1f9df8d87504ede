//! `shardgate replica`: lists and removes the registered replicas of a gate.

use api::ReplicaStatus;
use config::check_replica_name;

use super::{gate_flags::GateFlags, output};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List the registered replicas, and probe each
    List(GateFlags),
    /// Stop migrations from waiting for a replica that is gone for good
    ///
    /// Make sure that its process has ended. One that is only frozen or cut off may go on forwarding to the old
    /// shard, and those writes are lost.
    Remove {
        /// The replica's name
        name: String,
        /// Even if it still answers
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        remote: GateFlags,
    },
}

pub(super) async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::List(remote) => {
            remote.output.show(&remote.client()?.replicas().await?, |list| match list.items.as_slice() {
                [] => "No replicas. A gate has them with `state.kubernetes` in its config.".into(),
                items => table(items),
            })
        }
        Command::Remove { name, force, remote } => {
            check_replica_name(&name)?;
            let removed = remote.client()?.remove_replica(&name, force).await?;
            remote.output.show(&removed, |removed| format!("Removed replica {}.", removed.name))
        }
    }
}

pub(super) fn table(replicas: &[ReplicaStatus]) -> String {
    let rows = replicas.iter().map(|replica| {
        [
            format!("{}{}", replica.name, if replica.is_self { " (this)" } else { "" }),
            replica.advertise.escape_debug().to_string(),
            replica.version.escape_debug().to_string(),
            replica.acknowledged.to_string(),
            replica.draining.len().to_string(),
            replica.trouble().unwrap_or("ok").into(),
        ]
    });
    output::table(["REPLICA", "ADVERTISE", "VERSION", "REVISION", "DRAINING", "HEALTH"], rows)
}
