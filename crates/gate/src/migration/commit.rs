//! Carries out commands, a batch at a time: decide, store, publish.
//!
//! Requests see a state only once it is stored, and never wait for the store.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    time::Duration,
};

use jiff::Timestamp;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, oneshot},
    time::{Instant, sleep},
};
use tracing::{error, info};
use transport::sync::lock;

use super::{
    ChangeError, Coordinator,
    batch::{CommandBatch, CommandResult},
    publish::{log_change, publish},
    state::{Action, Command, FinishOptions, Migration, State},
    store::{SaveError, Store},
};

const MAX_QUEUED_COMMANDS: usize = 4096;
/// How long a batch is retried while other replicas keep writing the store first.
const CONTENTION_TIMEOUT: Duration = Duration::from_secs(20);
/// The longest random pause before such a retry, so that two replicas do not keep colliding.
const MAX_CONTENTION_PAUSE_MS: u64 = 20;

pub(crate) type CommandOutcome = Result<Arc<Migration>, ChangeError>;

/// Who gave a command, for the log and the history.
#[derive(Clone)]
pub struct Actor {
    /// The identity that the caller's credential proves. The command's owner, in contrast, is only a claim.
    pub(crate) identity: String,
    /// The caller's address.
    pub(crate) from: String,
}

/// An actor that is a part of the gate itself, such as `the follower`.
impl From<&str> for Actor {
    fn from(part: &str) -> Self {
        Self { identity: part.into(), from: part.into() }
    }
}

struct Job {
    command: Command,
    actor: Actor,
    reply: oneshot::Sender<CommandOutcome>,
    _queue_slot: Option<OwnedSemaphorePermit>,
}

/// The commands that wait for the next batch.
pub(super) struct CommandQueue {
    jobs: Mutex<VecDeque<Job>>,
    slots: Arc<Semaphore>,
}

impl Default for CommandQueue {
    fn default() -> Self {
        Self { jobs: Mutex::default(), slots: Arc::new(Semaphore::new(MAX_QUEUED_COMMANDS)) }
    }
}

/// A queued command's pending result.
pub(super) struct Queued(oneshot::Receiver<CommandOutcome>);

impl Queued {
    pub(super) async fn outcome(self) -> CommandOutcome {
        self.0.await.unwrap_or_else(|_| Err(ChangeError::Unconfirmed("the gate lost track of it".into())))
    }
}

pub(super) async fn enqueue(coordinator: &Arc<Coordinator>, command: Command, actor: Actor) -> Queued {
    let _queue_slot = coordinator.queue.slots.clone().acquire_owned().await.ok();
    let (reply, receiver) = oneshot::channel();
    let mut jobs = lock(&coordinator.queue.jobs);
    jobs.push_back(Job { command, actor, reply, _queue_slot });
    if jobs.len() == 1 {
        // On its own task, so that a caller who hangs up cannot leave a change stored but not published.
        tokio::spawn(work(coordinator.clone()));
    }
    Queued(receiver)
}

async fn work(coordinator: Arc<Coordinator>) {
    let mut committer = coordinator.committer.lock().await;
    let mut jobs = std::mem::take(&mut *lock(&coordinator.queue.jobs));
    let taken = Instant::now();
    while !jobs.is_empty() {
        if let Err(error) = committer.commit(&coordinator, &mut jobs, taken).await {
            error!(%error, "cannot store a change");
            if let ChangeError::Failed(cause) = &error {
                coordinator.store_refused.send_replace(cause.clone());
            }
            jobs.drain(..).for_each(|job| drop(job.reply.send(Err(error.clone()))));
        }
    }
}

/// Moves changes between the store and the coordinator's snapshot, in both directions.
pub(crate) struct Committer {
    pub(super) store: Store,
    /// The snapshot includes every change that was stored before this moment.
    pub(super) refreshed: Instant,
}

impl Committer {
    /// Decides, stores and publishes one batch. On success, at least the first job is answered and removed.
    async fn commit(
        &mut self,
        coordinator: &Arc<Coordinator>,
        jobs: &mut VecDeque<Job>,
        taken: Instant,
    ) -> Result<(), ChangeError> {
        let deadline = Instant::now() + CONTENTION_TIMEOUT;
        while Instant::now() < deadline {
            let before = coordinator.snapshot();
            let commands = jobs.iter().map(|job| &job.command);
            let size_budget =
                coordinator.replicas.as_ref().map(|replicas| replicas.size_budget(&before.state));
            let batch = CommandBatch::decide(&before, commands, size_budget, Timestamp::now());
            let is_settled = match &batch.after {
                // Nothing to store. A refusal or no-op is valid only if the store was read after the command arrived.
                None => self.refreshed >= taken,
                Some(after) => match self.store.save(&before.state, &after.state, &batch.changed()).await {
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
                conclude(coordinator, batch, jobs);
                return Ok(());
            }
            self.refresh(coordinator)
                .await
                .map_err(|cause| ChangeError::Unavailable(format!("{cause:#}")))?;
        }
        Err(ChangeError::Unavailable("other replicas kept changing it".into()))
    }

    pub(super) async fn refresh(&mut self, coordinator: &Arc<Coordinator>) -> anyhow::Result<()> {
        let began = Instant::now();
        if let Store::Shared(replicas) = &self.store {
            self.adopt(coordinator, replicas.refresh(&coordinator.snapshot().state).await?)?;
        }
        self.refreshed = began;
        Ok(())
    }

    /// Publishes the `newer` state that another replica has stored, if there is one.
    pub(crate) fn adopt(&self, coordinator: &Arc<Coordinator>, newer: Option<State>) -> anyhow::Result<()> {
        let Some(state) = newer else { return Ok(()) };
        let ended = publish(coordinator, coordinator.snapshot().advanced_to(state)?);
        let snapshot = coordinator.snapshot();
        for (cluster, streams) in ended {
            if let Some(record) = snapshot.state.migrations.get(&cluster) {
                log_change(record, None, false, streams);
            }
        }
        Ok(())
    }
}

/// Publishes a batch that has been stored, and answers its commands.
fn conclude(
    coordinator: &Arc<Coordinator>,
    CommandBatch { after, steps }: CommandBatch,
    jobs: &mut VecDeque<Job>,
) {
    let mut streams_ended = after.map(|after| publish(coordinator, after)).unwrap_or_default();
    let answered = jobs.drain(..steps.len());
    for (Job { command, actor, reply, .. }, step) in answered.zip(steps) {
        match (&command.action, &step) {
            (Action::Forget, Ok(CommandResult { record, .. })) => {
                info!(cluster = %record.cluster, "ended migration forgotten");
            }
            (action, Ok(CommandResult { record, is_change: true, began, ended })) => {
                let forced = matches!(
                    action,
                    Action::Finish(FinishOptions { force: true, .. }) | Action::Abort { force: true }
                );
                coordinator.forced.send_if_modified(|()| forced);
                let streams = streams_ended.remove(&record.cluster).unwrap_or_default();
                log_change(record, Some((&command.owner, &actor)), forced, streams);
                if let Some(observer) = &coordinator.observer {
                    let identity = actor.identity.as_str();
                    observer.note_order(record, began.then_some(identity), ended.then_some(identity), forced);
                }
            }
            _ => {}
        }
        let _ = reply.send(step.map(|step| step.record).map_err(Into::into));
    }
}
