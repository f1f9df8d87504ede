//! Compares a state with those of the two reference runs. A value counts only where the references agree on it.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::Value;

use super::{
    ClusterState, Footprint, Key, SecretValues,
    normalize::{self, ONCE_TRUE},
};
use crate::{layers::record::clipped, quantity};

/// The most candidates that a list item is diffed against to find its counterpart. An equal item is always found.
const MAX_CANDIDATES: usize = 64;
const HIDDEN: &str = "(a Secret's value)";

/// One difference between a run's state and the reference's.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Difference {
    #[serde(serialize_with = "as_text")]
    pub(crate) object: Key,
    /// A JSON pointer. Empty if the whole object is missing or extra.
    pub(crate) path: String,
    /// Truncated JSON. `None` if there is no such object or field.
    pub(crate) expected: Option<String>,
    pub(crate) found: Option<String>,
}

fn as_text<S: serde::Serializer>(key: &Key, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(key)
}

impl Difference {
    /// The difference for an object that keeps changing. `path` is the changing field, if known.
    pub(crate) fn restless(object: Key, path: Option<String>) -> Self {
        let expected = Some("at rest".into());
        let found = Some("still changing".into());
        Self { object, path: path.unwrap_or("/".into()), expected, found }
    }

    /// The same difference, with the reference as the side that is wrong.
    pub(crate) fn reversed(self) -> Self {
        Self { expected: self.found, found: self.expected, ..self }
    }

    /// Whether a condition has another status, or only one side has it.
    pub(crate) fn is_other_condition(&self) -> bool {
        self.path.starts_with("/status/conditions")
            && (self.path.ends_with("/status") || self.expected.is_none() || self.found.is_none())
    }

    pub(crate) fn is_extra_object(&self) -> bool {
        self.path.is_empty() && self.expected.is_none()
    }
}

impl std::fmt::Display for Difference {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { object, path, expected, found } = self;
        match (path.as_str(), expected, found.as_deref()) {
            ("", None, _) => write!(f, "{object} is extra"),
            ("", ..) => write!(f, "{object} is missing"),
            (_, None, found) => {
                write!(f, "{object}: {path} is {}, and should be absent", found.unwrap_or_default())
            }
            (_, Some(expected), found) => {
                write!(f, "{object}: {path} is {}, and should be {expected}", found.unwrap_or("absent"))
            }
        }
    }
}

#[derive(Default)]
pub(crate) struct Comparison {
    pub(crate) differences: Vec<Difference>,
    /// The groups of objects that were not compared, because the two reference runs have different numbers of them.
    pub(crate) unsteady: Vec<Key>,
}

pub(crate) fn compare(
    [first, second]: [&ClusterState; 2],
    run: &ClusterState,
    scope: &Footprint,
    secrets: &SecretValues,
) -> Comparison {
    let states = [first, second, run].map(|snapshot| normalize::state(snapshot, scope));
    let mut comparison = Comparison::default();
    for (group, [first, second, run]) in groups(&states) {
        if first.len() != second.len() {
            comparison.unsteady.push(group);
            continue;
        }
        for (expected, found) in pair_up(&first, &second, &run) {
            let metadata = &found
                .map(|(_, object)| object)
                .or(expected.map(|[object, _]| object))
                .unwrap_or(&Value::Null)["metadata"];
            let text = |field: &str| metadata[field].as_str().map(Into::into);
            let namespace = text("namespace").unwrap_or_default();
            let name = text("name").unwrap_or(group.name.clone());
            let object = Key { namespace, name, ..group.clone() };
            let mut mismatches = Vec::new();
            match (expected, found) {
                (Some(expected), Some((_, found))) => walk(expected, found, "", &mut mismatches),
                _ => mismatches.push(Mismatch::of("", expected, found)),
            }
            let show = |path: &str, value: Option<&Value>| {
                let text = value.filter(|value| !value.is_null())?.to_string();
                Some(match path {
                    "" => "the object".into(),
                    _ if group.resource == "secrets" || secrets.are_in(&text) => HIDDEN.into(),
                    _ => clipped(&text).into(),
                })
            };
            comparison.differences.extend(mismatches.into_iter().map(
                |Mismatch { path, expected, found }| Difference {
                    object: object.clone(),
                    expected: show(&path, expected),
                    found: show(&path, found),
                    path: clipped(&path).into(),
                },
            ));
        }
    }
    comparison
}

/// The JSON pointers of the fields in which two versions of an object differ.
pub(super) fn changed_fields(old: &Value, new: &Value) -> Vec<String> {
    let mut mismatches = Vec::new();
    walk([old, old], new, "", &mut mismatches);
    let mut paths = Vec::from_iter(mismatches.iter().map(|mismatch| clipped(&mismatch.path).into()));
    paths.dedup();
    paths
}

/// Groups the objects of the three states for comparison, by name. A name that only one reference run has shows that
/// the resource gets random names, so all its objects that are not in both reference runs form one group.
fn groups(states: &[normalize::State; 3]) -> BTreeMap<Key, [Vec<&Value>; 3]> {
    let is_steady = |key: &Key| states[0].contains_key(key) && states[1].contains_key(key);
    let unsteady = states[..2].iter().flat_map(|state| state.keys()).filter(|key| !is_steady(key));
    let pooled = BTreeSet::from_iter(unsteady.map(Key::collection));
    let mut groups: BTreeMap<Key, [Vec<&Value>; 3]> = BTreeMap::new();
    for (index, state) in states.iter().enumerate() {
        for (key, objects) in state {
            let group = pooled.get(&key.collection()).filter(|_| !is_steady(key)).unwrap_or(key);
            groups.entry(group.clone()).or_default()[index].extend(objects);
        }
    }
    groups
}

/// A value in each of the two references.
type Expected<'a> = [&'a Value; 2];
/// An item of the run's list, with its index.
type Found<'a> = (usize, &'a Value);

struct Mismatch<'a> {
    path: String,
    expected: Option<&'a Value>,
    found: Option<&'a Value>,
}

impl<'a> Mismatch<'a> {
    fn of(path: &str, expected: Option<Expected<'a>>, found: Option<Found<'a>>) -> Self {
        Self {
            path: path.into(),
            expected: expected.map(|[first, _]| first),
            found: found.map(|(_, found)| found),
        }
    }
}

/// Adds to `out` each field in which `found` differs from the references. An absent field is `Null`.
fn walk<'a>([first, second]: Expected<'a>, found: &'a Value, path: &str, out: &mut Vec<Mismatch<'a>>) {
    match (first, second, found) {
        _ if found == first || found == second || quantity::are_equal(first, found) => {}
        // A controller may write a file's lines from a map, and two references can agree on their order by chance.
        (Value::String(one), _, Value::String(text)) if sorted_lines(one) == sorted_lines(text) => {}
        (Value::Object(one), Value::Object(other), Value::Object(fields)) => {
            let has_random_keys = one.keys().any(|key| !other.contains_key(key))
                && other.keys().any(|key| !one.contains_key(key));
            for key in BTreeSet::from_iter(one.keys().chain(fields.keys().filter(|_| !has_random_keys))) {
                if key == ONCE_TRUE {
                    continue;
                }
                let path = format!("{path}/{}", key.replace('~', "~0").replace('/', "~1"));
                walk([&first[key], &second[key]], &found[key], &path, out);
            }
        }
        (Value::Array(one), Value::Array(other), Value::Array(items)) if one.len() == other.len() => {
            let [one, other, items] = [one, other, items].map(Vec::from_iter);
            for (expected, found) in pair_up(&one, &other, &items) {
                let path = format!("{path}/{}", found.map_or("-".into(), |(index, _)| index.to_string()));
                match (expected, found) {
                    (Some(expected), Some((_, found))) => walk(expected, found, &path, out),
                    // Many controllers add a condition only when it first holds, so one that has ceased to is mere history.
                    (Some([item, _]), None) | (None, Some((_, item))) if item[ONCE_TRUE] == true => {}
                    _ => out.push(Mismatch::of(&path, expected, found)),
                }
            }
        }
        // A field that differs between the references may have any value, but must exist if both have it.
        _ if first != second && (!found.is_null() || first.is_null() || second.is_null()) => {}
        _ => out.push(Mismatch { path: path.into(), expected: Some(first), found: Some(found) }),
    }
}

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines = Vec::from_iter(text.split('\n'));
    lines.sort_unstable();
    lines
}

/// Pairs the items of three lists in any order, since a controller may build a list from a map. `first` and `second`
/// have the same length.
fn pair_up<'a>(
    first: &[&'a Value],
    second: &[&'a Value],
    found: &[&'a Value],
) -> Vec<(Option<Expected<'a>>, Option<Found<'a>>)> {
    let twice = Vec::from_iter(first.iter().map(|item| [*item; 2]));
    let both = closest(twice, second).into_iter().filter_map(|(one, other)| Some([one?[0], other?.1]));
    closest(both.collect(), found)
}

/// Pairs each expected item with the found item that differs least from it. Exact matches are paired first.
fn closest<'a>(
    expected: Vec<Expected<'a>>,
    found: &[&'a Value],
) -> Vec<(Option<Expected<'a>>, Option<Found<'a>>)> {
    let mut free = Vec::from_iter(found.iter().copied().enumerate());
    let mut pairs = Vec::new();
    let mut left = expected;
    if let ([expected], [found]) = (&left[..], &free[..]) {
        return vec![(Some(*expected), Some(*found))];
    }
    let distances = |expected: Expected<'a>, free: &[Found<'a>]| {
        Vec::from_iter(free.iter().take(MAX_CANDIDATES).map(|(_, found)| {
            let mut mismatches = Vec::new();
            walk(expected, found, "", &mut mismatches);
            mismatches.len()
        }))
    };
    type Choose<'a, 'b> = &'b dyn Fn(Expected<'a>, &[Found<'a>]) -> Option<usize>;
    let identity =
        |item: &'a Value| ["type", "name"].map(|key| &item[key]).into_iter().find(|id| id.is_string());
    let rounds: [Choose<'a, '_>; 4] = [
        &|expected, free| free.iter().position(|(_, found)| expected.contains(found)),
        &|expected, free| distances(expected, free).iter().position(|distance| *distance == 0),
        &|expected, free| {
            free.iter()
                .position(|(_, found)| identity(found).is_some() && identity(found) == identity(expected[0]))
        },
        &|expected, free| distances(expected, free).into_iter().zip(0..).min().map(|(_, index)| index),
    ];
    for choose in rounds {
        left.retain(|expected| {
            let chosen = choose(*expected, &free);
            pairs.extend(chosen.map(|index| (Some(*expected), Some(free.remove(index)))));
            chosen.is_none()
        });
    }
    let missing = left.into_iter().map(|expected| (Some(expected), None));
    pairs.into_iter().chain(missing).chain(free.into_iter().map(|found| (None, Some(found)))).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_order_of_lines_and_the_unit_of_a_quantity_are_no_change() {
        let old = json!({"file": "a=1\nb=2\n", "cpu": "2000m"});
        assert!(changed_fields(&old, &json!({"file": "b=2\na=1\n", "cpu": "2"})).is_empty());
        assert_eq!(changed_fields(&old, &json!({"file": "b=1\na=2\n", "cpu": "2m"})), ["/cpu", "/file"]);
    }
}
