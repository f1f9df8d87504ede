//! Looks up samples in a server's page of Prometheus metrics.

use std::collections::BTreeSet;

/// The metrics that identify an API server's encryption keys, each with its label: the hash of the config file, and of a
/// KMS key's ID.
const KEY_METRICS: [(&str, &str); 2] = [
    ("apiserver_encryption_config_controller_last_config_info", "hash"),
    ("apiserver_envelope_encryption_key_id_hash_status_last_timestamp_seconds", "key_id_hash"),
];

pub(crate) struct Metrics(String);

pub(crate) struct Sample<'a> {
    labels: &'a str,
    pub(crate) value: f64,
}

impl Metrics {
    pub(crate) fn new(page: &[u8]) -> Self {
        Self(String::from_utf8_lossy(page).into())
    }

    pub(crate) fn samples(&self, name: &str) -> impl Iterator<Item = Sample<'_>> {
        self.0.lines().filter_map(move |line| {
            let (labels, value) = line.strip_prefix(name)?.rsplit_once(' ')?;
            let labels = if labels.is_empty() { labels } else { labels.strip_prefix('{')? };
            Some(Sample { labels, value: value.parse().ok()? })
        })
    }

    /// The values of `label` in those samples of `name` for which `is_wanted` holds.
    pub(crate) fn label_values(
        &self,
        name: &str,
        label: &str,
        is_wanted: impl Fn(&Sample<'_>) -> bool,
    ) -> BTreeSet<&str> {
        self.samples(name).filter(is_wanted).map(|sample| sample.label(label)).collect()
    }

    /// Empty if the server encrypts nothing. A server that has all of another's can decrypt that one's values.
    pub(crate) fn encryption_hashes(&self) -> BTreeSet<&str> {
        KEY_METRICS.iter().flat_map(|(name, label)| self.label_values(name, label, |_| true)).collect()
    }

    pub(crate) fn mentions(&self, text: &str) -> bool {
        self.0.contains(text)
    }
}

impl<'a> Sample<'a> {
    /// Empty if the sample lacks the label. Only for values without commas or quotes.
    pub(crate) fn label(&self, name: &str) -> &'a str {
        let value = |pair: &'a str| pair.strip_prefix(name)?.strip_prefix("=\"")?.split('"').next();
        self.labels.split(',').find_map(value).unwrap_or_default()
    }
}
