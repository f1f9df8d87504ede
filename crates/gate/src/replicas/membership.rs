//! This replica's GateReplica: creating it, acknowledging changes in it, and deleting it.

use std::{
    convert::Infallible,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, bail};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::ObjectMeta;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep, timeout},
};
use tracing::{error, warn};
use transport::kube_client::ApiError;

use super::{
    members::Entry,
    roster::{Member, Registration, Roster},
    store::Objects,
};
use crate::{
    feed::Health,
    migration::{AppliedState, Coordinator, ending},
    server::Shutdown,
};

const LEAVE_TIMEOUT: Duration = Duration::from_millis(1500);
const LEAVE_RETRY_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct Membership {
    pub(super) name: String,
    /// The registration as first written, with nothing acknowledged.
    pub(super) registration: Registration,
    pod: Option<OwnerReference>,
    /// The UID of the GateState that this replica read when it joined.
    pub(super) state_uid: OnceLock<String>,
    pub(super) roster: Arc<Roster>,
    pub(super) states: Objects,
    /// Held while a registration is being written, which could otherwise land after `leave` has deleted the object.
    registering: Mutex<()>,
}

impl Membership {
    pub(super) fn new(
        name: String,
        registration: Registration,
        pod: Option<OwnerReference>,
        roster: Arc<Roster>,
        states: Objects,
    ) -> Self {
        Self {
            name,
            registration,
            pod,
            state_uid: OnceLock::new(),
            roster,
            states,
            registering: Mutex::default(),
        }
    }

    fn is_mine(&self, member: &Member) -> bool {
        member.registration.instance == self.registration.instance
    }

    /// Writes the registration, replacing `earlier` if there is one.
    pub(super) async fn register(&self, earlier: Option<Member>) -> Result<Member, ApiError> {
        let fresh = || self.roster.objects.fresh(&self.roster.object_name(&self.name));
        let owner_references = self.pod.clone().map(|pod| vec![pod]);
        let metadata =
            ObjectMeta { owner_references, ..earlier.map_or_else(fresh, |member| member.metadata) };
        self.write(&metadata, self.registration.clone()).await
    }

    async fn write(&self, metadata: &ObjectMeta, registration: Registration) -> Result<Member, ApiError> {
        let metadata = self.roster.objects.write(metadata, &registration).await?;
        Ok(Member { name: self.name.clone(), registration, metadata })
    }

    fn showing(&self, progress: &AppliedState) -> Registration {
        Registration {
            topology: progress.topology.clone(),
            state_uid: self.state_uid.get().cloned(),
            holds_by_default: progress.holds_by_default,
            serving: progress.revision,
            acknowledged: progress.revision,
            draining: progress.draining.keys().cloned().collect(),
            ..self.registration.clone()
        }
    }

    /// Keeps the registration up to date with this replica's progress, and recreates it if it is deleted.
    pub(super) async fn keep(
        self: Arc<Self>,
        coordinator: Arc<Coordinator>,
        shutdown: Shutdown,
        health: Arc<Health>,
    ) -> anyhow::Result<Infallible> {
        let mut progress = coordinator.progress.subscribe();
        let mut seen = self.roster.seen.subscribe();
        let mut stored = self.reclaim(&coordinator, &shutdown).await?;
        loop {
            let wanted = self.showing(&progress.borrow_and_update());
            if wanted != stored.registration {
                stored =
                    self.write(&stored.metadata, wanted).await.context("cannot write the GateReplica")?;
            }
            health.confirm(Instant::now(), true);
            tokio::select! {
                _ = progress.changed() => {}
                _ = seen.changed() => if !seen.borrow().get(&self.name).is_some_and(|member| self.is_mine(member)) {
                    stored = self.reclaim(&coordinator, &shutdown).await?;
                },
            }
        }
    }

    /// Returns the stored registration, recreated if it is gone, and refreshes the state. Stops the gate if another
    /// process has taken this replica's name.
    async fn reclaim(
        self: &Arc<Self>,
        coordinator: &Arc<Coordinator>,
        shutdown: &Shutdown,
    ) -> anyhow::Result<Member> {
        let stored = match self.roster.get(&self.name).await? {
            Some(stored) if self.is_mine(&stored) => stored,
            Some(other) => {
                let at = other.registration.advertise;
                error!(replica = self.name, at, "another process has taken this replica's name; stopping");
                shutdown.cut.cancel();
                ending::end_all(&coordinator.traffic);
                self.roster.left.cancel();
                bail!("another process has taken this replica's name");
            }
            None => {
                warn!(replica = self.name, "this replica was removed while it ran; registering again");
                let this = self.clone();
                // A separate task, so that `leave` waits for this write instead of cancelling it midway.
                let registered = tokio::spawn(async move {
                    let _registering = this.registering.lock().await;
                    anyhow::ensure!(!this.roster.left.is_cancelled(), "the replica has left");
                    Ok(this.register(None).await?)
                });
                registered.await??
            }
        };
        let Err(error) = coordinator.refresh().await else { return Ok(stored) };
        // The store may have been rolled back. So show joining replicas what this replica serves, but acknowledge
        // nothing: the store's revisions may no longer mean the same as this replica's.
        let wanted = Registration { acknowledged: 0, ..self.showing(&coordinator.progress.borrow()) };
        if wanted != stored.registration {
            self.write(&stored.metadata, wanted).await?;
        }
        Err(error)
    }

    /// Confirms that this replica is still registered, several times within `timeout`.
    pub(super) async fn keep_in_touch(
        self: Arc<Self>,
        coordinator: Arc<Coordinator>,
        timeout: Duration,
        health: Arc<Health>,
    ) -> anyhow::Result<Infallible> {
        loop {
            health.confirm(self.get_in_touch(&coordinator, timeout).await?, true);
            sleep(timeout / 5).await;
        }
    }

    /// Confirms this replica's registration, and returns when the check began. Also refreshes the state, because a
    /// barrier may have passed while the registration was gone.
    pub(super) async fn get_in_touch(
        &self,
        coordinator: &Arc<Coordinator>,
        timeout: Duration,
    ) -> anyhow::Result<Instant> {
        let asked = Instant::now();
        let stored = self.roster.get(&self.name).await?.filter(|stored| self.is_mine(stored));
        let stored = stored.context("this replica is not registered")?;
        if !self.roster.contact.has_served_as(&stored) {
            let entry = Entry { replica: self.name.clone(), out_of_touch_timeout: timeout };
            self.roster
                .member_list
                .change(|members| drop(members.insert(stored.id(), entry.clone())))
                .await?;
        }
        coordinator.refresh().await?;
        self.roster.contact.renew(&stored, asked);
        Ok(asked)
    }

    pub(super) async fn leave(&self) -> anyhow::Result<()> {
        self.roster.left.cancel();
        let mut problem = None;
        let left = timeout(LEAVE_TIMEOUT, async {
            let _registering = self.registering.lock().await;
            while let Err(error) = self.delete().await {
                problem = Some(error);
                sleep(LEAVE_RETRY_INTERVAL).await;
            }
        });
        left.await.map_err(|_| problem.unwrap_or_else(|| anyhow::anyhow!("the store did not answer")))
    }

    async fn delete(&self) -> anyhow::Result<()> {
        let Some(stored) = self.roster.get(&self.name).await?.filter(|stored| self.is_mine(stored)) else {
            return Ok(());
        };
        Ok(self.roster.objects.delete(&self.mark_as_left(stored).await?.metadata).await?)
    }

    /// Stores that a member's process has stopped serving, so that nobody waits out its `outOfTouchTimeout`.
    pub(super) async fn mark_as_left(&self, member: Member) -> anyhow::Result<Member> {
        if member.registration.out_of_touch_timeout.is_none() {
            return Ok(member);
        }
        self.roster.member_list.change(|members| drop(members.remove(&member.id()))).await?;
        Ok(self.write(&member.metadata, Registration { has_left: true, ..member.registration }).await?)
    }
}
