//! The few messages of Kubernetes' protobuf encoding that the gate reads and writes.

use bytes::Bytes;
use prost::Message;

use crate::{Status, event::ObjectMeta};

/// Precedes the envelope of every object.
const MAGIC: &[u8] = b"k8s\0";
/// The tag byte of field 1 with the length-delimited wire type.
const FIRST_FIELD: u8 = 0x0a;

#[derive(Message)]
struct WatchEvent {
    #[prost(string, tag = "1")]
    event_type: String,
    #[prost(message, tag = "2")]
    object: Option<RawExtension>,
}

#[derive(Message)]
struct RawExtension {
    #[prost(bytes = "bytes", tag = "1")]
    raw: Bytes,
}

/// `runtime.Unknown`.
#[derive(Message)]
struct Envelope {
    #[prost(message, tag = "1")]
    type_meta: Option<TypeMeta>,
    #[prost(bytes = "bytes", tag = "2")]
    raw: Bytes,
}

#[derive(Message)]
struct TypeMeta {
    #[prost(string, tag = "1")]
    api_version: String,
    #[prost(string, tag = "2")]
    kind: String,
}

#[derive(Message)]
struct Object {
    #[prost(message, tag = "1")]
    metadata: Option<ObjectMeta>,
}

#[derive(Message)]
struct StatusMessage {
    #[prost(message, tag = "1")]
    metadata: Option<ListMeta>,
    #[prost(string, tag = "2")]
    status: String,
    #[prost(string, tag = "3")]
    message: String,
    #[prost(string, tag = "4")]
    reason: String,
    #[prost(message, tag = "5")]
    details: Option<Details>,
    #[prost(int32, tag = "6")]
    code: i32,
}

#[derive(Message)]
struct ListMeta {
    #[prost(string, tag = "3")]
    continue_token: String,
}

#[derive(Message)]
struct Details {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    group: String,
    #[prost(string, tag = "3")]
    kind: String,
    #[prost(message, repeated, tag = "4")]
    causes: Vec<Cause>,
    #[prost(int32, tag = "5")]
    retry_after_seconds: i32,
}

#[derive(Message)]
struct Cause {
    #[prost(string, tag = "1")]
    reason: String,
    #[prost(string, tag = "2")]
    message: String,
}

/// A `Status` in its envelope.
pub(super) fn status(status: &Status) -> Vec<u8> {
    let Status { metadata, message, reason, details, code, .. } = status.clone();
    let details = details.map(|details| Details {
        name: details.name,
        group: details.group,
        kind: details.kind,
        causes: details.causes.into_iter().map(|c| Cause { reason: c.reason, message: c.message }).collect(),
        retry_after_seconds: details.retry_after_seconds.unwrap_or(0).try_into().unwrap_or(i32::MAX),
    });
    let metadata = Some(ListMeta { continue_token: metadata.continue_token });
    let status =
        StatusMessage { metadata, status: "Failure".into(), message, reason, details, code: code.into() };
    let type_meta = Some(TypeMeta { api_version: "v1".into(), kind: "Status".into() });
    [MAGIC, &Envelope { type_meta, raw: status.encode_to_vec().into() }.encode_to_vec()].concat()
}

/// An `ERROR` event, without its length prefix. Only the object inside has an envelope.
pub(super) fn error_event(failure: &Status) -> Vec<u8> {
    let object = Some(RawExtension { raw: status(failure).into() });
    WatchEvent { event_type: "ERROR".into(), object }.encode_to_vec()
}

/// The type of an event, and its object in its envelope.
pub(super) fn split_event(event: Bytes) -> Option<(String, Bytes)> {
    let event = WatchEvent::decode(event).ok()?;
    Some((event.event_type, event.object?.raw))
}

/// The raw object inside a `runtime.Unknown` envelope.
pub(super) fn unwrap(object: &Bytes) -> Option<Bytes> {
    object.starts_with(MAGIC).then(|| Envelope::decode(object.slice(MAGIC.len()..)).ok())?.map(|e| e.raw)
}

pub(super) fn metadata(object: &Bytes) -> Option<ObjectMeta> {
    Object::decode(unwrap(object)?).ok()?.metadata
}

pub(super) fn read_status(object: &Bytes) -> Option<(u16, String)> {
    let status = StatusMessage::decode(unwrap(object)?).ok()?;
    Some((status.code.try_into().ok()?, status.message))
}

/// The bytes by which to compare two creates: `generateName`, labels, owner references and everything after the
/// metadata, but not the name or annotations. Relies on Go serializing the metadata first.
pub fn comparable_content(object: &Bytes) -> Option<Vec<u8>> {
    #[derive(Message)]
    struct Substance {
        #[prost(string, tag = "2")]
        generate_name: String,
        #[prost(bytes = "bytes", repeated, tag = "11")]
        labels: Vec<Bytes>,
        #[prost(bytes = "bytes", repeated, tag = "13")]
        owners: Vec<Bytes>,
    }
    let mut rest = unwrap(object).filter(|raw| raw.starts_with(&[FIRST_FIELD]))?.slice(1..);
    let metadata = Substance::decode_length_delimited(&mut rest).ok()?;
    Some([metadata.encode_to_vec(), rest.into()].concat())
}
