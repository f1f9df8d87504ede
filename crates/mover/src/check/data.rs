//! Whether the origin holds the cluster's current data, and the destination none that is needed.

use std::collections::BTreeSet;

use anyhow::{bail, ensure};
use api::{GateStatus, StateObject, listed};
use bytes::Bytes;
use serde_json::json;
use wire::seal::{Seal, SealState};

use crate::{
    MoveRequest,
    api_server::ApiServer,
    end::MoveEnd,
    etcd::KeyValue,
    gate::Survey,
    keys,
    left_behind::late_writes,
    storage::{Closed, Storage},
};

/// How many of the destination's existing objects an error lists.
const EXAMPLES: usize = 3;

/// Refuses an origin that is an old or partial copy of the cluster, or has lost data. No flag overrides that. The seals
/// are the origin's and the destination's.
pub(super) async fn ensure_current(
    request: &MoveRequest,
    survey: &Survey,
    origin: &Storage,
    [on_origin, on_destination]: [Option<&Seal>; 2],
) -> anyhow::Result<()> {
    let shard = &origin.shard;
    let cluster = &request.cluster;
    if let Some(seal) = on_origin {
        bail!(
            "shard \"{shard}\" {seal}, and a move never copies from a sealed shard. {}",
            seal.mend(cluster, shard)
        );
    }
    if let Some(note) = origin.unfinished().await?.filter(|_| survey.record(cluster).is_none())
        && let Some(seal) = note.own_seal
    {
        bail!(
            "a move back onto shard \"{shard}\" was stopped in its close, and the gate has lost its record of that. If the cluster \
             was last served by this shard, run `shardgate migration start {cluster}` and `shardgate migration finish {cluster} \
             --floor {}`. Otherwise set `shard: {}` for it, and restart the gate",
            note.floor,
            seal.destination
        );
    }
    // The destination's seal knows the floor even if the gate has lost its state.
    let sealed = on_destination.filter(|seal| seal.cluster == *cluster && seal.destination == *shard);
    let floor = survey.floor(cluster).max(sealed.map_or(0, Seal::least_whole_revision));
    let revision = origin.etcd.revision().await?;
    ensure!(
        revision >= floor,
        "shard \"{shard}\" is at revision {revision}, below the cluster's floor {floor}, so it has lost data, and a move could \
         replace a better copy. To go back to the copy on shard \"{0}\", use `shardgate unseal {0}`. To keep what shard \
         \"{shard}\" has, raise and rewrite it as after a restore",
        request.destination
    );
    Ok(())
}

/// Reports a shard that stores the state of the gate's replicas.
pub(crate) async fn stores_gate(shard: &MoveEnd, gate: &GateStatus) -> anyhow::Result<Option<String>> {
    let Some(StateObject { namespace, name, uid }) = gate.store.as_ref().map(|store| &store.object) else {
        return Ok(None);
    };
    let found = shard
        .api
        .find(&format!("/apis/shardgate.io/v1alpha1/namespaces/{namespace}/gatestates/{name}"))
        .await?;
    Ok(found.filter(|found| found["metadata"]["uid"] == *uid).map(|_| {
        format!(
            "shard \"{}\" stores this gate's own state, the GateState {namespace}/{name}, which the move would seal or replace; \
             point state.kubernetes.kubeconfig at another cluster first",
            shard.storage.shard
        )
    }))
}

/// Reports what a move without `--overwrite` must not destroy. `seal` is the destination's permanent one.
pub(super) async fn in_the_way(
    request: &MoveRequest,
    survey: &Survey,
    origin: &MoveEnd,
    destination: &MoveEnd,
    seal: Option<&Seal>,
) -> anyhow::Result<Option<String>> {
    let storage = &destination.storage;
    let shard = &storage.shard;
    let is_own = |seal: &Seal| seal.cluster == request.cluster && seal.cluster_uid == origin.cluster_uid;
    // Only a dry run finds the seal of the last move still due, because a real run has set it by now.
    let due =
        origin.storage.unfinished().await?.and_then(|note| note.closed).filter(|due| due.origin == *shard);
    let seal = seal.or(due.as_ref().filter(|_| request.dry_run).map(|due| &due.seal));
    if seal.is_some_and(|seal| is_own(seal) || seal.state == SealState::Retired) {
        return Ok(None);
    }
    if let Some(note) =
        storage.unfinished().await?.filter(|note| note.is_of(&request.cluster, &origin.cluster_uid))
    {
        let is_aborted = |closed: &Closed| {
            survey.record(&request.cluster).is_some_and(|record| record.owner == closed.owner)
        };
        let Some(Closed { seal, .. }) = note.closed.filter(|closed| !is_aborted(closed)) else {
            return Ok(None);
        };
        // The gate may have finished that move, and then have lost its state.
        let reversed = Seal {
            copied_revision: seal.destination_revision,
            destination_revision: seal.copied_revision,
            ..seal.clone()
        };
        let newer = late_writes(storage, &reversed, &origin.storage).await?;
        return Ok((!newer.is_empty()).then(|| {
            format!(
                "shard \"{shard}\" has changes from after an earlier move's close, to {}, so that move may have finished. {}",
                listed(&newer),
                seal.mend(&request.cluster, &origin.storage.shard)
            )
        }));
    }
    let movers = movers_role(&destination.api).await?;
    let used = examples(storage, |key, stored| {
        // A new server never changes this namespace, and every copy replaces it.
        let is_moved_here = key == b"namespaces/kube-system" && stored.was_updated();
        is_moved_here || !(keys::is_default(key, &stored.value) || movers.contains(key))
    });
    Ok(used.await?.map(|used| {
        format!(
            "shard \"{shard}\" holds objects beyond a new server's own, such as {used}; if no cluster needs them any more, use \
             --overwrite"
        )
    }))
}

/// The first few keys for which `is_wanted` holds, as text.
async fn examples(
    storage: &Storage,
    is_wanted: impl Fn(&[u8], &KeyValue) -> bool,
) -> anyhow::Result<Option<String>> {
    let mut scan = storage.scan(&Default::default(), None);
    let mut examples = Vec::new();
    while examples.len() < EXAMPLES
        && let Some(stored) = scan.next().await?
    {
        let key = storage.relative(&stored.key).filter(|key| is_wanted(key, &stored));
        examples.extend(key.map(|key| storage.show(key)));
    }
    Ok((!examples.is_empty()).then(|| examples.join(", ")))
}

/// The keys of the ClusterRoleBindings that name the mover's user or one of its groups, and of their roles.
pub(crate) async fn movers_role(server: &ApiServer) -> anyhow::Result<BTreeSet<Bytes>> {
    let user = match server.review("/apis/authentication.k8s.io/v1/selfsubjectreviews", json!({})).await {
        // Before Kubernetes 1.28, a user cannot ask who it is.
        Err(error) if error.is_not_found() => return Ok(BTreeSet::new()),
        review => review?["status"]["userInfo"].clone(),
    };
    let is_mover = |subject: &serde_json::Value| match subject["kind"].as_str() {
        Some("User") => subject["name"] == user["username"],
        Some("ServiceAccount") => {
            let part = |name| subject[name].as_str().unwrap_or_default();
            user["username"] == format!("system:serviceaccount:{}:{}", part("namespace"), part("name"))
        }
        Some("Group") => {
            subject["name"] != "system:authenticated"
                && user["groups"].as_array().is_some_and(|groups| groups.contains(&subject["name"]))
        }
        _ => false,
    };
    let mut keys = BTreeSet::new();
    let listed = server.each_item("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", |binding| {
        if binding["subjects"].as_array().is_some_and(|subjects| subjects.iter().any(is_mover)) {
            for (resource, of) in [("clusterrolebindings", "metadata"), ("clusterroles", "roleRef")] {
                keys.insert(
                    format!("{resource}/{}", binding[of]["name"].as_str().unwrap_or_default()).into(),
                );
            }
        }
        true
    });
    listed.await?;
    Ok(keys)
}
