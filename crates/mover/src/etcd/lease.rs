//! Leases, by which keys disappear if the mover dies.
//!
//! On kine, a lease's id is just its seconds, which each key counts from its last put. So there a lease is renewed by
//! putting its key again, and revoked by deleting that, each by compare-and-swap.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Etcd, Write,
    connection::with_failover,
    proto::{LeaseGrantRequest, LeaseRequest, LeaseResponse},
};

const RENEW_INTERVAL: Duration = Duration::from_millis(500);
/// Short enough to reach another member before a lock expires.
const RENEW_TIMEOUT: Duration = Duration::from_secs(2);
const REVOKE_TIMEOUT: Duration = Duration::from_secs(2);

/// A lease that is renewed until this value is dropped.
pub(crate) struct Lease {
    etcd: Etcd,
    pub(crate) id: i64,
    /// The key and the value of `put`.
    kept: Arc<OnceLock<(Bytes, Bytes)>>,
    renewal: AbortOnDropHandle<()>,
}

impl Lease {
    pub(crate) async fn grant(etcd: &Etcd, seconds: i64) -> anyhow::Result<Self> {
        let id = etcd.grant(seconds).await?;
        let kept = Arc::new(OnceLock::new());
        let renewal = tokio::spawn(keep_alive(etcd.apart(RENEW_TIMEOUT), id, kept.clone()));
        Ok(Self { etcd: etcd.clone(), id, kept, renewal: AbortOnDropHandle::new(renewal) })
    }

    /// The put of the key that this lease is for. On kine, any further key with this lease expires by itself.
    pub(crate) fn put(&self, key: Bytes, value: Bytes) -> Write {
        self.kept.get_or_init(|| (key.clone(), value.clone()));
        Write::Put { key, value, lease: self.id }
    }

    /// Deletes the keys that are still attached to the lease. If etcd does not answer, the lease is left to expire.
    pub(crate) async fn revoke(self) {
        let Self { etcd, id, kept, renewal } = self;
        drop(renewal);
        let revoke = async {
            match kept.get().filter(|_| etcd.is_kine) {
                Some((key, value)) => {
                    etcd.swap(&Write::Delete { key: key.clone() }, Some(value)).await.map(drop)
                }
                None => etcd.connection().call("/etcdserverpb.Lease/LeaseRevoke", LeaseRequest { id }).await,
            }
        };
        let _ = timeout(REVOKE_TIMEOUT, revoke).await;
    }
}

/// Failures are ignored: the lease then expires, and the next write under the lock fails.
async fn keep_alive(etcd: Etcd, id: i64, kept: Arc<OnceLock<(Bytes, Bytes)>>) {
    loop {
        sleep(RENEW_INTERVAL).await;
        let _ = renew(&etcd, id, kept.get()).await;
    }
}

async fn renew(etcd: &Etcd, id: i64, kept: Option<&(Bytes, Bytes)>) -> anyhow::Result<()> {
    if !etcd.is_kine {
        let member = etcd.connection().member().await?;
        let mut responses = member.open("/etcdserverpb.Lease/LeaseKeepAlive", LeaseRequest { id }).await?;
        member.next::<LeaseResponse>(&mut responses).await?;
    } else if let Some((key, value)) = kept {
        etcd.swap(&Write::Put { key: key.clone(), value: value.clone(), lease: id }, Some(value)).await?;
    }
    Ok(())
}

impl Etcd {
    /// Grants a lease that is not renewed, and returns its id.
    pub(crate) async fn grant(&self, seconds: i64) -> anyhow::Result<i64> {
        let grant = || async {
            // A random id, because two etcds that started together with the same settings choose the same ids.
            let request = LeaseGrantRequest { seconds, id: fastrand::i64(1..) };
            let member = self.connection().member().await?;
            member.call::<LeaseResponse>("/etcdserverpb.Lease/LeaseGrant", request).await
        };
        Ok(with_failover(grant).await?.id)
    }

    /// The seconds that a lease has left, or on kine those that it began with. `None` if it has expired, or is not this
    /// etcd's.
    pub(crate) async fn time_to_live(&self, id: i64) -> anyhow::Result<Option<i64>> {
        if self.is_kine {
            return Ok(Some(id));
        }
        let lease: LeaseResponse =
            self.connection().call("/etcdserverpb.Lease/LeaseTimeToLive", LeaseRequest { id }).await?;
        Ok((lease.seconds >= 0).then_some(lease.seconds))
    }
}
