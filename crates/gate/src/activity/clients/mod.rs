//! The table of the clients that this process has seen on each cluster. `summary` merges the tables of all replicas,
//! and says what a move will do to each client.
//!
//! A client is listed only once a shard has accepted one of its requests, so a made-up token lists nobody.

mod name;
pub(crate) mod summary;

use std::{
    collections::HashMap,
    hash::BuildHasher,
    net::IpAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed},
    },
};

use api::ClientName;
use compact_str::CompactString;
use http::{
    HeaderMap, HeaderName, HeaderValue, StatusCode, Uri,
    header::{AUTHORIZATION, SEC_WEBSOCKET_PROTOCOL, USER_AGENT},
};
use jiff::Timestamp;
use name::{MAX_TEXT, client_name, pod_host};
use quick_cache::sync::Cache;
use summary::{Sighting, Sightings};
use transport::{
    http::Response,
    secret::Token,
    sync::{Swap, lock},
};
use wire::{
    ClusterName, RequestInfo, Scope, Verb,
    headers::{FORWARDED_FOR, IMPERSONATE_USER, REMOTE_CREDENTIAL_ID, REMOTE_USER},
    text::printable,
};

use super::Activity;
use crate::{
    migration::{Coordinator, traffic::TrackedRequest},
    respond::Decision,
    upstream::{AuthMethod, CredentialHeaders},
};

/// The limit for all clusters together. A client with an open watch is listed even after the table has evicted it.
const MAX_CLIENTS: usize = 20_000;
/// How many clients of one cluster a process lists.
const MAX_LISTED: usize = 2000;
/// How many Leases are listed for one client, and remembered for all clusters together.
const MAX_LEASES: usize = 8;
const MAX_RENEWALS: usize = 100_000;
/// The length of the longest `namespace/name`.
const MAX_LEASE_NAME: usize = 63 + 1 + 253;
/// How long a client without a watch is listed after its last request, and a Lease after its last renewal.
const CLIENT_MEMORY_SECONDS: i64 = 3600;
const LEASE_MEMORY_SECONDS: i64 = 60;

/// The headers that tell clients apart. A browser's token comes as a WebSocket protocol.
static IDENTIFYING: [HeaderName; 6] =
    [AUTHORIZATION, USER_AGENT, SEC_WEBSOCKET_PROTOCOL, REMOTE_USER, REMOTE_CREDENTIAL_ID, IMPERSONATE_USER];

pub(crate) struct Clients {
    /// The admin token. It is the key of the credential hashes that operators see, because all replicas share it.
    key: Swap<Token>,
    /// Hashes each request to find its client. A cryptographic hash of the token would be too slow for that.
    hasher: foldhash::quality::RandomState,
    seen: Cache<u64, Arc<Client>>,
    /// The Unix time at which each Lease was last renewed through this process, by whichever client.
    renewals: Cache<(Scope, String), i64>,
}

/// One program with one credential at one address, in one cluster.
pub(crate) struct Client {
    scope: Scope,
    pub(super) name: ClientName,
    /// A keyed hash of exactly the headers by which the fence tells callers apart.
    fingerprint: String,
    address: Option<IpAddr>,
    /// If the client's token is bound to a Pod: the host that its first request named.
    pod_host: Option<String>,
    /// In Unix seconds, and 0 until a shard has accepted a request.
    last_seen: AtomicI64,
    writes: AtomicU64,
    has_watched: AtomicBool,
    /// The Leases that the client has renewed, each with the Unix time of its last renewal, oldest first.
    leases: Mutex<Vec<(String, i64)>>,
}

/// The client and the resource of an open watch.
pub(crate) struct Watch {
    pub(super) client: Arc<Client>,
    pub(super) resource: CompactString,
}

impl Watch {
    /// `None` unless the request is a watch that a shard has accepted.
    pub(super) fn of(request: &TrackedRequest) -> Option<&Self> {
        request.watcher.get()?.downcast_ref()
    }
}

/// An admitted request, which is counted for its client once the shard has answered.
pub(crate) struct ClientRequest {
    client: Arc<Client>,
    purpose: Purpose,
}

enum Purpose {
    Read,
    Write,
    Renewal { lease: String, activity: Arc<Activity> },
    Watch { resource: CompactString, request: Arc<TrackedRequest>, activity: Arc<Activity> },
}

impl Clients {
    pub(crate) fn new(key: Swap<Token>) -> Self {
        Self {
            key,
            hasher: Default::default(),
            seen: Cache::new(MAX_CLIENTS),
            renewals: Cache::new(MAX_RENEWALS),
        }
    }

    /// Finds or adds the client that sent `request`. `peer` is its address, unless there is an `X-Forwarded-For`.
    pub(crate) fn find(
        &self,
        scope: &Scope,
        auth: AuthMethod,
        (uri, request): (&Uri, &HeaderMap),
        peer: Option<&HeaderValue>,
    ) -> Arc<Client> {
        // One pass costs less than a lookup of each header.
        let mut sum = 0u64;
        let mut forwarded_for = None;
        for (name, value) in request {
            if name == FORWARDED_FOR {
                forwarded_for.get_or_insert(value);
            } else if let Some(index) = IDENTIFYING.iter().position(|known| known == name) {
                // Summed, because Go sends headers in random order.
                sum = self.hasher.hash_one((index, value.as_bytes())).wrapping_add(sum);
            }
        }
        let address = forwarded_for.or(peer);
        let hash = self.hasher.hash_one((scope, sum, address.map(HeaderValue::as_bytes)));
        self.seen.get(&hash).unwrap_or_else(|| {
            let key = self.key.peek();
            let client = Arc::new(Client {
                scope: scope.clone(),
                name: client_name(auth, request, &key),
                fingerprint: key.short_hash(&CredentialHeaders::of(request).fingerprint()),
                address: address.and_then(|hops| hops.to_str().ok()?.split(',').next()?.trim().parse().ok()),
                pod_host: pod_host(uri, request),
                last_seen: AtomicI64::new(0),
                writes: AtomicU64::new(0),
                has_watched: AtomicBool::new(false),
                leases: Mutex::default(),
            });
            // A concurrent request of the same client may have inserted it first.
            self.seen.get_or_insert_with(&hash, || Ok::<_, ()>(client.clone())).unwrap_or(client)
        })
    }

    /// The clients of one cluster. Beyond `MAX_LISTED`, those without a Lease or an open watch are left out first.
    pub(crate) fn of_cluster(&self, coordinator: &Coordinator, cluster: &ClusterName) -> Sightings {
        let snapshot = coordinator.snapshot();
        let now = Timestamp::now().as_second();
        let uses_cluster = |client: &Client| snapshot.cluster_of(&client.scope).as_ref() == Some(cluster);
        let recent = self.seen.iter().map(|(_, client)| client);
        let recent = recent.filter(|client| {
            now - client.last_seen.load(Relaxed) < CLIENT_MEMORY_SECONDS && uses_cluster(client)
        });
        let mut watches: HashMap<_, _> =
            recent.map(|client| (Arc::as_ptr(&client), (client, OpenWatches::default()))).collect();
        for request in coordinator.traffic.find(TrackedRequest::is_live) {
            if let Some(Watch { client, .. }) =
                Watch::of(&request).filter(|watch| uses_cluster(&watch.client))
            {
                let (_, open) = watches
                    .entry(Arc::as_ptr(client))
                    .or_insert_with(|| (client.clone(), OpenWatches::default()));
                open.all += 1;
                open.uncarriable += usize::from(request.carriable.get().is_none_or(|watch| watch.is_lost()));
            }
        }
        let pod_hosts = watches.values().filter_map(|(client, _)| client.pod_host.clone()).collect();
        let renewals = self.renewals.iter().filter(|((scope, _), renewed)| {
            now - renewed < LEASE_MEMORY_SECONDS && snapshot.cluster_of(scope).as_ref() == Some(cluster)
        });
        let leases = renewals.map(|((_, lease), _)| lease).collect();
        let mut items =
            Vec::from_iter(watches.into_values().map(|(client, open)| client.sighting(open, now)));
        items.sort_by_key(|item| {
            std::cmp::Reverse((!item.leases.is_empty(), item.open_watches > 0, item.last_seen))
        });
        let omitted = items.drain(MAX_LISTED.min(items.len())..).count();
        Sightings { items, omitted, leases, pod_hosts }
    }
}

#[derive(Default)]
struct OpenWatches {
    all: usize,
    uncarriable: usize,
}

impl Client {
    fn sighting(&self, open: OpenWatches, now: i64) -> Sighting {
        let leases = lock(&self.leases);
        let leases = leases.iter().filter(|(_, renewed)| now - renewed < LEASE_MEMORY_SECONDS);
        Sighting {
            name: self.name.clone(),
            fingerprint: self.fingerprint.clone(),
            address: self.address,
            last_seen: Timestamp::from_second(self.last_seen.load(Relaxed)).unwrap_or_default(),
            open_watches: open.all,
            uncarriable_watches: open.uncarriable,
            has_watched: self.has_watched.load(Relaxed),
            writes: self.writes.load(Relaxed),
            leases: leases.map(|(lease, _)| lease.clone()).collect(),
        }
    }
}

impl ClientRequest {
    /// `stream` is the request's entry in `traffic`, if it is a stream.
    pub(crate) fn new(
        client: Arc<Client>,
        info: &RequestInfo,
        stream: Option<&Arc<TrackedRequest>>,
        activity: &Arc<Activity>,
    ) -> Self {
        let purpose = match (info.verb, stream) {
            (Verb::Watch, Some(request)) => Purpose::Watch {
                resource: printable(info.qualified_resource().as_bytes(), MAX_TEXT).into(),
                request: request.clone(),
                activity: activity.clone(),
            },
            (Verb::Update | Verb::Patch, _)
                if info.resource == "leases" && info.group == "coordination.k8s.io" =>
            {
                Purpose::Renewal {
                    lease: printable(format!("{}/{}", info.namespace, info.name).as_bytes(), MAX_LEASE_NAME),
                    activity: activity.clone(),
                }
            }
            (verb, _) if verb.is_write() && !info.is_review() && !info.is_long_running() => Purpose::Write,
            _ => Purpose::Read,
        };
        Self { client, purpose }
    }

    pub(crate) fn answered(self, response: &Response) {
        let Self { client, purpose } = self;
        let code = response.status();
        // A response that already has a `Decision` comes from the gate or an injected fault, not from the shard.
        if code == StatusCode::UNAUTHORIZED
            || code.is_server_error()
            || response.extensions().get::<Decision>().is_some()
        {
            return;
        }
        let now = Timestamp::now();
        client.last_seen.store(now.as_second(), Relaxed);
        match purpose {
            _ if !code.is_success() && code != StatusCode::SWITCHING_PROTOCOLS => {}
            Purpose::Read => {}
            Purpose::Write => drop(client.writes.fetch_add(1, Relaxed)),
            Purpose::Renewal { lease, activity } => {
                activity.clients.renewals.insert((client.scope.clone(), lease.clone()), now.as_second());
                client.writes.fetch_add(1, Relaxed);
                let mut leases = lock(&client.leases);
                leases.retain(|(other, _)| *other != lease);
                if leases.len() == MAX_LEASES {
                    leases.remove(0);
                }
                leases.push((lease, now.as_second()));
            }
            Purpose::Watch { resource, request, activity } => {
                client.has_watched.store(true, Relaxed);
                let _ = request.watcher.set(Box::new(Watch { client, resource }));
                let cluster = activity.coordinator.snapshot().cluster_of(&request.scope);
                if let Some((cluster, watch)) = cluster.zip(Watch::of(&request)) {
                    activity.history.note_return(cluster, request.admitted_at, watch, now);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_strangers_stays_within_the_bound_and_spares_a_regular() {
        let dir = tempfile::TempDir::new().unwrap();
        let clients = Clients::new(Token::read_or_generate(&dir.path().join("token")).unwrap().into());
        let find = |program: usize| {
            let headers = HeaderMap::from_iter([(USER_AGENT, program.into())]);
            clients.find(&Scope::Unnamed, AuthMethod::Anonymous, (&Uri::default(), &headers), None)
        };
        let regular = find(0);
        for stranger in 1..2 * MAX_CLIENTS {
            find(stranger);
            assert!(stranger % 1000 != 0 || Arc::ptr_eq(&find(0), &regular), "after {stranger}");
        }
        assert!((MAX_CLIENTS / 2..=MAX_CLIENTS).contains(&clients.seen.len()), "{}", clients.seen.len());
    }
}
