//! Keeps a move clear of writes whose fate is unknown, which could commit on the origin after the copy.

use std::time::Duration;

use anyhow::ensure;
use tokio::time::{Instant, sleep};

use super::{Notice, Notify};
use crate::{
    admin::{client::Client, wire::Migration},
    kubernetes::ClusterName,
    migration::UnknownWrites,
};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const MAX_WAIT: Duration = Duration::from_secs(300);

/// Returns once no such write can commit any more. It calls `meanwhile` about twice a second.
pub(super) async fn wait_out(
    gate: &Client,
    cluster: &ClusterName,
    notify: Notify<'_>,
    mut meanwhile: impl AsyncFnMut() -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let (began, mut announced) = (Instant::now(), None);
    loop {
        let UnknownWrites { count, seconds_left } = gate.unknown_writes(cluster).await?;
        if seconds_left == 0.0 {
            return Ok(());
        }
        ensure!(
            began.elapsed() < MAX_WAIT,
            "for {MAX_WAIT:?}, writes to cluster \"{cluster}\" have kept timing out or losing their connection, and a copy \
             could miss them; `shardgate status` shows the origin's health"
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

/// Checks the answer to a start.
pub(super) fn ensure_none(closed: &Migration) -> anyhow::Result<()> {
    ensure!(
        closed.unknown_writes == 0,
        "while the cluster drained, writes ended without an answer, and may still commit on the origin: {}",
        closed.unknown_writes
    );
    Ok(())
}
