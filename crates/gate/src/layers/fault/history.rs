//! The recent resourceVersions of each resource, with their times, as seen in the traffic through the gate. `staleList`
//! picks its old version from them.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    time::Duration,
};

use compact_str::CompactString;
use config::ShardId;
use http_body_util::BodyExt;
use quick_cache::sync::Cache;
use tokio::time::Instant;
use transport::{
    http::{Body, Response},
    sync::lock,
};
use wire::{
    RequestInfo, ResourceVersion, Verb,
    scan::{Scanner, Shape},
    watch::Encoding,
};

const MAX_RESOURCES: usize = 256;
/// A timeline keeps at most one sample for each such interval.
const RESOLUTION: Duration = Duration::from_millis(100);
/// At `RESOLUTION`, this many samples cover more than the five minutes after which a shard compacts its history.
const MAX_SAMPLES: usize = 4096;

/// A timeline for each shard and resource. A shard's clusters share one version counter, so the key has no cluster.
pub(super) struct VersionHistory(Cache<(usize, CompactString), VersionTimeline>);

impl Default for VersionHistory {
    fn default() -> Self {
        Self(Cache::new(MAX_RESOURCES))
    }
}

impl VersionHistory {
    pub(super) fn of(&self, shard: ShardId, info: &RequestInfo) -> VersionTimeline {
        let key = (shard.0, info.qualified_resource());
        let Ok(timeline) =
            self.0.get_or_insert_with(&key, || Ok::<_, std::convert::Infallible>(VersionTimeline::default()));
        timeline
    }

    /// Records the resourceVersion in the response to a list or a write, as the body streams to the client.
    pub(super) fn read(&self, shard: ShardId, info: &RequestInfo, response: Response) -> Response {
        let shape = match info.verb {
            // A list with a resourceVersion or a continue token may return an old state.
            Verb::List if !info.resumes() => Shape::List,
            Verb::Create | Verb::Update | Verb::Patch if !info.is_long_running() => Shape::Object,
            _ => return response,
        };
        let is_read = response.status().is_success() && !info.resource.is_empty();
        let Some(encoding) = Encoding::of_response(response.headers()).filter(|_| is_read) else {
            return response;
        };
        let timeline = self.of(shard, info);
        let mut scanner = Scanner::new(encoding, shape);
        response.map(|body| {
            Body::new(body.inspect_frame(move |frame| {
                scanner.feed(frame.data_ref().map_or(&[], |chunk| chunk));
                scanner.found.version.take().iter().for_each(|version| timeline.note(version));
            }))
        })
    }
}

/// One resource's version samples, in ascending order of both time and version.
#[derive(Clone, Default)]
pub(super) struct VersionTimeline(Arc<Mutex<VecDeque<VersionSample>>>);

struct VersionSample {
    /// Until this time, a newer version overwrites the sample, so that a busy resource keeps its older samples.
    open_until: Instant,
    at: Instant,
    version: u64,
}

impl VersionTimeline {
    pub(super) fn note(&self, version: &ResourceVersion) {
        let Some(version) = version.number() else { return };
        let mut samples = lock(&self.0);
        let at = Instant::now();
        match samples.back_mut() {
            Some(last) if last.version >= version => {}
            Some(last) if at < last.open_until => (last.at, last.version) = (at, version),
            _ => {
                if samples.len() == MAX_SAMPLES {
                    samples.pop_front();
                }
                samples.push_back(VersionSample { open_until: at + RESOLUTION, at, version });
            }
        }
    }

    /// The newest version that was seen at least `age` ago or, if none is that old, the oldest.
    pub(super) fn version(&self, age: Duration) -> Option<u64> {
        let samples = lock(&self.0);
        let old_enough = samples.partition_point(|sample| sample.at.elapsed() >= age);
        samples.get(old_enough.saturating_sub(1)).map(|sample| sample.version)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_busy_resource_keeps_five_minutes_of_history() {
        let timeline = VersionTimeline::default();
        assert_eq!(timeline.version(Duration::ZERO), None);
        // One version every 10 ms for ten minutes, each followed by an older one.
        for version in 2..=60_000u64 {
            for seen in [version, version - 1] {
                timeline.note(&ResourceVersion::specific(&seen.to_string()).unwrap());
            }
            tokio::time::advance(Duration::from_millis(10)).await;
        }
        assert!((29_990..=30_001).contains(&timeline.version(Duration::from_secs(300)).unwrap()));
        assert!((19_000..19_100).contains(&timeline.version(Duration::from_secs(3600)).unwrap()));
        assert_eq!(lock(&timeline.0).len(), MAX_SAMPLES);
    }
}
