//! Drain: a closed cluster is not ready to copy until every write admitted earlier has its answer.

use std::{sync::Arc, time::Duration};

use http::StatusCode;
use tokio::{sync::oneshot, time::sleep};

use super::{ChangeError, Coordinator};
use crate::{
    api::Status,
    message::{Decision, Response, status_response},
    state::{Action, Command, Migration, Phase, Precondition, Refusal},
    traffic::{Kind, Ticket},
};

/// How long a write is followed after its client has left. An API server gives up after 60 s.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(90);
const STORE_RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Sees a write through, even if its client leaves. A cancelled write may still commit, at a moment
/// that the gate would never learn.
pub(super) async fn see_through(
    write: impl Future<Output = Response> + Send + 'static,
    ticket: Arc<Ticket>,
) -> Response {
    let (mut sender, receiver) = oneshot::channel();
    tokio::spawn(async move {
        let abandoned = async {
            sender.closed().await;
            sleep(ORPHAN_TIMEOUT).await;
        };
        let response = tokio::select! {
            response = write => response,
            () = abandoned => return,
        };
        drop(ticket);
        let _ = sender.send(response);
    });
    receiver.await.unwrap_or_else(|_| {
        let message = "the gate lost track of the request, which the shard may or may not have processed";
        Decision::Failed.mark(status_response(&Status::new(StatusCode::BAD_GATEWAY, message)))
    })
}

impl Coordinator {
    /// Makes a published `Draining` record `Migrating` once its writes are done, unless it changes first.
    pub(super) async fn drain(self: Arc<Self>, draining: Arc<Migration>) {
        for write in self.entries_of(&draining.cluster, |entry| entry.kind == Kind::Write) {
            write.finished().await;
        }
        let command = Command {
            cluster: draining.cluster.clone().into(),
            owner: draining.owner.clone(),
            precondition: Precondition::ETags(vec![draining.etag()]),
            action: Action::Drained,
        };
        while let Err(ChangeError::Failed(_)) = self.execute(command.clone(), "the gate".into()).await {
            sleep(STORE_RETRY_INTERVAL).await;
        }
    }

    /// Waits until a migration that has been started is `Migrating`.
    pub(crate) async fn drained(
        &self,
        started: &Migration,
        limit: Duration,
    ) -> Result<Arc<Migration>, ChangeError> {
        let cluster = &started.cluster;
        let settled = async {
            loop {
                let changed = self.changed.notified();
                let current = self.snapshot().state.migrations.get(cluster).cloned();
                match current.filter(|current| current.started_at == started.started_at) {
                    Some(current) if current.phase == Phase::Draining => changed.await,
                    Some(current) if current.phase == Phase::Migrating => return Ok(current),
                    _ => {
                        let message =
                            format!("cluster \"{cluster}\" was reopened while it drained; do not copy it");
                        return Err(Refusal::Conflict(message).into());
                    }
                }
            }
        };
        tokio::time::timeout(limit, settled).await.unwrap_or_else(|_| {
            let writes = self.entries_of(cluster, |entry| entry.kind == Kind::Write).len();
            Err(ChangeError::StillDraining { cluster: cluster.clone(), writes, limit })
        })
    }
}
