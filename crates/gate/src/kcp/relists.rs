//! The task that makes wildcard watchers list again, at the times that `migration::wildcards` decides.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use jiff::Timestamp;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use transport::sync::lock;

use super::view::View;
use crate::migration::{
    ActiveState, Coordinator,
    publish::relist_wildcards,
    state::KcpProgress,
    wildcards::{relist_for, relists},
};

/// The relist times of moves whose record a later move has replaced, perhaps before this process saw them end.
fn superseded_relists<'a>(
    view: &'a View,
    after: u64,
    active: &'a ActiveState,
) -> impl Iterator<Item = Timestamp> + 'a {
    active.state.migrations.changed_after(after).flat_map(move |record| {
        let latest = record
            .kcp
            .as_ref()
            .filter(|_| !record.phase.is_closed())
            .map(|kcp| (&kcp.origin, &kcp.destination));
        let earlier = view
            .of(&record.cluster)
            .filter(move |object| latest != Some((&object.origin, &object.destination)));
        earlier.filter_map(|object| match object.progress {
            KcpProgress::Completed(at) | KcpProgress::Aborted(at) => {
                relist_for(&active.setup, object.origin.as_ref(), object.destination.as_ref(), at?)
            }
            _ => None,
        })
    })
}

pub(super) async fn relist_when_due(
    coordinator: Arc<Coordinator>,
    view: Arc<Mutex<View>>,
    mut current: watch::Receiver<Option<Instant>>,
) {
    // `due` outlives each pass, because a record can be replaced before its relist is due.
    let mut published = coordinator.progress.subscribe();
    let mut due = BTreeSet::new();
    // The records up to this revision are in `due`.
    let mut searched = 0;
    loop {
        let active = coordinator.snapshot();
        let now = Timestamp::now();
        due.extend(relists(&active.state, searched, &active.setup));
        due.extend(superseded_relists(&lock(&view), searched, &active));
        searched = active.state.revision;
        due.retain(|at| Some(*at) > active.wildcards_relisted);
        if let Some(at) = due.range(..=now).next_back() {
            relist_wildcards(&coordinator, *at).await;
        }
        due.retain(|at| *at > now);
        let wait =
            due.first().map(|at| Duration::try_from(at.duration_since(Timestamp::now())).unwrap_or_default());
        tokio::select! {
            _ = published.changed() => {}
            // The view may know of more moves now, whether or not their records have changed.
            Ok(()) = current.changed() => searched = 0,
            () = sleep(wait.unwrap_or_default()), if wait.is_some() => {}
        }
    }
}
