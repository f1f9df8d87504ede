//! Finds the request lines of an HTTP/1.1 connection, and escapes their targets.
//!
//! Escaping anything else would be dangerous: a body that grew would have its end read as another request. So the scanner
//! stops after each request's headers, and lets hyper say how long the body is. When in doubt, it changes nothing.

use std::borrow::Cow;

use super::{Http1Progress, target};

#[derive(Clone, Copy, Default, PartialEq)]
enum Position {
    /// Empty lines may come before a request.
    #[default]
    BeforeRequest,
    RequestLine,
    Headers,
    /// Waiting for hyper to parse the headers and report the body's length.
    AfterHeaders,
    /// In a body, with this many bytes left.
    Body(u64),
    /// In a chunked body or a tunnel, or in a request that is pipelined behind one that might be either.
    Unknown,
}

#[derive(Default)]
pub(super) struct RequestLines {
    position: Position,
    last_bytes: [u8; 3],
    pub(super) hyper: Http1Progress,
}

impl RequestLines {
    pub(super) fn catch_up(&mut self, hyper: Http1Progress) {
        let newly_begun = hyper.requests_begun - std::mem::replace(&mut self.hyper, hyper).requests_begun;
        self.position = match (self.position, newly_begun, hyper.body_len) {
            (Position::AfterHeaders, 1, Some(0)) => self.end_body(),
            (Position::AfterHeaders, 1, Some(len)) => Position::Body(len),
            (Position::AfterHeaders, ..) | (_, 1.., _) => Position::Unknown,
            (position, ..) => position,
        };
        // Between requests, hyper reads more only if it has no complete header block buffered. After an empty line it
        // has no partial one either, so the next byte begins a request.
        let is_between_requests = !hyper.is_busy && !hyper.is_uploading;
        if self.position == Position::Unknown && is_between_requests && self.is_after_empty_line() {
            self.position = Position::BeforeRequest;
        }
    }

    /// Treats a body's end like an empty line. After an upgrade request, only the response tells if a tunnel follows.
    fn end_body(&mut self) -> Position {
        self.last_bytes = *b"\n\r\n";
        if self.hyper.may_become_tunnel { Position::Unknown } else { Position::BeforeRequest }
    }

    fn is_after_empty_line(&self) -> bool {
        matches!(&self.last_bytes, [_, b'\n', b'\n'] | b"\n\r\n")
    }

    /// Returns the bytes to pass to hyper, and the rest of `chunk` after a request's headers, which must wait.
    pub(super) fn feed<'a>(&mut self, chunk: &'a [u8]) -> (Cow<'a, [u8]>, &'a [u8]) {
        let mut at = 0;
        let mut request_line = 0..0;
        while at < chunk.len() && self.position != Position::AfterHeaders {
            let rest = &chunk[at..];
            let piece = match self.position {
                Position::Unknown => rest,
                Position::Body(left) => &rest[..left.min(rest.len() as u64) as usize],
                _ => memchr::memchr(b'\n', rest).map_or(rest, |end| &rest[..=end]),
            };
            for byte in &piece[piece.len().saturating_sub(3)..] {
                self.last_bytes = [self.last_bytes[1], self.last_bytes[2], *byte];
            }
            self.position = match self.position {
                Position::Body(left) if left > piece.len() as u64 => {
                    Position::Body(left - piece.len() as u64)
                }
                Position::Body(_) => self.end_body(),
                Position::BeforeRequest if piece.trim_ascii().is_empty() => Position::BeforeRequest,
                Position::BeforeRequest | Position::RequestLine => {
                    request_line = at..at + piece.len();
                    if piece.ends_with(b"\n") { Position::Headers } else { Position::RequestLine }
                }
                Position::Headers if self.is_after_empty_line() => Position::AfterHeaders,
                other => other,
            };
            at += piece.len();
        }
        let (onward, rest) = chunk.split_at(at);
        // Escaping the whole line is safe, because no valid method or HTTP version contains an escaped character.
        let Some(escaped) = target::escape(&onward[request_line.clone()]) else {
            return (onward.into(), rest);
        };
        ([&onward[..request_line.start], &escaped, &onward[request_line.end..]].concat().into(), rest)
    }
}

#[cfg(test)]
mod tests {
    use crate::framing::properties::parse_through_scanner;

    #[test]
    fn only_targets_change_however_requests_are_pipelined_and_cut() {
        let sent = "GET /a?b>1&c=\"<`\" HTTP/1.1\r\nX: A /<\r\n\r\n\
                    POST /<1 HTTP/1.1\r\nContent-Length: 10\r\n\r\nGET /< \r\n\n\
                    \r\nGET /<2 HTTP/1.1\nX: /<\n\n";
        let expected = [
            "GET /a?b%3E1&c=%22%3C%60%22 X=A /< ",
            "POST /%3C1 Content-Length=10 GET /< \r\n\n",
            "GET /%3C2 X=/< ",
        ];
        for chunk_len in 1..=sent.len() {
            let requests = parse_through_scanner(sent.as_bytes(), chunk_len);
            assert_eq!(
                Vec::from_iter(requests.iter().map(ToString::to_string)),
                expected,
                "in chunks of {chunk_len}"
            );
        }
    }

    #[test]
    fn a_chunked_body_and_that_of_a_refused_upgrade_stay_as_they_are_and_the_next_target_is_found() {
        for rest in [
            "Transfer-Encoding: chunked\r\n\r\n8\r\n\n\nGET /<\r\n0\r\n\r\n",
            "Upgrade: h2c\r\nContent-Length: 8\r\n\r\n\n\nGET /<",
        ] {
            let first = format!("POST / HTTP/1.1\r\n{rest}");
            let requests =
                parse_through_scanner(format!("{first}GET /< HTTP/1.1\r\n\r\n").as_bytes(), first.len());
            assert!(requests[0].to_string().ends_with(" \n\nGET /<"), "{}", requests[0]);
            assert_eq!(requests[1].to_string(), "GET /%3C ");
        }
    }
}
