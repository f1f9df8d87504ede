//! The mover's client for etcd and kine: tonic's gRPC over `transport`'s connections.
//!
//! It touches only the keys under one prefix, so it works with a tenant's own role on a shared etcd. A call that fails is
//! repeated at another member. For writes that is safe only through a `Lock`, which first disarms the failed attempt.

mod connection;
mod errors;
mod lease;
mod lock;
mod proto;
mod quota;
mod rights;
mod scan;
mod watch;
mod write;

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, ensure};
use bytes::Bytes;
use connection::{Address, Connection};
pub(crate) use errors::{Compacted, LeaseExpired, RequestTooLarge};
use futures_util::future::try_join_all;
pub(crate) use lease::Lease;
pub(crate) use lock::Lock;
pub(crate) use proto::{Event, KeyValue};
use proto::{RANGE, RangeRequest, RangeResponse};
pub(crate) use quota::Room;
pub(crate) use scan::Scan;
use tokio::time::Instant;
use transport::http::connect::Connector;
pub(crate) use watch::Watch;
pub(crate) use write::Write;

use crate::keys;

/// Long enough for a batch on a slow link. A silent member is noticed sooner.
const CALL_TIMEOUT: Duration = Duration::from_secs(120);
/// How many writes are in flight to an etcd nearby, so that it can commit many with one fsync.
const WRITES_AT_ONCE: usize = 128;
/// Each such length of a round trip adds one to `Etcd::distance`.
const ROUND_TRIP_UNIT: Duration = Duration::from_millis(5);
const MAX_DISTANCE: usize = 32;

#[derive(Clone)]
pub(crate) struct Etcd {
    address: Arc<Address>,
    /// Reads use the first. Writes to a distant etcd take turns among several, because an etcd with TLS takes only 1 MiB
    /// for each connection and round trip.
    connections: Arc<[Connection]>,
    turn: Arc<AtomicUsize>,
    /// 1 for an etcd nearby. Otherwise, how many times as much must be in flight to keep the link busy.
    pub(crate) distance: usize,
    /// kine has only the API server's kinds of transaction, and its leases cannot be renewed or revoked.
    pub(crate) is_kine: bool,
}

impl Etcd {
    /// `prefix` ends in a slash.
    pub(crate) async fn connect(
        name: String,
        endpoints: Vec<Connector>,
        prefix: String,
    ) -> anyhow::Result<Self> {
        let address = Arc::new(Address { name, endpoints, prefix });
        let first = Connection::new(address.clone(), CALL_TIMEOUT);
        first.member().await.map_err(|error| rights::lacking("read", error))?;
        let mut round_trip = Duration::MAX;
        let mut is_kine = false;
        for _ in 0..3 {
            let began = Instant::now();
            let response: RangeResponse = first.call(RANGE, RangeRequest::of(address.own_prefix())).await?;
            round_trip = round_trip.min(began.elapsed());
            is_kine = response.header.cluster_id == 0;
        }
        let distance = (1 + round_trip.div_duration_f64(ROUND_TRIP_UNIT) as usize).min(MAX_DISTANCE);
        let others = (1..distance.div_ceil(4)).map(|_| Connection::new(address.clone(), CALL_TIMEOUT));
        let connections: Arc<[_]> = [first].into_iter().chain(others).collect();
        try_join_all(connections.iter().map(Connection::member)).await?;
        let etcd = Self { address, connections, turn: Arc::default(), distance, is_kine };
        if is_kine {
            etcd.ensure_ranges().await?;
        }
        Ok(etcd)
    }

    /// Before 0.16.3, kine takes the end of a range for a prefix, and so silently leaves keys out.
    async fn ensure_ranges(&self) -> anyhow::Result<()> {
        let Address { name, prefix, .. } = &*self.address;
        let key = Bytes::from(format!("{prefix}namespaces/kube-system"));
        let around = RangeRequest {
            range_end: format!("{prefix}namespaces/kube-systen").into(),
            limit: 1,
            ..RangeRequest::of(key.clone())
        };
        let (alone, around) = tokio::try_join!(self.get(key), self.range(around))?;
        ensure!(
            alone.is_none() || !around.kvs.is_empty(),
            "{name} is a kine before 0.16.3, which cannot list a range of keys; upgrade it, or the distribution that it is part of"
        );
        Ok(())
    }

    /// The same etcd over a connection of its own, on which no call waits behind a copy's data.
    fn apart(&self, patience: Duration) -> Self {
        Self { connections: [Connection::new(self.address.clone(), patience)].into(), ..self.clone() }
    }

    fn connection(&self) -> &Connection {
        &self.connections[0]
    }

    fn next_connection(&self) -> &Connection {
        &self.connections[self.turn.fetch_add(1, Ordering::Relaxed) % self.connections.len()]
    }

    pub(crate) fn writes_at_once(&self) -> usize {
        if self.is_kine { 1 } else { WRITES_AT_ONCE * self.distance }
    }

    /// A key for the mover's own use. No `Scan` or `Watch` returns it, so it is never copied.
    pub(crate) fn own_key(&self, name: &str) -> Bytes {
        [&self.address.own_prefix(), name.as_bytes()].concat().into()
    }

    fn is_own(&self, key: &[u8]) -> bool {
        key.strip_prefix(self.address.prefix.as_bytes()).is_some_and(|key| key.starts_with(b"shardgate/"))
    }

    fn all_keys(&self) -> Range<Bytes> {
        let Range { start, end } = keys::under(&self.address.prefix);
        start.into()..end.into()
    }

    /// The latest revision. Every write that was acknowledged before this call is at or below it.
    pub(crate) async fn revision(&self) -> anyhow::Result<i64> {
        Ok(self.range(RangeRequest::of(self.address.own_prefix())).await?.header.revision)
    }

    /// Whether etcd has discarded its history at `revision`.
    pub(crate) async fn is_compacted(&self, revision: i64) -> anyhow::Result<bool> {
        match self.get_at(self.address.own_prefix(), revision).await {
            Err(error) if error.is::<Compacted>() => Ok(true),
            read => read.map(|_| false),
        }
    }

    pub(crate) async fn get(&self, key: Bytes) -> anyhow::Result<Option<KeyValue>> {
        self.get_at(key, 0).await
    }

    /// Like `get`, for a key outside the prefix. `None` also if the role does not allow reading it.
    pub(crate) async fn get_if_permitted(&self, key: Bytes) -> anyhow::Result<Option<KeyValue>> {
        match self.get(key).await {
            Err(error) if error.is::<errors::Denied>() => Ok(None),
            read => read,
        }
    }

    /// The key as it was at `revision`. 0 is the latest.
    pub(crate) async fn get_at(&self, key: Bytes, revision: i64) -> anyhow::Result<Option<KeyValue>> {
        Ok(self.range(RangeRequest { revision, ..RangeRequest::of(key) }).await?.kvs.pop())
    }

    async fn range(&self, request: RangeRequest) -> anyhow::Result<RangeResponse> {
        self.connection().call(RANGE, request).await
    }

    /// Whether `other` is the same etcd cluster, tested with a lease so that no key or revision changes.
    ///
    /// Cluster ids cannot tell, because all etcds with the default peer URL have the same one.
    pub(crate) async fn is_same_as(&self, other: &Self) -> anyhow::Result<bool> {
        if self.is_kine || other.is_kine {
            return Ok(false);
        }
        let lease = Lease::grant(self, 60).await.context("cannot get a lease")?;
        let is_known = other.time_to_live(lease.id).await;
        lease.revoke().await;
        Ok(is_known?.is_some())
    }
}
