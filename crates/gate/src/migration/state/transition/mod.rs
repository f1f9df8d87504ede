//! The state machine of a migration: a snapshot and a command in, the next record or a refusal out.
//!
//! ```text
//! open --start--> Draining --writes done--> Migrating --finish--> Completed  (route: destination)
//!                     \--------------------------\-----abort---> Aborted    (route: origin)
//! ```

use std::{sync::Arc, time::Duration};

use api::{Handover, Owner, Phase, RewriteState};
use config::ShardId;
use jiff::Timestamp;
use wire::{ClusterName, ShardName, WorkspacePath};

use super::{Carry, Floor, Following, KeptFence, Migration, ObservedCluster, Reach, Snapshot, following};

const MAX_PATHS: usize = 64;

/// A request to change one cluster's migration.
#[derive(Clone, Debug)]
pub struct Command {
    pub(crate) cluster: WorkspacePath,
    pub(crate) owner: Owner,
    pub(crate) precondition: Precondition,
    pub(crate) action: Action,
}

impl Command {
    /// A command of the default owner, with no precondition.
    pub fn by_admin(cluster: ClusterName, action: Action) -> Self {
        Self { cluster: cluster.into(), owner: Owner::default(), precondition: Precondition::None, action }
    }

    /// A command from the gate itself, which takes effect only if `record` is still the cluster's record.
    pub(crate) fn if_unchanged(record: &Migration, action: Action) -> Self {
        let precondition = Precondition::ETags(vec![record.etag()]);
        Self { cluster: record.cluster.clone().into(), owner: record.owner.clone(), precondition, action }
    }
}

#[derive(Clone, Debug)]
pub enum Action {
    Start(StartOptions),
    /// Sent by the gate itself, once no earlier write is outstanding.
    Drained,
    /// Sent by the kcp follower, with the objects that name the cluster.
    Follow(ObservedCluster),
    /// Sent by the gate itself, to delete the record of an ended migration that no longer affects anything.
    Forget,
    Finish(FinishOptions),
    /// `force` ends another owner's migration.
    Abort {
        force: bool,
    },
    /// A mover's report of the rewrite that follows a handover.
    Rewrite(RewriteState),
}

#[derive(Clone, Debug, Default)]
pub struct FinishOptions {
    /// Ends another owner's migration.
    pub(crate) force: bool,
    pub(crate) floor: Option<Floor>,
    /// Raises the fence as well as the floor.
    pub(crate) keeps_fence: bool,
    pub(crate) handover: Option<Handover>,
}

/// The options of a start. `None` for `hold` or `fence` means the config's value.
#[derive(Clone, Debug, Default)]
pub struct StartOptions {
    pub destination: Option<ShardName>,
    pub paths: Vec<WorkspacePath>,
    pub hold: Option<Duration>,
    pub fence: Option<Duration>,
    pub deadline: Option<Duration>,
    pub keeps_watches: bool,
}

/// What `If-Match` or `If-None-Match` asks for.
#[derive(Clone, Debug)]
pub(crate) enum Precondition {
    None,
    /// The migration has one of these ETags; `*` is any.
    ETags(Vec<String>),
    /// The cluster has no migration.
    Absent,
}

/// Why a command changes nothing.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    /// The command can never work.
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    /// The command conflicts with the migration's current phase, owner or paths.
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    PreconditionFailed(String),
}

impl Snapshot {
    /// The cluster name for a name or workspace path that an operator gave.
    fn name_of(&self, path: &WorkspacePath) -> Result<ClusterName, String> {
        // An unresolved path is an error: closing only that spelling would leave the cluster open under its name.
        self.resolve(path).ok_or_else(|| {
            format!(
                "the gate does not know which cluster the workspace path \"{path}\" names; give the cluster's \
                 name (the Workspace's spec.cluster), and declare the path in the migration's `paths` or in the config"
            )
        })
    }

    pub(crate) fn migration(&self, path: &WorkspacePath) -> Result<&Arc<Migration>, Refusal> {
        let cluster = self.name_of(path).map_err(Refusal::NotFound)?;
        let none = || Refusal::NotFound(format!("cluster \"{cluster}\" has no migration; start one first"));
        self.state.migrations.get(&cluster).ok_or_else(none)
    }

    /// The cluster's record after `command`. The record keeps its revision if the command changes nothing.
    pub(crate) fn apply(&self, command: &Command, now: Timestamp) -> Result<Migration, Refusal> {
        let current = self.migration(&command.cluster).map(Arc::as_ref);
        let known = current.as_ref().ok().copied();
        command.precondition.check(known)?;
        let mut next = match &command.action {
            Action::Start(options) => {
                let mut next = self.start(command, known, options.destination.as_ref(), now)?;
                self.add_paths(&mut next, &options.paths)?;
                if options.keeps_watches && next.is_other_than(known) {
                    next.carry = Some(Carry::Kept);
                }
                Migration {
                    hold: options.hold.or(next.hold),
                    fence: options.fence.or(next.fence),
                    deadline: options.deadline.or(next.deadline),
                    ..next
                }
            }
            Action::Drained => match current? {
                draining if draining.phase == Phase::Draining => {
                    Migration { phase: Phase::Migrating, ..draining.clone() }
                }
                other => other.clone(),
            },
            Action::Follow(seen) => {
                let cluster = self.name_of(&command.cluster).map_err(Refusal::Invalid)?;
                let shard = self.topology.shard_name(self.origin_of(&cluster)?);
                match following::follow(&cluster, shard, known, seen, now) {
                    Some(_)
                        if seen
                            .feed_position
                            .zip(known)
                            .is_some_and(|(feed, record)| feed.may_be_behind(record)) =>
                    {
                        return Err(Refusal::PreconditionFailed(
                            "another replica has seen more of kcp".into(),
                        ));
                    }
                    Some(next) => Migration { paths: self.paths_kept(&next), ..next },
                    None => current?.clone(),
                }
            }
            Action::Forget => current?.clone(),
            Action::Finish(FinishOptions { force, floor, keeps_fence, handover }) => {
                let mut record = released(current?, &command.owner, *force)?;
                if *keeps_fence && record.phase.is_closed() {
                    record.kept_fence =
                        Some(KeptFence { since: now, length: record.fence, revision: 0, forced: false });
                }
                let handover = handover.as_ref().filter(|_| record.phase == Phase::Migrating);
                let carry =
                    handover.map(|handover| record.carry_by(handover, floor.as_ref(), now)).transpose()?;
                let finished = finish(record, floor.clone(), now)?;
                Migration { carry: carry.or(finished.carry), ..finished }
            }
            Action::Rewrite(state) => released(current?, &command.owner, false)?.rewritten(*state, now)?,
            Action::Abort { force } => abort(released(current?, &command.owner, *force)?, now)?,
        };
        if known != Some(&next) {
            next.revision = self.state.revision + 1;
            if let Some(raised) = next.kept_fence.as_mut().filter(|kept| kept.revision == 0) {
                raised.revision = next.revision;
            }
            if next.phase == Phase::Draining {
                next.reach = Reach::of(&next.cluster, &self.topology);
            }
        }
        Ok(next)
    }

    fn start(
        &self,
        command: &Command,
        current: Option<&Migration>,
        destination: Option<&ShardName>,
        now: Timestamp,
    ) -> Result<Migration, Refusal> {
        if let Some(shard) = destination.filter(|shard| self.topology.shard_id(shard).is_none()) {
            let known = self.topology.shard_names();
            return Err(Refusal::Invalid(format!(
                "there is no shard \"{shard}\"; the config declares {known}"
            )));
        }
        if let Some(held) = current.filter(|migration| migration.phase.is_closed()) {
            if held.owner == command.owner && held.destination.as_ref() == destination {
                return Ok(held.clone());
            }
            let target =
                held.destination.as_ref().map_or("in place".into(), |shard| format!("to shard \"{shard}\""));
            return Err(Refusal::Conflict(format!(
                "cluster \"{}\" is already being migrated {target} by owner {:?}; finish or abort that migration first",
                held.cluster,
                held.owner.as_str(),
            )));
        }
        let cluster = self.name_of(&command.cluster).map_err(Refusal::Invalid)?;
        if cluster.is_shard_local() {
            return Err(Refusal::Invalid(format!(
                "cluster \"{cluster}\" belongs to its shard and cannot move"
            )));
        }
        let origin = self.topology.shard_name(self.origin_of(&cluster)?).clone();
        Ok(Migration {
            paths: current.map(|earlier| self.paths_kept(earlier)).unwrap_or_default(),
            destination: destination.cloned(),
            // Keep the list of kcp objects that have finished, so that none reopens the cluster a second time.
            kcp: current.and_then(|earlier| earlier.kcp.clone()).map(|kcp| Following {
                origin: None,
                destination: None,
                ..kcp
            }),
            ..Migration::draining(cluster, command.owner.clone(), origin, current, now)
        })
    }

    fn origin_of(&self, cluster: &ClusterName) -> Result<ShardId, Refusal> {
        self.route(cluster).ok_or_else(|| {
            Refusal::NotFound(format!(
                "this gate does not serve cluster \"{cluster}\"; declare it under `clusters`"
            ))
        })
    }

    /// Paths stay with a cluster from one migration to the next, unless another cluster has taken them since.
    fn paths_kept(&self, record: &Migration) -> Vec<WorkspacePath> {
        record
            .paths
            .iter()
            .filter(|path| self.resolve(path).as_ref() == Some(&record.cluster))
            .cloned()
            .collect()
    }

    fn add_paths(&self, migration: &mut Migration, paths: &[WorkspacePath]) -> Result<(), Refusal> {
        for path in paths {
            let other = self.resolve(path).filter(|other| *other != migration.cluster);
            if let Some(other) = other.filter(|other| !self.can_give_up(other, path)) {
                return Err(Refusal::Conflict(format!(
                    "the workspace path \"{path}\" names cluster \"{other}\"; leave it out of `paths`"
                )));
            }
            if !migration.paths.contains(path) {
                migration.paths.push(path.clone());
                // Drain again, because writes may be in flight under the new path.
                migration.phase = Phase::Draining;
            }
            if migration.paths.len() > MAX_PATHS {
                return Err(Refusal::Invalid(format!("a cluster can have at most {MAX_PATHS} paths")));
            }
        }
        Ok(())
    }

    /// Whether another cluster may take `path`, because only an ended migration says that the path names `cluster`.
    fn can_give_up(&self, cluster: &ClusterName, path: &WorkspacePath) -> bool {
        self.state.migrations.get(cluster).is_some_and(|m| !m.phase.is_closed() && m.paths.contains(path))
            && !self.topology.clusters.get(cluster).is_some_and(|declared| declared.paths.contains(path))
            && path.with_home_resolved().as_name().is_none()
    }
}

/// Checks that the caller may end the migration, and returns the record without kcp's claims on the cluster.
fn released(current: &Migration, owner: &Owner, force: bool) -> Result<Migration, Refusal> {
    let cluster = &current.cluster;
    if current.owner != *owner && !force {
        return Err(Refusal::Conflict(format!(
            "the migration of cluster \"{cluster}\" belongs to owner {:?}, not {:?}; call as that owner, or use force",
            current.owner.as_str(),
            owner.as_str(),
        )));
    }
    if let Some(claim) = current.kcp.iter().flat_map(|kcp| kcp.claims.values()).next().filter(|_| !force) {
        return Err(Refusal::Conflict(format!(
            "kcp's LogicalClusterMigration {:?} keeps cluster \"{cluster}\" closed; wait for it or, if it has been \
             deleted, use force",
            claim.name
        )));
    }
    if !current.phase.is_closed() {
        return Ok(current.clone());
    }
    // Clear the origin of a move that kcp has not completed, so that no request is sent on to the destination's gate.
    let kcp = current.kcp.clone().map(|kcp| {
        let origin = kcp.origin.filter(|_| kcp.claims.is_empty());
        Following { claims: Default::default(), seen: None, origin, ..kcp }
    });
    Ok(Migration { kcp, ..current.clone() })
}

impl Refusal {
    pub(crate) fn still_draining(cluster: &ClusterName) -> Self {
        Self::Conflict(format!(
            "cluster \"{cluster}\" is still Draining, so a copy may lack writes; wait for Migrating and copy, or abort"
        ))
    }
}

fn finish(current: Migration, floor: Option<Floor>, now: Timestamp) -> Result<Migration, Refusal> {
    let cluster = &current.cluster;
    match current.phase {
        Phase::Draining => Err(Refusal::still_draining(cluster)),
        Phase::Migrating if current.aborts_at().is_some_and(|deadline| deadline <= now) => {
            Err(Refusal::Conflict(format!(
                "the migration of cluster \"{cluster}\" has passed its deadline, and is being aborted; start a new one"
            )))
        }
        Phase::Migrating => Ok(current.completed(floor, now)),
        // A repeated finish may correct the floor, for example to exempt an aggregated API that was installed later.
        Phase::Completed => Ok(Migration { floor: floor.or(current.floor), ..current }),
        Phase::Aborted => Err(already_ended(&current)),
    }
}

fn abort(current: Migration, now: Timestamp) -> Result<Migration, Refusal> {
    match current.phase {
        Phase::Draining | Phase::Migrating => Ok(current.aborted(now)),
        Phase::Aborted => Ok(current),
        Phase::Completed => Err(already_ended(&current)),
    }
}

fn already_ended(record: &Migration) -> Refusal {
    Refusal::Conflict(format!(
        "the migration of cluster \"{}\" is already {}, and the cluster is open on shard \"{}\"; start a new migration \
         to move it",
        record.cluster,
        record.phase,
        record.route()
    ))
}

impl Precondition {
    fn check(&self, current: Option<&Migration>) -> Result<(), Refusal> {
        let message = match (self, current.map(Migration::etag)) {
            (Self::None, _) | (Self::Absent, None) => return Ok(()),
            (Self::ETags(wanted), Some(etag)) if wanted.iter().any(|tag| tag == "*" || *tag == etag) => {
                return Ok(());
            }
            (_, Some(etag)) => format!("the migration has changed and its ETag is now {etag}; read it again"),
            (Self::ETags(_), None) => "If-Match was given, but the cluster has no migration".into(),
        };
        Err(Refusal::PreconditionFailed(message))
    }
}

#[cfg(test)]
mod tests;
