//! Lets several processes act as one gate, with a Kubernetes API server as their only store.
//!
//! A silent replica may still be forwarding, so none is presumed dead before its `outOfTouchTimeout`. `join`
//! registers this replica and reads the state from the `store`. `tasks` keeps the state current, and `membership`
//! acknowledges each change and deregisters. `roster` tracks what each replica has acknowledged, `contact` and `members` how
//! long a cut-off replica may still serve, and `peers` calls their admin APIs. `others` offers all this to `migration`.

mod contact;
mod environment;
mod join;
mod members;
mod membership;
mod others;
pub(crate) mod peers;
pub(crate) mod roster;
pub(crate) mod store;
mod tasks;

use std::sync::Arc;

use api::StateObject;
pub(crate) use join::join;
use membership::Membership;
use others::Others;
use peers::Peers;
use roster::Roster;
use tracing::{info, warn};

use crate::{
    feed::Health,
    migration::{Coordinator, state::Migration},
    server::Shutdown,
};

/// This process as a running replica.
pub(crate) struct Replica {
    pub(crate) peers: Arc<Peers>,
    membership: Arc<Membership>,
    /// The name and health of each background task. The first task keeps the state current.
    pub(crate) tasks: Vec<(&'static str, Arc<Health>)>,
}

/// A replica that is registered and has read the state, but has not started its background tasks yet.
pub(crate) struct Joined {
    pub(crate) coordinator: Arc<Coordinator>,
    pub(crate) peers: Arc<Peers>,
    membership: Arc<Membership>,
    others: Arc<Others>,
    keep_ended: std::time::Duration,
}

impl Joined {
    /// Starts the background tasks. They stop the gate through `shutdown` if another process takes this replica's name.
    /// An ended migration's record is kept while `is_needed` returns true.
    pub(crate) fn run(
        self,
        is_needed: impl Fn(&Migration) -> bool + Send + Sync + 'static,
        shutdown: Shutdown,
    ) -> Arc<Replica> {
        let Self { coordinator, peers, membership, others, keep_ended } = self;
        let roster = membership.roster.clone();
        let stop = || membership.roster.left.clone();
        let tidier = Arc::new(tasks::Tidier {
            coordinator: coordinator.clone(),
            others: others.clone(),
            is_needed: Box::new(is_needed),
            keep_ended,
        });
        let mirrored = coordinator.clone();
        let states = membership.states.clone();
        let member = membership.clone();
        let state = Health::supervise("cannot follow the shared state", stop(), move |health| {
            tasks::mirror_state(states.clone(), others.clone(), mirrored.clone(), health)
        });
        let replicas = Health::supervise("cannot follow the other replicas", stop(), move |health| {
            tasks::mirror_roster(roster.clone(), health)
        });
        let contact = membership.roster.contact.timeout.map(|timeout| {
            let member = membership.clone();
            let coordinator = coordinator.clone();
            let ending = tasks::end_streams_when_out_of_touch(membership.roster.clone(), coordinator.clone());
            tokio::spawn(stop().run_until_cancelled_owned(ending));
            Health::supervise("cannot keep in touch with the store", stop(), move |health| {
                member.clone().keep_in_touch(coordinator.clone(), timeout, health)
            })
        });
        let acknowledge = Health::supervise("cannot acknowledge changes", stop(), move |health| {
            member.clone().keep(coordinator.clone(), shutdown.clone(), health)
        });
        let tidy =
            Health::supervise("cannot tidy the store", stop(), move |health| tidier.clone().run(health));
        let tasks = [("state", state), ("replicas", replicas), ("acknowledge", acknowledge), ("tidy", tidy)];
        let tasks = tasks.into_iter().chain(contact.map(|health| ("contact", health))).collect();
        Arc::new(Replica { peers, membership, tasks })
    }

    pub(crate) async fn leave(&self) {
        leave(&self.membership).await;
    }
}

impl Replica {
    pub(crate) fn name(&self) -> &str {
        &self.membership.name
    }

    pub(crate) fn roster(&self) -> &Roster {
        &self.membership.roster
    }

    pub(crate) fn state_object(&self) -> StateObject {
        let states = &self.membership.states;
        StateObject {
            namespace: states.namespace.clone(),
            name: states.gate.clone(),
            uid: self.membership.state_uid.get().cloned().unwrap_or_default(),
        }
    }

    pub(crate) fn instance(&self) -> &str {
        &self.membership.registration.instance
    }

    /// Deregisters this replica. Call it only once no request can be forwarded or answered any more.
    pub(crate) async fn leave(&self) {
        leave(&self.membership).await;
    }
}

async fn leave(membership: &Membership) {
    let replica = &membership.name;
    match membership.leave().await {
        Ok(()) => info!(replica, "left the replicas"),
        Err(error) => warn!(
            replica,
            error = format!("{error:#}"),
            "still registered, so migrations will wait for this replica until it returns or `shardgate replica remove` is run"
        ),
    }
}
