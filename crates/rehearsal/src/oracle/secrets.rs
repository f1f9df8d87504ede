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

/// Each value in base64 and decoded, escaped as in a JSON string.
#[derive(Clone, Default)]
pub(crate) struct SecretValues(HashSet<String>);

impl SecretValues {
    pub(super) fn add(&mut self, secret: &Value) {
        let is_public =
            |key: &str| key == "namespace" && secret["type"] == "kubernetes.io/service-account-token";
        let values = secret["data"].as_object().into_iter().flatten().filter(|(key, _)| !is_public(key));
        for encoded in values.filter_map(|(_, value)| value.as_str()) {
            let decoded = BASE64_STANDARD.decode(encoded).unwrap_or_default();
            let quoted = Value::from(String::from_utf8_lossy(&decoded).trim()).to_string();
            for form in [encoded, &quoted[1..quoted.len() - 1]] {
                self.insert(&form[..form.floor_char_boundary(MAX_LEN)]);
            }
        }
    }

    pub(super) fn include(&mut self, other: &Self) {
        other.0.iter().for_each(|value| self.insert(value));
    }

    fn insert(&mut self, value: &str) {
        if value.len() >= MIN_LEN && self.0.len() <= MAX_VALUES {
            self.0.insert(value.into());
        }
    }

    pub(crate) fn are_in(&self, text: &str) -> bool {
        self.0.len() > MAX_VALUES || self.0.iter().any(|value| text.contains(value))
    }
}
