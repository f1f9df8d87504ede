//! The scanner for protobuf. It descends into nested messages along a fixed path of field numbers, and never back out.

use super::{MAX_TEXT_BYTES, Metadata, ResourceVersion, Shape};

/// One step into a nested message: the field's number, and how many bytes of its content precede the message.
struct Step {
    field: u64,
    prefix: u64,
}

/// The size of `k8s\0` before an envelope, and of the length before an event.
const PREFIX: u64 = 4;

/// The fields that lead from a WatchEvent to the metadata: `object`, its `raw`, the envelope's `raw`, and `metadata`.
const PATH: [Step; 4] = [
    Step { field: 2, prefix: 0 },
    Step { field: 1, prefix: PREFIX },
    Step { field: 2, prefix: 0 },
    Step { field: 1, prefix: 0 },
];

#[derive(Clone, Copy)]
enum Position {
    Tag,
    /// In the value of a varint field.
    Number,
    Length {
        field: u64,
    },
    Skipping(u64),
    Text {
        field: u64,
        remaining: u64,
    },
    Done,
}

pub(super) struct Scanner {
    /// The remaining steps to the metadata.
    path: &'static [Step],
    name_field: Option<u64>,
    version_field: u64,
    /// How many bytes are left of the innermost message that has been entered.
    remaining: u64,
    position: Position,
    varint: u64,
    varint_bits: u32,
    text: Vec<u8>,
}

impl Scanner {
    pub(super) fn new(shape: Shape) -> Self {
        let path = if shape == Shape::Event { &PATH[..] } else { &PATH[2..] };
        // ListMeta and ObjectMeta number their fields differently.
        let (name_field, version_field) = if shape == Shape::List { (None, 2) } else { (Some(1), 6) };
        let position = Position::Skipping(PREFIX);
        Self {
            path,
            name_field,
            version_field,
            remaining: u64::MAX,
            position,
            varint: 0,
            varint_bits: 0,
            text: Vec::new(),
        }
    }

    pub(super) fn feed(&mut self, mut chunk: &[u8], found: &mut Metadata) {
        while !chunk.is_empty() && self.remaining > 0 {
            let wanted = match self.position {
                Position::Done => return,
                Position::Skipping(remaining) | Position::Text { remaining, .. } => remaining,
                _ => 1,
            };
            let count = wanted.min(self.remaining).min(chunk.len() as u64);
            let (taken, rest) = chunk.split_at(count as usize);
            chunk = rest;
            self.remaining -= count;
            self.position = match self.position {
                Position::Skipping(_) if count == wanted => Position::Tag,
                Position::Skipping(_) => Position::Skipping(wanted - count),
                Position::Text { field, .. } => self.text(field, taken, wanted - count, found),
                _ => self.varint(taken[0]),
            };
        }
    }

    fn text(&mut self, field: u64, bytes: &[u8], remaining: u64, found: &mut Metadata) -> Position {
        self.text.extend_from_slice(bytes);
        if remaining > 0 {
            return Position::Text { field, remaining };
        }
        let text = std::str::from_utf8(&self.text).ok();
        if field == self.version_field {
            found.version = text.and_then(ResourceVersion::specific);
        } else {
            found.name = text.map(Into::into);
        }
        self.text.clear();
        Position::Tag
    }

    fn varint(&mut self, byte: u8) -> Position {
        let Some(bits) = u64::from(byte & 0x7f).checked_shl(self.varint_bits) else { return Position::Done };
        self.varint |= bits;
        self.varint_bits += 7;
        if byte & 0x80 != 0 {
            return self.position;
        }
        let value = std::mem::take(&mut self.varint);
        self.varint_bits = 0;
        match (self.position, value & 7) {
            (Position::Tag, 0) => Position::Number,
            (Position::Tag, 1) => Position::Skipping(8),
            (Position::Tag, 2) => Position::Length { field: value >> 3 },
            (Position::Tag, 5) => Position::Skipping(4),
            (Position::Tag, _) => Position::Done,
            (Position::Length { field }, _) => self.begin(field, value),
            _ => Position::Tag,
        }
    }

    /// Decides whether to enter, read or skip the content of a length-delimited field.
    fn begin(&mut self, field: u64, length: u64) -> Position {
        let is_wanted = field == self.version_field || Some(field) == self.name_field;
        match self.path {
            [step, rest @ ..] if step.field == field => {
                self.path = rest;
                self.remaining = length.min(self.remaining);
                Position::Skipping(step.prefix)
            }
            [] if is_wanted && length <= MAX_TEXT_BYTES as u64 => Position::Text { field, remaining: length },
            _ => Position::Skipping(length),
        }
    }
}
