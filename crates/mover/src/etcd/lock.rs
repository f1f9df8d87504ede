//! A lock in etcd, through which the mover makes all its writes.
//!
//! The lock is a key with a lease. Each write is a transaction that checks that key's revision first, so a holder that was
//! frozen or cut off, and has lost the lock, can change nothing. A write that gets no answer might land after a later
//! one. So before it is repeated, the lock's key gets a new revision, and the first attempt can only fail.
//!
//! kine has no such transactions. There the lock is read before each write, which is a compare-and-swap of its own key.

use std::{
    ops::Range,
    sync::atomic::{AtomicI64, Ordering},
    time::Duration,
};

use anyhow::{Context, bail};
use bytes::Bytes;
use tokio::time::{Instant, sleep};

use super::{
    Etcd, Lease, Write,
    connection::with_failover,
    errors::Unavailable,
    proto::{Compare, TXN, TxnRequest, TxnResponse},
};

/// A holder that has died loses the lock after this long.
const LEASE_SECONDS: i64 = 5;
/// How long to wait for a lock, in case its holder has died.
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(LEASE_SECONDS as u64 + 2);
const ACQUIRE_INTERVAL: Duration = Duration::from_millis(200);
/// How often one write may go unanswered.
const MAX_FAILURES: usize = 3;
/// How often it may be sent in all, since the failures of other writes disarm it too.
const MAX_ATTEMPTS: usize = 30;

pub(crate) struct Lock {
    pub(super) etcd: Etcd,
    key: Bytes,
    /// The purpose, and a line that no other holder has.
    value: Bytes,
    /// The revision of `key`, as last read.
    revision: AtomicI64,
    /// A key that is attached to this lease is deleted when the lock is released or lost.
    pub(crate) lease: Lease,
}

impl Lock {
    /// Takes the lock of the etcd's prefix. `purpose` appears in the error of any other command that finds the lock taken.
    pub(crate) async fn acquire(etcd: &Etcd, purpose: &str) -> anyhow::Result<Self> {
        let key = etcd.own_key("lock");
        let value = Bytes::from(format!("{purpose}\n{:016x}", fastrand::u64(..)));
        let lease = Lease::grant(etcd, LEASE_SECONDS).await?;
        let take = lease.put(key.clone(), value.clone());
        let deadline = Instant::now() + ACQUIRE_TIMEOUT;
        loop {
            etcd.swap(&take, None).await?;
            let holder = etcd.get(key.clone()).await?.unwrap_or_default();
            if holder.value == value {
                return Ok(Self {
                    etcd: etcd.clone(),
                    key,
                    value,
                    revision: holder.mod_revision.into(),
                    lease,
                });
            }
            if Instant::now() > deadline {
                bail!(
                    "{} is locked by another command, {:?}; wait for that to end, or stop it",
                    etcd.address.name,
                    String::from_utf8_lossy(&holder.value).lines().next().unwrap_or_default()
                );
            }
            sleep(ACQUIRE_INTERVAL).await;
        }
    }

    /// Returns etcd's revision after the write.
    pub(crate) async fn write(&self, write: Write) -> anyhow::Result<i64> {
        self.write_all(vec![write]).await
    }

    /// Makes all `writes`, which on etcd share one revision.
    pub(crate) async fn write_all(&self, writes: Vec<Write>) -> anyhow::Result<i64> {
        if !self.etcd.is_kine {
            return self.transact(Vec::new(), writes).await?.with_context(|| self.lost());
        }
        let mut revision = self.read_revision().await?;
        for write in writes {
            revision = self.etcd.swap_if(&write, |_| true).await?.unwrap_or(revision);
        }
        Ok(revision)
    }

    /// Adds a revision by a put of one of the mover's own keys, which goes with the lock. Returns that revision.
    pub(crate) async fn mark(&self) -> anyhow::Result<i64> {
        self.write(Write::Put { key: self.etcd.own_key("mark"), value: Bytes::new(), lease: self.lease.id })
            .await
    }

    /// Fails if the lock has been lost.
    pub(crate) async fn confirm(&self) -> anyhow::Result<()> {
        self.read_revision().await.map(drop)
    }

    /// Makes `writes`, and returns `true`, provided that `key` has the value `expected`, or is absent for `None`. On kine
    /// the writes are separate, and that of `key` is the last.
    pub(crate) async fn swap(
        &self,
        key: Bytes,
        expected: Option<&Bytes>,
        writes: Vec<Write>,
    ) -> anyhow::Result<bool> {
        if !self.etcd.is_kine {
            return Ok(self
                .transact(vec![Compare::value_is(key, expected.cloned())], writes)
                .await?
                .is_some());
        }
        if self.etcd.get(key.clone()).await?.map(|stored| stored.value).as_ref() != expected {
            return Ok(false);
        }
        let (of_key, others): (Vec<_>, _) = writes.into_iter().partition(|write| *write.key() == key);
        self.write_all(others).await?;
        match of_key.first() {
            Some(write) => Ok(self.etcd.swap(write, expected).await?.is_some()),
            None => Ok(true),
        }
    }

    /// Makes `write`, and returns `true`, unless any of `ranges` has a key that was created after `revision`. kine cannot
    /// check that.
    pub(crate) async fn write_unless_created(
        &self,
        write: Write,
        ranges: &[Range<Bytes>],
        revision: i64,
    ) -> anyhow::Result<bool> {
        if self.etcd.is_kine {
            return self.write(write).await.map(|_| true);
        }
        let conditions = ranges.iter().map(|keys| Compare::none_created_after(keys.clone(), revision));
        Ok(self.transact(conditions.collect(), vec![write]).await?.is_some())
    }

    /// Returns etcd's revision if all conditions held.
    async fn transact(&self, conditions: Vec<Compare>, writes: Vec<Write>) -> anyhow::Result<Option<i64>> {
        let success = Vec::from_iter(writes.into_iter().map(Into::into));
        let mut failures = 0;
        for _ in 0..MAX_ATTEMPTS {
            let held_at = self.revision.load(Ordering::Relaxed);
            let is_held = Compare::revision_is(self.key.clone(), held_at);
            let compare = [is_held].into_iter().chain(conditions.iter().cloned()).collect();
            let request = TxnRequest { compare, success: success.clone(), failure: Vec::new() };
            let member = with_failover(|| self.etcd.next_connection().member()).await?;
            match member.call::<TxnResponse>(TXN, request).await {
                Ok(response) if response.succeeded => return Ok(Some(response.header.revision)),
                Ok(_) if self.read_revision().await? == held_at => return Ok(None),
                Ok(_) => {}
                Err(error) if error.is::<Unavailable>() && failures < MAX_FAILURES => {
                    failures += 1;
                    self.disarm(held_at).await?;
                }
                Err(error) => return Err(error),
            }
        }
        bail!("{} keeps failing", self.etcd.address.name)
    }

    /// Makes every write fail that is still in flight, and that checks for the revision `held_at`.
    async fn disarm(&self, held_at: i64) -> anyhow::Result<()> {
        let touch = Write::Touch { key: self.key.clone(), revision: held_at };
        let request = TxnRequest { success: vec![touch.into()], ..TxnRequest::default() };
        self.etcd.connection().call::<TxnResponse>(TXN, request).await?;
        self.confirm().await
    }

    /// Fails if the lock has been lost.
    async fn read_revision(&self) -> anyhow::Result<i64> {
        let stored = self.etcd.get(self.key.clone()).await?.filter(|stored| stored.value == self.value);
        let revision = stored.with_context(|| self.lost())?.mod_revision;
        self.revision.fetch_max(revision, Ordering::Relaxed);
        Ok(revision)
    }

    fn lost(&self) -> String {
        let etcd = &self.etcd.address.name;
        format!(
            "this command has lost its lock on {etcd}, because it was frozen or cut off for {LEASE_SECONDS}s"
        )
    }

    pub(crate) async fn release(self) {
        self.lease.revoke().await;
    }
}
