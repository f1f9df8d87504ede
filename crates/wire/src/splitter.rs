//! Cuts a watch into whole events, wherever its chunks end, buffering at most one unfinished event.

use std::io::Cursor;

use bytes::{Bytes, BytesMut};
use tungstenite::protocol::frame::{
    FrameHeader,
    coding::{Data, OpCode},
};

use crate::{
    Status,
    event::Event,
    watch::{Encoding, Framer},
    websocket,
};

/// An object has at most 3 MiB, which JSON's escapes can multiply by six.
const MAX_EVENT_BYTES: usize = 32 << 20;

/// A watch's transport and encoding.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wire {
    Http(Encoding),
    WebSocket(Encoding),
}

impl Wire {
    pub fn error_event(self, status: &Status) -> Bytes {
        match self {
            Self::Http(encoding) => encoding.error_event(status),
            Self::WebSocket(encoding) => websocket::error_event(encoding, status),
        }
    }

    /// What a server sends last on a watch that ends cleanly: a close frame over WebSocket, and nothing over HTTP.
    pub fn close_frame(self) -> Option<Bytes> {
        matches!(self, Self::WebSocket(_)).then(websocket::close)
    }
}

/// A whole event or control frame, after which a watch may end. Concatenated, the pieces are the original stream.
#[derive(Debug)]
pub struct Piece {
    pub bytes: Bytes,
    /// `None` for a WebSocket control frame, and for an event that does not parse.
    pub event: Option<Event>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Unsplittable {
    #[error("a watch event is over {MAX_EVENT_BYTES} bytes")]
    TooLarge,
    #[error("a watch is not made of WebSocket frames")]
    NotWebSocket,
}

enum Syntax {
    Http(Framer),
    /// Holds the encoding and payload so far of an unfinished message.
    WebSocket(Option<(Encoding, Vec<u8>)>),
}

pub struct Splitter {
    syntax: Syntax,
    buffer: BytesMut,
    /// How much of the buffer is known to belong to the next piece.
    seen: usize,
}

impl Splitter {
    pub fn new(wire: Wire) -> Self {
        let syntax = match wire {
            Wire::Http(encoding) => Syntax::Http(Framer::new(encoding)),
            Wire::WebSocket(_) => Syntax::WebSocket(None),
        };
        Self { syntax, buffer: BytesMut::new(), seen: 0 }
    }

    pub fn push(&mut self, chunk: &[u8]) {
        self.buffer.extend_from_slice(chunk);
    }

    /// The next whole piece, or `None` until more bytes have been pushed.
    pub fn next_piece(&mut self) -> Result<Option<Piece>, Unsplittable> {
        let piece = match &mut self.syntax {
            Syntax::Http(framer) => {
                let encoding = framer.encoding();
                self.seen += framer.advance(&self.buffer[self.seen..]);
                (self.seen > 0 && framer.is_between_events()).then(|| {
                    let bytes = self.take();
                    let prefix = if encoding == Encoding::Json { 0 } else { websocket::LENGTH_PREFIX.len() };
                    Piece { event: Event::read(encoding, bytes.slice(prefix..)), bytes }
                })
            }
            Syntax::WebSocket(message) => read_frames(&self.buffer, &mut self.seen, message)?
                .map(|event| Piece { event, bytes: self.take() }),
        };
        if piece.is_none() && self.buffer.len() > MAX_EVENT_BYTES {
            return Err(Unsplittable::TooLarge);
        }
        Ok(piece)
    }

    /// The unfinished event, once the stream has ended.
    pub fn rest(&mut self) -> Bytes {
        self.seen = self.buffer.len();
        self.take()
    }

    fn take(&mut self) -> Bytes {
        self.buffer.split_to(std::mem::take(&mut self.seen)).freeze()
    }
}

/// Advances `seen` over whole frames. Returns `Some` once a piece is complete, with that piece's `event` inside.
fn read_frames(
    buffer: &[u8],
    seen: &mut usize,
    message: &mut Option<(Encoding, Vec<u8>)>,
) -> Result<Option<Option<Event>>, Unsplittable> {
    loop {
        let mut cursor = Cursor::new(&buffer[*seen..]);
        let parsed = FrameHeader::parse(&mut cursor).map_err(|_| Unsplittable::NotWebSocket)?;
        let Some((header, length)) = parsed else { return Ok(None) };
        let start = *seen + cursor.position() as usize;
        let Some(payload) = buffer[start..].get(..length.try_into().unwrap_or(usize::MAX)) else {
            return Ok(None);
        };
        *seen = start + payload.len();
        match (header.opcode, &mut *message) {
            // A ping between the frames of a message becomes part of that message's piece.
            (OpCode::Control(_), Some(_)) => continue,
            (OpCode::Control(_), None) => return Ok(Some(None)),
            (_, Some((_, so_far))) => so_far.extend_from_slice(payload),
            (OpCode::Data(Data::Binary), None) => *message = Some((Encoding::Protobuf, payload.into())),
            (_, None) => *message = Some((Encoding::Json, payload.into())),
        }
        if let Some((encoding, event)) = message.take_if(|_| header.is_final) {
            return Ok(Some(Event::read(encoding, event.into())));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::Index};
    use prost::{Message, encoding::bytes};
    use serde_json::json;
    use tungstenite::protocol::frame::Frame;

    use super::*;
    use crate::event::{EventType, ObjectMeta};

    fn wires() -> impl Strategy<Value = Wire> {
        let encodings = [Encoding::Json, Encoding::Protobuf];
        prop::sample::select([encodings.map(Wire::Http), encodings.map(Wire::WebSocket)].concat())
    }

    fn field(number: u32, content: &[u8]) -> Vec<u8> {
        let mut encoded = Vec::new();
        bytes::encode(number, &content.to_vec(), &mut encoded);
        encoded
    }

    /// Over WebSocket, in two frames with a ping between them.
    fn encode(wire: Wire, object: &ObjectMeta, filler: &[u8], split: Index) -> Vec<u8> {
        let (Wire::Http(encoding) | Wire::WebSocket(encoding)) = wire;
        let (event, opcode) = if encoding == Encoding::Json {
            let metadata = json!({"name": object.name, "generation": object.generation});
            let object = json!({"code": String::from_utf8_lossy(filler), "metadata": metadata});
            (format!("{}\n", json!({"object": object, "type": "MODIFIED"})).into_bytes(), Data::Text)
        } else {
            let raw = [field(1, &object.encode_to_vec()), field(2, filler)].concat();
            let enveloped = [b"k8s\0".to_vec(), field(2, &raw)].concat();
            ([field(1, b"MODIFIED"), field(2, &field(1, &enveloped))].concat(), Data::Binary)
        };
        match wire {
            Wire::Http(Encoding::Json) => event,
            Wire::Http(Encoding::Protobuf) => [(event.len() as u32).to_be_bytes().to_vec(), event].concat(),
            Wire::WebSocket(_) => {
                let (head, tail) = event.split_at(split.index(event.len() + 1));
                let mut frames = Vec::new();
                Frame::message(head.to_vec(), OpCode::Data(opcode), false).format(&mut frames).unwrap();
                Frame::ping(&b"\n"[..]).format(&mut frames).unwrap();
                Frame::message(tail.to_vec(), OpCode::Data(Data::Continue), true)
                    .format(&mut frames)
                    .unwrap();
                frames
            }
        }
    }

    fn split(wire: Wire, stream: &[u8], chunk_lens: &[usize]) -> (Vec<Piece>, Bytes) {
        let mut splitter = Splitter::new(wire);
        let mut pieces = Vec::new();
        let mut rest = stream;
        for &len in chunk_lens.iter().cycle() {
            let chunk;
            (chunk, rest) = rest.split_at(len.min(rest.len()));
            splitter.push(chunk);
            pieces.extend(std::iter::from_fn(|| splitter.next_piece().ok().flatten()));
            if rest.is_empty() {
                break;
            }
        }
        (pieces, splitter.rest())
    }

    proptest! {
        #[test]
        fn every_event_comes_out_whole_after_any_chunking(
            wire in wires(),
            events in prop::collection::vec(("[a-z\"\n]{0,9}", 0..9i64, prop::collection::vec(any::<u8>(), 0..400), any::<Index>()), 1..6),
            chunk_lens in prop::collection::vec(prop_oneof![1..5usize, 1..2000usize], 1..9),
            cut: Index,
        ) {
            let objects: Vec<_> = events.iter().map(|(name, generation, ..)| ObjectMeta { name: name.clone(), generation: *generation, ..Default::default() }).collect();
            let frames: Vec<_> = objects.iter().zip(&events).map(|(object, (.., filler, at))| encode(wire, object, filler, *at)).collect();
            let unfinished = &frames[0][..cut.index(frames[0].len())];
            let (pieces, rest) = split(wire, &[&frames.concat(), unfinished].concat(), &chunk_lens);
            prop_assert_eq!(pieces.iter().map(|piece| piece.bytes.to_vec()).collect::<Vec<_>>(), frames.clone());
            let expected = objects.into_iter().map(|object| Some(Event { kind: EventType::Modified, object, failure: None }));
            prop_assert_eq!(pieces.into_iter().map(|piece| piece.event).collect::<Vec<_>>(), expected.collect::<Vec<_>>());
            prop_assert_eq!(&rest[..], unfinished);
        }

        #[test]
        fn no_byte_of_garbage_is_lost_or_moved(
            wire in wires(),
            garbage in prop::collection::vec(prop_oneof![any::<u8>(), 0..3u8, Just(b'\n'), Just(0x81)], 0..300),
            chunk_lens in prop::collection::vec(1..40usize, 1..9),
        ) {
            let (pieces, rest) = split(wire, &garbage, &chunk_lens);
            let joined: Vec<u8> = pieces.into_iter().flat_map(|piece| piece.bytes).chain(rest).collect();
            prop_assert_eq!(joined, garbage);
        }

        #[test]
        fn the_gates_own_error_event_reads_back(wire in wires(), chunk_len in 1..200usize) {
            let event = wire.error_event(&Status::new(http::StatusCode::GONE, "too old"));
            let (pieces, _) = split(wire, &event, &[chunk_len]);
            let failure = pieces[0].event.clone().unwrap().failure.unwrap();
            prop_assert_eq!((failure.code, &*failure.message), (410, "too old"));
        }
    }

    #[test]
    fn an_event_without_end_is_refused_at_the_limit() {
        let mut splitter = Splitter::new(Wire::Http(Encoding::Json));
        splitter.push(&vec![b'x'; MAX_EVENT_BYTES]);
        assert!(splitter.next_piece().unwrap().is_none());
        splitter.push(b"x");
        assert_eq!(splitter.next_piece().unwrap_err(), Unsplittable::TooLarge);
    }
}
