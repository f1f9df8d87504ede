//! The differences that a sound controller shows too, once a plan has taken it along another path than the reference.

use std::{collections::HashSet, sync::Arc};

use compact_str::CompactString;
use serde_json::Value;

use super::{ClusterState, Difference, Key, normalize::TIME};

/// Resources whose objects record that something was done once.
const ONE_OFF: [&str; 1] = ["jobs.batch"];

#[derive(Default)]
pub(crate) enum Excuse {
    #[default]
    Nothing,
    /// COMMAND never saw a state that the reference went through.
    SkippedState,
    /// The run has created the objects in `declared`, which the reference reached by changes. `written` holds the
    /// resources that COMMAND writes.
    CreatedAfresh { declared: Vec<Key>, written: HashSet<CompactString> },
}

impl Excuse {
    /// `expected` is the reference's state.
    pub(crate) fn covers(&self, difference: &Difference, expected: &ClusterState) -> bool {
        let resource = &difference.object.resource;
        match self {
            Self::Nothing => false,
            Self::SkippedState => is_missing_leftover(difference, expected),
            Self::CreatedAfresh { declared, written } => {
                declared.contains(&difference.object)
                    || !written.contains(resource)
                    || ONE_OFF.contains(&resource.as_str())
                    || difference.path.starts_with("/status")
                    || is_missing_leftover(difference, expected)
                    || is_missing_time(difference)
            }
        }
    }
}

/// Whether `difference` is a missing PVC that nothing uses, such as a StatefulSet leaves behind after a scale-down.
fn is_missing_leftover(difference: &Difference, expected: &ClusterState) -> bool {
    let Difference { object, path, found, .. } = difference;
    let usage = format!(r#""claimName":"{}""#, object.name);
    let is_user = |(key, text): (&Key, &Arc<str>)| key.namespace == object.namespace && text.contains(&usage);
    object.resource == "persistentvolumeclaims"
        && path.is_empty()
        && found.is_none()
        && !expected.iter().any(is_user)
}

/// Whether all that is missing is a note of when something happened, such as an annotation that restarts Pods.
fn is_missing_time(Difference { expected, found, .. }: &Difference) -> bool {
    fn has_only_times(value: &Value) -> bool {
        let fields = value.as_object().filter(|fields| !fields.is_empty());
        value == TIME || fields.is_some_and(|fields| fields.values().all(has_only_times))
    }
    let expected = expected.as_ref().and_then(|text| text.parse::<Value>().ok());
    found.is_none() && expected.is_some_and(|value| has_only_times(&value))
}
