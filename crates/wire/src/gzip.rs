//! A compressed watch as an API server sends it: a gzip member for each flush, which holds whole events.
//!
//! The gate does not decompress the stream. If it misjudges where a member ends, the client gets a gzip error.

use std::io::Write;

use bytes::Bytes;
use flate2::{Compression, write::GzEncoder};
use http::{HeaderMap, header::CONTENT_ENCODING};

use crate::{Status, watch::Encoding};

/// The start of a gzip header that has no file name and no modification time.
const MEMBER_START: [u8; 8] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0];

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
        let mut member = GzEncoder::new(Vec::new(), Compression::fast());
        member
            .write_all(&self.encoding.error_event(status))
            .and_then(|()| member.finish())
            .expect("a Vec takes any bytes")
            .into()
    }
}
