//! The public API for creating and controlling a migration layer. `shardgate::embed` has an example.

#![warn(missing_docs)]

use std::{fmt, path::PathBuf, sync::Arc, time::Duration};

use api::UnknownWrites;
use config::{MigrationSettings, Topology};
use wire::{ClusterName, ShardKind, duration};

pub use super::{MigrationGate, MigrationGateLayer, ResponseBody, TunnelGuard};
pub use crate::migration::Caller;
use crate::migration::{
    Admission, ChangeError, Coordinator, Setup, barrier,
    state::{Action, Command, FinishOptions, Migration, StartOptions},
    store::{Folder, OpenedStore},
};

/// The settings of a migration layer. Begin with `Options::default()`, and set `state_dir` or `in_memory`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// A folder in which closed clusters and fences survive a restart. One layer at a time can use the folder, which is
    /// released a moment after that layer, its services and its handles have been dropped.
    pub state_dir: Option<PathBuf>,
    /// Stores nothing, so that a restart opens every cluster and takes down every fence.
    pub in_memory: bool,
    /// A [`Caller`] in one of these groups passes a closed cluster. The default is kcp's
    /// `system:kcp:external-logical-cluster-admin`.
    pub bypass_groups: Vec<String>,
    /// How long a request waits for its cluster to reopen before it gets 503. The default is zero.
    pub hold: Duration,
    /// For this long after a cluster reopens, a client may resume only from a resourceVersion that it has received
    /// since. The default is an hour, and zero turns the fence off.
    pub fence: Duration,
    /// How long [`MigrationHandle::start`] waits for outstanding writes. The default is 30 seconds.
    pub drain_timeout: Duration,
}

impl Default for Options {
    fn default() -> Self {
        let MigrationSettings { bypass_groups, hold, fence, drain_timeout, .. } =
            MigrationSettings::default();
        Self { state_dir: None, in_memory: false, bypass_groups, hold, fence, drain_timeout }
    }
}

/// Why a call has failed. Each variant holds a message that names the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A name or an option is not valid, or the migration's current phase does not allow the call.
    #[error("{0}")]
    Refused(String),
    /// Writes may still commit. The cluster stays closed, and must not be copied yet. Start again, or abort.
    #[error("{0}")]
    StillDraining(String),
    /// The state folder cannot be read or written, or is in use.
    #[error("{0}")]
    Storage(String),
}

/// Not a `From` impl, because that would show a private type in the public documentation.
fn public_error(error: ChangeError) -> Error {
    match error {
        ChangeError::Refused(_) => Error::Refused(error.to_string()),
        ChangeError::StillDraining { .. } => Error::StillDraining(error.to_string()),
        _ => Error::Storage(error.to_string()),
    }
}

impl MigrationGateLayer {
    /// Creates a layer, and the handle that starts and ends its migrations. Needs a Tokio runtime with timers.
    ///
    /// # Errors
    ///
    /// Unless exactly one of `state_dir` and `in_memory` is set. If a duration is longer than a year, or the state
    /// folder is damaged or in use.
    pub async fn new(options: Options) -> Result<(Self, MigrationHandle), Error> {
        let Options { state_dir, in_memory, bypass_groups, hold, fence, drain_timeout } = options;
        if state_dir.is_some() == in_memory {
            let advice =
                "set either state_dir, so that a closed cluster stays closed across a restart, or in_memory";
            return Err(Error::Refused(advice.into()));
        }
        for (name, value) in [("hold", hold), ("fence", fence), ("drain_timeout", drain_timeout)] {
            if value > duration::MAX {
                return Err(Error::Refused(format!("{name} is longer than a year")));
            }
        }
        let settings =
            MigrationSettings { bypass_groups, hold, fence, drain_timeout, ..MigrationSettings::default() };
        let setup = Arc::new(Setup::new(settings, [].into(), None));
        let open = move || {
            let store = state_dir.map(|dir| OpenedStore::folder(Folder::open(&dir)?)).transpose()?;
            Coordinator::start(topology(), setup, store.unwrap_or_else(OpenedStore::memory), None)
        };
        let opened = tokio::task::spawn_blocking(open).await.unwrap_or_else(|panic| Err(panic.into()));
        let coordinator = opened.map_err(|error| Error::Storage(format!("{error:#}")))?;
        let layer = Self::assemble(Admission::new(coordinator).into(), None, None);
        Ok((layer.clone(), MigrationHandle { layer, drain_timeout }))
    }
}

/// The inner service is the only shard, and has every cluster.
fn topology() -> Topology {
    let shards = vec![("default".parse().expect("it is a valid name"), ShardKind::Kcp)];
    // A workspace path such as `root:team` might name any cluster. With `has_lookup` and no shard to ask, it counts as
    // a failed lookup, so it cannot slip past a closed cluster or a fence.
    Topology { has_lookup: true, ..Topology::new(shards, [].into(), Some(ClusterName::DEFAULT)) }
}

/// Starts, finishes and aborts the migrations of a [`MigrationGateLayer`]. Each call can safely be repeated.
#[derive(Clone)]
pub struct MigrationHandle {
    layer: MigrationGateLayer,
    drain_timeout: Duration,
}

impl MigrationHandle {
    /// Closes a cluster and ends its watches. Returns once the inner service has answered every write that was admitted
    /// earlier, so a copy that begins afterwards includes all of those writes.
    ///
    /// # Errors
    ///
    /// [`Error::StillDraining`] after [`Options::drain_timeout`], and for a minute after the inner service has failed a
    /// write, or answered one with 502 or 504. Otherwise, if the name is not valid, the change cannot be stored, or the
    /// migration is aborted meanwhile.
    pub async fn start(&self, cluster: &str) -> Result<(), Error> {
        let started = self.execute(cluster, Action::Start(StartOptions::default())).await?;
        barrier::drained(self.coordinator(), &started, self.drain_timeout).await.map_err(public_error)?;
        match self.coordinator().unknown_writes(&started.cluster) {
            UnknownWrites { count: 0, .. } => Ok(()),
            UnknownWrites { count, seconds_left, .. } => Err(Error::StillDraining(format!(
                "cluster \"{cluster}\" has writes that ended without an answer, and may still commit: {count}. It stays \
                 closed; do not copy it yet. Repeat the start in {:.0}s, or abort",
                seconds_left.ceil()
            ))),
        }
    }

    /// Reopens a cluster after its move, releases its held requests, and raises its fence.
    ///
    /// # Errors
    ///
    /// If the migration has not been started, is still draining or was aborted, or the change cannot be stored.
    pub async fn finish(&self, cluster: &str) -> Result<(), Error> {
        self.execute(cluster, Action::Finish(FinishOptions::default())).await.map(drop)
    }

    /// Reopens a cluster that has not moved, even if it is still draining. Like [`finish`](Self::finish), this releases
    /// held requests and raises the fence.
    ///
    /// # Errors
    ///
    /// If the migration has not been started or has finished, or the change cannot be stored.
    pub async fn abort(&self, cluster: &str) -> Result<(), Error> {
        self.execute(cluster, Action::Abort { force: false }).await.map(drop)
    }

    fn coordinator(&self) -> &Arc<Coordinator> {
        &self.layer.0.admission.coordinator
    }

    async fn execute(&self, cluster: &str, action: Action) -> Result<Arc<Migration>, Error> {
        let cluster = cluster.parse::<ClusterName>().map_err(|error| Error::Refused(error.to_string()))?;
        let command = Command::by_admin(cluster, action);
        self.coordinator().execute(command, "the embedding program".into()).await.map_err(public_error)
    }
}

impl fmt::Debug for MigrationHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MigrationHandle").finish_non_exhaustive()
    }
}
