//! The API servers of one shard: which of them gets a request, and which gets it next if that one fails.

mod endpoint;
mod lent;
mod monitor;
mod spread;

use std::{
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    time::Duration,
};

use config::{ServerConfig, ShardConfig};
use endpoint::{Endpoint, FULL_WEIGHT};
use futures_util::future::{join_all, select_ok};
use http::Method;
use lent::LentToken;
pub(crate) use spread::Load;
use spread::Spread;
use transport::{
    http::{Request, Response, connect::Origin},
    pool::{ConnectionClass, Replay, SendError},
    sync::{Swap, lock},
};
use wire::ShardName;

use super::{AuthMethod, probe::Problem};

/// The most IP addresses that are used for one host name.
const MAX_ADDRESSES: usize = 16;

/// How a request is sent.
#[derive(Clone, Copy)]
pub(crate) struct Delivery {
    pub(crate) auth: AuthMethod,
    pub(crate) class: ConnectionClass,
    pub(crate) load: Load,
    /// Whether a GET may be sent to a second server if the first has not answered it.
    pub(crate) is_repeatable: bool,
}

/// Marks a watch's response if its shard has other endpoints, on which the watch can resume.
#[derive(Clone, Copy)]
pub(crate) struct HasOtherEndpoints;

/// An endpoint as `status` and the metrics show it.
pub(crate) struct EndpointReport {
    pub(crate) url: String,
    pub(crate) address: Option<IpAddr>,
    pub(crate) is_healthy: bool,
    /// Set only by a probe that was made for this report.
    pub(crate) problem: Option<String>,
    pub(crate) connections: usize,
    pub(crate) requests: u64,
}

pub(super) struct Endpoints {
    shard: ShardName,
    origins: Vec<Origin>,
    /// In the order of `origins`. Locked while `all` changes, so that no endpoint misses a new certificate.
    servers: Mutex<Vec<ServerConfig>>,
    ping_interval: Duration,
    /// At least one for each of `origins`, in that order.
    all: Swap<Vec<Arc<Endpoint>>>,
    spread: Spread,
    lent: LentToken,
}

impl Endpoints {
    pub(super) fn start(config: ShardConfig, ping_interval: Duration) -> Arc<Self> {
        let all = config.servers.iter().map(|server| Arc::new(Endpoint::new(server, None, ping_interval)));
        let this = Arc::new(Self {
            all: Vec::from_iter(all).into(),
            origins: config.origins(),
            shard: config.name,
            servers: config.servers.into(),
            ping_interval,
            spread: Spread::new(),
            lent: LentToken::default(),
        });
        if this.origins.len() > 1 || this.origins[0].is_named() {
            tokio::spawn(monitor::run(Arc::downgrade(&this)));
        }
        this
    }

    pub(super) fn count(&self) -> usize {
        self.all.peek().len()
    }

    pub(super) fn has_proxy_client(&self) -> bool {
        self.all.peek()[0].pool_for(AuthMethod::Asserted).is_some()
    }

    /// How to connect to `origin`, another server, with this shard's CA and `proxyClient`.
    pub(super) fn settings_for(&self, origin: &Origin) -> anyhow::Result<ServerConfig> {
        let own = lock(&self.servers)[0].clone();
        let asserting = own.asserting.map(|connector| connector.to(origin.clone())).transpose()?;
        Ok(ServerConfig { plain: own.plain.to(origin.clone())?, asserting })
    }

    pub(super) fn renew(&self, mut fresh: Vec<ServerConfig>, is_new_identity: bool) {
        let mut servers = lock(&self.servers);
        for (fresh, old) in fresh.iter_mut().zip(servers.iter()) {
            fresh.asserting = fresh.asserting.take().or_else(|| old.asserting.clone());
            let all = self.all.peek();
            let endpoints = all.iter().filter(|endpoint| *endpoint.origin() == fresh.plain.origin);
            endpoints.for_each(|endpoint| endpoint.renew(fresh, is_new_identity));
        }
        *servers = fresh;
    }

    /// Gives `origin` an endpoint for each of its addresses. A removed endpoint finishes its open requests.
    fn set_addresses(&self, origin: &Origin, mut addresses: Vec<SocketAddr>) {
        addresses.sort_unstable();
        addresses.dedup();
        // With a single address, each connection resolves the name itself, so a DNS change applies at once.
        let addresses = match addresses.len() {
            0 | 1 => vec![None],
            _ => addresses.into_iter().take(MAX_ADDRESSES).map(Some).collect(),
        };
        let servers = lock(&self.servers);
        let mut all = Vec::clone(&self.all.peek());
        let Some(server) = servers.iter().find(|server| server.plain.origin == *origin) else { return };
        all.retain(|known| known.origin() != origin || addresses.contains(&known.address));
        let kept = all.iter().filter(|known| known.origin() == origin);
        let kept = Vec::from_iter(kept.map(|known| known.address));
        for address in addresses.into_iter().filter(|address| !kept.contains(address)) {
            let endpoint = Endpoint::new(server, address, self.ping_interval);
            if !kept.is_empty() {
                // Ramp up an endpoint that joins existing ones, like an endpoint that has recovered.
                endpoint.weight.store(0, Relaxed);
            }
            all.push(endpoint.into());
        }
        all.sort_by_key(|known| (self.origins.iter().position(|url| url == known.origin()), known.address));
        self.all.set(all);
    }

    /// Sends a request to one endpoint. After a failure it tries others, as long as the request cannot apply twice.
    pub(super) async fn send(&self, request: &mut Request, how: Delivery) -> Result<Response, SendError> {
        let all = self.all.get();
        let replay = Replay::of(request);
        let mut may_repeat = how.is_repeatable && request.method() == Method::GET;
        let mut failed = Vec::new();
        loop {
            let index = self.spread.pick(&all, &failed, how.load);
            let endpoint = &all[index];
            let pool = endpoint.pool_for(how.auth).ok_or_else(SendError::no_way_to_authenticate)?;
            endpoint.requests.fetch_add(1, Relaxed);
            let error = match pool.send_with(request, &replay, how.class).await {
                Ok(mut response) => {
                    if all.len() > 1 {
                        if how.auth == AuthMethod::Token && response.status().is_success() {
                            self.lent.offer(request.headers());
                        }
                        if how.load == Load::Watch {
                            response.extensions_mut().insert(HasOtherEndpoints);
                        }
                    } else if !endpoint.is_healthy() {
                        // A sole endpoint is not monitored, so only a response can mark it healthy again.
                        endpoint.weight.store(FULL_WEIGHT, Relaxed);
                    }
                    return Ok(response);
                }
                Err(error) => error,
            };
            // An unanswered request says little about the server, because its own client may have broken it off.
            let is_unsent = matches!(error, SendError::NotSent(_));
            match (error.shows_server_down(), all.len()) {
                (false, _) => {}
                // No warning here, because `Shard` logs the failure of its sole endpoint.
                (true, 1) => endpoint.weight.store(0, Relaxed),
                (true, _) => endpoint.set_unhealthy(&self.shard, &error),
            }
            failed.push(index);
            if failed.len() == all.len()
                || !replay.is_whole()
                || !(is_unsent || std::mem::take(&mut may_repeat))
            {
                return Err(error);
            }
        }
    }

    /// Probes all endpoints, and succeeds as soon as one is ready.
    pub(super) async fn probe_any(&self, limit: Duration) -> Result<(), Problem> {
        let all = self.all.get();
        select_ok(all.iter().map(|endpoint| Box::pin(endpoint.probe(limit, &self.lent)))).await.map(drop)
    }

    /// Probes every endpoint now. With several, the monitor's timeout applies, so that the result agrees with routing.
    pub(super) async fn probe_each(&self, limit: Duration) -> Vec<EndpointReport> {
        let all = self.all.get();
        let limit = if all.len() > 1 { monitor::PROBE_TIMEOUT } else { limit };
        let outcomes = join_all(all.iter().map(|endpoint| endpoint.probe(limit, &self.lent))).await;
        let shown = all.iter().zip(outcomes).filter(|(endpoint, _)| is_shown(endpoint, &all));
        let reports = shown.map(|(endpoint, outcome)| EndpointReport {
            is_healthy: outcome.is_ok(),
            problem: outcome.err().map(|problem| problem.to_string()),
            ..report(endpoint)
        });
        reports.collect()
    }

    /// Reports every endpoint's last known state, without probing.
    pub(super) fn reports(&self) -> Vec<EndpointReport> {
        let all = self.all.peek();
        all.iter().filter(|endpoint| is_shown(endpoint, &all)).map(|endpoint| report(endpoint)).collect()
    }
}

fn report(endpoint: &Endpoint) -> EndpointReport {
    EndpointReport {
        url: endpoint.origin().to_string(),
        address: endpoint.address.map(|address| address.ip()),
        is_healthy: endpoint.is_healthy(),
        problem: None,
        connections: endpoint.pools().map(|pool| pool.open_connections()).sum(),
        requests: endpoint.requests.load(Relaxed),
    }
}

/// Hides the addresses of an IP version on which a host name has never answered, if it has answered on the other. For
/// example, `::1` is not a failed server if `localhost` listens only on IPv4.
fn is_shown(endpoint: &Endpoint, all: &[Arc<Endpoint>]) -> bool {
    let version = |endpoint: &Endpoint| endpoint.address.map(|address| address.is_ipv4());
    let mut answering = all
        .iter()
        .filter(|other| other.origin() == endpoint.origin() && other.has_passed_a_probe.load(Relaxed))
        .peekable();
    answering.peek().is_none() || answering.any(|other| version(other) == version(endpoint))
}
