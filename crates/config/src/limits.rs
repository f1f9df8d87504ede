//! The `limits` and `shutdown` sections of the config. `docs/reference/reliability.md` has the limits that are fixed.

use std::{
    num::{NonZeroU16, NonZeroU32},
    time::Duration,
};

use serde::Deserialize;
use transport::{budget::Budget, pool::Pool};

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Limits {
    pub connections: NonZeroU32,
    #[serde(rename = "headerMemoryMiB")]
    pub header_memory_mib: NonZeroU16,
    #[serde(rename = "bufferMemoryMiB")]
    pub buffer_memory_mib: NonZeroU16,
    #[serde(with = "wire::duration")]
    pub handshake_timeout: Duration,
    /// The time allowed from the first byte of a request's headers to the last.
    #[serde(with = "wire::duration")]
    pub header_timeout: Duration,
    /// How long to wait for a connection's first request, and on HTTP/1.1 for each later request.
    #[serde(with = "wire::duration")]
    pub idle_timeout: Duration,
    pub pending_per_shard: NonZeroU32,
    #[serde(with = "wire::duration")]
    pub answer_timeout: Duration,
    #[serde(with = "wire::duration")]
    pub ping_interval: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: const { NonZeroU32::new(20_000).unwrap() },
            header_memory_mib: const { NonZeroU16::new(64).unwrap() },
            buffer_memory_mib: Budget::DEFAULT_MIB,
            handshake_timeout: Duration::from_secs(10),
            header_timeout: Duration::from_secs(30),
            // The same as the API server's idle timeout.
            idle_timeout: Duration::from_secs(90),
            // Above `migration.maxHeld`, because all held requests can be released at once.
            pending_per_shard: const { NonZeroU32::new(20_000).unwrap() },
            // Twice the API server's own request timeout.
            answer_timeout: Duration::from_secs(120),
            ping_interval: Pool::DEFAULT_PING_INTERVAL,
        }
    }
}

impl Limits {
    /// Each duration with its config key.
    pub(crate) fn durations(&self) -> [(&'static str, Duration); 5] {
        [
            ("handshakeTimeout", self.handshake_timeout),
            ("headerTimeout", self.header_timeout),
            ("idleTimeout", self.idle_timeout),
            ("answerTimeout", self.answer_timeout),
            ("pingInterval", self.ping_interval),
        ]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ShutdownSettings {
    #[serde(with = "wire::duration::optional")]
    pub(crate) delay: Option<Duration>,
    /// The time allowed for the whole shutdown, including `delay`.
    #[serde(with = "wire::duration")]
    pub timeout: Duration,
}

impl Default for ShutdownSettings {
    fn default() -> Self {
        Self { delay: None, timeout: Duration::from_secs(15) }
    }
}

impl ShutdownSettings {
    /// How long the gate still accepts connections after it has become unready. The default is zero unless the gate is
    /// a replica, because a load balancer otherwise has no other process to turn to.
    pub fn delay(&self, is_replica: bool) -> Duration {
        self.delay.unwrap_or(if is_replica { self.timeout / 5 } else { Duration::ZERO })
    }
}
