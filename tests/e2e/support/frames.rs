//! HTTP/2 frames by hand, for what no client library would send.

use tokio::io::AsyncWriteExt;

use super::http::{Client, Socket};

pub(crate) const HEADERS: u8 = 0x1;
pub(crate) const RST_STREAM: u8 = 0x3;
pub(crate) const CONTINUATION: u8 = 0x9;
pub(crate) const END_STREAM: u8 = 0x1;
pub(crate) const END_HEADERS: u8 = 0x4;

pub(crate) fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// One header, neither indexed nor compressed.
pub(crate) fn literal(name: &str, value: &str) -> Vec<u8> {
    let mut bytes = vec![0];
    for text in [name, value] {
        let mut rest = text.len();
        if rest >= 127 {
            bytes.push(127);
            rest -= 127;
            while rest >= 128 {
                bytes.push(rest as u8 | 0x80);
                rest >>= 7;
            }
        }
        bytes.push(rest as u8);
        bytes.extend(text.bytes());
    }
    bytes
}

pub(crate) fn request_head(method: &str, path: &str) -> Vec<u8> {
    let pseudo = [(":method", method), (":scheme", "https"), (":authority", "localhost"), (":path", path)];
    pseudo
        .into_iter()
        .chain([("authorization", "Bearer t")])
        .flat_map(|(name, value)| literal(name, value))
        .collect()
}

/// The client's connection preface, with an empty SETTINGS frame.
pub(crate) fn preface() -> Vec<u8> {
    [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".as_slice(), &frame(4, 0, 0, &[])].concat()
}

/// A connection that has sent its preface.
pub(crate) async fn open(client: &Client) -> std::io::Result<Socket> {
    let mut socket = client.connect().await?;
    socket.write_all(&preface()).await?;
    socket.flush().await?;
    Ok(socket)
}
