//! The messages of etcd's gRPC API, with only the fields that the mover uses.
//!
//! They are written out because the generated clients need `protoc` to build. A field of a `oneof` is an optional field
//! here, which is the same on the wire.

use std::ops::Range;

use bytes::Bytes;
use prost::Message;

pub(super) const RANGE: &str = "/etcdserverpb.KV/Range";
pub(super) const TXN: &str = "/etcdserverpb.KV/Txn";

#[derive(Clone, Message)]
pub(crate) struct KeyValue {
    #[prost(bytes = "bytes", tag = "1")]
    pub(crate) key: Bytes,
    #[prost(int64, tag = "2")]
    pub(crate) create_revision: i64,
    /// The revision of the key's last change. An API server shows it as the object's resourceVersion.
    #[prost(int64, tag = "3")]
    pub(crate) mod_revision: i64,
    #[prost(bytes = "bytes", tag = "5")]
    pub(crate) value: Bytes,
    /// 0 if the key does not expire.
    #[prost(int64, tag = "6")]
    pub(crate) lease: i64,
}

impl KeyValue {
    /// Whether the key has been put again since it was created.
    pub(crate) fn was_updated(&self) -> bool {
        self.mod_revision > self.create_revision
    }
}

#[derive(Clone, Message)]
pub(super) struct Header {
    /// Only kine leaves this at 0.
    #[prost(uint64, tag = "1")]
    pub(super) cluster_id: u64,
    #[prost(int64, tag = "3")]
    pub(super) revision: i64,
}

#[derive(Clone, Message)]
pub(super) struct RangeRequest {
    #[prost(bytes = "bytes", tag = "1")]
    pub(super) key: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    pub(super) range_end: Bytes,
    #[prost(int64, tag = "3")]
    pub(super) limit: i64,
    /// 0 is the latest.
    #[prost(int64, tag = "4")]
    pub(super) revision: i64,
}

impl RangeRequest {
    /// Reads one key, at the latest revision.
    pub(super) fn of(key: Bytes) -> Self {
        Self { key, ..Self::default() }
    }
}

#[derive(Clone, Message)]
pub(super) struct RangeResponse {
    #[prost(message, required, tag = "1")]
    pub(super) header: Header,
    #[prost(message, repeated, tag = "2")]
    pub(super) kvs: Vec<KeyValue>,
    #[prost(bool, tag = "3")]
    pub(super) more: bool,
}

#[derive(Clone, Message)]
pub(super) struct PutRequest {
    #[prost(bytes = "bytes", tag = "1")]
    pub(super) key: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    pub(super) value: Bytes,
    #[prost(int64, tag = "3")]
    pub(super) lease: i64,
    #[prost(bool, tag = "5")]
    pub(super) ignore_value: bool,
    #[prost(bool, tag = "6")]
    pub(super) ignore_lease: bool,
}

#[derive(Clone, Message)]
pub(super) struct DeleteRequest {
    #[prost(bytes = "bytes", tag = "1")]
    pub(super) key: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    pub(super) range_end: Bytes,
}

#[derive(Clone, Message)]
pub(super) struct RequestOp {
    #[prost(message, optional, tag = "1")]
    pub(super) range: Option<RangeRequest>,
    #[prost(message, optional, tag = "2")]
    pub(super) put: Option<PutRequest>,
    #[prost(message, optional, tag = "3")]
    pub(super) delete: Option<DeleteRequest>,
    #[prost(message, optional, tag = "4")]
    pub(super) txn: Option<TxnRequest>,
}

/// A test of a key, or of each key in a range. `target` says which of the optional fields is set.
#[derive(Clone, Message)]
pub(super) struct Compare {
    /// 0 is equal, 1 greater and 2 less.
    #[prost(int32, tag = "1")]
    result: i32,
    #[prost(int32, tag = "2")]
    target: i32,
    #[prost(bytes = "bytes", tag = "3")]
    key: Bytes,
    #[prost(int64, optional, tag = "5")]
    create_revision: Option<i64>,
    #[prost(int64, optional, tag = "6")]
    mod_revision: Option<i64>,
    #[prost(bytes = "bytes", optional, tag = "7")]
    value: Option<Bytes>,
    #[prost(bytes = "bytes", tag = "64")]
    range_end: Bytes,
}

impl Compare {
    /// A key that does not exist has the revision 0.
    pub(super) fn revision_is(key: Bytes, revision: i64) -> Self {
        Self { target: 2, key, mod_revision: Some(revision), ..Self::default() }
    }

    /// The key exists, and has not changed after `revision`.
    pub(super) fn unchanged_after(key: Bytes, revision: i64) -> Vec<Self> {
        vec![
            Self { result: 1, ..Self::revision_is(key.clone(), 0) },
            Self { result: 2, ..Self::revision_is(key, revision + 1) },
        ]
    }

    pub(super) fn none_created_after(keys: Range<Bytes>, revision: i64) -> Self {
        Self {
            result: 2,
            target: 1,
            key: keys.start,
            range_end: keys.end,
            create_revision: Some(revision + 1),
            ..Self::default()
        }
    }

    /// `None` stands for a key that does not exist.
    pub(super) fn value_is(key: Bytes, value: Option<Bytes>) -> Self {
        match value {
            Some(_) => Self { target: 3, key, value, ..Self::default() },
            None => Self::revision_is(key, 0),
        }
    }
}

#[derive(Clone, Message)]
pub(super) struct TxnRequest {
    #[prost(message, repeated, tag = "1")]
    pub(super) compare: Vec<Compare>,
    #[prost(message, repeated, tag = "2")]
    pub(super) success: Vec<RequestOp>,
    #[prost(message, repeated, tag = "3")]
    pub(super) failure: Vec<RequestOp>,
}

#[derive(Clone, Message)]
pub(super) struct TxnResponse {
    #[prost(message, required, tag = "1")]
    pub(super) header: Header,
    #[prost(bool, tag = "2")]
    pub(super) succeeded: bool,
}

#[derive(Clone, Message)]
pub(super) struct WatchRequest {
    #[prost(message, required, tag = "1")]
    pub(super) create: WatchCreateRequest,
}

#[derive(Clone, Message)]
pub(super) struct WatchCreateRequest {
    #[prost(bytes = "bytes", tag = "1")]
    pub(super) key: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    pub(super) range_end: Bytes,
    #[prost(int64, tag = "3")]
    pub(super) start_revision: i64,
    /// Lets etcd split a large response.
    #[prost(bool, tag = "8")]
    pub(super) fragment: bool,
}

#[derive(Clone, Message)]
pub(super) struct WatchResponse {
    #[prost(bool, tag = "4")]
    pub(super) canceled: bool,
    #[prost(int64, tag = "5")]
    pub(super) compact_revision: i64,
    #[prost(string, tag = "6")]
    pub(super) cancel_reason: String,
    /// More of this response follows.
    #[prost(bool, tag = "7")]
    pub(super) fragment: bool,
    #[prost(message, repeated, tag = "11")]
    pub(super) events: Vec<Event>,
}

#[derive(Clone, Message)]
pub(crate) struct Event {
    /// On the wire this is an enum, with 0 for a put and 1 for a delete.
    #[prost(bool, tag = "1")]
    pub(crate) is_delete: bool,
    #[prost(message, required, tag = "2")]
    pub(crate) kv: KeyValue,
}

#[derive(Clone, Message)]
pub(super) struct LeaseGrantRequest {
    #[prost(int64, tag = "1")]
    pub(super) seconds: i64,
    /// 0 lets etcd choose.
    #[prost(int64, tag = "2")]
    pub(super) id: i64,
}

/// The request to revoke or renew a lease, or to ask for its time to live.
#[derive(Clone, Message)]
pub(super) struct LeaseRequest {
    #[prost(int64, tag = "1")]
    pub(super) id: i64,
}

/// The response to any request about a lease.
#[derive(Clone, Message)]
pub(super) struct LeaseResponse {
    #[prost(int64, tag = "2")]
    pub(super) id: i64,
    /// Negative if the lease has expired or never existed.
    #[prost(int64, tag = "3")]
    pub(super) seconds: i64,
}
