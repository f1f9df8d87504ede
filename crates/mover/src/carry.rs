//! The mover's part in carrying watches: before the close it has the gate confirm them, and after the finish it brings their
//! clients' caches up to date.

use std::{cell::Cell, collections::BTreeSet, time::Duration};

use api::{CallError, Handover, RewriteState};
use futures_util::{StreamExt, stream};
use kube::discovery::ApiResource;
use serde_json::Value;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::{
    Notice,
    api_server::LISTS_AT_ONCE,
    changes::ChangeLog,
    end::MoveEnd,
    etcd::Write,
    keys::{self, SEAL_KEYS},
    rewrite::{Rewrite, Urgency},
    steps::Move,
    unless_stopped,
};

/// The gate waits four times as long for a report.
const REPORT_INTERVAL: Duration = Duration::from_secs(3);
const REFRESH_TIMEOUT: Duration = Duration::from_secs(10);

/// Brings the shard's watch caches to its present revision, so that they can send bookmarks. A consistent list does that.
/// If it fails, watches of resources that do not change are expired sooner or later.
async fn refresh_caches(shard: &MoveEnd, resources: impl Iterator<Item = &ApiResource> + Clone) {
    let lists =
        shard.servers.iter().flat_map(|server| resources.clone().map(move |resource| server.peek(resource)));
    let _ = timeout(REFRESH_TIMEOUT, stream::iter(lists).buffer_unordered(4 * LISTS_AT_ONCE).count()).await;
}

pub(super) fn plurals(resources: &[ApiResource]) -> BTreeSet<String> {
    resources.iter().map(|resource| resource.plural.clone()).collect()
}

impl Move<'_> {
    /// Has the gate prove that the open watches have had the origin's events up to `revision`. A watch for which that fails
    /// gets its proof after the finish.
    pub(super) async fn confirm_watches(&self, revision: i64) {
        if self.checked.carries {
            refresh_caches(self.origin, self.checked.resources.iter()).await;
            let _ = self.gate.client.confirm_watches(&self.request.cluster, revision.unsigned_abs()).await;
        }
    }

    /// Lets the origin give the proofs that the gate needs after the finish. A server sends a bookmark only if its cache is
    /// past the resource's last change. Call it after the permanent seal, which is a later revision.
    pub(super) async fn enable_proofs(&self, log: &ChangeLog) {
        if self.checked.carries {
            let changed =
                self.checked.resources.iter().filter(|resource| log.may_have_changed(&resource.plural));
            refresh_caches(self.origin, changed).await;
        }
    }

    /// Replaces what the carried watches' clients have from the origin. Returns the number of keys that it has put again.
    /// After an error, the gate has every client list again.
    pub(super) async fn update_caches(
        &self,
        handover: &Handover,
        urgency: &Urgency,
        stop: &CancellationToken,
    ) -> anyhow::Result<usize> {
        let destination = &self.destination.storage;
        (self.notify)(Notice::Step(format!(
            "putting every key of shard {} again, for the watchers",
            destination.shard
        )));
        let has_progressed = Cell::new(false);
        let shown = Cell::new(0);
        let on_progress = |count| {
            has_progressed.set(true);
            if shown.replace(count) != count {
                (self.notify)(Notice::Count(format!(
                    "putting again: {count} of about {} keys",
                    self.checked.size.objects
                )));
            }
        };
        let through = handover.destination_revision.cast_signed();
        let rewrite = Rewrite::new(destination, self.destination_lock, through, &on_progress).paced(urgency);
        let work = async {
            Ok(tokio::try_join!(rewrite, self.delete_uncopied(handover.origin_revision.cast_signed()))?.0)
        };
        // A mover that is stuck stays silent, so that clients do not wait for it.
        let reports = async {
            loop {
                sleep(REPORT_INTERVAL).await;
                if has_progressed.take()
                    && let Ok(Err(CallError::Refused(status))) =
                        timeout(REPORT_INTERVAL, self.gate.report_rewrite(RewriteState::Running)).await
                    && status.code < 500
                {
                    return CallError::Refused(status).into();
                }
            }
        };
        let rewritten = tokio::select! {
            rewritten = unless_stopped(stop, work) => rewritten,
            refusal = reports => Err(refusal),
        };
        let state = if rewritten.is_ok() { RewriteState::Done } else { RewriteState::Failed };
        let reported = self.gate.report_last(state).await;
        let count = rewritten.and_then(|count| reported.map(|()| count))?;
        stop.run_until_cancelled(refresh_caches(self.destination, self.checked.resources.iter())).await;
        Ok(count)
    }

    /// Gives watchers a `DELETED` event for each of the origin's own objects at `revision` that the destination lacks, by
    /// putting it there for a moment. The lock's lease removes it if the mover dies meanwhile.
    async fn delete_uncopied(&self, revision: i64) -> anyhow::Result<()> {
        let origin = &self.origin.storage;
        let lock = self.destination_lock;
        for range in keys::ranges_with_own_objects() {
            let mut scan = origin.scan(&range, Some(revision));
            while let Some(stored) = scan.next().await? {
                let Some(name) = origin.relative(&stored.key).filter(|name| keys::is_own(name)) else {
                    continue;
                };
                let key = self.destination.storage.absolute(name);
                let mut value = stored.value;
                if name == SEAL_KEYS[0].as_bytes() {
                    let mut harmless: Value = serde_json::from_slice(&value)?;
                    harmless["webhooks"] = Value::Null;
                    harmless["metadata"]["annotations"] = Value::Null;
                    value = harmless.to_string().into();
                }
                let put = Write::Put { key: key.clone(), value: value.clone(), lease: lock.lease.id };
                if lock.swap(key.clone(), None, vec![put]).await? {
                    lock.swap(key.clone(), Some(&value), vec![Write::Delete { key }]).await?;
                }
            }
        }
        Ok(())
    }
}
