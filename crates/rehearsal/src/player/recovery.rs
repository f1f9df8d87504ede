//! The wait for a client to recover, and to repeat the writes that were refused.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use tokio::time::{Instant, sleep};
use wire::Verb;

use super::Run;
use crate::{
    judge::{Finding, abandoned_write, refused_writes},
    layers::record::Exchange,
};

const POLL: Duration = Duration::from_millis(200);
/// The most refused writes that one poll checks against the cluster.
const MAX_REFUSED_WRITES: usize = 50;
const REFUSED_WRITES_POLL: Duration = Duration::from_millis(500);

impl Run<'_> {
    /// Returns false, and reports what is missing, if the client has not recovered within `limit`.
    pub(super) async fn recover(&self, limit: Duration) -> bool {
        let journal = self.journal;
        let deadline = Instant::now() + limit;
        loop {
            let mut pending = journal.unrecovered();
            pending
                .extend((!journal.lives().is_stable(journal.log.now())).then(|| "COMMAND to stay up".into()));
            if pending.is_empty() {
                return true;
            }
            if Instant::now() >= deadline {
                return !journal.judge_recovery(limit);
            }
            journal.doing(format!("waiting for {}", pending.join(", ")));
            sleep(POLL).await;
        }
    }

    /// Waits until the client has repeated every refused write and, with `--once`, has exited. At the `deadline`,
    /// reports the writes that are left.
    pub(super) async fn until_work_is_done(&self, deadline: Instant) {
        loop {
            let has_ended = self.command.has_ended();
            let abandoned = self.abandoned_writes().await;
            let is_ending = self.stage.context.is_once && !has_ended;
            if has_ended || (abandoned.is_empty() && !is_ending) || Instant::now() >= deadline {
                if is_ending {
                    self.journal.warn("COMMAND had not ended when the time to recover was over".into());
                }
                return self.journal.report(abandoned);
            }
            self.journal.doing(
                if is_ending { "waiting for COMMAND to end" } else { "waiting for refused writes" }.into(),
            );
            sleep(REFUSED_WRITES_POLL).await;
        }
    }

    pub(super) async fn abandoned_writes(&self) -> Vec<Finding> {
        let suspects: Vec<_> = self.journal.log.with_exchanges(|exchanges| {
            refused_writes(exchanges)
                .iter()
                .take(MAX_REFUSED_WRITES)
                .filter_map(|all| abandoned_write(all))
                .collect()
        });
        let mut abandoned = Vec::new();
        for finding in suspects {
            if let Some(last) = finding.evidence.last()
                && self.is_moot(last).await != Some(true)
            {
                abandoned.push(finding);
            }
        }
        abandoned
    }

    /// Whether another client has since written or deleted the object of a refused write. `None` if that is unknown.
    async fn is_moot(&self, refused: &Exchange) -> Option<bool> {
        let target =
            Some(&refused.target).filter(|target| !target.name.is_empty() && target.workspace.is_empty())?;
        let cluster = self.stage.clusters.iter().find(|cluster| cluster.name == target.cluster)?;
        let resource = cluster.resource(&target.resource).await.ok()??;
        let object =
            cluster.object(&cluster.path_of(&resource, Some(&target.namespace), &target.name)).await.ok()?;
        if refused.verb == Verb::Create && target.subresource.is_empty() {
            return Some(object.is_some());
        }
        let Some(object) = object else { return Some(true) };
        if refused.verb == Verb::Delete {
            return Some(object["metadata"]["deletionTimestamp"].is_string());
        }
        let refused_at =
            Timestamp::now() - SignedDuration::try_from(self.journal.log.now() - refused.began).ok()?;
        let writes = object["metadata"]["managedFields"].as_array()?.iter();
        Some(
            writes
                .filter_map(|write| write["time"].as_str()?.parse::<Timestamp>().ok())
                .any(|at| at > refused_at),
        )
    }
}
