//! What the body of a write says about its safety. The body itself is not kept.

use std::hash::{DefaultHasher, Hash, Hasher};

use http::{header::CONTENT_TYPE, request::Parts};
use serde_json::Value;

use super::Write;
use crate::{
    api::{query, without_name},
    message::BufferedObject,
};

pub(super) fn hash(of: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    of.hash(&mut hasher);
    hasher.finish()
}

pub(super) fn summarize(head: &Parts, object: &BufferedObject) -> Write {
    let query = head.uri.query().unwrap_or_default();
    let (has_precondition, generates_name, fingerprint) =
        match (without_name(&object.bytes), &object.metadata) {
            (Some(unnamed), Some(metadata)) => (
                Some(metadata.version().is_some()),
                metadata.name.is_empty() && !metadata.generate_name.is_empty(),
                hash(unnamed),
            ),
            _ => match document(head, &object.bytes) {
                Some(document) => of_document(document),
                None => (None, false, hash(&object.bytes)),
            },
        };
    Write {
        has_precondition,
        is_forced: query::is_set(query, "force"),
        is_dry_run: query::value(query, "dryRun").is_some(),
        generates_name,
        fingerprint,
    }
}

fn document(head: &Parts, body: &[u8]) -> Option<Value> {
    let is_yaml =
        || head.headers.get(CONTENT_TYPE)?.to_str().ok().filter(|media_type| media_type.contains("yaml"));
    serde_json::from_slice(body).ok().or_else(|| is_yaml().and_then(|_| serde_saphyr::from_slice(body).ok()))
}

fn of_document(mut document: Value) -> (Option<bool>, bool, u64) {
    let is_text = |value: &Value| value.as_str().is_some_and(|text| !text.is_empty());
    let has_precondition = match &document {
        // A JSON patch.
        Value::Array(steps) => {
            steps.iter().any(|step| step["op"] == "test" || step["path"] == "/metadata/resourceVersion")
        }
        object => is_text(&object["metadata"]["resourceVersion"]),
    };
    let metadata = &document["metadata"];
    let generates_name = is_text(&metadata["generateName"]) && !is_text(&metadata["name"]);
    document.get_mut("metadata").and_then(Value::as_object_mut).map(|metadata| metadata.remove("name"));
    (Some(has_precondition), generates_name, hash(document))
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::message::buffer_object;

    fn read(media_type: &str, query: &str, body: &[u8]) -> Write {
        let request = http::Request::builder().uri(format!("/?{query}")).header(CONTENT_TYPE, media_type);
        let (head, ()) = request.body(()).unwrap().into_parts();
        let object = buffer_object(&head.headers, body.to_vec().into()).now_or_never().unwrap();
        summarize(&head, &object.ok().unwrap())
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
    fn a_fingerprint_ignores_the_name_and_nothing_else() {
        let json = |name: &str, data: &str| {
            read(
                "application/json",
                "",
                serde_json::json!({"metadata": {"name": name}, "data": data}).to_string().as_bytes(),
            )
        };
        let binary = |name: &str, data: &str| read(PROTOBUF, "", &protobuf(&[(1, name), (2, "g-")], data));
        for write in [&json as &dyn Fn(&str, &str) -> Write, &binary] {
            assert_eq!(write("a", "x").fingerprint, write("longer", "x").fingerprint);
            assert_ne!(write("a", "x").fingerprint, write("a", "y").fingerprint);
        }
        assert_eq!([binary("", "").generates_name, binary("a", "").generates_name], [true, false]);
    }
}
