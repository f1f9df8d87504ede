//! Properties that the parsers must have for any input. The targets in `fuzz/` search for a violation, and the tests
//! here try reproducible mutations of the fuzzers' seed files.

use base64::Engine;
use http::{HeaderMap, Method, Uri};
use serde_json::{Value, json};

use crate::{
    Address, Continuation, ResourceVersion,
    query::{self, Query},
    scan::{Metadata, Scanner, Shape, WatchScanner},
    splitter::{Splitter, Wire},
    token::{BASE64_URL, claimed_cluster},
    watch::{Encoding, Framer},
    websocket::MessageScanner,
};

const ENCODINGS: [Encoding; 2] = [Encoding::Json, Encoding::Protobuf];
const CHUNK_SIZES: [usize; 2] = [1, 7];

/// Cleans a path as Go's `path.Clean` does.
pub(super) fn clean(path: &str) -> String {
    let mut kept = Vec::new();
    for segment in path.split('/') {
        match segment {
            "" | "." => {}
            ".." => drop(kept.pop()),
            _ => kept.push(segment),
        }
    }
    format!("/{}", kept.join("/"))
}

/// A shard that decodes and cleans an accepted path reaches the cluster that the gate has judged.
pub fn request_target(bytes: &[u8]) {
    let Ok(uri) = Uri::try_from(bytes) else { return };
    let raw = uri.query().unwrap_or_default();
    if raw.split('&').count() < 10_000 {
        assert_eq!(Query::parse(raw).resource_version, query::value(raw, "resourceVersion"));
        assert_eq!(Query::parse(raw).is_watch(), query::is_set(raw, "watch"));
    }
    assert_eq!(query::value(&query::without(raw, &["continue"]), "continue"), None);
    for method in [Method::GET, Method::POST, Method::DELETE] {
        let parse =
            |uri: &Uri| Address::parse(&method, uri, &HeaderMap::new(), true).map(|(address, _)| address);
        let Ok(address) = parse(&uri) else { continue };
        let rest =
            query::unescape(&uri.path()[address.prefix_len..]).expect("the prefix ends between escapes");
        assert!(rest.is_empty() || rest.starts_with('/'));
        let cleaned = clean(&query::unescape(uri.path()).expect("it was accepted"));
        let encoded: String = cleaned.bytes().skip(1).map(|byte| format!("%{byte:02x}")).collect();
        if let Ok(cleaned) = format!("/{encoded}").parse() {
            assert_eq!(parse(&cleaned).ok().map(|address| address.scope), Some(address.scope));
        }
    }
}

/// The cluster claim is found in both the compact and the JSON form of a JWS, whatever other claims it has.
pub fn token_claim(bytes: &[u8]) {
    claimed_cluster(&[b"Bearer ", bytes].concat());
    let both_forms = |claims: &[u8]| {
        let payload = BASE64_URL.encode(claims);
        let compact = claimed_cluster(format!("Bearer e30.{payload}.c2ln").as_bytes());
        assert_eq!(compact, claimed_cluster(format!("Bearer {}", json!({"payload": payload})).as_bytes()));
        compact
    };
    both_forms(bytes);
    // Go accepts any syntactically valid JSON in a claim that it ignores.
    if let Ok(other) = serde_json::from_slice::<Box<serde_json::value::RawValue>>(bytes) {
        let claims = format!(r#"{{"other":{other},"kubernetes.io":{{"pod":{other},"clusterName":"team"}}}}"#);
        assert_eq!(both_forms(claims.as_bytes()).as_deref(), Some("team"));
    }
}

/// Splitting loses no byte, and nothing depends on where chunks end.
pub fn watch_frames(bytes: &[u8]) {
    let whole = bytes.len().max(1);
    for wire in ENCODINGS.map(Wire::Http).into_iter().chain([Wire::WebSocket(Encoding::Json)]) {
        let split = |size| {
            let mut splitter = Splitter::new(wire);
            let mut pieces = Vec::new();
            for chunk in bytes.chunks(size) {
                splitter.push(chunk);
                while let Some(piece) = splitter.next_piece().ok()? {
                    pieces.push(piece.bytes);
                }
            }
            pieces.push(splitter.rest());
            assert_eq!(pieces.concat(), bytes);
            Some(pieces)
        };
        let pieces = split(whole);
        assert!(CHUNK_SIZES.into_iter().all(|size| split(size) == pieces));
        if let (Wire::Http(encoding), Some(pieces)) = (wire, pieces) {
            let mut framer = Framer::new(encoding);
            bytes.chunks(7).for_each(|chunk| framer.skip(chunk));
            assert_eq!(Some(framer.is_between_events()), pieces.last().map(|rest| rest.is_empty()));
        }
    }
    let last_versions = |size| {
        let mut messages = MessageScanner::default();
        let mut scanners = ENCODINGS.map(WatchScanner::new);
        let of_events = scanners
            .each_mut()
            .map(|scanner| bytes.chunks(size).fold(None, |last, c| scanner.feed(c).or(last)));
        (of_events, bytes.chunks(size).fold(None, |last, chunk| messages.feed(chunk).or(last)))
    };
    assert!(CHUNK_SIZES.into_iter().all(|size| last_versions(size) == last_versions(whole)));
}

/// The scanner finds what a JSON parser does, and nothing depends on where chunks end.
pub fn version_scanner(bytes: &[u8]) {
    let scan = |encoding, shape, body: &[u8], size| {
        let mut scanner = Scanner::new(encoding, shape);
        body.chunks(size).for_each(|chunk| scanner.feed(chunk));
        scanner.found
    };
    for (encoding, shape) in
        ENCODINGS.into_iter().flat_map(|e| [Shape::List, Shape::Object, Shape::Event].map(|s| (e, s)))
    {
        let found = scan(encoding, shape, bytes, usize::MAX);
        assert!(CHUNK_SIZES.into_iter().all(|size| scan(encoding, shape, bytes, size) == found));
    }
    let Ok(document) = serde_json::from_slice::<Value>(bytes) else { return };
    for (shape, metadata) in
        [(Shape::Object, &document["metadata"]), (Shape::Event, &document["object"]["metadata"])]
    {
        let text = |key: &str| {
            metadata[key]
                .as_str()
                .filter(|_| metadata[key].to_string().len() - 2 <= super::scan::MAX_TEXT_BYTES)
        };
        let expected = Metadata {
            name: text("name").map(Into::into),
            version: text("resourceVersion").and_then(ResourceVersion::specific),
        };
        // Serialized again to drop duplicate keys, which no server sends.
        assert_eq!(scan(Encoding::Json, shape, document.to_string().as_bytes(), 7), expected);
    }
}

/// A continue token decodes to the version that a server would read in it, or else does not decode, and so gets 410.
pub fn continue_token(bytes: &[u8]) {
    Continuation::decode(&String::from_utf8_lossy(bytes));
    let token = BASE64_URL.encode(bytes);
    if let Some(latest) = Continuation::at_latest(&token) {
        assert_eq!(Continuation::decode(&latest), Some(Continuation::Latest));
    }
    let (Some(decoded), Ok(fields)) = (Continuation::decode(&token), serde_json::from_slice::<Value>(bytes))
    else {
        return;
    };
    let judged = match &decoded {
        Continuation::Latest => "-1",
        Continuation::At(version) => version.as_str(),
    };
    // Go matches a key in any case, and the last one wins.
    let fields = fields.as_object().expect("a server reads only an object");
    assert!(
        fields
            .iter()
            .filter(|(key, _)| key.eq_ignore_ascii_case("rv"))
            .all(|(_, read)| read.as_i64() == judged.parse().ok())
    );
}

/// Checks `property` on each seed file, and then on seeds with parts replaced by parts of other seeds.
#[cfg(test)]
pub(crate) fn try_mutations(name: &str, property: fn(&[u8])) {
    let files = std::fs::read_dir(format!("{}/../../fuzz/seeds/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let mut seeds: Vec<_> = files.map(|file| std::fs::read(file.unwrap().path()).unwrap()).collect();
    seeds.sort();
    seeds.iter().for_each(|seed| property(seed));
    let mut random = fastrand::Rng::with_seed(410);
    for _ in 0..2000 {
        let [mut input, donor] = [(); 2].map(|()| random.choice(&seeds).unwrap().clone());
        for _ in 0..random.usize(1..4) {
            let [hole, graft] = [input.len(), donor.len()].map(|len| {
                let start = random.usize(..=len);
                start..len.min(start + random.usize(..12))
            });
            input.splice(hole, donor[graft].iter().copied());
        }
        let outcome = std::panic::catch_unwind(|| property(&input));
        assert!(outcome.is_ok(), "{name}: {}", input.escape_ascii());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn request_targets() {
        try_mutations("request_target", request_target);
    }

    #[test]
    fn token_claims() {
        try_mutations("token_claim", token_claim);
    }

    #[test]
    fn watches() {
        try_mutations("watch_frames", watch_frames);
    }

    #[test]
    fn versions() {
        try_mutations("version_scanner", version_scanner);
    }

    #[test]
    fn continue_tokens() {
        try_mutations("continue_token", continue_token);
    }
}
