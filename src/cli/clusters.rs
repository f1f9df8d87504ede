//! `shardgate clusters`: lists where each cluster lives.

use api::{ClusterList, ClusterQuery, listed};

use super::{gate_flags::GateFlags, output};

#[derive(clap::Args)]
pub(super) struct Args {
    /// Only clusters with this text in their name, a workspace path or a host
    find: Option<String>,
    /// Only clusters on this shard
    #[arg(long)]
    shard: Option<String>,
    #[command(flatten)]
    remote: GateFlags,
}

pub(super) async fn run(Args { find, shard, remote }: Args) -> anyhow::Result<()> {
    let query = ClusterQuery {
        find: find.unwrap_or_default(),
        shard: shard.unwrap_or_default(),
        ..Default::default()
    };
    let list = remote.client()?.clusters(query).await?;
    output::warn(&list.warnings);
    remote.output.show(&list, describe)?;
    if let Some(shard) = &list.default_shard {
        output::note(format_args!(
            "Any cluster that is not declared, and has not moved, goes to shard {shard}."
        ));
    }
    Ok(())
}

fn describe(list: &ClusterList) -> String {
    if list.items.is_empty() {
        return "The gate knows no such cluster.".into();
    }
    let rows = list.items.iter().map(|cluster| {
        [
            cluster.name.to_string(),
            cluster.shard.to_string(),
            cluster.state.to_string(),
            listed(&cluster.paths),
            listed(&cluster.hosts),
        ]
    });
    output::table(["CLUSTER", "SHARD", "STATE", "PATHS", "HOSTS"], rows)
}
