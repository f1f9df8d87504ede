//! Derives a cluster's record from kcp's LogicalClusterMigration objects. One step brings the record up to date with
//! the objects, whichever of their phases were missed.

use std::{collections::BTreeMap, time::Duration};

use api::{Owner, Phase};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use wire::{ClusterName, ShardName};

use super::Migration;

/// The fields of one LogicalClusterMigration that the gate uses.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Observed {
    pub(crate) uid: String,
    pub(crate) name: String,
    pub(crate) progress: KcpProgress,
    pub(crate) origin: Option<ShardName>,
    pub(crate) destination: Option<ShardName>,
}

/// The phase of a LogicalClusterMigration.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum KcpProgress {
    /// No phase yet.
    Pending,
    /// From `Preparing` to `DestinationFinalize`, or a phase that the gate does not know.
    UnderWay,
    /// With the time of completion, if the object gives one.
    Completed(Option<Timestamp>),
    /// `Cancelled`, or `Failed` after `Aborting`. A shard may have deleted its copy of the data. With the time, if known.
    Aborted(Option<Timestamp>),
    /// `Failed` before anything was changed.
    Failed,
}

/// The part of a migration's record that tracks kcp's objects. It is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Following {
    /// By UID: the objects that keep the cluster closed.
    pub(crate) claims: BTreeMap<String, ObjectClaim>,
    /// The UIDs of the completed or aborted objects that existed at the last change. Each reopens the cluster only once.
    pub(crate) finished: Vec<String>,
    /// kcp's names for the two shards of the move. A move that has failed has no origin.
    pub(crate) origin: Option<ShardName>,
    pub(crate) destination: Option<ShardName>,
    /// The resourceVersion that the feed had reached on the replica that made the last change. `None` without replicas.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) seen: Option<u64>,
}

/// A LogicalClusterMigration that keeps the cluster closed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct ObjectClaim {
    pub(crate) name: String,
    /// The object was deleted before it completed, so nobody knows which shard has the data.
    pub(crate) is_deleted: bool,
}

/// All the objects that name one cluster.
#[derive(Clone, Debug)]
pub struct ObservedCluster {
    pub(crate) objects: Vec<Observed>,
    /// How long requests are held, if these objects close the cluster.
    pub(crate) hold: Duration,
    /// A completion older than this needs no fence.
    pub(crate) fence: Duration,
    /// The position of the feed that saw `objects`. `None` if no other follower shares the state.
    pub(crate) feed_position: Option<FeedPosition>,
}

/// How far a replica's feed, its list and watch of kcp's objects, has come.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FeedPosition {
    /// The feed's resourceVersion, if that is a number.
    pub(crate) version: Option<u64>,
    /// A revision of the state that was stored before the feed was last known to be current. Comparing revisions needs
    /// no resourceVersion, so it also works after kcp's resourceVersions have been reset.
    pub(crate) later_than: u64,
}

impl FeedPosition {
    /// Whether this feed may be behind the feed from which another replica wrote `record`.
    pub(crate) fn may_be_behind(self, record: &Migration) -> bool {
        let seen = record.kcp.as_ref().and_then(|kcp| kcp.seen);
        let is_past = self.version.is_some() && self.version >= seen;
        record.kcp.is_some() && record.revision > self.later_than && !is_past
    }
}

impl KcpProgress {
    /// Whether the object ended so recently (or at an unknown time) that a client may not have noticed yet.
    pub(crate) fn needs_fence(self, fence: Duration, now: Timestamp) -> bool {
        let is_recent = |at: Timestamp| at.checked_add(fence).map_or(true, |until| now < until);
        matches!(self, Self::Completed(at) | Self::Aborted(at) if at.is_none_or(is_recent))
    }
}

impl Following {
    /// The next value given the objects in `seen`, and the phase in which an object has newly ended, if any.
    fn after(
        &self,
        seen: &ObservedCluster,
        closed_since: Option<Timestamp>,
        now: Timestamp,
    ) -> (Self, Option<Phase>) {
        let mut next = self.clone();
        let exists = |uid: &String| seen.objects.iter().any(|object| object.uid == *uid);
        next.finished.retain(exists);
        next.claims.iter_mut().for_each(|(uid, claim)| claim.is_deleted = !exists(uid));
        // The latest move comes last, so that the record names its shards.
        let mut objects = Vec::from_iter(&seen.objects);
        let mut ending = None;
        objects.sort_by_key(|object| match object.progress {
            KcpProgress::Completed(at) | KcpProgress::Aborted(at) => (false, at),
            other => (other == KcpProgress::UnderWay, None),
        });
        for object in objects {
            match object.progress {
                KcpProgress::UnderWay => {
                    // kcp's cache can keep the UID of an object that is recreated under the same name.
                    next.finished.retain(|uid| *uid != object.uid);
                    next.claims.insert(
                        object.uid.clone(),
                        ObjectClaim { name: object.name.clone(), is_deleted: false },
                    );
                }
                KcpProgress::Completed(at) | KcpProgress::Aborted(at)
                    if !self.finished.contains(&object.uid) =>
                {
                    let is_recent = object.progress.needs_fence(seen.fence, now);
                    let was_claim = next.claims.remove(&object.uid).is_some();
                    let is_latest =
                        was_claim || closed_since.is_some_and(|since| at.is_none_or(|at| at > since));
                    if !is_recent && !is_latest {
                        continue;
                    }
                    // kcp has moved the cluster since the deleted objects claimed it, so one shard has all of its data.
                    next.claims.retain(|_, claim| !(claim.is_deleted && is_latest));
                    next.finished.push(object.uid.clone());
                    let is_aborted = matches!(object.progress, KcpProgress::Aborted(_));
                    ending = Some(if is_aborted { Phase::Aborted } else { Phase::Completed });
                }
                KcpProgress::Failed => {
                    next.origin.take_if(|_| next.claims.contains_key(&object.uid));
                    next.claims.remove(&object.uid);
                    continue;
                }
                KcpProgress::Pending | KcpProgress::Completed(_) | KcpProgress::Aborted(_) => continue,
            }
            next.origin = object.origin.clone();
            next.destination = object.destination.clone();
        }
        (next, ending)
    }
}

/// The cluster's next record, or `None` if the record stays as it is. `shard` serves the cluster now.
pub(super) fn follow(
    cluster: &ClusterName,
    shard: &ShardName,
    current: Option<&Migration>,
    seen: &ObservedCluster,
    now: Timestamp,
) -> Option<Migration> {
    let before = current.and_then(|record| record.kcp.clone()).unwrap_or_default();
    let closed = current.filter(|record| record.phase.is_closed());
    let (after, ending) = before.after(seen, closed.map(|record| record.started_at), now);
    let is_claimed = !after.claims.is_empty();
    let is_same = after == before;
    let after =
        Following { seen: seen.feed_position.and_then(|feed_position| feed_position.version), ..after };

    let end = |record: Migration, phase| {
        if phase == Some(Phase::Completed) { record.completed(None, now) } else { record.aborted(now) }
    };
    match closed {
        Some(_) if is_same => None,
        Some(closed) => {
            let record = Migration { kcp: Some(after), ..closed.clone() };
            Some(match (closed.owner == Owner::kcp(), is_claimed, ending) {
                // An operator's migration ends only by that operator's call.
                (false, ..) => record,
                // `shardgate move` closes a cluster as owner `kcp`, with a deadline that applies until kcp takes over.
                (true, true, _) => Migration { deadline: None, ..record },
                (true, false, None) if closed.deadline.is_some() => record,
                (true, false, ending) => end(record, ending),
            })
        }
        // Any change of an open cluster's record would end its watches and empty its fence.
        None if !is_claimed && ending.is_none() => None,
        None => {
            let record = Migration {
                paths: current.map(|earlier| earlier.paths.clone()).unwrap_or_default(),
                hold: Some(seen.hold),
                kcp: Some(after),
                ..Migration::draining(cluster.clone(), Owner::kcp(), shard.clone(), current, now)
            };
            Some(if is_claimed { record } else { end(record, ending) })
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use wire::ShardKind;

    use super::*;
    use crate::migration::state::{Action, Command, Precondition, Snapshot, StartOptions, State};

    /// Each step is an operator's call, or the current objects, such as `a:moving b:failed`. The result has the phase
    /// after each, `=` for no change and `409` for a refusal. A suffix such as `@7,0` is a replica's `FeedPosition`.
    fn play(steps: &[&str]) -> String {
        let topology = Arc::new(crate::migration::state::example_topology(ShardKind::Kcp));
        let now = Timestamp::now();
        let object = |word: &str| {
            let (uid, phase) = word.split_once(':').unwrap();
            let progress = match phase {
                "new" => KcpProgress::Pending,
                "moving" => KcpProgress::UnderWay,
                "done" => KcpProgress::Completed(Some(now + Duration::from_secs(1))),
                "done-before" => KcpProgress::Completed(Some(now - Duration::from_secs(60))),
                "done-long-ago" => KcpProgress::Completed(Some(Timestamp::UNIX_EPOCH)),
                "aborted" => KcpProgress::Aborted(Some(now)),
                "done-untimed" => KcpProgress::Completed(None),
                _ => KcpProgress::Failed,
            };
            Observed { uid: uid.into(), name: uid.into(), progress, origin: None, destination: None }
        };
        let mut state = State::default();
        let results = steps.iter().map(|step| {
            let action = match *step {
                "start" => Action::Start(StartOptions::default()),
                "move" => Action::Start(StartOptions {
                    deadline: Some(Duration::from_secs(9)),
                    ..StartOptions::default()
                }),
                "drained" => Action::Drained,
                "finish" => Action::Finish(Default::default()),
                "force" => Action::Abort { force: true },
                objects => {
                    let (objects, feed_position) = objects.split_once('@').unwrap_or((objects, ""));
                    let feed_position = feed_position.split_once(',').map(|(version, revision)| {
                        FeedPosition { version: version.parse().ok(), later_than: revision.parse().unwrap() }
                    });
                    let objects = objects.split_whitespace().map(object).collect();
                    Action::Follow(ObservedCluster {
                        objects,
                        hold: Duration::ZERO,
                        fence: Duration::from_secs(3600),
                        feed_position,
                    })
                }
            };
            let command = Command {
                cluster: "team".parse().unwrap(),
                owner: if *step == "move" { Owner::kcp() } else { Owner::default() },
                precondition: Precondition::None,
                action,
            };
            match Snapshot::new(topology.clone(), state.clone()).unwrap().apply(&command, now) {
                Ok(record) if record.revision > state.revision => {
                    // A round trip through JSON, as in a restart.
                    state.revision = record.revision;
                    state.migrations.insert(record.clone().into());
                    state = serde_json::from_value(serde_json::to_value(&state).unwrap()).unwrap();
                    record.phase.to_string()
                }
                Err(crate::migration::state::Refusal::Conflict(_)) => "409".into(),
                Err(crate::migration::state::Refusal::PreconditionFailed(_)) => "behind".into(),
                _ => "=".into(),
            }
        });
        results.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_record_follows_its_objects() {
        for (steps, expected) in [
            (&["a:new", "a:moving", "a:moving", "a:done", "a:done", ""][..], "= Draining = Completed = ="),
            (&["a:failed", "b:done-long-ago"], "= ="),
            (&["a:done", "a:done b:done-untimed", "a:done b:done-untimed"], "Completed Completed ="),
            (&["a:moving", "a:done-long-ago"], "Draining Completed"),
            (&["a:moving", "a:new", "a:failed"], "Draining = Aborted"),
            (&["a:moving", "a:aborted", "a:aborted"], "Draining Aborted ="),
            (&["a:aborted", "a:aborted"], "Aborted ="),
            // `shardgate move` has closed the cluster, and the deletion of an old object does not reopen it.
            (
                &["a:done", "move", "b:new", "b:moving", "b:done"],
                "Completed Draining Draining Draining Completed",
            ),
            (&["move", "a:moving", "a:failed"], "Draining Draining Aborted"),
            // One object's end releases only its own claim.
            (&["a:moving b:moving", "a:moving b:failed", "a:done b:failed"], "Draining Draining Completed"),
            (&["a:moving", "a:done b:moving", "a:done b:done"], "Draining Draining Completed"),
            // A second move under the same UID.
            (&["a:done", "a:new", "a:moving", "a:done", "a:done"], "Completed = Draining Completed ="),
            // The object is deleted before it completes.
            (&["a:moving", "", "", "b:failed", "force", ""], "Draining Draining = = Aborted ="),
            (&["a:moving", "", "b:done"], "Draining Draining Completed"),
            (&["a:moving", "", "b:done-before"], "Draining Draining Draining"),
            // With an operator.
            (&["a:moving", "start", "finish", "force", "a:moving"], "Draining 409 409 Aborted Draining"),
            (
                &["start", "drained", "a:moving", "finish", "a:done", "finish", "a:done"],
                "Draining Migrating Migrating 409 Migrating Completed =",
            ),
            (&["a:done", "start", "drained", "finish", "a:done"], "Completed Draining Migrating Completed ="),
            // With replicas: a feed that lags, versions that are not numbers, and versions that are reset.
            (&["a:moving@7,0", "@6,0", "a:done@8,0", "a:moving@7,0"], "Draining behind Completed behind"),
            (&["a:moving@x,0", "a:done@y,0", "a:done@y,1"], "Draining behind Completed"),
            (&["a:moving@7,0", "a:done@2,1", "a:moving@3,1"], "Draining Completed Draining"),
            (&["a:moving@7,0", "force", "a:moving@6,0"], "Draining Aborted Draining"),
        ] {
            assert_eq!(play(steps), expected, "{steps:?}");
        }
    }
}
