//! Acts for a mover that has fallen silent: aborts a migration at its deadline, or gives up the rewrite after a handover.

use std::{sync::Arc, time::Duration};

use api::RewriteState;
use jiff::Timestamp;
use tokio::time::sleep;

use super::{
    Coordinator,
    barrier::{execute_on, while_current},
    state::{Action, Migration},
};

/// Starts a task that acts at the deadline of `record`, if it has one, unless the record changes first.
///
/// Every replica runs this task. The abort is stored like any other change, so a replica that cannot reach the store
/// keeps the cluster closed, and no replica aborts a migration that another has finished.
pub(super) fn watch(coordinator: &Arc<Coordinator>, record: &Arc<Migration>) {
    let (deadline, action) = match (record.aborts_at(), record.relists_at()) {
        (Some(deadline), _) => (deadline, Action::Abort { force: false }),
        (_, Some(deadline)) => (deadline, Action::Rewrite(RewriteState::Failed)),
        _ => return,
    };
    let coordinator = coordinator.clone();
    let record = record.clone();
    tokio::spawn(async move {
        let act = async {
            sleep(Duration::try_from(deadline.duration_since(Timestamp::now())).unwrap_or_default()).await;
            execute_on(&coordinator, &record, action, "its deadline").await;
        };
        while_current(&coordinator, &record, act).await;
    });
}
