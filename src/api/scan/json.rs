//! The scanner for JSON. A custom resource's list has its `metadata` after its `items`, so most of the
//! work is passing over them.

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

/// What the current member of an object on the path is.
#[derive(Clone, Copy, PartialEq)]
enum Member {
    /// Its key comes next.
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
    /// How many of those, from the outside in, are on the path.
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

    fn is_on_path(&self) -> bool {
        self.depth == self.followed
    }

    fn structure(&mut self, byte: u8) {
        match byte {
            b'"' => self.position = Position::InString,
            b'{' if self.is_on_path() && self.member == Member::Step => {
                (self.depth, self.followed, self.member) = (self.depth + 1, self.depth + 1, Member::Unknown);
            }
            b'{' | b'[' => self.depth += 1,
            // A key occurs once, so there is nothing to find after an object on the path.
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

fn unescape(raw: &[u8]) -> Option<Cow<'_, str>> {
    let text = std::str::from_utf8(raw).ok().filter(|text| text.len() <= MAX_TEXT_BYTES)?;
    if text.contains('\\') {
        serde_json::from_str(&format!("\"{text}\"")).map(Cow::Owned).ok()
    } else {
        Some(text.into())
    }
}
