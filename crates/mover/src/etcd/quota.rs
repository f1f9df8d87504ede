//! How much an etcd can still store, by its metrics. Its Status call lacks the quota before 3.6, and needs root from then on.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;
use transport::{
    http::{Body, MAX_BODY_BYTES, read_body},
    pool::{ConnectionClass, Pool},
};

use super::{Etcd, connection::with_failover};
use crate::metrics::Metrics;

const METRICS_TIMEOUT: Duration = Duration::from_secs(20);

/// In bytes.
pub(crate) struct Room {
    pub(crate) quota: u64,
    pub(crate) free: u64,
}

impl Etcd {
    /// `None` if the metrics do not say.
    pub(crate) async fn room(&self) -> Option<Room> {
        let metrics = timeout(METRICS_TIMEOUT, self.metrics()).await.ok()??;
        let bytes = |name| metrics.samples(name).next().map(|sample| sample.value as u64);
        let quota = bytes("etcd_server_quota_backend_bytes").filter(|quota| *quota > 0)?;
        Some(Room { quota, free: quota.saturating_sub(bytes("etcd_mvcc_db_total_size_in_use_in_bytes")?) })
    }

    async fn metrics(&self) -> Option<Metrics> {
        let member = with_failover(|| self.connection().member()).await.ok()?;
        let pool = Arc::new(Pool::new(member.connector.clone()));
        let mut request = http::Request::get("/metrics").body(Body::empty()).ok()?;
        let response = pool.send(&mut request, ConnectionClass::Exclusive).await.ok()?;
        Some(Metrics::new(&read_body(response.into_body(), MAX_BODY_BYTES).await.ok()?))
    }
}
