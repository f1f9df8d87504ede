//! Removes what says nothing about a controller's work: fields that the user ignores, and traces of an object's past.

use std::collections::{BTreeMap, HashSet};

use gate::layers::fault::{Invalid, Match};
use jiff::{SignedDuration, Timestamp};
use kube::api::DynamicObject;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{ClusterState, Footprint, Key};

/// The alphabet of the five characters that the API server appends to a `generateName`.
const RANDOM_LETTERS: &str = "bcdfghjklmnpqrstvwxz2456789";
/// A timestamp this near to the present is taken for a clock reading, and is masked. Any other is compared.
const CLOCK_RANGE: SignedDuration = SignedDuration::from_hours(24);
/// Stands for an address or a port that the API server has picked.
const ALLOCATED: &str = "<allocated>";
/// Stands for a clock reading.
pub(super) const TIME: &str = "<time>";
/// The field that marks a false condition which was true before.
pub(super) const ONCE_TRUE: &str = "(once true)";
/// Annotations and labels that record an object's past, not its state.
const HISTORY_KEYS: [&str; 4] = [
    "deployment.kubernetes.io/desired-replicas",
    "deployment.kubernetes.io/max-replicas",
    "endpoints.kubernetes.io/last-change-trigger-time",
    "kubectl.kubernetes.io/last-applied-configuration",
];

/// An item of a workload's `ignore`.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Ignored {
    pub(super) resource: String,
    /// A JSON pointer, in which `*` stands for every key or item. Without it, the whole resource is ignored.
    #[serde(skip_serializing_if = "Option::is_none")]
    path: Option<String>,
}

impl Ignored {
    pub(crate) fn check(&self) -> Result<(), Invalid> {
        let matcher = Match { resources: Some(vec![self.resource.clone()]), ..Match::default() };
        matcher.check().map_err(|invalid| Invalid::new("resource", invalid.cause))?;
        Invalid::unless(
            !self.resource.contains('/'),
            "resource",
            "give the resource alone, and its part as `path`",
        )?;
        let is_pointer = self.path.as_ref().is_none_or(|path| path.starts_with('/') && path.len() > 1);
        Invalid::unless(is_pointer, "path", "give a JSON pointer, such as /status/lastSync")
    }

    pub(crate) fn is_all_of(&self, resource: &str) -> bool {
        self.path.is_none() && self.is_for(resource)
    }

    /// Whether this names the difference that `unreplaced_pods` reports.
    pub(crate) fn is_age_of_pods(&self) -> bool {
        self.is_for("pods") && self.path.as_deref() == Some("/metadata/uid")
    }

    pub(super) fn is_for(&self, resource: &str) -> bool {
        ["*", resource, resource.split('.').next().unwrap_or_default()].contains(&self.resource.as_str())
    }
}

/// The object as the mirror stores it. A write that leaves this form unchanged does not restart the wait to settle.
pub(super) fn stored(resource: &str, mut object: DynamicObject, ignore: &[Ignored]) -> Value {
    // A node port that no field manager owns was allocated by the API server.
    let mut owned =
        object.metadata.managed_fields.iter().flatten().filter_map(|entry| entry.fields_v1.as_ref());
    let has_picked_ports =
        resource == "services" && !owned.any(|fields| fields.0.to_string().contains("f:nodePort"));
    // List items lack `apiVersion` and `kind`, whereas objects in watch events have them.
    object.types = None;
    object.metadata.managed_fields = None;
    object.metadata.resource_version = None;
    object.metadata.generation = None;
    let uid = object.metadata.uid.clone();
    let mut object = serde_json::to_value(object).unwrap_or_default();
    for path in
        ignore.iter().filter(|ignored| ignored.is_for(resource)).filter_map(|ignored| ignored.path.as_ref())
    {
        let parts = path.trim_end_matches('/').split('/').skip(1);
        remove(&mut object, &Vec::from_iter(parts.map(|part| part.replace("~1", "/").replace("~0", "~"))));
    }
    object["metadata"]["uid"] = uid.into();
    // An old API server gives a Service new node ports at every update that leaves them out.
    let ports = object.pointer_mut("/spec/ports").filter(|_| has_picked_ports).and_then(Value::as_array_mut);
    for port in ports.into_iter().flatten().filter_map(|port| port.get_mut("nodePort")) {
        *port = ALLOCATED.into();
    }
    object
}

/// Marks the conditions of `object` that are false, and that were true in `old` or before.
pub(super) fn mark_past_conditions(old: &Value, object: &mut Value) {
    let conditions =
        object.pointer_mut("/status/conditions").and_then(Value::as_array_mut).into_iter().flatten();
    for condition in conditions.filter(|condition| condition["status"] == "False") {
        let mut earlier = old["status"]["conditions"].as_array().into_iter().flatten();
        if earlier.any(|each| {
            each["type"] == condition["type"] && (each["status"] == "True" || each[ONCE_TRUE] == true)
        }) {
            condition[ONCE_TRUE] = true.into();
        }
    }
}

fn remove(value: &mut Value, path: &[String]) {
    let Some((part, rest)) = path.split_first() else { return *value = Value::Null };
    let is_picked = |key: &str| part == "*" || part == key;
    match value {
        Value::Object(fields) if rest.is_empty() => fields.retain(|key, _| !is_picked(key)),
        Value::Object(fields) => {
            fields.iter_mut().filter(|(key, _)| is_picked(key)).for_each(|(_, field)| remove(field, rest))
        }
        Value::Array(items) => {
            let picked = items.iter_mut().enumerate().filter(|(index, _)| is_picked(&index.to_string()));
            picked.for_each(|(_, item)| remove(item, rest));
        }
        _ => {}
    }
}

/// The objects in a `Footprint`, ready to compare. Objects with generated names share the key `prefix*`.
pub(super) type State = BTreeMap<Key, Vec<Value>>;

pub(super) fn state(snapshot: &ClusterState, scope: &Footprint) -> State {
    let in_scope = snapshot.iter().filter(|(key, _)| scope.contains(key));
    let objects: Vec<(&Key, Value)> =
        in_scope.filter_map(|(key, text)| Some((key, serde_json::from_str(text).ok()?))).collect();
    let uids = objects.iter().filter_map(|(_, object)| object["metadata"]["uid"].as_str());
    let cleaner = Cleaner { uids: uids.map(String::from).collect(), now: Timestamp::now() };
    let mut state = State::new();
    for (key, mut object) in objects.into_iter().filter(|(key, object)| !is_history(&key.resource, object)) {
        let mut key = key.clone();
        if let Some(prefix) = name_prefix(&object["metadata"]) {
            key.name = format!("{prefix}*").into();
            object["metadata"]["name"] = key.name.as_str().into();
        }
        if let Some(metadata) = object["metadata"].as_object_mut() {
            metadata.retain(|field, _| !["creationTimestamp", "selfLink", "uid"].contains(&field.as_str()));
        }
        // The keys under `data` are the user's own, so keep even one named `generation`, which `clean` would drop.
        let data = object.get_mut("data").filter(|data| data.is_object()).map(Value::take);
        cleaner.clean(&mut object);
        for (key, mut value) in data.into_iter().filter_map(|data| data.as_object().cloned()).flatten() {
            cleaner.clean(&mut value);
            object["data"][key] = value;
        }
        state.entry(key).or_default().push(object);
    }
    state
}

/// The `generateName`, if the name was generated from it. A StatefulSet's Pods have the field, but fixed names.
pub(super) fn name_prefix(metadata: &Value) -> Option<&str> {
    let prefix = metadata["generateName"].as_str()?;
    let name = metadata["name"].as_str()?;
    let (stem, suffix) = name.split_at_checked(name.len().checked_sub(5)?)?;
    let is_from_prefix = prefix == stem || (prefix.len() > stem.len() && name.len() == 63);
    (is_from_prefix && suffix.chars().all(|letter| RANDOM_LETTERS.contains(letter))).then_some(prefix)
}

/// Whether objects of this resource are revisions of another object, whose controller prunes them.
pub(crate) fn is_revision(resource: &str) -> bool {
    matches!(resource, "controllerrevisions.apps" | "replicasets.apps")
}

fn is_history(resource: &str, object: &Value) -> bool {
    let is_empty =
        || object["spec"]["replicas"] == 0 && object["status"]["replicas"].as_u64().unwrap_or(0) == 0;
    resource == "controllerrevisions.apps" || (resource == "replicasets.apps" && is_empty())
}

struct Cleaner {
    /// The UIDs of existing objects, which are masked. A dangling UID is kept, and so shows as a difference.
    uids: HashSet<String>,
    now: Timestamp,
}

impl Cleaner {
    fn clean(&self, value: &mut Value) {
        match value {
            Value::Object(fields) => fields.retain(|key, field| {
                if let ("annotations" | "labels", Value::Object(marks)) = (key.as_str(), &mut *field) {
                    marks.retain(|mark, _| !is_history_mark(mark, key == "annotations"));
                }
                self.clean(field);
                if matches!(key.as_str(), "podIP" | "podIPs")
                    || (key.starts_with("clusterIP") && !is_headless(field))
                {
                    *field = ALLOCATED.into();
                }
                let is_counter =
                    matches!(key.as_str(), "generation" | "resourceVersion") || key.ends_with("Generation");
                // Such as `lastScaleTime`, which is absent if a state was skipped.
                let is_past_event = key.starts_with("last") && field == TIME;
                let is_blank = field.is_null()
                    || field.as_array().is_some_and(Vec::is_empty)
                    || is_blank_map(key, field);
                !(is_counter || is_past_event || is_blank)
            }),
            Value::Array(items) => items.iter_mut().for_each(|item| self.clean(item)),
            Value::String(text) if self.uids.contains(text) => *text = "<uid>".into(),
            Value::String(text) if self.is_clock_time(text) => *text = TIME.into(),
            _ => {}
        }
    }

    fn is_clock_time(&self, text: &str) -> bool {
        text.parse::<Timestamp>().is_ok_and(|time| time.duration_since(self.now).abs() < CLOCK_RANGE)
    }
}

fn is_history_mark(key: &str, is_annotation: bool) -> bool {
    let key = key.to_lowercase();
    HISTORY_KEYS.contains(&key.as_str())
        || key.ends_with("generation")
        || (is_annotation && key.contains("revision"))
}

fn is_headless(address: &Value) -> bool {
    address == "None" || address[0] == "None"
}

/// Whether the field is an empty map that equals an absent one. Elsewhere, as in `emptyDir: {}`, the two differ.
fn is_blank_map(key: &str, field: &Value) -> bool {
    matches!(key, "annotations" | "labels" | "data" | "status" | "uncountedTerminatedPods")
        && field.as_object().is_some_and(|fields| fields.is_empty())
}
