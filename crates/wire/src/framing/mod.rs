//! Scans a client's bytes before hyper parses them, for two things that hyper cannot do: measure request headers that
//! are still incomplete, and accept the unescaped characters in a request target that Go accepts (`target`).
//!
//! The scanner runs before authentication, so `fuzz/` has a target for each protocol.

mod hpack;
mod http1;
pub mod http2;
#[cfg(any(test, feature = "properties"))]
pub mod properties;
pub mod target;

use std::borrow::Cow;

use http1::RequestLines;
use http2::{Frames, PREFACE};

/// The sizes of one connection's header blocks, in either protocol. HTTP/2's preface counts as a block.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct HeaderSizes {
    /// The bytes received so far of the current, incomplete block.
    pub pending: usize,
    /// The size of the largest block so far, which matters because hyper's buffer does not shrink.
    pub largest: usize,
    /// How many blocks have ended.
    pub ended: u64,
}

impl HeaderSizes {
    fn grow(&mut self, bytes: usize) {
        self.pending += bytes;
        self.largest = self.largest.max(self.pending);
    }
}

/// How far hyper has got in parsing an HTTP/1.1 connection.
#[derive(Clone, Copy, Default)]
pub struct Http1Progress {
    pub requests_begun: u64,
    /// The length of the last request's body. `None` if the body is chunked.
    pub body_len: Option<u64>,
    /// Whether the last request asks for an upgrade.
    pub may_become_tunnel: bool,
    /// Whether a request, its response or a tunnel is open.
    pub is_busy: bool,
    /// Whether the last request's body is still being read, which can go on after the response.
    pub is_uploading: bool,
}

pub struct WireScanner {
    /// The part of HTTP/2's preface that has not arrived. `None` once the connection turns out to be HTTP/1.1.
    preface: Option<&'static [u8]>,
    pub sizes: HeaderSizes,
    http1: RequestLines,
    http2: Frames,
}

impl Default for WireScanner {
    fn default() -> Self {
        Self {
            preface: Some(PREFACE),
            sizes: HeaderSizes::default(),
            http1: RequestLines::default(),
            http2: Frames::new(),
        }
    }
}

impl WireScanner {
    pub fn is_http1(&self) -> bool {
        self.preface.is_none()
    }

    /// Updates the scanner with hyper's progress. Call it each time that hyper reads.
    pub fn catch_up(&mut self, hyper: Http1Progress) {
        if self.is_http1() {
            if hyper.is_busy || hyper.requests_begun != self.sizes.ended {
                self.sizes.pending = 0;
                self.sizes.ended = hyper.requests_begun;
            }
            self.http1.catch_up(hyper);
        }
    }

    /// Returns the bytes to pass to hyper, and the tail of `chunk` that must wait until hyper reads again. If the
    /// former are borrowed, they are a prefix of `chunk`.
    pub fn feed<'a>(&mut self, chunk: &'a [u8]) -> (Cow<'a, [u8]>, &'a [u8]) {
        let withheld = self.withheld_preface();
        self.preface = self.preface.and_then(|rest| rest.strip_prefix(&chunk[..chunk.len().min(rest.len())]));
        let (onward, rest) = match self.is_http1() {
            true => self.feed_http1(chunk),
            false => (self.http2.feed(chunk, &mut self.sizes), &[][..]),
        };
        match (withheld, self.withheld_preface()) {
            ([], []) => (onward, rest),
            (_, []) => ([withheld, &onward].concat().into(), rest),
            _ => (Cow::default(), rest),
        }
    }

    /// The incomplete preface so far, held back because hyper would take it for bad HTTP/1.1 and answer 400.
    fn withheld_preface(&self) -> &'static [u8] {
        self.preface
            .filter(|rest| !rest.is_empty())
            .map_or(&[], |rest| &PREFACE[..PREFACE.len() - rest.len()])
    }

    fn feed_http1<'a>(&mut self, chunk: &'a [u8]) -> (Cow<'a, [u8]>, &'a [u8]) {
        let (onward, rest) = self.http1.feed(chunk);
        // Bytes that arrive while a request is open count as its body, not as headers.
        if !self.http1.hyper.is_busy {
            self.sizes.grow(chunk.len() - rest.len());
        }
        (onward, rest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_http1_a_header_block_ends_when_hyper_says_so() {
        let mut scanner = WireScanner::default();
        let mut onward = Vec::new();
        let mut pending = |requests_begun, chunk: &str| {
            scanner.catch_up(Http1Progress { requests_begun, ..Http1Progress::default() });
            onward.extend_from_slice(&scanner.feed(chunk.as_bytes()).0);
            scanner.sizes.pending
        };
        assert_eq!(
            [pending(0, "P"), pending(0, "UT /"), pending(0, " HTTP"), pending(1, "GET")],
            [1, 5, 10, 3]
        );
        assert_eq!(onward, b"PUT / HTTPGET");
    }
}
