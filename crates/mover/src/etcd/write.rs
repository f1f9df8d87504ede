//! A change of one key, and how it is made without a lock.

use anyhow::bail;
use bytes::Bytes;

use super::{
    Etcd, KeyValue,
    proto::{Compare, DeleteRequest, PutRequest, RangeRequest, RequestOp, TXN, TxnRequest, TxnResponse},
};

/// How often a compare-and-swap may lose to another writer of the same key.
const MAX_RACES: usize = 20;

/// A change of one key, which gets a revision of its own.
#[derive(Clone)]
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
            Write::Delete { key } => {
                Self { delete: Some(DeleteRequest { key, range_end: Bytes::new() }), ..Self::default() }
            }
            Write::Touch { key, revision } => {
                let compare = Compare::unchanged_after(key.clone(), revision);
                let same =
                    PutRequest { key, ignore_value: true, ignore_lease: true, ..PutRequest::default() };
                let touch = TxnRequest { compare, success: vec![put(same)], failure: Vec::new() };
                Self { txn: Some(touch), ..Self::default() }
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

impl Etcd {
    /// Makes `write` if its key has the value `expected`, or is absent for `None`. Returns the revision if it has.
    pub(crate) async fn swap(&self, write: &Write, expected: Option<&Bytes>) -> anyhow::Result<Option<i64>> {
        self.swap_if(write, |stored| stored.map(|stored| &stored.value) == expected).await
    }

    /// Reads the key, and writes it unless it has changed since. These are the only transactions that kine takes.
    pub(super) async fn swap_if(
        &self,
        write: &Write,
        is_expected: impl Fn(Option<&KeyValue>) -> bool,
    ) -> anyhow::Result<Option<i64>> {
        let key = write.key();
        for _ in 0..MAX_RACES {
            let mut read = self.range(RangeRequest::of(key.clone())).await?;
            let stored = read.kvs.pop();
            if !is_expected(stored.as_ref()) {
                return Ok(None);
            }
            let compare =
                Compare::revision_is(key.clone(), stored.as_ref().map_or(0, |stored| stored.mod_revision));
            let write = match (write, stored) {
                (Write::Put { .. }, _) | (Write::Delete { .. }, Some(_)) => write.clone(),
                (Write::Touch { revision, .. }, Some(stored)) if stored.mod_revision <= *revision => {
                    Write::Put { key: stored.key, value: stored.value, lease: stored.lease }
                }
                _ => return Ok(Some(read.header.revision)),
            };
            let read_again = RequestOp { range: Some(RangeRequest::of(key.clone())), ..RequestOp::default() };
            let request =
                TxnRequest { compare: vec![compare], success: vec![write.into()], failure: vec![read_again] };
            let response: TxnResponse = self.connection().call(TXN, request).await?;
            if response.succeeded {
                return Ok(Some(response.header.revision));
            }
        }
        bail!("something keeps changing the key {:?} in {}", String::from_utf8_lossy(key), self.address.name)
    }
}
