//! What this module needs from the other processes that act as the same gate. `crate::replicas` implements it.

use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio_util::sync::CancellationToken;
use wire::ClusterName;

use super::{
    Handed, Question,
    state::{Migration, Refusal, State},
    store::SaveError,
};

/// The replicas of a gate, and the store that they share.
pub(crate) trait Replicas: Send + Sync {
    /// Stores `after` in place of `before`. The two differ only in the `changed` clusters.
    fn save<'a>(
        &'a self,
        before: &'a State,
        after: &'a State,
        changed: &'a [ClusterName],
    ) -> BoxFuture<'a, Result<(), SaveError>>;

    /// The stored state, if another replica has changed it since `known`.
    fn refresh<'a>(&'a self, known: &'a State) -> BoxFuture<'a, anyhow::Result<Option<State>>>;

    /// The limits on how much one save may add to `state`.
    fn size_budget(&self, state: &State) -> Box<dyn SizeBudget>;

    /// Waits until the watch shows that every replica meets `awaited`, and returns whether a consistent list agrees.
    /// `committed` returns a revision that is known to be stored, and is no earlier than the awaited one.
    fn wait_until_all_meet<'a>(
        &'a self,
        awaited: BarrierCondition<'a>,
        committed: &'a (dyn Fn() -> u64 + Sync),
    ) -> BoxFuture<'a, bool>;

    /// The names of the replicas that do not meet `awaited` yet.
    fn laggards(&self, awaited: BarrierCondition<'_>) -> Vec<String>;

    /// Whether any replica's config has a `migration.hold`.
    fn any_holds_by_default(&self) -> bool;

    /// `None` while this replica is out of touch with the store. Otherwise a number that changes after each such gap.
    fn contact_period(&self) -> Option<u64>;

    /// How much longer a replica whose registration has vanished may serve.
    fn until_vanished_stop(&self) -> Duration;

    /// Asks the other replicas whether one of them has returned a resourceVersion to a client.
    fn ask_about_version(&self, question: Question) -> BoxFuture<'_, Handed>;

    /// Cancelled when this replica leaves, or another process takes its name.
    fn left(&self) -> &CancellationToken;
}

/// What a barrier waits for: that every replica has acknowledged `revision`.
#[derive(Clone, Copy)]
pub(crate) struct BarrierCondition<'a> {
    pub(crate) revision: u64,
    /// If set, the replica must also have no earlier write outstanding on this cluster.
    pub(crate) drained: Option<&'a ClusterName>,
}

/// Keeps a batch of changes from making the shared state too large to store.
pub(crate) trait SizeBudget: Send {
    /// Accounts for a record that changes from `before` to `after`, or refuses a record that does not fit.
    fn take(&mut self, before: Option<&Migration>, after: &Migration) -> Result<(), Refusal>;

    /// Whether further commands should wait for the next batch.
    fn is_batch_full(&self) -> bool;
}
