//! The values of every Secret that a run has seen, so that no report shows a copy of one.

use std::collections::HashSet;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;

/// A shorter value would match unrelated strings by chance.
const MIN_LEN: usize = 6;
/// Only this much of a value is kept, since any full copy contains the prefix too.
const MAX_LEN: usize = 64;
/// With more values than this, every string counts as secret.
const MAX_VALUES: usize = 200_000;

#[derive(Clone, Default)]
pub(crate) struct SecretValues {
    /// Each value in base64 and decoded, escaped as in a JSON string.
    in_json: HashSet<String>,
    /// Each line of each value, as it is.
    lines: HashSet<String>,
}

impl SecretValues {
    pub(super) fn add(&mut self, secret: &Value) {
        let is_public =
            |key: &str| key == "namespace" && secret["type"] == "kubernetes.io/service-account-token";
        let values = secret["data"].as_object().into_iter().flatten().filter(|(key, _)| !is_public(key));
        for encoded in values.filter_map(|(_, value)| value.as_str()) {
            let decoded = BASE64_STANDARD.decode(encoded).unwrap_or_default();
            let decoded = String::from_utf8_lossy(&decoded);
            let quoted = Value::from(decoded.trim()).to_string();
            insert(&mut self.in_json, [encoded, &quoted[1..quoted.len() - 1]]);
            insert(&mut self.lines, decoded.lines().map(str::trim));
        }
    }

    pub(super) fn include(&mut self, other: &Self) {
        insert(&mut self.in_json, other.in_json.iter().map(String::as_str));
        insert(&mut self.lines, other.lines.iter().map(String::as_str));
    }

    /// Whether some JSON holds a value.
    pub(crate) fn are_in(&self, json: &str) -> bool {
        has_any(json, &self.in_json)
    }

    /// Whether a line of a log holds a value, or a line of one.
    pub(crate) fn are_in_log(&self, line: &str) -> bool {
        self.are_in(line) || has_any(line, &self.lines)
    }
}

fn insert<'a>(known: &mut HashSet<String>, values: impl IntoIterator<Item = &'a str>) {
    for value in values {
        if value.len() >= MIN_LEN && known.len() <= MAX_VALUES {
            known.insert(value[..value.floor_char_boundary(MAX_LEN)].into());
        }
    }
}

fn has_any(text: &str, values: &HashSet<String>) -> bool {
    values.len() > MAX_VALUES || values.iter().any(|value| text.contains(value))
}
