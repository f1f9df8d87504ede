//! Prometheus metrics. No label takes a value that a caller chooses.

use std::time::Duration;

use prometheus_client::{
    encoding::{EncodeLabelSet, text},
    metrics::{
        counter::{ConstCounter, Counter},
        family::Family,
        gauge::{ConstGauge, Gauge},
        histogram::Histogram,
    },
    registry::{Registry, Unit},
};

use crate::{api::Verb, message::Decision};

const LATENCY_BUCKETS: [f64; 15] =
    [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0];

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct RequestLabels {
    verb: &'static str,
    code: u16,
    decision: &'static str,
}

type Label = [(&'static str, &'static str); 1];
/// A number for each value of a label.
type Counts = Vec<(String, usize)>;

/// What is counted as requests pass.
pub(crate) struct Metrics {
    requests: Family<RequestLabels, Counter>,
    latency: Family<Label, Histogram>,
}

/// What is read from the gate at each scrape.
pub(crate) struct Gauges {
    pub(crate) open_watches: usize,
    pub(crate) open_streams: usize,
    pub(crate) outstanding_writes: usize,
    pub(crate) held_requests: usize,
    pub(crate) fenced_clusters: usize,
    pub(crate) fence_memory_bytes: usize,
    pub(crate) connections: usize,
    pub(crate) reload_problems: usize,
    /// By limit.
    pub(crate) breaches: Vec<(&'static str, u64)>,
    /// By phase.
    pub(crate) migrations: Counts,
    /// If faults are enabled: injections and active faults, by action.
    pub(crate) faults: Option<(Family<Label, Counter>, Counts)>,
    /// By shard.
    pub(crate) upstream_connections: Counts,
    pub(crate) follower: Option<FollowerGauges>,
    pub(crate) replica: Option<ReplicaGauges>,
}

pub(crate) struct ReplicaGauges {
    pub(crate) registered: usize,
    pub(crate) behind: usize,
    pub(crate) unlike: usize,
    pub(crate) store_behind_seconds: f64,
    pub(crate) store_failures: u64,
}

pub(crate) struct FollowerGauges {
    pub(crate) synced: bool,
    pub(crate) behind_seconds: f64,
    pub(crate) failures: u64,
    pub(crate) abandoned_clusters: usize,
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            requests: Family::default(),
            latency: Family::new_with_constructor(|| Histogram::new(LATENCY_BUCKETS)),
        }
    }
}

impl Metrics {
    pub(super) fn record(&self, verb: Verb, code: u16, decision: Decision, latency: Duration) {
        self.requests
            .get_or_create(&RequestLabels { verb: verb.as_str(), code, decision: decision.as_str() })
            .inc();
        self.latency.get_or_create(&[("verb", verb.as_str())]).observe(latency.as_secs_f64());
    }

    /// The OpenMetrics text.
    pub(crate) fn render(&self, gauges: Gauges) -> String {
        let mut registry = Registry::with_prefix("shardgate");
        registry.register("requests", "Requests answered", self.requests.clone());
        let latency = self.latency.clone();
        registry.register_with_unit(
            "request_duration",
            "Time to the response's headers",
            Unit::Seconds,
            latency,
        );
        for (name, help, value) in [
            ("open_watches", "Watches that are open", gauges.open_watches),
            ("open_streams", "Other streams that are open, such as tunnels", gauges.open_streams),
            (
                "outstanding_writes",
                "Ordinary writes that a shard has yet to answer",
                gauges.outstanding_writes,
            ),
            ("held_requests", "Requests that wait for their cluster to reopen", gauges.held_requests),
            ("fenced_clusters", "Clusters whose fence stands", gauges.fenced_clusters),
            ("fence_memory_bytes", "Memory that holds the versions handed out", gauges.fence_memory_bytes),
            ("connections", "Open connections of clients", gauges.connections),
            ("reload_problems", "Changed files that could not be put in force", gauges.reload_problems),
            (
                "tasks",
                "Live tasks of the runtime",
                tokio::runtime::Handle::current().metrics().num_alive_tasks(),
            ),
        ] {
            registry.register(name, help, gauge(value));
        }
        let breaches = Family::<Label, Counter>::default();
        for (limit, count) in gauges.breaches {
            breaches.get_or_create(&[("limit", limit)]).inc_by(count);
        }
        registry.register("limits_reached", "Times that a limit has refused or closed something", breaches);
        let migrations = gauges_by("phase", gauges.migrations);
        registry.register("migrations", "Clusters by the phase of their latest migration", migrations);
        let connections = gauges_by("shard", gauges.upstream_connections);
        registry.register("upstream_connections", "Open connections to shards", connections);
        if let Some((injected, active)) = gauges.faults {
            registry.register("faults_injected", "Times that a fault has acted", injected);
            registry.register(
                "active_faults",
                "Faults with time and count left",
                gauges_by("action", active),
            );
        }
        gauges.follower.into_iter().for_each(|follower| follower.register(&mut registry));
        gauges.replica.into_iter().for_each(|replica| replica.register(&mut registry));
        let mut page = String::new();
        text::encode(&mut page, &registry).expect("writing to a String cannot fail");
        page
    }
}

impl FollowerGauges {
    fn register(self, registry: &mut Registry) {
        let help = "Whether the follower has listed since the start";
        registry.register("follower_synced", help, gauge(self.synced.into()));
        let help = "The most that the follower lags its server";
        registry.register_with_unit(
            "follower_behind",
            help,
            Unit::Seconds,
            ConstGauge::new(self.behind_seconds),
        );
        registry.register(
            "follower_failures",
            "Failed attempts to follow kcp",
            ConstCounter::new(self.failures),
        );
        let help = "Clusters whose LogicalClusterMigration was deleted on the way";
        registry.register("abandoned_clusters", help, gauge(self.abandoned_clusters));
    }
}

impl ReplicaGauges {
    fn register(self, registry: &mut Registry) {
        registry.register("replicas", "Registered replicas", gauge(self.registered));
        let help = "Registered replicas that have not acknowledged the latest change";
        registry.register("replicas_behind", help, gauge(self.behind));
        let help = "Registered replicas whose config has other shards or clusters than this one's";
        registry.register("replicas_unlike", help, gauge(self.unlike));
        let (help, behind) = ("The most that this replica lags the store", self.store_behind_seconds);
        registry.register_with_unit("store_behind", help, Unit::Seconds, ConstGauge::new(behind));
        let help = "Failed attempts of this replica's background tasks";
        registry.register("store_failures", help, ConstCounter::new(self.store_failures));
    }
}

fn gauge(value: usize) -> Gauge {
    let gauge = Gauge::default();
    gauge.set(value as i64);
    gauge
}

fn gauges_by(label: &'static str, values: Counts) -> Family<[(&'static str, String); 1], Gauge> {
    let family = Family::<_, Gauge>::default();
    for (name, value) in values {
        family.get_or_create(&[(label, name)]).set(value as i64);
    }
    family
}
