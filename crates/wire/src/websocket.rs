//! Watches over WebSocket, where each event is one message: text for JSON, binary for protobuf.

use std::io::Cursor;

use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue,
    header::{CONNECTION, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_PROTOCOL, UPGRADE},
};
use tungstenite::{
    handshake::derive_accept_key,
    protocol::frame::{
        CloseFrame, Frame, FrameHeader,
        coding::{CloseCode, Control, Data, OpCode},
    },
};

use crate::{
    ResourceVersion, Status, headers,
    scan::{Scanner, Shape},
    watch::Encoding,
};

/// A placeholder for the length that precedes a protobuf event in an HTTP stream. A WebSocket message has none.
pub(super) const LENGTH_PREFIX: [u8; 4] = [0; 4];

/// The headers of the 101 that accepts `request`, if it is a WebSocket handshake.
pub fn accept(request: &HeaderMap) -> Option<HeaderMap> {
    headers::is_websocket(request).then_some(())?;
    let mut response = HeaderMap::from_iter([
        (CONNECTION, HeaderValue::from_static("Upgrade")),
        (UPGRADE, HeaderValue::from_static("websocket")),
        (
            SEC_WEBSOCKET_ACCEPT,
            derive_accept_key(request.get(SEC_WEBSOCKET_KEY)?.as_bytes()).try_into().ok()?,
        ),
    ]);
    // A browser fails the handshake unless one of the sub-protocols that it offered is chosen.
    if let Some(protocol) = headers::websocket_protocols(request).next() {
        response.insert(SEC_WEBSOCKET_PROTOCOL, protocol.parse().ok()?);
    }
    Some(response)
}

/// The frames that end a failed watch: an `ERROR` event, then a close frame.
pub fn error_and_close(encoding: Encoding, status: &Status) -> Bytes {
    [error_event(encoding, status), close()].concat().into()
}

pub(super) fn error_event(encoding: Encoding, status: &Status) -> Bytes {
    let event = encoding.error_event(status);
    format(match encoding {
        Encoding::Json => Frame::message(event, OpCode::Data(Data::Text), true),
        Encoding::Protobuf => {
            Frame::message(event.slice(LENGTH_PREFIX.len()..), OpCode::Data(Data::Binary), true)
        }
    })
}

pub fn close() -> Bytes {
    format(Frame::close(Some(CloseFrame { code: CloseCode::Normal, reason: "".into() })))
}

fn format(frame: Frame) -> Bytes {
    let mut bytes = Vec::new();
    frame.format(&mut bytes).expect("writing to a Vec cannot fail");
    bytes.into()
}

/// Finds the events' versions in WebSocket frames, through any chunking. It buffers one frame header at most.
#[derive(Default)]
pub struct MessageScanner {
    partial_header: Vec<u8>,
    /// The current frame, and how much of its payload is still to come.
    frame: Option<(FrameHeader, u64)>,
    message: Option<Scanner>,
    /// Set after a close frame, or after bytes that are not a frame.
    pub has_ended: bool,
}

impl MessageScanner {
    /// The version of the last event that ends in this chunk, ignoring events without a version.
    pub fn feed(&mut self, mut chunk: &[u8]) -> Option<ResourceVersion> {
        let mut last = None;
        while !chunk.is_empty() && !self.has_ended {
            if self.frame.is_none() {
                self.header_byte(chunk[0]);
                chunk = &chunk[1..];
            }
            let Some((header, remaining)) = &mut self.frame else { continue };
            let (payload, rest) = chunk.split_at((*remaining).min(chunk.len() as u64) as usize);
            chunk = rest;
            *remaining -= payload.len() as u64;
            // A ping may come between the frames of a message.
            if let (OpCode::Data(_), Some(message)) = (header.opcode, &mut self.message) {
                message.feed(payload);
                if *remaining == 0 && header.is_final {
                    last = self.message.take().and_then(|message| message.found.version).or(last);
                }
            }
            self.frame.take_if(|(_, remaining)| *remaining == 0);
        }
        last
    }

    pub fn is_between_messages(&self) -> bool {
        self.partial_header.is_empty() && self.frame.is_none() && self.message.is_none()
    }

    fn header_byte(&mut self, byte: u8) {
        self.partial_header.push(byte);
        match FrameHeader::parse(&mut Cursor::new(&self.partial_header)) {
            Ok(None) => return,
            Ok(frame) => self.frame = frame,
            Err(_) => self.has_ended = true,
        }
        self.partial_header.clear();
        match self.frame.as_ref().map(|(header, _)| header.opcode) {
            Some(OpCode::Data(Data::Text)) => self.message = Some(Scanner::new(Encoding::Json, Shape::Event)),
            Some(OpCode::Data(Data::Binary)) => {
                self.message.insert(Scanner::new(Encoding::Protobuf, Shape::Event)).feed(&LENGTH_PREFIX);
            }
            Some(OpCode::Control(Control::Close)) => self.has_ended = true,
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// One event in two frames, with a ping between them.
    fn message(version: u16, padding: usize, split: prop::sample::Index) -> Vec<u8> {
        let event = format!(
            r#"{{"x":"{}","object":{{"metadata":{{"resourceVersion":"{version}"}}}}}}"#,
            "x".repeat(padding)
        );
        let (head, tail) = event.as_bytes().split_at(split.index(event.len() + 1));
        let mut bytes = Vec::new();
        Frame::message(head.to_vec(), OpCode::Data(Data::Text), false).format(&mut bytes).unwrap();
        Frame::ping(&b"\"}"[..]).format(&mut bytes).unwrap();
        Frame::message(tail.to_vec(), OpCode::Data(Data::Continue), true).format(&mut bytes).unwrap();
        bytes
    }

    proptest! {
        #[test]
        fn a_watch_is_at_its_last_whole_message(
            events in prop::collection::vec((1..600u16, prop_oneof![0..300usize, Just(140_000)], any::<prop::sample::Index>()), 1..4),
            cut: prop::sample::Index,
            chunk_len in 1..900usize,
        ) {
            let mut stream: Vec<u8> = events.iter().flat_map(|&(version, padding, split)| message(version, padding, split)).collect();
            let unfinished = message(666, 0, cut);
            stream.extend(&unfinished[..cut.index(unfinished.len())]);
            let mut scanner = MessageScanner::default();
            let last = stream.chunks(chunk_len).filter_map(|chunk| scanner.feed(chunk)).last();
            prop_assert_eq!(last, ResourceVersion::specific(&events.last().unwrap().0.to_string()));
            prop_assert!(!scanner.has_ended);
        }

        #[test]
        fn garbage_never_piles_up(garbage: Vec<u8>) {
            let mut scanner = MessageScanner::default();
            scanner.feed(&garbage);
            prop_assert!(scanner.partial_header.len() < 14);
        }
    }
}
