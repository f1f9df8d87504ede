//! The values of every Secret that a run has seen, so that no report shows a copy of one.

use std::collections::HashSet;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;

/// A shorter value would be found in other text by chance.
const MIN_LEN: usize = 6;
/// Of a longer value only the beginning is kept, which any whole copy has too.
const MAX_LEN: usize = 64;
/// With more values than this, every text counts as secret.
const MAX_VALUES: usize = 200_000;

/// Each value encoded and not, as it would stand in JSON text.
#[derive(Clone, Default)]
pub(crate) struct SecretValues(HashSet<String>);

impl SecretValues {
    /// `secret` is an object with `data` and `type`.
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

    pub(super) fn are_in(&self, text: &str) -> bool {
        self.0.len() > MAX_VALUES || self.0.iter().any(|value| text.contains(value))
    }
}
