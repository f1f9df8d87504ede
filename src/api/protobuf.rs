//! The few messages of Kubernetes' protobuf encoding that the gate writes.

use prost::Message;

use super::Status;

/// Precedes the envelope of every object.
const MAGIC: &[u8] = b"k8s\0";

#[derive(Message)]
struct WatchEvent {
    #[prost(string, tag = "1")]
    event_type: String,
    #[prost(message, tag = "2")]
    object: Option<RawExtension>,
}

#[derive(Message)]
struct RawExtension {
    #[prost(bytes = "vec", tag = "1")]
    raw: Vec<u8>,
}

/// `runtime.Unknown`.
#[derive(Message)]
struct Envelope {
    #[prost(message, tag = "1")]
    type_meta: Option<TypeMeta>,
    #[prost(bytes = "vec", tag = "2")]
    raw: Vec<u8>,
}

#[derive(Message)]
struct TypeMeta {
    #[prost(string, tag = "1")]
    api_version: String,
    #[prost(string, tag = "2")]
    kind: String,
}

#[derive(Message)]
struct StatusMessage {
    #[prost(string, tag = "2")]
    status: String,
    #[prost(string, tag = "3")]
    message: String,
    #[prost(string, tag = "4")]
    reason: String,
    #[prost(int32, tag = "6")]
    code: i32,
}

/// An `ERROR` event, without its length prefix. Only the object inside has an envelope.
pub(super) fn error_event(status: &Status) -> Vec<u8> {
    let status = StatusMessage {
        status: "Failure".into(),
        message: status.message.clone(),
        reason: status.reason.clone(),
        code: status.code.into(),
    };
    let type_meta = Some(TypeMeta { api_version: "v1".into(), kind: "Status".into() });
    let raw = [MAGIC, &Envelope { type_meta, raw: status.encode_to_vec() }.encode_to_vec()].concat();
    WatchEvent { event_type: "ERROR".into(), object: Some(RawExtension { raw }) }.encode_to_vec()
}
