//! `shardgate status`: prints the state of a running gate.

use api::{FollowerStatus, GateStatus, StoreStatus};
use wire::ClusterName;

use super::{gate_flags::GateFlags, output, replica};

#[derive(clap::Args)]
pub(super) struct Args {
    /// Exit with 1 if anything is unhealthy: an API server, a cluster's place, a replica, the store, the follower or a reload
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    remote: GateFlags,
}

pub(super) async fn run(Args { check, remote }: &Args) -> anyhow::Result<()> {
    let status = remote.client()?.status().await?;
    let shown = remote.output.show(&status, describe);
    // Check this before returning `shown`, whose error for a closed pipe would count as success.
    let unhealthy = Vec::from_iter(status.problems().into_iter().map(|problem| problem.message));
    anyhow::ensure!(!check || unhealthy.is_empty(), "unhealthy: {}", unhealthy.join("; "));
    shown
}

fn describe(status: &GateStatus) -> String {
    let shards = status.shards.iter().map(|shard| (shard, shard.kind.to_string()));
    let rows =
        shards.chain(status.gates.iter().map(|gate| (gate, "gate".into()))).flat_map(|(shard, kind)| {
            shard.endpoints.iter().map(move |endpoint| {
                [
                    shard.name.to_string(),
                    kind.clone(),
                    endpoint.place(),
                    endpoint.connections.to_string(),
                    endpoint
                        .problem
                        .as_deref()
                        .unwrap_or(if shard.seal.is_some() { "sealed" } else { "ok" })
                        .into(),
                ]
            })
        });
    let names = |clusters: &[ClusterName]| match clusters {
        [] => "none".into(),
        some => some.iter().map(ClusterName::as_str).collect::<Vec<_>>().join(", "),
    };
    let replicas = match status.replicas.as_slice() {
        [] => String::new(),
        some => format!("\n\n{}", replica::table(some)),
    };
    let seals = status.shards.iter().filter_map(|shard| Some((&shard.name, shard.seal.as_ref()?)));
    let seals =
        String::from_iter(seals.map(|(name, seal)| format!("\nSealed:          shard \"{name}\" {seal}")));
    let routes = String::from_iter(
        status.routes.iter().map(|problem| format!("\nTo mend:         {}", problem.message)),
    );
    format!(
        "{}{replicas}\n\nClosed clusters: {}\nFenced clusters: {}\nHeld requests:   {}\n\
         Open watches:    {}\nOther streams:   {}\nFaults:          {}\nVersion:         {}{}{}{}{seals}{routes}",
        output::table(["SHARD", "KIND", "URL", "CONNECTIONS", "HEALTH"], rows),
        names(&status.closed_clusters),
        names(&status.fenced_clusters),
        status.held_requests,
        status.open_watches,
        status.open_streams,
        status.faults.map_or("not enabled".into(), |count| count.to_string()),
        status.version,
        status.store.as_ref().map(describe_store).unwrap_or_default(),
        String::from_iter(
            status.reload_problems.iter().map(|problem| format!("\nNot reloaded:    {problem}"))
        ),
        status.follower.as_ref().map(describe_follower).unwrap_or_default(),
    )
}

fn describe_store(store: &StoreStatus) -> String {
    let failing = store.tasks.iter().filter_map(|task| Some((&task.name, task.problem.as_ref()?)));
    let failing: String =
        failing.map(|(name, problem)| format!("\n  task {name} fails: {problem}")).collect();
    format!(
        "\nStore:           revision {}, at most {:.1}s behind{failing}",
        store.revision, store.behind_seconds
    )
}

fn describe_follower(follower: &FollowerStatus) -> String {
    let state = match follower.synced {
        true => {
            format!(
                "at most {:.1}s behind its server, with {} objects",
                follower.behind_seconds, follower.objects
            )
        }
        false => format!("has not reached kcp in {:.0}s", follower.behind_seconds),
    };
    let problem = follower.problem.as_ref().map(|problem| format!("; {problem}")).unwrap_or_default();
    let abandoned = follower.abandoned_clusters.iter().map(|cluster| {
        format!(
            "\n\nCluster {cluster} stays closed, because its LogicalClusterMigration was deleted on the way. Create that \
             object again, with the same name and spec, and kcp carries on. If the workspace is gone for good, run \
             `shardgate migration abort {cluster} --force`."
        )
    });
    let warnings = follower.warnings.iter().map(|warning| format!("\nWarning:         {warning}"));
    format!("\nFollower:        {state}{problem}{}", warnings.chain(abandoned).collect::<String>())
}
