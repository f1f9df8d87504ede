//! Completes the report of a cluster that kcp has moved away, by asking the destination's gate which watchers are back.

use anyhow::{anyhow, bail};
use api::{AFTERMATH, Advice, Client, HistoryItem, MigrationReport, Phase};
use config::GateAdmin;
use jiff::{SignedDuration, Timestamp};
use tokio::{task::spawn_blocking, time::timeout};
use wire::{ShardName, text::printable};

use super::READ_TIMEOUT;

const MAX_ANSWER_BYTES: usize = 32 << 20;
const MAX_WARNING: usize = 500;
/// By how much the clocks of two gates may differ.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_secs(5);

/// Adds the watchers that have returned at `gate`, the gate of `shard`, or a warning if that gate cannot be asked.
pub(super) async fn add(report: &mut MigrationReport, shard: &ShardName, gate: &GateAdmin) {
    // Each of the two calls may wait `READ_TIMEOUT` for that gate's store.
    let limit = 3 * READ_TIMEOUT;
    let answer = timeout(limit, report_at(gate, &report.migration)).await;
    let problems = match answer.unwrap_or_else(|_| Err(anyhow!("no answer within {limit:?}"))) {
        Ok(theirs) => {
            report.add_arrivals(&theirs.watchers);
            theirs.warnings
        }
        Err(cause) => vec![format!("it cannot say who is back: {cause:#}")],
    };
    let shown = problems.iter().map(|problem| printable(problem.as_bytes(), MAX_WARNING));
    report.warnings.extend(shown.map(|problem| format!("the gate of shard {shard}: {problem}")));
}

/// Fetches the other gate's report of the same move.
async fn report_at(gate: &GateAdmin, ours: &HistoryItem) -> anyhow::Result<MigrationReport> {
    let gate = gate.clone();
    let (connector, token) = spawn_blocking(move || gate.read_files()).await??;
    let advice = Advice {
        address: "check its `admin` under kcp.gates",
        credential: "the token; check its `admin.tokenFile` under kcp.gates".into(),
    };
    let client = Client::new(connector, Some(token.into()), advice).reading_at_most(MAX_ANSWER_BYTES);
    let cluster = ours.cluster.clone().into();
    let history = client.history(Some(&cluster)).await?;
    let Some(item) = same_move(ours, &history.items, Timestamp::now()) else {
        let warnings = history.warnings.iter().map(|warning| format!("; {warning}"));
        bail!("its history does not have this move{}", String::from_iter(warnings));
    };
    Ok(client.report_by_id(&cluster, &item.id).await?)
}

/// Finds our move in another gate's history. The gates' timestamps differ, but both see the move end at about the same
/// time.
fn same_move<'a>(ours: &HistoryItem, theirs: &'a [HistoryItem], now: Timestamp) -> Option<&'a HistoryItem> {
    let end = |item: &HistoryItem| item.ended_at.unwrap_or(now);
    let alike = theirs.iter().filter(|item| {
        (&item.origin, &item.destination) == (&ours.origin, &ours.destination)
            && item.phase != Phase::Aborted
            && ours.started_at.duration_since(end(item)) < CLOCK_SKEW
            && item.started_at.duration_since(end(ours)) < AFTERMATH
    });
    alike.min_by_key(|item| end(item).duration_since(end(ours)).abs())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_same_move_is_found() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let item = |(phase, origin, started, ended): (&str, &str, i64, Option<i64>)| -> HistoryItem {
            let item = json!({
                "id": started.to_string(), "cluster": "team", "phase": phase, "owner": "kcp", "origin": origin, "destination": "b", "forced": false,
                "startedAt": at(started), "endedAt": ended.map(at), "pauseMs": 0, "requests": {"held": 0, "refused": 0, "expired": 0},
            });
            serde_json::from_value(item).unwrap()
        };
        let ours = item(("Completed", "a", 1000, Some(1010)));
        let same = ("Completed", "a", 1004, Some(1011));
        let later = ("Completed", "a", 1100, Some(1110));
        for (theirs, expected) in [
            (vec![later, same], Some("1004")),
            (vec![("Migrating", "a", 1004, None)], Some("1004")),
            (vec![("Completed", "c", 1004, Some(1011))], None),
            (vec![("Aborted", "a", 1004, Some(1011))], None),
            (vec![("Completed", "a", 900, Some(910))], None),
            (vec![("Completed", "a", 9000, Some(9010))], None),
        ] {
            let items = Vec::from_iter(theirs.iter().copied().map(item));
            assert_eq!(
                same_move(&ours, &items, at(1020)).map(|item| item.id.as_str()),
                expected,
                "{theirs:?}"
            );
        }
    }
}
