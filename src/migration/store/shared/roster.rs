//! Which replicas may be forwarding, and what each has acknowledged.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, watch};
use tokio_util::sync::CancellationToken;

use super::{CallError, Object, Objects};
use crate::kubernetes::ClusterName;

/// The spec of a GateReplica. Fields may be added, and none may change, since releases run side by side.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Registration {
    pub(crate) format: u32,
    /// Differs between two processes of one name.
    pub(crate) instance: String,
    /// The URL of its admin API.
    pub(crate) advertise: String,
    pub(crate) version: String,
    /// The same on replicas whose configs route alike.
    pub(crate) topology: String,
    pub(crate) started_at: Timestamp,
    /// What it serves, also if the store has lost that. A newcomer checks the store against it.
    pub(crate) state_uid: Option<String>,
    pub(crate) serving: u64,
    /// The same revision, but only while that is one of the store's.
    pub(crate) acknowledged: u64,
    /// Closed clusters that still have earlier writes on it.
    pub(crate) draining: BTreeSet<ClusterName>,
}

#[derive(Clone, Debug)]
pub(crate) struct Member {
    pub(crate) name: String,
    pub(crate) registration: Registration,
    pub(crate) metadata: ObjectMeta,
}

impl From<Object> for Member {
    /// One that cannot be read has acknowledged nothing.
    fn from(Object { metadata, spec, .. }: Object) -> Self {
        let object = metadata.name.as_deref().unwrap_or_default();
        let name = object.split_once('.').map_or(object, |(_gate, replica)| replica).into();
        Self { name, registration: serde_json::from_value(spec).unwrap_or_default(), metadata }
    }
}

/// What a barrier wants of every replica.
#[derive(Clone, Copy)]
pub(crate) struct BarrierCondition<'a> {
    pub(crate) revision: u64,
    /// Also that it has no earlier write on this cluster.
    pub(crate) drained: Option<&'a ClusterName>,
}

impl BarrierCondition<'_> {
    fn is_met_by(self, member: &Member) -> bool {
        let Registration { acknowledged, draining, .. } = &member.registration;
        *acknowledged >= self.revision && self.drained.is_none_or(|cluster| !draining.contains(cluster))
    }
}

pub(crate) struct Roster {
    pub(crate) objects: Objects,
    /// By name, as a watch has seen them, so perhaps late.
    pub(crate) seen: watch::Sender<BTreeMap<String, Member>>,
    /// The last list, and a revision that had been committed before it. Many barriers share one list.
    listed: Mutex<(u64, Vec<Member>)>,
    /// Cancelled when this replica takes no more part.
    pub(crate) left: CancellationToken,
}

impl Roster {
    pub(crate) fn new(objects: Objects) -> Self {
        Self {
            objects,
            seen: watch::Sender::default(),
            listed: Mutex::default(),
            left: CancellationToken::new(),
        }
    }

    pub(crate) fn object_name(&self, replica: &str) -> String {
        format!("{}.{replica}", self.objects.gate)
    }

    pub(crate) async fn list(&self) -> Result<Vec<Member>, CallError> {
        Ok(self.objects.list().await?.into_iter().map(Into::into).collect())
    }

    pub(crate) async fn get(&self, replica: &str) -> Result<Option<Member>, CallError> {
        Ok(self.objects.get(&self.object_name(replica)).await?.map(Into::into))
    }

    pub(crate) fn replace_seen(&self, members: impl IntoIterator<Item = Member>) {
        self.seen.send_replace(members.into_iter().map(|member| (member.name.clone(), member)).collect());
    }

    pub(crate) fn members(&self) -> Vec<Member> {
        self.seen.borrow().values().cloned().collect()
    }

    /// Those whose config has another fingerprint than `topology`.
    pub(crate) fn unlike(&self, topology: &str) -> Vec<String> {
        let seen = self.seen.borrow();
        seen.values()
            .filter(|member| member.registration.topology != topology)
            .map(|m| m.name.clone())
            .collect()
    }

    /// Those that have not been seen to do it.
    pub(crate) fn laggards(&self, awaited: BarrierCondition<'_>) -> Vec<String> {
        let seen = self.seen.borrow();
        seen.values().filter(|member| !awaited.is_met_by(member)).map(|member| member.name.clone()).collect()
    }

    /// Waits until the watch shows that every replica has done it, and returns whether a list agrees.
    ///
    /// `committed` is a revision that is known to be stored, and no earlier than the awaited one. A replica
    /// registers and then reads the state; a barrier commits and then lists. One of the two sees the other.
    pub(crate) async fn all_have(&self, awaited: BarrierCondition<'_>, committed: impl Fn() -> u64) -> bool {
        let _ = self.seen.subscribe().wait_for(|seen| seen.values().all(|m| awaited.is_met_by(m))).await;
        let is_proof = |(after, members): &(u64, Vec<Member>)| {
            *after >= awaited.revision && members.iter().all(|member| awaited.is_met_by(member))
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
