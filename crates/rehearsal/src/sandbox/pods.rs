//! The stand-in's single node, and the Pod lifecycle on it.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, PersistentVolumeClaim, Pod, PodSpec};
use kube::{
    ResourceExt,
    runtime::reflector::{ObjectRef, Store},
};
use serde_json::{Value, json};

use super::volumes;
use crate::Cluster;

const NODE: &str = "sandbox";
/// Addresses are from 198.18.0.0/15, which is set aside for tests. The API server would refuse loopback in Endpoints.
const NODE_ADDRESS: &str = "198.19.0.1";

pub(super) fn node() -> Value {
    let room = json!({"cpu": "1000", "memory": "1000Gi", "pods": "10000"});
    json!({
        "metadata": {"name": NODE, "labels": {"kubernetes.io/hostname": NODE, "kubernetes.io/os": "linux"}},
        "status": {
            "capacity": room,
            "allocatable": room,
            "addresses": [{"type": "InternalIP", "address": NODE_ADDRESS}],
            "conditions": [{"type": "Ready", "status": "True", "reason": "KubeletReady"}],
        },
    })
}

/// Makes a Pod's next change: binds it, marks it Ready, marks a Job's Pod Succeeded, or completes its deletion.
pub(super) async fn advance(cluster: &Cluster, pod: &Pod, claims: &Store<PersistentVolumeClaim>) {
    let (Some(spec), Some(status), Some(namespace)) = (&pod.spec, &pod.status, pod.namespace()) else {
        return;
    };
    let path = format!("/api/v1/namespaces/{namespace}/pods/{}", pod.name_any());
    let set_status = async |has_ended| {
        let patch = json!({"metadata": {"resourceVersion": pod.resource_version()}, "status": status_of(pod, spec, has_ended)});
        cluster.merge(&format!("{path}/status"), &patch).await
    };
    let runs_its_images = || {
        let running = status.container_statuses.iter().flatten().map(|running| Some(&running.image));
        running.eq(spec.containers.iter().map(|container| container.image.as_ref()))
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
        Some("Running") if runs_its_images() => return,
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

fn status_of(pod: &Pod, spec: &PodSpec, has_ended: bool) -> Value {
    let now = format!("{:.0}", Timestamp::now());
    let container = |container: &Container, has_ended: bool| {
        let state = match has_ended {
            true => {
                json!({"terminated": {"exitCode": 0, "reason": "Completed", "startedAt": now, "finishedAt": now}})
            }
            false => json!({"running": {"startedAt": now}}),
        };
        json!({"name": container.name, "image": container.image, "imageID": "", "restartCount": 0, "ready": !has_ended, "state": state})
    };
    let conditions = [
        ("PodScheduled", true),
        ("Initialized", true),
        ("ContainersReady", !has_ended),
        ("Ready", !has_ended),
    ];
    let conditions = conditions.map(|(kind, holds)| {
        json!({"type": kind, "status": if holds { "True" } else { "False" }, "lastTransitionTime": now})
    });
    // A Pod of the same name gets the same address in every run.
    let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one((pod.namespace(), pod.name_any()));
    let address = format!("198.18.{}.{}", hash as u8, (hash >> 8) as u8);
    json!({
        "phase": if has_ended { "Succeeded" } else { "Running" },
        "conditions": conditions,
        "hostIP": NODE_ADDRESS,
        "podIP": address,
        "podIPs": [{"ip": address}],
        "startTime": now,
        "initContainerStatuses": Vec::from_iter(spec.init_containers.iter().flatten().map(|each| container(each, true))),
        "containerStatuses": Vec::from_iter(spec.containers.iter().map(|each| container(each, has_ended))),
    })
}
