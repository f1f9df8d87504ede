//! Which replicas may be forwarding, and what each has acknowledged.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, watch};
use tokio_util::sync::CancellationToken;
use transport::kube_client::ApiError;
use wire::ClusterName;

use super::{
    contact::Contact,
    members::MemberList,
    store::{Object, Objects},
};
use crate::migration::BarrierCondition;

/// The spec of a GateReplica. It is a stored format: a replica that has died leaves its registration behind.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Registration {
    pub(crate) format: u32,
    /// Random, to tell apart two processes with the same replica name.
    pub(crate) instance: String,
    /// The URL of the replica's admin API.
    pub(crate) advertise: String,
    pub(crate) version: String,
    /// The topology's fingerprint, which is the same on replicas whose configs route alike.
    pub(crate) topology: String,
    pub(crate) started_at: Timestamp,
    /// The UID and, in `serving`, the revision of the state that the replica serves, even if the store has lost that
    /// state. A joining replica checks the store against both, to detect a rollback.
    pub(crate) state_uid: Option<String>,
    pub(crate) serving: u64,
    /// Equal to `serving`, or 0 while the replica cannot confirm that its revision is one of the store's.
    pub(crate) acknowledged: u64,
    /// Closed clusters for which this replica still has earlier writes outstanding.
    pub(crate) draining: BTreeSet<ClusterName>,
    /// Whether the replica's config has a `migration.hold`.
    pub(crate) holds_by_default: bool,
    /// The replica stops serving once it has been out of touch with the store for this long.
    #[serde(skip_serializing_if = "Option::is_none", with = "wire::duration::optional")]
    pub(crate) out_of_touch_timeout: Option<Duration>,
    /// Set just before a replica with `out_of_touch_timeout` deregisters itself, so that nobody waits out that timeout.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_left: bool,
}

impl Registration {
    pub(crate) const FORMAT: u32 = 1;
}

/// A registered replica, as read from its GateReplica object.
#[derive(Clone, Debug)]
pub(crate) struct Member {
    pub(crate) name: String,
    pub(crate) registration: Registration,
    pub(crate) metadata: ObjectMeta,
}

impl From<Object> for Member {
    /// A spec that is damaged or has an unknown format counts as having acknowledged nothing, and so blocks migrations.
    fn from(Object { metadata, spec, .. }: Object) -> Self {
        let object = metadata.name.as_deref().unwrap_or_default();
        let name = object.split_once('.').map_or(object, |(_gate, replica)| replica).into();
        let registration = serde_json::from_value::<Registration>(spec).ok();
        let readable = registration.filter(|registration| registration.format == Registration::FORMAT);
        Self { name, registration: readable.unwrap_or_default(), metadata }
    }
}

impl Member {
    /// Tells this process under this registration from any other. Once no registration has it, none will again.
    pub(super) fn id(&self) -> String {
        format!("{}.{}", self.metadata.uid.as_deref().unwrap_or_default(), self.registration.instance)
    }

    fn meets(&self, awaited: BarrierCondition<'_>) -> bool {
        let Registration { acknowledged, draining, .. } = &self.registration;
        *acknowledged >= awaited.revision && awaited.drained.is_none_or(|cluster| !draining.contains(cluster))
    }
}

pub(crate) struct Roster {
    pub(crate) objects: Objects,
    /// The replicas by name, as the watch last showed them, so possibly stale.
    pub(crate) seen: watch::Sender<BTreeMap<String, Member>>,
    /// A revision that was committed before the last list of the replicas, and that list. Many barriers share one list.
    listed: Mutex<(u64, Vec<Member>)>,
    /// Cancelled when this replica leaves, or another process takes its name.
    pub(crate) left: CancellationToken,
    pub(crate) contact: Contact,
    pub(super) member_list: MemberList,
}

impl Roster {
    pub(crate) fn new(objects: Objects, states: Objects, out_of_touch_timeout: Option<Duration>) -> Self {
        Self {
            contact: Contact::new(out_of_touch_timeout),
            member_list: MemberList { states },
            objects,
            seen: watch::Sender::default(),
            listed: Mutex::default(),
            left: CancellationToken::new(),
        }
    }

    pub(crate) fn object_name(&self, replica: &str) -> String {
        format!("{}.{replica}", self.objects.gate)
    }

    pub(crate) async fn list(&self) -> Result<Vec<Member>, ApiError> {
        Ok(self.objects.list().await?.into_iter().map(Into::into).collect())
    }

    pub(crate) async fn get(&self, replica: &str) -> Result<Option<Member>, ApiError> {
        Ok(self.objects.get(&self.object_name(replica)).await?.map(Into::into))
    }

    /// Replaces `seen` with a list's result, and notes who has vanished before that list.
    pub(crate) async fn replace_seen(&self, listed: Vec<Member>) -> anyhow::Result<()> {
        let mut missing = self.member_list.get().await?;
        missing.retain(|id, _| listed.iter().all(|member| member.id() != *id));
        if !missing.is_empty() {
            // A replica may have joined since `listed`.
            self.list().await?.iter().for_each(|member| drop(missing.remove(&member.id())));
        }
        missing.into_iter().for_each(|(id, entry)| self.contact.note_missing(id, entry.out_of_touch_timeout));
        self.seen.send_replace(listed.into_iter().map(|member| (member.name.clone(), member)).collect());
        Ok(())
    }

    /// Removes the replicas that have been waited out from the list of members.
    pub(super) async fn forget_stopped(&self) -> anyhow::Result<()> {
        let stopped = self.contact.take_stopped();
        if stopped.is_empty() {
            return Ok(());
        }
        self.member_list.change(|members| members.retain(|id, _| !stopped.contains(id))).await
    }

    pub(crate) fn see_changed(&self, member: Member) {
        self.seen.send_modify(|seen| {
            let instance = member.registration.instance.clone();
            let earlier = seen.insert(member.name.clone(), member);
            earlier
                .filter(|earlier| earlier.registration.instance != instance)
                .inspect(|replaced| self.contact.note_gone(replaced));
        });
    }

    pub(crate) fn see_deleted(&self, member: &Member) {
        self.contact.note_gone(member);
        self.seen.send_modify(|seen| drop(seen.remove(&member.name)));
    }

    pub(crate) fn members(&self) -> Vec<Member> {
        self.seen.borrow().values().cloned().collect()
    }

    /// The names of the replicas whose topology fingerprint differs from `topology`.
    pub(crate) fn with_other_topology(&self, topology: &str) -> Vec<String> {
        let seen = self.seen.borrow();
        seen.values()
            .filter(|member| member.registration.topology != topology)
            .map(|m| m.name.clone())
            .collect()
    }

    /// The names of the replicas that do not meet `awaited` yet, according to the watch.
    pub(crate) fn laggards(&self, awaited: BarrierCondition<'_>) -> Vec<String> {
        let seen = self.seen.borrow();
        seen.values().filter(|member| !member.meets(awaited)).map(|member| member.name.clone()).collect()
    }

    /// Waits until the watch shows that every replica meets `awaited`, and returns whether a consistent list agrees.
    ///
    /// `committed` is a revision that is known to be stored, and no earlier than the awaited one. A replica
    /// registers and then reads the state; a barrier commits and then lists. One of the two sees the other.
    pub(crate) async fn wait_until_all_meet(
        &self,
        awaited: BarrierCondition<'_>,
        committed: impl Fn() -> u64,
    ) -> bool {
        let _ =
            self.seen.subscribe().wait_for(|seen| seen.values().all(|member| member.meets(awaited))).await;
        let is_proof = |(after, members): &(u64, Vec<Member>)| {
            *after >= awaited.revision && members.iter().all(|member| member.meets(awaited))
        };
        let mut listed = self.listed.lock().await;
        if !is_proof(&listed) {
            let after = committed();
            let Ok(members) = self.list().await else { return false };
            *listed = (after, members);
        }
        is_proof(&listed)
    }
}
