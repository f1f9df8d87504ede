//! Finds clients that reach the origin past the gate. A move would strand them on a sealed shard.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use api::{Client, ClientList, GateStatus, ShardStatus, listed};
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use tokio::time::{Instant, sleep};
use transport::http::connect::Origin;
use wire::ClusterName;

use crate::{Notice, Notify, api_server::ApiServer, end::addresses_of, keys};

/// How long a Lease that the gate has not seen renewed is watched at most. Kubelets renew theirs every 10 s.
const MAX_LEASE_WAIT: Duration = Duration::from_secs(30);
const LEASE_INTERVAL: Duration = Duration::from_millis(500);
/// How many Leases or Pods an error names.
const MAX_NAMED: usize = 20;

/// A Lease as it was listed.
struct Lease {
    version: String,
    /// How long ago it was renewed, by its holder's clock, and for how long.
    age: Duration,
    duration: Duration,
}

/// By `namespace/name`.
pub(super) struct Leases(BTreeMap<String, Lease>);

impl Leases {
    /// Lists the Leases that have been renewed at some time, other than the API servers' own.
    pub(super) async fn list(origin: &ApiServer) -> anyhow::Result<Self> {
        let mut leases = BTreeMap::new();
        let listed = origin.each_item("/apis/coordination.k8s.io/v1/leases", |lease| {
            let name = name_of(lease);
            let renewed = lease["spec"]["renewTime"].as_str().and_then(|at| at.parse::<Timestamp>().ok());
            if let Some(renewed) = renewed.filter(|_| !keys::is_own(format!("leases/{name}").as_bytes())) {
                let age = Timestamp::now().duration_since(renewed).max(SignedDuration::ZERO).unsigned_abs();
                let duration = lease["spec"]["leaseDurationSeconds"]
                    .as_u64()
                    .map_or(MAX_LEASE_WAIT, Duration::from_secs);
                leases.insert(
                    name,
                    Lease { version: lease["metadata"]["resourceVersion"].to_string(), age, duration },
                );
            }
            true
        });
        listed.await?;
        Ok(Self(leases))
    }

    fn has_changed(&self, name: &str, now: &Lease) -> bool {
        self.0.get(name).is_some_and(|before| before.version != now.version)
    }
}

/// Reports the Leases that have changed since `before` without a renewal through the gate. It waits for the next renewal
/// of a Lease that the gate has not seen, as after the gate's restart.
pub(super) async fn leases(
    mut before: Leases,
    origin: &ApiServer,
    gate: &Client,
    cluster: &ClusterName,
    notify: Notify<'_>,
) -> anyhow::Result<Option<String>> {
    let began = Instant::now();
    let mut direct = Vec::new();
    loop {
        let now = Leases::list(origin).await?;
        let is_in_doubt = |(name, lease): &(&String, &Lease)| {
            before.has_changed(name, lease) || lease.age < lease.duration.min(MAX_LEASE_WAIT)
        };
        if !now.0.iter().any(|lease| is_in_doubt(&lease)) {
            return Ok(None);
        }
        let through_gate = gate.clients(&cluster.clone().into()).await?.leases;
        let unseen = now.0.iter().filter(|(name, _)| !through_gate.contains(*name)).filter(is_in_doubt);
        let (renewed, silent): (Vec<_>, Vec<_>) =
            unseen.partition(|(name, lease)| before.has_changed(name, lease));
        let renewed = Vec::from_iter(renewed.into_iter().map(|(name, _)| name.clone()));
        let is_over = silent.is_empty() || began.elapsed() > MAX_LEASE_WAIT;
        // The gate counts a renewal a moment after it shows in a list, so two rounds must agree.
        if is_over && (renewed == direct || renewed.is_empty() || began.elapsed() > 2 * MAX_LEASE_WAIT) {
            return Ok((!renewed.is_empty()).then(|| {
                let named = renewed[..renewed.len().min(MAX_NAMED)].join(", ");
                format!("Leases are renewed past the gate, {} in all, so their holders talk to the origin directly: {named}", renewed.len())
            }));
        }
        direct = renewed;
        for (name, lease) in now.0 {
            before.0.entry(name).or_insert(lease);
        }
        notify(Notice::Step("waiting to see whether Leases are renewed through the gate".into()));
        sleep(LEASE_INTERVAL).await;
    }
}

/// Reports Pods whose Service `kubernetes` does not lead to the gate. No address is dialled.
pub(super) async fn pods(
    origin: &ApiServer,
    (gate, shard): (&GateStatus, &ShardStatus),
    clients: &ClientList,
) -> anyhow::Result<Option<String>> {
    let endpoints = origin.find("/api/v1/namespaces/default/endpoints/kubernetes").await?.unwrap_or_default();
    let mut servers = Vec::new();
    for endpoint in &shard.endpoints {
        servers.extend(addresses_of(endpoint).await.unwrap_or_default());
    }
    // Some Pods, such as kube-proxy's, have the gate's own address.
    let service = origin.find("/api/v1/namespaces/default/services/kubernetes").await?.unwrap_or_default();
    let has_pods = clients
        .pod_hosts
        .iter()
        .any(|host| service["spec"]["clusterIP"] == *host || host.starts_with("kubernetes.default"));
    let replicas = gate.replicas.iter().filter_map(|replica| replica.advertise.parse::<Origin>().ok()?.ip());
    let places = Places {
        listen: *gate.cluster_addresses.get(&clients.cluster).unwrap_or(&gate.listen),
        replicas: replicas.collect(),
        servers,
        has_pods,
    };
    let mut past = targets(&endpoints);
    past.retain(|target| !places.leads_to_gate(*target));
    if past.is_empty() {
        return Ok(None);
    }
    let mut pods = Vec::new();
    let listed_all = origin.each_item("/api/v1/pods", |pod| {
        let has_ended = matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed"));
        if !has_ended && pod["spec"]["automountServiceAccountToken"] != false {
            pods.push(name_of(pod));
        }
        pods.len() < MAX_NAMED
    });
    listed_all.await?;
    Ok((!pods.is_empty()).then(|| {
        format!(
            "the Service default/kubernetes leads past the gate, to {}, so Pods such as {} talk to the origin directly. Let the \
             API servers advertise the gate's address",
            listed(&past),
            pods.join(", ")
        )
    }))
}

/// What is known of the addresses of the gate and of the origin.
struct Places {
    listen: SocketAddr,
    replicas: Vec<IpAddr>,
    servers: Vec<SocketAddr>,
    /// Whether a Pod has reached the gate through the Service.
    has_pods: bool,
}

impl Places {
    fn leads_to_gate(&self, target: SocketAddr) -> bool {
        if self.servers.contains(&target) {
            return false;
        }
        // An API server advertises its own port, so the gate's port says enough only if no server has it too.
        let is_port_unique = self.servers.iter().all(|server| server.port() != target.port());
        let is_gates_ip = target.ip() == self.listen.ip()
            || self.replicas.contains(&target.ip())
            || (self.listen.ip().is_unspecified() && is_port_unique);
        // Any other address may be a load balancer's. Pods that have come through the gate show where it leads.
        (is_gates_ip && target.port() == self.listen.port()) || self.has_pods
    }
}

fn targets(endpoints: &Value) -> Vec<SocketAddr> {
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let mut targets = Vec::new();
    for subset in items(&endpoints["subsets"]) {
        for address in
            items(&subset["addresses"]).iter().filter_map(|address| address["ip"].as_str()?.parse().ok())
        {
            let ports =
                items(&subset["ports"]).into_iter().filter_map(|port| port["port"].as_u64()?.try_into().ok());
            targets.extend(ports.map(|port| SocketAddr::new(address, port)));
        }
    }
    targets
}

fn name_of(object: &Value) -> String {
    let field = |name| object["metadata"][name].as_str().unwrap_or_default();
    format!("{}/{}", field("namespace"), field("name"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_leads_to_the_gate_only_on_evidence() {
        for (listen, has_pods, target, expected) in [
            ("10.0.0.5:6443", false, "10.0.0.5:6443", true),
            ("10.0.0.5:6443", true, "10.0.0.1:6443", false),
            ("0.0.0.0:8443", false, "10.0.0.7:8443", true),
            ("0.0.0.0:6443", false, "10.0.0.7:6443", false),
            ("0.0.0.0:6443", false, "10.0.0.9:6443", true),
            ("0.0.0.0:8443", false, "192.0.2.1:443", false),
            ("0.0.0.0:8443", true, "192.0.2.1:443", true),
        ] {
            let replicas = vec!["10.0.0.9".parse().unwrap()];
            let servers = vec!["10.0.0.1:6443".parse().unwrap()];
            let places = Places { listen: listen.parse().unwrap(), replicas, servers, has_pods };
            assert_eq!(
                places.leads_to_gate(target.parse().unwrap()),
                expected,
                "{listen} {has_pods} {target}"
            );
        }
    }
}
