//! Prometheus metrics. No label takes a value that a caller chooses.

use api::FollowerStatus;
use prometheus_client::{
    encoding::text,
    metrics::{
        counter::{ConstCounter, Counter},
        family::Family,
        gauge::{ConstGauge, Gauge},
    },
    registry::{Registry, Unit},
};

use super::Metrics;
use crate::{log_queue, upstream::EndpointReport};

type Label = [(&'static str, &'static str); 1];
/// A number for each value of a label.
type Counts = Vec<(String, usize)>;

/// The values that are read from the gate at each scrape.
pub(crate) struct Gauges {
    pub(crate) open_watches: usize,
    pub(crate) open_streams: usize,
    pub(crate) outstanding_writes: usize,
    pub(crate) held_requests: usize,
    pub(crate) paced_requests: usize,
    pub(crate) fenced_clusters: usize,
    pub(crate) fence_memory_bytes: usize,
    pub(crate) buffer_memory_bytes: usize,
    pub(crate) connections: usize,
    pub(crate) reload_problems: usize,
    pub(crate) tasks: usize,
    /// How often each limit has been reached.
    pub(crate) limits_reached: Vec<(&'static str, u64)>,
    /// The number of clusters, by the phase of their latest migration.
    pub(crate) migrations: Counts,
    /// If faults are enabled: injections and active faults, by action.
    pub(crate) faults: Option<(Family<Label, Counter>, Counts)>,
    /// Each shard's name and endpoints.
    pub(crate) shards: Vec<(String, Vec<EndpointReport>)>,
    pub(crate) follower: Option<FollowerStatus>,
    pub(crate) replica: Option<ReplicaGauges>,
}

pub(crate) struct ReplicaGauges {
    pub(crate) registered: usize,
    pub(crate) behind: usize,
    pub(crate) with_other_topology: usize,
    pub(crate) store_behind_seconds: f64,
    pub(crate) store_failures: u64,
}

impl Metrics {
    /// Renders all metrics in the OpenMetrics text format.
    pub(crate) fn render(&self, gauges: Gauges) -> String {
        let mut registry = Registry::with_prefix("shardgate");
        self.register(&mut registry);
        for (name, help, value) in [
            ("open_watches", "Watches that are open", gauges.open_watches),
            ("open_streams", "Other streams that are open, such as tunnels", gauges.open_streams),
            (
                "outstanding_writes",
                "Ordinary writes that a shard has yet to answer",
                gauges.outstanding_writes,
            ),
            ("held_requests", "Requests that wait for their cluster to reopen", gauges.held_requests),
            ("paced_requests", "Requests that wait for their turn after a reopening", gauges.paced_requests),
            ("fenced_clusters", "Clusters whose fence stands", gauges.fenced_clusters),
            ("fence_memory_bytes", "Memory that holds the versions handed out", gauges.fence_memory_bytes),
            (
                "buffer_memory_bytes",
                "Bodies that count against limits.bufferMemoryMiB",
                gauges.buffer_memory_bytes,
            ),
            ("connections", "Open connections of clients", gauges.connections),
            ("reload_problems", "Changed files that could not be put in force", gauges.reload_problems),
            ("tasks", "Live tasks of the runtime", gauges.tasks),
        ] {
            registry.register(name, help, gauge(value));
        }
        let limits_reached = Family::<Label, Counter>::default();
        for (limit, count) in gauges.limits_reached {
            limits_reached.get_or_create(&[("limit", limit)]).inc_by(count);
        }
        registry.register(
            "limits_reached",
            "Times that a limit has refused or closed something",
            limits_reached,
        );
        let help = "Log lines that were dropped, because whatever takes the log did not";
        registry.register("log_lines_lost", help, ConstCounter::new(log_queue::lost_lines()));
        let migrations = gauges_by("phase", gauges.migrations);
        registry.register("migrations", "Clusters by the phase of their latest migration", migrations);
        register_shards(&mut registry, gauges.shards);
        if let Some((injected, active)) = gauges.faults {
            registry.register("faults_injected", "Times that a fault has acted", injected);
            registry.register(
                "active_faults",
                "Faults with time and count left",
                gauges_by("action", active),
            );
        }
        gauges.follower.iter().for_each(|status| register_follower(status, &mut registry));
        gauges.replica.into_iter().for_each(|replica| replica.register(&mut registry));
        let mut page = String::new();
        text::encode(&mut page, &registry).expect("writing to a String cannot fail");
        page
    }
}

fn register_shards(registry: &mut Registry, shards: Vec<(String, Vec<EndpointReport>)>) {
    let (healthy, connections) = <(Family<_, Gauge>, Family<_, Gauge>)>::default();
    let requests = Family::<_, Counter>::default();
    let mut totals = Counts::new();
    for (shard, endpoints) in shards {
        for endpoint in &endpoints {
            let address = endpoint.address.map(|ip| ip.to_string()).unwrap_or_default();
            let labels = [("shard", shard.clone()), ("url", endpoint.url.clone()), ("address", address)];
            healthy.get_or_create(&labels).set(endpoint.is_healthy.into());
            connections.get_or_create(&labels).set(endpoint.connections as i64);
            requests.get_or_create(&labels).inc_by(endpoint.requests);
        }
        totals.push((shard, endpoints.iter().map(|endpoint| endpoint.connections).sum()));
    }
    registry.register("upstream_connections", "Open connections to shards", gauges_by("shard", totals));
    registry.register("endpoint_healthy", "Whether an API server of a shard is healthy", healthy);
    registry.register("endpoint_connections", "Open connections to an API server of a shard", connections);
    registry.register(
        "endpoint_requests",
        "Requests for which an API server of a shard was chosen",
        requests,
    );
}

fn register_follower(status: &FollowerStatus, registry: &mut Registry) {
    let help = "Whether the follower has listed since the start";
    registry.register("follower_synced", help, gauge(status.synced.into()));
    let help = "The most that the follower lags its server";
    registry.register_with_unit(
        "follower_behind",
        help,
        Unit::Seconds,
        ConstGauge::new(status.behind_seconds),
    );
    registry.register(
        "follower_failures",
        "Failed attempts to follow kcp",
        ConstCounter::new(status.failures),
    );
    let help = "Clusters whose LogicalClusterMigration was deleted on the way";
    registry.register("abandoned_clusters", help, gauge(status.abandoned_clusters.len()));
}

impl ReplicaGauges {
    fn register(self, registry: &mut Registry) {
        registry.register("replicas", "Registered replicas", gauge(self.registered));
        let help = "Registered replicas that have not acknowledged the latest change";
        registry.register("replicas_behind", help, gauge(self.behind));
        let help = "Registered replicas whose config has other shards or clusters than this one's";
        registry.register("replicas_unlike", help, gauge(self.with_other_topology));
        let help = "The most that this replica lags the store";
        let behind = self.store_behind_seconds;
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
