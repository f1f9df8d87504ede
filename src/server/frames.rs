//! Follows the frames of a client's HTTP/2 connection, just far enough to measure its heads and mend their targets.

use std::borrow::Cow;

use super::escape;

pub(super) const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
pub(super) const FRAME_HEADER_BYTES: usize = 9;
/// The default, which the gate does not raise.
pub(super) const MAX_FRAME_BYTES: usize = 16 << 10;
pub(super) const HEADERS: u8 = 0x1;
pub(super) const CONTINUATION: u8 = 0x9;
pub(super) const END_HEADERS: u8 = 0x4;

/// The heads of one connection, in either protocol. HTTP/2's preface counts as one.
#[derive(Default)]
pub(super) struct Heads {
    /// What has come of the one that is unfinished.
    pub(super) pending: usize,
    /// Of all so far, since the buffer that grew for it stays.
    pub(super) largest: usize,
    pub(super) ended: u64,
}

impl Heads {
    pub(super) fn grow(&mut self, bytes: usize) {
        self.pending += bytes;
        self.largest = self.largest.max(self.pending);
    }
}

pub(super) struct Frames {
    passing: Passing,
    /// A frame's header, or a HEADERS frame, of which only a part has come.
    held: Vec<u8>,
    /// An escaped target has gone into HPACK's table, where it takes more room than the client reckons. No
    /// header can be mistaken for another, but the oldest may be missing, so the connection should be replaced.
    pub(super) is_table_skewed: bool,
}

/// What is left of a frame that needs no further look.
struct Passing {
    bytes: usize,
    is_head: bool,
    ends_head: bool,
}

impl Passing {
    /// Returns how many of the bytes that have come are this frame's.
    fn advance(&mut self, available: usize, heads: &mut Heads) -> usize {
        let passed = self.bytes.min(available);
        self.bytes -= passed;
        if self.is_head {
            heads.grow(passed);
        }
        if self.bytes == 0 && std::mem::take(&mut self.ends_head) {
            (heads.pending, heads.ended) = (0, heads.ended + 1);
        }
        passed
    }
}

impl Frames {
    pub(super) fn new() -> Self {
        let passing = Passing { bytes: PREFACE.len(), is_head: true, ends_head: true };
        Self { passing, held: Vec::new(), is_table_skewed: false }
    }

    /// Returns what may go on to hyper. If that is borrowed, it is the start of `chunk`.
    pub(super) fn feed<'a>(&mut self, chunk: &'a [u8], heads: &mut Heads) -> Cow<'a, [u8]> {
        heads.pending -= self.held_of_head();
        let onward = match std::mem::take(&mut self.held) {
            held if held.is_empty() => self.walk(chunk, heads),
            held => self.walk(&[&held, chunk].concat(), heads).into_owned().into(),
        };
        heads.grow(self.held_of_head());
        onward
    }

    fn held_of_head(&self) -> usize {
        if self.held.len() < FRAME_HEADER_BYTES { 0 } else { self.held.len() }
    }

    fn walk<'a>(&mut self, bytes: &'a [u8], heads: &mut Heads) -> Cow<'a, [u8]> {
        // `mended` stands for the bytes before `unchanged`.
        let (mut mended, mut unchanged, mut at) = (Vec::new(), 0, 0);
        loop {
            at += self.passing.advance(bytes.len() - at, heads);
            let Some(&[high, middle, low, kind, flags, ..]) = bytes[at..].first_chunk::<FRAME_HEADER_BYTES>()
            else {
                break;
            };
            let len = FRAME_HEADER_BYTES + u32::from_be_bytes([0, high, middle, low]) as usize;
            if kind == HEADERS && len <= FRAME_HEADER_BYTES + MAX_FRAME_BYTES {
                let Some(frame) = bytes.get(at..at + len) else { break };
                if let Some(escaped) = escape::headers_frame(frame) {
                    mended.extend([&bytes[unchanged..at], &escaped.frames].concat());
                    unchanged = at + len;
                    self.is_table_skewed |= escaped.is_indexed;
                }
            }
            let is_head = [HEADERS, CONTINUATION].contains(&kind);
            self.passing = Passing { bytes: len, is_head, ends_head: is_head && flags & END_HEADERS != 0 };
        }
        self.held = bytes[at..].to_vec();
        if unchanged == 0 { bytes[..at].into() } else { [&mended, &bytes[unchanged..at]].concat().into() }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub(crate) fn frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
        [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags, 0, 0, 0, 1], payload].concat()
    }

    /// What goes on of a connection that sends these frames.
    pub(crate) fn through(frames: &[u8], chunk_len: usize) -> (Vec<u8>, Frames, Heads) {
        let (mut state, mut heads, sent) = (Frames::new(), Heads::default(), [PREFACE, frames].concat());
        let onward = sent.chunks(chunk_len).flat_map(|chunk| state.feed(chunk, &mut heads).into_owned());
        (onward.skip(PREFACE.len()).collect(), state, heads)
    }

    #[test]
    fn only_the_frames_of_a_head_count_wherever_chunks_end() {
        let frame = |kind, flags, len| frame(kind, flags, &vec![HEADERS; len]);
        let whole = [
            frame(4, 0, 0),
            frame(HEADERS, 0, 300),
            frame(CONTINUATION, END_HEADERS, 0),
            frame(0, END_HEADERS, 70_000),
        ]
        .concat();
        for size in [1, 2, 8, 9, 10, 333, usize::MAX] {
            let (onward, _, heads) =
                through(&[&whole, &frame(HEADERS, END_HEADERS, 50)[..29]].concat(), size);
            assert_eq!((heads.largest, heads.pending, heads.ended), (318, 29, 2), "in chunks of {size}");
            assert!(onward == whole, "in chunks of {size}");
        }
    }
}
