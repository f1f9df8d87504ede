//! `shardgate check`: validates a config without starting a gate.

use std::path::PathBuf;

use config::{Config, ShardConfig};
use serde_json::json;

use super::output::{self, Format};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The config. Nothing is contacted, bound or written
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// How to print the result
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

pub(super) fn run(args: &Args) -> anyhow::Result<()> {
    let Config { listen, admin, shards, topology, .. } = Config::load(&args.config)?;
    let clusters_on = |index: usize| {
        topology
            .clusters
            .iter()
            .filter(move |(_, cluster)| cluster.shard.0 == index)
            .map(|(name, _)| name.as_str())
    };
    let urls_of = |shard: &ShardConfig| Vec::from_iter(shard.origins().iter().map(ToString::to_string));
    let shards = shards.iter().enumerate();
    let described = shards.clone().map(|(index, shard)| {
        let clusters: Vec<_> = clusters_on(index).collect();
        let urls = urls_of(shard);
        json!({"name": shard.name, "kind": shard.kind, "url": urls[0], "urls": urls, "clusters": clusters})
    });
    let summary =
        json!({"listen": listen.address, "admin": admin.address, "shards": described.collect::<Vec<_>>()});
    args.output.show(&summary, |_| {
        let rows = shards.map(|(index, shard)| {
            let clusters = clusters_on(index).count().to_string();
            [shard.name.to_string(), shard.kind.to_string(), urls_of(shard).join(", "), clusters]
        });
        let table = output::table(["SHARD", "KIND", "URL", "DECLARED CLUSTERS"], rows);
        let file = args.config.display();
        format!(
            "{file} is valid. Clients connect to {}, operators to {}.\n\n{table}",
            listen.address, admin.address
        )
    })
}
