//! Percent-encodes `"`, `<`, `>` and the backtick in a request's target, before hyper parses it.
//!
//! Go accepts them raw, and `curl '…?labelSelector=cores>4'` sends them so, but the `http` crate refuses the
//! request. To a shard both spellings mean the same.

use std::borrow::Cow;

use httlib_huffman::DecoderSpeed;
use percent_encoding::percent_encode_byte;

use super::frames::{CONTINUATION, END_HEADERS, FRAME_HEADER_BYTES, HEADERS, MAX_FRAME_BYTES};

const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;
const PRIORITY_BYTES: usize = 5;

fn is_unwelcome(byte: &u8) -> bool {
    matches!(byte, b'"' | b'<' | b'>' | b'`')
}

/// `None` if it needs no change.
fn escape(target: &[u8]) -> Option<Vec<u8>> {
    let spell = |byte| match is_unwelcome(byte) {
        true => percent_encode_byte(*byte).as_bytes(),
        false => std::slice::from_ref(byte),
    };
    target.iter().any(is_unwelcome).then(|| target.iter().flat_map(spell).copied().collect())
}

/// Where an HTTP/1.1 connection is in a request line.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Line {
    Method,
    Space,
    Target,
    /// Until the caller knows that another begins.
    Past,
}

impl Line {
    /// After a pipelined request the caller can be wrong, so what does not look like a request line stays as it is.
    pub(super) fn feed<'a>(&mut self, chunk: &'a [u8]) -> Cow<'a, [u8]> {
        let mut start = 0;
        while let (Self::Method | Self::Space, Some(next)) = (*self, chunk.get(start)) {
            *self = match (*self, next) {
                (Self::Method, b'A'..=b'Z') => Self::Method,
                (Self::Method, b' ') => Self::Space,
                (Self::Space, b'/') => Self::Target,
                _ => Self::Past,
            };
            start += 1;
        }
        if *self != Self::Target {
            return chunk.into();
        }
        let (before, rest) = chunk.split_at(start);
        let end = memchr::memchr2(b' ', b'\n', rest).inspect(|_| *self = Self::Past);
        let (target, after) = rest.split_at(end.unwrap_or(rest.len()));
        escape(target).map_or(chunk.into(), |escaped| [before, &escaped, after].concat().into())
    }
}

/// What takes the place of a HEADERS frame.
pub(super) struct Escaped {
    pub(super) frames: Vec<u8>,
    /// Whether the target goes into HPACK's table.
    pub(super) is_indexed: bool,
}

/// `None` if the frame is to stay as it is, also because it is malformed.
pub(super) fn headers_frame(frame: &[u8]) -> Option<Escaped> {
    let (&[_, _, _, _, flags, ref stream @ ..], mut payload) =
        frame.split_first_chunk::<FRAME_HEADER_BYTES>()?;
    if flags & PADDED != 0 {
        let (&padding, rest) = payload.split_first()?;
        payload = &rest[..rest.len().checked_sub(padding.into())?];
    }
    let mut block = Block(payload.get(if flags & PRIORITY != 0 { PRIORITY_BYTES } else { 0 }..)?);
    let is_indexed = block.seek_target()?;
    let before = &payload[..payload.len() - block.0.len()];
    let escaped = escape(&Some(block.string()?).filter(may_be_unwelcome).and_then(decode)?)?;
    let payload = [before, &plain_string_prefix(escaped.len()), &escaped, block.0].concat();
    // It may have outgrown one frame.
    let last = (payload.len() - 1) / MAX_FRAME_BYTES;
    let frames = payload.chunks(MAX_FRAME_BYTES).enumerate().flat_map(|(index, part)| {
        let (kind, own) =
            if index == 0 { (HEADERS, flags & !(PADDED | END_HEADERS)) } else { (CONTINUATION, 0) };
        let flags = if index == last { own | flags & END_HEADERS } else { own };
        [&(part.len() as u32).to_be_bytes()[1..], &[kind, flags], stream, part].concat()
    });
    Some(Escaped { frames: frames.collect(), is_indexed })
}

/// The rest of a block of header fields, as RFC 7541 lays them out.
struct Block<'a>(&'a [u8]);

impl<'a> Block<'a> {
    /// Stops before the value of a literal `:path`, and says whether that goes into the table.
    fn seek_target(&mut self) -> Option<bool> {
        loop {
            let (bits, is_literal) = match self.0.first()? {
                0x80.. => (7, false),
                0x40.. => (6, true),
                0x20.. => (5, false),
                _ => (4, true),
            };
            let is_target = match self.integer(bits)? {
                _ if !is_literal => continue,
                0 => decode(self.string()?)? == b":path",
                name => name == 4 || name == 5,
            };
            if is_target {
                return Some(bits == 6);
            }
            self.string()?;
        }
    }

    fn integer(&mut self, bits: u32) -> Option<usize> {
        let mask = (1 << bits) - 1;
        let mut value = usize::from(*self.0.split_off_first()?) & mask;
        if value < mask {
            return Some(value);
        }
        for shift in [0, 7, 14] {
            let byte = self.0.split_off_first()?;
            value += usize::from(byte & 0x7f) << shift;
            if byte & 0x80 == 0 {
                return Some(value);
            }
        }
        None
    }

    /// With whether it is Huffman-coded.
    fn string(&mut self) -> Option<(bool, &'a [u8])> {
        let (is_coded, len) = (self.0.first()? & 0x80 != 0, self.integer(7)?);
        Some((is_coded, self.0.split_off(..len)?))
    }
}

/// Spares most targets their decoding. The Huffman code of each unwelcome byte has seven ones, and then 001 or 110.
fn may_be_unwelcome(&(is_coded, bytes): &(bool, &[u8])) -> bool {
    let mut window = 0u32;
    !is_coded
        || bytes.iter().any(|&byte| {
            window = window << 8 | u32::from(byte);
            let two_ones = window & window >> 1;
            let four_ones = two_ones & two_ones >> 2;
            let seven_ones = four_ones & four_ones >> 3;
            (seven_ones >> 3) as u8 != 0
                && (0..8).any(|shift| matches!(window >> shift & 0x3ff, 0x3f9 | 0x3fe))
        })
}

fn decode((is_coded, bytes): (bool, &[u8])) -> Option<Vec<u8>> {
    let mut text = Vec::with_capacity(2 * bytes.len());
    match is_coded {
        true => httlib_huffman::decode(bytes, &mut text, DecoderSpeed::FourBits).ok()?,
        false => text.extend_from_slice(bytes),
    }
    Some(text)
}

fn plain_string_prefix(len: usize) -> Vec<u8> {
    let Some(rest) = len.checked_sub(127) else { return vec![len as u8] };
    let mut prefix = vec![127];
    prost::encoding::encode_varint(rest as u64, &mut prefix);
    prefix
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::server::frames::tests::{frame, through};

    fn plain(text: &str) -> Vec<u8> {
        [&plain_string_prefix(text.len()), text.as_bytes()].concat()
    }

    #[test]
    fn only_the_target_of_a_request_line_changes() {
        for (sent, expected) in [
            (
                "GET /a?b>1&c=\"<`\" HTTP/1.1\r\nX: <\r\n\r\n> <",
                "GET /a?b%3E1&c=%22%3C%60%22 HTTP/1.1\r\nX: <\r\n\r\n> <",
            ),
            ("<\n/< <", "<\n/< <"),
            ("H: /<", "H: /<"),
            (" \"abc\"", " \"abc\""),
            ("GET /\n< <", "GET /\n< <"),
        ] {
            for chunk_len in 1..sent.len() {
                let mut line = Line::Method;
                let out = sent.as_bytes().chunks(chunk_len).map(|chunk| line.feed(chunk));
                assert_eq!(Vec::from_iter(out).concat(), expected.as_bytes());
            }
        }
    }

    #[test]
    fn only_the_target_of_a_headers_frame_changes() {
        let mut coded = Vec::new();
        httlib_huffman::encode(b"/?a>1", &mut coded).unwrap();
        let coded = [&[0x80 | coded.len() as u8], coded.as_slice()].concat();
        // A table size, an indexed method, and an authority, before a target that is or is not indexed.
        for (name, is_indexed) in
            [(vec![0x04], false), (vec![0x45], true), ([vec![0], plain(":path")].concat(), false)]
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
            let (data, clean) = (frame(0, 0, &padded), frame(HEADERS, PRIORITY, &block(&plain("/"))));
            let escaped = frame(HEADERS, PRIORITY | END_HEADERS, &block(&plain("/?a%3E1")));
            for chunk_len in 1..200 {
                let (out, state, _) =
                    through(&[&data, &padded, &clean].map(Vec::as_slice).concat(), chunk_len);
                assert_eq!(out, [&data, &escaped, &clean].map(Vec::as_slice).concat());
                assert_eq!(state.is_table_skewed, is_indexed);
            }
        }
    }

    #[test]
    fn a_frame_that_grows_too_large_is_continued() {
        let block = |byte: &str| [vec![0x04], plain(&byte.repeat(6000))].concat();
        let (first, second) =
            (block("%3C")[..MAX_FRAME_BYTES].to_vec(), block("%3C").split_off(MAX_FRAME_BYTES));
        assert_eq!(
            through(&frame(HEADERS, END_HEADERS | 1, &block("<")), 999).0,
            [frame(HEADERS, 1, &first), frame(CONTINUATION, END_HEADERS, &second)].concat()
        );
    }

    proptest! {
        #[test]
        fn no_unwelcome_byte_is_overlooked_at_any_bit(target in "[ -~]{0,9}[\"<>`][ -~]{0,2}") {
            let mut coded = Vec::new();
            httlib_huffman::encode(target.as_bytes(), &mut coded).unwrap();
            prop_assert!(may_be_unwelcome(&(true, &coded)));
        }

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
}
