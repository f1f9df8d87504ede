//! Answers `exec` as if the command had succeeded and printed nothing.
//!
//! An API server speaks SPDY/3 to a kubelet. The caller opens a stream for each of the command's outputs and one for its
//! failure, so it is enough to accept each stream and end it. That needs no header to be read or written.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy, sink};

/// The first four bytes of a control frame: the version, and the frame's type.
const OPEN_STREAM: u32 = 0x8003_0001;
const ACCEPT_STREAM: u32 = 0x8003_0002;
const PING: u32 = 0x8003_0006;
/// The flag that ends a stream, in a frame's second four bytes. The rest of those is its length.
const LAST_FRAME: u32 = 0x0100_0000;
const LENGTH: u32 = 0x00ff_ffff;
/// All of a connection's headers are one zlib stream, which begins so.
const ZLIB_HEADER: [u8; 2] = [0x78, 0x01];
/// The count zero in an uncompressed block, and the empty block that flushes it.
const NO_HEADERS: [u8; 14] = [0, 4, 0, 0xfb, 0xff, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff];

/// Serves an upgraded connection until the caller closes it.
pub(super) async fn serve(mut connection: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
    let mut beginning = &ZLIB_HEADER[..];
    loop {
        let kind = connection.read_u32().await?;
        let mut length = connection.read_u32().await? & LENGTH;
        if matches!(kind, OPEN_STREAM | PING) && length >= 4 {
            let id = connection.read_u32().await?;
            length -= 4;
            let words = |words: &[u32]| Vec::from_iter(words.iter().flat_map(|word| word.to_be_bytes()));
            let answer = if kind == PING {
                words(&[PING, 4, id])
            } else {
                let headers = [std::mem::take(&mut beginning), &NO_HEADERS].concat();
                [words(&[ACCEPT_STREAM, 4 + headers.len() as u32, id]), headers, words(&[id, LAST_FRAME])]
                    .concat()
            };
            connection.write_all(&answer).await?;
            connection.flush().await?;
        }
        copy(&mut (&mut connection).take(length.into()), &mut sink()).await?;
    }
}
