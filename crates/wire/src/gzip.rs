//! A compressed watch as an API server sends it: a gzip member for each flush, which holds whole events.
//!
//! To end such a watch, [`GzipWatch`] does not decompress it. If it misjudges where a member ends, the client gets a gzip
//! error. To carry the watch across a move, the gate must read it, through an [`Inflater`].

use std::io::Write;

use bytes::Bytes;
use flate2::{Compression, Decompress, FlushDecompress, write::GzEncoder};
use http::{HeaderMap, header::CONTENT_ENCODING};

use crate::{Status, watch::Encoding};

/// The start of a gzip header that has no file name and no modification time.
const MEMBER_START: [u8; 8] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0];

const HEADER_BYTES: usize = 10;
const TRAILER_BYTES: usize = 8;

pub struct GzipWatch {
    encoding: Encoding,
    last_byte: u8,
}

impl GzipWatch {
    pub fn of_response(headers: &HeaderMap) -> Option<Self> {
        headers.get(CONTENT_ENCODING).filter(|coding| *coding == "gzip")?;
        Some(Self { encoding: Encoding::of_content(headers)?, last_byte: 0 })
    }

    pub fn note(&mut self, chunk: &[u8]) {
        self.last_byte = chunk.last().copied().unwrap_or(self.last_byte);
    }

    /// Where the next member begins in `chunk`.
    pub fn next_member(chunk: &[u8]) -> Option<usize> {
        memchr::memmem::find(chunk, &MEMBER_START)
    }

    /// Whether the chunk ends with a flush within a member, as from a proxy that compresses the watch as one stream.
    pub fn ends_within_member(chunk: &[u8]) -> bool {
        chunk.ends_with(&[0, 0, 0xff, 0xff])
    }

    /// A member ends with its uncompressed size in four little-endian bytes, of which the last is 0 below 16 MiB.
    pub fn may_be_between_members(&self) -> bool {
        self.last_byte == 0
    }

    /// A member with one event that reports `status`.
    pub fn error_member(&self, status: &Status) -> Bytes {
        member(&self.encoding.error_event(status))
    }
}

/// Compresses `content` as one member.
pub fn member(content: &[u8]) -> Bytes {
    let mut member = GzEncoder::new(Vec::new(), Compression::fast());
    member.write_all(content).and_then(|()| member.finish()).expect("a Vec takes any bytes").into()
}

/// Decompresses members, and knows exactly where each ends, which flate2's gzip readers learn only from the next byte.
pub(crate) enum Inflater {
    /// Holds the number of bytes read, as `Trailer` does.
    Header(usize),
    Data(Decompress),
    Trailer(usize),
    /// The stream is damaged, or has a header with optional fields.
    Lost,
}

impl Default for Inflater {
    fn default() -> Self {
        Self::Header(0)
    }
}

impl Inflater {
    pub(crate) fn is_between_members(&self) -> bool {
        matches!(self, Self::Header(0))
    }

    /// Reads `chunk` at most to the end of a member, and returns how many bytes that was.
    pub(crate) fn advance(&mut self, chunk: &[u8], mut sink: impl FnMut(&[u8])) -> usize {
        let mut used = 0;
        while let Some(byte) = chunk.get(used) {
            let (step, next) = match self {
                Self::Header(read) if MEMBER_START[..4].get(*read).is_some_and(|due| due != byte) => {
                    (1, Self::Lost)
                }
                Self::Header(read) if *read + 1 == HEADER_BYTES => (1, Self::Data(Decompress::new(false))),
                Self::Header(read) => (1, Self::Header(*read + 1)),
                Self::Data(stream) => match inflate(stream, &chunk[used..], &mut sink) {
                    Ok(Some(step)) => (step, Self::Trailer(0)),
                    Ok(None) => return chunk.len(),
                    Err(_) => (0, Self::Lost),
                },
                Self::Trailer(read) if *read + 1 == TRAILER_BYTES => (1, Self::default()),
                Self::Trailer(read) => (1, Self::Trailer(*read + 1)),
                Self::Lost => return chunk.len(),
            };
            used += step;
            *self = next;
            if self.is_between_members() {
                break;
            }
        }
        used
    }
}

/// If the compressed data ends within `input`, returns how many bytes of that belong to it.
fn inflate(
    stream: &mut Decompress,
    input: &[u8],
    sink: &mut impl FnMut(&[u8]),
) -> Result<Option<usize>, flate2::DecompressError> {
    let mut output = [0; 8 << 10];
    let mut used = 0;
    loop {
        let read_before = stream.total_in();
        let written_before = stream.total_out();
        let status = stream.decompress(&input[used..], &mut output, FlushDecompress::None)?;
        let read = (stream.total_in() - read_before) as usize;
        let written = (stream.total_out() - written_before) as usize;
        used += read;
        sink(&output[..written]);
        match status {
            flate2::Status::StreamEnd => return Ok(Some(used)),
            _ if read == 0 && written == 0 => return Ok(None),
            _ => {}
        }
    }
}
