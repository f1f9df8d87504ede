//! Guards a move against writes that ended without an answer, and could still commit on the origin after the copy.

use std::time::Duration;

use anyhow::ensure;
use api::{Client, UnknownWrites};
use tokio::time::{Instant, sleep};
use wire::ClusterName;

use crate::{Notice, Notify};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const MAX_WAIT: Duration = Duration::from_secs(300);

/// Waits until no unanswered write can still commit, and calls `meanwhile` about twice a second.
pub(super) async fn wait_out(
    gate: &Client,
    cluster: &ClusterName,
    notify: Notify<'_>,
    mut meanwhile: impl AsyncFnMut() -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let began = Instant::now();
    let mut announced = None;
    loop {
        let UnknownWrites { count, seconds_left, silent_replicas } = gate.unknown_writes(cluster).await?;
        if seconds_left == 0.0 && silent_replicas == 0 {
            return Ok(());
        }
        ensure!(
            began.elapsed() < MAX_WAIT,
            "for {MAX_WAIT:?}, writes to cluster \"{cluster}\" have kept timing out or losing their connection, or a \
             replica has not answered, so a copy could miss some; `shardgate status` shows the origin and the replicas"
        );
        if announced.is_none_or(|earlier| seconds_left > earlier) {
            let cause = match count {
                0 => "a replica may have vanished".into(),
                _ => format!("writes without an answer may still commit: {count}"),
            };
            notify(Notice::Step(format!(
                "waiting {:.0}s with the cluster open, because {cause}",
                seconds_left.ceil()
            )));
        }
        announced = Some(seconds_left);
        meanwhile().await?;
        sleep(POLL_INTERVAL).await;
    }
}

/// Fails if an unanswered write may still commit. Call it once the cluster has drained.
pub(super) async fn ensure_none(gate: &Client, cluster: &ClusterName) -> anyhow::Result<()> {
    let UnknownWrites { count, silent_replicas, .. } = gate.unknown_writes(cluster).await?;
    ensure!(
        count == 0,
        "while the cluster drained, writes ended without an answer, and may still commit on the origin: {count}"
    );
    ensure!(
        silent_replicas == 0,
        "a replica could not be asked for writes that may still commit on the origin"
    );
    Ok(())
}
