//! A replica's background tasks. Each returns at its first failure, and `Health::supervise` restarts it.

use std::{convert::Infallible, sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::error;

use super::{Others, roster::Roster, store::Objects};
use crate::{
    feed::{Event, Health},
    migration::{
        ChangeError, Coordinator, ending,
        state::{Action, Command, Migration},
    },
};

/// The average pause between tidying passes. Each pause is random, so that replicas seldom do the same work.
const TIDY_INTERVAL: Duration = Duration::from_secs(3);
/// How often a replica that is out of touch looks whether it is back. It is below the shortest `outOfTouchTimeout`.
const OUT_OF_TOUCH_INTERVAL: Duration = Duration::from_millis(250);
const MAX_FORGOTTEN_AT_ONCE: usize = 1024;

pub(super) async fn mirror_state(
    states: Objects,
    others: Arc<Others>,
    coordinator: Arc<Coordinator>,
    health: Arc<Health>,
) -> anyhow::Result<Infallible> {
    let feed = states.feed(Some(&states.gate));
    feed.run(|mut feed| async move {
        while let Some(items) = feed.recv().await {
            match items.event {
                Event::Changed(head) => {
                    let committer = coordinator.committer.lock().await;
                    let newer = others.store.lock().await.absorb(&coordinator.snapshot().state, head).await?;
                    committer.adopt(&coordinator, newer)?;
                }
                Event::Listed(_) | Event::Deleted(_) => coordinator.refresh().await?,
                Event::Current { as_of, by_watch } => {
                    // Read the head directly: in a watch, a head that was rolled back looks like a late event.
                    coordinator.refresh().await?;
                    health.confirm(as_of, by_watch);
                }
            }
        }
        Ok(())
    })
    .await
}

pub(super) async fn mirror_roster(roster: Arc<Roster>, health: Arc<Health>) -> anyhow::Result<Infallible> {
    let feed = roster.objects.feed(None);
    feed.run(|mut feed| async move {
        while let Some(items) = feed.recv().await {
            match items.event {
                Event::Listed(all) => roster.replace_seen(all.into_iter().map(Into::into).collect()).await?,
                Event::Changed(object) => roster.see_changed(object.into()),
                Event::Deleted(object) => roster.see_deleted(&object.into()),
                Event::Current { as_of, by_watch } => health.confirm(as_of, by_watch),
            }
        }
        Ok(())
    })
    .await
}

/// Ends every watch and tunnel when this replica loses touch, so that none goes silent on a shard that its cluster has
/// left. Their clients resume at another replica.
pub(super) async fn end_streams_when_out_of_touch(roster: Arc<Roster>, coordinator: Arc<Coordinator>) {
    let mut period = roster.contact.contact_period();
    loop {
        let soon = Instant::now() + OUT_OF_TOUCH_INTERVAL;
        sleep_until(roster.contact.period_end().filter(|_| period.is_some()).unwrap_or(soon)).await;
        let now = roster.contact.contact_period();
        if period.is_some() && now != period {
            error!("this replica is out of touch with its store, and serves no request until it is back");
            ending::end_all(&coordinator.traffic);
        }
        period = now;
    }
}

/// Deletes the records of ended migrations that no longer affect anything, and the members that have stopped, and folds
/// the store's head.
pub(super) struct Tidier {
    pub(super) coordinator: Arc<Coordinator>,
    pub(super) others: Arc<Others>,
    pub(super) is_needed: Box<dyn Fn(&Migration) -> bool + Send + Sync>,
    pub(super) keep_ended: Duration,
}

impl Tidier {
    pub(super) async fn run(self: Arc<Self>, health: Arc<Health>) -> anyhow::Result<Infallible> {
        loop {
            sleep(TIDY_INTERVAL.mul_f64(0.5 + fastrand::f64())).await;
            for result in self.coordinator.execute_all(self.spent(), "the gate").await {
                match result {
                    Ok(_) | Err(ChangeError::Refused(_)) => {}
                    Err(error) => return Err(error.into()),
                }
            }
            self.fold().await?;
            self.others.roster.forget_stopped().await?;
            health.confirm(Instant::now(), true);
        }
    }

    /// Moves the changes in the store's head into its pages, when due. Changes go on while the pages are written.
    async fn fold(&self) -> anyhow::Result<()> {
        let committer = self.coordinator.committer.lock().await;
        let due = self.others.store.lock().await.due_fold(&self.coordinator.snapshot().state);
        drop(committer);
        let Some(fold) = due else { return Ok(()) };
        let folded = fold.write().await?;
        let committer = self.coordinator.committer.lock().await;
        let stored =
            self.others.store.lock().await.end_fold(&self.coordinator.snapshot().state, folded).await?;
        drop(committer);
        fold.sweep(&stored).await
    }

    fn spent(&self) -> Vec<Command> {
        let snapshot = self.coordinator.snapshot();
        let now = Timestamp::now();
        let members = self.others.roster.members();
        // Keep every record while the configs differ: without a record, each replica routes by its own config.
        if members.windows(2).any(|pair| pair[0].registration.topology != pair[1].registration.topology) {
            return Vec::new();
        }
        let acknowledged =
            members.iter().map(|member| member.registration.acknowledged).min().unwrap_or_default();
        let settings = &snapshot.setup.settings;
        let is_spent = |record: &&Arc<Migration>| {
            let is_old =
                |ended: Timestamp| ended.checked_add(self.keep_ended).is_ok_and(|until| until <= now);
            record.ended_at.is_some_and(is_old)
                && record.revision <= acknowledged
                && record.fenced_until(settings, now).is_none()
                && snapshot.routes_alike_without(record)
                && !(self.is_needed)(record)
        };
        let spent = snapshot.state.migrations.values().filter(is_spent).take(MAX_FORGOTTEN_AT_ONCE);
        spent.map(|record| Command::if_unchanged(record, Action::Forget)).collect()
    }
}
