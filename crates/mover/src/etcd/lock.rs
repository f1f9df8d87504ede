//! A lock in etcd, through which the mover makes all its writes.
//!
//! The lock is a key with a lease. Each write is a transaction that checks that key first, so a holder that was frozen
//! or cut off, and has lost the lock, can change nothing.

use std::{ops::Range, time::Duration};

use anyhow::{Context, anyhow};
use bytes::Bytes;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Etcd,
    proto::{
        Compare, DeleteRequest, LeaseRequest, LeaseResponse, PutRequest, RequestOp, TxnRequest, TxnResponse,
    },
};

/// A holder that has died loses the lock after this long.
const LEASE_SECONDS: i64 = 5;
/// How long to wait for a lock, in case its holder has died.
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(LEASE_SECONDS as u64 + 2);
const ACQUIRE_INTERVAL: Duration = Duration::from_millis(200);
const RENEW_INTERVAL: Duration = Duration::from_millis(500);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

/// A change of one key, which gets a revision of its own.
pub(crate) enum Write {
    /// `lease` is 0 for a key that does not expire.
    Put {
        key: Bytes,
        value: Bytes,
        lease: i64,
    },
    Delete {
        key: Bytes,
    },
    /// Gives a key a new revision, with the same value and lease, unless the key is gone or has changed after `revision`.
    Touch {
        key: Bytes,
        revision: i64,
    },
}

impl From<Write> for RequestOp {
    fn from(write: Write) -> Self {
        let put = |put| Self { put: Some(put), ..Self::default() };
        match write {
            Write::Put { key, value, lease } => {
                put(PutRequest { key, value, lease, ..PutRequest::default() })
            }
            Write::Delete { key } => Self { delete: Some(DeleteRequest { key }), ..Self::default() },
            Write::Touch { key, revision } => {
                let compare = Compare::unchanged_after(key.clone(), revision);
                let same =
                    PutRequest { key, ignore_value: true, ignore_lease: true, ..PutRequest::default() };
                Self { txn: Some(TxnRequest { compare, success: vec![put(same)] }), ..Self::default() }
            }
        }
    }
}

impl Write {
    pub(crate) fn key(&self) -> &Bytes {
        let (Self::Put { key, .. } | Self::Delete { key } | Self::Touch { key, .. }) = self;
        key
    }
}

/// A lease that is renewed until this value is dropped.
pub(crate) struct Lease {
    etcd: Etcd,
    pub(crate) id: i64,
    _renewal: AbortOnDropHandle<()>,
}

impl Lease {
    pub(crate) async fn grant(etcd: &Etcd, seconds: i64) -> anyhow::Result<Self> {
        let id = etcd.grant(seconds).await?;
        Ok(Self {
            etcd: etcd.clone(),
            id,
            _renewal: AbortOnDropHandle::new(tokio::spawn(renew(etcd.clone(), id))),
        })
    }

    /// Deletes the keys that are still attached to the lease. If etcd does not answer, the lease is left to expire.
    pub(crate) async fn revoke(self) {
        let _ = timeout(RELEASE_TIMEOUT, self.etcd.revoke(self.id)).await;
    }
}

pub(crate) struct Lock {
    key: Bytes,
    /// A key that is attached to this lease is deleted when the lock is released or lost.
    pub(crate) lease: Lease,
}

impl Lock {
    /// Takes the lock. `purpose` appears in the error of any other command that finds the lock taken.
    pub(crate) async fn acquire(etcd: &Etcd, key: Bytes, purpose: &str) -> anyhow::Result<Self> {
        let lock = Self { key: key.clone(), lease: Lease::grant(etcd, LEASE_SECONDS).await? };
        let deadline = Instant::now() + ACQUIRE_TIMEOUT;
        loop {
            let take =
                Write::Put { key: key.clone(), value: purpose.to_owned().into(), lease: lock.lease.id };
            if lock.transact(vec![Compare::revision_is(key.clone(), 0)], vec![take]).await?.is_some() {
                return Ok(lock);
            }
            if Instant::now() > deadline {
                let holder = etcd.get(key).await?.unwrap_or_default().value;
                return Err(anyhow!(
                    "{} is locked by another command, {:?}; wait for that to end, or stop it",
                    etcd.name,
                    String::from_utf8_lossy(&holder)
                ));
            }
            sleep(ACQUIRE_INTERVAL).await;
        }
    }

    /// Returns etcd's revision after the write.
    pub(crate) async fn write(&self, write: Write) -> anyhow::Result<i64> {
        self.transact(vec![self.is_held()], vec![write]).await?.with_context(|| self.lost())
    }

    /// Fails if the lock has been lost.
    pub(crate) async fn confirm(&self) -> anyhow::Result<()> {
        self.transact(vec![self.is_held()], Vec::new()).await?.map(drop).with_context(|| self.lost())
    }

    /// Makes all `writes` in one revision, and returns that, provided that `key` is still at `revision`, or 0 if absent.
    pub(crate) async fn swap(
        &self,
        key: Bytes,
        revision: i64,
        writes: Vec<Write>,
    ) -> anyhow::Result<Option<i64>> {
        self.write_if([Compare::revision_is(key, revision)], writes).await
    }

    /// Makes `write`, and returns `true`, unless any of `ranges` has a key that was created after `revision`.
    pub(crate) async fn write_unless_created(
        &self,
        write: Write,
        ranges: &[Range<Bytes>],
        revision: i64,
    ) -> anyhow::Result<bool> {
        let conditions = ranges.iter().map(|keys| Compare::none_created_after(keys.clone(), revision));
        Ok(self.write_if(conditions, vec![write]).await?.is_some())
    }

    async fn write_if(
        &self,
        conditions: impl IntoIterator<Item = Compare>,
        writes: Vec<Write>,
    ) -> anyhow::Result<Option<i64>> {
        let written = self.transact([self.is_held()].into_iter().chain(conditions).collect(), writes).await?;
        if written.is_none() {
            self.confirm().await?;
        }
        Ok(written)
    }

    fn is_held(&self) -> Compare {
        Compare::lease_is(self.key.clone(), self.lease.id)
    }

    fn lost(&self) -> String {
        let etcd = &self.lease.etcd.name;
        format!(
            "this command has lost its lock on {etcd}, because it was frozen or cut off for {LEASE_SECONDS}s"
        )
    }

    /// Returns etcd's revision if all conditions held.
    async fn transact(&self, compare: Vec<Compare>, writes: Vec<Write>) -> anyhow::Result<Option<i64>> {
        let request = TxnRequest { compare, success: writes.into_iter().map(Into::into).collect() };
        let response: TxnResponse = self.lease.etcd.call("/etcdserverpb.KV/Txn", request).await?;
        Ok(response.succeeded.then_some(response.header.revision))
    }

    pub(crate) async fn release(self) {
        self.lease.revoke().await;
    }
}

/// Keeps a lease alive. Failures are ignored: the lease then expires, and the next write fails.
async fn renew(etcd: Etcd, id: i64) {
    loop {
        sleep(RENEW_INTERVAL).await;
        let opened =
            etcd.open::<LeaseResponse>("/etcdserverpb.Lease/LeaseKeepAlive", LeaseRequest { id }).await;
        if let Ok(mut responses) = opened {
            let _ = etcd.answer(responses.message()).await;
        }
    }
}
