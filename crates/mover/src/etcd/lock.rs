//! A lock in etcd, through which the mover makes all its writes.
//!
//! The lock is a key with a lease. Each write is a transaction that checks that key first, so a holder that was frozen
//! or cut off, and has lost the lock, can change nothing.

use std::time::Duration;

use anyhow::{anyhow, ensure};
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
    /// Gives a key a new revision, with the same value and lease, unless the key has changed since `revision`.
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
                let compare = vec![Compare::revision_is(key.clone(), revision)];
                let same =
                    PutRequest { key, ignore_value: true, ignore_lease: true, ..PutRequest::default() };
                Self { txn: Some(TxnRequest { compare, success: vec![put(same)] }), ..Self::default() }
            }
        }
    }
}

pub(crate) struct Lock {
    etcd: Etcd,
    key: Bytes,
    lease: i64,
    _renewal: AbortOnDropHandle<()>,
}

impl Lock {
    /// Takes the lock. `purpose` appears in the error of any other command that finds the lock taken.
    pub(crate) async fn acquire(etcd: &Etcd, key: Bytes, purpose: &str) -> anyhow::Result<Self> {
        let lease = etcd.grant(LEASE_SECONDS).await?;
        let _renewal = AbortOnDropHandle::new(tokio::spawn(renew(etcd.clone(), lease)));
        let lock = Self { etcd: etcd.clone(), key: key.clone(), lease, _renewal };
        let deadline = Instant::now() + ACQUIRE_TIMEOUT;
        loop {
            let take = Write::Put { key: key.clone(), value: purpose.to_owned().into(), lease };
            if lock.transact(Compare::revision_is(key.clone(), 0), Some(take)).await? {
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

    /// The lock's lease. A key that is attached to it is deleted when the lock is released or lost.
    pub(crate) fn lease(&self) -> i64 {
        self.lease
    }

    pub(crate) async fn write(&self, write: Write) -> anyhow::Result<()> {
        self.while_held(Some(write)).await
    }

    /// Fails if the lock has been lost.
    pub(crate) async fn confirm(&self) -> anyhow::Result<()> {
        self.while_held(None).await
    }

    async fn while_held(&self, write: Option<Write>) -> anyhow::Result<()> {
        let is_held = self.transact(Compare::lease_is(self.key.clone(), self.lease), write).await?;
        ensure!(
            is_held,
            "this command has lost its lock on {}, because it was frozen or cut off for {LEASE_SECONDS}s",
            self.etcd.name
        );
        Ok(())
    }

    /// Returns whether the condition held.
    async fn transact(&self, condition: Compare, write: Option<Write>) -> anyhow::Result<bool> {
        let request = TxnRequest { compare: vec![condition], success: Vec::from_iter(write.map(Into::into)) };
        Ok(self.etcd.call::<TxnResponse>("/etcdserverpb.KV/Txn", request).await?.succeeded)
    }

    /// Revokes the lock's lease. If etcd does not answer, the lease is left to expire.
    pub(crate) async fn release(self) {
        let _ = timeout(RELEASE_TIMEOUT, self.etcd.revoke(self.lease)).await;
    }
}

/// Keeps the lock's lease alive. Failures are ignored: the lease then expires, and the next write fails.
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
