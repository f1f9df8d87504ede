//! Implements `migration::Replicas` with the shared store, the roster and the calls to peers.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;
use transport::sync::lock;
use wire::ClusterName;

use super::{
    peers::Peers,
    roster::Roster,
    store::{PageSizes, SharedStore},
};
use crate::migration::{
    BarrierCondition, Handed, Question, Replicas, SizeBudget, state::State, store::SaveError,
};

pub(super) struct Others {
    /// Lock it only while holding the coordinator's `committer`, so that the store and the snapshot stay in step.
    pub(super) store: Mutex<SharedStore>,
    pub(super) page_sizes: std::sync::Mutex<PageSizes>,
    pub(super) roster: Arc<Roster>,
    pub(super) peers: Arc<Peers>,
}

impl Replicas for Others {
    fn save<'a>(
        &'a self,
        before: &'a State,
        after: &'a State,
        changed: &'a [ClusterName],
    ) -> BoxFuture<'a, Result<(), SaveError>> {
        Box::pin(async { self.store.lock().await.save(before, after, changed).await })
    }

    fn refresh<'a>(&'a self, known: &'a State) -> BoxFuture<'a, anyhow::Result<Option<State>>> {
        Box::pin(async { self.store.lock().await.refresh(known).await })
    }

    fn size_budget(&self, state: &State) -> Box<dyn SizeBudget> {
        Box::new(lock(&self.page_sizes).budget_in(state))
    }

    fn wait_until_all_meet<'a>(
        &'a self,
        awaited: BarrierCondition<'a>,
        committed: &'a (dyn Fn() -> u64 + Sync),
    ) -> BoxFuture<'a, bool> {
        Box::pin(self.roster.wait_until_all_meet(awaited, committed))
    }

    fn laggards(&self, awaited: BarrierCondition<'_>) -> Vec<String> {
        self.roster.laggards(awaited)
    }

    fn any_holds_by_default(&self) -> bool {
        self.roster.seen.borrow().values().any(|member| member.registration.holds_by_default)
    }

    fn contact_period(&self) -> Option<u64> {
        self.roster.contact.contact_period()
    }

    fn until_vanished_stop(&self) -> Duration {
        self.roster.contact.until_vanished_stop()
    }

    fn ask_about_version(&self, question: Question) -> BoxFuture<'_, Handed> {
        let body = serde_json::json!(question).to_string().into();
        let mut answers = FuturesUnordered::from_iter(self.peers.ask_each("/v1/peer/handed", body));
        Box::pin(async move {
            while let Some(answer) = answers.next().await {
                if let Some(handed @ (Handed::ForAll | Handed::ForObject)) = answer {
                    return handed;
                }
            }
            Handed::No
        })
    }

    fn left(&self) -> &CancellationToken {
        &self.roster.left
    }
}
