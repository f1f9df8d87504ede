//! Warns which clients a move will hurt, and reports afterwards whether they reconnected. Neither can fail the move.

use std::time::Duration;

use api::{Client, MigrationReport, MoveKind};
use jiff::Timestamp;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use wire::ClusterName;

use crate::{Notice, Notify};

const MAX_WARNINGS: usize = 20;
/// For how long after the reopening a move waits for its watchers. The slowest library in `docs/figures.md` takes 5 s.
const WATCHER_WAIT: Duration = Duration::from_secs(6);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Shows and returns the gate's warnings about the cluster's clients, for a kind of move with its longest pause.
pub(super) async fn warn(
    gate: &Client,
    cluster: &ClusterName,
    planned: (MoveKind, Option<Duration>),
    notify: Notify<'_>,
    stop: &CancellationToken,
) -> Vec<String> {
    let warnings = stop.run_until_cancelled(warnings(gate, cluster, planned)).await.unwrap_or_default();
    warnings.iter().for_each(|warning| notify(Notice::Warning(warning.clone())));
    warnings
}

async fn warnings(
    gate: &Client,
    cluster: &ClusterName,
    (kind, max_pause): (MoveKind, Option<Duration>),
) -> Vec<String> {
    let list = match gate.clients_in_a_move(&cluster.clone().into(), kind, max_pause).await {
        Ok(list) => list,
        Err(error) => {
            return vec![format!("the gate cannot say which clients the move will hurt: {error:#}")];
        }
    };
    let each = list.items.iter().flat_map(|client| {
        client.warnings.iter().map(move |warning| format!("client {}: {warning}", client.name))
    });
    let mut warnings = Vec::from_iter(each);
    warnings.dedup();
    let more = warnings.drain(MAX_WARNINGS.min(warnings.len())..).count();
    warnings.extend(
        (more > 0).then(|| format!("and {more} more about clients; see `shardgate clients {cluster}`")),
    );
    warnings.extend(list.warnings);
    warnings
}

/// The gate's report of the move that has just ended, once its watchers are back or `WATCHER_WAIT` has passed.
pub(super) async fn report(
    gate: &Client,
    cluster: &ClusterName,
    notify: Notify<'_>,
    stop: &CancellationToken,
) -> Option<MigrationReport> {
    let path = cluster.clone().into();
    let began = Instant::now();
    let mut latest = None;
    let poll = async {
        loop {
            let report = match gate.report(&path, 0).await {
                Ok(report) => latest.insert(report),
                Err(error) => {
                    return notify(Notice::Warning(format!(
                        "the gate gave no report of the move: {error:#}"
                    )));
                }
            };
            // On kcp, the gate may not have heard of the end yet.
            let is_settled = report.migration.ended_at.is_some_and(|ended| {
                let has_had_time =
                    ended.checked_add(WATCHER_WAIT).is_ok_and(|until| until < Timestamp::now());
                has_had_time
                    || report.watchers_return_at.is_some()
                    || report.watchers.iter().all(|watcher| watcher.back_after_ms.is_some())
            });
            if is_settled || began.elapsed() > WATCHER_WAIT {
                return;
            }
            notify(Notice::Step("waiting for the watchers to come back".into()));
            sleep(POLL_INTERVAL).await;
        }
    };
    stop.run_until_cancelled(poll).await;
    latest
}
