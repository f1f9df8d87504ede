//! The stand-in's single node, and the Pod lifecycle on it.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod, PodSpec};
use kube::{
    ResourceExt,
    runtime::reflector::{ObjectRef, Store},
};
use serde_json::{Value, json};

use super::{
    pod_status::{is_current, status_of},
    volumes,
};
use crate::Cluster;

pub(crate) const NODE: &str = "sandbox";
/// Addresses are from 198.18.0.0/15, which is set aside for tests. The API server would refuse loopback in Endpoints.
pub(crate) const NODE_ADDRESS: &str = "198.19.0.1";

pub(super) fn node(minor: u32) -> Value {
    let room = json!({"cpu": "1000", "memory": "1000Gi", "ephemeral-storage": "1000Gi", "pods": "10000"});
    // The node is the same on every machine, so that a finding can be replayed anywhere.
    let labels = json!({
        "kubernetes.io/hostname": NODE,
        "kubernetes.io/os": "linux",
        "kubernetes.io/arch": "amd64",
        "beta.kubernetes.io/os": "linux",
        "beta.kubernetes.io/arch": "amd64",
        "node.kubernetes.io/instance-type": NODE,
        "topology.kubernetes.io/region": NODE,
        "topology.kubernetes.io/zone": NODE,
    });
    let conditions = [
        ("MemoryPressure", "False", "KubeletHasSufficientMemory"),
        ("DiskPressure", "False", "KubeletHasNoDiskPressure"),
        ("PIDPressure", "False", "KubeletHasSufficientPID"),
        ("Ready", "True", "KubeletReady"),
    ];
    json!({
        "metadata": {"name": NODE, "labels": labels},
        "status": {
            "capacity": room,
            "allocatable": room,
            "addresses": [{"type": "InternalIP", "address": NODE_ADDRESS}, {"type": "Hostname", "address": NODE}],
            "conditions": conditions.map(|(kind, status, reason)| json!({"type": kind, "status": status, "reason": reason})),
            "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
            "nodeInfo": {"architecture": "amd64", "operatingSystem": "linux", "kubeletVersion": format!("v1.{minor}.0")},
        },
    })
}

/// A Pod of the same name gets the same address in every run.
pub(crate) fn address_of(namespace: &str, name: &str) -> String {
    let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one((namespace, name));
    format!("198.18.{}.{}", hash as u8, (hash >> 8) as u8)
}

/// Makes a Pod's next change: binds it, marks it Ready, marks a Job's Pod Succeeded, or completes its deletion.
pub(super) async fn advance(cluster: &Cluster, pod: &Pod, claims: &Store<PersistentVolumeClaim>) {
    let (Some(spec), Some(status), Some(namespace)) = (&pod.spec, &pod.status, pod.namespace()) else {
        return;
    };
    let path = format!("/api/v1/namespaces/{namespace}/pods/{}", pod.name_any());
    let set_status = async |has_ended| {
        let patch = json!({"metadata": {"resourceVersion": pod.resource_version()}, "status": status_of(pod, spec, status, has_ended)});
        cluster.merge(&format!("{path}/status"), &patch).await
    };
    let _ = match status.phase.as_deref() {
        // With a grace period of 0, only finalizers keep the Pod.
        _ if pod.metadata.deletion_grace_period_seconds == Some(0) => return,
        _ if pod.metadata.deletion_timestamp.is_some() => {
            cluster
                .delete(&path, &json!({"gracePeriodSeconds": 0, "preconditions": {"uid": pod.uid()}}))
                .await
        }
        Some("Succeeded" | "Failed") => return,
        _ if spec.node_name.is_none() && !can_be_scheduled(spec, &namespace, claims) => return,
        _ if spec.node_name.is_none() => {
            let binding = json!({"metadata": {"name": pod.name_any(), "uid": pod.uid()}, "target": {"kind": "Node", "name": NODE}});
            cluster.create(&format!("{path}/binding"), &binding).await
        }
        Some("Running") if pod.owner_references().iter().any(|owner| owner.kind == "Job") => {
            set_status(true).await
        }
        Some("Running") if is_current(pod, spec, status) => return,
        _ => set_status(false).await,
    };
}

fn can_be_scheduled(spec: &PodSpec, namespace: &str, claims: &Store<PersistentVolumeClaim>) -> bool {
    let mut wanted =
        spec.volumes.iter().flatten().filter_map(|volume| volume.persistent_volume_claim.as_ref());
    let is_usable = |name: &str| {
        let claim = claims.get(&ObjectRef::new(name).within(namespace));
        claim.is_some_and(|claim| volumes::is_bound(&claim) && claim.metadata.deletion_timestamp.is_none())
    };
    spec.scheduling_gates.iter().flatten().next().is_none()
        && wanted.all(|claim| is_usable(&claim.claim_name))
}
