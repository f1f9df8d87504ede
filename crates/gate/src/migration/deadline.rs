//! Aborts a migration that has passed its deadline.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::time::sleep;

use super::{
    Coordinator,
    barrier::{execute_on, while_current},
    state::{Action, Migration},
};

/// Starts a task that aborts `record` at its deadline, if it has one, unless the record changes first.
///
/// Every replica runs this task. The abort is stored like any other change, so a replica that cannot reach the store
/// keeps the cluster closed, and no replica aborts a migration that another has finished.
pub(super) fn watch(coordinator: &Arc<Coordinator>, record: &Arc<Migration>) {
    let Some(aborts_at) = record.aborts_at() else { return };
    let coordinator = coordinator.clone();
    let record = record.clone();
    tokio::spawn(async move {
        let abort = async {
            sleep(Duration::try_from(aborts_at.duration_since(Timestamp::now())).unwrap_or_default()).await;
            execute_on(&coordinator, &record, Action::Abort { force: false }, "its deadline").await;
        };
        while_current(&coordinator, &record, abort).await;
    });
}
