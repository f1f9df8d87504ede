//! Proposes changes to an object, from its values and its schema, with the most promising first.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use crate::{manifest::remove_nulls, quantity};

/// How many levels of fields that the object lacks are looked at.
const MAX_ABSENT_DEPTH: usize = 3;
/// How many of an enum's other values are tried.
const MAX_CHOICES: usize = 2;
/// How the names of counts end.
const COUNTS: [&str; 9] =
    ["replicas", "count", "size", "nodes", "instances", "members", "shards", "workers", "parallelism"];
/// How the names of Kubernetes' own types end. An operator passes those on, so their many absent fields are left alone.
const PASSED_ON: [&str; 15] = [
    "affinity",
    "securitycontext",
    "probe",
    "lifecycle",
    "metadata",
    "dnsconfig",
    "selector",
    "strategy",
    "template",
    "templatespec",
    "podspec",
    "statefulset",
    "valuefrom",
    "datasource",
    "resources",
];
/// A port that nothing else is likely to have.
const SPARE_PORT: i64 = 18_080;

/// How likely a change is to make an operator add or remove something.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Count,
    Storage,
    Feature,
    Setting,
    Detail,
}

#[derive(Clone)]
pub(crate) struct Change {
    rank: Rank,
    /// Such as `spec.nodeSets.0.count`.
    pub(super) field: String,
    /// Such as `raise`.
    pub(super) verb: &'static str,
    /// Such as `raise spec.size to 3`.
    pub(super) words: String,
    /// The merge patches that make the change, and undo it.
    pub(super) forth: Map<String, Value>,
    pub(super) back: Map<String, Value>,
}

impl Change {
    pub(super) fn is_promising(&self) -> bool {
        self.rank <= Rank::Feature
    }
}

/// One field, whether or not the object has it.
struct Field<'a> {
    path: Vec<&'a str>,
    /// What the sample says, and what is stored once defaults are filled in. Either may be null.
    given: &'a Value,
    stored: &'a Value,
    schema: &'a Value,
    is_required: bool,
    /// How many of the last parts of `path` the stored object lacks.
    absent: usize,
    is_passed_on: bool,
}

/// `given` is the sample, and `stored` the same object as the server returns it. `schema` may be null.
pub(super) fn changes(given: &Value, stored: &Value, schema: &Value) -> Vec<Change> {
    // A patch cannot restore a null.
    let mut stored = stored.clone();
    remove_nulls(&mut stored);
    let stored = &stored;
    let root =
        Field { path: Vec::new(), given, stored, schema, is_required: true, absent: 0, is_passed_on: false };
    let is_content =
        |field: &Field<'_>| !["apiVersion", "kind", "metadata", "status"].contains(&field.path[0]);
    let mut left = Vec::from_iter(root.children().into_iter().filter(is_content));
    let mut found = Vec::new();
    while let Some(field) = left.pop() {
        for (rank, verb, value) in field.proposals() {
            let place = (rank, field.given.is_null(), field.path.len(), verb != "raise", field.path.clone());
            found.push((place, field.change(given, stored, rank, verb, value)));
        }
        left.extend(field.children());
    }
    found.sort_by(|(one, _), (other, _)| one.cmp(other));
    found.into_iter().map(|(_, change)| change).collect()
}

impl<'a> Field<'a> {
    /// The last part of the path that is no index, in lower case.
    fn name(&self) -> String {
        self.path.iter().rfind(|part| part.parse::<usize>().is_err()).unwrap_or(&"").to_lowercase()
    }

    fn children(&self) -> Vec<Self> {
        let is_passed_on = self.is_passed_on
            || PASSED_ON.iter().any(|ending| self.name().ends_with(ending))
            || self.schema["properties"]["containers"].is_object();
        let child = |part, given, stored: &'a Value, schema, is_required| Self {
            path: [&self.path[..], &[part]].concat(),
            given,
            stored,
            schema,
            is_required,
            absent: if stored.is_null() { self.absent + 1 } else { 0 },
            is_passed_on,
        };
        if let Value::Array(items) = self.stored {
            // The first two items stand for the rest.
            let items = items.iter().zip(["0", "1"]).enumerate();
            let item =
                |(index, (item, part))| child(part, &self.given[index], item, &self.schema["items"], true);
            return items.map(item).collect();
        }
        let keys = |value: &'a Value| value.as_object().into_iter().flat_map(Map::keys);
        let can_have_fields = self.stored.is_object() || self.stored.is_null();
        let described = keys(&self.schema["properties"])
            .filter(|_| can_have_fields && !is_passed_on && self.absent < MAX_ABSENT_DEPTH);
        let required = self.schema["required"].as_array();
        let field = |key: &'a String| {
            let schema = self.schema["properties"].get(key).unwrap_or(&self.schema["additionalProperties"]);
            let is_required = required.is_some_and(|names| names.iter().any(|name| name == key));
            child(key, &self.given[key], &self.stored[key], schema, is_required)
        };
        BTreeSet::from_iter(keys(self.stored).chain(described)).into_iter().map(field).collect()
    }

    /// The field's new values, each with a verb. Null removes it.
    fn proposals(&self) -> Vec<(Rank, &'static str, Value)> {
        let name = self.name();
        let is_near_top = self.path.len() <= 3 && !self.is_passed_on;
        let feature = if is_near_top { Rank::Feature } else { Rank::Setting };
        let mut found = match (self.stored, self.schema["type"].as_str()) {
            (Value::Number(_), _) | (Value::Null, Some("integer")) => self.numbers(&name),
            (Value::Bool(_), _) | (Value::Null, Some("boolean")) => {
                let is_switch = !self.given.is_null() || name.contains("enable") || name.contains("disable");
                let is_on = self.stored.as_bool().or(self.schema["default"].as_bool()).unwrap_or(false);
                let rank = if is_switch && !self.is_passed_on { Rank::Feature } else { Rank::Setting };
                vec![(rank, "set", json!(!is_on))]
            }
            (Value::String(text), _) if let Some(doubled) = quantity::doubled(text) => {
                let is_storage = !["cpu", "memory"].iter().any(|part| name.contains(part));
                vec![(if is_storage { Rank::Storage } else { Rank::Setting }, "raise", doubled.into())]
            }
            (Value::String(text), _) if name.ends_with("image") && !text.contains('@') => {
                vec![(Rank::Setting, "set", format!("{text}-2").into())]
            }
            (Value::Array(items), _) if items.len() > 1 && !self.given.is_null() => {
                let rank = if is_count(&name) { Rank::Count } else { feature };
                vec![(rank, "shorten", items[..items.len() - 1].into())]
            }
            (Value::Null, Some("object")) if self.absent == 1 && is_near_top => {
                let is_feature = self.schema["properties"].is_object() && self.schema["required"].is_null();
                Vec::from_iter(is_feature.then(|| (Rank::Detail, "add", json!({}))))
            }
            _ => Vec::new(),
        };
        let others = self.schema["enum"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|other| *other != self.stored && !self.is_passed_on);
        found.extend(others.take(MAX_CHOICES).map(|other| (Rank::Setting, "set", other.clone())));
        if !self.given.is_null() && !self.is_required && !self.is_passed_on && self.path != ["spec"] {
            let is_part = self.given.is_object() || self.given.is_array() || name.ends_with("port");
            found.push((if is_part { feature } else { Rank::Detail }, "remove", Value::Null));
        }
        found
    }

    fn numbers(&self, name: &str) -> Vec<(Rank, &'static str, Value)> {
        let present = self.stored.as_i64().or(self.schema["default"].as_i64());
        let least = self.schema["minimum"].as_i64();
        let found = match present {
            Some(count) if is_count(name) => {
                vec![
                    (Rank::Count, "raise", count.saturating_add(1)),
                    (Rank::Count, "lower", count.saturating_sub(1)),
                ]
            }
            None if is_count(name) => {
                vec![(Rank::Setting, "set", least.unwrap_or(0).max(1).saturating_add(1))]
            }
            // Many features are on while they have a port.
            None | Some(0) if name.ends_with("port") && self.absent <= 1 => {
                vec![(Rank::Feature, "set", SPARE_PORT)]
            }
            Some(number) if !self.is_passed_on => vec![(Rank::Detail, "raise", number.saturating_add(1))],
            _ => Vec::new(),
        };
        let range = least.unwrap_or(0)..=self.schema["maximum"].as_i64().unwrap_or(i64::MAX);
        let allowed = found.into_iter().filter(|(.., number)| range.contains(number));
        allowed.map(|(rank, verb, number)| (rank, verb, number.into())).collect()
    }

    fn change(&self, given: &Value, stored: &Value, rank: Rank, verb: &'static str, value: Value) -> Change {
        let field = self.path.join(".");
        let words = match value {
            Value::Null | Value::Array(_) | Value::Object(_) => format!("{verb} {field}"),
            _ => format!("{verb} {field} to {value}"),
        };
        let mut changed = stored.clone();
        let place = self.path.iter().fold(&mut changed, |parent, part| {
            match (parent.is_array(), part.parse::<usize>()) {
                (true, Ok(index)) => &mut parent[index],
                _ => &mut parent[*part],
            }
        });
        *place = value;
        remove_nulls(&mut changed);
        Change {
            rank,
            field,
            verb,
            words,
            forth: merge_patch(given, stored, &changed, 0),
            back: merge_patch(given, &changed, stored, 0),
        }
    }
}

fn is_count(name: &str) -> bool {
    COUNTS.iter().any(|ending| name.ends_with(ending))
}

/// The JSON merge patch that turns one object into another. Within a part that the sample leaves to a default, it also
/// repeats what stays, so that the sample with this patch can be created afresh: a default is only for an absent part.
fn merge_patch(given: &Value, from: &Value, to: &Value, depth: usize) -> Map<String, Value> {
    let is_default = given.is_null() && depth > 1;
    let keys = [from, to].into_iter().filter_map(Value::as_object).flat_map(Map::keys);
    let patches = keys.filter(|key| is_default || from[key] != to[key]).map(|key| {
        let is_merged = from[key].is_object() && to[key].is_object();
        let patch = if is_merged {
            merge_patch(&given[key], &from[key], &to[key], depth + 1).into()
        } else {
            to[key].clone()
        };
        (key.clone(), patch)
    });
    patches.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_and_sizes_come_first_and_each_change_can_be_undone() {
        let given = json!({"spec": {"pools": [{"name": "a", "count": 1}], "tls": {"enabled": true}, "image": "db:1"}});
        let mut stored = given.clone();
        json_patch::merge(
            &mut stored,
            &json!({"spec": {"replicas": 3, "disk": "10Gi"}, "status": {"replicas": 3}}),
        );
        let flag = json!({"properties": {"enabled": {"type": "boolean"}}, "type": "object"});
        let spec = json!({
            "required": ["image", "pools"],
            "properties": {
                "replicas": {"type": "integer", "maximum": 3},
                "pools": {"items": {"required": ["name", "count"], "properties": {"count": {"minimum": 1}}}},
                "uiPort": {"type": "integer"},
                "backup": flag,
                "mode": {"enum": ["Fast"]},
                "podSecurityContext": {"properties": {"runAsNonRoot": {"type": "boolean"}}},
            },
        });
        let all = changes(&given, &stored, &json!({"properties": {"spec": spec}}));
        assert_eq!(
            Vec::from_iter(all.iter().map(|change| change.words.as_str())),
            [
                "raise spec.pools.0.count to 2",
                "lower spec.replicas to 2",
                r#"raise spec.disk to "20Gi""#,
                "remove spec.tls",
                "set spec.tls.enabled to false",
                "set spec.uiPort to 18080",
                "set spec.backup.enabled to true",
                r#"set spec.image to "db:1-2""#,
                r#"set spec.mode to "Fast""#,
                "remove spec.tls.enabled",
                "add spec.backup",
            ]
        );
        assert_eq!(json!(all[0].forth), json!({"spec": {"pools": [{"name": "a", "count": 2}]}}));
        for Change { forth, back, words, .. } in all {
            let mut object = stored.clone();
            json_patch::merge(&mut object, &forth.into());
            assert_ne!(object, stored, "{words}");
            json_patch::merge(&mut object, &back.into());
            assert_eq!(object, stored, "{words}");
        }
    }
}
