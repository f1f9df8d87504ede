//! Targets with characters that Go accepts raw, and the `http` crate does not. `real::field` tries one with curl.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::sleep,
};

use super::PODS;
use crate::support::{
    frames::{self, END_HEADERS, END_STREAM, HEADERS, RST_STREAM, frame, literal},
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
    // The body of this request is sent only after the gate has refused the request.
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
    // With one worker, the gate discards the first body only after the second request has begun.
    config["workers"] = 1.into();
    let gate = Gate::start(&config).await;
    // A gate that falls behind may close the connection before the last request. That is safe, but shows nothing.
    for _ in 0..5 {
        let answers = pipeline_a_body_that_holds_a_request(&gate).await;
        let forwarded = Vec::from_iter(mock.echoed().iter().map(|echo| echo["target"].clone()));
        if !forwarded.is_empty() {
            assert_eq!(forwarded, [PODS]);
            let codes = Vec::from_iter(answers.split("HTTP/1.1 ").skip(1).map(|rest| &rest[..3]));
            assert_eq!(codes, ["400", "400", "200"], "{answers}");
            return;
        }
    }
    panic!("the request after the bodies never reached the shard");
}

/// Sends two POSTs that the gate refuses, and then a GET of `PODS`, on one connection. The second POST's body ends
/// with the text of a request. Returns all that comes back.
async fn pipeline_a_body_that_holds_a_request(gate: &Gate) -> String {
    let mut socket = gate.client.http1().connect().await.unwrap();
    let post = |len| format!("POST /api//refused HTTP/1.1\r\nHost: x\r\nContent-Length: {len}\r\n\r\n");
    // If the gate escaped the `<` in the end of this body, the body would grow by exactly the length of `inner`, which
    // would then be read as a request.
    let inner = "GET /smuggled0 HTTP/1.1\r\nHost: x\r\n\r\n";
    let last = format!("{}X /{} {inner}", "a".repeat(16 << 10), "<".repeat(inner.len() / 2));
    // The gate discards this much of a refused body. After one more read of 16 KiB, it leaves the rest to hyper.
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
    let mut answers = Vec::new();
    let _ = soon("the end", socket.read_to_end(&mut answers)).await;
    String::from_utf8_lossy(&answers).into()
}

#[tokio::test]
async fn a_pipelined_request_has_its_target_escaped_and_not_its_headers() {
    let (mock, _gate, client) = Mock::behind_gate().await;
    let mut socket = client.http1().connect().await.unwrap();
    let head = "HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer t\r\n";
    // The rest of the second request comes after the first answer, and begins like a request line.
    exchange(&mut socket, &format!("GET {PODS}?a>1 {head}\r\nGET {PODS}?b<2 {head}Note: "), r#""HTTP/2.0""#)
        .await;
    exchange(&mut socket, "SEE /<b>\r\n\r\n", r#""HTTP/2.0""#).await;
    let echoed = mock.echoed();
    assert_eq!(
        Vec::from_iter(echoed.iter().map(|echo| echo["target"].clone())),
        [format!("{PODS}?a%3E1"), format!("{PODS}?b%3C2")]
    );
    assert_eq!(echoed[1]["headers"]["note"][0], "SEE /<b>");
}

/// Reads HTTP/2 frames until a request has its answer. The gate must give up no stream and no connection meanwhile.
async fn await_answer(socket: &mut Socket) {
    const GOAWAY: u8 = 0x7;
    let mut header = [0; 9];
    while header[3] != HEADERS {
        soon("a frame", socket.read_exact(&mut header)).await.unwrap();
        assert!(
            ![GOAWAY, RST_STREAM].contains(&header[3]) && !header.starts_with(b"HTTP/"),
            "{}",
            header.escape_ascii()
        );
        socket.read_exact(&mut vec![0; u16::from_be_bytes([header[1], header[2]]).into()]).await.unwrap();
    }
}

#[tokio::test]
async fn a_target_that_fills_the_hpack_table_is_served_and_harms_no_other_request() {
    let (mock, _gate, client) = Mock::behind_gate().await;
    let mut socket = frames::open(&client).await.unwrap();
    let indexed = |name: &str, value: &str| [&[0x40], &literal(name, value)[1..]].concat();
    let entry = |age: u8| vec![0x80 | (62 + age)];
    // An entry takes 32 bytes beside its name and value. These two fill the table's 4,096 bytes exactly, so the filler
    // would drop out of a table in which the target had grown.
    let (target, filler) = ("/api?a>1", "f".repeat(4096 - 2 * 32 - ":path/api?a>1filler".len()));
    let requests = [
        (literal(":path", "/api"), indexed("filler", &filler)),
        (indexed(":path", target), entry(1)),
        (entry(0), entry(1)),
        // The gate cannot pass this target on, so it answers 400.
        (indexed(":path", "/api?a>1|2"), Vec::new()),
        (entry(1), Vec::new()),
    ];
    for ((path, header), stream) in requests.into_iter().zip((1..).step_by(2)) {
        // GET and https come from the static table.
        let block = [
            vec![0x82, 0x87],
            literal(":authority", "x"),
            path,
            header,
            literal("authorization", "Bearer t"),
        ];
        socket.write_all(&frame(HEADERS, END_HEADERS | END_STREAM, stream, &block.concat())).await.unwrap();
        socket.flush().await.unwrap();
        await_answer(&mut socket).await;
    }
    let echoed = mock.echoed();
    assert_eq!(
        Vec::from_iter(echoed.iter().map(|echo| echo["target"].clone())),
        ["/api", "/api?a%3E1", "/api?a%3E1", "/api?a%3E1"]
    );
    assert!(echoed[..3].iter().all(|echo| echo["headers"]["filler"][0] == filler));
}

#[tokio::test]
async fn the_http2_preface_may_arrive_in_pieces() {
    let (mock, _gate, client) = Mock::behind_gate().await;
    let sent = [
        frames::preface(),
        frame(HEADERS, END_HEADERS | END_STREAM, 1, &frames::request_head("GET", "/api?a>1")),
    ]
    .concat();
    let cuts = [1, 4, 5, 16, 18, 23, 24, 30];
    join_all(cuts.map(async |cut| {
        let mut socket = client.connect().await.unwrap();
        for piece in [&sent[..cut], &sent[cut..]] {
            socket.write_all(piece).await.unwrap();
            socket.flush().await.unwrap();
            // Nothing shows that the gate has read the first piece.
            sleep(Duration::from_millis(200)).await;
        }
        await_answer(&mut socket).await;
    }))
    .await;
    assert_eq!(
        Vec::from_iter(mock.echoed().iter().map(|echo| echo["target"].clone())),
        cuts.map(|_| "/api?a%3E1")
    );
}
