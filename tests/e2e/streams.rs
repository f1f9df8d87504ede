//! How open streams end, in the situations that a real server does not produce on demand.

use axum::body::Body;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::{
    http::{End, PROTOBUF, Reply},
    mock::{JSON, Mock},
    soon,
};

const WATCH: &str = "/clusters/team/api/v1/pods?watch=1";

#[tokio::test]
async fn a_watch_in_the_middle_of_an_event_finishes_it_first() {
    let (mock, gate, client) = Mock::behind_gate().await;
    let (mut json, json_feed) = mock.open(&client, WATCH, JSON).await;
    let (mut proto, proto_feed) = mock.open(&client, WATCH, &[("content-type", PROTOBUF)]).await;
    json_feed.send("{\"n\":").await;
    proto_feed.send("\0\0").await;
    json.bytes(5).await.unwrap();
    proto.bytes(2).await.unwrap();
    gate.close("team").await;
    json_feed.send("1}\n{\"n\":2}\n").await;
    proto_feed.send("\0\x03a\nc\0\0\0\x01z").await;

    assert_eq!(json.bytes(3).await.unwrap(), "1}\n");
    json.assert_expires().await;
    assert_eq!(proto.bytes(5).await.unwrap(), "\0\x03a\nc");
    assert!(proto.frame().await.unwrap().starts_with(b"\n\x05ERROR"));
    assert_eq!(proto.frame().await, Err(End::Clean));
}

#[tokio::test]
async fn a_compressed_watch_ends_with_its_410_between_two_members() {
    let member = |event: &str| {
        let mut member = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        std::io::Write::write_all(&mut member, event.as_bytes()).unwrap();
        member.finish().unwrap()
    };
    let (mock, gate, client) = Mock::behind_gate().await;
    let headers = [JSON[0], ("content-encoding", "gzip")];
    let (mut idle, mut busy) =
        (mock.open(&client, WATCH, &headers).await, mock.open(&client, WATCH, &headers).await);
    let (first, second) = (member("{\"n\":1}\n"), member("{\"n\":2}\n"));
    idle.1.send(first.clone()).await;
    busy.1.send(first[..12].to_vec()).await;
    let begun = [idle.0.bytes(1).await.unwrap(), busy.0.bytes(1).await.unwrap()];
    gate.close("team").await;
    busy.1.send([&first[12..], &second].concat()).await;
    for (begun, stream) in begun.into_iter().zip([idle.0, busy.0]) {
        let (rest, end) = stream.rest().await;
        let text =
            std::io::read_to_string(flate2::read::MultiGzDecoder::new(&*[begun, rest].concat())).unwrap();
        let events =
            Vec::from_iter(text.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()));
        assert_eq!(
            (end, events.len(), &events[0]["n"], &events[1]["object"]["code"]),
            (End::Clean, 2, &1.into(), &410.into())
        );
    }
}

#[tokio::test]
async fn streams_that_cannot_take_an_event_are_cut() {
    let (mock, gate, client) = Mock::behind_gate().await;
    let mut gzip = mock.open(&client, WATCH, &[JSON[0], ("content-encoding", "gzip")]).await;
    let log =
        mock.open(&client.http1(), "/clusters/team/api/v1/namespaces/n/pods/p/log?follow=1", JSON).await;
    let mut unfinished = mock.open(&client, WATCH, JSON).await;
    let mut unread = mock.open(&client, WATCH, JSON).await;
    // A flush within a member.
    gzip.1.send(&b"\x1f\x8b\x08\0\0\0\0\0\0\xff\0\0\0\xff\xff"[..]).await;
    unfinished.1.send("{").await;
    unread.1.send(vec![b' '; 8 << 20]).await;
    for stream in [&mut gzip.0, &mut unfinished.0, &mut unread.0] {
        stream.bytes(1).await.unwrap();
    }
    gate.close("team").await;
    for (stream, feed) in [gzip, log, unfinished, unread] {
        feed.released().await;
        assert_eq!(stream.rest().await.1, End::Cut);
    }
}

#[tokio::test]
async fn a_tunnel_is_cut_at_both_ends_and_only_its_clusters() {
    let (mock, gate, client) = Mock::behind_gate().await;
    let client = client.upgrading("SPDY/3.1").header("manual", "1");
    let open = async |cluster, subresource| {
        let target = format!("/clusters/{cluster}/api/v1/namespaces/n/pods/p/{subresource}");
        tokio::join!(client.tunnel("POST", &target), async {
            mock.next_call().await.switch_protocols().await
        })
    };
    // The gate does not know the subresource `console`, and takes it for an ordinary write until the 101.
    let (mut exec, mut custom) = (open("team", "exec").await, open("team", "console").await);
    let mut bystander = open("other", "exec").await;
    for (near, far) in [&mut exec, &mut custom] {
        near.write_u8(7).await.unwrap();
        assert_eq!(soon("a byte", far.read_u8()).await.unwrap(), 7);
    }
    gate.close("team").await;
    for mut end in [exec.0, exec.1, custom.0, custom.1] {
        assert!(!matches!(soon("the cut", end.read(&mut [0])).await, Ok(1)));
    }
    bystander.0.write_u8(7).await.unwrap();
    assert_eq!(soon("a byte", bystander.1.read_u8()).await.unwrap(), 7);
}

#[tokio::test]
async fn a_watch_that_still_waits_for_the_shard_is_expired_too() {
    let (mock, gate, client) = Mock::behind_gate().await;
    let client = client.header("manual", "1");
    let (response, mut call) = tokio::join!(client.begin("GET", WATCH, Body::empty()), async {
        let call = mock.next_call().await;
        gate.close("team").await;
        call
    });
    assert_eq!(Reply::read(response.unwrap()).await.ok()["object"]["code"], 410);
    soon("the shard's release", call.reply.closed()).await;
}

#[tokio::test]
async fn a_path_that_the_migration_declares_finds_watches_opened_before() {
    let (mock, gate, client) = Mock::behind_gate().await;
    let (by_path, _feed) = mock.open(&client, "/clusters/root:late/api/v1/pods?watch=1", JSON).await;
    let (mut wildcard, feed) = mock.open(&client, "/clusters/*/api/v1/pods?watch=1", JSON).await;
    gate.try_close("xyz", json!({"paths": ["root:late"]})).await.ok();
    by_path.assert_expires().await;
    feed.send("{}\n").await;
    assert_eq!(wildcard.event().await, Ok(json!({})));
}
