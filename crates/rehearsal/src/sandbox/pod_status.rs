//! The status that a kubelet would report for a Pod whose containers all work.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, Pod, PodCondition, PodSpec, PodStatus};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::pods::{NODE_ADDRESS, address_of};

/// Whether a running Pod's status still fits its spec and its readiness gates. Anything else that a workload has put
/// in the status is left as it is.
pub(super) fn is_current(pod: &Pod, spec: &PodSpec, status: &PodStatus) -> bool {
    let images = status.container_statuses.iter().flatten().map(|running| Some(&running.image));
    let has_gates = spec.readiness_gates.iter().flatten().next().is_some();
    let should_be_ready = holds(status, "ContainersReady") && are_gates_open(spec, status);
    images.eq(spec.containers.iter().map(|container| container.image.as_ref()))
        && (!has_gates || holds(status, "Ready") == should_be_ready)
        && status.observed_generation.is_none_or(|seen| Some(seen) == pod.metadata.generation)
}

pub(super) fn status_of(pod: &Pod, spec: &PodSpec, old: &PodStatus, has_ended: bool) -> Value {
    let now = json!(format!("{:.0}", Timestamp::now()));
    let began = old.start_time.as_ref().map_or(now.clone(), |time| json!(time));
    let container = |container: &Container, has_ended: bool, is_ready: bool| {
        let state = match has_ended {
            true => {
                json!({"terminated": {"exitCode": 0, "reason": "Completed", "startedAt": began, "finishedAt": now}})
            }
            false => json!({"running": {"startedAt": began}}),
        };
        json!({
            "name": container.name,
            "image": container.image,
            "imageID": container.image,
            "containerID": format!("sandbox://{}", container.name),
            "restartCount": 0,
            "started": !has_ended,
            "ready": is_ready,
            "state": state,
            "resources": container.resources,
        })
    };
    // A sidecar runs as long as the other containers. An init container that has succeeded counts as ready.
    let init = spec.init_containers.iter().flatten().map(|each| match each.restart_policy.as_deref() {
        Some("Always") => container(each, has_ended, !has_ended),
        _ => container(each, true, true),
    });
    let on_host = spec.host_network == Some(true);
    let address = if on_host {
        NODE_ADDRESS.into()
    } else {
        address_of(&pod.namespace().unwrap_or_default(), &pod.name_any())
    };
    json!({
        "phase": if has_ended { "Succeeded" } else { "Running" },
        "observedGeneration": pod.metadata.generation,
        "conditions": conditions(spec, old, has_ended, &now),
        "hostIP": NODE_ADDRESS,
        "hostIPs": [{"ip": NODE_ADDRESS}],
        "podIP": address,
        "podIPs": [{"ip": address}],
        "startTime": began,
        "initContainerStatuses": Vec::from_iter(init),
        "containerStatuses": Vec::from_iter(spec.containers.iter().map(|each| container(each, has_ended, !has_ended))),
    })
}

/// The kubelet's conditions, after those that others have set.
fn conditions(spec: &PodSpec, old: &PodStatus, has_ended: bool, now: &Value) -> Vec<Value> {
    let completed = has_ended.then_some("PodCompleted");
    let gated = (!are_gates_open(spec, old)).then_some("ReadinessGatesNotReady");
    // Each condition, with the reason why it is false.
    let own = [
        ("PodReadyToStartContainers", completed),
        ("Initialized", None),
        ("Ready", completed.or(gated)),
        ("ContainersReady", completed),
        ("PodScheduled", None),
    ];
    let others =
        old.conditions.iter().flatten().filter(|each| own.iter().all(|(kind, _)| each.type_ != *kind));
    let own = own.map(|(kind, reason)| {
        let status = if reason.is_none() { "True" } else { "False" };
        let since = find(old, kind)
            .filter(|old| old.status == status)
            .and_then(|old| old.last_transition_time.as_ref());
        let since = since.map_or(now.clone(), |time| json!(time));
        json!({"type": kind, "status": status, "reason": reason, "lastTransitionTime": since})
    });
    others.map(|each| json!(each)).chain(own).collect()
}

fn are_gates_open(spec: &PodSpec, status: &PodStatus) -> bool {
    spec.readiness_gates.iter().flatten().all(|gate| holds(status, &gate.condition_type))
}

fn holds(status: &PodStatus, kind: &str) -> bool {
    find(status, kind).is_some_and(|condition| condition.status == "True")
}

fn find<'a>(status: &'a PodStatus, kind: &str) -> Option<&'a PodCondition> {
    status.conditions.iter().flatten().find(|condition| condition.type_ == kind)
}
