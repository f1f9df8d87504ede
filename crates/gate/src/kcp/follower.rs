//! Lists and watches kcp's LogicalClusterMigration objects, and sends the commands that make the state match them.
//!
//! Every replica follows, so that no event is missed when a replica dies. Each command carries the feed's position, and
//! the state machine refuses a command from a feed that may be behind the feed that wrote the record.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{anyhow, ensure};
use api::Owner;
use config::KcpSettings;
use futures_util::TryFutureExt;
use jiff::Timestamp;
use kube::{
    Api,
    api::{DynamicObject, ListParams},
};
use tokio::{
    sync::{Notify, mpsc::Receiver, watch},
    time::Instant,
};
use tokio_util::sync::CancellationToken;
use transport::{
    kube_client::{self, Remote},
    sync::lock,
};
use wire::ClusterName;

use super::{departures::Departures, object, relists, shards::GateFinder, view::View};
use crate::{
    feed::{Event, Feed, FeedItem, Health, MAX_OBJECTS, MAX_PENDING_ITEMS},
    migration::{
        ChangeError, Coordinator,
        state::{
            Action, Command, FeedPosition, KcpProgress, Migration, Observed, ObservedCluster, Precondition,
            Refusal,
        },
    },
    replicas::peers::Peers,
};

/// An object's UID and, if the object names a cluster, that cluster and the object's fields.
type Seen = (String, Option<(ClusterName, Observed)>);

/// A handle to the follower's background task.
pub(crate) struct Follower {
    pub(crate) health: Arc<Health>,
    pub(crate) departures: Arc<Departures>,
    /// The view and the state reflect every change that kcp's server had before this moment.
    pub(super) current_as_of: watch::Sender<Option<Instant>>,
    pub(crate) gates: GateFinder,
    list_again: Arc<Notify>,
    view: Arc<Mutex<View>>,
    reads_one_shard: bool,
}

impl Follower {
    pub(crate) fn spawn(
        settings: KcpSettings,
        coordinator: Arc<Coordinator>,
        peers: Option<Arc<Peers>>,
        stop: CancellationToken,
    ) -> Arc<Self> {
        let has_hash = settings.identity_hash.is_some();
        let reads_cache = settings.server.contains("/services/cache/");
        let advice = object::why_not_found(&settings.server, has_hash);
        let resource = object::resource(settings.identity_hash.as_deref());
        let gates = GateFinder::new(settings.kubeconfig.clone(), &settings.server);
        let api = Api::all_with(kube_client::client(Remote::new(Some(settings.kubeconfig))), &resource);
        let view = Arc::<Mutex<View>>::default();
        let list_again = Arc::<Notify>::default();
        let current_as_of = watch::Sender::default();
        let relisting =
            relists::relist_when_due(coordinator.clone(), view.clone(), current_as_of.subscribe());
        tokio::spawn(stop.clone().run_until_cancelled_owned(relisting));
        let departures = Arc::new(Departures::new(peers));
        let attempt = {
            let view = view.clone();
            let departures = departures.clone();
            let current_as_of = current_as_of.clone();
            move |health| {
                // Read before the list, so that the revision is older than anything that the feed sees.
                let revision = coordinator.revision();
                Attempt {
                    coordinator: coordinator.clone(),
                    view: view.clone(),
                    departures: departures.clone(),
                    current_as_of: current_as_of.clone(),
                    health,
                    feed_position: FeedPosition { version: None, later_than: revision },
                    noted: (revision, Instant::now()),
                    doubted: BTreeSet::new(),
                    commands: Vec::new(),
                }
            }
        };
        let asked = list_again.clone();
        let health = Health::supervise("cannot follow kcp's migrations", stop, move |health| {
            let read = |seen: DynamicObject| (object::uid(&seen).unwrap_or_default(), object::read(&seen));
            let attempt = attempt(health);
            let feed =
                Feed { api: api.clone(), selection: ListParams::default(), read, list_again: asked.clone() };
            feed.run(|items| attempt.follow(items)).map_err(move |error| match format!("{error:#}") {
                problem if problem.starts_with("cannot list: 404") => anyhow!("{problem}; {advice}"),
                _ => error,
            })
        });
        Arc::new(Self {
            health,
            departures,
            current_as_of,
            gates,
            list_again,
            view,
            reads_one_shard: has_hash && !reads_cache,
        })
    }

    /// Relists kcp's objects, in case the watch lags. Calls that overlap share one list.
    pub(super) fn list_again(&self) {
        self.list_again.notify_one();
    }

    /// The UIDs of the cluster's migrations that have not ended. An object without a phase counts, because kcp's cache
    /// server may lag.
    pub(super) fn unfinished(&self, cluster: &ClusterName) -> Vec<String> {
        let view = lock(&self.view);
        let unfinished = view
            .of(cluster)
            .filter(|object| matches!(object.progress, KcpProgress::Pending | KcpProgress::UnderWay));
        unfinished.map(|object| object.uid.clone()).collect()
    }

    /// Signs of a wrong configuration that do not make the follower fail.
    pub(crate) fn warnings(&self) -> Vec<String> {
        let is_blind = self.reads_one_shard && self.health.report().has_synced() && self.objects() == 0;
        let blind = "the follower sees no objects. With kcp.identityHash it reads only those stored on the shard that \
                     kcp.kubeconfig names, under that hash; check both, or name the cache server";
        self.departures.warnings().into_iter().chain(is_blind.then(|| blind.into())).collect()
    }

    pub(crate) fn objects(&self) -> usize {
        lock(&self.view).len()
    }

    pub(crate) fn needs(&self, record: &Migration, fence: Duration) -> bool {
        lock(&self.view).needs(record, fence, Timestamp::now())
    }
}

/// One run of the follower, from a list until the feed fails.
struct Attempt {
    coordinator: Arc<Coordinator>,
    view: Arc<Mutex<View>>,
    departures: Arc<Departures>,
    current_as_of: watch::Sender<Option<Instant>>,
    health: Arc<Health>,
    feed_position: FeedPosition,
    /// A revision of the state, and when it was read. Once the feed has passed that time, the revision is `later_than`.
    noted: (u64, Instant),
    /// Clusters whose command was refused because this feed may have been behind another replica's. They are retried.
    doubted: BTreeSet<ClusterName>,
    /// Pending commands. They are sent together, so that a burst of events costs few writes.
    commands: Vec<Command>,
}

impl Attempt {
    async fn follow(mut self, mut feed: Receiver<FeedItem<Seen>>) -> anyhow::Result<()> {
        let mut forced = self.coordinator.forced.subscribe();
        let mut items = Vec::new();
        let mut has_listed = false;
        loop {
            tokio::select! {
                // An operator may have reopened a cluster that kcp is still moving.
                Ok(()) = forced.changed(), if has_listed => self.reconcile_all(),
                count = feed.recv_many(&mut items, MAX_PENDING_ITEMS) => if count == 0 {
                    return Ok(());
                },
            }
            has_listed = true;
            for item in items.drain(..) {
                self.take(item).await?;
            }
            self.send().await?;
        }
    }

    async fn take(&mut self, FeedItem { event, version }: FeedItem<Seen>) -> anyhow::Result<()> {
        self.feed_position.version = version.parse().ok();
        match event {
            Event::Listed(listed) => {
                let mut view = View::default();
                listed
                    .into_iter()
                    .filter_map(|(_, seen)| seen)
                    .for_each(|(name, seen)| view.insert(name, seen));
                self.departures.note_list(&view);
                *lock(&self.view) = view;
                self.reconcile_all();
            }
            Event::Changed((uid, now)) => self.change(&uid, now)?,
            Event::Deleted((uid, last)) => {
                // Apply the last state first: the object may have completed in the write that deleted it.
                self.change(&uid, last)?;
                self.change(&uid, None)?;
                self.departures.note_deletion(&uid);
            }
            Event::Current { as_of, by_watch } => {
                if self.noted.1 <= as_of {
                    self.feed_position.later_than = self.noted.0;
                    self.noted = (self.coordinator.revision(), Instant::now());
                }
                let mut doubted = std::mem::take(&mut self.doubted);
                if self.coordinator.replicas.is_some() {
                    doubted.extend(self.disputed());
                }
                self.reconcile(doubted);
                self.send().await?;
                self.health.confirm(as_of, by_watch);
                self.current_as_of.send_replace(Some(as_of));
            }
        }
        lock(&self.view).feed_position = Some(self.feed_position);
        Ok(())
    }

    fn change(&mut self, uid: &str, now: Option<(ClusterName, Observed)>) -> anyhow::Result<()> {
        let mut view = lock(&self.view);
        let mut clusters = BTreeSet::from_iter(view.remove(uid));
        if let Some((cluster, observed)) = now {
            ensure!(view.len() < MAX_OBJECTS, "there are more than {MAX_OBJECTS} objects");
            clusters.insert(cluster.clone());
            view.insert(cluster, observed);
        }
        drop(view);
        self.reconcile(clusters);
        Ok(())
    }

    /// The clusters whose stored claims differ from this view. A lagging replica may have written those claims, and
    /// died before it caught up.
    fn disputed(&self) -> Vec<ClusterName> {
        let snapshot = self.coordinator.snapshot();
        let view = lock(&self.view);
        let records = snapshot.state.migrations.values().filter(|record| {
            let claims = record.kcp.iter().flat_map(|kcp| &kcp.claims).filter(|(_, claim)| !claim.is_deleted);
            let moving = view.of(&record.cluster).filter(|object| object.progress == KcpProgress::UnderWay);
            !claims.map(|(uid, _)| uid).eq(moving.map(|object| &object.uid))
        });
        records.map(|record| record.cluster.clone()).collect()
    }

    /// Reconciles every cluster in the view, and every closed cluster, whose objects may have been deleted meanwhile.
    fn reconcile_all(&mut self) {
        let snapshot = self.coordinator.snapshot();
        let closed = snapshot.state.closed();
        let clusters =
            closed.map(|record| &record.cluster).chain(lock(&self.view).clusters()).cloned().collect();
        self.reconcile(clusters);
    }

    fn reconcile(&mut self, clusters: BTreeSet<ClusterName>) {
        let view = lock(&self.view);
        // Clusters that must close go first, so that they do not wait behind a backlog of completions.
        let (moving, others): (Vec<_>, Vec<_>) = clusters
            .into_iter()
            .partition(|cluster| view.of(cluster).any(|object| object.progress == KcpProgress::UnderWay));
        let setup = self.coordinator.snapshot().setup.clone();
        let Some(kcp) = &setup.kcp else { return };
        let feed_position = self.coordinator.replicas.as_ref().map(|_| self.feed_position);
        for cluster in moving.into_iter().chain(others) {
            self.departures.check(&view, &cluster, &kcp.shard);
            let under_way = view.of(&cluster).filter(|object| object.progress == KcpProgress::UnderWay);
            let hold = under_way.filter_map(|object| Some(kcp.hold_for(object.destination.as_ref()?))).max();
            self.commands.push(Command {
                action: Action::Follow(ObservedCluster {
                    objects: view.of(&cluster).cloned().collect(),
                    hold: hold.unwrap_or_default(),
                    fence: setup.settings.fence,
                    feed_position,
                }),
                cluster: cluster.into(),
                owner: Owner::kcp(),
                precondition: Precondition::None,
            });
        }
    }

    async fn send(&mut self) -> anyhow::Result<()> {
        for commands in std::mem::take(&mut self.commands).chunks(MAX_PENDING_ITEMS) {
            let results = self.coordinator.execute_all(commands.into(), "the follower").await;
            for (command, result) in commands.iter().zip(results) {
                match result {
                    // `NotFound`: the objects call for no record, or the gate does not serve the cluster.
                    Ok(_) | Err(ChangeError::Refused(Refusal::NotFound(_))) => {}
                    Err(ChangeError::Refused(Refusal::PreconditionFailed(_))) => {
                        self.doubted.extend(command.cluster.as_name());
                    }
                    Err(error) => return Err(error.into()),
                }
            }
        }
        Ok(())
    }
}
