//! Tries what a move needs of an etcd, and changes nothing.

use anyhow::{bail, ensure};
use bytes::Bytes;

use super::{
    Etcd, Write,
    errors::Denied,
    proto::{DeleteRequest, RangeRequest, RequestOp, TXN, TxnRequest, TxnResponse},
    watch,
};

/// More than the conditions that a `Lock` adds to a write, beside the prefix.
const CONDITION_BYTES: usize = 48;

impl Etcd {
    /// Fails unless the mover may read, watch and write every key under the prefix, and etcd takes writes.
    pub(crate) async fn ensure_usable(&self) -> anyhow::Result<()> {
        let keys = self.all_keys();
        let read =
            RangeRequest { range_end: keys.end.clone(), limit: 1, ..RangeRequest::of(keys.start.clone()) };
        let revision = self.range(read).await.map_err(|error| lacking("read", error))?.header.revision;
        let (member, mut responses) = watch::open(self, revision).await?;
        let created = member.next(&mut responses).await?;
        ensure!(
            !created.canceled,
            "{} does not let this command watch: {:?}",
            self.address.name,
            created.cancel_reason
        );
        if self.is_kine {
            return Ok(());
        }
        let delete = DeleteRequest { key: keys.start, range_end: keys.end };
        let put = Write::Put { key: self.own_key("lock"), value: Bytes::new(), lease: 0 };
        for write in [RequestOp { delete: Some(delete), ..RequestOp::default() }, put.into()] {
            self.try_out(write).await.map_err(|error| lacking("write", error))?;
        }
        Ok(())
    }

    /// Fails with `RequestTooLarge` unless etcd takes a put whose key and value have this many bytes.
    pub(crate) async fn ensure_takes(&self, bytes: usize) -> anyhow::Result<()> {
        let value = vec![0; bytes + CONDITION_BYTES + self.address.prefix.len()].into();
        self.try_out(Write::Put { key: self.own_key(""), value, lease: 0 }.into()).await
    }

    /// Fails unless the role allows deleting a key, which may be outside the prefix.
    pub(crate) async fn ensure_deletable(&self, key: &Bytes) -> anyhow::Result<()> {
        match self.try_out(Write::Delete { key: key.clone() }.into()).await {
            Err(error) if error.is::<Denied>() => {
                bail!(
                    "the right to write the key {} in {} is missing",
                    String::from_utf8_lossy(key),
                    self.address.name
                )
            }
            tried => tried,
        }
    }

    /// etcd checks the rights and the size of both branches of a transaction. Without conditions, it runs only the first.
    async fn try_out(&self, write: RequestOp) -> anyhow::Result<()> {
        let request = TxnRequest { failure: vec![write], ..TxnRequest::default() };
        self.connection().call::<TxnResponse>(TXN, request).await.map(drop)
    }
}

/// Names the right, if that is what `error` is about.
pub(super) fn lacking(right: &str, error: anyhow::Error) -> anyhow::Error {
    if error.is::<Denied>() { error.context(format!("the right to {right} is missing")) } else { error }
}
