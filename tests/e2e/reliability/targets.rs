//! Targets with characters that Go accepts raw, and the `http` crate does not. `real::field` has curl's.

use std::time::Duration;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::sleep,
};

use super::PODS;
use crate::support::{
    frames::{self, END_HEADERS, END_STREAM, HEADERS, frame, literal},
    gate::{Gate, config},
    http::Socket,
    mock::Mock,
    soon,
};

async fn exchange(socket: &mut Socket, request: &str, answer: &str) {
    socket.write_all(request.as_bytes()).await.unwrap();
    socket.flush().await.unwrap();
    let mut received = Vec::new();
    while !String::from_utf8_lossy(&received).contains(answer) {
        assert_ne!(soon(answer, socket.read_buf(&mut received)).await.unwrap(), 0, "{received:?}");
    }
}

#[tokio::test]
async fn each_target_on_a_connection_is_escaped_and_no_body_is() {
    let (mock, gate, client) = Mock::behind_gate().await;
    gate.close("closed").await;
    let mut socket = client.http1().connect().await.unwrap();
    let (head, body) = ("HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer t\r\n", "GET /<> HTTP/1.1\r\n\r\n");
    let post = format!("{head}Content-Length: {}\r\n", body.len());
    exchange(&mut socket, &format!("POST {PODS}?a>1 {post}Expect: 100-continue\r\n\r\n"), " 100 ").await;
    exchange(&mut socket, body, r#""HTTP/2.0""#).await;
    exchange(&mut socket, &format!("GET {PODS}?b<2 {head}\r\n"), r#""HTTP/2.0""#).await;
    // This body comes after its answer.
    exchange(&mut socket, &format!("POST /clusters/closed/api {post}\r\n"), r#""code":503}"#).await;
    exchange(&mut socket, &format!("{body}GET {PODS} {head}\r\n"), r#""HTTP/2.0""#).await;
    let seen = mock
        .echoed()
        .into_iter()
        .map(|echo| ["method", "target", "body"].map(|key| echo[key].as_str().unwrap().to_owned()).join(" "));
    let seen = Vec::from_iter(seen.filter(|request| !request.contains("selfsubjectreviews")));
    assert_eq!(
        seen,
        [format!("POST {PODS}?a%3E1 {body}"), format!("GET {PODS}?b%3C2 "), format!("GET {PODS} ")]
    );
}

#[tokio::test]
async fn the_end_of_a_body_after_a_pipelined_one_is_not_taken_for_a_request() {
    let mock = Mock::start("a").await;
    let mut config = config("kcp", &[&mock.url]);
    // So that the first body ends after the second request has begun.
    config["workers"] = 1.into();
    let gate = Gate::start(&config).await;
    let mut socket = gate.client.http1().connect().await.unwrap();
    let post = |len| format!("POST /api//refused HTTP/1.1\r\nHost: x\r\nContent-Length: {len}\r\n\r\n");
    // Escaped, it would grow by just the length of the request in it.
    let inner = "GET /smuggled0 HTTP/1.1\r\nHost: x\r\n\r\n";
    let last = format!("{}X /{} {inner}", "a".repeat(16 << 10), "<".repeat(inner.len() / 2));
    // The gate discards this much. After one more piece it leaves the rest to hyper.
    let discarded = "a".repeat(4 << 20);
    for part in [format!("{}ab{}", post(2), post(discarded.len() + last.len())), discarded] {
        socket.write_all(part.as_bytes()).await.unwrap();
        socket.flush().await.unwrap();
        sleep(Duration::from_millis(800)).await;
    }
    gate.process.signal("STOP");
    socket
        .write_all(format!("{last}GET {PODS} HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n").as_bytes())
        .await
        .unwrap();
    socket.flush().await.unwrap();
    gate.process.signal("CONT");
    let _ = soon("the end", socket.read_to_end(&mut Vec::new())).await;
    assert_eq!(mock.echoed().iter().find(|echo| echo["target"] != PODS), None);
}

#[tokio::test]
async fn a_target_that_is_indexed_is_served_and_its_connection_then_replaced() {
    const GOAWAY: u8 = 0x7;
    let (mock, _gate, client) = Mock::behind_gate().await;
    let mut socket = frames::open(&client).await.unwrap();
    // GET and https from the static table, and a path for the dynamic one. The second request refers to that.
    let path = [b"\x44\x08".as_slice(), b"/api?a>1"].concat();
    let heads = [(1, path), (3, vec![0x80 | 62])].map(|(stream, path)| {
        let block =
            [vec![0x82, 0x87], literal(":authority", "x"), path, literal("authorization", "Bearer t")];
        frame(HEADERS, END_HEADERS | END_STREAM, stream, &block.concat())
    });
    socket.write_all(&heads.concat()).await.unwrap();
    socket.flush().await.unwrap();
    let (mut kinds, mut header) = (Vec::new(), [0; 9]);
    while !kinds.contains(&GOAWAY) || kinds.iter().filter(|kind| **kind == HEADERS).count() < 2 {
        soon("a frame", socket.read_exact(&mut header)).await.unwrap();
        socket.read_exact(&mut vec![0; u16::from_be_bytes([header[1], header[2]]).into()]).await.unwrap();
        kinds.push(header[3]);
    }
    assert_eq!(Vec::from_iter(mock.echoed().iter().map(|echo| echo["target"].clone())), ["/api?a%3E1"; 2]);
}
