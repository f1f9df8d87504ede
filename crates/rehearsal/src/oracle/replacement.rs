//! Finds Pods that were not replaced when their configuration changed. Such a Pod looks just like its replacement, so
//! no comparison of two states shows it.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{ClusterState, Difference, Footprint, Key, compare::changed_fields, normalize::name_prefix};

/// The states before and after a step.
type Change<'a> = [&'a ClusterState; 2];

/// The Pods of `run` that have outlived a change to a ConfigMap or Secret which no Pod has outlived in the references.
pub(crate) fn unreplaced_pods(
    references: [Change<'_>; 2],
    run: Change<'_>,
    scope: &Footprint,
) -> Vec<Difference> {
    let usual = references.map(|reference| survivors(reference, scope));
    let mut differences = Vec::new();
    for (configuration, pods) in survivors(run, scope) {
        if usual.iter().all(|usual| usual.get(&configuration).is_some_and(Vec::is_empty)) {
            differences.extend(pods.into_iter().map(|object| Difference {
                object,
                path: "/metadata/uid".into(),
                expected: Some(format!("new, since {configuration} has changed")),
                found: Some("as before".into()),
            }));
        }
    }
    differences
}

/// For each ConfigMap and Secret that Pods used and whose data have changed, those of the Pods that are still there.
fn survivors([before, after]: Change<'_>, scope: &Footprint) -> BTreeMap<Key, Vec<Key>> {
    let read = |state: &ClusterState, key: &Key| state.get(key)?.parse::<Value>().ok();
    let has_changed = |key: &Key| {
        before.get(key) != after.get(key)
            && read(before, key)
                .zip(read(after, key))
                .is_some_and(|(old, new)| !changed_fields(&old["data"], &new["data"]).is_empty())
    };
    let mut survivors: BTreeMap<Key, Vec<Key>> = BTreeMap::new();
    for key in before.keys().filter(|key| key.resource == "pods" && scope.contains(key)) {
        let pod = read(before, key).unwrap_or_default();
        let metadata = &pod["metadata"];
        let has_survived = read(after, key).is_some_and(|now| now["metadata"]["uid"] == metadata["uid"]);
        let name = name_prefix(metadata).map_or(key.name.clone(), |prefix| format!("{prefix}*").into());
        let mut used = Vec::new();
        find_configuration(&pod["spec"], key, &mut used);
        used.sort();
        used.dedup();
        for configuration in used.into_iter().filter(has_changed) {
            let survivor = has_survived.then(|| Key { name: name.clone(), ..key.clone() });
            survivors.entry(configuration).or_default().extend(survivor);
        }
    }
    survivors
}

/// Adds to `used` the ConfigMaps and Secrets that a part of a Pod's spec names, in volumes and in variables.
fn find_configuration(part: &Value, pod: &Key, used: &mut Vec<Key>) {
    part.as_array().into_iter().flatten().for_each(|item| find_configuration(item, pod, used));
    for (field, value) in part.as_object().into_iter().flatten() {
        let resource = match field.as_str() {
            "configMap" | "configMapRef" | "configMapKeyRef" => "configmaps",
            "secret" | "secretRef" | "secretKeyRef" => "secrets",
            _ => {
                find_configuration(value, pod, used);
                continue;
            }
        };
        let name = value["name"].as_str().or(value["secretName"].as_str());
        used.extend(name.map(|name| Key { resource: resource.into(), name: name.into(), ..pod.clone() }));
    }
}
