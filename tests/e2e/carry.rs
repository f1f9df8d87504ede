//! Watches across a finish with a handover, against shards that hold back, compress or refuse on demand.

use std::io::{Read, Write};

use serde_json::{Value, json};

use crate::support::{
    assert_contains,
    gate::{Gate, config},
    http::{Client, End, Stream},
    mock::{Call, Feed, JSON, Mock},
    pki::{USERS, subject},
    until,
};

const PODS: &str = "/clusters/team/api/v1/namespaces/n/pods?watch=1&labelSelector=a%3Db";
/// The last change of a Pod, the origin's last copied revision, the floor, and the destination's revision after the copy.
const LAST_CHANGE: u64 = 20;
const COPIED: u64 = 30;
const FLOOR: u64 = 100;
const ARRIVED: u64 = 150;

struct Site {
    a: Mock,
    b: Mock,
    gate: Gate,
    client: Client,
}

fn event(kind: &str, version: u64) -> String {
    format!("{{\"type\":\"{kind}\",\"object\":{{\"metadata\":{{\"resourceVersion\":\"{version}\"}}}}}}\n")
}

fn from(version: u64) -> String {
    format!("{PODS}&resourceVersion={version}")
}

async fn assert_next(watch: &mut Stream, kind: &str, version: u64) {
    assert_eq!(watch.event().await.unwrap(), serde_json::from_str::<Value>(&event(kind, version)).unwrap());
}

/// The shard's next request, which must be a watch of the same Pods from `version`, by the same caller.
async fn watch_from(shard: &Mock, version: u64) -> Call {
    let call = shard.next_call().await;
    let target = call.request.uri().path_and_query().unwrap().as_str();
    assert!(target.starts_with(&format!("/api/v1/namespaces/n/pods?resourceVersion={version}&")), "{target}");
    assert_contains(target, "labelSelector=a%3Db");
    assert_eq!(call.request.headers()["authorization"], "Bearer opaque");
    assert_eq!(call.request.headers()["impersonate-user"], "ann");
    call
}

impl Site {
    async fn start() -> Self {
        let (a, b) = tokio::join!(Mock::start("a"), Mock::start("b"));
        let gate = Gate::start(&config("kubernetes", &[&a.url, &b.url])).await;
        let client = gate.client.token("opaque").header("impersonate-user", "ann");
        Self { a, b, gate, client }
    }

    async fn watch(&self, version: u64) -> (Stream, Feed) {
        self.a.open(&self.client, &from(version), JSON).await
    }

    async fn close(&self) {
        self.gate
            .try_close("team", json!({"destination": "b", "hold": "60s", "keepWatches": true}))
            .await
            .ok();
    }

    async fn finish(&self) {
        let handover = json!({
            "originRevision": COPIED, "destinationRevision": ARRIVED, "changesAfter": 10, "changes": {"pods/n": LAST_CHANGE},
        });
        let target = format!("/v1/migrations/team/finish?floor={FLOOR}&exemptGroups=metrics.k8s.io");
        self.gate.admin.send("POST", &target, json!({"handover": handover})).await.ok();
    }

    async fn report(&self, state: &str) {
        self.gate.admin.send("POST", "/v1/migrations/team/rewrite", json!({"state": state})).await.ok();
    }

    async fn move_whole(&self) {
        self.close().await;
        self.finish().await;
        self.report("Done").await;
    }
}

#[tokio::test]
async fn a_deletion_that_is_held_back_comes_before_the_destinations_events_and_nothing_uncopied_does() {
    let site = Site::start().await;
    let (mut watch, origin) = site.watch(5).await;
    origin.send(event("ADDED", 11)).await;
    assert_next(&mut watch, "ADDED", 11).await;
    site.close().await;
    origin.send(event("BOOKMARK", 12) + &event("MODIFIED", 13)).await;
    assert_next(&mut watch, "MODIFIED", 13).await;
    site.finish().await;

    let proof = watch_from(&site.a, 13).await.stream(JSON);
    proof.send(event("DELETED", 15) + &event("MODIFIED", COPIED + 1)).await;
    proof.released().await;
    site.report("Running").await;
    assert!(site.b.calls_so_far().await.is_empty());
    origin.send(event("DELETED", 15) + &event("MODIFIED", COPIED + 1)).await;
    let destination = watch_from(&site.b, ARRIVED).await.stream(JSON);
    origin.released().await;
    site.report("Done").await;
    destination.send(event("MODIFIED", 151) + &event("BOOKMARK", 152)).await;
    for (kind, version) in [("DELETED", 15), ("MODIFIED", 151), ("BOOKMARK", 152)] {
        assert_next(&mut watch, kind, version).await;
    }

    // A shard ends a watch that falls behind.
    drop(destination);
    let again = watch_from(&site.b, 152).await.stream(JSON);
    drop(again);
    assert_eq!(watch.event().await, Err(End::Clean));
    assert_contains(
        &site.gate.run("migration report team").await.ok(),
        "1 of 1 back, 1 of them without listing again",
    );
}

#[tokio::test]
async fn a_watch_without_a_proof_is_expired_and_so_is_its_resumption() {
    let site = Site::start().await;
    let (silent, _origin) = site.watch(13).await;
    site.move_whole().await;
    let _unanswered = watch_from(&site.a, 13).await;
    silent.assert_expires().await;
    site.client.open(&from(13)).await.assert_expires().await;
    assert!(site.b.calls_so_far().await.is_empty());
}

#[tokio::test]
async fn a_watch_that_cannot_be_right_on_the_destination_is_expired() {
    let site = Site::start().await;
    let metrics = format!("/apis/metrics.k8s.io/v1/pods?watch=1&resourceVersion={COPIED}");
    let aggregated = site.a.open(&site.client, &metrics, JSON).await;
    let mut late = site.watch(LAST_CHANGE).await;
    let refused = site.watch(LAST_CHANGE).await;
    let mut brief = subject("ann", &[]);
    brief.not_after = (std::time::SystemTime::now() + std::time::Duration::from_secs(5)).into();
    let certified = site.gate.client.certificate(USERS.sign(brief));
    let lapsed = site.a.open(&certified, &from(LAST_CHANGE), JSON).await;
    until("the certificate to expire", async || certified.get("/api").await.code == 401).await;
    site.close().await;
    late.1.send(event("ADDED", COPIED + 1)).await;
    assert_next(&mut late.0, "ADDED", COPIED + 1).await;
    site.finish().await;
    site.report("Done").await;
    watch_from(&site.b, ARRIVED).await.answer(401, "{}");
    for watch in [aggregated.0, late.0, refused.0, lapsed.0] {
        watch.assert_expires().await;
    }
    assert!(site.b.calls_so_far().await.is_empty());
}

#[tokio::test]
async fn a_compressed_streaming_list_goes_on_once_it_has_all_its_objects() {
    let member = |events: String| {
        let mut member = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
        member.write_all(events.as_bytes()).unwrap();
        member.finish().unwrap()
    };
    let site = Site::start().await;
    let target =
        format!("{PODS}&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true");
    let client = site.client.header("accept-encoding", "gzip");
    let (watch, origin) = site.a.open(&client, &target, &[JSON[0], ("content-encoding", "gzip")]).await;
    let first = member(event("ADDED", LAST_CHANGE) + &event("ADDED", 3));
    origin.send(first[..20].to_vec()).await;
    site.move_whole().await;
    origin
        .send([&first[20..], &member(event("BOOKMARK", 25)), &member(event("ADDED", COPIED + 1))].concat())
        .await;
    let call = watch_from(&site.b, ARRIVED).await;
    assert!(!call.request.uri().query().unwrap().contains("sendInitialEvents"));
    let destination = call.stream(JSON);
    destination.send(event("MODIFIED", 151)).await;
    drop(destination);
    watch_from(&site.b, 151).await.answer(404, "{}");

    let (body, end) = watch.rest().await;
    let mut text = String::new();
    flate2::read::MultiGzDecoder::new(&*body).read_to_string(&mut text).unwrap();
    let expected = [("ADDED", LAST_CHANGE), ("ADDED", 3), ("BOOKMARK", 25), ("MODIFIED", 151)];
    assert_eq!((text, end), (expected.map(|(kind, version)| event(kind, version)).concat(), End::Clean));
}

#[tokio::test]
async fn a_watch_that_is_opened_in_the_pause_goes_on_after_an_abort_and_meets_the_floor_after_a_finish() {
    let site = Site::start().await;
    let (mut open, origin) = site.watch(5).await;
    let client = site.client.header("manual", "1");
    let until_held = || until("the hold", async || site.gate.metric("shardgate_held_requests").await == 1.0);
    site.close().await;
    let target = from(7);
    let (mut held, feed) = tokio::join!(client.open(&target), async {
        until_held().await;
        site.gate.abort("team").await;
        site.a.next_call().await.stream(JSON)
    });
    for (watch, feed) in [(&mut open, &origin), (&mut held, &feed)] {
        feed.send(event("BOOKMARK", 8)).await;
        assert_next(watch, "BOOKMARK", 8).await;
    }

    site.close().await;
    let (held, ()) = tokio::join!(client.open(&target), async {
        until_held().await;
        site.finish().await;
    });
    held.assert_expires().await;
}

#[tokio::test]
async fn without_the_movers_report_every_client_lists_again_also_after_a_restart_of_the_gate() {
    let mut site = Site::start().await;
    let (mut watch, _origin) = site.watch(LAST_CHANGE).await;
    site.close().await;
    site.finish().await;
    let destination = watch_from(&site.b, ARRIVED).await.stream(JSON);
    destination.send(event("MODIFIED", 151)).await;
    assert_next(&mut watch, "MODIFIED", 151).await;
    // Long enough for the restart, on a busy machine too.
    site.report("Running").await;
    site.gate = site.gate.crash_and_restart().await;
    site.client = site.client.at(&site.gate.client.url);
    let (reconnected, _feed) = site.b.open(&site.client, &from(151), JSON).await;
    reconnected.assert_expires().await;
    site.client.open(&from(151)).await.assert_expires().await;
    let late = site.gate.admin.send("POST", "/v1/migrations/team/rewrite", json!({"state": "Done"})).await;
    assert_contains(&late.failure(409), "its clients list again");

    let lister = site.client.header("manual", "1");
    let answer =
        async { site.b.next_call().await.answer(200, json!({"metadata": {"resourceVersion": "160"}})) };
    tokio::join!(lister.get("/api/v1/namespaces/n/pods"), answer).0.ok();
    let (mut fresh, feed) = site.b.open(&site.client, &from(160), JSON).await;
    feed.send(event("ADDED", 161)).await;
    assert_next(&mut fresh, "ADDED", 161).await;
}
