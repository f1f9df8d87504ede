//! Closing, reopening and moving clusters.
//!
//! `coordinator` changes the state, `layer` applies it to each request by the rule in `gate`, `bypass`
//! finds out who is exempt, and `stream` ends what was already open.

mod bypass;
mod coordinator;
mod gate;
mod layer;
mod stream;

use std::time::Duration;

pub(crate) use bypass::Bypass;
pub(crate) use coordinator::{ChangeError, Coordinator, LiveCounts};
pub(crate) use layer::{Admission, MigrationGate};
use serde::Deserialize;

/// How a closed cluster tells a watch that its resourceVersion is void.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum WatchExpiry {
    /// HTTP 410, as kcp does.
    #[default]
    Status,
    /// HTTP 200 and an `ERROR` event, as an API server does.
    Event,
}

/// The `migration` section of the config.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Settings {
    pub(crate) bypass_groups: Vec<String>,
    #[serde(with = "crate::duration")]
    pub(crate) retry_after: Duration,
    pub(crate) watch_expiry: WatchExpiry,
}

/// The group in which kcp copies a cluster.
pub(crate) const KCP_BYPASS_GROUP: &str = "system:kcp:external-logical-cluster-admin";

impl Default for Settings {
    fn default() -> Self {
        Self {
            bypass_groups: vec![KCP_BYPASS_GROUP.into()],
            retry_after: Duration::from_secs(1),
            watch_expiry: WatchExpiry::default(),
        }
    }
}
