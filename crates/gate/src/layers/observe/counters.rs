//! Lock-free request counters and latency histograms. prometheus-client's own families and histograms each take a lock.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use prometheus_client::{
    encoding::{EncodeLabelSet, EncodeMetric, MetricEncoder, NoLabelSet},
    metrics::{MetricType, counter::Counter, family::Family},
    registry::{Registry, Unit},
};
use wire::Verb;

use crate::respond::Decision;

/// The upper bounds of the latency buckets, in seconds.
const BOUNDS: [f64; 16] = [
    0.0005,
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1.0,
    2.5,
    5.0,
    15.0,
    60.0,
    f64::INFINITY,
];
/// One counter for each possible three-digit status code.
const CODES: usize = 1000;

/// The request counts and latencies, by verb.
#[derive(Default)]
pub(crate) struct Metrics([VerbCounters; Verb::ALL.len()]);

#[derive(Default)]
struct VerbCounters {
    /// Response counts, indexed by decision and then by status code.
    answers: [OnceLock<Box<[AtomicU64]>>; Decision::ALL.len()],
    buckets: [AtomicU64; BOUNDS.len()],
    micros: AtomicU64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct RequestLabels {
    verb: &'static str,
    code: usize,
    decision: &'static str,
}

impl Metrics {
    pub(super) fn record(&self, verb: Verb, code: u16, decision: Decision, latency: Duration) {
        let counters = &self.0[verb as usize];
        let codes =
            counters.answers[decision as usize].get_or_init(|| (0..CODES).map(|_| 0.into()).collect());
        codes[usize::from(code)].fetch_add(1, Relaxed);
        counters.buckets[BOUNDS.partition_point(|bound| *bound < latency.as_secs_f64())]
            .fetch_add(1, Relaxed);
        counters.micros.fetch_add(latency.as_micros() as u64, Relaxed);
    }

    /// Registers a copy of the current counts, for one scrape.
    pub(super) fn register(&self, registry: &mut Registry) {
        let requests = Family::<_, Counter>::default();
        let mut latencies = Vec::new();
        for (verb, counters) in Verb::ALL.map(|verb| (verb.as_str(), &self.0[verb as usize])) {
            for decision in Decision::ALL {
                let codes = counters.answers[decision as usize].get().into_iter().flatten();
                for (code, count) in
                    codes.map(|count| count.load(Relaxed)).enumerate().filter(|(_, n)| *n > 0)
                {
                    requests
                        .get_or_create(&RequestLabels { verb, code, decision: decision.as_str() })
                        .inc_by(count);
                }
            }
            let counts = counters.buckets.each_ref().map(|count| count.load(Relaxed));
            if counts.iter().any(|count| *count > 0) {
                latencies.push((verb, Duration::from_micros(counters.micros.load(Relaxed)), counts));
            }
        }
        registry.register("requests", "Requests answered", requests);
        let help = "Time to the response's headers";
        registry.register_with_unit("request_duration", help, Unit::Seconds, Latencies(latencies));
    }
}

/// For each verb: the sum of the latencies, and the count in each bucket.
#[derive(Debug)]
struct Latencies(Vec<(&'static str, Duration, [u64; BOUNDS.len()])>);

impl EncodeMetric for Latencies {
    fn encode(&self, mut encoder: MetricEncoder<'_>) -> std::fmt::Result {
        self.0.iter().try_for_each(|(verb, sum, counts)| {
            let labels = [("verb", *verb)];
            let buckets = Vec::from_iter(BOUNDS.into_iter().zip(*counts));
            let mut series = encoder.encode_family(&labels)?;
            series.encode_histogram::<NoLabelSet>(sum.as_secs_f64(), counts.iter().sum(), &buckets, None)
        })
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Histogram
    }
}

#[cfg(test)]
mod tests {
    use prometheus_client::{encoding::text, metrics::histogram::Histogram};

    use super::*;

    fn lines(registry: &Registry, part: &str) -> Vec<String> {
        let mut page = String::new();
        text::encode(&mut page, registry).unwrap();
        page.lines().filter(|line| line.starts_with(part)).map(Into::into).collect()
    }

    #[test]
    fn it_reads_as_the_librarys_own_histogram_would() {
        let metrics = Metrics::default();
        let mut ours = Registry::default();
        let mut theirs = Registry::default();
        let family = Family::<_, _>::new_with_constructor(|| Histogram::new(BOUNDS[..15].iter().copied()));
        for latency in [0, 250, 250, 500, 750, 60_000, 99_000].map(Duration::from_millis) {
            metrics.record(Verb::Other, 999, Decision::Injected, latency);
            family.get_or_create(&[("verb", "other")]).observe(latency.as_secs_f64());
        }
        metrics.register(&mut ours);
        theirs.register_with_unit("request_duration", "", Unit::Seconds, family);
        assert_eq!(lines(&ours, "request_duration"), lines(&theirs, "request_duration"));
        assert_eq!(
            lines(&ours, "requests"),
            [r#"requests_total{verb="other",code="999",decision="injected"} 7"#]
        );
    }
}
