//! The checks before kcp is told to move a cluster. They change nothing.
//!
//! kcp itself checks none of this: it closes the cluster first, and would wait for ever for a nonexistent shard.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use api::GateStatus;
use serde_json::Value;
use tokio::time::{Instant, sleep};
use wire::{ClusterName, ShardName};

use super::{
    KcpMoveRequest,
    calls::{Kcp, KcpMigration},
    encryption,
};
use crate::{
    raise::{MIN_MARGIN, ensure_in_reach},
    storage::Storage,
};

/// How long after a migration a LogicalCluster may still name its old shard.
const SETTLING_TIME: Duration = Duration::from_secs(20);
const SETTLING_INTERVAL: Duration = Duration::from_millis(250);

pub(super) enum Found {
    /// An earlier run's move is complete.
    Arrived,
    /// kcp is moving the cluster to the destination.
    UnderWay(Box<KcpMigration>),
    Ready(Box<CheckedKcpMove>),
}

pub(super) struct CheckedKcpMove {
    pub(super) origin: String,
    /// The destination's etcd, if the config names it. `gap` is how many revisions it must be raised.
    pub(super) storage: Option<Storage>,
    pub(super) gap: i64,
    /// How long the origin's gate holds requests.
    pub(super) hold: Option<Duration>,
}

/// Finds the cluster, and checks that it can move. Adds to `warnings` even if a check fails.
pub(super) async fn check(
    request: &KcpMoveRequest,
    kcp: &Kcp,
    warnings: &mut Vec<String>,
) -> anyhow::Result<(ClusterName, Found)> {
    let destination = &request.destination;
    let shards = kcp.shards().await?;
    let shard =
        shards.iter().find(|shard| shard["metadata"]["name"] == destination.as_str()).with_context(|| {
            let names = Vec::from_iter(shards.iter().filter_map(|shard| shard["metadata"]["name"].as_str()));
            format!("kcp has no shard \"{destination}\", only {}", names.join(", "))
        })?;
    let (cluster, home) = tokio::try_join!(kcp.cluster_of(&request.workspace), kcp.cluster_of(&kcp.home))?;
    ensure!(
        cluster.as_str() != "root" && !cluster.is_shard_local(),
        "cluster \"{cluster}\" belongs to its shard and cannot move"
    );
    ensure!(
        cluster != home,
        "the LogicalClusterMigration would be in the workspace that it moves; point the kubeconfig at another workspace, such \
         as root"
    );
    let mut earlier = kcp.migrations_of(&cluster).await?;
    earlier.retain(|migration| !migration.has_failed());
    if let Some(under_way) = earlier.iter().find(|migration| migration.status.phase != "Completed") {
        ensure!(
            under_way.spec.destination_shard == destination.as_str(),
            "LogicalClusterMigration {:?} is moving the cluster to shard {:?}; wait for it to end",
            under_way.name(),
            under_way.spec.destination_shard
        );
        return Ok((cluster, Found::UnderWay(under_way.clone().into())));
    }
    let origin = origin_of(kcp, &cluster, earlier.last()).await?;
    if origin == destination.as_str() {
        let has_moved_there = earlier.last().is_some_and(|latest| latest.spec.destination_shard == origin);
        ensure!(
            has_moved_there,
            "cluster \"{cluster}\" is on shard \"{origin}\" already; name another destination"
        );
        return Ok((cluster, Found::Arrived));
    }
    if earlier.iter().any(|migration| migration.status.origin_shard == destination.as_str()) {
        warnings.push(format!(
            "the cluster has left shard \"{destination}\" before. Unless that shard's processes have been restarted since, kcp \
             will get stuck with the cluster closed, until they are"
        ));
    }

    let status = match &request.gate {
        Some(gate) => Some(gate.status().await?),
        None => None,
    };
    let hold = check_gate(status.as_ref(), &origin, destination, warnings)?;
    let direct = kcp.at(shard["spec"]["baseURL"].as_str().unwrap_or_default());
    check_ready(destination, shard, &direct, status.as_ref()).await?;
    if let Some(gate) = &request.gate {
        gate.get::<Option<String>>(&format!("/v1/gates/{destination}")).await?;
    }
    if !request.destination_can_decrypt {
        let own = shards.iter().find(|shard| shard["metadata"]["name"] == origin);
        let own = kcp.at(own.and_then(|shard| shard["spec"]["baseURL"].as_str()).unwrap_or_default());
        encryption::ensure_decryptable(request, &origin, [&own, &direct]).await?;
    }

    let revision = kcp.revision(&cluster).await?;
    let mut storage = None;
    let mut gap = 0;
    match request.config.as_ref().map(|config| config.kcp_etcd(destination)).transpose()?.flatten() {
        Some(access) => {
            let storage = storage.insert(Storage::connect(destination, access).await?);
            gap = (revision + MIN_MARGIN - storage.etcd.revision().await?).max(0);
            ensure_in_reach(storage, gap, revision + MIN_MARGIN)?;
        }
        None => match direct.revision("*").await {
            Ok(theirs) => warnings.extend((theirs < revision).then(|| behind(destination, theirs, revision))),
            Err(_) => warnings.push(format!(
                "this user may not list across shard \"{destination}\", so whether that is behind shows only after the move; \
                 name its etcd under kcp.gates, and it is raised"
            )),
        },
    }
    Ok((cluster, Found::Ready(CheckedKcpMove { origin, storage, gap, hold }.into())))
}

pub(super) fn behind(shard: &ShardName, theirs: i64, origins: i64) -> String {
    format!(
        "shard \"{shard}\" is at revision {theirs}, behind the origin's {origins}. Controllers that compare versions ignore \
         the moved objects until they are restarted; name its etcd under kcp.gates, and `move` raises it first"
    )
}

/// Finds the cluster's shard, waiting out a stale answer: told to move a cluster onto its own shard, kcp deletes it.
async fn origin_of(
    kcp: &Kcp,
    cluster: &ClusterName,
    latest: Option<&KcpMigration>,
) -> anyhow::Result<String> {
    let deadline = Instant::now() + SETTLING_TIME;
    loop {
        let shard = kcp.shard_of(cluster).await?;
        let Some(latest) = latest.filter(|latest| latest.status.origin_shard == shard) else {
            return Ok(shard);
        };
        ensure!(
            Instant::now() < deadline,
            "cluster \"{cluster}\" says that it is on shard {shard:?}, which LogicalClusterMigration {:?} has moved it from. If \
             it has moved back since, delete that object",
            latest.name()
        );
        sleep(SETTLING_INTERVAL).await;
    }
}

/// Checks that the gate is the origin's and follows kcp. Returns how long it can usefully hold requests.
fn check_gate(
    status: Option<&GateStatus>,
    origin: &str,
    destination: &ShardName,
    warnings: &mut Vec<String>,
) -> anyhow::Result<Option<Duration>> {
    let Some(status) = status else {
        warnings.push("without --config, the origin's gate is not drained first, so kcp may fail writes that are under way".into());
        return Ok(None);
    };
    let follower =
        status.follower.as_ref().context("the gate does not follow kcp; give its config a `kcp` section")?;
    ensure!(
        follower.shard == origin,
        "the cluster is on shard {origin:?}, and this is the gate of shard {:?}; give the config of the origin's gate, or correct \
         its kcp.shard",
        follower.shard
    );
    if let Some(problem) = &follower.problem {
        bail!("the gate cannot follow kcp, so it would not reopen the cluster: {problem}");
    }
    warnings.extend(follower.warnings.iter().cloned());
    let can_send_on = status.gates.iter().any(|gate| gate.name == *destination);
    let hold = Some(follower.hold).filter(|hold| can_send_on && !hold.is_zero());
    if hold.is_none() {
        warnings.push(format!("clients will see 503 during the move; set kcp.hold, and name the gate of shard \"{destination}\" under kcp.gates"));
    }
    Ok(Some(hold.unwrap_or_default()))
}

/// Probes the shard, since kcp has no condition for a running shard: through the origin's gate if `kcp.gates` lists the
/// shard, and otherwise directly.
async fn check_ready(
    name: &ShardName,
    shard: &Value,
    direct: &Kcp,
    status: Option<&GateStatus>,
) -> anyhow::Result<()> {
    ensure!(shard["metadata"]["deletionTimestamp"].is_null(), "shard \"{name}\" is being deleted");
    match status.iter().flat_map(|status| &status.gates).find(|gate| gate.name == *name) {
        Some(gate) => match &gate.problem {
            Some(problem) => bail!("shard \"{name}\" is not ready: its gate at {} {problem}", gate.url),
            None => Ok(()),
        },
        None => direct
            .ready()
            .await
            .with_context(|| format!("shard \"{name}\" is not ready, or cannot be reached from here")),
    }
}
