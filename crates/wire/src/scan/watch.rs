//! Finds the type and the version of each event in an HTTP watch as it streams by.

use super::{Scanner, Shape};
use crate::{
    ResourceVersion,
    event::EventType,
    gzip::Inflater,
    watch::{Encoding, Framer},
};

/// Enough of an event's start to hold its type, which an API server writes first.
const HEAD_BYTES: usize = 20;

/// An event that has passed whole.
#[derive(Clone, Debug, PartialEq)]
pub struct SeenEvent {
    /// `None` if the event does not begin with a known type.
    pub kind: Option<EventType>,
    pub version: Option<ResourceVersion>,
}

/// Between two events it holds nothing on the heap, because a gate has one for each open watch.
pub struct WatchScanner {
    events: EventScanner,
    inflater: Option<Box<Inflater>>,
}

struct EventScanner {
    framer: Framer,
    unfinished: Option<Box<UnfinishedEvent>>,
}

struct UnfinishedEvent {
    scanner: Scanner,
    head: [u8; HEAD_BYTES],
    head_len: usize,
}

impl WatchScanner {
    pub fn new(encoding: Encoding) -> Self {
        Self { events: EventScanner { framer: Framer::new(encoding), unfinished: None }, inflater: None }
    }

    /// For a watch with `Content-Encoding: gzip`.
    pub fn gzip(encoding: Encoding) -> Self {
        Self { inflater: Some(Box::default()), ..Self::new(encoding) }
    }

    pub fn encoding(&self) -> Encoding {
        self.events.framer.encoding()
    }

    pub fn is_gzip(&self) -> bool {
        self.inflater.is_some()
    }

    /// Whether other events could follow here. A compressed watch must also be between two gzip members.
    pub fn is_between_events(&self) -> bool {
        self.events.framer.is_between_events()
            && self.inflater.as_ref().is_none_or(|inflater| inflater.is_between_members())
    }

    /// Reads `chunk` at most to the end of an event or of a gzip member, and returns how many bytes that was.
    pub fn advance(&mut self, chunk: &[u8], on_event: &mut impl FnMut(SeenEvent)) -> usize {
        let Some(inflater) = &mut self.inflater else { return self.events.advance(chunk, on_event) };
        inflater.advance(chunk, |mut inflated| {
            while !inflated.is_empty() {
                inflated = &inflated[self.events.advance(inflated, on_event)..];
            }
        })
    }

    /// The version of the last event that ends in this chunk, ignoring events without a version.
    pub fn feed(&mut self, mut chunk: &[u8]) -> Option<ResourceVersion> {
        let mut last = None;
        while !chunk.is_empty() {
            chunk = &chunk[self.advance(chunk, &mut |event| last = event.version.or(last.take()))..];
        }
        last
    }
}

impl EventScanner {
    fn advance(&mut self, chunk: &[u8], on_event: &mut impl FnMut(SeenEvent)) -> usize {
        let encoding = self.framer.encoding();
        let piece = &chunk[..self.framer.advance(chunk)];
        let mut event = match self.unfinished.take() {
            Some(event) => *event,
            None => {
                UnfinishedEvent { scanner: Scanner::new(encoding, Shape::Event), head: [0; _], head_len: 0 }
            }
        };
        let head = &piece[..piece.len().min(HEAD_BYTES - event.head_len)];
        event.head[event.head_len..][..head.len()].copy_from_slice(head);
        event.head_len += head.len();
        event.scanner.feed(piece);
        match self.framer.is_between_events() {
            true => on_event(SeenEvent {
                kind: type_in(encoding, &event.head),
                version: event.scanner.found.version,
            }),
            false => self.unfinished = Some(event.into()),
        }
        piece.len()
    }
}

fn type_in(encoding: Encoding, head: &[u8; HEAD_BYTES]) -> Option<EventType> {
    let name = match encoding {
        Encoding::Json => head.strip_prefix(br#"{"type":""#)?,
        // After the event's length come the tag of field 1, and that field's length.
        Encoding::Protobuf => &head[4..].strip_prefix(b"\n")?[1..],
    };
    EventType::ALL.into_iter().find(|kind| name.starts_with(kind.as_str().as_bytes()))
}
