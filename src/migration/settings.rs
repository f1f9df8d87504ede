//! The `migration` section of the config.

use std::{num::NonZeroU16, time::Duration};

use jiff::Timestamp;
use serde::Deserialize;

use super::state::Migration;

/// The group in which kcp copies a cluster.
pub(crate) const KCP_BYPASS_GROUP: &str = "system:kcp:external-logical-cluster-admin";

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

#[derive(Clone, Debug, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Settings {
    pub(crate) bypass_groups: Vec<String>,
    #[serde(with = "crate::util::duration")]
    pub(crate) retry_after: Duration,
    pub(crate) watch_expiry: WatchExpiry,
    #[serde(with = "crate::util::duration")]
    pub(crate) drain_timeout: Duration,
    #[serde(with = "crate::util::duration")]
    pub(crate) hold: Duration,
    pub(crate) max_held: u32,
    #[serde(with = "crate::util::duration")]
    pub(crate) fence: Duration,
    #[serde(rename = "fenceMemoryMiB")]
    pub(crate) fence_memory_mib: NonZeroU16,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            bypass_groups: vec![KCP_BYPASS_GROUP.into()],
            retry_after: Duration::from_secs(1),
            watch_expiry: WatchExpiry::default(),
            drain_timeout: Duration::from_secs(30),
            hold: Duration::ZERO,
            max_held: 10_000,
            fence: Duration::from_secs(3600),
            fence_memory_mib: const { NonZeroU16::new(64).unwrap() },
        }
    }
}

impl Settings {
    pub(crate) fn hold_of(&self, migration: &Migration) -> Duration {
        migration.hold.unwrap_or(self.hold)
    }

    pub(crate) fn fence_of(&self, migration: &Migration) -> Duration {
        migration.fence.unwrap_or(self.fence)
    }

    /// When the cluster's fence comes down, if it stands now.
    pub(crate) fn fenced_until(&self, migration: &Migration, now: Timestamp) -> Option<Timestamp> {
        let length = Some(self.fence_of(migration)).filter(|length| !length.is_zero())?;
        Some(migration.ended_at?.checked_add(length).unwrap_or(Timestamp::MAX)).filter(|until| now < *until)
    }
}
