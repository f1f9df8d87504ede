//! Completes the report of a cluster that kcp has moved away. Its watchers return at the destination's gate, so this
//! gate asks that one.

use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use http::{StatusCode, header::AUTHORIZATION};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::{
    READ_TIMEOUT,
    report::{HistoryItem, HistoryList, MigrationReport},
};
use crate::{
    config::GateAdmin,
    http::{Body, read_body},
    kubernetes::ShardName,
    migration::history::AFTERMATH,
    upstream::{ConnectionClass, Pool},
    util::{
        secret::{Token, authorization},
        text::printable,
    },
};

const MAX_ANSWER_BYTES: usize = 32 << 20;
const MAX_WARNING: usize = 500;

/// Adds the watchers' returns at `gate`, the gate of `shard`, or else a warning that says why they are missing.
pub(super) async fn add(report: &mut MigrationReport, shard: &ShardName, gate: &GateAdmin) {
    // Each of the two calls may wait `READ_TIMEOUT` for that gate's store.
    let limit = 3 * READ_TIMEOUT;
    let answer = timeout(limit, report_at(gate, &report.migration)).await;
    let problems = match answer.unwrap_or_else(|_| Err(anyhow!("no answer within {limit:?}"))) {
        Ok(theirs) => {
            report.add_arrivals(&theirs.watchers);
            theirs.warnings
        }
        Err(cause) => {
            vec![format!("it cannot be asked who is back: {cause:#}; check its `admin` under kcp.gates")]
        }
    };
    let shown = problems.iter().map(|problem| printable(problem.as_bytes(), MAX_WARNING));
    report.warnings.extend(shown.map(|problem| format!("the gate of shard {shard}: {problem}")));
}

/// That gate's report of the same move.
async fn report_at(gate: &GateAdmin, ours: &HistoryItem) -> anyhow::Result<MigrationReport> {
    let (connector, token) = gate.read_files()?;
    let (pool, path) = (Arc::new(Pool::new(connector)), format!("/v1/clusters/{}", ours.cluster));
    let history: HistoryList = get(&pool, &token, &format!("{path}/history")).await?;
    // Each gate has its own times for a move, but both hear of its end at about the same moment.
    let end = |item: &HistoryItem| item.ended_at.unwrap_or_else(Timestamp::now);
    let distance = |item: &HistoryItem| end(item).duration_since(end(ours)).abs();
    let alike = history.items.iter().enumerate().filter(|(_, item)| {
        item.origin == ours.origin && item.destination == ours.destination && distance(item) < AFTERMATH
    });
    let (earlier, item) =
        alike.min_by_key(|(_, item)| distance(item)).context("its history does not have this move")?;
    let report: MigrationReport = get(&pool, &token, &format!("{path}/report?earlier={earlier}")).await?;
    ensure!(report.migration.started_at == item.started_at, "another migration began meanwhile");
    Ok(report)
}

async fn get<T: DeserializeOwned>(pool: &Arc<Pool>, token: &Token, target: &str) -> anyhow::Result<T> {
    let (url, request) = (pool.origin(), http::Request::get(target));
    let mut request =
        request.header(AUTHORIZATION, authorization("Bearer", token.expose())?).body(Body::empty())?;
    let response = pool
        .send(&mut request, ConnectionClass::Exclusive)
        .await
        .map_err(|error| anyhow!("{url} {error}"))?;
    ensure!(response.status() == StatusCode::OK, "{url} answers {}", response.status());
    let body = read_body(response.into_body(), MAX_ANSWER_BYTES).await.map_err(anyhow::Error::from_boxed)?;
    serde_json::from_slice(&body).with_context(|| format!("{url} does not answer as an admin API does"))
}
