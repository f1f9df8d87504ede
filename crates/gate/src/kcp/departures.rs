//! Warns of a cluster that has left this shard although no replica saw its dump. That means that the shard's virtual
//! workspace URL bypasses the gate, so kcp's copy does not wait for the drain.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
};

use futures_util::future::join_all;
use tracing::warn;
use transport::sync::lock;
use wire::{ClusterName, ShardName};

use super::view::View;
use crate::{
    migration::state::{Following, KcpProgress},
    replicas::peers::Peers,
};

#[derive(Default)]
pub(crate) struct Departures {
    peers: Option<Arc<Peers>>,
    /// UIDs of the migrations whose dump this process has seen, or that were in its first list. `None` before that list.
    settled: Mutex<Option<HashSet<String>>>,
    /// UIDs of the other migrations that `judge` has been started for. Both sets hold only objects that still exist.
    judged: Mutex<HashSet<String>>,
    /// The latest cluster that left without its dump passing the gate. `note_dump` clears it.
    left_unseen: Mutex<Option<ClusterName>>,
    /// The latest cluster that was dumped although no LogicalClusterMigration named it. `note_dump` clears it.
    unexpected: Mutex<Option<ClusterName>>,
    /// kcp's name for this shard, if the latest dump showed that it differs from `kcp.shard`.
    real_name: Mutex<Option<ShardName>>,
}

impl Departures {
    pub(super) fn new(peers: Option<Arc<Peers>>) -> Self {
        Self { peers, ..Self::default() }
    }

    /// kcp dumps only a cluster that it is moving, so the follower is probably reading the wrong objects.
    pub(super) fn note_unexpected_dump(&self, cluster: &ClusterName) {
        if lock(&self.unexpected).replace(cluster.clone()).as_ref() != Some(cluster) {
            warn!(%cluster, "a cluster is being copied, and the follower sees no migration of it");
        }
    }

    pub(super) fn note_dump(&self, kcp: &Following, own: &ShardName) {
        lock(&self.settled).iter_mut().for_each(|settled| settled.extend(kcp.claims.keys().cloned()));
        *lock(&self.left_unseen) = None;
        *lock(&self.unexpected) = None;
        let real_name = kcp.origin.clone().filter(|origin| origin != own);
        if std::mem::replace(&mut *lock(&self.real_name), real_name.clone()) != real_name {
            real_name.inspect(|name| warn!(%name, "kcp has another name for this shard; set kcp.shard"));
        }
    }

    /// Whether this process saw the dump of migration `uid`, or started too late to tell. Other replicas ask this too.
    pub(crate) fn may_have_seen_dump(&self, uid: &str) -> bool {
        lock(&self.settled).as_ref().is_none_or(|settled| settled.contains(uid))
    }

    pub(super) fn note_list(&self, view: &View) {
        let mut settled = lock(&self.settled);
        settled.get_or_insert_with(|| view.uids().cloned().collect()).retain(|uid| view.has(uid));
        lock(&self.judged).retain(|uid| view.has(uid));
    }

    pub(super) fn note_deletion(&self, uid: &str) {
        lock(&self.settled).as_mut().map(|settled| settled.remove(uid));
        lock(&self.judged).remove(uid);
    }

    /// For each migration that has newly moved `cluster` off shard `own` unseen, asks whether a replica saw the dump.
    pub(super) fn check(self: &Arc<Self>, view: &View, cluster: &ClusterName, own: &ShardName) {
        let left = view.of(cluster).filter(|object| {
            matches!(object.progress, KcpProgress::Completed(_)) && object.origin.as_ref() == Some(own)
        });
        for object in left {
            if !self.may_have_seen_dump(&object.uid) && lock(&self.judged).insert(object.uid.clone()) {
                tokio::spawn(self.clone().judge(cluster.clone(), object.uid.clone()));
            }
        }
    }

    async fn judge(self: Arc<Self>, cluster: ClusterName, uid: String) {
        let question = serde_json::json!({"uid": uid}).to_string();
        let asked = self
            .peers
            .iter()
            .flat_map(|peers| peers.ask_each::<bool>("/v1/peer/dumped", question.clone().into()));
        if join_all(asked).await.into_iter().all(|answer| answer == Some(false)) {
            warn!(%cluster, "a cluster has left this shard, and its dump did not pass through the gate");
            *lock(&self.left_unseen) = Some(cluster);
        }
    }

    pub(crate) fn warnings(&self) -> Vec<String> {
        let unseen = lock(&self.left_unseen).as_ref().map(|cluster| {
            format!(
                "cluster \"{cluster}\" has left this shard, and no replica saw its dump, so kcp's copy did not wait for the \
                 drain; point the shard's --shard-virtual-workspace-url at the gate"
            )
        });
        let misnamed = lock(&self.real_name)
            .as_ref()
            .map(|name| format!("kcp calls this shard \"{name}\"; set kcp.shard to that"));
        let unexpected = lock(&self.unexpected).as_ref().map(|cluster| {
            format!(
                "a dump of cluster \"{cluster}\" has passed, and the follower saw no migration of it; point kcp.kubeconfig at the \
                 cache server, which has all of them"
            )
        });
        unseen.into_iter().chain(unexpected).chain(misnamed).collect()
    }
}
