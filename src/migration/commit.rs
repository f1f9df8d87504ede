//! Carries out commands, a batch at a time: decide, store, publish.
//!
//! Requests see a state only once it is stored, and never wait for the store.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures_util::future::join_all;
use jiff::Timestamp;
use tokio::{
    sync::{OwnedSemaphorePermit, oneshot},
    time::{Instant, sleep},
};
use tracing::{error, info};

use super::{
    ChangeError, Coordinator,
    batch::{CommandBatch, CommandResult},
    publish::log_change,
    state::{Action, Command, Migration, State},
    store::{SaveError, Store, shared::Object},
};
use crate::util::sync::lock;

/// How long a batch is retried while other replicas keep writing the store first.
const CONTENTION_TIMEOUT: Duration = Duration::from_secs(20);
/// The longest random pause before such a retry, so that two replicas do not keep colliding.
const MAX_CONTENTION_PAUSE_MS: u64 = 20;

type Outcome = Result<Arc<Migration>, ChangeError>;

/// Who gave a command, for the log and the history.
#[derive(Clone)]
pub(crate) struct Actor {
    /// What the caller's credential proves, unlike the command's owner.
    pub(crate) identity: String,
    /// The caller's address.
    pub(crate) from: String,
}

/// A part of the gate itself, such as `the follower`.
impl From<&str> for Actor {
    fn from(part: &str) -> Self {
        Self { identity: part.into(), from: part.into() }
    }
}

/// A queued command, and the channel for its result.
pub(super) struct Job {
    command: Command,
    actor: Actor,
    reply: oneshot::Sender<Outcome>,
    _queue_slot: Option<OwnedSemaphorePermit>,
}

/// The store, behind a lock that must be held to replace the snapshot.
pub(super) struct Writer {
    pub(super) store: Store,
    /// The snapshot includes every change that was stored before this moment.
    pub(super) refreshed: Instant,
}

impl Coordinator {
    pub(crate) async fn execute(self: &Arc<Self>, command: Command, actor: Actor) -> Outcome {
        answer(self.enqueue(command, actor).await).await
    }

    /// Queues the commands in order, and returns their results in the same order.
    pub(crate) async fn execute_all(self: &Arc<Self>, commands: Vec<Command>, from: &str) -> Vec<Outcome> {
        let mut replies = Vec::new();
        for command in commands {
            replies.push(self.enqueue(command, from.into()).await);
        }
        join_all(replies.into_iter().map(answer)).await
    }

    async fn enqueue(self: &Arc<Self>, command: Command, actor: Actor) -> oneshot::Receiver<Outcome> {
        let _queue_slot = self.queue_slots.clone().acquire_owned().await.ok();
        let (reply, receiver) = oneshot::channel();
        let mut queue = lock(&self.queue);
        queue.push_back(Job { command, actor, reply, _queue_slot });
        if queue.len() == 1 {
            // On its own task, so that a caller who hangs up cannot leave a change stored but not published.
            tokio::spawn(self.clone().work());
        }
        receiver
    }

    async fn work(self: Arc<Self>) {
        let mut writer = self.writer.lock().await;
        let mut jobs = std::mem::take(&mut *lock(&self.queue));
        let taken = Instant::now();
        while !jobs.is_empty() {
            if let Err(error) = self.commit(&mut writer, &mut jobs, taken).await {
                error!(%error, "cannot store a change");
                if let ChangeError::Failed(cause) = &error {
                    self.store_refused.send_replace(cause.clone());
                }
                jobs.drain(..).for_each(|job| drop(job.reply.send(Err(error.clone()))));
            }
        }
    }

    /// Decides, stores and publishes one batch. On success, at least the first job is answered and removed.
    async fn commit(
        self: &Arc<Self>,
        writer: &mut Writer,
        jobs: &mut VecDeque<Job>,
        taken: Instant,
    ) -> Result<(), ChangeError> {
        let deadline = Instant::now() + CONTENTION_TIMEOUT;
        while Instant::now() < deadline {
            let before = self.snapshot();
            let (commands, size_budget) =
                (jobs.iter().map(|job| &job.command), writer.store.size_budget(&before.state));
            let batch = CommandBatch::decide(&before, commands, size_budget, Timestamp::now());
            let is_settled = match &batch.after {
                // Nothing to store. A refusal or no-op is valid only if the state was read after the command came.
                None => writer.refreshed >= taken,
                Some(after) => match writer.store.save(&before.state, &after.state, &batch.changed()).await {
                    Ok(()) => true,
                    Err(SaveError::Outdated) => {
                        sleep(Duration::from_millis(fastrand::u64(..MAX_CONTENTION_PAUSE_MS))).await;
                        false
                    }
                    Err(SaveError::Failed(cause)) => return Err(ChangeError::Failed(format!("{cause:#}"))),
                    Err(SaveError::Unconfirmed(cause)) => {
                        return Err(ChangeError::Unconfirmed(format!("{cause:#}")));
                    }
                },
            };
            if is_settled {
                self.conclude(batch, jobs);
                return Ok(());
            }
            self.refresh_with(writer)
                .await
                .map_err(|cause| ChangeError::Unavailable(format!("{cause:#}")))?;
        }
        Err(ChangeError::Unavailable("other replicas kept changing it".into()))
    }

    fn conclude(self: &Arc<Self>, CommandBatch { after, steps }: CommandBatch, jobs: &mut VecDeque<Job>) {
        let mut streams_ended = after.map(|after| self.publish(after)).unwrap_or_default();
        let answered = jobs.drain(..steps.len());
        for (Job { command, actor, reply, .. }, step) in answered.zip(steps) {
            match (&command.action, &step) {
                (Action::Forget, Ok(CommandResult { record, .. })) => {
                    info!(cluster = %record.cluster, "ended migration forgotten");
                }
                (action, Ok(CommandResult { record, is_change: true, began, ended })) => {
                    let forced =
                        matches!(action, Action::Finish { force: true, .. } | Action::Abort { force: true });
                    self.forced.send_if_modified(|()| forced);
                    let streams = streams_ended.remove(&record.cluster).unwrap_or_default();
                    log_change(record, Some((&command.owner, &actor)), forced, streams);
                    self.history.note_order(
                        record,
                        [began, ended].map(|did| did.then_some(&*actor.identity)),
                        forced,
                    );
                }
                _ => {}
            }
            let _ = reply.send(step.map(|step| step.record).map_err(Into::into));
        }
    }

    /// Loads and publishes every change that other replicas had stored before this call.
    pub(crate) async fn refresh(self: &Arc<Self>) -> anyhow::Result<()> {
        if self.roster().is_none() {
            return Ok(());
        }
        let asked = Instant::now();
        let mut writer = self.writer.lock().await;
        if writer.refreshed > asked { Ok(()) } else { self.refresh_with(&mut writer).await }
    }

    async fn refresh_with(self: &Arc<Self>, writer: &mut Writer) -> anyhow::Result<()> {
        let began = Instant::now();
        self.adopt(writer.store.refresh(&self.snapshot().state).await?)?;
        writer.refreshed = began;
        Ok(())
    }

    /// Publishes any new changes in a head object that the watch of the store has delivered.
    pub(crate) async fn absorb(self: &Arc<Self>, head: Object) -> anyhow::Result<()> {
        let Store::Shared(shared) = &mut self.writer.lock().await.store else { return Ok(()) };
        self.adopt(shared.absorb(&self.snapshot().state, head).await?)
    }

    fn adopt(self: &Arc<Self>, state: Option<State>) -> anyhow::Result<()> {
        let Some(state) = state else { return Ok(()) };
        let ended = self.publish(self.snapshot().advanced_to(state)?);
        let snapshot = self.snapshot();
        for (cluster, streams) in ended {
            if let Some(record) = snapshot.state.migrations.get(&cluster) {
                log_change(record, None, false, streams);
            }
        }
        Ok(())
    }

    /// Moves the changes in the shared store's head object into its pages, when due, to keep the head small.
    pub(crate) async fn fold(&self) -> anyhow::Result<()> {
        let due = match &self.writer.lock().await.store {
            Store::Shared(shared) => shared.due_fold(&self.snapshot().state),
            _ => None,
        };
        let Some(fold) = due else { return Ok(()) };
        let folded = fold.write().await?;
        let stored = match &mut self.writer.lock().await.store {
            Store::Shared(shared) => shared.end_fold(&self.snapshot().state, folded).await?,
            _ => return Ok(()),
        };
        fold.sweep(&stored).await
    }
}

async fn answer(reply: oneshot::Receiver<Outcome>) -> Outcome {
    reply.await.unwrap_or_else(|_| Err(ChangeError::Unconfirmed("the gate lost track of it".into())))
}
