//! Follows what a client sends, before hyper parses it, for two things that hyper cannot do: to measure request headers
//! that have not ended yet, and to accept the raw characters in a target that Go accepts (`target`).
//!
//! It runs before authentication, so `fuzz/` has a target for each protocol.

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
    /// The bytes so far of the block that has not ended.
    pub pending: usize,
    /// The bytes of the largest block so far. The buffer that grew for it stays allocated.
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

/// What hyper has made of an HTTP/1.1 connection's bytes so far.
#[derive(Clone, Copy, Default)]
pub struct Http1Progress {
    pub requests_begun: u64,
    /// The length of the last request's body. `None` if the body is chunked.
    pub body_len: Option<u64>,
    /// Whether the last request asks for an upgrade.
    pub may_become_tunnel: bool,
    /// Whether a request, its response or a tunnel is open.
    pub is_busy: bool,
    /// Whether the last request's body has not been read to its end. That can outlast the response.
    pub is_uploading: bool,
}

pub struct WireScanner {
    /// What is yet to come of HTTP/2's preface. `None` once the connection has turned out to be HTTP/1.1.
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

    /// Call this each time that hyper asks for more bytes.
    pub fn catch_up(&mut self, hyper: Http1Progress) {
        if self.is_http1() {
            if hyper.is_busy || hyper.requests_begun != self.sizes.ended {
                self.sizes.pending = 0;
                self.sizes.ended = hyper.requests_begun;
            }
            self.http1.catch_up(hyper);
        }
    }

    /// Returns the bytes for hyper, and the end of `chunk` that must wait until hyper asks again. If the first are
    /// borrowed, they are the start of `chunk`.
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

    /// The start of the preface, until all of it has come. hyper would take a part for bad HTTP/1.1, and answer 400.
    fn withheld_preface(&self) -> &'static [u8] {
        self.preface
            .filter(|rest| !rest.is_empty())
            .map_or(&[], |rest| &PREFACE[..PREFACE.len() - rest.len()])
    }

    fn feed_http1<'a>(&mut self, chunk: &'a [u8]) -> (Cow<'a, [u8]>, &'a [u8]) {
        let (onward, rest) = self.http1.feed(chunk);
        // What comes while a request is open is taken for its body.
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
