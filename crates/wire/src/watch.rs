//! Watch streams: their encodings, where one event ends and the next begins, and the `ERROR` event.

use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue,
    header::{ACCEPT, CONTENT_ENCODING, CONTENT_TYPE},
};

use crate::{Status, headers, protobuf};

/// An encoding that the gate can read and write.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    /// One event to a line.
    Json,
    /// Each event after its length, in four big-endian bytes.
    Protobuf,
}

impl Encoding {
    pub(crate) fn of_media_type(media_type: &str) -> Option<Self> {
        match media_type.split(';').next()?.trim() {
            "application/json" => Some(Self::Json),
            "application/vnd.kubernetes.protobuf" => Some(Self::Protobuf),
            _ => None,
        }
    }

    /// The encoding of a response, unless it is compressed or of another type.
    pub fn of_response(headers: &HeaderMap) -> Option<Self> {
        if headers.get(CONTENT_ENCODING).is_some_and(|coding| coding != "identity") {
            return None;
        }
        Self::of_content(headers)
    }

    /// The encoding of a response once it has been decompressed.
    pub fn of_content(headers: &HeaderMap) -> Option<Self> {
        Self::of_media_type(headers.get(CONTENT_TYPE)?.to_str().ok()?)
    }

    /// The encoding that a request prefers.
    pub fn accepted(request: &HeaderMap) -> Self {
        headers::items(request, &ACCEPT).find_map(Self::of_media_type).unwrap_or(Self::Json)
    }

    pub fn content_type(self) -> HeaderValue {
        HeaderValue::from_static(match self {
            Self::Json => "application/json",
            Self::Protobuf => "application/vnd.kubernetes.protobuf",
        })
    }

    pub fn stream_content_type(self) -> HeaderValue {
        HeaderValue::from_static(match self {
            Self::Json => "application/json",
            Self::Protobuf => "application/vnd.kubernetes.protobuf;stream=watch",
        })
    }

    /// An `ERROR` event that carries `status`, framed for an HTTP watch.
    pub fn error_event(self, status: &Status) -> Bytes {
        match self {
            Self::Json => [br#"{"type":"ERROR","object":"#, status.to_json().as_slice(), b"}\n"].concat(),
            Self::Protobuf => {
                let event = protobuf::error_event(status);
                [&(event.len() as u32).to_be_bytes(), event.as_slice()].concat()
            }
        }
        .into()
    }
}

/// Tracks where a watch stream's events end, through any chunking, without keeping its bytes.
#[derive(Debug)]
pub struct Framer {
    encoding: Encoding,
    position: Position,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Position {
    Between,
    InLine,
    InLength { bytes_read: u8, length: u32 },
    InMessage { remaining: usize },
}

impl Framer {
    pub fn new(encoding: Encoding) -> Self {
        Self { encoding, position: Position::Between }
    }

    pub fn encoding(&self) -> Encoding {
        self.encoding
    }

    pub fn is_between_events(&self) -> bool {
        self.position == Position::Between
    }

    /// Advances over a whole chunk.
    pub fn skip(&mut self, mut chunk: &[u8]) {
        if self.encoding == Encoding::Json {
            // Only the last byte decides whether the stream is between lines.
            chunk = &chunk[chunk.len().saturating_sub(1)..];
        }
        while !chunk.is_empty() {
            chunk = &chunk[self.advance(chunk)..];
        }
    }

    /// Advances over `chunk`, at most to the end of the current event, and returns how many bytes that was.
    pub fn advance(&mut self, chunk: &[u8]) -> usize {
        let mut used = 0;
        while let Some(&next) = chunk.get(used) {
            let rest = &chunk[used..];
            let (step, position) = match (self.encoding, self.position) {
                (Encoding::Json, _) => match memchr::memchr(b'\n', rest) {
                    Some(newline) => (newline + 1, Position::Between),
                    None => (rest.len(), Position::InLine),
                },
                (_, Position::InMessage { remaining }) => {
                    let step = remaining.min(rest.len());
                    (step, Position::before(remaining - step))
                }
                (_, Position::InLength { bytes_read, length }) => {
                    let length = length << 8 | u32::from(next);
                    match bytes_read {
                        3 => (1, Position::before(length as usize)),
                        _ => (1, Position::InLength { bytes_read: bytes_read + 1, length }),
                    }
                }
                _ => (1, Position::InLength { bytes_read: 1, length: next.into() }),
            };
            used += step;
            self.position = position;
            if self.is_between_events() {
                break;
            }
        }
        used
    }
}

impl Position {
    fn before(remaining: usize) -> Self {
        if remaining == 0 { Self::Between } else { Self::InMessage { remaining } }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn frame(encoding: Encoding, payload: &[u8]) -> Vec<u8> {
        match encoding {
            Encoding::Json => payload.iter().copied().filter(|&b| b != b'\n').chain(*b"\n").collect(),
            Encoding::Protobuf => [&(payload.len() as u32).to_be_bytes(), payload].concat(),
        }
    }

    proptest! {
            #[test]
            fn the_next_boundary_is_found_after_any_chunking(
                encoding in prop::sample::select(vec![Encoding::Json, Encoding::Protobuf]),
                payloads in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..300), 1..8),
                chunk_len in 1..400usize,
                stop in any::<prop::sample::Index>(),
            ) {
    let mut stream = Vec::new();let mut boundaries = vec![0];
                for payload in &payloads {
                    stream.extend(frame(encoding, payload));
                    boundaries.push(stream.len());
                }
                let stop = stop.index(stream.len());
                let mut framer = Framer::new(encoding);
                stream[..stop].chunks(chunk_len).for_each(|chunk| framer.skip(chunk));
                prop_assert_eq!(framer.is_between_events(), boundaries.contains(&stop));
                let next = stop + framer.advance(&stream[stop..]);
                prop_assert_eq!(Some(&next), boundaries.iter().find(|&&boundary| boundary > stop));
            }
        }

    #[test]
    fn a_compressed_or_unknown_stream_has_no_encoding() {
        let mut headers = HeaderMap::from_iter([(CONTENT_TYPE, Encoding::Protobuf.stream_content_type())]);
        assert_eq!(Encoding::of_response(&headers), Some(Encoding::Protobuf));
        headers.insert(CONTENT_ENCODING, HeaderValue::from_static("gzip"));
        assert_eq!(Encoding::of_response(&headers), None);
        let cbor = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/cbor-seq"))]);
        assert_eq!(Encoding::of_response(&cbor), None);
    }
}
