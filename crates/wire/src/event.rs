//! What the gate reads from one whole watch event or object: never more than the metadata.

use bytes::Bytes;
use serde::{Deserialize, Serialize, de::IntoDeserializer};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use crate::{ResourceVersion, protobuf, watch::Encoding};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum EventType {
    Added,
    Modified,
    Deleted,
    Bookmark,
    Error,
}

impl EventType {
    pub(crate) const ALL: [Self; 5] =
        [Self::Added, Self::Modified, Self::Deleted, Self::Bookmark, Self::Error];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Added => "ADDED",
            Self::Modified => "MODIFIED",
            Self::Deleted => "DELETED",
            Self::Bookmark => "BOOKMARK",
            Self::Error => "ERROR",
        }
    }

    pub fn is_change(self) -> bool {
        matches!(self, Self::Added | Self::Modified | Self::Deleted)
    }
}

/// The part of an object's metadata that the gate reads. Fields that the object does not have are empty.
#[derive(Clone, PartialEq, Deserialize, prost::Message)]
#[serde(default, rename_all = "camelCase")]
pub struct ObjectMeta {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub generate_name: String,
    #[prost(string, tag = "3")]
    pub namespace: String,
    #[prost(string, tag = "5")]
    pub uid: String,
    #[prost(string, tag = "6")]
    pub resource_version: String,
    #[prost(int64, tag = "7")]
    pub generation: i64,
}

impl ObjectMeta {
    pub fn read(encoding: Encoding, object: &Bytes) -> Option<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Object {
            api_version: Option<String>,
            kind: Option<String>,
            metadata: Option<ObjectMeta>,
        }
        #[derive(Deserialize)]
        struct Table {
            rows: [Row; 1],
        }
        #[derive(Deserialize)]
        struct Row {
            object: Object,
        }
        if encoding == Encoding::Protobuf {
            return protobuf::metadata(object);
        }
        let outer: Object = serde_json::from_slice(object).ok()?;
        // kubectl watches Tables. The object's own metadata is in the Table's only row.
        let is_table =
            outer.kind.as_deref() == Some("Table") && outer.api_version?.starts_with("meta.k8s.io/");
        let table = is_table.then(|| serde_json::from_slice(object).ok()).flatten();
        table.and_then(|Table { rows: [row] }| row.object.metadata).or(outer.metadata)
    }

    pub fn version(&self) -> Option<ResourceVersion> {
        ResourceVersion::specific(&self.resource_version)
    }
}

/// The code and message of a `Status`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Failure {
    pub code: u16,
    pub message: String,
}

impl Failure {
    pub fn read(encoding: Encoding, status: &Bytes) -> Option<Self> {
        match encoding {
            Encoding::Json => serde_json::from_slice(status).ok(),
            Encoding::Protobuf => protobuf::read_status(status).map(|(code, message)| Self { code, message }),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub kind: EventType,
    pub object: ObjectMeta,
    /// Set for an `ERROR` event.
    pub failure: Option<Failure>,
}

impl Event {
    /// Parses one event, which must not include the protobuf length prefix.
    pub(super) fn read(encoding: Encoding, event: Bytes) -> Option<Self> {
        #[derive(Deserialize)]
        struct Json<'a> {
            r#type: String,
            #[serde(borrow)]
            object: &'a RawValue,
        }
        let (kind, object) = match encoding {
            Encoding::Json => {
                let json: Json<'_> = serde_json::from_slice(&event).ok()?;
                (json.r#type, event.slice_ref(json.object.get().as_bytes()))
            }
            Encoding::Protobuf => protobuf::split_event(event)?,
        };
        let kind: Result<_, serde::de::value::Error> = EventType::deserialize(kind.into_deserializer());
        Some(match kind.ok()? {
            kind @ EventType::Error => {
                Self { kind, object: ObjectMeta::default(), failure: Failure::read(encoding, &object) }
            }
            kind => {
                Self { kind, object: ObjectMeta::read(encoding, &object).unwrap_or_default(), failure: None }
            }
        })
    }
}
