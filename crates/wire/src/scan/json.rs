//! The scanner for JSON. A custom resource's list has its `metadata` after its `items`, so most of the work is skipping
//! over those items.

use std::borrow::Cow;

use super::{MAX_TEXT_BYTES, Metadata, ResourceVersion, Shape};

#[derive(Clone, Copy, PartialEq)]
enum Position {
    Structure,
    InString,
    AfterBackslash,
    /// The metadata has ended.
    Done,
}

/// The role of the current member, in an object on the path to the metadata.
#[derive(Clone, Copy, PartialEq)]
enum Member {
    /// The member's key has not been read yet.
    Unknown,
    /// The next step of the path.
    Step,
    Name,
    Version,
    Other,
}

pub(super) struct Scanner {
    /// The keys that lead to the metadata.
    path: &'static [&'static str],
    /// How many objects and arrays are open.
    depth: usize,
    /// How many of the open objects, from the outside in, are on the path.
    followed: usize,
    position: Position,
    member: Member,
    /// The current string, if it is wanted. One byte past the limit marks it as too long.
    text: Vec<u8>,
}

impl Scanner {
    pub(super) fn new(shape: Shape) -> Self {
        let path: &[&str] = if shape == Shape::Event { &["object", "metadata"] } else { &["metadata"] };
        Self {
            path,
            depth: 0,
            followed: 0,
            position: Position::Structure,
            member: Member::Step,
            text: Vec::new(),
        }
    }

    pub(super) fn feed(&mut self, mut chunk: &[u8], found: &mut Metadata) {
        while let Some((&byte, rest)) = chunk.split_first() {
            if let Some(used) = chunk.first_chunk().and_then(|block| self.pass_over(block)) {
                chunk = &chunk[used..];
                continue;
            }
            chunk = match self.position {
                Position::Done => return,
                Position::Structure => {
                    self.structure(byte);
                    rest
                }
                Position::AfterBackslash => {
                    self.keep(&[b'\\', byte]);
                    self.position = Position::InString;
                    rest
                }
                Position::InString => {
                    let Some(end) = memchr::memchr2(b'"', b'\\', chunk) else { return self.keep(chunk) };
                    self.keep(&chunk[..end]);
                    match chunk[end] {
                        b'"' => self.end_string(found),
                        _ => self.position = Position::AfterBackslash,
                    }
                    &chunk[end + 1..]
                }
            };
        }
    }

    /// Skips values off the path to the metadata, 64 bytes at a time, using masks with a bit for each byte. Stops on
    /// returning to the path, and returns the bytes consumed. `None` means that the caller must read the next byte.
    fn pass_over(&mut self, block: &[u8; 64]) -> Option<usize> {
        if self.is_on_path() || self.position == Position::AfterBackslash || block[63] == b'\\' {
            return None;
        }
        let backslashes = bits(block, |byte| byte == b'\\');
        let escaped = each_bit(backslashes).fold(0, |escaped, bit| escaped | (bit & !escaped) << 1);
        let quotes = bits(block, |byte| byte == b'"') & !escaped;
        // A byte is in a string if the number of quotes up to it is odd.
        let odd = [1, 2, 4, 8, 16, 32].iter().fold(quotes, |odd, shift| odd ^ odd << shift);
        let structure = if self.position == Position::InString { odd } else { !odd };
        if backslashes & structure != 0 {
            return None;
        }
        let opening = bits(block, |byte| byte | 0x20 == b'{');
        let closing = bits(block, |byte| byte | 0x20 == b'}');
        for bit in each_bit((opening | closing) & structure) {
            self.depth = if opening & bit != 0 { self.depth + 1 } else { self.depth - 1 };
            if self.is_on_path() {
                self.position = Position::Structure;
                return Some(bit.trailing_zeros() as usize + 1);
            }
        }
        self.position = if structure >> 63 == 1 { Position::Structure } else { Position::InString };
        Some(block.len())
    }

    fn is_on_path(&self) -> bool {
        self.depth == self.followed
    }

    fn structure(&mut self, byte: u8) {
        match byte {
            b'"' => self.position = Position::InString,
            b'{' if self.is_on_path() && self.member == Member::Step => {
                self.member = Member::Unknown;
                self.followed = self.depth + 1;
                self.depth += 1;
            }
            b'{' | b'[' => self.depth += 1,
            // Keys are unique, so once an object on the path closes, no metadata can follow.
            b'}' | b']' if self.is_on_path() => self.position = Position::Done,
            b'}' | b']' => self.depth -= 1,
            b',' if self.is_on_path() => self.member = Member::Unknown,
            _ => {}
        }
    }

    fn wants_string(&self) -> bool {
        self.is_on_path() && matches!(self.member, Member::Unknown | Member::Name | Member::Version)
    }

    fn keep(&mut self, bytes: &[u8]) {
        if self.wants_string() {
            let room = MAX_TEXT_BYTES + 1 - self.text.len();
            self.text.extend_from_slice(&bytes[..bytes.len().min(room)]);
        }
    }

    fn end_string(&mut self, found: &mut Metadata) {
        self.position = Position::Structure;
        if !self.wants_string() {
            return;
        }
        let text = unescape(&self.text);
        match (self.member, text.as_deref()) {
            (Member::Name, name) => found.name = name.map(Into::into),
            (Member::Version, version) => found.version = version.and_then(ResourceVersion::specific),
            (_, key) => {
                self.member = match (self.followed.checked_sub(1).and_then(|step| self.path.get(step)), key) {
                    (Some(step), Some(key)) if *step == key => Member::Step,
                    (None, Some("name")) => Member::Name,
                    (None, Some("resourceVersion")) => Member::Version,
                    _ => Member::Other,
                }
            }
        }
        self.text.clear();
    }
}

/// A mask with a bit set for each wanted byte; the first byte is the lowest bit. The compiler vectorizes this.
fn bits(block: &[u8; 64], is_wanted: impl Fn(u8) -> bool) -> u64 {
    let flags = block.map(|byte| u8::from(is_wanted(byte)));
    // The multiplication gathers the lowest bit of each of the eight bytes in the product's highest byte.
    let gather = |eight: &[u8; 8]| u64::from_le_bytes(*eight).wrapping_mul(0x0102_0408_1020_4080) >> 56;
    flags.as_chunks().0.iter().rev().fold(0, |bits, eight| bits << 8 | gather(eight))
}

fn each_bit(mut bits: u64) -> impl Iterator<Item = u64> {
    std::iter::from_fn(move || {
        let lowest = bits & bits.wrapping_neg();
        bits ^= lowest;
        (lowest != 0).then_some(lowest)
    })
}

fn unescape(raw: &[u8]) -> Option<Cow<'_, str>> {
    let text = std::str::from_utf8(raw).ok().filter(|text| text.len() <= MAX_TEXT_BYTES)?;
    if text.contains('\\') {
        serde_json::from_str(&format!("\"{text}\"")).map(Cow::Owned).ok()
    } else {
        Some(text.into())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn blocks_lead_where_single_bytes_do(
            pieces in prop::collection::vec(
                prop_oneof![20 => r#""([a{}\[\]]|\\["\\n]){0,9}""#, 20 => r"[{}\[\],;=]", 1 => r#"[\\"]"#],
                0..120,
            ),
            chunk_len in 64..200usize,
        ) {
            let text = format!(r#"{{"items":[[[{}"#, pieces.concat());
            let end = |chunk_len| {
                let mut scanner = Scanner::new(Shape::List);
                text.as_bytes().chunks(chunk_len).for_each(|chunk| scanner.feed(chunk, &mut Metadata::default()));
                (scanner.depth, scanner.position as u8)
            };
            prop_assert_eq!(end(chunk_len), end(1));
        }
    }
}
