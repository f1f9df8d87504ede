//! The stand-in's storage: every claim gets a volume, which is resized and deleted with the claim.

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::{
    ResourceExt,
    runtime::reflector::{ObjectRef, Store},
};
use serde_json::json;

use crate::Cluster;

pub(super) const PROVISIONER: &str = "shardgate.dev/sandbox";
const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
const VOLUMES: &str = "/api/v1/persistentvolumes";

pub(super) fn is_bound(claim: &PersistentVolumeClaim) -> bool {
    claim.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Bound"))
}

/// Binds a claim to a volume of the size that it asks for. A claim that names a volume waits until that exists.
pub(super) async fn advance_claim(cluster: &Cluster, claim: &PersistentVolumeClaim) -> Option<()> {
    let spec = claim.spec.as_ref()?;
    let name = claim.name_any();
    let namespace = claim.namespace()?;
    let size = spec.resources.as_ref()?.requests.as_ref()?.get("storage")?;
    let has = claim.status.as_ref().and_then(|status| status.capacity.as_ref()?.get("storage"));
    if claim.metadata.deletion_timestamp.is_some() || (is_bound(claim) && has == Some(size)) {
        return None;
    }
    let uid = claim.uid()?;
    let capacity = json!({"storage": size});
    let volume_name = spec.volume_name.clone().unwrap_or_else(|| format!("pvc-{uid}"));
    let owner = json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "namespace": namespace, "name": name, "uid": uid});
    if spec.volume_name.is_none() {
        let volume = json!({
            "metadata": {"name": volume_name, "annotations": {PROVISIONED_BY: PROVISIONER}},
            "spec": {
                "accessModes": spec.access_modes,
                "capacity": capacity,
                "claimRef": owner,
                "hostPath": {"path": format!("/sandbox/{volume_name}")},
                "persistentVolumeReclaimPolicy": "Delete",
                "storageClassName": spec.storage_class_name,
            },
        });
        // Ignore the error: an earlier attempt may have created the volume, and if not, the next call fails.
        let _ = cluster.create(VOLUMES, &volume).await;
    }
    let volume = format!("{VOLUMES}/{volume_name}");
    cluster.merge(&volume, &json!({"spec": {"capacity": capacity, "claimRef": owner}})).await.ok()?;
    cluster.merge(&format!("{volume}/status"), &json!({"status": {"phase": "Bound"}})).await.ok()?;
    let path = format!("/api/v1/namespaces/{namespace}/persistentvolumeclaims/{name}");
    let metadata = json!({"uid": uid, "annotations": {"pv.kubernetes.io/bind-completed": "yes"}});
    cluster.merge(&path, &json!({"metadata": metadata, "spec": {"volumeName": volume_name}})).await.ok()?;
    let status = json!({"phase": "Bound", "accessModes": spec.access_modes, "capacity": capacity});
    cluster
        .merge(&format!("{path}/status"), &json!({"metadata": {"uid": uid}, "status": status}))
        .await
        .ok()
        .map(drop)
}

/// Releases a volume whose claim is gone, and deletes it if its policy says so.
pub(super) async fn reclaim(
    cluster: &Cluster,
    volume: &PersistentVolume,
    claims: &Store<PersistentVolumeClaim>,
) -> Option<()> {
    let spec = volume.spec.as_ref()?;
    let phase = volume.status.as_ref()?.phase.as_deref();
    let owner = spec.claim_ref.as_ref().filter(|owner| owner.uid.is_some())?;
    let claim = claims.get(&ObjectRef::new(owner.name.as_ref()?).within(owner.namespace.as_ref()?));
    let path = format!("{VOLUMES}/{}", volume.name_any());
    let is_disposable = spec.persistent_volume_reclaim_policy.as_deref() == Some("Delete");
    let changed = match phase {
        _ if claim.is_some_and(|claim| claim.uid() == owner.uid) => return None,
        Some("Released") if !is_disposable || volume.metadata.deletion_timestamp.is_some() => return None,
        Some("Released") => cluster.delete(&path, &json!({})).await,
        _ => cluster.merge(&format!("{path}/status"), &json!({"status": {"phase": "Released"}})).await,
    };
    changed.ok().map(drop)
}
