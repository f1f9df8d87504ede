//! Finds the top-level `metadata.resourceVersion` in a response as it streams by.
//!
//! A scanner keeps a few short strings and nothing else, whatever the size of the response and wherever
//! its chunks end. It does not validate: in a malformed body it finds nothing, or nonsense.

mod json;
mod protobuf;
mod watch;

use compact_str::CompactString;
pub use watch::{SeenEvent, WatchScanner};

use crate::{ResourceVersion, watch::Encoding};

/// Longer than any name or version.
pub(super) const MAX_TEXT_BYTES: usize = 512;

/// What kind of document is scanned, which decides where its metadata is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    List,
    Object,
    /// One frame of a watch.
    Event,
}

/// The metadata fields found so far.
#[derive(Debug, Default, PartialEq)]
pub struct Metadata {
    pub name: Option<CompactString>,
    pub version: Option<ResourceVersion>,
}

enum Syntax {
    Json(json::Scanner),
    Protobuf(protobuf::Scanner),
}

/// Reads one list, object or event.
pub struct Scanner {
    syntax: Syntax,
    pub found: Metadata,
}

impl Scanner {
    pub fn new(encoding: Encoding, shape: Shape) -> Self {
        let syntax = match encoding {
            Encoding::Json => Syntax::Json(json::Scanner::new(shape)),
            Encoding::Protobuf => Syntax::Protobuf(protobuf::Scanner::new(shape)),
        };
        Self { syntax, found: Metadata::default() }
    }

    /// Costs nothing once the metadata has passed.
    pub fn feed(&mut self, chunk: &[u8]) {
        match &mut self.syntax {
            Syntax::Json(scanner) => scanner.feed(chunk, &mut self.found),
            Syntax::Protobuf(scanner) => scanner.feed(chunk, &mut self.found),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use prost::encoding::{bytes, fixed32, fixed64, uint64};
    use serde_json::{Value, json};

    use super::*;
    use crate::event::EventType;

    fn scan(encoding: Encoding, shape: Shape, body: &[u8], chunk_len: usize) -> Metadata {
        let mut scanner = Scanner::new(encoding, shape);
        body.chunks(chunk_len).for_each(|chunk| scanner.feed(chunk));
        scanner.found
    }

    fn metadata(name: Option<&str>, version: Option<&str>) -> Metadata {
        Metadata { name: name.map(Into::into), version: version.and_then(ResourceVersion::specific) }
    }

    /// Documents full of the keys and characters that could mislead a scanner.
    fn documents() -> impl Strategy<Value = Value> {
        let key =
            prop::sample::select(vec!["metadata", "resourceVersion", "name", "object", "items", "a\"b"]);
        let leaf = prop_oneof![
            r#"[0-9"\\{}\[\]:,é<\n]{0,6}"#.prop_map(Value::from),
            key.clone().prop_map(Value::from),
            Just(json!(1))
        ];
        leaf.prop_recursive(5, 120, 6, move |inner| {
            prop_oneof![
                1 => prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                6 => prop::collection::vec((key.clone(), inner), 0..7).prop_map(Value::from_iter),
            ]
        })
    }

    fn field(number: u32, content: &[u8]) -> Vec<u8> {
        let mut encoded = Vec::new();
        bytes::encode(number, &content.to_vec(), &mut encoded);
        encoded
    }

    /// Fields of every wire type, which must be passed over.
    fn noise(filler: &[u8]) -> Vec<u8> {
        let mut encoded = field(300, filler);
        uint64::encode(7, &u64::MAX, &mut encoded);
        fixed32::encode(8, &0x0a0a_0a0a, &mut encoded);
        fixed64::encode(9, &0x1212_1212, &mut encoded);
        encoded
    }

    fn enveloped(metadata: &[u8], filler: &[u8]) -> Vec<u8> {
        let nested = field(2, &field(1, &[field(2, b"666"), field(6, b"666")].concat()));
        let raw =
            [noise(filler), nested.clone(), field(1, &[&noise(filler), metadata].concat()), nested].concat();
        [b"k8s\0".to_vec(), field(1, &field(2, b"Kind")), field(2, &raw), field(6, b"666")].concat()
    }

    fn event(encoding: Encoding, version: Option<&str>, filler: &[u8]) -> Vec<u8> {
        if encoding == Encoding::Json {
            let object =
                json!({"data": String::from_utf8_lossy(filler), "metadata": {"resourceVersion": version}});
            return format!("{{\"type\":\"ADDED\",\"object\":{object}}}\n").into();
        }
        let object =
            enveloped(&version.map(|version| field(6, version.as_bytes())).unwrap_or_default(), filler);
        let event = [field(1, b"ADDED"), field(2, &field(1, &object))].concat();
        [(event.len() as u32).to_be_bytes().to_vec(), event].concat()
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(1500))]

        #[test]
        fn json_scanning_agrees_with_parsing(document in documents(), pretty: bool, chunk_len in 1..200usize) {
            let text = if pretty { format!("{document:#}") } else { document.to_string() };
            for (shape, found) in [(Shape::Object, &document["metadata"]), (Shape::Event, &document["object"]["metadata"])] {
                let expected = metadata(found["name"].as_str(), found["resourceVersion"].as_str());
                prop_assert_eq!(scan(Encoding::Json, shape, text.as_bytes(), chunk_len), expected);
            }
        }

        #[test]
        fn protobuf_scanning_finds_only_the_top_level(filler: Vec<u8>, chunk_len in 1..40usize) {
            let body = enveloped(&[field(1, b"one"), field(2, b"2"), field(6, b"6")].concat(), &filler);
            prop_assert_eq!(scan(Encoding::Protobuf, Shape::List, &body, chunk_len), metadata(None, Some("2")));
            prop_assert_eq!(scan(Encoding::Protobuf, Shape::Object, &body, chunk_len), metadata(Some("one"), Some("6")));
            prop_assert_eq!(scan(Encoding::Protobuf, Shape::List, &enveloped(b"", &filler), chunk_len), metadata(None, None));
        }

        #[test]
        fn a_watch_is_at_its_last_whole_event_with_a_version(
            encoding in prop::sample::select(vec![Encoding::Json, Encoding::Protobuf]),
            versions in prop::collection::vec(prop::option::weighted(0.8, "[1-9]{1,3}"), 1..6),
            filler: Vec<u8>,
            chunk_len in 1..600usize,
            cut: prop::sample::Index,
        ) {
            let mut stream: Vec<u8> = versions.iter().flat_map(|v| event(encoding, v.as_deref(), &filler)).collect();
            let unfinished = event(encoding, Some("666"), &filler);
            stream.extend(&unfinished[..cut.index(unfinished.len())]);
            let mut scanner = WatchScanner::new(encoding);
            let last = stream.chunks(chunk_len).filter_map(|chunk| scanner.feed(chunk)).last();
            prop_assert_eq!(last, versions.iter().flatten().last().and_then(|v| ResourceVersion::specific(v)));
        }

        #[test]
        fn a_compressed_watch_has_the_same_events_and_pauses_only_between_members(
            encoding in prop::sample::select(vec![Encoding::Json, Encoding::Protobuf]),
            members in prop::collection::vec(prop::collection::vec("[1-9]{1,3}", 1..4), 1..4),
            filler_len in prop_oneof![0..100usize, 20_000..20_100usize],
            chunk_len in 1..600usize,
        ) {
            let mut stream = Vec::new();
            let mut ends = Vec::new();
            for versions in &members {
                let events = versions.iter().flat_map(|v| event(encoding, Some(v), &vec![b'x'; filler_len]));
                stream.extend(crate::gzip::member(&Vec::from_iter(events)));
                ends.push(stream.len());
            }
            let mut scanner = WatchScanner::gzip(encoding);
            let mut seen = Vec::new();
            let mut pauses = Vec::new();
            let mut read = 0;
            for mut chunk in stream.chunks(chunk_len) {
                while !chunk.is_empty() {
                    let used = scanner.advance(chunk, &mut |event| seen.push((event.kind, event.version)));
                    chunk = &chunk[used..];
                    read += used;
                    pauses.extend(scanner.is_between_events().then_some(read));
                }
            }
            let expected = members.iter().flatten().map(|v| (Some(EventType::Added), ResourceVersion::specific(v)));
            prop_assert_eq!(seen, Vec::from_iter(expected));
            prop_assert_eq!(pauses, ends);
        }

        #[test]
        fn chunking_changes_nothing_even_in_garbage(
            garbage in prop::collection::vec(prop_oneof![any::<u8>(), 0..20u8, prop::sample::select(b"{}[]\":,\\".to_vec())], 0..200),
            chunk_len in 1..10usize,
        ) {
            for encoding in [Encoding::Json, Encoding::Protobuf] {
                for shape in [Shape::List, Shape::Object, Shape::Event] {
                    prop_assert_eq!(scan(encoding, shape, &garbage, chunk_len), scan(encoding, shape, &garbage, 1000));
                }
            }
        }
    }

    #[test]
    fn an_overlong_version_is_not_kept() {
        let long = "1".repeat(10 * MAX_TEXT_BYTES);
        let json = json!({"metadata": {"resourceVersion": long}}).to_string();
        assert_eq!(scan(Encoding::Json, Shape::List, json.as_bytes(), 100).version, None);
        assert_eq!(
            scan(Encoding::Protobuf, Shape::List, &enveloped(&field(2, long.as_bytes()), b""), 100).version,
            None
        );
    }
}
