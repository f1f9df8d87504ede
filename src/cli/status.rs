//! `shardgate status`: prints the state of a running gate.

use super::{output, remote::Remote, replica};
use crate::{
    admin::wire::{FollowerStatus, GateStatus, StoreStatus},
    kubernetes::ClusterName,
};

pub(super) async fn run(remote: &Remote) -> anyhow::Result<()> {
    remote.output.show(&remote.client()?.status().await?, describe)
}

fn describe(status: &GateStatus) -> String {
    let shards = status.shards.iter().map(|shard| (shard, shard.kind.to_string()));
    let rows = shards.chain(status.gates.iter().map(|gate| (gate, "gate".into()))).map(|(shard, kind)| {
        let health = shard.problem.clone().unwrap_or_else(|| "ok".into());
        [shard.name.to_string(), kind, shard.url.clone(), shard.connections.to_string(), health]
    });
    let names = |clusters: &[ClusterName]| match clusters {
        [] => "none".into(),
        some => some.iter().map(ClusterName::as_str).collect::<Vec<_>>().join(", "),
    };
    let replicas = match status.replicas.as_slice() {
        [] => String::new(),
        some => format!("\n\n{}", replica::table(some)),
    };
    format!(
        "{}{replicas}\n\nClosed clusters: {}\nFenced clusters: {}\nHeld requests:   {}\n\
         Open watches:    {}\nOther streams:   {}\nFaults:          {}\nVersion:         {}{}{}{}",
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
