//! The scanner's properties for any input: an independent parser sees the same requests with and without the scanner,
//! except for escaped targets. `fuzz/` searches for a counterexample, and the tests here try mutations of its seeds.

use std::fmt;

use http::uri::PathAndQuery;
use httparse::Status::Complete;

use super::{
    HeaderSizes, Http1Progress, WireScanner,
    http2::{CONTINUATION, END_HEADERS, HEADERS, MAX_FRAME_BYTES, PADDED, PREFACE, PRIORITY, PRIORITY_BYTES},
    target,
};

const CHUNK_SIZES: [usize; 4] = [1, 7, 61, usize::MAX];

type Field = (Vec<u8>, Vec<u8>);

fn escaped(text: &[u8]) -> Vec<u8> {
    target::escape(text).unwrap_or_else(|| text.into())
}

pub(super) struct Http1Request {
    /// The method and the target.
    line: Vec<u8>,
    headers: Vec<Field>,
    body: Vec<u8>,
}

impl fmt::Display for Http1Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let headers = self.headers.iter().flat_map(|(name, value)| [name, b"=".as_slice(), value, b" "]);
        let parts = [&self.line, b" ".as_slice()].into_iter().chain(headers).chain([self.body.as_slice()]);
        f.write_str(&String::from_utf8_lossy(&Vec::from_iter(parts).concat()))
    }
}

/// A model of hyper: calls `read` only when it needs more bytes, and passes it the progress so far.
struct Http1Parser<R> {
    read: R,
    buffer: Vec<u8>,
    progress: Http1Progress,
}

impl<R: FnMut(Http1Progress) -> Option<Vec<u8>>> Http1Parser<R> {
    /// Every request up to the end or the first error.
    fn requests(read: R) -> Vec<Http1Request> {
        let mut parser = Self { read, buffer: Vec::new(), progress: Http1Progress::default() };
        std::iter::from_fn(|| parser.request()).collect()
    }

    /// Reads until `parse` succeeds at the start of the buffer, and consumes the parsed bytes.
    fn take<T, E>(&mut self, parse: impl Fn(&[u8]) -> Result<httparse::Status<(usize, T)>, E>) -> Option<T> {
        loop {
            if let Complete((len, found)) = parse(&self.buffer).ok()? {
                self.buffer.drain(..len);
                return Some(found);
            }
            self.buffer.extend((self.read)(self.progress)?);
        }
    }

    fn bytes(&mut self, len: u64) -> Option<Vec<u8>> {
        let len = usize::try_from(len).ok()?;
        self.take(|buffer| {
            Ok::<_, ()>(
                buffer.get(..len).map_or(httparse::Status::Partial, |bytes| Complete((len, bytes.to_vec()))),
            )
        })
    }

    fn request(&mut self) -> Option<Http1Request> {
        let mut request = self.take(|buffer| {
            let mut headers = [httparse::EMPTY_HEADER; 16];
            let mut parsed = httparse::Request::new(&mut headers);
            let Complete(len) = parsed.parse(buffer)? else { return Ok(httparse::Status::Partial) };
            let line =
                format!("{} {}", parsed.method.unwrap_or_default(), parsed.path.unwrap_or_default()).into();
            let headers =
                parsed.headers.iter().map(|header| (header.name.into(), header.value.into())).collect();
            Ok::<_, httparse::Error>(Complete((len, Http1Request { line, headers, body: Vec::new() })))
        })?;
        let header = |name: &[u8]| request.headers.iter().find(|field| field.0.eq_ignore_ascii_case(name));
        let is_chunked = header(b"transfer-encoding").is_some();
        let is_upgrade = header(b"upgrade").is_some();
        let len =
            header(b"content-length").map_or(Some(0), |field| str::from_utf8(&field.1).ok()?.parse().ok())?;
        // The response comes at once, so the body is read after it. That is the harder case for the scanner.
        self.progress = Http1Progress {
            requests_begun: self.progress.requests_begun + 1,
            body_len: Some(len).filter(|_| !is_chunked),
            may_become_tunnel: is_upgrade,
            is_busy: false,
            is_uploading: true,
        };
        request.body = if is_chunked { self.chunked_body()? } else { self.bytes(len)? };
        self.progress.is_uploading = false;
        Some(request)
    }

    fn chunked_body(&mut self) -> Option<Vec<u8>> {
        let mut body = Vec::new();
        loop {
            let len = self.take(httparse::parse_chunk_size)?;
            body.extend(self.bytes(len)?);
            self.bytes(2).filter(|end| end == b"\r\n")?;
            if len == 0 {
                return Some(body);
            }
        }
    }
}

pub(super) fn parse_through_scanner(sent: &[u8], chunk_len: usize) -> Vec<Http1Request> {
    let mut scanner = WireScanner::default();
    let mut chunks = sent.chunks(chunk_len);
    let mut rest = &[][..];
    Http1Parser::requests(|progress| {
        scanner.catch_up(progress);
        let onward;
        (onward, rest) = scanner.feed(if rest.is_empty() { chunks.next()? } else { rest });
        Some(onward.into())
    })
}

/// The requests, their headers and their bodies stay the same. Each target is escaped, unless it is pipelined behind
/// a body of unknown length.
pub fn http1_requests(sent: &[u8]) {
    let mut whole = Some(sent.to_vec());
    let expected = Http1Parser::requests(|_| whole.take());
    for chunk_len in CHUNK_SIZES {
        let actual = parse_through_scanner(sent, chunk_len);
        // Escaping can make a request line valid that was not, but never the reverse.
        assert!(actual.len() >= expected.len());
        let mut is_sure = true;
        for (actual, expected) in actual.iter().zip(&expected) {
            assert_eq!((&actual.headers, &actual.body), (&expected.headers, &expected.body));
            assert!(actual.line == escaped(&expected.line) || (!is_sure && actual.line == expected.line));
            let is_special = |name: &[u8]| {
                name.eq_ignore_ascii_case(b"transfer-encoding") || name.eq_ignore_ascii_case(b"upgrade")
            };
            is_sure &= !expected.headers.iter().any(|(name, _)| is_special(name));
        }
    }
}

/// The frames that hyper receives when a client sends the preface and then `frames`.
pub(super) fn frames_through_scanner(frames: &[u8], chunk_len: usize) -> (Vec<u8>, HeaderSizes) {
    let mut scanner = WireScanner::default();
    let sent = [PREFACE, frames].concat();
    let onward = sent.chunks(chunk_len).flat_map(|chunk| scanner.feed(chunk).0.into_owned());
    (onward.skip(PREFACE.len()).collect(), scanner.sizes)
}

#[derive(Debug, PartialEq)]
enum Http2Item {
    Frame(Vec<u8>),
    /// `table` has the size of each entry in HPACK's dynamic table after the block.
    Headers {
        stream: Vec<u8>,
        flags: u8,
        priority: Vec<u8>,
        fields: Vec<Field>,
        table: Vec<usize>,
    },
}

/// Takes one frame, as its header and its payload.
fn take_frame<'a>(bytes: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let header = bytes.split_off(..9)?;
    let len = header[..3].iter().fold(0, |len, byte| len << 8 | usize::from(*byte));
    Some((header, bytes.split_off(..len).filter(|_| len <= MAX_FRAME_BYTES)?))
}

/// Takes one frame or one whole header block. Its targets are moved to `targets`.
fn take_item(
    bytes: &mut &[u8],
    decoder: &mut loona_hpack::Decoder<'_>,
    targets: &mut Vec<Vec<u8>>,
) -> Option<Http2Item> {
    let (header, mut payload) = take_frame(bytes)?;
    let flags = header[4];
    let stream = &header[5..];
    if header[3] != HEADERS {
        return Some(Http2Item::Frame([header, payload].concat()));
    }
    let padding = if flags & PADDED != 0 { usize::from(*payload.split_off_first()?) } else { 0 };
    let priority = payload.split_off(..if flags & PRIORITY != 0 { PRIORITY_BYTES } else { 0 })?.into();
    let mut block = payload[..payload.len().checked_sub(padding)?].to_vec();
    let mut last_flags = flags;
    while last_flags & END_HEADERS == 0 {
        let (header, payload) =
            take_frame(bytes).filter(|(next, _)| next[3] == CONTINUATION && next[5..] == *stream)?;
        block.extend(payload);
        last_flags = header[4];
    }
    let mut fields = decoder.decode(&block).ok()?;
    targets
        .extend(fields.iter_mut().filter(|(name, _)| name == b":path").map(|(_, path)| std::mem::take(path)));
    let entries = (62..127).map_while(|index| decoder.decode(&[0x80 | index]).ok()?.pop());
    let table = entries.map(|(name, value)| name.len() + value.len()).collect();
    Some(Http2Item::Headers {
        stream: stream.into(),
        flags: flags & !(PADDED | END_HEADERS),
        priority,
        fields,
        table,
    })
}

fn http2_items(mut bytes: &[u8]) -> (Vec<Http2Item>, Vec<Vec<u8>>) {
    let mut decoder = loona_hpack::Decoder::new();
    let mut targets = Vec::new();
    (std::iter::from_fn(|| take_item(&mut bytes, &mut decoder, &mut targets)).collect(), targets)
}

/// The target as the `http` crate parses it.
fn parsed(target: &[u8]) -> Option<Vec<u8>> {
    Some(PathAndQuery::try_from(target).ok()?.as_str().into())
}

/// Every frame, every header and the size of every entry in HPACK's table stay the same, wherever chunks end. A changed
/// target either restores to the escaped original, or is the marker for a 400 or a 414.
pub fn http2_frames(frames: &[u8]) {
    let (onward, sizes) = frames_through_scanner(frames, usize::MAX);
    let (actual, actual_targets) = http2_items(&onward);
    let (expected, sent_targets) = http2_items(frames);
    assert_eq!(actual[..expected.len().min(actual.len())], expected);
    for (actual, sent) in actual_targets.iter().zip(&sent_targets).filter(|(actual, sent)| actual != sent) {
        let is_marked = actual.iter().all(|byte| *byte == b'?')
            && (sent.iter().any(|byte| b"\\^|".contains(byte)) || escaped(sent).len() > target::MAX_BYTES);
        let served = parsed(actual).and_then(|actual| {
            if sent[0] == b'/' && actual[0] == b'?' { target::restore(&actual) } else { Some(actual) }
        });
        assert!(is_marked || served == parsed(&escaped(sent)), "{}", sent.escape_ascii());
    }
    for chunk_len in CHUNK_SIZES {
        assert_eq!(frames_through_scanner(frames, chunk_len), (onward.clone(), sizes));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::properties::try_mutations;

    #[test]
    fn http1() {
        try_mutations("http1_requests", http1_requests);
    }

    #[test]
    fn http2() {
        try_mutations("http2_frames", http2_frames);
    }
}
