//! A fault or a match in a few words, for tables and progress lines.

use std::fmt;

use serde::Serialize;
use serde_json::Value;

use super::{Match, Spec};

impl Spec {
    /// The action and the match, such as `respond code=503` and `resources=pods verbs=list,watch`.
    pub fn describe(&self) -> (String, String) {
        let key = self.check().map_or("", |(key, _)| key);
        let options = words(&value(self)[key]);
        let chance = self.probability.filter(|chance| *chance < 1.0);
        let chance = chance.map(|chance| format!("probability={chance} seed={}", self.seed.unwrap_or(0)));
        let parts = [key.into(), options, chance.unwrap_or_default()];
        let action = parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<String>>().join(" ");
        (action, self.matcher.clone().unwrap_or_default().to_string())
    }
}

impl fmt::Display for Match {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&if *self == Self::default() { "every request".into() } else { words(&value(self)) })
    }
}

fn value(of: &impl Serialize) -> Value {
    serde_json::to_value(of).unwrap_or_default()
}

fn words(value: &Value) -> String {
    let is_plain = |text: &str| !text.is_empty() && text.chars().all(|c| c.is_ascii_graphic() && c != ',');
    match value {
        Value::Object(members) => {
            let shown = members.iter().filter(|(key, value)| {
                **value != false || ["continued", "resumes", "locks", "causes"].contains(&key.as_str())
            });
            let pairs = shown.map(|(key, value)| match value {
                Value::Object(_) => format!("{key}({})", words(value)),
                _ => format!("{key}={}", words(value)),
            });
            pairs.collect::<Vec<_>>().join(" ")
        }
        Value::Array(items) => items.iter().map(words).collect::<Vec<_>>().join(","),
        Value::String(text) if is_plain(text) => text.clone(),
        Value::String(text) => format!("{text:?}"),
        other => other.to_string(),
    }
}
