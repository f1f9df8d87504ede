//! Keeps the state where the objects stand, and keeps itself running.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use anyhow::{anyhow, ensure};
use http_body_util::BodyExt;
use kube::{Api, api::DynamicObject};
use tokio::{sync::mpsc, time::sleep};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::warn;

use super::{
    Health,
    feed::{self, MAX_OBJECTS, News},
    object,
};
use crate::{
    api::ClusterName,
    message::{Body, BoxError},
    migration::{ChangeError, Coordinator},
    state::{Action, Command, Observed, Owner, Precondition, Progress, Refusal, Sighting},
    throttle::Throttle,
    upstream::Remote,
};

const FIRST_PAUSE: Duration = Duration::from_millis(200);
/// Low, because a cluster may be moving all the while.
const MAX_PAUSE: Duration = Duration::from_secs(4);
const MAX_PENDING_NEWS: usize = 256;

/// The `kcp` section of the config.
pub(crate) struct Settings {
    pub(crate) remote: Remote,
    pub(crate) identity_hash: Option<String>,
}

#[derive(Clone)]
struct Follower {
    api: Api<DynamicObject>,
    coordinator: Arc<Coordinator>,
    fence: Duration,
    health: Arc<Health>,
    /// Cancelled by an attempt once a watch has run its whole time.
    was_healthy: CancellationToken,
}

/// Follows until `stop`.
pub(crate) fn spawn(
    settings: Settings,
    coordinator: Arc<Coordinator>,
    fence: Duration,
    stop: CancellationToken,
) -> Arc<Health> {
    let remote = Arc::new(settings.remote);
    let transport = tower::service_fn(move |request: http::Request<kube::client::Body>| {
        let remote = remote.clone();
        async move {
            let response = remote.send(request.map(Body::new)).await.map_err(|error| format!("{error:#}"))?;
            // kube takes some errors, by their words, for a clean end.
            Ok::<_, BoxError>(
                response.map(|body| body.map_err(|_| std::io::Error::other("the stream broke"))),
            )
        }
    });
    let api =
        Api::all_with(kube::Client::new(transport, ""), &object::resource(settings.identity_hash.as_deref()));
    let health = Arc::new(Health::new());
    let follower =
        Follower { api, coordinator, fence, health: health.clone(), was_healthy: CancellationToken::new() };
    tokio::spawn(stop.run_until_cancelled_owned(follower.supervise()));
    health
}

#[derive(Default)]
struct Objects {
    /// And then by UID.
    by_cluster: HashMap<ClusterName, BTreeMap<String, Observed>>,
    /// The cluster of each UID.
    homes: HashMap<String, ClusterName>,
}

impl Objects {
    fn insert(&mut self, cluster: ClusterName, observed: Observed) {
        self.homes.insert(observed.uid.clone(), cluster.clone());
        self.by_cluster.entry(cluster).or_default().insert(observed.uid.clone(), observed);
    }

    /// Returns the cluster that it named.
    fn remove(&mut self, uid: &str) -> Option<ClusterName> {
        let cluster = self.homes.remove(uid)?;
        let others = self.by_cluster.get_mut(&cluster)?;
        others.remove(uid);
        if others.is_empty() {
            self.by_cluster.remove(&cluster);
        }
        Some(cluster)
    }
}

impl Follower {
    /// Each attempt is a task with nothing from the last, so a panic too costs only a pause and a list.
    async fn supervise(mut self) {
        let (mut pause, complaints) = (FIRST_PAUSE, Throttle::default());
        loop {
            self.was_healthy = CancellationToken::new();
            let attempt = AbortOnDropHandle::new(tokio::spawn(self.clone().attempt())).await;
            let Err(error) = attempt.unwrap_or_else(|panic| Err(anyhow!(panic)));
            let problem = format!("{error:#}");
            if complaints.is_due() {
                warn!(problem, behind = ?self.health.behind(), "cannot follow kcp's migrations; trying again");
            }
            self.health.fail(problem);
            pause = if self.was_healthy.is_cancelled() { FIRST_PAUSE } else { MAX_PAUSE.min(pause * 2) };
            sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        }
    }

    async fn attempt(self) -> anyhow::Result<Infallible> {
        let (sender, receiver) = mpsc::channel(MAX_PENDING_NEWS);
        // What the feed sent before it failed is still applied.
        let (fed, applied) = tokio::join!(feed::run(self.api.clone(), sender), self.apply(receiver));
        applied.and(fed)
    }

    async fn apply(&self, mut news: mpsc::Receiver<News>) -> anyhow::Result<()> {
        let Some(News::Listed(listed)) = news.recv().await else { return Ok(()) };
        let (mut objects, mut forced) = (Objects::default(), self.coordinator.forced.subscribe());
        listed.into_iter().for_each(|(cluster, observed)| objects.insert(cluster, observed));
        self.reconcile_all(&objects).await?;
        loop {
            self.health.count(objects.homes.len());
            let item = tokio::select! {
                // An operator may have reopened a cluster that kcp is still moving.
                Ok(()) = forced.changed() => {
                    self.reconcile_all(&objects).await?;
                    continue;
                }
                item = news.recv() => item,
            };
            match item {
                None | Some(News::Listed(_)) => return Ok(()),
                Some(News::Changed(uid, now)) => self.change(&mut objects, &uid, now).await?,
                Some(News::Deleted(cluster, last)) => {
                    // It may have completed in the same write.
                    let uid = last.uid.clone();
                    self.change(&mut objects, &uid, Some((cluster, last))).await?;
                    self.change(&mut objects, &uid, None).await?;
                }
                Some(News::Current { as_of, by_watch }) => {
                    self.health.confirm(as_of);
                    if by_watch {
                        self.was_healthy.cancel();
                    }
                }
            }
        }
    }

    async fn change(
        &self,
        objects: &mut Objects,
        uid: &str,
        now: Option<(ClusterName, Observed)>,
    ) -> anyhow::Result<()> {
        let mut clusters = BTreeSet::from_iter(objects.remove(uid));
        if let Some((cluster, observed)) = now {
            ensure!(objects.homes.len() < MAX_OBJECTS, "there are more than {MAX_OBJECTS} objects");
            clusters.insert(cluster.clone());
            objects.insert(cluster, observed);
        }
        self.reconcile(objects, clusters).await
    }

    /// With the clusters that are closed, whose objects may have gone meanwhile.
    async fn reconcile_all(&self, objects: &Objects) -> anyhow::Result<()> {
        let snapshot = self.coordinator.snapshot();
        let closed = snapshot.state.migrations.values().filter(|record| record.phase.is_closed());
        let clusters = closed.map(|record| &record.cluster).chain(objects.by_cluster.keys());
        self.reconcile(objects, clusters.cloned().collect()).await
    }

    async fn reconcile(&self, objects: &Objects, clusters: BTreeSet<ClusterName>) -> anyhow::Result<()> {
        let of =
            |cluster: &ClusterName| objects.by_cluster.get(cluster).into_iter().flat_map(BTreeMap::values);
        // Those that must close do not wait behind a backlog of completions.
        let (moving, others): (Vec<_>, Vec<_>) = clusters
            .into_iter()
            .partition(|cluster| of(cluster).any(|object| object.progress == Progress::UnderWay));
        for cluster in moving.into_iter().chain(others) {
            let objects = of(&cluster).cloned().collect();
            let action = Action::Follow(Sighting { objects, fence: self.fence });
            let command = Command {
                cluster: cluster.into(),
                owner: Owner::kcp(),
                precondition: Precondition::None,
                action,
            };
            match self.coordinator.execute(command, "the follower".into()).await {
                // The objects ask for nothing, or the gate does not serve the cluster.
                Ok(_) | Err(ChangeError::Refused(Refusal::NotFound(_))) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}
