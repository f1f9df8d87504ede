//! Follows the frames of a client's HTTP/2 connection, just far enough to measure its header blocks and to
//! escape their targets.

use std::borrow::Cow;

use super::{HeaderSizes, hpack};

pub(super) const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
pub const FRAME_HEADER_BYTES: usize = 9;
/// HTTP/2's default `SETTINGS_MAX_FRAME_SIZE`, which the gate's listener does not raise.
pub(super) const MAX_FRAME_BYTES: usize = 16 << 10;
pub(super) const HEADERS: u8 = 0x1;
pub(super) const CONTINUATION: u8 = 0x9;
pub(super) const END_HEADERS: u8 = 0x4;
pub(super) const PADDED: u8 = 0x8;
pub(super) const PRIORITY: u8 = 0x20;
pub(super) const PRIORITY_BYTES: usize = 5;

/// The limit on buffering one header block. hyper refuses a larger block anyway.
const MAX_GATHERED_BYTES: usize = 1 << 20;

pub(super) struct Frames {
    rest: FrameRest,
    /// A header block that is buffered until the rest of its `:path` arrives.
    gathered: Option<HeaderBlock>,
    /// The received part of an incomplete frame header, or of a frame that may need rewriting.
    held: Vec<u8>,
}

/// The remainder of the current frame, which passes through uninspected.
struct FrameRest {
    bytes: usize,
    is_in_block: bool,
    ends_block: bool,
}

impl FrameRest {
    /// Consumes up to `available` bytes, and returns how many belonged to this frame.
    fn advance(&mut self, available: usize, sizes: &mut HeaderSizes) -> usize {
        let passed = self.bytes.min(available);
        self.bytes -= passed;
        if self.is_in_block {
            sizes.grow(passed);
        }
        if self.bytes == 0 && std::mem::take(&mut self.ends_block) {
            sizes.pending = 0;
            sizes.ended += 1;
        }
        passed
    }
}

impl Frames {
    pub(super) fn new() -> Self {
        let rest = FrameRest { bytes: PREFACE.len(), is_in_block: true, ends_block: true };
        Self { rest, gathered: None, held: Vec::new() }
    }

    /// Returns the bytes to pass to hyper. A borrowed result is a prefix of `chunk`.
    pub(super) fn feed<'a>(&mut self, chunk: &'a [u8], sizes: &mut HeaderSizes) -> Cow<'a, [u8]> {
        sizes.pending -= self.held_header_bytes();
        let onward = match std::mem::take(&mut self.held) {
            held if held.is_empty() => self.walk(chunk, sizes),
            held => self.walk(&[&held, chunk].concat(), sizes).into_owned().into(),
        };
        sizes.grow(self.held_header_bytes());
        onward
    }

    fn held_header_bytes(&self) -> usize {
        if self.held.len() < FRAME_HEADER_BYTES { 0 } else { self.held.len() }
    }

    fn walk<'a>(&mut self, bytes: &'a [u8], sizes: &mut HeaderSizes) -> Cow<'a, [u8]> {
        // `rewritten` replaces `bytes[..unchanged]`.
        let mut rewritten = Vec::new();
        let mut unchanged = 0;
        let mut at = 0;
        loop {
            at += self.rest.advance(bytes.len() - at, sizes);
            let Some(&[high, middle, low, kind, flags, ..]) = bytes[at..].first_chunk::<FRAME_HEADER_BYTES>()
            else {
                break;
            };
            let len = FRAME_HEADER_BYTES + u32::from_be_bytes([0, high, middle, low]) as usize;
            let expected = if self.gathered.is_some() { CONTINUATION } else { HEADERS };
            let is_wanted = kind == expected && len <= FRAME_HEADER_BYTES + MAX_FRAME_BYTES;
            if is_wanted || self.gathered.is_some() {
                // A frame that cannot continue the buffered block is a protocol error, so skip waiting for its payload.
                let end = at + if is_wanted { len } else { FRAME_HEADER_BYTES };
                let Some(frame) = bytes.get(at..end) else { break };
                if let Some(frames) = self.replace(frame, end - at == len) {
                    rewritten.extend_from_slice(&bytes[unchanged..at]);
                    rewritten.extend_from_slice(&frames);
                    unchanged = end;
                }
            }
            let is_in_block = [HEADERS, CONTINUATION].contains(&kind);
            self.rest =
                FrameRest { bytes: len, is_in_block, ends_block: is_in_block && flags & END_HEADERS != 0 };
        }
        self.held = bytes[at..].to_vec();
        if unchanged == 0 {
            return bytes[..at].into();
        }
        rewritten.extend_from_slice(&bytes[unchanged..at]);
        rewritten.into()
    }

    /// The bytes to send instead of `frame`, or `None` to send the frame unchanged.
    fn replace(&mut self, frame: &[u8], is_whole: bool) -> Option<Vec<u8>> {
        let (&[_, _, _, kind, flags, stream @ ..], payload) =
            frame.split_first_chunk::<FRAME_HEADER_BYTES>()?;
        let Some(mut block) = self.gathered.take() else {
            let (priority, fields) = split_headers(flags, payload)?;
            let block = |fields| HeaderBlock {
                flags: flags & !PADDED,
                stream,
                priority: priority.into(),
                fields,
                received: frame.len(),
            };
            if flags & END_HEADERS == 0 && hpack::has_part_of_target(fields) {
                self.gathered = Some(block(fields.into()));
                return Some(Vec::new());
            }
            return hpack::escape_target(fields).map(|fields| block(fields).into_frames());
        };
        block.received += frame.len();
        if kind != CONTINUATION || stream != block.stream || !is_whole || block.received > MAX_GATHERED_BYTES
        {
            return Some([&block.into_frames(), frame].concat());
        }
        block.fields.extend(payload);
        block.flags |= flags & END_HEADERS;
        if block.flags & END_HEADERS == 0 {
            self.gathered = Some(block);
            return Some(Vec::new());
        }
        block.fields = hpack::escape_target(&block.fields).unwrap_or(block.fields);
        Some(block.into_frames())
    }
}

/// The priority and the fields of a HEADERS frame.
fn split_headers(flags: u8, mut payload: &[u8]) -> Option<(&[u8], &[u8])> {
    if flags & PADDED != 0 {
        let (&padding, rest) = payload.split_first()?;
        payload = &rest[..rest.len().checked_sub(padding.into())?];
    }
    payload.split_at_checked(if flags & PRIORITY != 0 { PRIORITY_BYTES } else { 0 })
}

/// A header block or its beginning, without padding.
struct HeaderBlock {
    flags: u8,
    stream: [u8; 4],
    priority: Vec<u8>,
    fields: Vec<u8>,
    /// The total size of the frames that carried the block.
    received: usize,
}

impl HeaderBlock {
    fn into_frames(self) -> Vec<u8> {
        let Self { flags, stream, priority, fields: mut payload, .. } = self;
        payload.splice(..0, priority);
        let last = (payload.len() - 1) / MAX_FRAME_BYTES;
        let mut frames = Vec::with_capacity(payload.len() + (last + 1) * FRAME_HEADER_BYTES);
        for (index, part) in payload.chunks(MAX_FRAME_BYTES).enumerate() {
            let (kind, own) = if index == 0 { (HEADERS, flags & !END_HEADERS) } else { (CONTINUATION, 0) };
            let flags = if index == last { own | flags & END_HEADERS } else { own };
            for bytes in [&(part.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream, part] {
                frames.extend_from_slice(bytes);
            }
        }
        frames
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::framing::{
        properties::frames_through_scanner as through,
        target::{MAX_BYTES, TOO_LONG},
    };

    fn frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
        [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags, 0, 0, 0, 1], payload].concat()
    }

    fn plain(text: &str) -> Vec<u8> {
        [&hpack::plain_string_prefix(text.len()), text.as_bytes()].concat()
    }

    #[test]
    fn only_the_target_of_a_headers_frame_changes() {
        let mut coded = Vec::new();
        httlib_huffman::encode(b"/?a>1", &mut coded).unwrap();
        let coded = [&[0x80 | coded.len() as u8], coded.as_slice()].concat();
        // A table size, an indexed method, and an authority, before a target that is or is not indexed.
        for (name, expected) in
            [(vec![0x04], "/?a%3E1"), (vec![0x45], "??a|1"), ([vec![0], plain(":path")].concat(), "/?a%3E1")]
        {
            let block = |target: &[u8]| {
                [
                    &[0; PRIORITY_BYTES][..],
                    &[0x3f, 0xe1, 0x1f, 0x82, 0x41],
                    &plain("<"),
                    &name,
                    target,
                    &[0x87],
                ]
                .concat()
            };
            let padded = frame(
                HEADERS,
                PADDED | PRIORITY | END_HEADERS,
                &[vec![2], block(&coded), vec![0; 2]].concat(),
            );
            let data = frame(0, 0, &padded);
            let clean = frame(HEADERS, PRIORITY, &block(&plain("/")));
            let escaped = frame(HEADERS, PRIORITY | END_HEADERS, &block(&plain(expected)));
            for chunk_len in 1..200 {
                let (out, _) = through(&[&data, &padded, &clean].map(Vec::as_slice).concat(), chunk_len);
                assert_eq!(out, [&data, &escaped, &clean].map(Vec::as_slice).concat());
            }
        }
    }

    #[test]
    fn a_frame_that_grows_too_large_is_continued() {
        let block = |byte: &str| [vec![0x04], plain(&byte.repeat(6000))].concat();
        let first = block("%3C")[..MAX_FRAME_BYTES].to_vec();
        let second = block("%3C").split_off(MAX_FRAME_BYTES);
        assert_eq!(
            through(&frame(HEADERS, END_HEADERS | 1, &block("<")), 999).0,
            [frame(HEADERS, 1, &first), frame(CONTINUATION, END_HEADERS, &second)].concat()
        );
    }

    #[test]
    fn a_target_that_spans_frames_is_escaped_or_marked_as_too_long() {
        let frames = |target: &str| {
            let fields = [vec![0x04], plain(target), vec![0x87]].concat();
            HeaderBlock {
                flags: END_HEADERS,
                stream: [0, 0, 0, 1],
                priority: Vec::new(),
                fields,
                received: 0,
            }
            .into_frames()
        };
        let most = "x".repeat(MAX_BYTES);
        let marker = str::from_utf8(&TOO_LONG).unwrap();
        for (sent, expected) in [
            (most.clone(), &*most),
            (format!("{most}x"), marker),
            (format!("{}<", &most[1..]), marker),
            (format!("{}<", &most[3..]), &format!("{}%3C", &most[3..])),
        ] {
            for chunk_len in [999, 20_000, usize::MAX] {
                assert!(through(&frames(&sent), chunk_len).0 == frames(expected));
            }
        }
        let begun = &frames(&most)[..FRAME_HEADER_BYTES + MAX_FRAME_BYTES];
        let other = frame(0, 0, b"data");
        assert!(through(&[begun, &other].concat(), 999).0 == [begun, &other].concat());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(410), ..ProptestConfig::default() })]

        #[test]
        fn garbage_in_a_headers_frame_leaves_the_next_frame_alone(
            flags: u8,
            garbage in prop::collection::vec(prop_oneof![any::<u8>(), 0..6u8, Just(b'<')], 0..60),
            chunk_len in 1..99usize,
        ) {
            let next = frame(0, 0, b"<");
            let (out, ..) = through(&[frame(HEADERS, flags, &garbage), next.clone()].concat(), chunk_len);
            prop_assert_eq!(&out[FRAME_HEADER_BYTES + usize::from(out[2])..], next);
        }
    }

    #[test]
    fn only_the_frames_of_a_header_block_count_wherever_chunks_end() {
        let frame = |kind, flags, len| frame(kind, flags, &vec![HEADERS; len]);
        let whole = [
            frame(4, 0, 0),
            frame(HEADERS, 0, 300),
            frame(CONTINUATION, END_HEADERS, 0),
            frame(0, END_HEADERS, 70_000),
        ]
        .concat();
        for size in [1, 2, 8, 9, 10, 333, usize::MAX] {
            let (onward, sizes) = through(&[&whole, &frame(HEADERS, END_HEADERS, 50)[..29]].concat(), size);
            assert_eq!((sizes.largest, sizes.pending, sizes.ended), (318, 29, 2), "in chunks of {size}");
            assert!(onward == whole, "in chunks of {size}");
        }
    }
}
