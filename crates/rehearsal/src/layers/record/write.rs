//! Summarizes a write for the rules on unsafe retries: its precondition, flags and fingerprint. The body is not kept.

use std::hash::{DefaultHasher, Hash, Hasher};

use gate::layers::buffered::BufferedObject;
use http::{header::CONTENT_TYPE, request::Parts};
use serde::Deserialize;
use serde_json::Value;
use wire::{comparable_content, event::ObjectMeta, query};

use super::Write;

pub(super) fn hash(of: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    of.hash(&mut hasher);
    hasher.finish()
}

pub(super) fn summarize(parts: &Parts, object: &BufferedObject) -> Write {
    let query = parts.uri.query().unwrap_or_default();
    let content = match (comparable_content(&object.bytes), &object.metadata) {
        (Some(comparable_content), Some(metadata)) => {
            Some((metadata.clone(), metadata.version().is_some(), comparable_content))
        }
        _ => document(parts, &object.bytes).map(of_document),
    };
    let (metadata, has_precondition, comparable_content) = match content {
        Some((metadata, has_precondition, comparable_content)) => {
            (metadata, Some(has_precondition), comparable_content)
        }
        None => (ObjectMeta::default(), None, object.bytes.to_vec()),
    };
    // A name under five bytes stays in the fingerprint, because it could occur anywhere in the body by chance.
    let name = Some(metadata.name.as_str()).filter(|name| name.len() >= 5);
    Write {
        has_precondition,
        is_forced: query::is_set(query, "force"),
        is_dry_run: query::value(query, "dryRun").is_some(),
        generates_name: metadata.name.is_empty() && !metadata.generate_name.is_empty(),
        fingerprint: match name {
            Some(name) => hash(String::from_utf8_lossy(&comparable_content).replace(name, "")),
            None => hash(String::from_utf8_lossy(&comparable_content).into_owned()),
        },
    }
}

fn document(parts: &Parts, body: &[u8]) -> Option<Value> {
    let is_yaml =
        || parts.headers.get(CONTENT_TYPE)?.to_str().ok().filter(|media_type| media_type.contains("yaml"));
    serde_json::from_slice(body).ok().or_else(|| is_yaml().and_then(|_| serde_saphyr::from_slice(body).ok()))
}

/// Returns the document's metadata, whether it has a precondition, and its JSON without the name and annotations.
fn of_document(mut document: Value) -> (ObjectMeta, bool, Vec<u8>) {
    let metadata = ObjectMeta::deserialize(&document["metadata"]).unwrap_or_default();
    let has_precondition = match &document {
        // A JSON patch.
        Value::Array(steps) => {
            steps.iter().any(|step| step["op"] == "test" || step["path"] == "/metadata/resourceVersion")
        }
        _ => metadata.version().is_some(),
    };
    if let Some(metadata) = document.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.retain(|key, _| key != "name" && key != "annotations");
    }
    (metadata, has_precondition, document.to_string().into())
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use gate::layers::buffered::buffer_object;

    use super::*;

    fn read(media_type: &str, query: &str, body: &[u8]) -> Write {
        let request = http::Request::builder().uri(format!("/?{query}")).header(CONTENT_TYPE, media_type);
        let (parts, ()) = request.body(()).unwrap().into_parts();
        let object = buffer_object(&parts, body.to_vec().into()).now_or_never().unwrap();
        summarize(&parts, &object.ok().unwrap())
    }

    /// An object whose metadata has these short fields, and whose data is `data`.
    fn protobuf(metadata: &[(u8, &str)], data: &str) -> Vec<u8> {
        let field = |number: u8, content: &[u8]| [&[number << 3 | 2, content.len() as u8], content].concat();
        let metadata: Vec<u8> =
            metadata.iter().flat_map(|(number, text)| field(*number, text.as_bytes())).collect();
        [b"k8s\0".to_vec(), field(2, &[field(1, &metadata), field(2, data.as_bytes())].concat())].concat()
    }

    const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";

    #[test]
    fn a_precondition_is_found_in_every_kind_of_body() {
        for (media_type, body, expected) in [
            ("application/json", br#"{"metadata":{"resourceVersion":"5"}}"#.to_vec(), Some(true)),
            ("application/merge-patch+json", br#"{"data":{"resourceVersion":"5"}}"#.into(), Some(false)),
            ("application/json", br#"{"metadata":{"resourceVersion":""}}"#.into(), Some(false)),
            ("application/json-patch+json", br#"[{"op":"test","path":"/a"}]"#.into(), Some(true)),
            ("application/json-patch+json", br#"[{"op":"add","path":"/a"}, 7]"#.into(), Some(false)),
            ("application/apply-patch+yaml", b"metadata:\n  resourceVersion: '5'\n".into(), Some(true)),
            (PROTOBUF, protobuf(&[(1, "a"), (6, "5")], ""), Some(true)),
            (PROTOBUF, protobuf(&[(1, "a"), (6, "")], ""), Some(false)),
            ("application/cbor", vec![0xd9, 0xd9, 0xf7], None),
        ] {
            assert_eq!(read(media_type, "", &body).has_precondition, expected, "{media_type} {body:?}");
        }
        assert_eq!(
            ["force=true", "force=false", ""].map(|q| read("a/b", q, b"{}").is_forced),
            [true, false, false]
        );
    }

    #[test]
    fn a_fingerprint_ignores_the_name_and_the_annotations() {
        let json = |name: &str, data: &str| {
            read(
                "application/json",
                "",
                serde_json::json!({"metadata": {"name": name, "annotations": {"a": name.len()}}, "data": data}).to_string().as_bytes(),
            )
        };
        let binary = |name: &str, data: &str| {
            read(PROTOBUF, "", &protobuf(&[(1, name), (2, "g-"), (12, &name.len().to_string())], data))
        };
        for write in [&json as &dyn Fn(&str, &str) -> Write, &binary] {
            assert_eq!(write("a", "x").fingerprint, write("longer", "x").fingerprint);
            assert_eq!(write("job-1", "job-1").fingerprint, write("job-2", "job-2").fingerprint);
            assert_ne!(write("a", "x").fingerprint, write("a", "y").fingerprint);
        }
        assert_eq!([binary("", "").generates_name, binary("a", "").generates_name], [true, false]);
    }
}
