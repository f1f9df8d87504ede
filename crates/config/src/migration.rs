//! The `migration` section of the config.

use std::{num::NonZeroU16, time::Duration};

use serde::Deserialize;

/// The group of the user as which kcp copies a cluster.
pub const KCP_BYPASS_GROUP: &str = "system:kcp:external-logical-cluster-admin";

/// How a closed cluster tells a watch that its resourceVersion has expired.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WatchExpiry {
    /// HTTP 410, as kcp does.
    #[default]
    Status,
    /// HTTP 200 and an `ERROR` event, as an API server does.
    Event,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct MigrationSettings {
    pub bypass_groups: Vec<String>,
    #[serde(with = "wire::duration")]
    pub retry_after: Duration,
    pub watch_expiry: WatchExpiry,
    #[serde(with = "wire::duration")]
    pub drain_timeout: Duration,
    #[serde(with = "wire::duration")]
    pub hold: Duration,
    pub max_held: u32,
    /// How many paced requests go to the shard at a time after a cluster reopens. 0 turns pacing off.
    pub release_concurrency: u16,
    #[serde(with = "wire::duration")]
    pub fence: Duration,
    #[serde(rename = "fenceMemoryMiB")]
    pub fence_memory_mib: NonZeroU16,
}

impl Default for MigrationSettings {
    fn default() -> Self {
        Self {
            bypass_groups: vec![KCP_BYPASS_GROUP.into()],
            retry_after: Duration::from_secs(1),
            watch_expiry: WatchExpiry::default(),
            drain_timeout: Duration::from_secs(30),
            hold: Duration::ZERO,
            max_held: 10_000,
            // Well within the 300 requests of one user that an API server queues by default.
            release_concurrency: 32,
            fence: Duration::from_secs(3600),
            fence_memory_mib: const { NonZeroU16::new(64).unwrap() },
        }
    }
}
